"""What got slower or faster between two traces, and why."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec import Struct

from ....device.units import show_time
from ....scheduler.trace.model import Span
from ....scheduler.trace.trace import Trace
from .causes import Causes
from .critical import critical_path
from .delays import delays, work


class Shift(Struct, frozen=True):
    name: str
    kind: str
    before_ns: int
    after_ns: int
    why: str = ""


class Diff(Struct, frozen=True):
    """Each list has what changed, the largest change first."""

    before_ns: int
    after_ns: int
    percent: float | None
    """How much longer the second trace is. None if the first took no time and the second did."""
    critical_path: list[Shift]
    """These add up to the change in duration."""
    tasks: list[Shift]
    idle: list[Shift]
    """By stream and cause."""
    notes: list[str]


def diff(before: Trace, after: Trace) -> Diff:
    sides = Causes(before), Causes(after)
    paths, tasks, idle = (list(map(measure, sides)) for measure in (_path, _tasks, _idle))
    groups = [_groups(side) for side in sides]
    changed = [
        Shift(s.name, s.kind, s.before_ns, s.after_ns, _why(*(g[s.name, s.kind] for g in groups)))
        for s in _shifts(*tasks)
    ]
    old, new = before.duration_ns, after.duration_ns
    percent = 100 * (new - old) / old if old else None if new else 0.0
    return Diff(
        old, new, percent, _shifts(*paths), changed, _shifts(*idle), list(_notes(before, after))
    )


_Times = Counter[tuple[str, str]]


def _path(causes: Causes) -> _Times:
    times = _Times()
    for stretch in critical_path(causes):
        times[stretch.name, stretch.kind] += stretch.end_ns - stretch.start_ns
    return times


def _groups(causes: Causes) -> dict[tuple[str, str], list[Span]]:
    groups = defaultdict(list)
    for span in work(causes.spans.values()):
        if span.cost or span.kind == "host":
            groups[span.name, span.kind].append(span)
    return groups


def _tasks(causes: Causes) -> _Times:
    return _Times(
        {key: sum(s.duration_ns for s in spans) for key, spans in _groups(causes).items()}
    )


def _idle(causes: Causes) -> _Times:
    times = _Times()
    for delay in delays(causes):
        times[delay.task.stream or "", delay.cause] += delay.ns
    return times


def _shifts(before: _Times, after: _Times) -> list[Shift]:
    shifts = (Shift(*key, before[key], after[key]) for key in {**before, **after})
    changed = (shift for shift in shifts if shift.before_ns != shift.after_ns)
    return sorted(changed, key=lambda shift: -abs(shift.after_ns - shift.before_ns))


def _why(before: list[Span], after: list[Span]) -> str:
    if not before or not after:
        return "new" if after else "gone"
    reasons = [f"ran {len(after)} times, not {len(before)}"] * (len(before) != len(after))
    alone = [
        sum(s.cost.ns if s.cost else s.duration_ns for s in side) / len(side)
        for side in (before, after)
    ]
    shared = [
        sum(s.duration_ns for s in side) / len(side) - own
        for side, own in zip((before, after), alone, strict=True)
    ]
    if abs(alone[1] - alone[0]) > 0.005 * alone[0]:
        reasons.append(f"each takes {show_time(alone[1])}, not {show_time(alone[0])}")
    if {span.detail for span in before} != {span.detail for span in after}:
        reasons.append("other shapes")
    if abs(shared[1] - shared[0]) > 0.005 * alone[0]:
        reasons.append(f"shares the memory {'more' if shared[1] > shared[0] else 'less'}")
    return "; ".join(reasons)


def _notes(before: Trace, after: Trace) -> Iterator[str]:
    for which, trace in (("first", before), ("second", after)):
        if trace.cut_short:
            yield f"The {which} trace was cut short, so its later work is missing."
    if before.times != after.times:
        yield f"The first trace's times are {before.times}, and the second's are {after.times}."
    if (names := [trace.chip.get("name") for trace in (before, after)])[0] != names[1]:
        yield f"The chips differ: {names[0]}, then {names[1]}."
    elif keys := [key for key in before.chip if before.chip[key] != after.chip.get(key)]:
        yield f"The profiles differ in {', '.join(keys)}."
    if before.seed != after.seed:
        yield f"The seeds differ: {before.seed}, then {after.seed}. Any but 0 bends the times."
    if not (before._body.spans and after._body.spans):
        yield "A trace with no spans can be compared only by its duration."
