"""`Trace` and `Selection`: the record of a run, as users hold it.

The analyses, imports and exports live in `tools`, a higher layer. The methods of `Trace` reach
them through `tools.traces.methods`, which is the one import in npuloop that points upwards. Each
method imports that module when it is called, so that importing npuloop stays quick.

The functions at the end are the interface through which `tools` reads the rest of a trace.
"""

import functools
import os
from collections.abc import Iterable, Mapping
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from msgspec.structs import replace

from ...device.errors import ArgumentError, TraceError, expect
from ...device.units import show_time
from . import file
from .intervals import busy_intervals, intersection, total_ns
from .model import KINDS, Block, Header, Span

if TYPE_CHECKING:
    from ...tools.traces.methods import Diff, Explanation, Moment, Summary


class _Named(Protocol):
    @property
    def name(self) -> str: ...


class Selection(tuple[Span, ...]):
    """A tuple of spans in the order they start, as `Trace.select` returns it.

    Attributes:
        trace: The trace on which `select` was called. It is None for `Trace.spans`.
    """

    trace: "Trace | None" = None

    @property
    def busy_ns(self) -> int:
        """The time during which at least one of the spans works. Waits and ranges are not work."""
        return total_ns(busy_intervals(self))

    def overlap(self, other: Iterable[Span]) -> float:
        """Return the share of `busy_ns` during which `other` is busy too.

        Args:
            other: Another selection, or any spans.

        Returns:
            A number from 0 to 1. It is 0 if this selection is never busy.
        """
        own = busy_intervals(self)
        if not own:
            return 0.0
        return total_ns(intersection(own, busy_intervals(other))) / total_ns(own)


