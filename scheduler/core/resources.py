"""How running tasks share a device: its cores and copy engines, and its memory bandwidth."""

import functools
import math
from heapq import heappop, heappush
from operator import attrgetter

from msgspec import Struct

from ...device.chip import Chip
from ...device.cost import Cost, resources
from ...device.errors import TaskError
from .clock import Action, Clock, Steps
from .task import Task

_RATE = attrgetter("rate")


class Units:
    """The cores or the copy engines of one kind.

    They go to ready tasks by priority, then to the task that was queued first. Nothing is
    pre-empted, and no task overtakes a wider one that is waiting.
    """

    def __init__(self, clock: Clock, count: int) -> None:
        self._clock = clock
        self._free = list(range(count))
        self._waiting: list[tuple[int, int, int, list[int], Action]] = []
        self.released_by = 0
        """The id of the task that last gave units back."""

    def take(self, count: int) -> list[int] | None:
        """At once, if no other task can ask for them in this instant."""
        free = self._free
        if self._waiting or count > len(free) or self._clock.next_ns == self._clock.now:
            return None
        taken = free[:count]
        del free[:count]
        return taken

    def acquire(self, task: Task, priority: int, count: int) -> Steps[list[int]]:
        granted: list[int] = []

        def wait(resume: Action) -> None:
            heappush(self._waiting, (priority, task.id, count, granted, resume))

        # Dealt out at the instant's end, when every task that becomes ready in it has asked.
        self._clock.last(self._deal)
        try:
            yield wait
        except GeneratorExit:  # its stream was aborted
            self._waiting = sorted(each for each in self._waiting if each[3] is not granted)
            self._clock.last(self._deal)
            raise
        return granted

    def release(self, task: Task, units: list[int]) -> None:
        self._free += units
        self._free.sort()
        self.released_by = task.id
        if self._waiting:
            self._clock.last(self._deal)

    def _deal(self) -> None:
        while self._waiting and self._waiting[0][2] <= len(self._free):
            _, _, count, granted, resume = heappop(self._waiting)
            granted += self._free[:count]
            del self._free[:count]
            self._clock.soon(resume)  # not now, or its next task could ask before others have


class _Flow(Struct, eq=False):
    rate: float
    left_ns: float
    """What remains of the task, at full speed."""
    resume: Action = tuple
    speed: float = 0
    due_ns: int = 0


class Bandwidth:
    """Max-min fair sharing: a task that asks for little keeps its speed, and the rest slow down."""

    def __init__(self, clock: Clock, gb_s: float) -> None:
        self._clock, self._capacity = clock, gb_s
        self._flows: list[_Flow] = []
        self._shared_ns = 0

    def use(self, cost: Cost) -> Steps[None]:
        flow = _Flow(min(cost.memory_bytes / cost.ns, self._capacity), cost.ns)

        try:
            yield functools.partial(self._join, flow)
        finally:
            self._flows.remove(flow)
            if self._flows:
                self._share()

    def _join(self, flow: _Flow, resume: Action) -> None:
        flow.resume = resume
        self._flows.append(flow)
        if len(self._flows) > 1:
            return self._share()
        self._shared_ns = now = self._clock.now
        flow.speed, flow.due_ns = 1, now + int(flow.left_ns)
        return self._clock.at(flow.due_ns, functools.partial(self._finish, flow))

    def _share(self) -> None:
        now, capacity = self._clock.now, self._capacity
        self._flows.sort(key=_RATE)
        for served, flow in enumerate(self._flows):
            flow.left_ns -= (now - self._shared_ns) * flow.speed
            grant = min(flow.rate, capacity / (len(self._flows) - served))
            capacity -= grant
            if (speed := grant / flow.rate) != flow.speed:
                flow.speed = speed
                flow.due_ns = now + max(math.ceil(flow.left_ns / speed - 1e-3), 0)
                self._clock.at(flow.due_ns, functools.partial(self._finish, flow))
        self._shared_ns = now

    def _finish(self, flow: _Flow) -> None:
        if flow.due_ns == self._clock.now and flow in self._flows:
            flow.resume()


class Hardware:
    """What the workers of one device compete for, and the state that they share."""

    def __init__(self, clock: Clock, chip: Chip) -> None:
        self._clock, self._counts = clock, resources(chip)
        self._units: dict[tuple[str | None, int | None], Units] = {}
        self.bandwidth = Bandwidth(clock, chip.memory_gb_s)
        self.vector = self.units(Cost(0, "given", "vector"))
        self.ring_free_ns = 0
        self.stops_on_failure = self.saturates = False
        self.stopped_by: TaskError | None = None
        self.overflow: str | None = None

    def units(self, cost: Cost) -> Units:
        if (key := (cost.resource, cost.peer)) not in self._units and cost.resource:
            self._units[key] = Units(self._clock, self._counts[cost.resource])
        return self._units[key]
