"""The critical path: the chain of work and waiting that sets a trace's duration."""

from collections.abc import Iterable
from operator import attrgetter

from msgspec import Struct

from ....scheduler.trace.model import WAITS, Span
from .causes import Causes

_GAP_NAMES = {
    "device": "the host hearing of the device",
    "timer": "a sleep or a timeout",
    "task": "a timer or a thread that leaves no span",
    "event": "a collective waiting for its link",
}
"""The name of a gap, by the cause of the span that follows it."""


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
    """Return the critical path in order of time.

    The search starts at the last span, and goes back through the predecessor that ended last.
    """
    first_ns = causes.trace.start_ns
    path: list[Stretch] = []
    visited: set[int] = set()
    possible_ends = [
        span
        for span in causes.spans.values()
        if span.cost or (span.id in causes.steps and not causes.imported)
    ]
    span = max(possible_ends, key=attrgetter("end_ns", "id"), default=None)
    now = span.end_ns if span else 0
    while span and now > first_ns:
        visited.add(span.id)
        # A profile's wait with no known cause has a cost, and can only count as itself.
        if span.kind not in WAITS or (span.cost and span.cost.ns):
            start = max(min(causes.work_start_ns(span), now), first_ns)
            if now > start:
                path.append(Stretch(start, now, span.id, span.name, span.kind))
            now = start
        candidates = (
            each
            for each in _predecessors(causes, span)
            if each and each.id not in visited and each.end_ns <= now
        )
        predecessor = max(candidates, key=attrgetter("end_ns"), default=None)
        start = max(predecessor.end_ns if predecessor else 0, first_ns)
        if start < now:
            path.append(Stretch(start, now, span.id, _gap_name(causes, span), "gap"))
            now = start
        span = predecessor
    return path[::-1]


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
    ranks = [span] if causes.imported or span.kind == "wait" else [span, *causes.awaited_by(span)]
    found = [causes.spans.get(id) for id in span.after] if len(ranks) == 1 else []
    for each in ranks:
        found += (
            causes.previous_task.get(each.id),
            causes.launch_of(each),
            causes.queue_wait_of_call.get(each.parent or 0),
        )
    return found


def _gap_name(causes: Causes, next_span: Span) -> str:
    if causes.imported:
        return "the host, between calls" if next_span.id in causes.steps else "a gap before a task"
    return _GAP_NAMES.get(next_span.cause or "", "time that no span accounts for")
