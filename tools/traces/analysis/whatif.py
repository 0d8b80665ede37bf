"""What-if: a trace as it would be if some of its work took another time."""

import bisect
import fnmatch
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from ....device.errors import ArgumentError, TraceError, expect
from ....device.units import show_time
from ....scheduler.trace.model import MemoryChange, Span
from ....scheduler.trace.trace import Trace, body_of, header_of, require_timeline
from .causes import Causes
from .contention import changes_who_is_first
from .critical import critical_path, unexplained_ns
from .edits import Edits, Schedule, scaled_cost
from .latency import moved_range
from .meetings import absent_wait_ns, kind_of_collective
from .rerun import Rerun
from .spans import HAND_OVER

_LARGEST_FACTOR = 1e6
_MAX_NAMES = 12


def what_if(trace: Trace, scale: Mapping[str, float], host_scale: float) -> Trace:
    """Implement `Trace.what_if`."""
    expect(scale, Mapping, "what_if scale")
    require_timeline(trace, "a what-if")
    causes = Causes(trace)
    edits = _edits(causes, scale, host_scale)
    # A seed shuffles the event loop, and some wake-ups leave no span. So if nothing is scaled,
    # the host tasks keep their recorded order.
    unchanged = all(factor == 1 for factor in (*scale.values(), host_scale))
    run = reschedule(causes, edits, in_order=unchanged)
    changes = [f"{name} x {factor:g}" for name, factor in scale.items()]
    if host_scale != 1:
        changes.append(f"the host x {host_scale:g}")
    if not changes and not causes.imported and run.duration_ns != trace.duration_ns:
        changes = ["no change, but the trace does not hold all that it waited for"]
    header = header_of(trace)
    if changes:
        notes = [note for note in caveats(causes, edits, run) if note not in header.notes]
        header = replace(
            header,
            totals={},
            steps=[],
            links=[],
            changes=header.changes + changes,
            notes=header.notes + notes,
        )
    moved = (
        _moved_spans(causes, run)
        if isinstance(run, Rerun)
        else _moved_in_profile(causes, edits, run)
    )
    spans = dict(moved)
    memory = _moved_memory(causes, spans)
    spans |= _moved_with_others(causes, spans, run)
    body = body_of(trace)
    kept = [spans[span.id] for span in body.spans if span.id in spans]
    added = [span for id, span in spans.items() if id not in causes.spans]
    result = Trace(header, replace(body, spans=kept + added, memory=memory))
    ns = unexplained_ns(critical_path(Causes(result))) if changes and causes.imported else 0
    if ns > result.duration_ns / 20:
        result.notes.append(
            f"Gaps that the profile does not explain take {show_time(ns)} of the new critical "
            "path. Whether they would shrink too cannot be worked out."
        )
    return result


def reschedule(causes: Causes, edits: Edits, in_order: bool = False) -> Schedule:
    """Schedule the trace again with these edits.

    Host tasks that overtake each other can deadlock where the real program would have taken another
    branch. If that happens, a second attempt keeps them in the recorded order, as `in_order` does.
    """
    if causes.imported:
        return causes.graph.run(edits)
    for ordered in (True,) if in_order else (False, True):
        if (run := Rerun(causes, edits, ordered)).finished:
            return run
    raise TraceError("this trace cannot be scheduled again: its dependencies are incomplete")


def caveats(causes: Causes, edits: Edits | None, run: Schedule) -> Iterator[str]:
    """Yield a note for each reason why a what-if on this trace may be wrong."""
    if not isinstance(run, Rerun):
        yield from _caveats_of_profile(causes, edits)
        return
    if header_of(causes.trace).has_hand_overs:
        if any(step.span.cause == "outside" for step in causes.steps.values()):
            yield (
                "Something outside the simulation woke the host. A what-if assumes that it "
                "answered whatever the host did just before, and keeps its delay."
            )
        if changes_who_is_first(causes, run):
            yield (
                "Host tasks or threads compete for items, locks or permits. Each gets the one that "
                "it got in the recorded run, but the changed program may deal them differently."
            )
    elif any(_is_woken_by_a_signal(causes, step.span) for step in causes.steps.values()):
        bound = ""
        if edits and (other := Rerun(causes, edits, True)).finished:
            bound = (
                f" With their turns in the recorded order, it is {show_time(other.duration_ns)}."
            )
        yield (
            "Host tasks or threads signal each other, and a get or an acquire that did not have to "
            f"wait is not in the trace, so a task may run ahead of its input here.{bound}"
        )
    calls = {step.span.name for step in causes.steps.values()}
    if causes.trace.seed:
        yield "Each task keeps the delay that the seed gave it, which another run would deal anew."
    if "stream.abort" in calls:
        yield "A stream was aborted. A what-if has only the work that ran, up to where it was cut."
    if any(call.endswith(".query") for call in calls):
        yield "The host polls. A what-if keeps the number of polls, which the program would not."


