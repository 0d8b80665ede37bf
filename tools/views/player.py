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

_FRAME_S = 0.08
_FRAMES = 150
"""How many frames the whole timeline takes at normal speed."""
_PRINTED_FRAMES = 8
_ARROWS = {"\x1b[C": "n", "\x1b[D": "b"}
"""The right and left arrow keys act as "n" (next) and "b" (back)."""


class Player:
    """Moves a cursor along a timeline, and shows the state of the run at the cursor."""

    def __init__(self, trace: Trace, timeline: Timeline) -> None:
        self._causes = Causes(trace)
        self._timeline = timeline
        self._first = timeline.start_ns
        self._last = timeline.end_ns
        edges = {ns for span in timeline.shown.spans for ns in (span.start_ns, span.end_ns)}
        self._stops = sorted(
            {self._first, self._last} | {ns for ns in edges if self._first < ns < self._last}
        )
        """The times to which the arrow keys step."""
        self._speed = 1.0
        self.ns = self._first
        self.paused = False
        self.has_quit = False

    def tick(self) -> None:
        """Advance the cursor by one frame. The player pauses at the end."""
        if not self.paused:
            step = max(round((self._last - self._first) * self._speed / _FRAMES), 1)
            self.ns = min(self.ns + step, self._last)
            self.paused = self.ns == self._last

    def press(self, key: str) -> None:
        if key == " ":
            self.paused = not self.paused
            if self.ns == self._last:
                self.ns = self._first
        elif key == "n":
            self.paused = True
            at = min(bisect.bisect_right(self._stops, self.ns), len(self._stops) - 1)
            self.ns = self._stops[at]
        elif key == "b":
            self.paused = True
            at = max(bisect.bisect_left(self._stops, self.ns) - 1, 0)
            self.ns = self._stops[at]
        elif key == "+":
            self._speed *= 2
        elif key == "-":
            self._speed /= 2
        elif key == "q":
            self.has_quit = True

    def frame(self) -> RenderableType:
        self._timeline.cursor_ns = self.ns
        return Group(self._timeline, "", moment_report(moment(self._causes, self.ns)))

    def play(self, console: Console) -> None:
        """Play until the user quits. With no terminal to read keys from, print a few frames."""
        if not (console.is_terminal and sys.stdin.isatty() and os.name == "posix"):
            for frame in range(_PRINTED_FRAMES):
                # Each frame shows the middle of an equal part of the timeline.
                offset = (self._last - self._first) * (2 * frame + 1) // (2 * _PRINTED_FRAMES)
                self.ns = self._first + offset
                console.print(self.frame(), "")
            return
        with _keyboard() as keys, Live(console=console, auto_refresh=False, screen=True) as live:
            while not self.has_quit:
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
def _keyboard() -> Iterator[Callable[[float | None], str]]:
    """Provide a function that returns the typed keys, and waits at most `timeout_s` for them."""
    import termios
    import tty

    def typed(timeout_s: float | None) -> str:
        if not select.select([terminal], [], [], timeout_s)[0]:
            return ""
        text = os.read(terminal, 1024).decode(errors="replace") or "q"
        for arrow, key in _ARROWS.items():
            text = text.replace(arrow, key)
        return text

    terminal = sys.stdin.fileno()
    settings = termios.tcgetattr(terminal)
    tty.setcbreak(terminal)
    try:
        yield typed
    finally:
        termios.tcsetattr(terminal, termios.TCSADRAIN, settings)
