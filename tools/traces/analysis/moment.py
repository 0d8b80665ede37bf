"""The state of a run at one instant."""

from collections import Counter

from msgspec import Struct

from ....device.units import show_time
from ....scheduler.trace.model import WAITS, Span
from ....scheduler.trace.trace import Trace
from .causes import Causes
from .delays import describe, place


class Activity(Struct, frozen=True):
    lane: str
    device: int | None
    span: int
    name: str
    kind: str
    site: str
    detail: str
    """How far it has got, or what it waits for."""


class Moment(Struct, frozen=True):
    ns: int
    running: list[Activity]
    waiting: list[Activity]
    """Host tasks, and tasks at the head of their streams."""
    queued: list[Activity]
    memory_bytes: dict[int, int]
    """By device."""
    tensors: dict[str, int]
    """The bytes in use under each name, the most first."""
    notes: list[str]


def moment(causes: Causes, ns: int) -> Moment:
    trace, now = causes.trace, Moment(ns, [], [], [], {}, {}, causes.trace.notes)
    for span in trace.spans:
        if not _begins(span) <= ns < span.end_ns or span.kind in ("range", "pipe"):
            continue
        if causes.works_from(span) <= ns and span.kind not in WAITS:
            done = f"{show_time(ns - span.start_ns)} of {show_time(span.duration_ns)}"
            basis = f" ({span.cost.basis})" if span.cost else ""
            now.running.append(_activity(trace, span, done + basis))
        elif span.start_ns <= ns or (span.ready_ns is not None and span.ready_ns <= ns):
            now.waiting.append(_activity(trace, span, _waits_for(causes, span, ns)))
        else:
            now.queued.append(_activity(trace, span, f"starts in {show_time(span.start_ns - ns)}"))
    names, devices = Counter[str](), Counter[int]()
    for change in trace.memory:
        if change.ns <= ns:
            names[change.name] += change.bytes
            devices[change.device] += change.bytes
    now.memory_bytes.update(sorted(devices.items()))
    now.tensors.update((+names).most_common())
    return now


def _begins(span: Span) -> int:
    return span.queued_ns if span.cost and span.queued_ns is not None else span.start_ns


def _activity(trace: Trace, span: Span, detail: str) -> Activity:
    lane = trace.lanes[span.lane]
    return Activity(
        lane.name, lane.device, span.id, span.name, span.kind, place(trace, span), detail
    )


def _waits_for(causes: Causes, span: Span, ns: int) -> str:
    trace = causes.trace
    named = [each for id in span.after if (each := causes.spans.get(id))]
    if not span.cost and span.ready_ns is not None and span.ready_ns <= ns:
        return "the event loop"
    if span.cause == "timer":
        return f"a timer, for {show_time((span.ready_ns or ns) - ns)} more"
    if span.cause == "task":
        return (
            " and ".join(dict.fromkeys(f"the task {trace.lanes[e.lane].name!r}" for e in named))
            or "another task"
        )
    if span.kind == "collective":
        late = [
            trace.lanes[e.lane].device for e in causes.awaited_by(span) if (e.ready_ns or 0) > ns
        ]
        return f"the ranks on devices {late}" if late else "its link"
    if span.cost and span.cost.resource and named:
        return (
            f"the {span.cost.resource} {span.cause}, until the end of {describe(trace, named[0])}"
        )
    pending = [describe(trace, each) for each in named if each.end_ns > ns]
    if not pending:
        return "word from the device" if named else "something that the trace does not show"
    return " and ".join(pending) + " (inferred)" * span.inferred