class Trace:
    """The record of a run: what the host and the devices did, when, and what each waited for.

    Get one from `Simulation.trace`, or open a file with `Trace.load`.

    Attributes:
        chip: The chip's whole profile, as a dict. An imported profile has only its "name".
        devices: The number of devices.
        seed: The seed of the run. Any seed but 0 perturbs the times.
        lanes: The rows of the timeline. `Span.lane` is an index into this list.
        sites: The lines of the program that made calls. `Span.site` is an index into this list.
        memory: Each allocation and release of device memory, in order of time.
        findings: The errors and advice that the checker reported.
        notes: Sentences that a reader should know, such as what is missing or inferred.
        cut_short: Whether later work is missing, because the run or its file did not end.
    """

    def __init__(self, header: Header, body: Block) -> None:
        self._header = header
        self._body = body
        self.chip = header.chip
        self.devices = header.devices
        self.seed = header.seed
        self.notes = header.notes
        self.cut_short = header.cut_short
        self.lanes = body.lanes
        self.sites = body.sites
        self.memory = body.memory
        self.findings = body.findings

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Trace":
        """Open a saved trace, or import the output of a real profiler.

        Args:
            path: A file that npuloop wrote, or a profiler's timeline, database, table or folder.
                A folder of several ranks becomes one trace.

        Returns:
            The trace. A saved trace that was cut short opens up to its last whole block.

        Raises:
            TraceError: The file cannot be read, is damaged or has an unknown format, or the
                folder holds no profile, or two of one rank.
        """
        if file.is_npuloop_trace(Path(path)):
            return Trace(*file.read(Path(path)))
        from ...tools.traces.methods import open_profile

        return Trace(*open_profile(Path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace in npuloop's own format, which `Trace.load` opens.

        Args:
            path: The file to write. An older file is replaced only once the new one is whole.

        Raises:
            TraceError: The file cannot be written.
        """
        file.write(Path(path), self._header, self._body)

    @functools.cached_property
    def spans(self) -> Selection:
        """All the spans, in the order they start."""
        return Selection(sorted(self._body.spans, key=attrgetter("start_ns", "id")))

    @property
    def start_ns(self) -> int:
        """When the first span starts. In an imported profile, only device tasks count."""
        return self._window[0]

    @property
    def duration_ns(self) -> int:
        """The time from the first span's start to the last span's end.

        In an imported profile, only device tasks count.
        """
        return self._window[1] - self._window[0]

    @property
    def times(self) -> str:
        """Where the times come from: "simulated", "measured" by a profiler, or a "what-if"."""
        return "what-if" if self._header.changes else self._header.times

    @property
    def title(self) -> str:
        """One line that gives the duration and says where it comes from. Reports start with it."""
        header = self._header
        duration = show_time(self.duration_ns)
        caveats = ""
        if self.seed:
            caveats += f", perturbed by seed {self.seed}"
        if self.cut_short:
            caveats += ", cut short"
        if header.changes:
            changes = ", ".join(header.changes)
            return f"{duration} in a what-if ({changes}) on a {header.times} run{caveats}"
        where = f"from {header.source}" if header.source else f"on {self.chip.get('name')}"
        return f"{duration} of {header.times} time {where}{caveats}"

    def select(
        self,
        stream: str | int | _Named | None = None,
        kind: str | None = None,
        name: str | None = None,
        device: int | None = None,
    ) -> Selection:
        """Select the spans that match every argument that is given.

        Args:
            stream: A stream, its name, or its number in a profile. Only the name is compared.
            kind: A kind of span, such as "kernel", "copy" or "host". docs/traces.md lists them.
            name: The exact name of a span.
            device: The index of a device.

        Returns:
            The matching spans, in the order they start. There may be none.

        Raises:
            ArgumentError: `kind` is not a kind of span.
        """
        if kind is not None and kind not in KINDS:
            raise ArgumentError(f"select: expected a kind among {', '.join(KINDS)}, found {kind!r}")
        stream_name = None if stream is None else str(getattr(stream, "name", stream))
        selection = Selection(
            span
            for span in self.spans
            if (stream_name is None or span.stream == stream_name)
            and (kind is None or span.kind == kind)
            and (name is None or span.name == name)
            and (device is None or self.lanes[span.lane].device == device)
        )
        selection.trace = self
        return selection

    def summary(
        self, *, step: int | None = None, start_ns: int | None = None, end_ns: int | None = None
    ) -> "Summary":
        """Add up where the time went, as `npuloop summary` does.

        Args:
            step: Count only this step: a profiler's, or a range named "step".
            start_ns: Count only the time from this instant on.
            end_ns: Count only the time up to this instant.

        Returns:
            The overlap figures, and the totals for each stream, engine and name of task.

        Raises:
            ArgumentError: The trace has no such step or window, or both were given.
        """
        from ...tools.traces.methods import summarize

        return summarize(self, step, start_ns, end_ns)

    def at(self, ns: int) -> "Moment":
        """Describe one instant of the run, as `npuloop replay --at` does.

        Args:
            ns: The instant, in nanoseconds on the trace's clock.

        Returns:
            What runs, what is queued, what waits for what, and the memory in use.

        Raises:
            ArgumentError: `ns` is not a whole number, or lies outside the trace.
            TraceError: The trace is a profiler's table of totals, which has no timeline.
        """
        from ...tools.traces.methods import moment_at

        return moment_at(self, ns)

    def explain(
        self,
        *,
        step: int | None = None,
        start_ns: int | None = None,
        end_ns: int | None = None,
        range: str | None = None,
    ) -> "Explanation":
        """Explain why the run took as long as it did, as `npuloop explain` does.

        Args:
            step: Explain only this step: a profiler's, or a range named "step".
            start_ns: Explain only the time from this instant on.
            end_ns: Explain only the time up to this instant.
            range: Explain the latency of the ranges of this name, and not the run's duration.

        Returns:
            The critical path, the cause of each idle gap, and the changes that would gain most.

        Raises:
            ArgumentError: The trace has no such step, window or range.
            TraceError: The trace is a profiler's table of totals, which has no timeline.
        """
        from ...tools.traces.methods import explain

        return explain(self, step, start_ns, end_ns, range)

    def what_if(self, scale: Mapping[str, float] | None = None, host_scale: float = 1) -> "Trace":
        """Schedule the recorded work again, with some durations multiplied.

        Args:
            scale: Factors from 0 to 1e6. A key is the name or kind of a task or a host call, or a
                glob for the names of tasks. If several keys match, their factors are multiplied.
            host_scale: A factor for all of the host's calls and work.

        Returns:
            A new trace. This one is not changed.

        Raises:
            ArgumentError: `scale` is not a mapping with strings as keys, a factor is out of
                range, or a key matches nothing that takes time.
            TraceError: The trace has no timeline, its dependencies are incomplete, its chip
                profile is damaged, or the host is scaled in a profile that does not show it.
        """
        from ...tools.traces.methods import what_if

        return what_if(self, scale or {}, host_scale)

    def diff(self, after: "Trace") -> "Diff":
        """Compare this trace with a later one, as `npuloop diff` does.

        Args:
            after: The trace of the changed program.

        Returns:
            What got slower or faster, and why.

        Raises:
            ArgumentError: `after` is not a trace.
        """
        from ...tools.traces.methods import diff

        expect(after, Trace, "diff")
        return diff(self, after)

    def export(
        self,
        path: str | os.PathLike[str],
        format: Literal["html", "perfetto", "ascend"] | None = None,
    ) -> None:
        """Write the trace for a viewer or for the vendor's tools, as `npuloop export` does.

        Args:
            path: The file to write, or the folder if the format is "ascend".
            format: "html" is one page that works offline, "perfetto" is Chrome trace events, and
                "ascend" is a folder like torch_npu's. The default is "perfetto" if `path` ends in
                .json, and otherwise "html".

        Raises:
            ArgumentError: The format is unknown.
            TraceError: The trace has no timeline, or `path` cannot be written. For "ascend", also
                if the trace has no device tasks, or the folder holds another profile.
        """
        from ...tools.traces.methods import export

        export(self, Path(path), format)

    def _repr_html_(self) -> str | None:
        """Show the HTML viewer in a notebook."""
        from ...tools.traces.methods import notebook_frame

        return notebook_frame(self) if self._body.spans else None

    @functools.cached_property
    def _extent(self) -> tuple[int, int]:
        return _first_start_and_last_end(self._body.spans)

    @functools.cached_property
    def _window(self) -> tuple[int, int]:
        """The start and end of the time that `duration_ns` measures.

        A profiler starts and stops at no particular point of the host's program, so the window of
        an imported profile covers only its device tasks.
        """
        if not self._body.spans:
            return 0, reported_duration_ns(self._header.totals)
        if self._header.source and (tasks := [span for span in self._body.spans if span.cost]):
            return _first_start_and_last_end(tasks)
        return self._extent

    def __repr__(self) -> str:
        return f"<Trace of {len(self._body.spans)} spans over {show_time(self.duration_ns)}>"


def _first_start_and_last_end(spans: list[Span]) -> tuple[int, int]:
    starts = map(attrgetter("start_ns"), spans)
    ends = map(attrgetter("end_ns"), spans)
    return min(starts, default=0), max(ends, default=0)


def reported_duration_ns(totals: Mapping[str, int]) -> int:
    """Return the time that a profiler's totals cover."""
    names: tuple[str, ...] = ("Stage", "Bubble")
    if not all(name in totals for name in names):
        names = ("Computing", "Communication(Not Overlapped)", "Free")
    return sum(totals.get(name, 0) for name in names)


def header_of(trace: Trace) -> Header:
    """Return the header that the trace was made from."""
    return trace._header


def body_of(trace: Trace) -> Block:
    """Return the trace's tables. Their spans are in the order of recording, and are not copied."""
    return trace._body


def extent_of(trace: Trace) -> tuple[int, int]:
    """Return the first start and the last end of all spans, even a profile's host calls."""
    return trace._extent


def with_spans(trace: Trace, spans: list[Span]) -> Trace:
    """Return a trace that has these spans, and shares everything else with `trace`."""
    return Trace(trace._header, replace(trace._body, spans=spans))


def require_timeline(trace: Trace, needed_by: str) -> None:
    """Raise `TraceError` if the trace was imported from a table that has only totals."""
    if trace._header.totals and not trace._body.spans:
        raise TraceError(
            f"{needed_by} needs a timeline, but {trace._header.source} has only totals: "
            "open the folder of a rank, or of all ranks, or ask for its summary"
        )
