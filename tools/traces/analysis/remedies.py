"""Changes that may shorten a run. Each is given in words, and as the edits of a what-if."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from ....scheduler.trace.model import Span
from .causes import Causes
from .critical import HOST_GAP, TASK_QUEUE, Stretch
from .delays import Delay, blocking_copy, is_pageable
from .edits import Edits, Remedy, scaled_cost
from .meetings import absent_wait_ns
from .spans import at_location, describe

_MAX_PATH_REMEDIES = 3
_LEAST_SHARE = 0.002
"""Halving what takes less than this share of the path is not worth a what-if."""
_SHORT_COPY_RATIO = 4
"""A copy is worth queueing first if the copy that held it up is this many times longer."""
_FASTER_HOST = "Halve all the host's time, in calls and between them"
FASTER_TRANSFERS = "Make the collectives twice as fast"
_GRAPH_REPLAY = re.compile(r"[.:]replay\b|GraphLaunch|aclmdlRIExecute")


def remedies_for_path(causes: Causes, path: list[Stretch]) -> Iterator[Remedy]:
    """Suggest halving each of the few things that take most of the critical path."""
    fewer_calls = _fewer_calls(causes)

    @functools.cache
    def advice(name: str, kind: str) -> str:
        """Say how to halve a span's time. Spans with the same advice are halved together."""
        if causes.imported and kind in ("collective", "step"):
            return FASTER_TRANSFERS
        if causes.imported and kind in ("host", "blocked"):
            return _FASTER_HOST
        if kind != "host" or name == "host_work":
            return f"Make {name} twice as fast"
        return fewer_calls

    times = Counter[str]()
    for stretch in path:
        span = causes.spans[stretch.span]
        ns = stretch.end_ns - stretch.start_ns
        if stretch.name == TASK_QUEUE:
            times[fewer_calls] += ns
        elif stretch.kind not in ("gap", "wait") or (causes.imported and stretch.name == HOST_GAP):
            times[advice(span.name, span.kind)] += max(ns - absent_wait_ns(span), 0)
    least_ns = _LEAST_SHARE * sum(stretch.end_ns - stretch.start_ns for stretch in path)
    chosen = {what: Edits() for what, ns in times.most_common(_MAX_PATH_REMEDIES) if ns > least_ns}
    for span in itertools.chain(*causes.tasks.values()):
        if span.cost and (edits := chosen.get(advice(span.name, span.kind))):
            saved_ns = (span.cost.ns - absent_wait_ns(span)) / 2
            edits.costs[span.id] = scaled_cost(span.cost, 1 - saved_ns / (span.cost.ns or 1))
    for id, step in causes.steps.items():
        if step.span.kind == "host" and (edits := chosen.get(advice(step.span.name, "host"))):
            edits.host_ns[id] = step.span.duration_ns // 2
    if fewer_calls in chosen:
        chosen[fewer_calls].launch_factor = 0.5
    if _FASTER_HOST in chosen:
        chosen[_FASTER_HOST].gap_factors = dict.fromkeys(causes.steps, 0.5)
    return (Remedy(what, edits) for what, edits in chosen.items())


def _fewer_calls(causes: Causes) -> str:
    what = "Halve the host's time in calls: make fewer"
    if any(map(_GRAPH_REPLAY.search, {step.span.name for step in causes.steps.values()})):
        return what
    return f"{what}, or replay a {'torch.npu.graph' if causes.is_torch else 'graph'}"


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
    copy = blocking_copy(causes, blamed) if cause == "blocked" else None
    if copy and copy.cost and copy.cost.resource == "h2d":
        what = f"Upload from npu.pinned memory with stream.memcpy{at}, which does not block"
        what = _torch_upload_advice(causes, blamed) if causes.is_torch else what
        return Remedy(what, Edits(dropped=_ids_of_repeats(causes, blamed)))
    if copy and not causes.is_torch:
        return Remedy(f"Download into npu.pinned memory{at}, and wait for it later", Edits())
    if cause in ("blocked", "await") and blamed.cause == "device":
        what = f"Queue the next work before the host waits{at}, if it does not need the result"
        if causes.is_torch:
            what = _torch_wait_advice(causes, blamed, is_download=bool(copy)) or what
        return Remedy(what, Edits(dropped={each.blamed.id for each in group if each.blamed}), True)
    if cause == "copy engine" and task.duration_ns * _SHORT_COPY_RATIO < blamed.duration_ns:
        what = f"Queue {describe(trace, task)} before {describe(trace, blamed)}"
        copies = (delay.task for delay in group)
        costs = {each.id: replace(each.cost, resource=None) for each in copies if each.cost}
        return Remedy(f"{what}: one engine serves them in turn", Edits(costs=costs), True)
    return _share_cores(causes, task, blamed) if cause == "cores" else None


def _torch_upload_advice(causes: Causes, blocked: Span) -> str:
    """Say how to make a copy asynchronous, without asking for what the program does already."""
    at = at_location(causes.trace, blocked)
    if "non_blocking=True" in causes.trace.sites[blocked.site].text or is_pageable(causes, blocked):
        return f"Pin the CPU tensor of the copy{at}, with pin_memory(), so that it does not block"
    if any("pin_memory" in span.name for span in causes.spans.values()):
        return f"Pass non_blocking=True to the copy{at}"
    return f"Pass non_blocking=True to the copy{at}, from a tensor that is pinned"


def _torch_wait_advice(causes: Causes, blocked: Span, is_download: bool) -> str | None:
    operator = blocked.operator or blocked.name
    at = at_location(causes.trace, blocked)
    if operator.startswith(("aten::item", "aten::_local_scalar_dense")):
        return f"Keep the value on the device{at}, or call .item() after the next work is queued"
    if not operator.startswith(("aten::copy_", "aten::_to_copy")):
        return None
    text = causes.trace.sites[blocked.site].text
    if is_download or ".cpu(" in text or ".tolist(" in text:
        return f"Copy into a pinned tensor with non_blocking=True{at}, and synchronize later"
    return _torch_upload_advice(causes, blocked)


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
    if causes.is_torch:
        how = ", with torch.npu.set_stream_limit"
    return Remedy(f"Cap {large} at {left} cores{how}, so that {task.name} fits beside it", edits)
