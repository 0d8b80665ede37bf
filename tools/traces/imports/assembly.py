"""Puts a trace together from what a profiler saw, and infers what waited for what."""

import bisect
from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from operator import attrgetter
from typing import Any, cast, get_args

from msgspec.structs import replace

from ....device.cost import Basis, Cost, Resource
from ....scheduler.trace.model import Block, Header, Lane, Site, Span
from ....scheduler.trace.selection import tracks

_PROMPTLY_NS = 20_000
"""What starts this soon after something else ends, or in the last 2% of its gap, waited for it."""
_NOTICEABLE_NS, _NEVER = 1000, -(2**63)
_MOST_AT_ONCE = 1024
"""On one stream. Each gets a track, and dealing them out takes time by the square of that."""


@dataclass(eq=False)
class Seen:
    """A slice of a profile."""

    name: str
    kind: str
    lane: Lane
    start_ns: int
    end_ns: int
    resource: Resource | None = None
    copied_bytes: int = 0
    detail: str = ""
    basis: str = "measured"
    launch: "Seen | None" = None
    after: list["Seen"] = field(default_factory=list)
    inferred: bool = False
    id: int = 0


def nanoseconds(microseconds: Any, what: str) -> int:
    """Exactly, since a double resolves only 256 ns of a time since 1970."""
    try:
        ns = (Decimal(str(microseconds)) * 1000).to_integral_value()
        if abs(ns) < 2**62:
            return int(ns)
    except ArithmeticError:
        pass
    comma = "; write it with a decimal point and no separators" * ("," in str(microseconds))
    raise ValueError(f"expected {what} to be microseconds, found {microseconds!r}{comma}")


def timed(start: Any, duration: Any) -> tuple[int, int]:
    start_ns, ns = nanoseconds(start, "a start"), nanoseconds(duration, "a duration")
    if ns < 0:
        raise ValueError(f"expected a duration of 0 or more, found {duration}")
    return start_ns, start_ns + ns


def assemble(
    source: str, slices: list[Seen], chip: str = "", totals: dict[str, int] | None = None
) -> tuple[Header, Block]:
    """Time 0 is the start of the first task. Of calls that nest, the outermost is the call."""
    slices.sort(key=lambda each: (each.start_ns, each.end_ns))
    tasks = [each for each in slices if each.lane.kind == "stream"]
    if not (origin := [each.start_ns for each in tasks or slices if each.lane.kind != "host"]):
        raise ValueError(f"this is {source}, but it has no task of a device")
    for number, each in enumerate(slices, 1):
        each.id = number
    _keep_outermost_calls(slices)
    _infer_streams(tasks)
    _infer_blocking(slices, tasks)
    block, by_lane = Block(sites=[Site("<unknown>", 0, "", "")]), defaultdict(list)
    for each in slices:
        by_lane[each.lane].append(each)
    for lane in sorted(by_lane, key=lambda lane: (lane.device or 0, len(lane.name), lane.name)):
        if lane.kind == "stream":
            _limit_overlap(by_lane[lane])
        # The subtasks of a collective overlap on one stream, and some tables name no stream.
        for track in tracks(cast(Any, by_lane[lane])) if lane.kind == "stream" else [by_lane[lane]]:
            block.spans += (_span(cast(Seen, each), len(block.lanes), origin[0]) for each in track)
            block.lanes.append(lane)
    notes = []
    if guessed := sum(each.inferred for each in slices):
        notes.append(f"Dependencies that are inferred from times, and marked so: {guessed}.")
    if early := sum(bool(t.launch and t.start_ns < t.launch.start_ns) for t in tasks):
        notes.append(f"The host's clock disagrees: {early} tasks start before their launch.")
    times = "measured" if all(each.basis == "measured" for each in tasks) else "simulated"
    devices = max(lane.device or 0 for lane in block.lanes) + 1
    about: dict[str, object] = {"name": chip or "an unnamed chip"}
    return Header(about, devices, 0, source, times, origin[0], totals or {}, [], notes), block


