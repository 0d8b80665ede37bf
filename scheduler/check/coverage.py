"""Which bytes of an allocation have ever been written."""

from array import array
from bisect import bisect_left, bisect_right

import numpy as np

from ...device.footprint import MAX_RUNS, Footprint, Runs, gaps, merge

_FEWEST_TO_MERGE = 1024
_FEW = 16
"""So few contiguous writes are quicker to insert one by one than to merge with numpy."""
_NO_RUNS = array("q")


class Coverage:
    """A set of bytes, as sorted runs.

    A footprint of more than `MAX_RUNS` runs is approximated so that it can cause a miss, but no
    false alarm. As a write, it covers its gaps too. As a read, it passes once anything is written.
    """

    __slots__ = ("_recent", "_size", "_starts", "_stops", "whole")

    def __init__(self, size: int) -> None:
        self._size = size
        self.whole = False
        self._starts = self._stops = _NO_RUNS
        # Recent writes are merged into the runs only when a read needs that, since most reads
        # repeat the footprint of some write.
        self._recent: dict[int, Footprint] = {}

    @property
    def is_empty(self) -> bool:
        return not (self.whole or self._recent or self._starts)

    def add(self, footprint: Footprint) -> None:
        if footprint.run == self._size:
            self.whole = True
            return
        earlier = self._recent.setdefault(footprint.start, footprint)
        if earlier is footprint:
            must_merge = len(self._recent) > _FEWEST_TO_MERGE + len(self._starts)
        else:
            must_merge = earlier != footprint
        if must_merge:
            self._merge_recent()
            self._recent[footprint.start] = footprint

    def remove(self, runs: Runs) -> None:
        self._merge_recent()
        if self.whole:
            self._starts, self._stops = array("q", [0]), array("q", [self._size])
        near = self._near(int(runs[0][0]), int(runs[1][-1]))
        self._put(near, gaps(self._runs(near), runs))
        self.whole = False

    def missing(self, footprint: Footprint) -> Runs | None:
        """Return the bytes of `footprint` that have never been written, if there are any."""
        if self.whole or self._recent.get(footprint.start) == footprint:
            return None
        self._merge_recent()
        at = bisect_right(self._starts, footprint.start) - 1
        if self.whole or (at >= 0 and self._stops[at] >= footprint.stop):
            return None
        if footprint.count > MAX_RUNS and self._starts:
            return None
        near = self._near(footprint.start, footprint.stop)
        missing = gaps(footprint.intervals(), self._runs(near))
        return missing if len(missing[0]) else None

    def intervals(self) -> list[tuple[int, int]]:
        self._merge_recent()
        return (
            [(0, self._size)] if self.whole else list(zip(self._starts, self._stops, strict=True))
        )

    def _near(self, start: int, stop: int) -> slice:
        """Return the places of the runs that overlap or touch a range."""
        return slice(bisect_left(self._stops, start), bisect_right(self._starts, stop))

    def _runs(self, places: slice) -> Runs:
        return np.asarray(self._starts[places], np.int64), np.asarray(self._stops[places], np.int64)

    def _put(self, places: slice, runs: Runs) -> None:
        self._starts[places], self._stops[places] = (
            array("q", each.astype(np.int64, copy=False).tobytes()) for each in runs
        )

    def _merge_recent(self) -> None:
        if not (recent := list(self._recent.values())):
            return
        self._recent.clear()
        if self._starts is _NO_RUNS:
            self._starts, self._stops = array("q"), array("q")
        if len(recent) <= _FEW and not any(each.period for each in recent):
            for footprint in recent:
                self._insert(footprint.start, footprint.stop)
        else:
            self._merge(recent)
        self.whole = self.whole or self._stops[0] - self._starts[0] == self._size

    def _insert(self, start: int, stop: int) -> None:
        near = self._near(start, stop)
        self._starts[near] = array("q", [min([start, *self._starts[near][:1]])])
        self._stops[near] = array("q", [max([stop, *self._stops[near][-1:]])])

    def _merge(self, footprints: list[Footprint]) -> None:
        first, last = min(each.start for each in footprints), max(each.stop for each in footprints)
        near = self._near(first, last)
        plain = [each for each in footprints if not each.period]
        starts = np.array([each.start for each in plain], np.int64)
        stops = np.array([each.stop for each in plain], np.int64)
        parts = [self._runs(near), (starts, stops)]
        unmerged = 0
        for footprint in (each for each in footprints if each.period):
            parts.append(footprint.intervals())
            if (unmerged := unmerged + len(parts[-1][0])) > MAX_RUNS + len(parts[0][0]):
                parts, unmerged = [merge(parts)], 0
        self._put(near, merge(parts))