def _caveats_of_profile(causes: Causes, edits: Edits | None) -> Iterator[str]:
    yield "A what-if on a profile keeps the gaps that it cannot explain, and ignores contention."
    if not edits:
        return
    if any(absent_wait_ns(causes.spans[id]) for id in edits.costs):
        yield "The collectives wait for ranks that are not in the profile. That wait is scaled too."


def _is_woken_by_a_signal(causes: Causes, span: Span) -> bool:
    """Tell whether another host task or thread woke this span, other than by a start or an end."""
    if span.cause == "outside":
        return True
    signalled = span.cause == "task" and span.name == "await"
    return signalled and any(each.lane != span.lane for each in causes.steps[span.id].after)


def _edits(causes: Causes, scale: Mapping[str, float], host_scale: float) -> Edits:
    """Check the user's factors, and turn them into a new duration for each span."""
    for name, factor in (*scale.items(), ("the host", host_scale)):
        expect(name, str, "what_if scale")
        if not isinstance(factor, int | float) or not 0 <= factor <= _LARGEST_FACTOR:
            raise ArgumentError(
                f"scaling {name}: expected a factor from 0 to {_LARGEST_FACTOR:g}, found {factor!r}"
            )
    groups = defaultdict(list)
    for span in causes.spans.values():
        if span.kind == "host" or (span.cost and span.cost.ns and not causes.is_part(span)):
            groups[span.name, span.kind].append(span)
    for pattern in scale:
        if not any(_matches(pattern, *key) for key in groups):
            names = list(dict.fromkeys(name for name, kind in groups if kind != "host"))
            listed = ", ".join(names[:_MAX_NAMES]) or "none"
            if len(names) > _MAX_NAMES:
                listed += ", ..."
            raise ArgumentError(
                f"scaling {pattern!r}: no task that takes time has that name or kind; "
                f"there are {listed}"
            )
    edits = Edits(launch_factor=host_scale * scale.get("host", 1))
    if causes.imported and host_scale != 1:
        if not causes.graph.has_launches:
            raise TraceError(
                f"the gain of another host cannot be worked out: {header_of(causes.trace).source} "
                "does not say which call launched each task; open the timeline or the database"
            )
        edits.gap_factors = dict.fromkeys(causes.steps, host_scale)
    for (name, kind), spans in groups.items():
        factor = math.prod(by for pattern, by in scale.items() if _matches(pattern, name, kind))
        for span in spans:
            if span.cost and factor == 1:
                continue
            if span.cost:
                edits.costs[span.id] = scaled_cost(span.cost, factor)
            else:
                edits.host_ns[span.id] = round(span.duration_ns * factor * host_scale)
    return edits


def _matches(pattern: str, name: str, kind: str) -> bool:
    """Tell whether a key of `scale` selects the spans of this name and kind.

    In a profile, a step of a collective that is not itself in the file counts as a collective.
    """
    in_collective = (pattern == "collective" and kind == "step") or (
        kind == "collective" and pattern == kind_of_collective(name)
    )
    by_glob = kind != "host" and fnmatch.fnmatchcase(name, pattern)
    return pattern in (name, kind) or by_glob or in_collective


