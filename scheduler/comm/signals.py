"""Signals that bind late: a wait may be queued before the record that releases it."""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...device.cost import Cost
from ..core.clock import Action, suspend
from ..core.task import Gate, Task
from ..host.runtime import Host

if TYPE_CHECKING:
    from ..api.device import Device


class Signal(Gate):
    """One bit. A record sets it and a wait needs it set. A reset clears it, or else the wait does.

    A waiter comes after the record that set the bit, since nothing held it for later ones.
    """

    def __init__(self, host: Host, name: str, consumed: bool) -> None:
        self._host, self._name, self._consumed = host, name, consumed
        self._set_by: Task | None = None
        self._waiting: deque[tuple[list[Task], Action]] = deque()
        self._lost: Task | None = None
        """The latest record that found the bit set already."""
        self._cleared_by: Task | None = None

    def task(self, name: str, ns: int = 0) -> Task:
        """A "record", a "reset" or a "wait"."""
        return Task(name, "wait" if name == "wait" else "record", Cost(ns, "modelled"), gate=self)

    async def enter(self, task: Task) -> Sequence[Task]:
        if task.name != "wait":
            return ()
        released_by: list[Task] = []
        if self._set_by:
            self._release(released_by)
        else:
            try:
                await suspend(lambda resume: self._waiting.append((released_by, resume)))
            finally:
                self._waiting = deque(each for each in self._waiting if each[0] is not released_by)
        if self._consumed:
            self._cleared_by = task
        return released_by

    def leave(self, task: Task) -> None:
        if task.name == "reset":
            self._set_by, self._cleared_by = None, task
        elif task.name == "record" and self._set_by:
            self._lost = task
        elif task.name == "record":
            self._set_by, self._lost = task, None
            while self._set_by and self._waiting:
                released_by, resume = self._waiting.popleft()
                self._release(released_by)
                self._host.clock.soon(resume)

    def _release(self, released_by: list[Task]) -> None:
        released_by += [self._set_by] if self._set_by else []
        if self._consumed:
            self._set_by = None

    def describe(self, task: Task) -> str:
        sites, waits = self._host.sites.table, f"waits for {self._name}"
        if not self._cleared_by:
            return f"{waits}, which no record has reached"
        cleared = f"the {self._cleared_by.name} at {sites[self._cleared_by.site].brief}"
        if not self._lost:
            return f"{waits}, which no record has reached since {cleared}"
        lost = sites[self._lost.site].brief
        return (
            f"{waits}: the record at {lost} merged with the one before, and {cleared} cleared both"
        )


class Notify:
    """A signal for one waiter at a time, which other devices can record. A wait consumes it."""

    def __init__(self, device: "Device", name: str) -> None:
        self.device, self._host = device, device._host
        self._signal = Signal(self._host, f"notify {name}".rstrip(), consumed=True)

    def __repr__(self) -> str:
        return f"<Notify on device {self.device.index}>"
