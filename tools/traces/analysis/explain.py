"""Why a trace took as long as it did, and what would shorten it most."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from ....device.errors import TraceError
from ....scheduler.trace.model import Span
from ....scheduler.trace.trace import Trace
from .causes import Causes
from .critical import Stretch, critical_path
from .delays import Delay, delays, describe, place, why
from .remedies import Remedy, for_gaps, for_path
from .rerun import Edits
from .whatif import doubts, rerun

_PRICED_GAPS, _CHANGES = 4, 3


class Share(Struct, frozen=True):
    """All of the critical path that one kind of work at one line takes."""

    name: str
    kind: str
    basis: str
    site: str
    count: int
    ns: int


class Idle(Struct):
    """The gaps on one stream that have one cause."""

    stream: str
    device: int | None
    cause: str
    site: str
    source: str
    """The line to blame, and its text."""
    ns: int
    gaps: list[tuple[int, int]]
    next_task: str
    why: str
    """These two are of the longest gap."""
    fix: str = ""
    gain_ns: int | None = None
    at_most: bool = False


class Change(Struct, frozen=True):
    what: str
    gain_ns: int
    at_most: bool
    """Whether the what-if is more generous than the change can be."""


class Explanation(Struct, frozen=True):
    title: str
    duration_ns: int
    critical_path: list[Stretch]
    shares: list[Share]
    idle: list[Idle]
    changes: list[Change]
    notes: list[str]


def explain(trace: Trace) -> Explanation:
    trace._require_spans("explain")
    if not (causes := Causes(trace)).tasks and causes.imported:
        raise TraceError(f"explain needs tasks on streams, but {trace._header.source} has none")
    path, notes = critical_path(causes), list(trace._header.notes)
    groups = sorted(_grouped(causes).values(), key=lambda group: -sum(each.ns for each in group))
    idle, changes = [_idle(causes, group) for group in groups], list[Change]()
    try:
        unchanged = rerun(causes, Edits())
        notes += (note for note in doubts(causes, None) if note not in notes)

        def priced(remedy: Remedy) -> int:
            gain = unchanged.duration_ns - rerun(causes, remedy.edits).duration_ns
            changes.append(Change(remedy.what, gain, remedy.at_most))
            return gain

        tried: dict[str, int] = {}
        for each, group in zip(idle, groups, strict=True):
            if remedy := for_gaps(causes, group):
                each.fix, each.at_most = remedy.what, remedy.at_most
                if (
                    remedy.edits != Edits()
                    and remedy.what not in tried
                    and len(tried) < _PRICED_GAPS
                ):
                    tried[remedy.what] = priced(remedy)
                each.gain_ns = tried.get(remedy.what)
        for remedy in for_path(causes, path):
            priced(remedy)
    except TraceError as error:
        notes.append(f"No change could be priced: {error}.")
    best = sorted((c for c in changes if c.gain_ns > 0), key=lambda change: -change.gain_ns)
    return Explanation(
        trace.title,
        trace.duration_ns,
        path,
        list(shares(causes, path)),
        idle,
        best[:_CHANGES],
        notes,
    )


def shares(causes: Causes, path: list[Stretch]) -> Iterator[Share]:
    groups = defaultdict(list)
    for stretch in path:
        span = causes.spans[stretch.span]
        basis = span.cost.basis if span.cost and stretch.kind != "gap" else ""
        key = stretch.name, stretch.kind, basis, place(causes.trace, span)
        groups[key].append(stretch.end_ns - stretch.start_ns)
    for key, times in sorted(groups.items(), key=lambda group: -sum(group[1])):
        yield Share(*key, len(times), sum(times))


def _grouped(causes: Causes) -> dict[object, list[Delay]]:
    groups, lines = defaultdict[object, list[Delay]](list), list(map(str, causes.trace.sites))
    for delay in delays(causes):
        if delay.cause != "start":
            lane, blamed = causes.trace.lanes[delay.task.lane], _to_blame(delay)
            name = blamed.name if delay.cause in ("host", "blocked") else ""
            groups[lane.name, lane.device, delay.cause, lines[blamed.site], name].append(delay)
    return groups


def _to_blame(delay: Delay) -> Span:
    return delay.blamed or delay.task


def _idle(causes: Causes, group: list[Delay]) -> Idle:
    trace, longest = causes.trace, max(group, key=lambda delay: delay.ns)
    lane, blamed = trace.lanes[longest.task.lane], _to_blame(longest)
    return Idle(
        lane.name, lane.device, longest.cause, place(trace, blamed), trace.sites[blamed.site].text,
        sum(each.ns for each in group), [(each.start_ns, each.end_ns) for each in group],
        describe(trace, longest.task), why(causes, longest),
    )  # fmt: skip
