"""Changes that may shorten a run. Each is given in words, and as the edits of a what-if."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ....scheduler.trace.model import Span
from .causes import Causes
from .critical import Stretch
from .delays import Delay, blocking_copy
from .rerun import Edits
from .spans import at_location, describe
from .whatif import scaled_cost

_MAX_PATH_REMEDIES = 3
_SHORT_COPY_RATIO = 4
"""A copy is worth queueing first if the copy that held it up is this many times longer."""
_FASTER_HOST = "Halve all the host's time, in calls and between them"
_FEWER_CALLS = "Halve the host's time in calls: make fewer, or replay a graph"


class Remedy(NamedTuple):
    """A change to suggest. Its `what` and `at_most` become those of a `Change`."""

    what: str
    edits: Edits
    """The edits are empty if no what-if can stand for the change."""
    at_most: bool = False


def remedies_for_path(causes: Causes, path: list[Stretch]) -> Iterator[Remedy]:
    """Suggest halving each of the few things that take most of the critical path."""
    times = Counter[str]()
    for stretch in path:
        if stretch.kind != "gap" or (causes.imported and stretch.span in causes.steps):
            what = _speed_up_advice(causes, causes.spans[stretch.span])
            times[what] += stretch.end_ns - stretch.start_ns
    for what, _ in times.most_common(_MAX_PATH_REMEDIES):
        edits = Edits(lead_scale=0.5 if what == _FASTER_HOST else 1)
        for span in causes.spans.values():
            if span.cost and _speed_up_advice(causes, span) == what:
                edits.costs[span.id] = scaled_cost(span.cost, 0.5)
            elif span.kind == "host" and _speed_up_advice(causes, span) == what:
                edits.host_ns[span.id] = span.duration_ns // 2
        yield Remedy(what, edits)


def _speed_up_advice(causes: Causes, span: Span) -> str:
    """Say how to halve a span's time. Spans with the same advice are halved together."""
    if causes.imported and span.kind in ("collective", "step", "wait"):
        return "Make the collectives twice as fast"
    if causes.imported and not span.cost:
        return _FASTER_HOST
    if span.cost or span.name == "host_work":
        return f"Make {span.name} twice as fast"
    return _FEWER_CALLS


def remedy_for_gaps(causes: Causes, group: list[Delay]) -> Remedy | None:
    """Suggest a change for idle gaps that have one cause at one line, if one is known."""
    trace = causes.trace
    longest = max(group, key=lambda delay: delay.ns)
    task = longest.task
    cause = longest.cause
    blamed = longest.blamed
    if not blamed:
        return None
    at = at_location(trace, blamed)
    if cause == "event":
        return _narrow_wait(causes, blamed)
    if cause == "blocked" and (copy := blocking_copy(causes, blamed)) and copy.cost:
        if copy.cost.resource != "h2d":
            return Remedy(f"Download into npu.pinned memory{at}, and wait for it later", Edits())
        what = f"Upload from npu.pinned memory with stream.memcpy{at}, which does not block"
        return Remedy(what, Edits(dropped=_ids_of_repeats(causes, blamed)))
    if cause in ("blocked", "await") and blamed.cause == "device":
        what = f"Queue the next work before the host waits{at}, if it does not need the result"
        return Remedy(what, Edits(dropped={each.blamed.id for each in group if each.blamed}), True)
    if cause == "copy engine" and task.duration_ns * _SHORT_COPY_RATIO < blamed.duration_ns:
        what = f"Queue {describe(trace, task)} before {describe(trace, blamed)}"
        copies = (delay.task for delay in group)
        costs = {each.id: replace(each.cost, resource=None) for each in copies if each.cost}
        return Remedy(f"{what}: one engine serves them in turn", Edits(costs=costs), True)
    return _share_cores(causes, task, blamed) if cause == "cores" else None


def _narrow_wait(causes: Causes, wait: Span) -> Remedy | None:
    """Repeat the checker's advice on a wait. Only the checker knows that a wait is not needed."""
    trace = causes.trace
    line = str(trace.sites[wait.site])
    fixes = [
        finding.fix
        for finding in trace.findings
        if finding.kind == "broad-wait" and line in finding.sites[:1]
    ]
    if not fixes:
        return None
    edits = Edits(dropped=_ids_of_repeats(causes, wait))
    what = f"Narrow the wait{at_location(trace, wait)}: {fixes[0]}"
    if len(edits.dropped) > 1:
        what += "; in a loop, keep an event for each buffer"
    return Remedy(what, edits, at_most=True)


def _ids_of_repeats(causes: Causes, span: Span) -> set[int]:
    """Return the ids of all spans with the site, kind and name of this one."""
    key = span.site, span.kind, span.name
    return {id for id, each in causes.spans.items() if (each.site, each.kind, each.name) == key}


def _share_cores(causes: Causes, task: Span, holder: Span) -> Remedy | None:
    """Suggest fewer cores for `holder`, so that `task` can run beside it.

    The what-if assumes that the holder slows down in proportion.
    """
    if not (task.cost and holder.cost and holder.cost.resource == task.cost.resource):
        return None
    total = causes.trace.chip.get(f"{task.cost.resource}_cores")
    if not isinstance(total, int) or (left := total - task.cost.units) >= holder.cost.units:
        return None
    small = describe(causes.trace, task)
    large = describe(causes.trace, holder)
    edits = Edits()
    if left < 1:
        return Remedy(f"{small} takes every core: give it and {large} fewer", edits)
    for id in _ids_of_repeats(causes, holder):
        if (cost := causes.spans[id].cost) and cost.units > left:
            edits.costs[id] = replace(cost, ns=round(cost.ns * cost.units / left), units=left)
    how = f", with tiling=ops.Tiling(cores={left})" if holder.detail else ""
    return Remedy(f"Cap {large} at {left} cores{how}, so that {task.name} fits beside it", edits)
