"""What the page's script reads. script/data.js gives the types.

There may be a million spans, so their numbers are stored as columns of bytes, and each span
refers to a row of a small table for its words.
"""

import base64
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from .....device.units import show_time
from .....scheduler.trace.model import Report, Span
from .....scheduler.trace.trace import Trace, extent_of
from ...analysis.causes import Causes
from ...analysis.collector import collector_paused
from ...analysis.delays import Delay, describe_cause, work_behind
from ...analysis.diff import diff, diff_title
from ...analysis.explain import inquire
from ...analysis.meetings import absent_wait_ns, common_name
from ...analysis.pipes import WORK_OF_PIPE
from ...analysis.windows import Window, step_finder, step_ranges
from .lanes import PageLane, groups_of
from .overview import diff_overview, explanation_overview, gain_in_words

_MAX_PRICED_SPANS = 100_000
"""A what-if on a simulated trace runs its scheduler again, which takes too long beyond this."""
_MAX_DESCRIBED_GAPS = 50_000
_NONE = -1
_TYPES = {"u1": "Uint8", "u2": "Uint16", "i2": "Int16", "u4": "Uint32", "i4": "Int32"}


@collector_paused()
def data_of_trace(trace: Trace) -> dict[str, Any]:
    page = _Page()
    run = page.add(trace, "", is_priced=True)
    return page.data() | {
        "title": trace.title,
        "notes": run.inquiry.explanation.notes,
        "overview": explanation_overview(run),
        "findings": [_finding(run, each) for each in trace.findings],
        "steps": _steps(trace),
        "window": [trace.start_ns, trace.start_ns + trace.duration_ns],
        "extent": extent_of(trace),
    }


@collector_paused()
def data_of_diff(before: Trace, after: Trace) -> dict[str, Any]:
    """Each run is moved so that it starts at 0."""
    page = _Page()
    page.add(before, "Before", is_priced=False)
    page.add(after, "After", is_priced=False)
    difference = diff(before, after)
    edges = [ns - trace.start_ns for trace in (before, after) for ns in extent_of(trace)]
    return page.data() | {
        "title": diff_title(difference),
        "notes": [f"Before: {before.title}.", f"After: {after.title}.", *difference.notes],
        "overview": diff_overview(difference),
        "findings": [],
        "steps": [],
        "window": [0, max(before.duration_ns, after.duration_ns)],
        "extent": [min(edges), max(edges)],
    }


class Run:
    """One trace on the page, with the places that its spans and gaps have in the columns."""

    def __init__(self, trace: Trace, is_priced: bool) -> None:
        self.causes = causes = Causes(trace)
        is_priced = is_priced and (causes.imported or len(causes.spans) <= _MAX_PRICED_SPANS)
        self.inquiry = inquire(causes, Window(trace), is_priced=is_priced)
        self.index: dict[int, int] = {}
        self.gap_index: dict[tuple[int, int], int] = {}
        """By the id of the task after the gap, and the gap's start."""


class _Table:
    """Gives each distinct row a number."""

    def __init__(self) -> None:
        self.number_of = defaultdict[Hashable, int](itertools.count().__next__)

    def rows(self) -> list[Hashable]:
        return list(self.number_of)


