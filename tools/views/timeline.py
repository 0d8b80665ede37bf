"""The timeline in the terminal. Shapes carry the meaning, and colour only repeats it."""

import fnmatch
import functools
import io
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from rich.cells import cell_len
from rich.columns import Columns
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from ...device.cost import UNMEASURED
from ...device.errors import ArgumentError
from ...device.text import printable
from ...device.units import show_time
from ...scheduler.trace.intervals import busy_intervals, intersection, total_ns
from ...scheduler.trace.model import WAITS, Lane, Span
from ...scheduler.trace.trace import Trace, body_of, with_spans
from ..traces.analysis.summary import ENGINES
from .terminal import percent


class _Look(NamedTuple):
    """How one sort of activity is drawn."""

    full: str
    """The mark for a column that is at least half busy."""
    partial: str
    colour: str


_LOOKS = {
    "compute": _Look("█", "▄", "green"),
    "copy": _Look("▒", "░", "cyan"),
    "collective": _Look("▓", "▖", "magenta"),
    "host": _Look("━", "╌", "yellow"),
    "waiting": _Look("·", "·", "dim"),
}
_LOOK_OF_KIND = {
    "copy": "copy", "fill": "copy", "collective": "collective", "step": "collective",
    "host": "host", "callback": "host", "other": "host",
}  # fmt: skip
_MAX_HOST_LANES = 4
_SHARE_WIDTH = len(" 100%")

Row = tuple[str, list[Span]]
"""A row's label, and its spans."""
_Key = TypeVar("_Key", int, tuple[int, int])


