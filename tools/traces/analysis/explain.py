"""Why a trace took as long as it did, and what would shorten it most."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ....device.errors import ArgumentError
from ....scheduler.trace.model import Span
from ....scheduler.trace.trace import Trace, body_of, require_timeline
from .causes import Causes
from .collector import collector_paused
from .critical import UNEXPLAINED, Stretch, path_in, path_to, unexplained_ns
from .delays import Delay, delays, describe_cause
from .edits import Edits, Remedy
from .known import Found, find_known_causes
from .latency import Latency, ranges_named, steps_around
from .meetings import common_name, transfer_ns
from .pipes import bound, pipe_uses
from .prices import Change, Prices, gains
from .remedies import FASTER_TRANSFERS, remedies_for_path, remedy_for_gaps
from .spans import describe, location
from .stragglers import Ranks, Straggler
from .windows import Window

_MAX_GAP_WHAT_IFS = 4
_MAX_CHANGES = 3
_MAX_PATHS = 500
_MANY_REQUESTS = 5
_NOTICEABLE = 0.002
"""A known cause is reported only if it takes more than this share of the time."""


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
        is_harmless: Whether a what-if showed that closing the gaps gains nothing. They then have
            no fix, and the printed report leaves them out.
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
    is_harmless: bool = False


class KnownCause(Struct, frozen=True):
    """A cause of lost time that is well known on Ascend, and that the trace shows.

    Attributes:
        kind: "compile", "format", "aicpu", "unaligned", "tiny", "link" or "slow kernel".
        what: The cause, in words.
        count: How many calls or tasks show it, on all ranks.
        ns: Their total time, on the stream or thread where that is longest.
        fix: The change that removes the cause.
        gain_ns: What the fix gains, as in `Change`. It is None if that cannot be worked out.
        at_most: Whether `gain_ns` is only an upper bound.
    """

    kind: str
    what: str
    count: int
    ns: int
    fix: str
    gain_ns: int | None
    at_most: bool


class Explanation(Struct, frozen=True):
    """The result of `Trace.explain`.

    Attributes:
        title: The trace's title, after the step or window if one was chosen.
        duration_ns: The duration of the trace, step or window.
        critical_path: The chain of work and gaps that sets the duration, in order of time. With
            `range`, it is that of the median range.
        shares: The critical path added up by kind of work and line, the largest share first.
            With `range`, the paths of all the ranges are added up.
        idle: The streams' idle gaps grouped by cause, the largest total first. The time before
            the host queued a stream's first task is left out.
        changes: Up to three changes that would gain most, the best first.
        notes: The trace's notes, and the limits of the what-ifs.
        stragglers: The ranks that others wait for, the one waited for longest first.
        known_causes: Ascend's known causes of lost time that the trace shows.
        unpriced: Changes that should help, but whose gain cannot be worked out from the trace.
        latency: With `range`, how long the ranges of that name take.
    """

    title: str
    duration_ns: int
    critical_path: list[Stretch]
    shares: list[Share]
    idle: list[Idle]
    changes: list[Change]
    notes: list[str]
    stragglers: list[Straggler] = []
    known_causes: list[KnownCause] = []
    unpriced: list[str] = []
    latency: Latency | None = None


class Inquiry(NamedTuple):
    """An explanation, with the spans behind its parts."""

    explanation: Explanation
    gaps: list[list[Delay]]
    """The delays of each entry of `Explanation.idle`."""
    first_gaps: list[Delay]
    """The time before each stream's first task, which `Explanation.idle` leaves out."""
    edits: dict[str, Edits]
    """What the what-if of each change or fix has edited, by the words of that change."""
    known_spans: dict[str, list[Span]]
    """The spans that show each known cause, by its `what`."""


@collector_paused()
def explain(
    trace: Trace,
    step: int | None = None,
    start_ns: int | None = None,
    end_ns: int | None = None,
    range: str | None = None,
) -> Explanation:
    """Implement `Trace.explain`."""
    require_timeline(trace, "explain")
    window = Window(trace, step, start_ns, end_ns)
    return inquire(Causes(trace), window, range).explanation


