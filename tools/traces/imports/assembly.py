"""Puts a trace together from what a profiler saw, and infers what waited for what."""

import bisect
from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from operator import attrgetter
from typing import Any, cast, get_args

from msgspec.structs import replace

from ....device.cost import Basis, Cost, Resource
from ....scheduler.trace.intervals import split_into_tracks
from ....scheduler.trace.model import Block, Header, Lane, Site, Span

_PROMPT_NS = 20_000
"""A task is taken to have waited for another if it starts this soon after the other ends.

The same holds if the other ends in the last 2% of the gap before the task.
"""
_SHORTEST_WAIT_NS = 1000
"""A wait that ends sooner than this after it could start has waited for nothing."""
_NEVER = -(2**63)
_MAX_AT_ONCE = 1024
"""The most tasks that may overlap on one stream.

Each of them needs a track, and the time to assign tracks grows with the square of their number.
"""


@dataclass(eq=False)
class Slice:
    """An event of a profile before it becomes a span, with times on the profiler's own clock."""

    name: str
    kind: str
    lane: Lane
    start_ns: int
    end_ns: int
    resource: Resource | None = None
    copied_bytes: int = 0
    detail: str = ""
    basis: str = "measured"
    launch: "Slice | None" = None
    """The host call that queued this task."""
    after: list["Slice"] = field(default_factory=list)
    """The slices that this one waited for."""
    inferred: bool = False
    id: int = 0


def nanoseconds(microseconds: Any, what: str) -> int:
    """Convert a time exactly. A float would resolve a time since 1970 only to 256 ns."""
    try:
        ns = (Decimal(str(microseconds)) * 1000).to_integral_value()
        if abs(ns) < 2**62:
            return int(ns)
    except ArithmeticError:
        pass
    hint = "; write it with a decimal point and no separators" if "," in str(microseconds) else ""
    raise ValueError(f"expected {what} to be microseconds, found {microseconds!r}{hint}")


def parse_times(start: Any, duration: Any) -> tuple[int, int]:
    """Turn a start and a duration in microseconds into a start and an end in nanoseconds."""
    start_ns = nanoseconds(start, "a start")
    ns = nanoseconds(duration, "a duration")
    if ns < 0:
        raise ValueError(f"expected a duration of 0 or more, found {duration}")
    return start_ns, start_ns + ns


def assemble(
    source: str, slices: list[Slice], chip: str = "", totals: dict[str, int] | None = None
) -> tuple[Header, Block]:
    """Build a trace from a profile's slices. Its time 0 is the start of the first task."""
    slices.sort(key=lambda each: (each.start_ns, each.end_ns))
    tasks = [each for each in slices if each.lane.kind == "stream"]
    first = next((each for each in tasks or slices if each.lane.kind != "host"), None)
    if first is None:
        raise ValueError(f"this is {source}, but it has no task of a device")
    for number, each in enumerate(slices, 1):
        each.id = number
    _keep_outermost_calls(slices)
    _infer_stream_waits(tasks)
    _infer_host_waits(slices, tasks)
    block = _to_block(slices, first.start_ns)
    notes = []
    if guessed := sum(each.inferred for each in slices):
        notes.append(f"Dependencies that are inferred from times, and marked so: {guessed}.")
    if early := sum(bool(t.launch and t.start_ns < t.launch.start_ns) for t in tasks):
        notes.append(f"The host's clock disagrees: {early} tasks start before their launch.")
    times = "measured" if all(each.basis == "measured" for each in tasks) else "simulated"
    devices = max(lane.device or 0 for lane in block.lanes) + 1
    header = Header(
        chip={"name": chip or "an unnamed chip"},
        devices=devices,
        seed=0,
        source=source,
        times=times,
        origin_ns=first.start_ns,
        totals=totals or {},
        notes=notes,
    )
    return header, block


def _to_block(slices: list[Slice], origin_ns: int) -> Block:
    block = Block(sites=[Site("<unknown>", 0, "", "")])
    by_lane = defaultdict(list)
    for each in slices:
        by_lane[each.lane].append(each)
    for lane in sorted(by_lane, key=lambda lane: (lane.device or 0, len(lane.name), lane.name)):
        tracks = [by_lane[lane]]
        if lane.kind == "stream":
            # The subtasks of a collective overlap on one stream, and some tables name no stream.
            _check_overlap(by_lane[lane])
            tracks = cast(list[list[Slice]], split_into_tracks(cast(Any, by_lane[lane])))
        for track in tracks:
            block.spans += (_to_span(each, len(block.lanes), origin_ns) for each in track)
            block.lanes.append(lane)
    return block