class _Page:
    def __init__(self) -> None:
        self._groups: list[str] = []
        self._lanes: list[dict[str, Any]] = []
        self._tracks: list[tuple[int, int]] = []
        self._spans = defaultdict[str, list[int]](list, firstLink=[0])
        self._gaps = defaultdict[str, list[int]](list)
        self._path = defaultdict[str, list[int]](list)
        self._words = _Table()
        self._reasons = _Table()
        self._gap_names = _Table()
        self._collectives: dict[int, dict[str, Any]] = {}

    def data(self) -> dict[str, Any]:
        def columns(table: dict[str, list[int]], names: str) -> dict[str, Any]:
            return {name: _column(table[name]) for name in names.split()}

        return {
            "groups": self._groups,
            "lanes": self._lanes,
            "tracks": self._tracks,
            "spans": columns(self._spans, "start duration words queued parent firstLink links"),
            "gaps": columns(self._gaps, "start end next blamed reason"),
            "path": columns(self._path, "start end span gapName"),
            "words": self._words.rows(),
            "reasons": self._reasons.rows(),
            "gapNames": self._gap_names.rows(),
            "collectives": self._collectives,
            "pipeWork": WORK_OF_PIPE,
        }

    def add(self, trace: Trace, label: str, is_priced: bool) -> Run:
        run = Run(trace, is_priced)
        shift_ns = -trace.start_ns if label else 0
        groups = list(groups_of(run.causes))
        spans = [s for _, lanes in groups for lane in lanes for own in lane.tracks for s in own]
        first = len(self._spans["start"])
        run.index = {span.id: at for at, span in enumerate(spans, first)}
        self._add_spans(run, spans, shift_ns)
        self._add_path(run, f"{label}: critical path" if label else "critical path", shift_ns)
        gaps = self._gaps_by_stream(run)
        for name, lanes in groups:
            self._groups.append(f"{label}: {name}" if label else name)
            for lane in lanes:
                first_track, first_gap = len(self._tracks), len(self._gaps["start"])
                for track in lane.tracks:
                    self._tracks.append((first, first := first + len(track)))
                if lane.kind == "stream":
                    self._add_gaps(run, gaps[lane.name, lane.device], shift_ns)
                self._lanes.append({
                    "name": f"stream {lane.name}" if lane.name.isdigit() else lane.name,
                    "kind": lane.kind,
                    "group": len(self._groups) - 1,
                    "tracks": (first_track, len(self._tracks)),
                    "items": (first_gap, len(self._gaps["start"])),
                    "memory": _memory(trace, lane, shift_ns),
                })  # fmt: skip
        return run

    def _add_spans(self, run: Run, spans: list[Span], shift_ns: int) -> None:
        causes, index, columns = run.causes, run.index, self._spans
        sites = [(at.brief, at.text) if at.line else ("", "") for at in causes.trace.sites]
        words = self._words.number_of
        columns["start"] += [span.start_ns + shift_ns for span in spans]
        columns["duration"] += [span.end_ns - span.start_ns for span in spans]
        columns["parent"] += [index.get(span.parent or 0, _NONE) for span in spans]
        columns["queued"] += [
            max(s.start_ns - s.queued_ns, 0) if s.cost and s.queued_ns is not None else 0
            for s in spans
        ]
        columns["words"] += [
            words[
                s.name, common_name(s), s.kind, s.cost.basis if s.cost else "", s.cause or "",
                s.detail, s.vendor.dtypes if s.vendor else "", s.operator, *sites[s.site],
                s.inferred,
            ]
            for s in spans
        ]  # fmt: skip
        links = columns["links"]
        for span in spans:
            if span.after:
                links += (index[each.id] for each in _needs(causes, span) if each.id in index)
            columns["firstLink"].append(len(links))

    def _add_path(self, run: Run, name: str, shift_ns: int) -> None:
        path, first = run.inquiry.explanation.critical_path, len(self._path["start"])
        self._path["start"] += [each.start_ns + shift_ns for each in path]
        self._path["end"] += [each.end_ns + shift_ns for each in path]
        self._path["span"] += [run.index.get(each.span, _NONE) for each in path]
        names = self._gap_names.number_of
        self._path["gapName"] += [names[s.name] if s.kind == "gap" else _NONE for s in path]
        items = first, first + len(path)
        lane = {"name": name, "kind": "path", "group": _NONE, "tracks": (0, 0), "items": items}
        self._lanes.append(lane | {"memory": None})
        on_path = {s.span: at for at, s in enumerate(path, first) if s.kind == "collective"}
        for members in run.causes.meetings:
            last = max(members, key=lambda span: span.start_ns)
            stretch = next((on_path[each.id] for each in members if each.id in on_path), _NONE)
            for span in members:
                self._collectives[run.index[span.id]] = {
                    "waiting": run.causes.work_start_ns(span) - span.start_ns,
                    "absentWait": absent_wait_ns(span),
                    "absentRank": span.vendor.absent_rank if span.vendor else None,
                    "last": run.index[last.id],
                    "ranks": len(members),
                    "bytes": span.cost.copied_bytes if span.cost else 0,
                    "stretch": stretch,
                }

    @staticmethod
    def _gaps_by_stream(run: Run) -> dict[object, list[tuple[Delay, tuple[str, ...]]]]:
        """Return each stream's gaps, each with why it is there, its fix, and what that gains."""
        causes, inquiry = run.causes, run.inquiry
        are_described = sum(map(len, inquiry.gaps)) <= _MAX_DESCRIBED_GAPS
        found = defaultdict[object, list[tuple[Delay, tuple[str, ...]]]](list)
        for idle, delays in zip(inquiry.explanation.idle, inquiry.gaps, strict=True):
            gain = "nothing" if idle.is_harmless else gain_in_words(idle.gain_ns, idle.at_most)
            total = f"{len(delays)} on this stream, {show_time(idle.ns)} in all"
            for delay in delays:
                why = describe_cause(causes, delay) if are_described else ""
                found[idle.stream, idle.device].append(
                    (delay, (idle.cause, why, idle.fix, gain, total))
                )
        for delay in inquiry.first_gaps:
            lane = causes.trace.lanes[delay.task.lane]
            why = describe_cause(causes, delay) if are_described else ""
            found[lane.name, lane.device].append((delay, ("start", why, "", "", "")))
        return found

    def _add_gaps(self, run: Run, gaps: list[tuple[Delay, tuple[str, ...]]], shift_ns: int) -> None:
        for delay, reason in sorted(gaps, key=lambda gap: gap[0].start_ns):
            run.gap_index[delay.task.id, delay.start_ns] = len(self._gaps["start"])
            self._gaps["start"].append(delay.start_ns + shift_ns)
            self._gaps["end"].append(delay.end_ns + shift_ns)
            self._gaps["next"].append(run.index[delay.task.id])
            self._gaps["blamed"].append(
                run.index.get(delay.blamed.id if delay.blamed else 0, _NONE)
            )
            self._gaps["reason"].append(self._reasons.number_of[reason])


