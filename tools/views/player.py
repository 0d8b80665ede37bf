"""`npuloop replay --play`: the timeline drawn as time passes, which keys pause and step."""

import bisect
import contextlib
import os
import select
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from ...scheduler.trace.trace import Trace
from ..traces.analysis.causes import Causes
from ..traces.analysis.moment import moment
from .reports import moment_report
from .timeline import Timeline

_FRAME_S, _FRAMES, _PRINTED_FRAMES = 0.08, 150, 8
_ARROWS = {"\x1b[C": "n", "\x1b[D": "b"}


class Player:
    def __init__(self, trace: Trace, timeline: Timeline) -> None:
        self._causes, self._timeline = Causes(trace), timeline
        self._first, self._last = timeline._start_ns, timeline._end_ns
        edges = {ns for span in timeline._trace.spans for ns in (span.start_ns, span.end_ns)}
        self._stops = sorted(
            {self._first, self._last} | {ns for ns in edges if self._first < ns < self._last}
        )
        self.ns, self.paused, self.over, self._speed = self._first, False, False, 1.0

    def tick(self) -> None:
        if not self.paused:
            step = max(round((self._last - self._first) * self._speed / _FRAMES), 1)
            self.ns = min(self.ns + step, self._last)
            self.paused = self.ns == self._last

    def press(self, key: str) -> None:
        if key == " ":
            self.paused, self.ns = (
                not self.paused,
                self._first if self.ns == self._last else self.ns,
            )
        elif key == "n":
            at = min(bisect.bisect_right(self._stops, self.ns), len(self._stops) - 1)
            self.paused, self.ns = True, self._stops[at]
        elif key == "b":
            self.paused, self.ns = (
                True,
                self._stops[max(bisect.bisect_left(self._stops, self.ns) - 1, 0)],
            )
        self._speed *= {"+": 2, "-": 0.5}.get(key, 1)
        self.over = self.over or key == "q"

    def frame(self) -> RenderableType:
        self._timeline.cursor_ns = self.ns
        return Group(self._timeline, "", moment_report(moment(self._causes, self.ns)))

    def play(self, console: Console) -> None:
        """With no terminal to read keys from, it prints a few frames."""
        if not (console.is_terminal and sys.stdin.isatty() and os.name == "posix"):
            for frame in range(_PRINTED_FRAMES):
                self.ns = self._first + (self._last - self._first) * (2 * frame + 1) // (
                    2 * _PRINTED_FRAMES
                )
                console.print(self.frame(), "")
            return
        with _keys() as keys, Live(console=console, auto_refresh=False, screen=True) as live:
            while not self.over:
                state = "paused" if self.paused else "playing"
                hints = Text(
                    f"{state}: space pauses, ← → step, + - change speed, q quits", "reverse"
                )
                due = time.monotonic() + _FRAME_S
                live.update(Group(hints, self.frame()), refresh=True)
                for key in keys(None if self.paused else max(due - time.monotonic(), 0)):
                    self.press(key)
                self.tick()


@contextlib.contextmanager
def _keys() -> Iterator[Callable[[float | None], str]]:
    """What has been typed, waiting at most so many seconds for it."""
    import termios
    import tty

    def typed(timeout_s: float | None) -> str:
        if not select.select([terminal], [], [], timeout_s)[0]:
            return ""
        text = os.read(terminal, 1024).decode(errors="replace") or "q"
        for arrow, key in _ARROWS.items():
            text = text.replace(arrow, key)
        return text

    settings = termios.tcgetattr(terminal := sys.stdin.fileno())
    tty.setcbreak(terminal)
    try:
        yield typed
    finally:
        termios.tcsetattr(terminal, termios.TCSADRAIN, settings)
