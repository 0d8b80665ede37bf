"""Why a task did not start sooner, and how long the host's loop was ever held."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

from ...device.units import show_time
from .model import WAITS, Span
from .summary import by_stream
from .trace import Trace


class Delay(Struct, frozen=True):
    ns: int
    task: Span
    why: str


def delays(trace: Trace) -> Iterator[Delay]:
    """Every stretch in which a stream did no work, blamed on what held its next task."""
    spans = {span.id: span for span in trace.spans}
    held = [span for span in trace.spans if span.kind in ("blocked", "await", "host")]
    for lane in by_stream(trace).values():
        free_ns, waits = trace.start_ns, []
        for span in sorted(lane, key=lambda span: span.id):
            if span.kind == "wait":
                waits.append(span)
            elif span.kind != "record":
                yield from _before(trace, spans, held, span, waits, free_ns)
                free_ns, waits = span.end_ns, []


def _before(
    trace: Trace,
    spans: dict[int, Span],
    held: list[Span],
    task: Span,
    waits: list[Span],
    free_ns: int,
) -> Iterator[Delay]:
    queued_ns, ready_ns = task.queued_ns or 0, task.ready_ns or 0
    for wait in waits:
        if wait.after and (record := spans.get(wait.after[0])) and wait.end_ns > queued_ns:
            why = f"by the wait at {_at(trace, wait)}, for the {describe(trace, record)}"
            yield Delay(wait.end_ns - max(wait.start_ns, queued_ns), task, why)
    if task.start_ns > ready_ns and task.cost and (holder := spans.get(task.after[0])):
        needs = "cores" if task.cause == "cores" else "copy engine"
        why = f"waiting for the {task.cost.resource} {needs}, held by {describe(trace, holder)}"
        yield Delay(task.start_ns - ready_ns, task, why)
    if queued_ns > free_ns:
        why = f"because the host had not queued it yet{_host_was(trace, spans, held, task)}"
        yield Delay(queued_ns - free_ns, task, why)


def _host_was(trace: Trace, spans: dict[int, Span], held: list[Span], task: Span) -> str:
    """The longest of the host's last few spans before it queued `task`."""
    if (call := spans.get(task.parent or 0)) is None:
        return ""
    end = bisect.bisect_left(held, call.start_ns, key=lambda span: span.start_ns)
    recent = (s for s in held[max(end - 16, 0) : end] if s.kind != "await" or s.lane == call.lane)
    if (longest := max(recent, key=lambda span: span.duration_ns, default=None)) is None:
        return ""
    doing = {"blocked": "been blocked in", "await": "waited in an"}.get(longest.kind, "been in")
    return f": it had {doing} {describe(trace, longest)} for {show_time(longest.duration_ns)}"


def stalls(trace: Trace) -> Iterator[list[Span]]:
    """Each run of host calls that a task made without giving the loop a turn."""
    lanes = defaultdict(list)
    for span in sorted(trace.spans, key=lambda span: span.id):
        if span.kind in ("host", "blocked", "await"):
            lanes[span.lane].append(span)
    for spans in lanes.values():
        for yields, run in itertools.groupby(spans, lambda span: span.kind == "await"):
            if not yields:
                yield list(run)


def work(spans: Iterable[Span]) -> list[Span]:
    return [span for span in spans if span.kind not in WAITS and span.kind != "record"]


def describe(trace: Trace, span: Span) -> str:
    on = f" on {span.stream!r}" if span.stream else ""
    return f"{span.name}{on} ({_at(trace, span)})"


def _at(trace: Trace, span: Span) -> str:
    return trace.sites[span.site].brief
