"""`broad-wait` advice: a wait that holds work for longer than the work's data needs.

After a long wait, the next tasks are timed again as if each had waited only for its own data. If
none of them needed the wait, it is taken to be deliberate, as for pacing, and gets no advice.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from ...device.cost import resources
from ...device.memory import Buffer, View
from ...device.units import show_time
from ..core.scheduler import Scheduler
from ..core.task import CALLBACK, RECORD, WAIT, Task
from ..core.vector_clock import Actor, VectorClock
from ..trace.model import Site
from .findings import Findings, Kinds
from .hidden_races import as_whole_process
from .history import history_of
from .index import Access

MIN_ADVISED_NS = 100_000
"""A loss of less time than this gets no advice."""
_MAX_STEPS = 16


class _Step(Struct, frozen=True):
    """A task, or a host access, that came after a wait."""

    name: str
    site: int
    queued_ns: int
    ready_ns: int
    end_ns: int


class _LongWait(Struct):
    """A long wait, and the evidence that the steps after it have given so far."""

    waiter: Actor
    site: int
    vector_clock: VectorClock
    """The waiter's vector clock before the wait."""
    start_ns: int
    end_ns: int
    ideal_ns: int
    """When the steps so far would have ended, if each had waited only for its own data."""
    last_work: Task | None
    """The task whose end released the wait."""
    steps: int = 0
    gain_ns: int = 0
    first: _Step | None = None
    dependent: _Step | None = None
    """The first step that needed an access which the wait ordered it after."""
    needed: Access | None = None
    """The latest such access."""

    def add_step(self, step: _Step, conflicts: Iterable[Access]) -> bool:
        """Time one more step again. Return whether further steps could change the result."""
        start = max(self.ideal_ns, step.queued_ns)
        for other in conflicts:
            index = other.actor.index
            if other.actor.kind == "stream" and index != self.waiter.index:
                start = max(start, other.ns)
                if other.id > self.vector_clock.get(index, 0):
                    self.dependent = self.dependent or step
                    if self.needed is None or other.ns > self.needed.ns:
                        self.needed = other
        self.first = self.first or step
        self.steps += 1
        self.gain_ns = step.ready_ns - start
        self.ideal_ns = start + step.end_ns - step.ready_ns
        return self.gain_ns >= MIN_ADVISED_NS and self.steps < _MAX_STEPS

    def advise(self, findings: Findings, sites: list[Site]) -> None:
        if self.gain_ns < MIN_ADVISED_NS or not (self.first and self.dependent and self.needed):
            return
        wait, dependent, needed = (
            sites[at] for at in (self.site, self.dependent.site, self.needed.site)
        )
        who = "the host" if self.waiter.kind == "host" else repr(self.waiter.name)
        if self.waiter.kind == "host":
            why = "its event had been recorded again, and the data needed only an earlier record"
            fix = "record a new event for each result, and hand it over with that result"
        else:
            why = (
                f"only {self.needed.name!r} and the work before it is needed"
                if self.dependent is self.first
                else f"{self.first.name!r}, which follows, needs none of it"
            )
            fix = (
                f"record an event right after {needed.brief}, and wait for it just before "
                f"{dependent.brief} instead; what needs the later work must then wait for that "
                "itself"
            )
        findings.add(
            "broad-wait",
            f"a wait held {who} for {show_time(self.end_ns - self.start_ns)}, costing "
            f"{show_time(self.gain_ns)}: {why}",
            [
                ("wait", "wait", wait),
                ("needs", self.dependent.name, dependent),
                ("after", self.needed.name, needed),
            ],
            fix,
        )


class BroadWaits:
    def __init__(self, scheduler: Scheduler, findings: Findings) -> None:
        self._scheduler = scheduler
        self._findings = findings
        self.open: dict[Actor, _LongWait] = {}
        """For each actor, the wait that is being judged."""
        self.last_work: dict[int, Task] = {}
        """For the index of each stream, its latest task that took time."""

    def wait_ended(
        self,
        waiter: Actor,
        site: int,
        start_ns: int,
        vector_clock: VectorClock,
        allowed: Kinds,
        record: Task,
    ) -> None:
        now = self._scheduler.clock.now
        if now - start_ns < MIN_ADVISED_NS or self._scheduler.fuzzer:
            # A fuzzer invents latencies, so they are no evidence.
            return
        self.conclude(waiter)
        if "broad-wait" not in allowed:
            last = self.last_work.get(record.actor.index)
            last = last if last and last.end_ns == now else None
            self.open[waiter] = _LongWait(
                waiter, site, as_whole_process(vector_clock), start_ns, now, start_ns, last
            )

    def task_ended(self, task: Task, ready_ns: int) -> None:
        waiter = task.actor
        if waiter.kind == "blocking":  # A blocking copy is a step of the host.
            waiter = next((each for each in self.open if each.kind == "host"), waiter)
        if task.kind in (RECORD, WAIT) or not (wait := self.open.get(waiter)):
            return
        last = None if wait.steps else wait.last_work
        if task.kind is CALLBACK or (last and self._held_anyway(task, last)):
            del self.open[waiter]
            return
        queued_ns = 0 if waiter.kind == "host" else task.queued_ns
        step = _Step(task.name, task.site, queued_ns, ready_ns, self._scheduler.clock.now)
        if not wait.add_step(step, _conflicts(task)):
            self.conclude(waiter)

    def host_accessed(self, buffer: Buffer, access: Access) -> None:
        if wait := self.open.get(access.actor):
            step = _Step(access.name, access.site, 0, access.ns, access.ns)
            conflicts = history_of(buffer).conflicts(access.footprint, access.writes)
            if not wait.add_step(step, conflicts):
                self.conclude(access.actor)

    def conclude(self, waiter: Actor) -> None:
        """Stop judging the actor's wait, and give advice if the evidence supports it."""
        if wait := self.open.pop(waiter, None):
            wait.advise(self._findings, self._scheduler.sites.table)

    def _held_anyway(self, task: Task, last: Task) -> bool:
        """Return whether `task` needed the cores, the engine or the data of `last`."""
        resource, units = task.cost.resource, task.cost.units + last.cost.units
        shared = resource and resource == last.cost.resource
        if resource and shared and units > resources(self._scheduler.chip)[resource]:
            return True
        return _overlap(task.reads + task.writes, last.writes) or _overlap(task.writes, last.reads)


def _conflicts(task: Task) -> Iterator[Access]:
    for views, writes in ((task.reads, False), (task.writes, True)):
        for view in views:
            yield from history_of(view.buffer).conflicts(view.footprint(), writes)


def _overlap(these: tuple[View, ...], those: tuple[View, ...]) -> bool:
    return any(this.overlaps(that) for this in these for that in those)
