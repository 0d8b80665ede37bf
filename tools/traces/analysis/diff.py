"""What got slower or faster between two traces, and why."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from ....device.units import show_time
from ....scheduler.trace.model import Span
from ....scheduler.trace.trace import Trace, body_of
from .causes import Causes
from .critical import critical_path
from .delays import delays
from .meetings import common_name, kind_of_collective
from .spans import only_work

_NOTICEABLE = 0.005
"""A change in a task's mean time is given as a reason only if it is above this share."""


class Shift(Struct, frozen=True):
    """One total that differs between two traces.

    Attributes:
        name: The name of the task, host call or gap. In `Diff.idle`, the name of the stream.
        kind: The kind of span, or "gap". In `Diff.idle`, the cause of the idle time.
        before_ns: The total in the first trace.
        after_ns: The total in the second trace.
        why: In `Diff.tasks`, the reasons for the change. Otherwise empty.
    """

    name: str
    kind: str
    before_ns: int
    after_ns: int
    why: str = ""


class Diff(Struct, frozen=True):
    """The result of `Trace.diff`. Each list of shifts has the largest change first.

    Attributes:
        before_ns: The duration of the first trace.
        after_ns: The duration of the second trace.
        percent: How much longer the second trace is. It is None if the first took no time and
            the second did.
        critical_path: The changes on the critical path. They add up to the change in duration.
        tasks: The changes in the total time of tasks and host calls, by name and kind.
        idle: The changes in idle time, by stream and cause.
        notes: What limits the comparison, such as different chips or seeds.
    """

    before_ns: int
    after_ns: int
    percent: float | None
    critical_path: list[Shift]
    tasks: list[Shift]
    idle: list[Shift]
    notes: list[str]


_Totals = Counter[tuple[str, str]]
_Groups = dict[tuple[str, str], list[Span]]


def diff(before: Trace, after: Trace) -> Diff:
    """Implement `Trace.diff`."""
    old, new = Causes(before), Causes(after)
    return Diff(
        before_ns=before.duration_ns,
        after_ns=after.duration_ns,
        percent=_percent_longer(before.duration_ns, after.duration_ns),
        critical_path=_shifts(_path_totals(old), _path_totals(new)),
        tasks=_work_shifts(_group_work(old), _group_work(new)),
        idle=_shifts(_idle_totals(old), _idle_totals(new)),
        notes=list(_notes(before, after)),
    )


def diff_title(diff: Diff) -> str:
    if diff.after_ns == diff.before_ns:
        verdict = "The same"
    else:
        verdict = "Slower" if diff.after_ns > diff.before_ns else "Faster"
    share = f", {diff.percent:+.1f}%" if diff.percent else ""
    return f"{verdict}: {show_time(diff.before_ns)}, then {show_time(diff.after_ns)}{share}"


def _percent_longer(before_ns: int, after_ns: int) -> float | None:
    if before_ns:
        return 100 * (after_ns - before_ns) / before_ns
    return None if after_ns else 0.0


def _path_totals(causes: Causes) -> _Totals:
    totals = _Totals()
    for stretch in critical_path(causes):
        name = kind_of_collective(stretch.name) if stretch.kind == "collective" else stretch.name
        totals[name, stretch.kind] += stretch.end_ns - stretch.start_ns
    return totals


def _idle_totals(causes: Causes) -> _Totals:
    totals = _Totals()
    for delay in delays(causes):
        totals[delay.task.stream or "", delay.cause] += delay.ns
    return totals


def _group_work(causes: Causes) -> _Groups:
    groups = defaultdict(list)
    for span in only_work(causes.spans.values()):
        if span.cost or span.kind == "host":
            groups[common_name(span), span.kind].append(span)
    return groups


def _work_totals(groups: _Groups) -> _Totals:
    return _Totals({key: sum(span.duration_ns for span in spans) for key, spans in groups.items()})


def _work_shifts(before: _Groups, after: _Groups) -> list[Shift]:
    shifts = []
    for shift in _shifts(_work_totals(before), _work_totals(after)):
        key = shift.name, shift.kind
        shifts.append(replace(shift, why=_reasons(before[key], after[key])))
    return shifts


def _shifts(before: _Totals, after: _Totals) -> list[Shift]:
    shifts = (Shift(*key, before[key], after[key]) for key in {**before, **after})
    changed = (shift for shift in shifts if shift.before_ns != shift.after_ns)
    return sorted(changed, key=lambda shift: -abs(shift.after_ns - shift.before_ns))


def _reasons(before: list[Span], after: list[Span]) -> str:
    """Say why the spans of one name and kind take another total time."""
    if not before or not after:
        return "new" if after else "gone"
    old_alone, old_extra = _mean_times(before)
    new_alone, new_extra = _mean_times(after)
    reasons = []
    if len(before) != len(after):
        reasons.append(f"ran {len(after)} times, not {len(before)}")
    if abs(new_alone - old_alone) > _NOTICEABLE * old_alone:
        reasons.append(f"each takes {show_time(new_alone)}, not {show_time(old_alone)}")
    if {span.detail for span in before} != {span.detail for span in after}:
        reasons.append("other shapes")
    if abs(new_extra - old_extra) > _NOTICEABLE * old_alone:
        reasons.append(f"shares the memory {'more' if new_extra > old_extra else 'less'}")
    return "; ".join(reasons)


def _mean_times(spans: list[Span]) -> tuple[float, float]:
    """Return the mean time with the chip to itself, and the mean time that sharing it added."""
    alone = sum(span.cost.ns if span.cost else span.duration_ns for span in spans) / len(spans)
    return alone, sum(span.duration_ns for span in spans) / len(spans) - alone


def _notes(before: Trace, after: Trace) -> Iterator[str]:
    for which, trace in (("first", before), ("second", after)):
        if trace.cut_short:
            yield f"The {which} trace was cut short, so its later work is missing."
        yield from (f"Of the {which} trace: {note}" for note in trace.notes)
    if before.times != after.times:
        yield f"The first trace's times are {before.times}, and the second's are {after.times}."
    old_chip, new_chip = before.chip.get("name"), after.chip.get("name")
    if old_chip != new_chip:
        yield f"The chips differ: {old_chip}, then {new_chip}."
    elif keys := [key for key in before.chip if before.chip[key] != after.chip.get(key)]:
        yield f"The profiles differ in {', '.join(keys)}."
    if before.seed != after.seed:
        yield f"The seeds differ: {before.seed}, then {after.seed}. Any but 0 bends the times."
    if not (body_of(before).spans and body_of(after).spans):
        yield "A trace with no spans can be compared only by its duration."