def _check_overlap(tasks: list[Slice]) -> None:
    ends = sorted(each.end_ns for each in tasks)
    for task, end_ns in zip(tasks[_MAX_AT_ONCE:], ends, strict=False):
        if task.start_ns < end_ns:
            raise ValueError(
                f"expected at most {_MAX_AT_ONCE} tasks at once on stream {task.lane.name}, "
                f"found more at {task.name!r}"
            )


def _keep_outermost_calls(slices: list[Slice]) -> None:
    """Where host calls nest, keep the outermost as the call, and turn the others into ranges."""
    outermost: dict[Lane, Slice] = {}
    outer_call_of = {}
    for each in sorted(slices, key=lambda each: (each.start_ns, -each.end_ns)):
        if each.kind in ("host", "blocked"):
            outer = outermost.get(each.lane)
            if outer and each.start_ns < outer.end_ns:
                if each.kind == "blocked":
                    outer.kind = "blocked"
                outer.after += each.after
                each.kind = "range"
                outer_call_of[each] = outer
            else:
                outermost[each.lane] = each
    for each in slices:
        if each.launch:
            each.launch = outer_call_of.get(each.launch, each.launch)


def _infer_stream_waits(tasks: list[Slice]) -> None:
    """Guess which task of another stream each late task waited for.

    A task is late if neither the previous task of its stream nor its launch explains its time.
    """
    ended = sorted(tasks, key=attrgetter("end_ns"))
    free_ns: dict[Lane, int] = {}
    for task in tasks:
        explained_ns = max(
            free_ns.get(task.lane, _NEVER), task.launch.end_ns if task.launch else _NEVER
        )
        resumed_ns = task.end_ns if task.kind == "wait" else task.start_ns
        free_ns[task.lane] = max(free_ns.get(task.lane, _NEVER), task.end_ns)
        least_ns = _SHORTEST_WAIT_NS if task.kind == "wait" else _PROMPT_NS
        if task.after or resumed_ns - explained_ns < least_ns:
            continue
        gap_ns = 0 if explained_ns == _NEVER else resumed_ns - explained_ns
        since_ns = max(explained_ns, resumed_ns - max(_PROMPT_NS, gap_ns // 50))
        recent = [
            each
            for each in _ended_between(ended, since_ns, resumed_ns)
            if each.lane != task.lane and each.lane.device == task.lane.device
            and (each.end_ns, each.id) < (task.end_ns, task.id)
        ]  # fmt: skip
        task.after = ([each for each in recent if each.kind == "record"] or recent)[:1]
        task.inferred = bool(task.after)


def _infer_host_waits(slices: list[Slice], tasks: list[Slice]) -> None:
    """A blocking call is taken to have waited for the last task to end while it lasted."""
    ended = sorted(tasks, key=attrgetter("end_ns"))
    for call in (each for each in slices if each.kind == "blocked"):
        call.after = [each for each in call.after if each.end_ns <= call.end_ns]
        if not call.after:
            during = _ended_between(ended, call.start_ns, call.end_ns)
            call.after = [t for t in during if not t.launch or t.launch.end_ns <= call.start_ns][:1]
            call.inferred = bool(call.after)


def _ended_between(ended: list[Slice], start_ns: int, end_ns: int) -> list[Slice]:
    """Return the last few tasks that ended in this interval, the latest first."""
    at = bisect.bisect_right(ended, end_ns, key=attrgetter("end_ns"))
    return [each for each in reversed(ended[max(at - 16, 0) : at]) if each.end_ns > start_ns]


def _to_span(slice: Slice, lane: int, origin_ns: int) -> Span:
    start = slice.start_ns - origin_ns
    end = slice.end_ns - origin_ns
    launch = slice.launch
    span = Span(slice.id, slice.name, slice.kind, lane, start, end, 0, detail=slice.detail)
    waited_for = {"after": tuple([each.id for each in slice.after]), "inferred": slice.inferred}
    if slice.kind == "blocked":
        return replace(span, queued_ns=start, ready_ns=end, cause="device", **waited_for)
    if slice.lane.kind != "stream":
        return span
    basis = cast(Basis, slice.basis if slice.basis in get_args(Basis) else "given")
    ns = 0 if slice.kind == "wait" and slice.after else end - start
    return replace(
        span,
        stream=slice.lane.name,
        queued_ns=min(launch.end_ns - origin_ns, start) if launch else None,
        cause="event" if slice.after else None,
        parent=launch.id if launch else None,
        cost=Cost(ns, basis, slice.resource, 0, 0, slice.copied_bytes),
        **waited_for,
    )