class Timeline:
    """A drawing of a trace, which a rich console can print.

    Args:
        trace: The trace to draw.
        start_ns: The time at the left edge. The default is the start of the trace.
        end_ns: The time at the right edge. The default is the end of the trace.
        lanes: Names or globs of the lanes to draw. The default is an overview.
        pipes_of: A task to draw alone, with its pipes.
    """

    def __init__(
        self,
        trace: Trace,
        start_ns: int | None = None,
        end_ns: int | None = None,
        lanes: Iterable[str] = (),
        pipes_of: Span | None = None,
    ) -> None:
        globs = list(lanes)
        self._lanes_are_chosen = bool(globs)
        self._title = printable(trace.title)
        if pipes_of:
            own = [span for span in trace.spans if pipes_of.id in (span.id, span.parent)]
            trace = with_spans(trace, own)
            self._title = printable(
                f"{pipes_of.name}, {show_time(pipes_of.duration_ns)} in {self._title}"
            )
        self.start_ns = trace.start_ns if start_ns is None else start_ns
        last_ns = trace.start_ns + trace.duration_ns
        self.end_ns = max(last_ns if end_ns is None else end_ns, self.start_ns + 1)
        self._busy_end_ns = min(self.end_ns, last_ns)
        if self.start_ns != trace.start_ns or self.end_ns < last_ns:
            self._title += f", from {show_time(self.start_ns, 6)} to {show_time(self.end_ns, 6)}"
        self.shown = _crop(trace, self.start_ns, self.end_ns, globs)
        """A trace with only the spans that are drawn."""
        self.cursor_ns: int | None = None
        """The time of the cursor, if there is one. Nothing after the cursor is drawn."""
        self._drawn: dict[tuple[str, int], list[tuple[Text, Text, str]]] = {}
        """The rows that are already drawn, by group and width, for the player's next frames."""

    def text(self, width: int = 100) -> str:
        file = io.StringIO()
        console = Console(file=file, width=width, markup=False, emoji=False)
        console.print(self)
        return file.getvalue()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        trace = self.shown
        window_ns = self.end_ns - self.start_ns
        yield Text(self._title, "bold")
        if not (labels := [label for rows in self._groups.values() for label, _ in rows]):
            yield Text("Nothing ran.")
            return
        margin = min(max(*map(cell_len, labels), len("streams")) + 2, options.max_width // 3)
        width = max(options.max_width - margin - _SHARE_WIDTH - 1, 1)
        yield Text(" " * (margin + 1) + self._axis(width) + " busy", "dim", no_wrap=True)
        for title, rows in self._groups.items():
            if rows:
                yield Text(title, "bold")
            if (title, width) not in self._drawn:
                self._drawn[title, width] = [self._row(*row, margin, width) for row in rows]
            for label, bar, share in self._drawn[title, width]:
                if self.cursor_ns is not None:
                    column = (self.cursor_ns - self.start_ns) * width // window_ns
                    column = max(min(column, width - 1), 0)
                    bar = bar[:column].append("┃".ljust(width - column))
                yield Text.assemble(label, " │", bar, share, no_wrap=True)
        legend = [f"{look.full} {name}" for name, look in _LOOKS.items()]
        if not trace.select(kind="collective"):
            legend.remove("▓ collective")
        scale = f"▄ ░ ╌ under half of a {show_time(window_ns / width)} column"
        yield Columns([Text(entry, "dim") for entry in (*legend, scale)], padding=(0, 2))
        if guessed := sorted({printable(span.name) for span in trace.spans if _is_guess(span)}):
            yield Text(f"? no measurement on this chip: {', '.join(guessed)}", "dim")
        yield from (Text(printable(note), "dim") for note in trace.notes)

    @functools.cached_property
    def _groups(self) -> dict[str, list[Row]]:
        """The rows under each heading."""
        return {
            "host": self._host_rows(),
            "streams": self._stream_rows(),
            "engines": [] if self._lanes_are_chosen else self._engine_rows(),
            "pipes": list(self._pipe_rows()),
        }

    def _host_rows(self) -> list[Row]:
        """Return a row for each host task. If they are many, each rank or loop gets one row."""
        rows = self._rows(lambda span: span.lane if span.kind in ("host", "blocked") else None)
        if len(rows) <= _MAX_HOST_LANES or self._lanes_are_chosen:
            return rows
        hosts = defaultdict[str, list[Row]](list)
        for row in rows:
            hosts[_host_of(self.shown.lanes[row[1][0].lane])].append(row)
        return [_merged(host, own_rows) for host, own_rows in hosts.items()]

    def _stream_rows(self) -> list[Row]:
        """Return a row for each stream. Equal lanes, such as a graph's forks, share one row."""
        lanes = self.shown.lanes
        first = {lane: at for at, lane in reversed(list(enumerate(lanes)))}
        return self._rows(lambda span: None if span.stream is None else first[lanes[span.lane]])

    def _engine_rows(self) -> list[Row]:
        def engine_of(span: Span) -> tuple[int, int] | None:
            if not (span.cost and span.cost.resource):
                return None
            return self.shown.lanes[span.lane].device or 0, ENGINES.index(span.cost.resource)

        return [
            (self._on_device(ENGINES[engine], device), spans)
            for (device, engine), spans in self._group_by(engine_of)
        ]

    def _group_by(self, key: Callable[[Span], _Key | None]) -> list[tuple[_Key, list[Span]]]:
        """Group the spans in the order of their keys, and leave out those whose key is None."""
        groups = defaultdict(list)
        for span in self.shown.spans:
            if (found := key(span)) is not None:
                groups[found].append(span)
        return sorted(groups.items())

    def _rows(self, lane_of: Callable[[Span], int | None]) -> list[Row]:
        lanes = ((self.shown.lanes[lane], spans) for lane, spans in self._group_by(lane_of))
        return [
            (self._on_device(printable(lane.name), lane.device), spans) for lane, spans in lanes
        ]

    def _pipe_rows(self) -> Iterator[Row]:
        """The first core of each kind stands for the others, unless lanes were asked for."""
        seen = set()
        for label, spans in self._rows(lambda span: span.lane if span.kind == "pipe" else None):
            lane = self.shown.lanes[spans[0].lane]
            core, _, pipe = lane.name.partition(".")
            key = lane.device, "".join(filter(str.isalpha, core)), pipe
            if self._lanes_are_chosen or key not in seen:
                seen.add(key)
                yield label, spans

    def _on_device(self, name: str, device: int | None) -> str:
        return name if device is None or self.shown.devices == 1 else f"{device}:{name}"

    def _axis(self, width: int) -> str:
        window_ns = self.end_ns - self.start_ns
        # Ticks are 1, 2 or 5 times a power of ten apart, with room for a label between them.
        digits = len(str(abs(self.end_ns) // window_ns)) + 2
        step = next(
            factor * 10**power
            for power in itertools.count()
            for factor in (1, 2, 5)
            if factor * 10**power >= window_ns * (8 + digits) / width
        )
        axis = ""
        for ns in range(-(-self.start_ns // step) * step, self.end_ns, step):
            column = (ns - self.start_ns) * width // window_ns
            label = f"╷{show_time(ns, digits) if ns else 0}"
            if column + len(label) <= width:
                axis = axis.ljust(column) + label
        return axis.ljust(width)

    def _row(self, name: str, spans: list[Span], margin: int, width: int) -> tuple[Text, Text, str]:
        """Return a row's label, its bar, and the share of the time that it is busy."""
        label = Text(f" {name}", no_wrap=True)
        label.truncate(margin - 1, overflow="ellipsis", pad=True)
        busy_ns = total_ns(intersection(busy_intervals(spans), [(self.start_ns, self.end_ns)]))
        share = percent(busy_ns, max(self._busy_end_ns - self.start_ns, 0)).rjust(_SHARE_WIDTH)
        return label, self._bar(spans, width), share

    def _bar(self, spans: list[Span], width: int) -> Text:
        scale = width / (self.end_ns - self.start_ns)
        columns = [defaultdict[str, float](float) for _ in range(width)]
        names = []
        for span in spans:
            start = max((span.start_ns - self.start_ns) * scale, 0)
            end = min((span.end_ns - self.start_ns) * scale, width)
            if end <= start:
                continue
            look = self._look(span)
            for column in range(int(start), min(int(end) + 1, width)):
                if (share := min(end, column + 1) - max(start, column)) > 1e-9:
                    columns[column][look] += share
            if span.stream and span.kind not in WAITS and end - start > len(span.name) + 3:
                name = f"{span.name}?" if _is_guess(span) else span.name
                names.append((int(start) + 2, name, look))
        marks = [_mark(column) for column in columns]
        for column, name, look in names:
            if cell_len(name) == len(name) and name.isprintable():
                style = f"reverse {_LOOKS[look].colour}"
                marks[column : column + len(name)] = [(c, style) for c in name]
        return Text.assemble(*marks)

    def _look(self, span: Span) -> str:
        if span.kind in WAITS:
            return "waiting"
        if span.kind == "pipe":
            return "compute" if self.shown.lanes[span.lane].name.endswith((".v", ".m")) else "copy"
        return _LOOK_OF_KIND.get(span.kind, "compute")


def kernel_named(trace: Trace, name: str) -> Span:
    """Return the first task that has pipes in the trace, and has this name or id."""
    parents = {span.parent for span in trace.select(kind="pipe")}
    if not parents:
        raise ArgumentError("this trace has no pipes: record it with pipes=True, or --pipes")
    tasks = [span for span in trace.spans if span.id in parents]
    if found := next((span for span in tasks if name in (span.name, str(span.id))), None):
        return found
    known = ", ".join(dict.fromkeys(span.name for span in tasks))
    raise ArgumentError(f"expected the name or id of a kernel with pipes ({known}), found {name!r}")


def _crop(trace: Trace, start_ns: int, end_ns: int, globs: list[str]) -> Trace:
    """Keep the spans that reach into an interval. With globs, keep only the matching lanes."""
    names = [lane.name for lane in trace.lanes]
    chosen: set[int] = set()
    for glob in globs:
        found = {
            at for at, name in enumerate(names) if name == glob or fnmatch.fnmatchcase(name, glob)
        }
        if not found:
            known = ", ".join(list(dict.fromkeys(names))[:20])
            raise ArgumentError(f"no lane matches {glob!r}; there are {known}")
        chosen |= found
    spans = [
        span
        for span in body_of(trace).spans
        if span.start_ns <= end_ns
        and span.end_ns >= start_ns
        and (not chosen or span.lane in chosen)
    ]
    return with_spans(trace, spans)


def _host_of(lane: Lane) -> str:
    """Name the rank or the further event loop that a lane belongs to. Otherwise return ""."""
    if rank := re.search(r" \((rank \d+)\)$", lane.name):
        return rank[1]
    return f"loop {lane.loop}" if lane.loop else ""


def _merged(host: str, rows: list[Row]) -> Row:
    if len(rows) == 1:
        return rows[0]
    label = f"{len(rows)} tasks ({host})" if host else f"{len(rows)} tasks"
    return label, [span for _, spans in rows for span in spans]


def _is_guess(span: Span) -> bool:
    """Tell whether a task's time rests on no measurement of this chip."""
    return span.cost is not None and span.cost.basis in UNMEASURED


def _mark(column: dict[str, float]) -> tuple[str, str]:
    """Return the character and the colour of a column, given the share of it that each look fills.

    The first look that is in the column wins, however short, so that no kernel hides among copies.
    """
    for look, (full, partial, colour) in _LOOKS.items():
        if look in column:
            return full if column[look] >= 0.5 else partial, colour
    return " ", ""
