"""How running tasks share a device: its cores, its copy engines and its memory bandwidth."""

import functools
import math
from heapq import heappop, heappush
from operator import attrgetter

from msgspec import Struct

from ...device.chip import Chip
from ...device.cost import Cost, resources
from ...device.errors import TaskError
from ...device.slots import Slots
from .clock import END_OF_INSTANT, Action, Clock, Steps
from .task import Task

_RATE = attrgetter("rate")


class Units:
    """The cores, or the copy engines, of one kind.

    Ready tasks get them by priority, then in the order in which they were queued. No task is
    pre-empted, and no task overtakes a waiting task that needs more units. A set of units is a
    number with one bit for each.
    """

    def __init__(self, clock: Clock, count: int) -> None:
        self._clock = clock
        self._free = (1 << count) - 1
        self._waiting: list[tuple[int, int, int, list[int], Action]] = []
        """A heap of: priority, task id, units wanted, a list to put them in, what to resume."""
        self.released_by = 0
        """The id of the task that last gave units back."""

    def take(self, count: int) -> int:
        """Return `count` units at once, if no other task can ask in this instant. If not, 0."""
        if self._waiting or self._clock.next_ns == self._clock.now:
            return 0
        first = (1 << count) - 1
        if self._free & first == first:  # This is the usual case, and needs no loop.
            self._free ^= first
            return first
        return self._take_lowest(count) if self._has(count) else 0

    def acquire(self, task: Task, priority: int, count: int) -> Steps[int]:
        """Wait for `count` units, and return them."""
        granted: list[int] = []

        def wait(resume: Action) -> None:
            heappush(self._waiting, (priority, task.id, count, granted, resume))

        self._grant_later()
        try:
            yield wait
        except GeneratorExit:  # The task's stream was aborted.
            self._waiting = sorted(each for each in self._waiting if each[3] is not granted)
            self._free |= sum(granted)
            self._grant_later()
            raise
        return granted[0]

    def release(self, task: Task, units: int) -> None:
        self._free |= units
        self.released_by = task.id
        if self._waiting:
            self._grant_later()

    def _has(self, count: int) -> bool:
        return self._free.bit_count() >= count

    def _take_lowest(self, count: int) -> int:
        before = self._free
        for _ in range(count):
            self._free &= self._free - 1
        return before ^ self._free

    def _grant_later(self) -> None:
        """Grant units only when every task that becomes ready in this instant has asked."""
        self._clock.soon(self._grant, END_OF_INSTANT)

    def _grant(self) -> None:
        while self._waiting and self._has(self._waiting[0][2]):
            _, _, count, granted, resume = heappop(self._waiting)
            granted.append(self._take_lowest(count))
            # If the worker resumed right here, its next task could overtake the other waiters.
            self._clock.soon(resume)


def numbers_of(units: int) -> list[int]:
    return [number for number in range(units.bit_length()) if units >> number & 1]


class Flow(Struct, eq=False, gc=False):
    """The memory traffic of one running task."""

    rate: float
    """The bytes per nanosecond that the task moves at full speed."""
    left_ns: float
    """The time that the task still needs at full speed."""
    due_ns: int
    speed: float = 1
    """The share of full speed that the task gets now."""
    resume: Action | None = None

    def wait(self, resume: Action) -> None:
        self.resume = resume


class Bandwidth:
    """Max-min fair sharing: a task that asks for little keeps its speed, and the rest slow down."""

    def __init__(self, clock: Clock, gb_s: float) -> None:
        self._clock = clock
        self._capacity = gb_s
        self._flows: list[Flow] = []
        self._last_shared_ns = 0

    def add(self, cost: Cost) -> Flow:
        """A task starts. It must wait for `cost.ns`, and then for the flow if that is due later."""
        now, rate = self._clock.now, cost.memory_bytes / cost.ns
        flow = Flow(rate if rate < self._capacity else self._capacity, cost.ns, now + cost.ns)
        self._flows.append(flow)
        if len(self._flows) > 1:
            flow.speed = 0
            self._share()
        else:
            self._last_shared_ns = now
        return flow

    def remove(self, flow: Flow) -> None:
        self._flows.remove(flow)
        if self._flows:
            self._share()

    def _share(self) -> None:
        now = self._clock.now
        capacity = self._capacity
        self._flows.sort(key=_RATE)
        for served, flow in enumerate(self._flows):
            flow.left_ns -= (now - self._last_shared_ns) * flow.speed
            grant = min(flow.rate, capacity / (len(self._flows) - served))
            capacity -= grant
            if (speed := grant / flow.rate) != flow.speed:
                flow.speed = speed
                flow.due_ns = now + max(math.ceil(flow.left_ns / speed - 1e-3), 0)
                self._clock.at(flow.due_ns, functools.partial(self._finish, flow))
        self._last_shared_ns = now

    def _finish(self, flow: Flow) -> None:
        is_due = flow.due_ns == self._clock.now and flow in self._flows  # It may have been moved.
        if is_due and flow.resume:
            flow.resume()


class Hardware:
    """One device: the resources that its workers compete for, and the state that they share."""

    def __init__(self, clock: Clock, chip: Chip) -> None:
        self._clock = clock
        self._counts = resources(chip)
        self._units: dict[object, Units] = {}
        self.bandwidth = Bandwidth(clock, chip.memory_gb_s)
        self.vector_cores = self.units(Cost(0, "given", "vector"))
        self.launching_until = 0
        """When the host's task queue for this device will have launched all that it holds."""
        self.stops_on_failure = False
        self.stopped_by: TaskError | None = None
        """In stop mode, the failure that has halted the device."""
        self.stop_was_reported = False
        self.slots = Slots()

    def units(self, cost: Cost) -> Units:
        """Return the cores or engines that a task of this cost needs."""
        key = cost.resource if cost.peer is None else (cost.resource, cost.peer)
        if key not in self._units and cost.resource:
            self._units[key] = Units(self._clock, self._counts[cost.resource])
        return self._units[key]
