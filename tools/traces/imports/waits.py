"""Infers from the times of one rank what waited for what, since a profile rarely says."""

import bisect
import itertools
from collections.abc import Callable
from operator import attrgetter

from ....scheduler.trace.model import Lane
from .capture import Slice
from .host import Threads

_PROMPT_NS = 20_000
"""A task is taken to have waited for another if it starts this soon after the other ends.

The same holds if the other ends in the last tenth of the gap before the task.
"""
_SHORTEST_WAIT_NS = 1000
"""A wait that ends sooner than this after it could start has waited for nothing."""
_SHORTEST_PAUSE_NS = 100_000
"""A thread that pauses for less than this is not taken to have waited for another thread."""
_FULL_QUEUE = 500
"""With this many tasks ahead of it, a launch that takes long is taken to have waited for room."""
_SEARCHED = 16
_NEVER = -(2**63)
_end = attrgetter("end_ns")


class _Ended:
    """Some slices in the order they ended."""

    def __init__(self, slices: list[Slice]) -> None:
        self._slices = sorted(slices, key=_end)
        self.ends = list(map(_end, self._slices))

    def between(self, start_ns: int, end_ns: int) -> list[Slice]:
        """Return the last few that ended in this interval, the latest first."""
        end = bisect.bisect_right(self.ends, end_ns)
        first = bisect.bisect_right(self.ends, start_ns, max(end - _SEARCHED, 0), end)
        return self._slices[first:end][::-1]

    def last(self, by_ns: int, fits: Callable[[Slice], bool]) -> tuple[Slice, ...]:
        """Return the latest that fits and had ended by a time, or nothing."""
        return next(((each,) for each in self.between(_NEVER, by_ns) if fits(each)), ())


def infer_stream_waits(tasks: list[Slice]) -> None:
    """Guess which task of another stream each task of one device waited for.

    A task is late if neither the previous task of its stream nor its launch explains its time.
    """
    if len({task.lane for task in tasks}) < 2:
        return
    ended = _Ended(tasks)
    records = _Ended([task for task in tasks if task.kind == "record"])
    collectives = _Ended([task for task in tasks if task.kind == "collective"])
    # A stream with only waits and records serves collectives, which have a lane of their own.
    with_work = {task.lane for task in tasks if task.kind not in ("wait", "record")}
    free_ns: dict[Lane, int] = {}
    for task in tasks:
        previous_ns = free_ns.get(task.lane, _NEVER)
        free_ns[task.lane] = max(previous_ns, task.end_ns)
        is_wait = task.kind == "wait"
        if task.after and not is_wait:
            continue
        explained_ns = max(previous_ns, task.queued_ns or _NEVER, *map(_end, task.after))
        resumed_ns = task.end_ns if is_wait else task.start_ns
        found: tuple[Slice, ...] = ()
        if resumed_ns - explained_ns >= (_SHORTEST_WAIT_NS if is_wait else _PROMPT_NS):
            found = _ended_just_before(task, ended, explained_ns, resumed_ns)
        if not found and (is_wait or task.kind == "collective"):
            # It did not have to wait in this run, but it may in a what-if.
            found = _last_queued_before(task, records if is_wait else ended, resumed_ns)
        if not found and task.kind == "record" and task.lane not in with_work:
            found = _last_queued_before(task, collectives, resumed_ns)
        if found:
            task.after += found
            task.inferred = True


