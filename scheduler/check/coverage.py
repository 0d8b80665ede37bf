"""Which bytes of an allocation have ever been written."""

import numpy as np

from ...device.footprint import MAX_RUNS, Footprint, Runs, gaps, merge

_NOTHING: Runs = np.empty(0, np.int64), np.empty(0, np.int64)
_FEWEST_TO_MERGE = 1024


class Coverage:
    """A set of bytes, as sorted runs.

    A footprint of more than `MAX_RUNS` runs is approximated so that it can cause a miss, but no
    false alarm. As a write, it covers its gaps too. As a read, it passes once anything is written.
    """

    __slots__ = ("_merge_at", "_recent", "_runs", "_size", "whole")

    def __init__(self, size: int) -> None:
        self._size = size
        self.whole = False
        self._runs = _NOTHING
        # Recent writes are merged into the runs only when a read needs that, since most reads
        # repeat the footprint of some write.
        self._recent: dict[int, Footprint] = {}
        self._merge_at = _FEWEST_TO_MERGE

    @property
    def is_empty(self) -> bool:
        return not (self.whole or self._recent or len(self._runs[0]))

    def add(self, footprint: Footprint) -> None:
        if footprint.run == self._size:
            self.whole = True
            return
        earlier = self._recent.setdefault(footprint.start, footprint)
        must_merge = (
            len(self._recent) > self._merge_at if earlier is footprint else earlier != footprint
        )
        if must_merge:
            self._merge_recent()
            self._recent[footprint.start] = footprint

    def remove(self, runs: Runs) -> None:
        self._merge_recent()
        everything = np.array([0]), np.array([self._size])
        self._runs = gaps(everything if self.whole else self._runs, runs)
        self.whole = False

    def missing(self, footprint: Footprint) -> Runs | None:
        """Return the bytes of `footprint` that have never been written, if there are any."""
        if self.whole or self._recent.get(footprint.start) == footprint:
            return None
        self._merge_recent()
        if self.whole or (footprint.count > MAX_RUNS and len(self._runs[0])):
            return None
        missing = gaps(footprint.intervals(), self._runs)
        return missing if len(missing[0]) else None

    def intervals(self) -> list[tuple[int, int]]:
        self._merge_recent()
        if self.whole:
            return [(0, self._size)]
        return list(zip(self._runs[0].tolist(), self._runs[1].tolist(), strict=True))

    def _merge_recent(self) -> None:
        if not self._recent:
            return
        plain = [footprint for footprint in self._recent.values() if not footprint.period]
        starts = np.array([footprint.start for footprint in plain], np.int64)
        stops = np.array([footprint.stop for footprint in plain], np.int64)
        parts = [self._runs, (starts, stops)]
        unmerged = 0
        for footprint in (each for each in self._recent.values() if each.period):
            parts.append(footprint.intervals())
            if (unmerged := unmerged + len(parts[-1][0])) > MAX_RUNS + len(parts[0][0]):
                parts, unmerged = [merge(parts)], 0
        self._runs = merge(parts)
        self._recent.clear()
        self._merge_at = _FEWEST_TO_MERGE + len(self._runs[0])
        self.whole = self.whole or self._runs[1][0] - self._runs[0][0] == self._size
