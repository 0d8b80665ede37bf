"""The state of a run at one instant."""

from collections import Counter

from msgspec import Struct

from ....device.errors import ArgumentError, whole_number
from ....device.units import show_time
from ....scheduler.trace.model import WAITS, Span
from ....scheduler.trace.trace import Trace, extent_of, require_timeline
from .causes import Causes
from .spans import describe, location


class Activity(Struct, frozen=True):
    """What one span is doing at an instant.

    Attributes:
        lane: The name of the span's stream, host task or other lane.
        device: The index of the device, or None for the host.
        span: The span's id.
        name: The span's name.
        kind: The span's kind.
        site: The source line, as in "serve.py:12". Empty if it is unknown.
        detail: How far the span has got, what it waits for, or how soon it starts.
    """

    lane: str
    device: int | None
    span: int
    name: str
    kind: str
    site: str
    detail: str


class Moment(Struct, frozen=True):
    """The state of a run at one instant, as `Trace.at` returns it.

    Attributes:
        ns: The instant.
        running: The tasks and host calls that are working.
        waiting: The host tasks that wait, and the tasks that wait at the head of their streams.
        queued: The tasks that are queued behind others on their streams.
        memory_bytes: The device memory in use, by device.
        tensors: The bytes in use under each name, the largest first.
        notes: The trace's notes.
    """

    ns: int
    running: list[Activity]
    waiting: list[Activity]
    queued: list[Activity]
    memory_bytes: dict[int, int]
    tensors: dict[str, int]
    notes: list[str]


def moment_at(trace: Trace, ns: int) -> Moment:
    """Implement `Trace.at`."""
    require_timeline(trace, "at")
    first_ns, last_ns = extent_of(trace)
    if not first_ns <= whole_number(ns, "at, in ns", -(2**63)) <= last_ns:
        first, last, found = (show_time(each, 6) for each in (first_ns, last_ns, ns))
        raise ArgumentError(f"expected a time from {first} to {last}, found {found}")
    return moment(Causes(trace), ns)


def moment(causes: Causes, ns: int) -> Moment:
    """Return the state at any instant. One `Causes` can serve for many instants."""
    trace = causes.trace
    now = Moment(ns, [], [], [], {}, {}, trace.notes)
    for span in trace.spans:
        if not _appears_ns(span) <= ns < span.end_ns or span.kind in ("range", "pipe"):
            continue
        if causes.work_start_ns(span) <= ns and span.kind not in WAITS:
            done = f"{show_time(ns - span.start_ns)} of {show_time(span.duration_ns)}"
            basis = f" ({span.cost.basis})" if span.cost else ""
            now.running.append(_activity(trace, span, done + basis))
        elif span.start_ns <= ns or (span.ready_ns is not None and span.ready_ns <= ns):
            now.waiting.append(_activity(trace, span, _waits_for(causes, span, ns)))
        else:
            now.queued.append(_activity(trace, span, f"starts in {show_time(span.start_ns - ns)}"))
    by_name = Counter[str]()
    by_device = Counter[int]()
    for change in trace.memory:
        if change.ns <= ns:
            by_name[change.name] += change.bytes
            by_device[change.device] += change.bytes
    now.memory_bytes.update(sorted(by_device.items()))
    now.tensors.update((name, size) for name, size in by_name.most_common() if size > 0)
    return now


def _appears_ns(span: Span) -> int:
    """Return when a span first shows: a task when it is queued, and any other when it starts."""
    return span.queued_ns if span.cost and span.queued_ns is not None else span.start_ns


def _activity(trace: Trace, span: Span, detail: str) -> Activity:
    lane = trace.lanes[span.lane]
    return Activity(
        lane.name, lane.device, span.id, span.name, span.kind, location(trace, span), detail
    )


def _name_of_giver(trace: Trace, span: Span) -> str:
    if span.cost:  # a stream callback
        return describe(trace, span)
    lane = trace.lanes[span.lane]
    return f"the {'task' if lane.on_loop else 'thread'} {lane.name!r}"


def _waits_for(causes: Causes, span: Span, ns: int) -> str:
    trace = causes.trace
    awaited = [each for id in span.after if (each := causes.spans.get(id))]
    if not span.cost and span.ready_ns is not None and span.ready_ns <= ns:
        return "the event loop"
    if span.cause == "timer":
        return f"a timer, for {show_time((span.ready_ns or ns) - ns)} more"
    if span.cause == "task":
        givers = causes.steps[span.id].after if span.id in causes.steps else ()
        names = dict.fromkeys(_name_of_giver(trace, each) for each in givers)
        return " and ".join(names) or (
            "another thread" if span.kind == "blocked" else "another task"
        )
    if span.kind == "collective":
        late_ranks = (
            each for each in causes.peers_of(span) if (each.ready_ns or each.start_ns) > ns
        )
        devices = [trace.lanes[each.lane].device for each in late_ranks]
        return f"the ranks on devices {devices}" if devices else "its link"
    if span.cost and span.cost.resource and awaited:
        holder = describe(trace, awaited[0])
        return f"the {span.cost.resource} {span.cause}, until the end of {holder}"
    pending = [describe(trace, each) for each in awaited if each.end_ns > ns]
    if not pending:
        return "word from the device" if awaited else "something that the trace does not show"
    text = " and ".join(pending)
    return f"{text} (inferred)" if span.inferred else text
