"""Works out by what-ifs what each suggested change would gain."""

import functools

from msgspec import Struct

from ....device.errors import TraceError
from ....scheduler.trace.model import Span
from .causes import Causes
from .edits import Edits, Remedy
from .latency import Latency, latency, moved_range
from .whatif import caveats, reschedule
from .windows import Window


class Change(Struct, frozen=True):
    """A change to the program, and what it would gain.

    Attributes:
        what: The change, in words.
        gain_ns: How much shorter the whole run is in a what-if with the change. With `range`, it
            is how much lower the ranges' median is.
        at_most: Whether `gain_ns` is only an upper bound, because the what-if is more generous
            than the real change can be.
        p99_gain_ns: With `range`, how much lower the ranges' 99th percentile is.
    """

    what: str
    gain_ns: int
    at_most: bool
    p99_gain_ns: int | None = None


def gains(change: Change) -> bool:
    return change.gain_ns > 0 or (change.p99_gain_ns or 0) > 0


class Prices:
    """The changes that have been tried. Each applies only inside the window.

    With ranges, the aim is their latency. Otherwise it is the duration of the whole run.
    """

    def __init__(
        self,
        causes: Causes,
        window: Window,
        range_name: str | None,
        ranges: list[Span],
        is_on: bool,
    ) -> None:
        self._causes = causes
        self._window = window
        self._ranges = ranges
        self._is_on = is_on
        self._changes: list[Change] = []
        self.edits: dict[str, Edits] = {}
        self.notes: list[str] = []
        self.unpriced: list[str] = []
        self.latency: Latency | None = None
        if range_name is not None:
            self.latency = latency(range_name, [span.duration_ns for span in ranges])

    def offer(self, remedy: Remedy, is_listed: bool = True) -> Change | None:
        """Price a remedy. If that cannot be done, and `is_listed` is set, it goes in `unpriced`."""
        if remedy.edits == Edits():
            if is_listed:
                self.unpriced.append(remedy.what)
            return None
        if not self._is_on:
            self._add_note("The trace is large, so no change is priced here: run npuloop explain.")
            return None
        self.edits[remedy.what] = edits = self._window.restrict(remedy.edits, self._causes.spans)
        if not (before := self._unchanged) or not (after := self._measure(edits)):
            return None
        p99_gain_ns = before[1] - after[1] if self._ranges else None
        self._changes.append(Change(remedy.what, before[0] - after[0], remedy.at_most, p99_gain_ns))
        return self._changes[-1]

    def best(self) -> list[Change]:
        """Return the changes that gain, the best first. The median and the p99 count alike."""
        median_ns, p99_ns = (self._changes and self._unchanged) or (1, 1)
        return sorted(
            filter(gains, self._changes),
            key=lambda c: -c.gain_ns / (median_ns or 1) - (c.p99_gain_ns or 0) / (p99_ns or 1),
        )

    @functools.cached_property
    def _unchanged(self) -> tuple[int, int] | None:
        return self._measure(Edits())

    def _measure(self, edits: Edits) -> tuple[int, int] | None:
        """Return the ranges' median and p99 in a what-if, or else its duration twice."""
        try:
            run = reschedule(self._causes, edits)
        except TraceError as error:
            self._add_note(f"No change could be priced: {error}.")
            return None
        for note in caveats(self._causes, None, run):
            self._add_note(note)
        if not self._ranges:
            return run.duration_ns, run.duration_ns
        times = (moved_range(self._causes, span, run) for span in self._ranges)
        found = latency("", [end - start for start, end in times])
        return found.median_ns, found.p99_ns

    def _add_note(self, note: str) -> None:
        if note not in self.notes and note not in self._causes.trace.notes:
            self.notes.append(note)
