"""The exact elements that an index or a mask selects."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ....device.dtypes import Array
from ....device.footprint import MAX_RUNS, Footprint, Scattered, merge
from ....device.known import is_known
from ....device.layout import Layout, Shape
from ....device.memory import Partial, View
from .arguments import collect

Coordinates = dict[int, Array]
"""Indices on some axes of a tensor, which broadcast together. The other axes are taken whole."""
Selector = Callable[[dict[str, Any], Shape], Coordinates]
"""Gets a call's arguments, with an array for each index or mask, and the shape of the tensor."""


def along(index: str, axis: int | None = None) -> Selector:
    """Select whole slices along `axis`, or along the call's `dim`."""
    return lambda a, shape: {(a["dim"] if axis is None else axis) % len(shape): a[index]}


def each_element(a: dict[str, Any], shape: Shape) -> Coordinates:
    """Select as `gather` and `scatter` do."""
    index = np.atleast_1d(a["index"])
    return dict(enumerate(np.indices(index.shape, sparse=True))) | {a["dim"] % len(shape): index}


def flat(a: dict[str, Any], shape: Shape) -> Coordinates:
    """Select as `take` and `put` do."""
    return dict(enumerate(np.unravel_index(a["index"] % max(math.prod(shape), 1), shape)))


def masked(a: dict[str, Any], shape: Shape) -> Coordinates:
    """Select where a mask is true. The axes along which it is broadcast are taken whole."""
    mask = a["mask"].reshape((1,) * (len(shape) - a["mask"].ndim) + a["mask"].shape)
    extra = mask.ndim - len(shape)
    mask = mask.any(tuple(range(extra))) if extra > 0 else mask
    mask = mask.any(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)
    found = dict(enumerate(mask.nonzero()))
    return {axis: found[axis] for axis in found if mask.shape[axis] > 1 or not mask.any()}


def advanced(a: dict[str, Any], shape: Shape) -> Coordinates:
    """Select as `x[i, :, mask]` does."""
    coordinates: Coordinates = {}
    axis = 0
    for index in a["indices"]:
        is_mask = index is not None and index.dtype in (np.bool_, np.uint8)
        for each in np.atleast_1d(index).nonzero() if is_mask else [index]:
            if each is not None:
                coordinates[axis] = each
            axis += 1
    return coordinates


class Selected(Partial, frozen=True, gc=False):
    select: Selector
    arguments: dict[str, Any]
    """Those that `select` needs, with a `View` for each tensor on the device."""

    def footprints(self, values: bool) -> list[Footprint] | None:
        if not (values or all(map(is_known, collect(list(self.arguments.values()), View)))):
            return None
        if not self.layout.size:
            return []
        arrays = {name: _as_arrays(value) for name, value in self.arguments.items()}
        try:
            coordinates = self.select(arrays, self.layout.shape)
            return footprints_of(self, coordinates)
        except (ValueError, IndexError):  # The indices do not fit, and so the task will fail.
            return []


def _as_arrays(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_arrays(each) for each in value]
    return value.array() if isinstance(value, View) else value


def footprints_of(view: View, coordinates: Coordinates) -> list[Footprint]:
    """Return the bytes at some coordinates of a view. Indices out of range are left out."""
    shape, strides = view.layout.shape, view.layout.strides
    offsets, is_valid = np.zeros((), np.int64), np.ones((), np.bool_)
    for axis, index in coordinates.items():
        index = index.astype(np.int64)
        is_valid = is_valid & (index >= -shape[axis]) & (index < shape[axis])
        offsets = offsets + index % shape[axis] * strides[axis]
    shifts = np.asarray(offsets)[is_valid] * view.dtype.stored_bytes
    if not shifts.size:
        return []
    others = tuple(1 if axis in coordinates else size for axis, size in enumerate(shape))
    one = View(view.buffer, view.dtype, Layout(others, strides, view.layout.offset)).footprint()
    starts, stops = merge([(shifts, shifts + one.run)])
    if one.count > 1 and (len(starts) * one.count > MAX_RUNS or shifts.size == 1):
        return [one.shifted(int(shift)) for shift in np.unique(shifts)]
    repeats, _ = one.runs()
    runs = np.add.outer(repeats, starts).ravel(), np.add.outer(repeats, stops).ravel()
    return [Scattered.of_runs(merge([runs]))]
