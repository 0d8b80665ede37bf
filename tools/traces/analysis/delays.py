"""Why each task did not start sooner."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter

from msgspec import Struct

from ....device.cost import CORES
from ....device.units import show_bytes, show_time
from ....scheduler.trace.model import Span
from .causes import Causes
from .graph import SHORT_GAP_NS, SLOW_LAUNCH_NS, ProfileGraph
from .spans import at_location, describe

_MAX_RECENT_CALLS = 16
"""How many of the host's spans are searched for the one that made a launch late."""


class Delay(Struct, frozen=True, gc=False):
    """An interval in which a stream did no work."""

    start_ns: int
    end_ns: int
    task: Span
    """The task that the stream ran next."""
    cause: str
    blamed: Span | None = None
    """The span that is responsible: a wait, the task that held an engine, or a span of the host."""

    @property
    def ns(self) -> int:
        return self.end_ns - self.start_ns


def delays(causes: Causes) -> Iterator[Delay]:
    """Yield the idle time of each stream, from the start of the trace to the stream's last task."""
    for spans in _streams(causes):
        free_ns = causes.trace.start_ns
        waits: list[Span] = []
        is_first = True
        for span in spans:
            if span.kind == "wait":
                waits.append(span)
            elif span.kind not in ("record", "other"):
                for until_ns, cause, blamed in _obstacles(causes, span, waits, free_ns):
                    end_ns = min(until_ns, causes.work_start_ns(span))
                    if end_ns > free_ns:
                        if is_first and cause in ("host", "blocked", "await", "unknown"):
                            cause = "start"
                        yield Delay(free_ns, end_ns, span, cause, blamed)
                        free_ns = end_ns
                free_ns = max(span.end_ns, free_ns)
                waits = []
                is_first = False


def _streams(causes: Causes) -> Iterable[list[Span]]:
    """Return each stream's tasks. In a profile, those that overlap lie on several lanes."""
    streams = defaultdict[object, list[Span]](list)
    for lane, tasks in causes.tasks.items():
        if tasks[0].stream is not None:  # Blocking copies have no stream.
            streams[causes.trace.lanes[lane] if causes.imported else lane] += tasks
    return (sorted(tasks, key=attrgetter("start_ns", "end_ns", "id")) for tasks in streams.values())


def _obstacles(
    causes: Causes, task: Span, waits: list[Span], free_ns: int
) -> Iterator[tuple[int, str, Span | None]]:
    """Yield each thing that held the task back: until when, the cause, and the span to blame."""
    if causes.imported:
        yield from _profiled_obstacles(causes, task, waits, free_ns)
        return
    if (task.queued_ns or 0) > free_ns:
        yield task.queued_ns or 0, *_blame_late_launch(causes, task, free_ns)
    for wait in waits:
        yield wait.end_ns, "event", wait
    awaited = causes.spans.get(task.after[0]) if task.after else None
    if task.kind == "collective":
        yield task.end_ns, "ranks", max(causes.peers_of(task), key=_arrival_ns, default=None)
    elif task.cost and task.cost.resource:
        yield task.start_ns, "cores" if task.cost.resource in CORES else "copy engine", awaited


def _profiled_obstacles(
    causes: Causes, task: Span, waits: list[Span], free_ns: int
) -> Iterator[tuple[int, str, Span | None]]:
    if task.kind == "collective":  # Until it is due, its lane has no work to be late with.
        yield task.start_ns, "start", None
        yield task.end_ns, "ranks", max(causes.peers_of(task), key=_arrival_ns, default=None)
        return
    graph = causes.graph
    holder = graph.span_at(graph.held_by[graph.starts[task.id]])
    if holder and not holder.cost:
        usual_ns = max(graph.usual_launch_ns[causes.trace.lanes[task.lane].device], 0)
        until_ns = (task.queued_ns or 0) + usual_ns + SLOW_LAUNCH_NS
        yield min(until_ns, task.start_ns), *_blame_profiled_host(graph, holder, free_ns - usual_ns)
    for wait in waits:
        yield wait.end_ns, "event" if wait.after else "unknown", wait
    if holder and holder.cost and holder.stream != task.stream:
        if task.start_ns - holder.end_ns > SHORT_GAP_NS:
            yield holder.end_ns, "event", task
        else:
            yield task.start_ns, "event", task
    yield task.start_ns, "unknown", None


def _blame_profiled_host(graph: ProfileGraph, launch: Span, free_ns: int) -> tuple[str, Span]:
    """Go back from a late launch, across threads, to a blocking call or to the longest call."""
    node = graph.starts[launch.id] + 1
    longest_ns, longest = 0, launch
    for _ in range(2 * _MAX_RECENT_CALLS):
        span = graph.span_at(node)
        if not span or span.cost or graph.times[node] <= free_ns:
            break
        source = graph.held_by[node]
        if span.kind == "blocked" and node % 2 and source in graph.task_nodes:
            return "blocked", span
        if (ns := graph.times[node] - max(graph.times[source], free_ns)) > longest_ns:
            longest_ns, longest = ns, span
        node = source
    return "host", longest


