"""What a device's L2 cache holds from one kernel to the next.

The cache is modelled tensor by tensor, and gives up the one that was used longest ago.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from .chip import Chip

_USABLE = 0.7
"""The share of L2 that holds tensors from one kernel to the next. It suits the real steps best."""
_GRADES = 16
"""Shares are rounded to this many grades, so that a kernel has few prices to remember."""

Access = tuple[Hashable, int]
"""What identifies some memory, and its size in bytes."""


class L2State(NamedTuple):
    """What one kernel finds in L2."""

    cached: float
    """The share of its inputs that L2 holds."""
    written_back: float
    """The earlier results that it pushes out to memory, as a share of all its own bytes."""


COLD = L2State(0, 0)
_ABSENT = 0, False


class L2:
    def __init__(self, chip: Chip) -> None:
        self._capacity = round(chip.l2_bytes * _USABLE)
        self._held: OrderedDict[Hashable, tuple[int, bool]] = OrderedDict()
        """The bytes that are left of each tensor, and whether memory lacks them. Oldest first."""
        self._used = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._held

    def touch(self, reads: Sequence[Access], writes: Sequence[Access]) -> L2State:
        """Run a kernel through the cache, and return what it found there."""
        held, capacity = self._held, self._capacity
        hits = read_bytes = written_bytes = own_bytes = 0
        own: dict[Hashable, tuple[int, bool]] = {}
        for key, size in reads:
            found, is_dirty = earlier = own.get(key) or self._take(key)
            read_bytes += size
            # A tensor is read from its start, so the end of one that does not fit is gone by then.
            if size <= capacity:
                hits += found if found < size else size
            own[key] = earlier if found > size else (size, is_dirty)
        for key, size in writes:
            self._take(key)
            written_bytes += size
            own[key] = size, True
        for size, _ in own.values():
            own_bytes += size
        written_back = self._evict_down_to(capacity - own_bytes if own_bytes < capacity else 0)
        held.update(own)
        self._used += own_bytes
        if self._used > capacity:
            self._evict_down_to(capacity)
        return L2State(_graded(hits, read_bytes), _graded(written_back, read_bytes + written_bytes))

    def _take(self, key: Hashable) -> tuple[int, bool]:
        entry = self._held.pop(key, _ABSENT)
        self._used -= entry[0]
        return entry

    def _evict_down_to(self, most: int) -> int:
        """Return the bytes that had to be written back."""
        written_back = 0
        while self._used > most:
            key, (size, is_dirty) = next(iter(self._held.items()))
            gone = min(size, self._used - most)
            self._used -= gone
            written_back += gone if is_dirty else 0
            if gone < size:
                self._held[key] = size - gone, is_dirty
            else:
                del self._held[key]
        return written_back


def _graded(part: int, whole: int) -> float:
    """A share is rounded down, so that no kernel gets more of L2 than it has."""
    return part * _GRADES // whole / _GRADES if part < whole else float(part > 0)
