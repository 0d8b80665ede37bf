"""What-if: a trace as it would be if some of its work took another time."""

import bisect
import fnmatch
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from ....device.cost import Cost
from ....device.errors import ArgumentError, TraceError, expect
from ....device.units import show_time
from ....scheduler.trace.model import Span
from ....scheduler.trace.trace import Trace
from .causes import Causes
from .rerun import Edits, Rerun

_MOST_FACTOR, _MOST_NAMES = 1e6, 12


def what_if(trace: Trace, scale: Mapping[str, float], host_scale: float) -> Trace:
    expect(scale, Mapping, "what_if scale")
    trace._require_spans("a what-if")
    causes = Causes(trace)
    edits = _edits(causes, scale, host_scale)
    # A seed shuffles the loop, and some wake-ups leave no span: the record has the last word.
    unchanged = all(factor == 1 for factor in (*scale.values(), host_scale))
    run = rerun(causes, edits, in_order=unchanged)
    changes = [f"{name} x {factor:g}" for name, factor in scale.items()]
    changes += [f"the host x {host_scale:g}"] * (host_scale != 1)
    if not changes and run.duration_ns != trace.duration_ns:
        changes = ["no change, but the trace does not hold all that it waited for"]
    header = trace._header
    if changes:
        notes = [note for note in doubts(causes, edits) if note not in header.notes]
        changed = {"changes": header.changes + changes, "notes": header.notes + notes}
        header = replace(header, totals={}, **changed)
    spans = dict(_moved(causes, run))
    ends = _mapping(
        [(causes.spans[id].end_ns, s.end_ns) for id, s in spans.items() if id in causes.spans],
        False,
    )
    memory = sorted((replace(each, ns=ends(each.ns)) for each in trace.memory), key=lambda c: c.ns)
    spans |= _carried(causes, spans)
    kept = [spans[span.id] for span in trace._body.spans if span.id in spans]
    added = [span for id, span in spans.items() if id not in causes.spans]
    return Trace(header, replace(trace._body, spans=kept + added, memory=memory))


def rerun(causes: Causes, edits: Edits, in_order: bool = False) -> Rerun:
    """Host tasks that overtake each other can deadlock where the program would have branched."""
    for ordered in (True,) if in_order else (False, True):
        if (run := Rerun(causes, edits, ordered)).finished:
            return run
    raise TraceError("this trace cannot be scheduled again: its dependencies are incomplete")


def doubts(causes: Causes, edits: Edits | None) -> Iterator[str]:
    """What limits the trust that a what-if on this trace deserves."""
    if causes.imported:
        yield "A what-if on a profile keeps each gap that it cannot explain, and shares no cores."
    elif any(_is_a_hand_over(causes, step.span) for step in causes.steps.values()):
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


def _is_a_hand_over(causes: Causes, span: Span) -> bool:
    """Whether a task woke another by anything but starting it or ending."""
    if span.cause == "outside":
        return True
    signalled = span.cause == "task" and span.name == "await"
    return signalled and any(each.lane != span.lane for each in causes.steps[span.id].after)


def scaled(cost: Cost, factor: float) -> Cost:
    """It asks for memory at the same rate, for another time."""
    ns, traffic = round(cost.ns * factor), round(cost.memory_bytes * factor)
    return cost if factor == 1 else replace(cost, ns=ns, memory_bytes=traffic, basis="given")


def _edits(causes: Causes, scale: Mapping[str, float], host_scale: float) -> Edits:
    for name, factor in (*scale.items(), ("the host", host_scale)):
        expect(name, str, "what_if scale")
        if not isinstance(factor, int | float) or not 0 <= factor <= _MOST_FACTOR:
            raise ArgumentError(
                f"scaling {name}: expected a factor from 0 to {_MOST_FACTOR:g}, found {factor!r}"
            )
    groups = defaultdict(list)
    for span in causes.spans.values():
        if span.kind == "host" or (span.cost and span.cost.ns):
            groups[span.name, span.kind].append(span)
    for pattern in scale:
        if not any(_matches(pattern, *key) for key in groups):
            names = list(dict.fromkeys(name for name, kind in groups if kind != "host"))
            raise ArgumentError(
                f"scaling {pattern!r}: no task that takes time has that name or kind; "
                f"there are {', '.join(names[:_MOST_NAMES]) or 'none'}"
                + ", ..."
                * (len(names) > _MOST_NAMES)
            )
    edits = Edits(lead_scale=host_scale if causes.imported else 1)
    for (name, kind), spans in groups.items():
        factor = math.prod(by for pattern, by in scale.items() if _matches(pattern, name, kind))
        for span in spans:
            if span.cost:
                edits.costs[span.id] = scaled(span.cost, factor)
            else:
                edits.host_ns[span.id] = round(span.duration_ns * factor * host_scale)
    return edits


