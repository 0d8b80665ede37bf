"""Which bytes of an allocation have ever been written."""

import numpy as np

from ...device.footprint import MOST_RUNS, Footprint, Runs, gaps, merge

_NOTHING: Runs = np.empty(0, np.int64), np.empty(0, np.int64)
_FEWEST_TO_FOLD = 1024


class Coverage:
    """A footprint of over `MOST_RUNS` runs errs towards silence: as a write it covers its gaps
    too, and as a read it passes once anything has been written."""

    __slots__ = ("_fold_at", "_recent", "_runs", "_size", "whole")

    def __init__(self, size: int) -> None:
        self._size, self.whole = size, False
        self._runs = _NOTHING
        # Folded into the runs only when a read needs it, since most reads repeat some write.
        self._recent: dict[int, Footprint] = {}
        self._fold_at = _FEWEST_TO_FOLD

    @property
    def is_empty(self) -> bool:
        return not (self.whole or self._recent or len(self._runs[0]))

    def add(self, footprint: Footprint) -> None:
        if footprint.run == self._size:
            self.whole = True
            return
        earlier = self._recent.setdefault(footprint.start, footprint)
        if len(self._recent) > self._fold_at if earlier is footprint else earlier != footprint:
            self._fold()
            self._recent[footprint.start] = footprint

    def missing(self, footprint: Footprint) -> Runs | None:
        if self.whole or self._recent.get(footprint.start) == footprint:
            return None
        self._fold()
        if self.whole or (footprint.count > MOST_RUNS and len(self._runs[0])):
            return None
        missing = gaps(footprint.intervals(), self._runs)
        return missing if len(missing[0]) else None

    def intervals(self) -> list[tuple[int, int]]:
        self._fold()
        if self.whole:
            return [(0, self._size)]
        return list(zip(self._runs[0].tolist(), self._runs[1].tolist(), strict=True))

    def _fold(self) -> None:
        if not self._recent:
            return
        plain = [footprint for footprint in self._recent.values() if not footprint.period]
        starts = np.array([footprint.start for footprint in plain], np.int64)
        stops = np.array([footprint.stop for footprint in plain], np.int64)
        parts = [self._runs, (starts, stops)]
        unmerged = 0
        for footprint in (each for each in self._recent.values() if each.period):
            parts.append(footprint.intervals())
            if (unmerged := unmerged + len(parts[-1][0])) > MOST_RUNS + len(parts[0][0]):
                parts, unmerged = [merge(parts)], 0
        self._runs = merge(parts)
        self._recent.clear()
        self._fold_at = _FEWEST_TO_FOLD + len(self._runs[0])
        self.whole = self.whole or self._runs[1][0] - self._runs[0][0] == self._size
