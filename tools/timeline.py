"""The timeline in the terminal. Shapes carry the meaning, and colour only repeats it."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from rich.cells import cell_len
from rich.columns import Columns
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from ..device.cost import UNMEASURED
from ..device.units import show_time
from ..scheduler.trace.model import WAITS, Span
from ..scheduler.trace.selection import Selection
from ..scheduler.trace.summary import by_engine, by_stream
from ..scheduler.trace.trace import Trace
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
    "copy": "copy",
    "fill": "copy",
    "collective": "collective",
    "host": "host",
    "callback": "host",
}
_MOST_HOST_LANES = 4
_SHARE_WIDTH = len(" 100%")

Row = tuple[str, Selection]


class Timeline:
    def __init__(
        self, trace: Trace, duration_ns: int | None = None, only: Span | None = None
    ) -> None:
        """A longer `duration_ns` draws several timelines to one scale. `only` picks one task."""
        if only:
            trace = trace._of([span for span in trace.spans if only.id in (span.id, span.parent)])
        self._trace = trace
        self._duration_ns = max(duration_ns or trace.duration_ns, 1)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        trace = self._trace
        chip = printable(str(trace.chip.get("name")))
        bent = f", perturbed by seed {trace.seed}" if trace.seed else ""
        yield Text(f"{show_time(trace.duration_ns)} of simulated time on {chip}{bent}", "bold")
        groups = {
            "host": list(self._host_rows()),
            "streams": list(self._stream_rows()),
            "engines": [
                (self._on_device(name, device), spans)
                for (device, name), spans in by_engine(trace).items()
            ],
            "pipes": list(self._pipe_rows()),
        }
        if not (labels := [label for rows in groups.values() for label, _ in rows]):
            yield Text("Nothing ran.")
            return
        margin = min(max(*map(cell_len, labels), len("streams")) + 2, options.max_width // 3)
        width = max(options.max_width - margin - _SHARE_WIDTH - 1, 1)
        yield Text(" " * (margin + 1) + self._axis(width) + " busy", "dim", no_wrap=True)
        for title, rows in groups.items():
            if rows:
                yield Text(title, "bold")
            for label, spans in rows:
                line = Text(f" {label}", no_wrap=True)
                line.truncate(margin - 1, overflow="ellipsis", pad=True)
                line.append(" │").append(self._bar(spans, width))
                yield line.append(percent(spans.busy_ns, trace.duration_ns).rjust(_SHARE_WIDTH))
        key = [f"{full} {look}" for look, (full, _, _) in _LOOKS.items()]
        if not trace.select(kind="collective"):
            key.remove("▓ collective")
        scale = f"▄ ░ ╌ under half of a {show_time(self._duration_ns / width)} column"
        yield Columns([Text(entry, "dim") for entry in (*key, scale)], padding=(0, 2))
        if guessed := sorted({printable(span.name) for span in trace.spans if _is_guess(span)}):
            yield Text(f"? no measurement on this chip: {', '.join(guessed)}", "dim")

    def _host_rows(self) -> Iterator[Row]:
        lanes = self._by_lane("host", "blocked")
        if len(lanes) > _MOST_HOST_LANES:
            yield f"{len(lanes)} tasks", Selection(itertools.chain(*lanes.values()))
        else:
            yield from ((self._label(lane), Selection(spans)) for lane, spans in lanes.items())

    def _stream_rows(self) -> Iterator[Row]:
        return ((self._label(lane), spans) for lane, spans in by_stream(self._trace).items())

    def _pipe_rows(self) -> Iterator[Row]:
        """The first core of each kind stands for the others, which do the same work."""
        seen = set()
        for lane, spans in sorted(self._by_lane("pipe").items()):
            about = self._trace.lanes[lane]
            pipe = about.device, "".join(c for c in about.name.split(".")[0] if c.isalpha())
            if (pipe, spans[0].name) not in seen:
                seen.add((pipe, spans[0].name))
                yield self._label(lane), Selection(spans)

    def _by_lane(self, *kinds: str) -> dict[int, list[Span]]:
        lanes = defaultdict(list)
        for span in self._trace.spans:
            if span.kind in kinds:
                lanes[span.lane].append(span)
        return lanes

    def _label(self, lane: int) -> str:
        about = self._trace.lanes[lane]
        return self._on_device(printable(about.name), about.device)

    def _on_device(self, name: str, device: int | None) -> str:
        return name if device is None or self._trace.devices == 1 else f"{device}:{name}"

    def _axis(self, width: int) -> str:
        roomy = self._duration_ns * 11 / width
        step = next(
            factor * 10**power
            for power in itertools.count()
            for factor in (1, 2, 5)
            if factor * 10**power >= roomy
        )
        axis = ""
        for ns in range(0, self._duration_ns, step):
            column, label = ns * width // self._duration_ns, f"╷{show_time(ns) if ns else 0}"
            if column + len(label) <= width:
                axis = axis.ljust(column) + label
        return axis.ljust(width)

    def _bar(self, spans: Selection, width: int) -> Text:
        scale = width / self._duration_ns
        columns = [defaultdict[str, float](float) for _ in range(width)]
        names = []
        for span in spans:
            start, end = (
                (ns - self._trace.start_ns) * scale for ns in (span.start_ns, span.end_ns)
            )
            if end == start:
                continue
            for column in range(int(start), min(int(end) + 1, width)):
                if (share := min(end, column + 1) - max(start, column)) > 1e-9:
                    columns[column][_look(span)] += share
            if span.stream and span.kind not in WAITS and end - start > len(span.name) + 3:
                names.append((int(start) + 2, span))
        marks = [_mark(column) for column in columns]
        for column, span in names:
            if (
                cell_len(name := span.name + "?" * _is_guess(span)) == len(name)
                and name.isprintable()
            ):
                style = f"reverse {_LOOKS[_look(span)][2]}"
                marks[column : column + len(name)] = [(c, style) for c in name]
        return Text.assemble(*marks)


def _is_guess(span: Span) -> bool:
    return span.cost is not None and span.cost.basis in UNMEASURED


def _look(span: Span) -> str:
    if span.kind in WAITS:
        return "waiting"
    if span.kind == "pipe":
        return "compute" if span.name in ("v", "m") else "copy"
    return _LOOK_OF_KIND.get(span.kind, "compute")


def _mark(column: dict[str, float]) -> tuple[str, str]:
    """The first look that is in a column shows, however short, so no kernel hides among copies."""
    for look, (full, partial, colour) in _LOOKS.items():
        if look in column:
            return full if column[look] >= 0.5 else partial, colour
    return " ", ""
