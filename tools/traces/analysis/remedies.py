"""Changes that are worth pricing: each in words, and as the edits of a what-if."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ....scheduler.trace.model import Span
from .causes import Causes
from .critical import Stretch
from .delays import Delay, blocking_copy, describe, place
from .rerun import Edits
from .whatif import scaled

_FASTER, _SMALL = 3, 4
_FASTER_HOST = "Halve all the host's time, in calls and between them"
_FEWER_CALLS = "Halve the host's time in calls: make fewer, or replay a graph"


class Remedy(NamedTuple):
    what: str
    edits: Edits
    """Empty if no what-if can stand for it."""
    at_most: bool = False


def for_path(causes: Causes, path: list[Stretch]) -> Iterator[Remedy]:
    """Halving each of the things that take most of the critical path."""
    times = Counter[str]()
    for stretch in path:
        if stretch.kind != "gap" or (causes.imported and stretch.span in causes.steps):
            times[_halving(causes, causes.spans[stretch.span])] += stretch.end_ns - stretch.start_ns
    for what, _ in times.most_common(_FASTER):
        edits = Edits(lead_scale=0.5 if what == _FASTER_HOST else 1)
        for span in causes.spans.values():
            if span.cost and _halving(causes, span) == what:
                edits.costs[span.id] = scaled(span.cost, 0.5)
            elif span.kind == "host" and _halving(causes, span) == what:
                edits.host_ns[span.id] = span.duration_ns // 2
        yield Remedy(what, edits)


def _halving(causes: Causes, span: Span) -> str:
    if causes.imported and span.kind in ("collective", "step", "wait"):
        return "Make the collectives twice as fast"
    if causes.imported and not span.cost:
        return _FASTER_HOST
    named = span.cost or span.name == "host_work"
    return f"Make {span.name} twice as fast" if named else _FEWER_CALLS


def for_gaps(causes: Causes, group: list[Delay]) -> Remedy | None:
    """For gaps that have one cause at one line."""
    trace, longest = causes.trace, max(group, key=lambda delay: delay.ns)
    task, cause, blamed = longest.task, longest.cause, longest.blamed
    if not blamed:
        return None
    at = f" at {place(trace, blamed)}" * bool(place(trace, blamed))
    if cause == "event":  # only the checker knows that a wait is not needed
        line, edits = str(trace.sites[blamed.site]), Edits(dropped=_alike(causes, blamed))
        fixes = [f.fix for f in trace.findings if f.kind == "broad-wait" and line in f.sites[:1]]
        each = "; in a loop, keep an event for each buffer" * (len(edits.dropped) > 1)
        return Remedy(f"Narrow the wait{at}: {fixes[0]}{each}", edits, True) if fixes else None
    if cause == "blocked" and (copy := blocking_copy(causes, blamed)) and copy.cost:
        if copy.cost.resource != "h2d":
            return Remedy(f"Download into npu.pinned memory{at}, and wait for it later", Edits())
        what = f"Upload from npu.pinned memory with stream.memcpy{at}, which does not block"
        return Remedy(what, Edits(dropped=_alike(causes, blamed)))
    if cause in ("blocked", "await") and blamed.cause == "device":
        what = f"Queue the next work before the host waits{at}, if it does not need the result"
        return Remedy(what, Edits(dropped={each.blamed.id for each in group if each.blamed}), True)
    if cause == "copy engine" and task.duration_ns * _SMALL < blamed.duration_ns:
        what = f"Queue {describe(trace, task)} before {describe(trace, blamed)}"
        costs = {d.task.id: replace(d.task.cost, resource=None) for d in group if d.task.cost}
        return Remedy(f"{what}: one engine serves them in turn", Edits(costs=costs), True)
    return _sharing_cores(causes, task, blamed) if cause == "cores" else None


def _alike(causes: Causes, span: Span) -> set[int]:
    key = span.site, span.kind, span.name
    return {id for id, each in causes.spans.items() if (each.site, each.kind, each.name) == key}


def _sharing_cores(causes: Causes, task: Span, holder: Span) -> Remedy | None:
    """The holder is taken to slow down in proportion."""
    if not (task.cost and holder.cost and holder.cost.resource == task.cost.resource):
        return None
    total, edits = causes.trace.chip.get(f"{task.cost.resource}_cores"), Edits()
    if not isinstance(total, int) or (left := total - task.cost.units) >= holder.cost.units:
        return None
    small, large = (describe(causes.trace, each) for each in (task, holder))
    if left < 1:
        return Remedy(f"{small} takes every core: give it and {large} fewer", edits)
    for id in _alike(causes, holder):
        if (cost := causes.spans[id].cost) and cost.units > left:
            edits.costs[id] = replace(cost, ns=round(cost.ns * cost.units / left), units=left)
    how = f", with tiling=ops.Tiling(cores={left})" * bool(holder.detail)
    return Remedy(f"Cap {large} at {left} cores{how}, so that {task.name} fits beside it", edits)
