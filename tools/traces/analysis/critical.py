"""The critical path: the chain of work and waiting that sets a trace's duration."""

from collections.abc import Iterable
from operator import attrgetter

from msgspec import Struct

from ....scheduler.trace.model import WAITS, Span
from .causes import Causes

_LAGS = {
    "device": "the host hearing of the device",
    "timer": "a sleep or a timeout",
    "event": "a collective waiting for its link",
}


class Stretch(Struct, frozen=True, gc=False):
    start_ns: int
    end_ns: int
    span: int
    """The id of what works, or in a gap, of what comes next."""
    name: str
    kind: str
    """A span's, or "gap"."""


def critical_path(causes: Causes) -> list[Stretch]:
    """From the last span, back through whichever of each one's causes ended last."""
    trace, path, seen = causes.trace, [], set()
    ends = [
        span
        for span in causes.spans.values()
        if span.cost or (span.id in causes.steps and not causes.imported)
    ]
    span = max(ends, key=attrgetter("end_ns", "id"), default=None)
    now = span.end_ns if span else 0
    while span and now > trace.start_ns:
        seen.add(span.id)
        # A profile's wait, with no known cause, can only count as itself.
        if span.kind not in WAITS or (span.cost and span.cost.ns):
            start = max(min(causes.works_from(span), now), trace.start_ns)
            path += [Stretch(start, now, span.id, span.name, span.kind)] * (now > start)
            now = start
        candidates = (each for each in _causes(causes, span) if each and each.id not in seen)
        cause = max(
            (c for c in candidates if c.end_ns <= now), key=attrgetter("end_ns"), default=None
        )
        if (start := max(cause.end_ns if cause else 0, trace.start_ns)) < now:
            path.append(Stretch(start, now, span.id, _lag(causes, span), "gap"))
        span, now = cause, min(start, now)
    return path[::-1]


def _causes(causes: Causes, span: Span) -> Iterable[Span | None]:
    if step := causes.steps.get(span.id):
        goes_on_ns = span.start_ns if span.kind == "host" else span.end_ns
        if step.holder and step.holder.end_ns == goes_on_ns > (span.ready_ns or 0):
            return (step.holder,)
        waited = span.kind == "host" or span.name == "start" or span.end_ns > span.start_ns
        return step.after if step.after and waited else (step.previous, *step.after)
    ranks = [span] if causes.imported or span.kind == "wait" else [span, *causes.awaited_by(span)]
    found = [causes.spans.get(id) for id in span.after if len(ranks) == 1]
    for each in ranks:
        found += (
            causes.before.get(each.id),
            causes.launch_of(each),
            causes.stalled.get(each.parent or 0),
        )
    return found


def _lag(causes: Causes, span: Span) -> str:
    if causes.imported:
        return "the host, between calls" if span.id in causes.steps else "a gap before a task"
    return _LAGS.get(span.cause or "", "time that no span accounts for")
