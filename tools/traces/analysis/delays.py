"""Why a task did not start sooner, and how long the host's loop was ever held."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

from ....device.cost import CORES
from ....device.units import show_bytes, show_time
from ....scheduler.trace.model import WAITS, Span
from ....scheduler.trace.trace import Trace
from .causes import Causes

_LOOK_BACK = 16


class Delay(Struct, frozen=True, gc=False):
    """A stretch in which a stream did no work."""

    start_ns: int
    end_ns: int
    task: Span
    """What it ran next."""
    cause: str
    blamed: Span | None = None
    """The wait, the holder of an engine, or the host's span."""

    @property
    def ns(self) -> int:
        return self.end_ns - self.start_ns


def delays(causes: Causes) -> Iterator[Delay]:
    """They cover each stream from the start of the trace to its last task."""
    for spans in causes.tasks.values():
        free_ns, waits, first = causes.trace.start_ns, [], True
        for span in spans if spans[0].stream is not None else ():
            if span.kind == "wait":
                waits.append(span)
            elif span.kind not in ("record", "other"):
                for end_ns, cause, blamed in _holds(causes, span, waits, free_ns):
                    if (end_ns := min(end_ns, causes.works_from(span))) > free_ns:
                        late = first and cause.startswith(("host", "blocked", "await", "unknown"))
                        yield Delay(free_ns, end_ns, span, "start" if late else cause, blamed)
                        free_ns = end_ns
                free_ns, waits, first = span.end_ns, [], False


def _holds(
    causes: Causes, task: Span, waits: list[Span], free_ns: int
) -> Iterator[tuple[int, str, Span | None]]:
    """Until when each thing held the task."""
    if (task.queued_ns or 0) > free_ns:
        yield task.queued_ns or 0, *_host_was(causes, task, free_ns)
    for wait in waits:
        yield wait.end_ns, "event" if wait.after or not causes.imported else "unknown", wait
    named = causes.spans.get(task.after[0]) if task.after else None
    if causes.imported:
        yield task.start_ns, "event" if named else "unknown", task if named else None
    elif task.kind == "collective":
        yield task.end_ns, "ranks", max(causes.awaited_by(task), key=_arrival, default=None)
    elif task.cost and task.cost.resource:
        yield task.start_ns, "cores" if task.cost.resource in CORES else "copy engine", named


def _arrival(task: Span) -> int:
    return task.ready_ns or 0


def _host_was(causes: Causes, task: Span, free_ns: int) -> tuple[str, Span | None]:
    """A wait that lasted into the gap is to blame, or else the longest of the last few calls."""
    if not (step := causes.steps.get(task.parent or 0)):
        return "host", None
    if (hold := step.hold) and hold.end_ns >= free_ns and hold.duration_ns:
        holder = causes.steps[hold.id].holder
        if holder and hold.end_ns - (hold.ready_ns or 0) > (hold.end_ns - free_ns) / 2:
            return "blocked" if holder.kind == "blocked" else "host", holder
        return hold.kind, hold
    recent = [step.span]
    while len(recent) < _LOOK_BACK and (span := causes.steps[recent[-1].id].previous):
        if span.end_ns <= free_ns:
            break
        recent.append(span)
    return "host", max(recent, key=lambda span: span.end_ns - max(span.start_ns, free_ns))


def why(causes: Causes, delay: Delay) -> str:
    """Follows the words "it was delayed"."""
    trace, blamed, cost = causes.trace, delay.blamed, delay.task.cost
    if delay.cause == "event" and blamed:
        records = " and ".join(describe(trace, each) for each in _behind(causes, blamed))
        by = "by the wait" + f" at {place(trace, blamed)}" * bool(place(trace, blamed))
        return f"{by}, for {records or 'an event'}" + " (inferred)" * blamed.inferred
    if delay.cause == "ranks":
        device = (
            trace.lanes[blamed.lane].device if blamed and _arrival(blamed) == delay.end_ns else None
        )
        return (
            "waiting for its link" if device is None else f"waiting for the rank on device {device}"
        )
    if delay.cause in ("cores", "copy engine") and cost:
        holder = f", held by {describe(trace, blamed)}" if blamed else ""
        return f"waiting for the {cost.resource} {delay.cause}{holder}"
    if delay.cause == "unknown" or (delay.cause == "start" and delay.task.queued_ns is None):
        return "by something that the profile does not show"
    if causes.imported and blamed and blamed.duration_ns * 2 < delay.ns:
        return "because the host had not queued it yet: it was busy between the calls on record"
    return "because the host had not queued it yet" + (
        f": {_doing(causes, blamed)}" if blamed else ""
    )


def _behind(causes: Causes, wait: Span) -> Iterator[Span]:
    """A record stands for the work before it."""
    for record in causes.awaited_by(wait):
        earlier = causes.before.get(record.id)
        yield earlier if record.kind == "record" and earlier and earlier.duration_ns else record


def _doing(causes: Causes, span: Span) -> str:
    what, took = describe(causes.trace, span), show_time(span.duration_ns)
    if copy := blocking_copy(causes, span):
        size = show_bytes(copy.cost.copied_bytes if copy.cost else 0)
        return f"a {size} copy with pageable memory had blocked it in {what} for {took}"
    if span.kind == "await":
        on = {"timer": "a sleep", "device": "the device"}.get(span.cause or "", "another task")
        return f"it had waited on {on}, in {what} for {took}"
    return f"it had been {'blocked ' * (span.kind == 'blocked')}in {what} for {took}"


def blocking_copy(causes: Causes, span: Span) -> Span | None:
    """The copy that the host was blocked on, if it was one that it had just queued itself."""
    if span.kind == "blocked" and len(span.after) == 1 and (step := causes.steps.get(span.id)):
        copy = causes.spans.get(span.after[0])
        if copy and copy.kind == "copy" and step.previous and copy.parent == step.previous.id:
            return copy
    return None


def stalls(trace: Trace) -> Iterator[list[Span]]:
    """Each run of host calls that a task made without giving the loop a turn."""
    lanes = defaultdict(list)
    for span in sorted(trace.spans, key=lambda span: span.id):
        if span.kind in ("host", "blocked", "await") and span.name != "join":
            lanes[span.lane].append(span)
    for spans in lanes.values():
        for yields, run in itertools.groupby(spans, lambda span: span.kind == "await"):
            if not yields:
                yield list(run)


def work(spans: Iterable[Span]) -> list[Span]:
    return [span for span in spans if span.kind not in WAITS and span.kind != "record"]


def describe(trace: Trace, span: Span) -> str:
    on, at = f" on {span.stream!r}" if span.stream else "", place(trace, span)
    return f"{span.name}{on}" + f" ({at})" * bool(at)


def place(trace: Trace, span: Span) -> str:
    """Its source line, if that is known."""
    return trace.sites[span.site].brief if trace.sites[span.site].line else ""
