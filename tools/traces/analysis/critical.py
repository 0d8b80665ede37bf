"""The critical path: the chain of work and waiting that sets a trace's duration."""

import itertools
from collections.abc import Iterable, Iterator
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from ....scheduler.trace.model import WAITS, Span
from .causes import Causes
from .graph import ORIGIN, SHORT_GAP_NS, SLOW_LAUNCH_NS
from .pipes import instruction_path
from .windows import Window

_GAP_NAMES = {
    "device": "the host hearing of the device",
    "timer": "a sleep or a timeout",
    "task": "a timer or a thread that leaves no span",
    "event": "a collective waiting for its link",
}
"""The name of a gap, by the cause of the span that follows it."""
HOST_GAP = "the host, between calls"
TASK_QUEUE = "the host's task queue, launching operators"
UNEXPLAINED = "time that the profile does not explain"
_BETWEEN_TASKS = "a stream, between tasks"
_PIPE_GAP = "a pipe, between instructions"
_NEVER = -(2**63)

_Piece = tuple[int, Span, str, str]
"""The start, span, name and kind of a stretch, which lasts until the stretch after it."""


class Stretch(Struct, frozen=True, gc=False):
    """One piece of the critical path: the work of a span, or a gap before a span.

    Attributes:
        start_ns: When the piece starts.
        end_ns: When the piece ends.
        span: The id of the span that works. For a gap, the id of the span that comes next.
        name: The span's name. For a gap, what the time went to.
        kind: The span's kind, or "gap".
    """

    start_ns: int
    end_ns: int
    span: int
    name: str
    kind: str


def critical_path(causes: Causes) -> list[Stretch]:
    """Return the critical path in order of time. Its pieces add up to the trace's duration."""
    if causes.imported and not causes.tasks:  # the vendor's kernel simulator
        return [
            Stretch(
                start, end, span.id, *((_PIPE_GAP, "gap") if is_gap else (span.name, span.kind))
            )
            for start, end, span, is_gap in instruction_path(causes.trace)
        ]
    possible_ends = [task for tasks in causes.tasks.values() for task in tasks]
    if not causes.imported:
        possible_ends += (step.span for step in causes.steps.values())
    last = max(possible_ends, key=attrgetter("end_ns", "id"), default=None)
    trace = causes.trace
    return path_to(causes, last, trace.start_ns, trace.start_ns + trace.duration_ns) if last else []


def path_in(causes: Causes, window: Window) -> list[Stretch]:
    """Return the part of the critical path that lies in a window."""
    path = critical_path(causes)
    if window.is_whole:
        return path
    return [
        replace(each, start_ns=start, end_ns=end)
        for each in path
        if (start := max(each.start_ns, window.start_ns)) < (end := min(each.end_ns, window.end_ns))
    ]


def path_to(causes: Causes, last: Span, first_ns: int, last_ns: int) -> list[Stretch]:
    """Return the chain that leads to the end of a span, as far as it lies between two instants.

    The search goes back from that span, through whichever cause of each span ended last.
    """
    path = []
    now = last_ns
    walk = _walk_profile if causes.imported else _walk_simulation
    after_last = last.end_ns, last, HOST_GAP if last.id in causes.steps else _BETWEEN_TASKS, "gap"
    for since_ns, span, name, kind in itertools.chain([after_last], walk(causes, last)):
        if (start := max(since_ns, first_ns)) < now:
            path.append(Stretch(start, now, span.id, name, kind))
            now = start
        if now <= first_ns:
            break
    return path[::-1]


def _walk_simulation(causes: Causes, last: Span) -> Iterator[_Piece]:
    visited: set[int] = set()
    span: Span | None = last
    now = last.end_ns
    while span:
        visited.add(span.id)
        if span.kind not in WAITS or (span.cost and span.cost.ns):
            now = min(causes.work_start_ns(span), now)
            yield now, span, span.name, span.kind
        if call := causes.call_before_task_queue(span, now):
            now = call.end_ns
            yield now, span, TASK_QUEUE, "gap"
            span = call
            continue
        candidates = (
            each
            for each in _predecessors(causes, span)
            if each and each.id not in visited and each.end_ns <= now
        )
        predecessor = max(candidates, key=attrgetter("end_ns"), default=None)
        now = predecessor.end_ns if predecessor else _NEVER
        yield now, span, _GAP_NAMES.get(span.cause or "", "time that no span accounts for"), "gap"
        span = predecessor


def _predecessors(causes: Causes, span: Span) -> Iterable[Span | None]:
    """Return the spans that may have held this one up."""
    if step := causes.steps.get(span.id):
        resumed_ns = span.start_ns if span.kind == "host" else span.end_ns
        if step.loop_holder and step.loop_holder.end_ns == resumed_ns > (span.ready_ns or 0):
            return (step.loop_holder,)
        waited = span.kind == "host" or span.name == "start" or span.end_ns > span.start_ns
        if step.after and waited:
            return step.after
        return step.previous, *step.unseen_wait, *step.after
    # A collective is held up by whatever held up any of its ranks.
    ranks = [span, *causes.peers_of(span)]
    found = [causes.spans.get(id) for id in span.after] if len(ranks) == 1 else []
    for each in ranks:
        found += (
            causes.previous_task.get(each.id),
            causes.launch_of(each),
            causes.queue_wait_of_call.get(each.parent or 0),
        )
    return found


def _walk_profile(causes: Causes, last: Span) -> Iterator[_Piece]:
    graph = causes.graph
    lanes = causes.trace.lanes
    with_kernels = {
        lanes[lane].device
        for lane, tasks in causes.tasks.items()
        if any(task.kind == "kernel" for task in tasks)
    }
    node = graph.starts[last.id] + 1
    while node != ORIGIN:
        source = graph.held_by[node]
        since_ns = _NEVER if source == ORIGIN else graph.times[source]
        span, earlier = graph.span_at(node), graph.span_at(source)
        if not span:
            pass  # the meeting of a collective's ranks, which takes no time
        elif node % 2 and (earlier is span or not earlier):
            yield since_ns, span, span.name, span.kind
        elif not span.cost:
            yield since_ns, span, _GAP_NAMES["device"] if node % 2 else HOST_GAP, "gap"
        elif earlier and not earlier.cost:
            sent_ns = max(span.queued_ns or 0, since_ns)
            usual_ns = graph.usual_launch_ns[lanes[span.lane].device]
            yield sent_ns + max(usual_ns, 0) + SLOW_LAUNCH_NS, span, UNEXPLAINED, "gap"
            yield sent_ns, span, "from a launch to its task's start", "gap"
            yield since_ns, earlier, earlier.name, earlier.kind
        elif earlier and source % 2 == 0:  # Two tasks of a stream overlap.
            yield since_ns, earlier, earlier.name, earlier.kind
        elif graph.times[node] - since_ns <= SHORT_GAP_NS:
            yield since_ns, span, _BETWEEN_TASKS, "gap"
        elif (device := lanes[span.lane].device) not in with_kernels:
            yield since_ns, span, f"{UNEXPLAINED}, on rank {device}", "gap"
        else:
            yield since_ns, span, UNEXPLAINED, "gap"
        node = source


def unexplained_ns(path: Iterable[Stretch]) -> int:
    return sum(each.end_ns - each.start_ns for each in path if each.name.startswith(UNEXPLAINED))