def _limit_overlap(tasks: list[Seen]) -> None:
    ends = sorted(each.end_ns for each in tasks)
    for task, end_ns in zip(tasks[_MOST_AT_ONCE:], ends, strict=False):
        if task.start_ns < end_ns:
            raise ValueError(
                f"expected at most {_MOST_AT_ONCE} tasks at once on stream {task.lane.name}, "
                f"found more at {task.name!r}"
            )


def _keep_outermost_calls(slices: list[Seen]) -> None:
    outermost: dict[Lane, Seen] = {}
    inside = {}
    for each in sorted(slices, key=lambda each: (each.start_ns, -each.end_ns)):
        if each.kind in ("host", "blocked"):
            outer = outermost.get(each.lane)
            if outer and each.start_ns < outer.end_ns:
                outer.kind = "blocked" if each.kind == "blocked" else outer.kind
                outer.after += each.after
                each.kind, inside[each] = "range", outer
            else:
                outermost[each.lane] = each
    for each in slices:
        each.launch = inside.get(each.launch, each.launch) if each.launch else None


def _infer_streams(tasks: list[Seen]) -> None:
    """A task that neither its stream nor its launch explains may have waited for another stream."""
    ended, free_ns = sorted(tasks, key=attrgetter("end_ns")), dict[Lane, int]()
    for task in tasks:
        known_ns = max(
            free_ns.get(task.lane, _NEVER), task.launch.end_ns if task.launch else _NEVER
        )
        went_on_ns = task.end_ns if task.kind == "wait" else task.start_ns
        free_ns[task.lane] = max(free_ns.get(task.lane, _NEVER), task.end_ns)
        least_ns = _NOTICEABLE_NS if task.kind == "wait" else _PROMPTLY_NS
        if task.after or went_on_ns - known_ns < least_ns:
            continue
        within_ns = max(_PROMPTLY_NS, (went_on_ns - known_ns) // 50 * (known_ns != _NEVER))
        recent = [
            each
            for each in _ended_between(ended, max(known_ns, went_on_ns - within_ns), went_on_ns)
            if each.lane != task.lane and each.lane.device == task.lane.device
            and (each.end_ns, each.id) < (task.end_ns, task.id)
        ]  # fmt: skip
        task.after = ([each for each in recent if each.kind == "record"] or recent)[:1]
        task.inferred = bool(task.after)


def _infer_blocking(slices: list[Seen], tasks: list[Seen]) -> None:
    """A blocking call is taken to have waited for the last task to end while it lasted."""
    ended = sorted(tasks, key=attrgetter("end_ns"))
    for call in (each for each in slices if each.kind == "blocked"):
        call.after = [each for each in call.after if each.end_ns <= call.end_ns]
        if not call.after:
            during = _ended_between(ended, call.start_ns, call.end_ns)
            call.after = [t for t in during if not t.launch or t.launch.end_ns <= call.start_ns][:1]
            call.inferred = bool(call.after)


def _ended_between(ended: list[Seen], start_ns: int, end_ns: int) -> list[Seen]:
    """The last few, the latest first."""
    at = bisect.bisect_right(ended, end_ns, key=attrgetter("end_ns"))
    return [each for each in reversed(ended[max(at - 16, 0) : at]) if each.end_ns > start_ns]


def _span(seen: Seen, lane: int, origin_ns: int) -> Span:
    start, end, launch = seen.start_ns - origin_ns, seen.end_ns - origin_ns, seen.launch
    span = Span(seen.id, seen.name, seen.kind, lane, start, end, 0, detail=seen.detail)
    why = {"after": tuple([each.id for each in seen.after]), "inferred": seen.inferred}
    if seen.kind == "blocked":
        return replace(span, queued_ns=start, ready_ns=end, cause="device", **why)
    if seen.lane.kind != "stream":
        return span
    basis = cast(Basis, seen.basis if seen.basis in get_args(Basis) else "given")
    ns = 0 if seen.kind == "wait" and seen.after else end - start
    return replace(
        span,
        stream=seen.lane.name,
        queued_ns=min(launch.end_ns - origin_ns, start) if launch else None,
        cause="event" if seen.after else None,
        parent=launch.id if launch else None,
        cost=Cost(ns, basis, seen.resource, 0, 0, seen.copied_bytes),
        **why,
    )
