"""The timeline in the terminal. Shapes carry the meaning, and colour only repeats it."""

import functools
import io
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rich.cells import cell_len
from rich.columns import Columns
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from ...device.cost import UNMEASURED
from ...device.errors import ArgumentError
from ...device.units import show_time
from ...scheduler.trace.model import WAITS, Span
from ...scheduler.trace.selection import intersection, length, working
from ...scheduler.trace.trace import Trace
from ..traces.analysis.summary import ENGINES
from .terminal import percent, printable

# For each look: the mark for a column that is mostly busy, for one that is partly, and the colour.
_LOOKS = {
    "compute": ("█", "▄", "green"),
    "copy": ("▒", "░", "cyan"),
    "collective": ("▓", "▖", "magenta"),
    "host": ("━", "╌", "yellow"),
    "waiting": ("·", "·", "dim"),
}
_LOOK_OF_KIND = {
    "copy": "copy", "fill": "copy", "collective": "collective", "step": "collective",
    "host": "host", "callback": "host", "other": "host",
}  # fmt: skip
_MOST_HOST_LANES = 4
_SHARE_WIDTH = len(" 100%")

Row = tuple[str, list[Span]]


class Timeline:
    def __init__(
        self, trace: Trace, start_ns: int | None = None, end_ns: int | None = None,
        lanes: Iterable[str] = (), pipes_of: Span | None = None,
    ) -> None:  # fmt: skip
        """`lanes` are globs. `pipes_of` shows one task alone, with its pipes."""
        self._title, self._every_lane = printable(trace.title), bool(lanes := list(lanes))
        if pipes_of:
            trace = trace._of([s for s in trace.spans if pipes_of.id in (s.id, s.parent)])
            self._title = printable(
                f"{pipes_of.name}, {show_time(pipes_of.duration_ns)} in {self._title}"
            )
        self._start_ns = trace.start_ns if start_ns is None else start_ns
        last_ns = trace.start_ns + trace.duration_ns
        self._end_ns = max(last_ns if end_ns is None else end_ns, self._start_ns + 1)
        self._busy_end_ns = min(self._end_ns, last_ns)
        if self._start_ns != trace.start_ns or self._end_ns < last_ns:
            self._title += f", from {show_time(self._start_ns, 6)} to {show_time(self._end_ns, 6)}"
        self._trace = trace._part(self._start_ns, self._end_ns, lanes)
        self.cursor_ns: int | None = None
        """If it is set, nothing later is drawn."""
        self._drawn: dict[tuple[str, int], list[tuple[Text, Text, str]]] = {}

    def text(self, width: int = 100) -> str:
        console = Console(file=(file := io.StringIO()), width=width, markup=False, emoji=False)
        console.print(self)
        return file.getvalue()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        trace, span_ns = self._trace, self._end_ns - self._start_ns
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
                    shown = (self.cursor_ns - self._start_ns) * width // span_ns
                    shown = max(min(shown, width - 1), 0)
                    bar = bar[:shown].append("┃".ljust(width - shown))
                yield Text.assemble(label, " │", bar, share, no_wrap=True)
        key = [f"{full} {look}" for look, (full, _, _) in _LOOKS.items()]
        if not trace.select(kind="collective"):
            key.remove("▓ collective")
        scale = f"▄ ░ ╌ under half of a {show_time(span_ns / width)} column"
        yield Columns([Text(entry, "dim") for entry in (*key, scale)], padding=(0, 2))
        if guessed := sorted({printable(span.name) for span in trace.spans if _is_guess(span)}):
            yield Text(f"? no measurement on this chip: {', '.join(guessed)}", "dim")
        yield from (Text(printable(note), "dim") for note in trace.notes)

    @functools.cached_property
    def _groups(self) -> dict[str, list[Row]]:
        lanes = self._trace.lanes
        host = self._rows(lambda span: span.kind in ("host", "blocked") and span.lane)
        if len(host) > _MOST_HOST_LANES and not self._every_lane:
            host = [(f"{len(host)} tasks", [span for _, spans in host for span in spans])]

        def engine_of(span: Span) -> Any:
            if not (span.cost and span.cost.resource):
                return False
            return lanes[span.lane].device or 0, ENGINES.index(span.cost.resource)

        first = {lane: at for at, lane in reversed(list(enumerate(lanes)))}
        return {
            "host": host,
            "streams": self._rows(lambda span: span.stream is not None and first[lanes[span.lane]]),
            "engines": [
                (self._on_device(ENGINES[engine], device), spans)
                for (device, engine), spans in ([] if self._every_lane else self._by(engine_of))
            ],
            "pipes": list(self._pipe_rows()),
        }

    def _by(self, key: Callable[[Span], Any]) -> list[tuple[Any, list[Span]]]:
        """The spans by their keys, in order, without those whose key is False."""
        groups = defaultdict(list)
        for span in self._trace.spans:
            if (found := key(span)) is not False:
                groups[found].append(span)
        return sorted(groups.items())

    def _rows(self, lane_of: Callable[[Span], int]) -> list[Row]:
        lanes = ((self._trace.lanes[lane], spans) for lane, spans in self._by(lane_of))
        return [
            (self._on_device(printable(lane.name), lane.device), spans) for lane, spans in lanes
        ]

    def _pipe_rows(self) -> Iterator[Row]:
        """The first core of each kind stands for the others, unless lanes were asked for."""
        seen = set()
        for label, spans in self._rows(lambda span: span.kind == "pipe" and span.lane):
            lane = self._trace.lanes[spans[0].lane]
            core, _, pipe = lane.name.partition(".")
            key = lane.device, "".join(filter(str.isalpha, core)), pipe
            if self._every_lane or key not in seen:
                seen.add(key)
                yield label, spans

    def _on_device(self, name: str, device: int | None) -> str:
        return name if device is None or self._trace.devices == 1 else f"{device}:{name}"

    def _axis(self, width: int) -> str:
        span_ns = self._end_ns - self._start_ns
        digits = len(str(abs(self._end_ns) // span_ns)) + 2
        step = next(
            factor * 10**power
            for power in itertools.count()
            for factor in (1, 2, 5)
            if factor * 10**power >= span_ns * (8 + digits) / width
        )
        axis = ""
        for ns in range(-(-self._start_ns // step) * step, self._end_ns, step):
            column = (ns - self._start_ns) * width // span_ns
            label = f"╷{show_time(ns, digits) if ns else 0}"
            if column + len(label) <= width:
                axis = axis.ljust(column) + label
        return axis.ljust(width)

    def _row(self, name: str, spans: list[Span], margin: int, width: int) -> tuple[Text, Text, str]:
        label = Text(f" {name}", no_wrap=True)
        label.truncate(margin - 1, overflow="ellipsis", pad=True)
        busy_ns = length(intersection(working(spans), [(self._start_ns, self._end_ns)]))
        share = percent(busy_ns, max(self._busy_end_ns - self._start_ns, 0)).rjust(_SHARE_WIDTH)
        return label, self._bar(spans, width), share

    def _bar(self, spans: list[Span], width: int) -> Text:
        scale = width / (self._end_ns - self._start_ns)
        columns = [defaultdict[str, float](float) for _ in range(width)]
        names = []
        for span in spans:
            start = max((span.start_ns - self._start_ns) * scale, 0)
            end = min((span.end_ns - self._start_ns) * scale, width)
            if end <= start:
                continue
            look = self._look(span)
            for column in range(int(start), min(int(end) + 1, width)):
                if (share := min(end, column + 1) - max(start, column)) > 1e-9:
                    columns[column][look] += share
            if span.stream and span.kind not in WAITS and end - start > len(span.name) + 3:
                names.append((int(start) + 2, span.name + "?" * _is_guess(span), look))
        marks = [_mark(column) for column in columns]
        for column, name, look in names:
            if cell_len(name) == len(name) and name.isprintable():
                style = f"reverse {_LOOKS[look][2]}"
                marks[column : column + len(name)] = [(c, style) for c in name]
        return Text.assemble(*marks)

    def _look(self, span: Span) -> str:
        if span.kind in WAITS:
            return "waiting"
        if span.kind == "pipe":
            return "compute" if self._trace.lanes[span.lane].name.endswith((".v", ".m")) else "copy"
        return _LOOK_OF_KIND.get(span.kind, "compute")


def kernel_named(trace: Trace, name: str) -> Span:
    """The first task of that name, or the one with that id, if it has pipes."""
    parents = {span.parent for span in trace.select(kind="pipe")}
    if not parents:
        raise ArgumentError("this trace has no pipes: record it with pipes=True, or --pipes")
    tasks = [span for span in trace.spans if span.id in parents]
    if found := next((span for span in tasks if name in (span.name, str(span.id))), None):
        return found
    known = ", ".join(dict.fromkeys(span.name for span in tasks))
    raise ArgumentError(f"expected the name or id of a kernel with pipes ({known}), found {name!r}")


def _is_guess(span: Span) -> bool:
    return span.cost is not None and span.cost.basis in UNMEASURED


def _mark(column: dict[str, float]) -> tuple[str, str]:
    """The first look that is in a column shows, however short, so no kernel hides among copies."""
    for look, (full, partial, colour) in _LOOKS.items():
        if look in column:
            return full if column[look] >= 0.5 else partial, colour
    return " ", ""
