"""The host RAM behind an allocation.

Fresh memory is poisoned: filled with a byte that makes an uninitialized read easy to see. That is
done one page at a time, on first use, so that untouched pages take no RAM.
"""

import mmap
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .footprint import Footprint
from .units import ceil_div

_PAGE = 4096
# Below this size, keeping track of pages costs more than poisoning them all.
_SMALL = 64 * _PAGE
# From this size, use mmap. malloc may refuse more than the machine has, and its huge pages would
# make scattered writes expensive.
_MMAP_FROM = 2**28
_MAP_NORESERVE = 0x4000  # Linux's value: the mmap module names it only from Python 3.13


def _untouched(size: int, small: Callable[..., NDArray[np.uint8]] = np.empty) -> NDArray[np.uint8]:
    """Bytes that take no RAM until they are written. `small` allocates them if mmap does not."""
    if size >= _MMAP_FROM and sys.platform == "linux":
        return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE), np.uint8)
    return small(size, np.uint8)


class Storage:
    """The bytes of one allocation, and which of their pages are fresh: not yet poisoned."""

    __slots__ = ("_bytes", "_fresh", "_poison", "_size")

    def __init__(self, size: int, poison: int) -> None:
        self._size = size
        self._poison = poison
        self._fresh: NDArray[np.bool_] | None = None
        self._bytes: NDArray[np.uint8] | None = None
        if size < _SMALL:
            self._bytes = np.full(size, poison, np.uint8)
        else:
            self._fresh = np.ones(ceil_div(size, _PAGE), np.bool_)

    @property
    def bytes(self) -> NDArray[np.uint8]:
        """A large allocation that is never used takes no address space either."""
        if self._bytes is None:
            self._bytes = _untouched(ceil_div(self._size, _PAGE) * _PAGE)
        return self._bytes

    @staticmethod
    def of(array: NDArray[Any]) -> "Storage":
        """Use the memory of a contiguous array, with no copy."""
        storage = Storage.__new__(Storage)
        storage._fresh = None
        storage._bytes = array.reshape(-1).view(np.uint8)
        return storage

    @staticmethod
    def of_zeros(size: int, is_writable: bool) -> "Storage":
        """Zeros that take no RAM until they are written."""
        zeros = Storage.of(_untouched(size, np.zeros))
        zeros.bytes.flags.writeable = is_writable
        return zeros

    @property
    def has_fresh_pages(self) -> bool:
        return self._fresh is not None

    def part(self, start: int, size: int) -> "Storage":
        """Share some of the bytes."""
        if size < _SMALL:
            self.touch(Footprint(start, start + size, size), overwrite=False)
        if size < _SMALL or not self.has_fresh_pages:
            return Storage.of(self.bytes[start : start + size])
        return _Part(self, start, size)

    def touch(self, footprint: Footprint, overwrite: bool) -> None:
        """Poison the fresh pages under `footprint`. `overwrite` promises to write all its bytes."""
        if self._fresh is None or not footprint.run:
            return
        if footprint.run == self._size:
            pages = np.flatnonzero(self._fresh) if not overwrite else np.empty(0, np.intp)
            self._fresh = None
        elif not footprint.repeats:
            first, last = footprint.start // _PAGE, (footprint.stop - 1) // _PAGE
            if overwrite:  # only the pages that are partly overwritten need poison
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


class _Part(Storage):
    """Some bytes of another storage, which keeps track of the fresh pages."""

    __slots__ = ("_start", "_whole")

    def __init__(self, whole: Storage, start: int, size: int) -> None:
        self._whole = whole
        self._start = start
        self._size = size

    @property
    def bytes(self) -> NDArray[np.uint8]:
        return self._whole.bytes[self._start : self._start + self._size]

    @property
    def has_fresh_pages(self) -> bool:
        return self._whole.has_fresh_pages

    def touch(self, footprint: Footprint, overwrite: bool) -> None:
        self._whole.touch(footprint.shifted(self._start), overwrite)
