"""Advice on waits that hold work for longer than its data needs.

After a long wait, the next tasks are timed again as if each had waited only for its own data. A
wait that none of them needed is taken to be deliberate, as for pacing, and passes in silence.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from msgspec import Struct

from ...device.cost import resources
from ...device.memory import Buffer, View
from ...device.units import show_time
from ..core.task import Task
from ..core.vector_clock import Actor, Known
from ..trace.model import Site
from .findings import Findings, Kinds
from .history import history_of
from .index import Access

if TYPE_CHECKING:
    from ..host.runtime import Host

WORTH_SAYING_NS = 100_000
_MOST_STEPS = 16


class _Step(Struct, frozen=True):
    """A task, or a host access, that came after a wait."""

    name: str
    site: int
    queued_ns: int
    ready_ns: int
    end_ns: int


class _Hindsight(Struct):
    waiter: Actor
    site: int
    knew: Known
    start_ns: int
    end_ns: int
    ideal_ns: int
    """When the steps so far would have ended."""
    last_work: Task | None
    """The task whose end the wait ended on."""
    steps: int = 0
    gain_ns: int = 0
    first: _Step | None = None
    needy: _Step | None = None
    """The first step that needed something which the wait brought."""
    needed: Access | None = None

    def step(self, step: _Step, conflicts: Iterable[Access]) -> bool:
        """Whether there is more to learn."""
        start = max(self.ideal_ns, step.queued_ns)
        for other in conflicts:
            slot = other.actor.slot
            if other.actor.kind == "stream" and slot != self.waiter.slot:
                start = max(start, other.ns)
                if other.id > self.knew.get(slot, 0):
                    self.needy = self.needy or step
                    if self.needed is None or other.ns > self.needed.ns:
                        self.needed = other
        self.first, self.steps = self.first or step, self.steps + 1
        self.gain_ns = step.ready_ns - start
        self.ideal_ns = start + step.end_ns - step.ready_ns
        return self.gain_ns >= WORTH_SAYING_NS and self.steps < _MOST_STEPS

    def advise(self, findings: Findings, sites: list[Site]) -> None:
        if self.gain_ns < WORTH_SAYING_NS or not (self.first and self.needy and self.needed):
            return
        wait, needy, needed = (sites[at] for at in (self.site, self.needy.site, self.needed.site))
        who = "the host" if self.waiter.kind == "host" else repr(self.waiter.name)
        if self.waiter.kind == "host":
            why = "its event had been recorded again, and the data needed only an earlier record"
            fix = "record a new event for each result, and hand it over with that result"
        else:
            why = (
                f"only {self.needed.name!r} and the work before it is needed"
                if self.needy is self.first
                else f"{self.first.name!r}, which follows, needs none of it"
            )
            fix = (
                f"record an event right after {needed.brief}, and wait for it just before "
                f"{needy.brief} instead; what needs the later work must then wait for that itself"
            )
        findings.add(
            "broad-wait",
            f"a wait held {who} for {show_time(self.end_ns - self.start_ns)}, costing "
            f"{show_time(self.gain_ns)}: {why}",
            [
                ("wait", "wait", wait),
                ("needs", self.needy.name, needy),
                ("after", self.needed.name, needed),
            ],
            fix,
        )


class Waits:
    def __init__(self, host: "Host", findings: Findings, host_actor: Actor) -> None:
        self._host, self._findings, self._host_actor = host, findings, host_actor
        self.open: dict[Actor, _Hindsight] = {}
        self.last_work: dict[int, Task] = {}

    def ended(
        self, waiter: Actor, site: int, start_ns: int, knew: Known, allowed: Kinds, record: Task
    ) -> None:
        now = self._host.clock.now
        if now - start_ns < WORTH_SAYING_NS or self._host.chance:  # whose latencies are invented
            return
        self.conclude(waiter)
        if "broad-wait" not in allowed:
            last = self.last_work.get(record.actor.slot)
            last = last if last and last.end_ns == now else None
            self.open[waiter] = _Hindsight(waiter, site, knew, start_ns, now, start_ns, last)

    def task_ran(self, task: Task, ready_ns: int) -> None:
        waiter = self._host_actor if task.actor.kind == "blocking" else task.actor
        if task.kind in ("record", "wait") or not (hindsight := self.open.get(waiter)):
            return
        last = None if hindsight.steps else hindsight.last_work
        if task.kind == "callback" or (last and self._held_anyway(task, last)):
            del self.open[waiter]
            return
        queued_ns = 0 if waiter is self._host_actor else task.queued_ns
        step = _Step(task.name, task.site, queued_ns, ready_ns, self._host.clock.now)
        if not hindsight.step(step, _conflicts(task)):
            self.conclude(waiter)

    def host_accessed(self, buffer: Buffer, access: Access) -> None:
        if hindsight := self.open.get(self._host_actor):
            step = _Step(access.name, access.site, 0, access.ns, access.ns)
            conflicts = history_of(buffer).conflicts(access.footprint, access.writes)
            if not hindsight.step(step, conflicts):
                self.conclude(self._host_actor)

    def conclude(self, waiter: Actor) -> None:
        if hindsight := self.open.pop(waiter, None):
            hindsight.advise(self._findings, self._host.sites.table)

    def _held_anyway(self, task: Task, last: Task) -> bool:
        """Whether `last` had the task's cores or engine, or its data."""
        resource, units = task.cost.resource, task.cost.units + last.cost.units
        shared = resource and resource == last.cost.resource
        if resource and shared and units > resources(self._host.chip)[resource]:
            return True
        return _meet(task.reads + task.writes, last.writes) or _meet(task.writes, last.reads)


def _conflicts(task: Task) -> Iterator[Access]:
    for views, writes in ((task.reads, False), (task.writes, True)):
        for view in views:
            yield from history_of(view.buffer).conflicts(view.footprint(), writes)


def _meet(these: tuple[View, ...], those: tuple[View, ...]) -> bool:
    return any(this.overlaps(that) for this in these for that in those)