def _arrival_ns(task: Span) -> int:
    return task.start_ns if task.ready_ns is None else task.ready_ns


def _blame_late_launch(causes: Causes, task: Span, free_ns: int) -> tuple[str, Span | None]:
    """Return the cause and the host's span to blame, for a task that was queued after `free_ns`.

    A wait that lasted into the gap is to blame, or else the longest of the last few calls.
    """
    if not (step := causes.steps.get(task.parent or 0)):
        return "host", None
    if (wait := step.last_wait) and wait.end_ns >= free_ns and wait.duration_ns:
        # If the wait was mostly for the event loop, blame the span that had the loop.
        holder = causes.steps[wait.id].loop_holder
        if holder and wait.end_ns - (wait.ready_ns or 0) > (wait.end_ns - free_ns) / 2:
            return "blocked" if holder.kind == "blocked" else "host", holder
        return wait.kind, wait
    recent = [step.span]
    while len(recent) < _MAX_RECENT_CALLS and (span := causes.steps[recent[-1].id].previous):
        if span.end_ns <= free_ns:
            break
        recent.append(span)
    return "host", max(recent, key=lambda span: span.end_ns - max(span.start_ns, free_ns))


def describe_cause(causes: Causes, delay: Delay) -> str:
    """Return the cause of a delay, in words that can follow "the task was delayed"."""
    trace = causes.trace
    blamed = delay.blamed
    cost = delay.task.cost
    if delay.cause == "event" and blamed:
        awaited = " and ".join(describe(trace, each) for each in _awaited_work(causes, blamed))
        text = f"by the wait{at_location(trace, blamed)}, for {awaited or 'an event'}"
        return f"{text} (inferred)" if blamed.inferred else text
    if delay.cause == "ranks":
        device = None
        if blamed and _arrival_ns(blamed) == delay.end_ns:
            device = trace.lanes[blamed.lane].device
        if device is None:
            return "waiting for its link"
        return f"waiting for the rank on device {device}"
    if delay.cause in ("cores", "copy engine") and cost:
        holder = f", held by {describe(trace, blamed)}" if blamed else ""
        return f"waiting for the {cost.resource} {delay.cause}{holder}"
    if delay.cause == "unknown" or (delay.cause == "start" and delay.task.queued_ns is None):
        return "by something that the profile does not show"
    text = "because the host had not queued it yet"
    if not blamed:
        return text
    if delay.cause == "host" and causes.imported and blamed.duration_ns * 2 < delay.ns:
        return f"{text}: it was busy between the calls on record"
    return f"{text}: {_describe_host_span(causes, blamed)}"


def _awaited_work(causes: Causes, wait: Span) -> Iterator[Span]:
    """Return the work that a wait was for."""
    return (work_behind(causes, record) for record in causes.awaited_by(wait))


def work_behind(causes: Causes, span: Span) -> Span:
    """Go back from an event's record, through other records and waits, to the work before it."""
    found = span
    for _ in range(_MAX_RECENT_CALLS):
        if found.kind not in ("record", "wait"):
            return found
        earlier = [*causes.awaited_by(found), causes.previous_task.get(found.id)]
        if not (last := max(filter(None, earlier), key=attrgetter("end_ns"), default=None)):
            break
        found = last
    return span


def _describe_host_span(causes: Causes, span: Span) -> str:
    what = describe(causes.trace, span)
    if span.operator:
        what = f"{span.operator}, in {what}"
    took = show_time(span.duration_ns)
    if copy := blocking_copy(causes, span):
        size = show_bytes(copy.cost.copied_bytes if copy.cost else 0)
        memory = " with pageable memory" if is_pageable(causes, span) else ""
        return f"a {size} copy{memory} had blocked it in {what} for {took}"
    if span.kind == "await":
        on = {"timer": "a sleep", "device": "the device"}.get(span.cause or "", "another task")
        return f"it had waited on {on}, in {what} for {took}"
    if span.name == "thread wait" and span.cause == "task":
        return f"it had waited on another thread{at_location(causes.trace, span)} for {took}"
    if span.kind == "blocked":
        return f"it had been blocked in {what} for {took}"
    return f"it had been in {what} for {took}"


def is_pageable(causes: Causes, blocked: Span) -> bool:
    """Tell whether a copy blocked only because its memory was not pinned."""
    site = causes.trace.sites[blocked.site]
    return blocked.name == "stream.memcpy" or any(
        finding.kind == "pageable-copy" and str(site) in finding.sites
        for finding in causes.trace.findings
    )


def blocking_copy(causes: Causes, span: Span) -> Span | None:
    """Return the copy that blocked the host in `span`, if the host had just queued it itself."""
    if span.kind == "blocked" and len(span.after) == 1 and (step := causes.steps.get(span.id)):
        copy = causes.spans.get(span.after[0])
        if copy and copy.kind == "copy" and step.previous and copy.parent == step.previous.id:
            return copy
    return None
