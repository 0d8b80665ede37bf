"""The host RAM behind an allocation. It is poisoned, and so paid for, a page at a time."""

import mmap
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .footprint import Footprint
from .units import ceil_div

_PAGE = 4096
# Below this, keeping track of pages costs more than poisoning them all.
_SMALL = 64 * _PAGE
# From here on, malloc may refuse what the machine could not back, and its huge pages would make
# scattered writes dear.
_VAST = 2**28
_MAP_NORESERVE = 0x4000  # Linux's value: the mmap module names it only from Python 3.13


def _untouched(size: int, small: Callable[..., NDArray[np.uint8]] = np.empty) -> NDArray[np.uint8]:
    if size >= _VAST and sys.platform == "linux":
        return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE), np.uint8)
    return small(size, np.uint8)


class Storage:
    __slots__ = ("_fresh", "_poison", "_size", "bytes")

    def __init__(self, size: int, poison: int) -> None:
        self._size, self._poison = size, poison
        self._fresh: NDArray[np.bool_] | None = None
        if size < _SMALL:
            self.bytes = np.full(size, poison, np.uint8)
        else:
            self._fresh = np.ones(ceil_div(size, _PAGE), np.bool_)
            self.bytes = _untouched(len(self._fresh) * _PAGE)

    @staticmethod
    def of(array: NDArray[Any]) -> "Storage":
        storage = Storage(0, 0)
        storage.bytes = array.reshape(-1).view(np.uint8)
        return storage

    @staticmethod
    def of_zeros(size: int) -> "Storage":
        """Read-only, and so never backed by RAM."""
        zeros = Storage.of(_untouched(size, np.zeros))
        zeros.bytes.flags.writeable = False
        return zeros

    @property
    def has_fresh_pages(self) -> bool:
        return self._fresh is not None

    def touch(self, footprint: Footprint, overwrite: bool) -> None:
        """Poison the pages under `footprint` that nothing has touched yet."""
        if self._fresh is None or not footprint.run:
            return
        if footprint.run == self._size:
            pages = np.flatnonzero(self._fresh) if not overwrite else np.empty(0, np.intp)
            self._fresh = None
        elif not footprint.repeats:
            first, last = footprint.start // _PAGE, (footprint.stop - 1) // _PAGE
            if overwrite:  # which needs poison only in the pages that it shares
                self._fresh[ceil_div(footprint.start, _PAGE) : footprint.stop // _PAGE] = False
            fresh = self._fresh[first : last + 1]
            if not len(pages := fresh.nonzero()[0]):
                return
            pages += first
            fresh[:] = False
        else:
            starts, run = footprint.runs(bridge=_PAGE)
            reach = np.minimum(np.arange(0, run + _PAGE, _PAGE), run - 1)
            pages = np.add.outer(starts, reach).ravel() // _PAGE
            pages = pages[self._fresh[pages]]
            self._fresh[pages] = False
        self.bytes.reshape(-1, _PAGE)[pages] = self._poison
