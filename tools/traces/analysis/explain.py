"""Why a trace took as long as it did, and what would shorten it most."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from ....device.errors import TraceError
from ....scheduler.trace.model import Span
from ....scheduler.trace.trace import Trace, header_of, require_timeline
from .causes import Causes
from .critical import Stretch, critical_path
from .delays import Delay, delays, describe_cause
from .remedies import Remedy, remedies_for_path, remedy_for_gaps
from .rerun import Edits, Rerun
from .spans import describe, location
from .whatif import caveats, reschedule

_MAX_GAP_WHAT_IFS = 4
_MAX_CHANGES = 3


class Share(Struct, frozen=True):
    """The part of the critical path that one kind of work at one line takes.

    Attributes:
        name: The name of the task or host call. For a gap, what the time went to.
        kind: The kind of span, or "gap".
        basis: Where a task's time comes from, as in `Cost.basis`. Empty for the host and for gaps.
        site: The source line, as in "serve.py:12". Empty if it is unknown.
        count: How many pieces of the critical path are added up here.
        ns: The total time of those pieces.
    """

    name: str
    kind: str
    basis: str
    site: str
    count: int
    ns: int


class Idle(Struct):
    """The idle gaps on one stream that have one cause at one line.

    Attributes:
        stream: The name of the stream.
        device: The index of the stream's device.
        cause: What the stream waited for: "host", "blocked" or "await" if the host queued the task
            late, and otherwise "event", "cores", "copy engine", "ranks" or "unknown".
        site: The source line to blame, as in "serve.py:12". Empty if it is unknown.
        source: The text of that line.
        ns: The total time of the gaps.
        gaps: The start and the end of each gap, in nanoseconds.
        next_task: The task that ran after the longest gap.
        why: Why that task was delayed, in words.
        fix: A change that would close the gaps. Empty if none is known.
        gain_ns: How much shorter the whole run is in a what-if with the fix. It is None if no
            what-if was run for it.
        at_most: Whether `gain_ns` is only an upper bound.
    """

    stream: str
    device: int | None
    cause: str
    site: str
    source: str
    ns: int
    gaps: list[tuple[int, int]]
    next_task: str
    why: str
    fix: str = ""
    gain_ns: int | None = None
    at_most: bool = False


class Change(Struct, frozen=True):
    """A change to the program, and what it would gain.

    Attributes:
        what: The change, in words.
        gain_ns: How much shorter the whole run is in a what-if with the change.
        at_most: Whether `gain_ns` is only an upper bound, because the what-if is more generous
            than the real change can be.
    """

    what: str
    gain_ns: int
    at_most: bool


class Explanation(Struct, frozen=True):
    """The result of `Trace.explain`.

    Attributes:
        title: The trace's title.
        duration_ns: The trace's duration.
        critical_path: The chain of work and gaps that sets the duration, in order of time.
        shares: The critical path added up by kind of work and line, the largest share first.
        idle: The streams' idle gaps grouped by cause, the largest total first. The time before
            the host queued a stream's first task is left out.
        changes: Up to three changes that would gain most, the best first.
        notes: The trace's notes, and the limits of the what-ifs.
    """

    title: str
    duration_ns: int
    critical_path: list[Stretch]
    shares: list[Share]
    idle: list[Idle]
    changes: list[Change]
    notes: list[str]


def explain(trace: Trace) -> Explanation:
    """Implement `Trace.explain`."""
    require_timeline(trace, "explain")
    header = header_of(trace)
    causes = Causes(trace)
    if causes.imported and not causes.tasks:
        raise TraceError(f"explain needs tasks on streams, but {header.source} has none")
    path = critical_path(causes)
    notes = list(header.notes)
    groups = _group_delays(causes)
    idle = [_idle(causes, group) for group in groups]
    changes: list[Change] = []
    try:
        unchanged = reschedule(causes, Edits())

        def add_notes(run: Rerun) -> None:
            notes.extend([note for note in caveats(causes, None, run) if note not in notes])

        add_notes(unchanged)

        def try_remedy(remedy: Remedy) -> int:
            add_notes(run := reschedule(causes, remedy.edits))
            gain_ns = unchanged.duration_ns - run.duration_ns
            changes.append(Change(remedy.what, gain_ns, remedy.at_most))
            return gain_ns

        gains: dict[str, int] = {}
        for each, group in zip(idle, groups, strict=True):
            if remedy := remedy_for_gaps(causes, group):
                each.fix = remedy.what
                each.at_most = remedy.at_most
                has_edits = remedy.edits != Edits()
                if has_edits and remedy.what not in gains and len(gains) < _MAX_GAP_WHAT_IFS:
                    gains[remedy.what] = try_remedy(remedy)
                each.gain_ns = gains.get(remedy.what)
        for remedy in remedies_for_path(causes, path):
            try_remedy(remedy)
    except TraceError as error:
        notes.append(f"No change could be priced: {error}.")
    best = sorted((each for each in changes if each.gain_ns > 0), key=lambda each: -each.gain_ns)
    return Explanation(
        title=trace.title,
        duration_ns=trace.duration_ns,
        critical_path=path,
        shares=list(_shares(causes, path)),
        idle=idle,
        changes=best[:_MAX_CHANGES],
        notes=notes,
    )


def _shares(causes: Causes, path: list[Stretch]) -> Iterator[Share]:
    groups = defaultdict(list)
    for stretch in path:
        span = causes.spans[stretch.span]
        basis = span.cost.basis if span.cost and stretch.kind != "gap" else ""
        key = stretch.name, stretch.kind, basis, location(causes.trace, span)
        groups[key].append(stretch.end_ns - stretch.start_ns)
    for key, times in sorted(groups.items(), key=lambda group: -sum(group[1])):
        yield Share(*key, len(times), sum(times))


def _group_delays(causes: Causes) -> list[list[Delay]]:
    """Group the delays by stream, cause and the line to blame, the largest total first."""
    groups = defaultdict[object, list[Delay]](list)
    lines = [str(site) for site in causes.trace.sites]
    for delay in delays(causes):
        if delay.cause != "start":
            lane = causes.trace.lanes[delay.task.lane]
            blamed = _span_to_blame(delay)
            call_name = blamed.name if delay.cause in ("host", "blocked") else ""
            groups[lane.name, lane.device, delay.cause, lines[blamed.site], call_name].append(delay)
    return sorted(groups.values(), key=lambda group: -sum(delay.ns for delay in group))


def _span_to_blame(delay: Delay) -> Span:
    return delay.blamed or delay.task


def _idle(causes: Causes, group: list[Delay]) -> Idle:
    trace = causes.trace
    longest = max(group, key=lambda delay: delay.ns)
    lane = trace.lanes[longest.task.lane]
    blamed = _span_to_blame(longest)
    return Idle(
        stream=lane.name,
        device=lane.device,
        cause=longest.cause,
        site=location(trace, blamed),
        source=trace.sites[blamed.site].text,
        ns=sum(delay.ns for delay in group),
        gaps=[(delay.start_ns, delay.end_ns) for delay in group],
        next_task=describe(trace, longest.task),
        why=describe_cause(causes, longest),
    )
