"""The record of a run, as users hold it.

Its analyses and formats are built on it, so it imports them only when they are used.
"""

import fnmatch
import functools
import math
import os
from collections.abc import Iterable, Mapping
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from msgspec.structs import replace

from ...device.errors import ArgumentError, TraceError, expect, whole_number
from ...device.units import show_time
from . import file
from .model import KINDS, Block, Header, Span
from .selection import Selection

if TYPE_CHECKING:
    from ...tools.traces.analysis.diff import Diff
    from ...tools.traces.analysis.explain import Explanation
    from ...tools.traces.analysis.moment import Moment
    from ...tools.traces.analysis.summary import Summary


class _Named(Protocol):
    @property
    def name(self) -> str: ...


class Trace:
    def __init__(self, header: Header, body: Block) -> None:
        self._header, self._body = header, body
        self.chip, self.devices, self.seed = header.chip, header.devices, header.seed
        self.lanes, self.sites, self.memory = body.lanes, body.sites, body.memory
        self.findings, self.notes, self.cut_short = body.findings, header.notes, header.cut_short

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Trace":
        """One of our own files, or a real profiler's timeline, table or folder."""
        if file.is_ours(Path(path)):
            return Trace(*file.read(Path(path)))
        from ...tools.traces.imports.opening import open_profile

        return Trace(*open_profile(Path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        file.write(Path(path), self._header, self._body)

    @functools.cached_property
    def spans(self) -> Selection:
        return Selection(sorted(self._body.spans, key=attrgetter("start_ns", "id")))

    @property
    def start_ns(self) -> int:
        return self._window[0]

    @property
    def duration_ns(self) -> int:
        """From the first span's start to the last one's end. In a profile, of the device's."""
        return self._window[1] - self._window[0]

    @property
    def times(self) -> str:
        """ "simulated", "measured" by a profiler, or a "what-if" on either."""
        return "what-if" if self._header.changes else self._header.times

    @property
    def title(self) -> str:
        header, duration = self._header, show_time(self.duration_ns)
        bent = f", perturbed by seed {self.seed}" * bool(self.seed) + ", cut short" * self.cut_short
        if header.changes:
            changes = ", ".join(header.changes)
            return f"{duration} in a what-if ({changes}) on a {header.times} run{bent}"
        where = f"from {header.source}" if header.source else f"on {self.chip.get('name')}"
        return f"{duration} of {header.times} time {where}{bent}"

    def select(
        self,
        stream: str | int | _Named | None = None,
        kind: str | None = None,
        name: str | None = None,
        device: int | None = None,
    ) -> Selection:
        """The spans that match everything given. A stream is matched by its name."""
        if kind is not None and kind not in KINDS:
            raise ArgumentError(f"select: expected a kind among {', '.join(KINDS)}, found {kind!r}")
        wanted = None if stream is None else str(getattr(stream, "name", stream))
        selection = Selection(
            span
            for span in self.spans
            if (wanted is None or span.stream == wanted)
            and (kind is None or span.kind == kind)
            and (name is None or span.name == name)
            and (device is None or self.lanes[span.lane].device == device)
        )
        selection.trace = self
        return selection

    def summary(self) -> "Summary":
        from ...tools.traces.analysis.summary import summarize

        return summarize(self)

    def at(self, ns: int) -> "Moment":
        """What runs, what is queued, who waits for whom, and the memory in use."""
        from ...tools.traces.analysis.causes import Causes
        from ...tools.traces.analysis.moment import moment

        self._require_spans("at")
        if not self._extent[0] <= whole_number(ns, "at, in ns", -(2**63)) <= self._extent[1]:
            first, last, found = (show_time(each, 6) for each in (*self._extent, ns))
            raise ArgumentError(f"expected a time from {first} to {last}, found {found}")
        return moment(Causes(self), ns)

    def explain(self) -> "Explanation":
        """The critical path, the cause of each idle gap, and the changes that would gain most."""
        from ...tools.traces.analysis.explain import explain

        return explain(self)

    def what_if(self, scale: Mapping[str, float] | None = None, host_scale: float = 1) -> "Trace":
        """Schedule it again, with the durations of tasks multiplied: by name, glob or kind."""
        from ...tools.traces.analysis.whatif import what_if

        return what_if(self, scale or {}, host_scale)

    def diff(self, after: "Trace") -> "Diff":
        from ...tools.traces.analysis.diff import diff

        expect(after, Trace, "diff")
        return diff(self, after)

    def export(
        self, path: str | os.PathLike[str],
        format: Literal["html", "perfetto", "ascend"] | None = None,
    ) -> None:  # fmt: skip
        """`path` is a file, or for "ascend" a folder. By default it is a page, unless .json."""
        from ...tools.traces.exports import ascend, html, perfetto

        writers = {"html": html.write, "perfetto": perfetto.write, "ascend": ascend.write}
        if (chosen := format or usual_format(path)) not in writers:
            raise ArgumentError(f"export: expected {', '.join(writers)}, found {format!r}")
        self._require_spans("export")
        writers[chosen](self, Path(path))

    def _repr_html_(self) -> str | None:
        from ...tools.traces.exports import html

        return html.frame(self) if self._body.spans else None

    def _part(self, start_ns: int | None, end_ns: int | None, lanes: Iterable[str] = ()) -> "Trace":
        """The spans that reach into a stretch of time, on lanes that match any of some globs."""
        first, last = (
            -math.inf if start_ns is None else start_ns,
            math.inf if end_ns is None else end_ns,
        )
        shown, names = set[int](), [lane.name for lane in self.lanes]
        for glob in lanes:
            found = {
                at
                for at, name in enumerate(names)
                if name == glob or fnmatch.fnmatchcase(name, glob)
            }
            if not found:
                known = ", ".join(list(dict.fromkeys(names))[:20])
                raise ArgumentError(f"no lane matches {glob!r}; there are {known}")
            shown |= found
        inside = (s for s in self._body.spans if s.start_ns <= last and s.end_ns >= first)
        return self._of([span for span in inside if not shown or span.lane in shown])

    def _of(self, spans: list[Span]) -> "Trace":
        return Trace(self._header, replace(self._body, spans=spans))

    @functools.cached_property
    def _extent(self) -> tuple[int, int]:
        return _extent(self._body.spans)

    @functools.cached_property
    def _window(self) -> tuple[int, int]:
        """A profiler starts and stops at no particular point of the host's program."""
        if not self._body.spans:
            totals = self._header.totals
            return 0, totals.get("Stage", 0) + totals.get("Bubble", 0)
        tasks = self._header.source and [span for span in self._body.spans if span.cost]
        return _extent(tasks) if tasks else self._extent

    def _require_spans(self, what: str) -> None:
        if self._header.totals and not self._body.spans:
            raise TraceError(
                f"{what} needs a timeline, but {self._header.source} has only totals: "
                "open the trace_view.json beside it, or ask for its summary"
            )

    def __repr__(self) -> str:
        return f"<Trace of {len(self._body.spans)} spans over {show_time(self.duration_ns)}>"


def _extent(spans: list[Span]) -> tuple[int, int]:
    starts, ends = map(attrgetter("start_ns"), spans), map(attrgetter("end_ns"), spans)
    return min(starts, default=0), max(ends, default=0)


def usual_format(path: str | os.PathLike[str]) -> str:
    return "perfetto" if Path(path).suffix.lower() == ".json" else "html"