def _needs(causes: Causes, span: Span) -> Iterable[Span]:
    """Return the work on other lanes that a span waited for. Other ranks are described apart."""
    if span.kind == "collective":
        found = causes.awaited_by(span)
    else:
        found = [causes.spans[id] for id in span.after if id in causes.spans and id != span.parent]
    behind = (work_behind(causes, each) for each in found)
    return dict.fromkeys(each for each in behind if each.lane != span.lane)


def _column(values: Sequence[int]) -> tuple[str, str]:
    """Return the name of the narrowest typed array that holds the values, and its bytes."""
    array = np.array(values, np.float64)  # The script has no wider numbers.
    low, high = array.min(initial=0), array.max(initial=0)
    fitting = (code for code in _TYPES if np.iinfo(code).min <= low and high <= np.iinfo(code).max)
    code = next(fitting, "f8")
    return _TYPES.get(code, "Float64"), base64.b64encode(
        array.astype(f"<{code}").tobytes()
    ).decode()


def _memory(trace: Trace, lane: PageLane, shift_ns: int) -> dict[str, Any] | None:
    if lane.kind != "memory":
        return None
    changes = [change for change in trace.memory if change.device == lane.device]
    names = _Table()
    return {
        "ns": _column([change.ns + shift_ns for change in changes]),
        "bytes": _column(list(itertools.accumulate(change.bytes for change in changes))),
        "name": _column([names.number_of[change.name] for change in changes]),
        "names": names.rows(),
    }


def _finding(run: Run, finding: Report) -> dict[str, Any]:
    """A finding that names no spans gets the first span of each of its lines."""
    marks = [(role, run.index[id]) for role, id in finding.accesses if id in run.index]
    is_exact = bool(marks)
    trace = run.causes.trace
    for line in () if is_exact else dict.fromkeys(finding.sites):
        sites = {number for number, site in enumerate(trace.sites) if str(site) == line}
        spans = [span for span in trace.spans if span.site in sites and span.id in run.index]
        if first := next((span for span in spans if span.cost), spans[0] if spans else None):
            marks.append((trace.sites[first.site].brief, run.index[first.id]))
    fields = {name: getattr(finding, name) for name in ("severity", "fix", "text")}
    return fields | {"marks": marks, "isExact": is_exact}


def _steps(trace: Trace) -> list[tuple[int, int, int]]:
    """Return each step's number, and the start and end of its tasks."""
    tasks = [span for span in trace.spans if span.cost]
    if not step_ranges(trace) and not any(task.vendor for task in tasks):
        return []
    step_of = step_finder(trace)
    steps = defaultdict[int, list[Span]](list)
    for task in tasks:
        if (number := step_of(task)) is not None:
            steps[number].append(task)
    return [
        (number, own[0].start_ns, max(task.end_ns for task in own))
        for number, own in sorted(steps.items())
    ]