def _moved_spans(causes: Causes, run: Rerun) -> Iterator[tuple[int, Span]]:
    """Yield the id and the new span of each task, and of each call and wait of the host."""
    queue_wait_ids = defaultdict[int, list[int]](list)
    for id, times in run.times.items():
        if (old := causes.spans[id]).cause == "queue full":
            queue_wait_ids[causes.call_of_queue_wait[id]].append(id)
        elif old.name == HAND_OVER and id in run.given_ns:
            start, _, end = times
            given = run.given_ns[id]
            yield id, replace(old, start_ns=start, end_ns=end, queued_ns=given, ready_ns=given)
        else:
            yield id, _moved_host_span(old, *times)
    unused_ids = itertools.count(max(causes.spans, default=0) + 1)
    for call, start, end, oldest in run.stalls:
        id = queue_wait_ids[call.id].pop(0) if queue_wait_ids[call.id] else next(unused_ids)
        wait = Span(id, "a full queue", "blocked", call.lane, start, end, call.site)
        after: tuple[int, ...] = (run.ids[oldest.id],)
        yield id, replace(wait, queued_ns=start, ready_ns=end, cause="queue full", after=after)
    for id, new in run.spans.items():
        old = causes.spans[id]
        after = tuple([run.ids.get(each, each) for each in new.after])
        own = {"kind": old.kind, "lane": old.lane, "site": old.site, "detail": old.detail}
        yield id, replace(new, id=id, after=after, **own)


def _moved_host_span(old: Span, start: int, ready: int, end: int) -> Span:
    if old.ready_ns is None or old.queued_ns is None:
        return replace(old, start_ns=start, end_ns=end)
    ready += min(old.ready_ns - old.start_ns, 0)
    queued = ready if old.queued_ns == old.ready_ns else old.queued_ns - old.start_ns + start
    return replace(old, start_ns=start, end_ns=end, queued_ns=min(queued, ready), ready_ns=ready)


def _moved_in_profile(causes: Causes, edits: Edits, run: Schedule) -> Iterator[tuple[int, Span]]:
    for id in causes.graph.starts:
        old = causes.spans[id]
        start, end = run.times_of(id)
        if not old.cost:
            yield id, _moved_host_span(old, start, end, end)
            continue
        queued_ns = old.queued_ns
        if queued_ns is not None and (call := causes.launch_of(old)):
            edges = zip((call.start_ns, call.end_ns), run.times_of(call.id), strict=True)
            queued_ns = min(_time_map(list(edges), interpolate=True)(queued_ns), start)
        cost = edits.costs.get(id, old.cost)
        yield id, replace(old, start_ns=start, end_ns=end, queued_ns=queued_ns, cost=cost)


def _moved_memory(causes: Causes, moved: dict[int, Span]) -> list[MemoryChange]:
    """Move each allocation and release as far as the span that last ended before it has moved."""
    ends = [
        (causes.spans[id].end_ns, new.end_ns) for id, new in moved.items() if id in causes.spans
    ]
    new_time = _time_map(ends, interpolate=False)
    changes = (replace(change, ns=new_time(change.ns)) for change in causes.trace.memory)
    return sorted(changes, key=lambda change: change.ns)


def _moved_with_others(causes: Causes, moved: dict[int, Span], run: Schedule) -> dict[int, Span]:
    """Stretch each pipe's span and collective's part with its task, and move the ranges."""
    carried = {}
    for span in causes.spans.values():
        if (span.kind in ("pipe", "mark") or causes.is_part(span)) and span.parent in moved:
            old, new = causes.spans[span.parent], moved[span.parent]
            edges = [(old.start_ns, new.start_ns), (old.end_ns, new.end_ns)]
            new_time = _time_map(edges, interpolate=True)
            start, end = new_time(span.start_ns), new_time(span.end_ns)
        elif span.kind in ("range", "pipe") or (causes.imported and span.id not in moved):
            start, end = moved_range(causes, span, run)
        else:
            continue
        carried[span.id] = replace(span, start_ns=start, end_ns=max(end, start))
    return carried


def _time_map(pairs: list[tuple[int, int]], interpolate: bool) -> Callable[[int], int]:
    """Return a function from old times to new times, given some pairs of an old and a new time.

    Without `interpolate`, a time between two pairs moves as far as the earlier pair did.
    """
    pairs = sorted(pairs) or [(0, 0)]

    def new_time(ns: int) -> int:
        at = max(bisect.bisect_right(pairs, ns, key=lambda pair: pair[0]) - 1, 0)
        old, new = pairs[at]
        next_old, next_new = pairs[min(at + 1, len(pairs) - 1)]
        if interpolate and old <= ns < next_old:
            return new + (ns - old) * (next_new - new) // (next_old - old)
        return new + ns - old

    return new_time
