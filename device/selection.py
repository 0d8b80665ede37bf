"""The exact elements of a tensor that indices, lengths or a mask select."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .dtypes import Array
from .footprint import MAX_RUNS, Footprint, Scattered, merge
from .known import is_known
from .layout import Layout, Shape
from .memory import Partial, View

Coordinates = dict[int, Array]
"""Indices on some axes of a tensor, which broadcast together. The other axes are taken whole."""


class Selector(NamedTuple):
    by: tuple[str, ...]
    """The names of the arguments that decide. "x.shape" stands for the shape of the tensor x."""
    coordinates: Callable[[dict[str, Any], Shape], Coordinates]
    """Gets those arguments, with an array for each tensor, and the shape to select from."""

    def of(self, view: View, arguments: Mapping[str, Any]) -> "Selected":
        """`arguments` has a `View` for each tensor on the device."""
        needed = {}
        for key in self.by:
            name, _, only_shape = key.partition(".")
            if name in arguments:
                needed[key] = arguments[name].layout.shape if only_shape else arguments[name]
        return Selected(view.buffer, view.dtype, view.layout, self, needed)


def along(index: str, axis: int | None = None) -> Selector:
    """Select whole slices along `axis`, or along the call's `dim`."""
    return Selector(
        (index, "dim"),
        lambda a, shape: {(a["dim"] if axis is None else axis) % len(shape): a[index]},
    )


def each_element(index: str) -> Selector:
    """Select one element for each index, as `torch.gather` does."""

    def coordinates(a: dict[str, Any], shape: Shape) -> Coordinates:
        named = np.atleast_1d(a[index])
        return dict(enumerate(np.indices(named.shape, sparse=True))) | {
            a["dim"] % len(shape): named
        }

    return Selector((index, "dim"), coordinates)


class Selected(Partial, frozen=True, gc=False):
    selector: Selector
    arguments: dict[str, Any]

    @property
    def indices(self) -> list[View]:
        """The tensors on the device whose values decide."""
        return list(_views_in(list(self.arguments.values())))

    def footprints(self, values: bool) -> list[Footprint] | None:
        if not (values or all(map(is_known, self.indices))):
            return None
        if not self.layout.size:
            return []
        arrays = {name: _as_arrays(value) for name, value in self.arguments.items()}
        try:
            return footprints_of(self, self.selector.coordinates(arrays, self.layout.shape))
        except (ValueError, IndexError):  # The indices do not fit, and so the task will fail.
            return []


def _views_in(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _views_in(each)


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