def _ended_just_before(task: Slice, ended: _Ended, since_ns: int, by_ns: int) -> tuple[Slice, ...]:
    if task.launch or task.kind == "wait":  # Otherwise the host may have been late in between.
        gap_ns = 0 if since_ns == _NEVER else by_ns - since_ns
        since_ns = max(since_ns, by_ns - max(_PROMPT_NS, gap_ns // 10))
    recent = [each for each in ended.between(since_ns, by_ns) if _may_wait_for(task, each)]
    records = [each for each in recent if each.kind == "record" and task.kind == "wait"]
    return tuple((records or recent)[:1])


def _last_queued_before(task: Slice, ended: _Ended, by_ns: int) -> tuple[Slice, ...]:
    def fits(other: Slice) -> bool:
        is_later = task.launch and other.launch and other.launch.start_ns > task.launch.start_ns
        return not is_later and _may_wait_for(task, other)

    return ended.last(by_ns, fits)


def _may_wait_for(task: Slice, other: Slice) -> bool:
    """Of two tasks that end in one instant, a wait is taken to be the later."""
    is_earlier = (other.end_ns, other.kind == "wait", other.id) < (
        task.end_ns,
        task.kind == "wait",
        task.id,
    )
    return other.lane != task.lane and is_earlier


def infer_host_waits(threads: Threads, tasks: list[Slice]) -> None:
    """Guess which task or other thread each call of the host waited for."""
    ended = _Ended(tasks)
    queued = sorted(task.queued_ns for task in tasks if task.queued_ns is not None)
    unlaunched = len(tasks) - len(queued)
    launchers = {task.launch.lane for task in tasks if task.launch}
    enqueues = (call for calls in threads.values() for call in calls if call.role == "enqueue")
    enqueuers = {call.lane for call in enqueues}
    dequeuers = launchers - enqueuers if enqueuers else set()
    dequeued = _Ended([call for lane in dequeuers for call in threads.get(lane, ())])
    for task in tasks:  # A copy to pageable memory ends before the call that made it returns.
        if task.resource == "d2h" and task.launch and task.end_ns <= task.launch.end_ns:
            task.launch.kind = "blocked"
    for lane, calls in threads.items():
        for call in calls:
            if call.kind == "blocked":
                _infer_blocking(call, ended)
                if lane in enqueuers:  # torch_npu empties its task queue before it blocks.
                    call.after += dequeued.last(call.start_ns, lambda _: True)
            elif call.end_ns - call.start_ns > _PROMPT_NS and lane in launchers:
                finished = bisect.bisect_right(ended.ends, call.start_ns) - unlaunched
                if bisect.bisect_right(queued, call.start_ns) - finished >= _FULL_QUEUE:
                    freed_room = ended.between(call.start_ns, call.end_ns)[:1]
                    call.after += tuple(each for each in freed_room if each.launch is not call)
                    call.inferred = bool(call.after)
    submitters = (launchers | enqueuers) - dequeuers
    _infer_hand_overs([calls for lane, calls in threads.items() if lane in submitters])


def _infer_blocking(call: Slice, ended: _Ended) -> None:
    """A blocking call is taken to have waited for the last task that ended before it returned."""

    def fits(task: Slice) -> bool:
        if "Event" in call.name and task.end_ns <= call.start_ns:
            return False  # The event may have been recorded long before.
        return task.launch in (None, call) or (task.queued_ns or 0) <= call.start_ns

    call.after = tuple(each for each in call.after if each.end_ns <= call.end_ns)
    if not any(each.lane.kind == "stream" for each in call.after):
        found = ended.last(call.end_ns, fits)
        call.after += found
        call.inferred = bool(found)


def _infer_hand_overs(threads: list[list[Slice]]) -> None:
    """Link threads that take turns, as the main thread does with the one that runs backward.

    A thread that wakes from a pause is taken to have waited for one that then begins a pause.
    """
    if len(threads) < 2:
        return
    pauses: list[tuple[int, int, Slice]] = []
    wakings: list[tuple[int, Slice]] = []
    for calls in threads:
        wakings += ((_NEVER, call) for call in calls[:1])
        pauses += ((call.end_ns, -_NEVER, call) for call in calls[-1:])
        for before, call in itertools.pairwise(calls):
            if call.start_ns - before.end_ns >= _SHORTEST_PAUSE_NS:
                pauses.append((before.end_ns, call.start_ns, before))
                wakings.append((before.end_ns, call))
    pauses.sort(key=lambda pause: pause[0])
    for asleep_ns, call in wakings:
        at = bisect.bisect_right(pauses, call.start_ns, key=lambda pause: pause[0])
        if at:
            start_ns, end_ns, giver = pauses[at - 1]
            if giver.lane != call.lane and asleep_ns < start_ns and end_ns > call.end_ns:
                call.after += (giver,)
                call.inferred = True
