"""The signal behind a notify or an external event. A wait may be queued before its record."""

from collections import deque
from collections.abc import Sequence

from ...device.cost import Cost
from ..core.clock import Action, Clock, Steps
from ..core.sites import Sites
from ..core.task import RECORD, WAIT, Body, Dependency, Task


class Signal(Dependency):
    """One bit. A record sets it, and a wait holds its stream until it is set.

    A notify's wait clears the bit again. An external event's bit is cleared only by a reset.
    A wait is ordered only after the record that set the bit, since later records did not hold it.
    """

    def __init__(self, clock: Clock, name: str, cleared_by_wait: bool) -> None:
        self._clock = clock
        self._name = name
        self.is_cleared_by_wait = cleared_by_wait
        self._set_by: Task | None = None
        self._taken: Task | None = None
        """The record that a wait has cleared, until a reset comes."""
        self._cleared_by: Task | None = None
        self._lost_record: Task | None = None
        """The latest record that found the bit already set."""
        self._waiting: deque[tuple[Task, list[Task], Action]] = deque()
        """For each wait: its task, the list that gets the releasing record, and what resumes it."""

    def record_task(self, ns: int) -> Task:
        return Task("record", RECORD, Cost(ns, "modelled"), body=_Write(self, sets=True))

    def reset_task(self) -> Task:
        return Task("reset", RECORD, body=_Write(self, sets=False))

    def wait_task(self) -> Task:
        return Task("wait", WAIT, dependency=self)

    def wait(self, task: Task) -> Steps[Sequence[Task]]:
        released_by: list[Task] = []
        if self._set_by:
            self._release(released_by, self._set_by)
        else:
            yield lambda resume: self._waiting.append((task, released_by, resume))
        if self.is_cleared_by_wait:
            self._cleared_by = task
        return released_by

    def cancel(self, task: Task) -> None:
        self._waiting = deque(each for each in self._waiting if each[0] is not task)

    def describe(self, task: Task, sites: Sites) -> str:
        waits = f"waits for {self._name}"
        if not self._cleared_by:
            return f"{waits}, which no record has reached"
        cleared = f"the {self._cleared_by.name} at {sites.table[self._cleared_by.site].brief}"
        if not self._lost_record:
            return f"{waits}, which no record has reached since {cleared}"
        lost = sites.table[self._lost_record.site].brief
        return (
            f"{waits}: the record at {lost} merged with the one before, and {cleared} cleared both"
        )

    def set(self, record: Task) -> None:
        if self._set_by:
            self._lost_record = record
            return
        self._set_by = record
        self._lost_record = None
        while self._set_by and self._waiting:
            _, released_by, resume = self._waiting.popleft()
            self._release(released_by, record)
            self._clock.soon(resume)

    def clear(self, reset: Task) -> None:
        self._taken = None
        if not self.is_cleared_by_wait:
            self._set_by = None
            self._cleared_by = reset

    def stay_set(self) -> None:
        """Go on as if no wait had ever cleared the bit."""
        self.is_cleared_by_wait = False
        self._set_by = self._set_by or self._taken

    def _release(self, released_by: list[Task], record: Task) -> None:
        released_by.append(record)
        if self.is_cleared_by_wait:
            self._set_by = None
            self._taken = record


class _Write(Body):
    """The body of a record or a reset."""

    def __init__(self, signal: Signal, sets: bool) -> None:
        self._write = signal.set if sets else signal.clear

    def compute(self, task: Task) -> None:
        self._write(task)