def _matches(pattern: str, name: str, kind: str) -> bool:
    """A profile also has a collective's steps, and the waits among them, which go with it."""
    in_collective = pattern == "collective" and kind in ("step", "wait")
    by_glob = kind != "host" and fnmatch.fnmatchcase(name, pattern)
    return pattern in (name, kind) or by_glob or in_collective


def _moved(causes: Causes, run: Rerun) -> Iterator[tuple[int, Span]]:
    """The tasks and the host's spans at their new times."""
    stalled = defaultdict[int, list[int]](list)
    for id, times in run.times.items():
        if (old := causes.spans[id]).cause == "queue full":
            stalled[causes.stalling[id]].append(id)
        else:
            yield id, _moved_step(old, *times)
    unused = itertools.count(max(causes.spans, default=0) + 1)
    for call, start, end, oldest in run.stalls:
        id = stalled[call.id].pop(0) if stalled[call.id] else next(unused)
        why = start, end, "queue full", (run.ids[oldest.id],)
        yield id, Span(id, "a full queue", "blocked", call.lane, start, end, call.site, None, *why)
    for id, new in run.spans.items():
        old = causes.spans[id]
        if causes.imported:
            yield id, _moved_measurement(old, new, run.times.get(old.parent or 0))
        else:
            after = tuple([run.ids.get(each, each) for each in new.after])
            own = {"id": id, "lane": old.lane, "site": old.site, "detail": old.detail}
            yield id, replace(new, after=after, **own)


def _moved_step(old: Span, start: int, ready: int, end: int) -> Span:
    if old.ready_ns is None or old.queued_ns is None:
        return replace(old, start_ns=start, end_ns=end)
    ready += min(old.ready_ns - old.start_ns, 0)
    queued = ready if old.queued_ns == old.ready_ns else old.queued_ns - old.start_ns + start
    return replace(old, start_ns=start, end_ns=end, queued_ns=min(queued, ready), ready_ns=ready)


def _moved_measurement(old: Span, new: Span, launch: tuple[int, int, int] | None) -> Span:
    """The worker's span includes the gap before the task, which only a wait should."""
    assert new.cost and old.cost
    waited = min(old.duration_ns, new.duration_ns) if not old.cost.ns else 0
    start = new.end_ns - new.cost.ns - waited
    queued = min(launch[2], start) if launch else None
    return replace(old, start_ns=start, end_ns=new.end_ns, queued_ns=queued, cost=new.cost)


def _carried(causes: Causes, moved: dict[int, Span]) -> dict[int, Span]:
    """Pipes stretch with their task, and ranges with the calls on their lane."""
    marks = defaultdict[int, list[tuple[int, int]]](list)
    for lane, strand in causes.strands.items():
        for old in (step.span for step in strand if step.span.id in moved):
            new = moved[old.id]
            marks[lane] += (old.start_ns, new.start_ns), (old.end_ns, new.end_ns)
    maps: dict[int, Callable[[int], int]] = {}
    carried = {}
    for span in causes.spans.values():
        if span.kind in ("pipe", "mark") and span.parent in moved:
            old, new = causes.spans[span.parent], moved[span.parent]
            place = _mapping([(old.start_ns, new.start_ns), (old.end_ns, new.end_ns)], True)
        elif span.kind in ("range", "pipe"):
            place = maps[span.lane] = maps.get(span.lane) or _mapping(marks[span.lane], True)
        else:
            continue
        start = place(span.start_ns)
        carried[span.id] = replace(span, start_ns=start, end_ns=max(place(span.end_ns), start))
    return carried


def _mapping(pairs: list[tuple[int, int]], stretches: bool) -> Callable[[int], int]:
    """From old times to new ones, given some that are known."""
    pairs = sorted(pairs) or [(0, 0)]

    def place(ns: int) -> int:
        at = max(bisect.bisect_right(pairs, ns, key=lambda pair: pair[0]) - 1, 0)
        (old, new), (next_old, next_new) = pairs[at], pairs[min(at + 1, len(pairs) - 1)]
        if stretches and old <= ns < next_old:
            return new + (ns - old) * (next_new - new) // (next_old - old)
        return new + ns - old

    return place
