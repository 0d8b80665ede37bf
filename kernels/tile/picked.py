"""Reads of only some elements of a view, which offsets or a mask have picked."""

import numpy as np

from ...device.dtypes import Array
from ...device.footprint import Footprint, Scattered, merge
from ...device.memory import Partial, View


class Picked(Partial, frozen=True, gc=False):
    """A view of which an instruction reads only `picked`. That is None while nobody knows it."""

    picked: Footprint | None = None

    @staticmethod
    def unknown(view: View) -> "Picked":
        return Picked(view.buffer, view.dtype, view.layout)

    @staticmethod
    def at(view: View, positions: Array) -> "Picked":
        """`positions` count elements from the first element of the view, and may repeat."""
        item = view.dtype.stored_bytes
        starts = (positions.astype(np.int64).ravel() + view.layout.offset) * item
        picked = Footprint(0, 0, 0)
        if starts.size:
            picked = Scattered.of_runs(merge([(starts, starts + item)]))
        return Picked(view.buffer, view.dtype, view.layout, picked)

    def overlaps(self, other: View) -> bool:
        if self.buffer is not other.buffer or self.picked is None:
            return False
        return self.picked.overlaps(other.footprint())

    def footprints(self, values: bool) -> list[Footprint] | None:
        return None if self.picked is None else [self.picked]
