"""`uninitialized` errors: reads of bytes that nothing wrote, even after those bytes were moved."""

from dataclasses import dataclass, field

import numpy as np

from ...device.dtypes import Array, poison
from ...device.footprint import MAX_RUNS, Runs, merge
from ...device.memory import Buffer, View
from ..core.task import Move
from .history import History, history_of
from .index import Access, UnwrittenRead
from .reports import Reporter

_MAX_FOLLOWED = 2**24
"""A move of more elements than this, of which only some are unwritten, makes them all written."""


def is_surely_unwritten(buffer: Buffer, history: History, missing: Runs) -> bool:
    """The host may have written through an exposed view. Only a poison NaN proves it has not."""
    if history.exposed_at is None:
        return True
    if buffer.storage is None or "float" not in str(buffer.dtype) or buffer.dtype.bits < 16:
        return False
    start, stop = int(missing[0][0]), int(missing[1][0])
    first_gap = buffer.bytes(start, stop - start)
    return bool(np.all(first_gap.array() == poison(buffer.dtype)))


def report_use(reporter: Reporter, buffer: Buffer, read: Access, missing: Runs) -> UnwrittenRead:
    """Report a read that uses unwritten bytes, unless a race has already explained them."""
    origin = buffer.slots[History].unwritten_from
    if origin and origin.is_explained:
        return origin
    noted = UnwrittenRead(read.name, read.site)
    if finding := reporter.uninitialized(buffer, read, missing, origin):
        for each in filter(None, (noted, origin)):
            each.findings[id(finding)] = finding
    return noted


@dataclass
class Spread:
    """The unwritten elements that one task moves, and so leaves unwritten where it puts them."""

    move: Move
    origin: UnwrittenRead | None = None
    """The first task that moved these elements."""
    _results: list[tuple[View, Array | bool]] = field(default_factory=list)

    def note_source(self, buffer: Buffer, read: Access) -> UnwrittenRead:
        """One of the task's sources has unwritten bytes."""
        earlier = buffer.slots[History].unwritten_from
        self.origin = self.origin or earlier or UnwrittenRead(read.name, read.site)
        return self.origin

    def follow(self) -> None:
        """Work out where the elements go. Call this before the task's writes are recorded."""
        if self.origin:
            masks = [_unwritten_elements(view) for view in self.move.sources]
            self._results = self.move.follow(masks)

    def apply(self) -> None:
        """Call this after the task's writes are recorded."""
        for view, mask in self._results:
            if (runs := _runs_of(view, mask)) is not None:
                history = history_of(view.buffer)
                history.written.remove(runs)
                history.unwritten_from = self.origin


def _offsets(view: View) -> Array:
    """Return the offset in bytes of each element."""
    layout = view.layout
    axes = zip(np.indices(layout.shape, sparse=True), layout.strides, strict=True)
    offsets = sum((index * stride for index, stride in axes), np.array(layout.offset))
    return np.asarray(offsets * view.dtype.stored_bytes)


def _unwritten_elements(view: View) -> Array | bool:
    """Return a mask of the unwritten elements, or one answer for all of them."""
    history, footprint = history_of(view.buffer), view.footprint()
    missing = history.written.missing(footprint) if footprint.run else None
    if not missing or not is_surely_unwritten(view.buffer, history, missing):
        return False
    if all(map(np.array_equal, missing, footprint.intervals())):
        return True
    if view.layout.size > _MAX_FOLLOWED:
        return False
    offsets = _offsets(view)
    run = np.searchsorted(missing[0], offsets, "right") - 1
    return np.asarray((run >= 0) & (offsets < missing[1][run]))


def _runs_of(view: View, mask: Array | bool) -> Runs | None:
    footprint = view.footprint()
    if not (footprint.run and np.any(mask)):
        return None
    if np.all(mask):
        return footprint.intervals() if footprint.count <= MAX_RUNS else None
    starts = _offsets(view)[mask]
    return merge([(starts, starts + view.dtype.stored_bytes)])