def inquire(
    causes: Causes, window: Window, range: str | None = None, is_priced: bool = True
) -> Inquiry:
    inside = causes.spans if window.is_whole else {span.id for span in body_of(window.trace).spans}
    ranges = [] if range is None else [s for s in ranges_named(causes, range) if s.id in inside]
    if range is not None and not ranges:
        raise ArgumentError(f"expected ranges named {range!r} in that step or window, found none")
    paths = _paths_of_ranges(causes, ranges) if ranges else [path_in(causes, window)]
    pieces = [stretch for path in paths for stretch in path]
    meetings = [members for members in causes.meetings if members[0].id in inside]
    ranks = Ranks(causes, window, meetings)
    prices = Prices(causes, window, range, ranges, is_priced)
    all_delays = list(delays(causes))
    groups = _group_delays(causes, window, all_delays)
    idle = [_idle(causes, group) for group in groups]
    found = list(find_known_causes(window.trace, meetings, causes.imported))
    known = _known_causes(found, window, prices)
    for remedy in ranks.remedies():
        prices.offer(remedy)
    _price_gaps(causes, idle, groups, prices)
    waited_ns = max((each.waited_for_ns for each in ranks.stragglers), default=0)
    transfers_ns = sum(s.end_ns - s.start_ns for s in pieces if s.kind == "collective")
    for remedy in remedies_for_path(causes, pieces) if causes.tasks or causes.steps else ():
        # While ranks wait for each other longer than they transfer, faster links are not the fix.
        if remedy.what != FASTER_TRANSFERS or waited_ns <= transfers_ns:
            prices.offer(remedy)
    explanation = Explanation(
        title=window.title,
        duration_ns=window.duration_ns,
        critical_path=paths[len(paths) // 2],
        shares=list(_shares(causes, pieces)),
        idle=idle,
        changes=prices.best()[:_MAX_CHANGES],
        notes=[*causes.trace.notes, *_notes(causes, window, pieces, ranges), *prices.notes],
        stragglers=ranks.stragglers,
        known_causes=known,
        unpriced=prices.unpriced,
        latency=prices.latency,
    )
    first_gaps = [delay for delay in all_delays if delay.cause == "start"]
    return Inquiry(
        explanation, groups, first_gaps, prices.edits, {each.what: each.spans for each in found}
    )


def _paths_of_ranges(causes: Causes, ranges: list[Span]) -> list[list[Stretch]]:
    """Return the critical path of each range, the shortest first. Of very many, take a sample."""
    ordered = sorted(ranges, key=lambda span: span.duration_ns)
    paths = []
    for span in ordered[:: math.ceil(len(ordered) / _MAX_PATHS)]:
        by_start, by_end = steps_around(causes, span)
        if by_end > by_start:
            last = causes.strands[span.lane][by_end - 1].span
            paths.append(path_to(causes, last, span.start_ns, span.end_ns))
        else:
            paths.append([Stretch(span.start_ns, span.end_ns, span.id, UNEXPLAINED, "gap")])
    return paths


def _known_causes(found: list[Found], window: Window, prices: Prices) -> list[KnownCause]:
    known = []
    for kind, what, spans, remedy in found:
        by_lane = Counter[int]()
        for span in spans:
            by_lane[span.lane] += (
                transfer_ns(span) if span.kind == "collective" else span.duration_ns
            )
        if (ns := max(by_lane.values(), default=0)) > _NOTICEABLE * window.duration_ns:
            change = prices.offer(remedy, is_listed=False)
            gain_ns = change.gain_ns if change else None
            known.append(
                KnownCause(kind, what, len(spans), ns, remedy.what, gain_ns, remedy.at_most)
            )
    return sorted(known, key=lambda each: (-(each.gain_ns or 0), -each.ns))


def _price_gaps(
    causes: Causes, idle: list[Idle], groups: list[list[Delay]], prices: Prices
) -> None:
    """Give each group of gaps its fix. One fix, as of a line that all ranks run, is priced once."""
    found = [remedy_for_gaps(causes, group) for group in groups]
    merged: dict[str, Remedy] = {}
    for remedy in filter(None, found):
        edits = merged.setdefault(remedy.what, remedy).edits
        edits.costs |= remedy.edits.costs
        edits.dropped |= remedy.edits.dropped
    priceable = [remedy for remedy in merged.values() if remedy.edits != Edits()]
    changes = {remedy.what: prices.offer(remedy) for remedy in priceable[:_MAX_GAP_WHAT_IFS]}
    for each, fix in zip(idle, found, strict=True):
        change = changes.get(fix.what) if fix else None
        if change and not gains(change):
            each.is_harmless = True
        elif fix:
            each.fix = fix.what
            each.at_most = fix.at_most
            each.gain_ns = change.gain_ns if change else None


def _notes(
    causes: Causes, window: Window, path: list[Stretch], ranges: list[Span]
) -> Iterator[str]:
    if uses := [] if causes.tasks else pipe_uses(window.trace):
        yield bound(uses)
    whole_ns = sum(each.end_ns - each.start_ns for each in path)
    if (ns := unexplained_ns(path)) > whole_ns / 10:
        yield (
            f"The profile does not explain {ns / whole_ns:.0%} of the critical path, so what "
            "closing those gaps would gain cannot be worked out."
        )
    if len(ranges) > _MAX_PATHS:
        yield f"The shares are those of a sample of the {len(ranges)} ranges."
    has_sleeps = any(step.span.cause == "timer" for step in causes.steps.values())
    if has_sleeps and not ranges:
        names = Counter(span.name for span in causes.spans.values() if span.kind == "range")
        for name, count in names.most_common(1):
            if count >= _MANY_REQUESTS:
                yield (
                    "If work arrives on a timer, no change can shorten the whole run much. "
                    f"To rank the changes by latency, use --range {name!r}."
                )


def _shares(causes: Causes, path: list[Stretch]) -> Iterator[Share]:
    """A profile's collectives of one kind share a row, whichever lines they come from."""
    times = defaultdict[tuple[str, str, str, int], list[int]](list)
    for stretch in path:
        span = causes.spans[stretch.span]
        basis: str = span.cost.basis if span.cost and stretch.kind != "gap" else ""
        if stretch.kind == "collective" and causes.imported:
            key = common_name(span), stretch.kind, basis, 0
        else:
            key = stretch.name, stretch.kind, basis, span.site
        times[key].append(stretch.end_ns - stretch.start_ns)
    groups = defaultdict[tuple[str, str, str, str], list[int]](list)
    for (name, kind, basis, number), own in times.items():
        site = causes.trace.sites[number]
        groups[name, kind, basis, site.brief if site.line else ""] += own
    for row, own in sorted(groups.items(), key=lambda group: -sum(group[1])):
        yield Share(*row, len(own), sum(own))


def _group_delays(causes: Causes, window: Window, all_delays: list[Delay]) -> list[list[Delay]]:
    """Group the delays by stream, cause and the line to blame, the largest total first."""
    groups = defaultdict[object, list[Delay]](list)
    lines = [str(site) for site in causes.trace.sites]
    for delay in all_delays:
        if not window.is_whole:
            start, end = max(delay.start_ns, window.start_ns), min(delay.end_ns, window.end_ns)
            delay = replace(delay, start_ns=start, end_ns=end)
        if delay.cause != "start" and delay.ns > 0:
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
