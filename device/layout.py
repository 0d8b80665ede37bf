"""Strided layouts: where a view's elements lie in its allocation."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.lib.stride_tricks import as_strided

from .errors import ArgumentError, Code, TensorIndexError, whole_number

Shape = tuple[int, ...]
ShapeLike = int | Sequence[int]
_BOUNDS = int, type(None)
_MAX_AXES = 32  # as many as numpy can broadcast


def to_shape(shape: ShapeLike, least: int = 0) -> Shape:
    """Check a user's size or sequence of sizes, each `least` or more, and return it as a tuple."""
    sizes = shape if isinstance(shape, (tuple, list)) else (shape,)
    if len(sizes) > _MAX_AXES:
        whole_number(len(sizes), "the number of axes", 0, _MAX_AXES)
    for size in sizes:
        if type(size) is not int or size < least:
            return tuple(whole_number(size, f"shape {shape!r}", least) for size in sizes)
    return tuple(sizes)


class Layout(Struct, frozen=True, gc=False, cache_hash=True):
    """The shape and place of a view. Strides and offset count elements, as the vendor's do."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def dense(shape: Shape, offset: int = 0) -> "Layout":
        return Layout(shape, _dense_strides(shape), offset)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row(self) -> int:
        """How many consecutive elements, taken in C order, are neighbours in memory."""
        run = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size != 1 and stride != run:
                break
            run *= size
        return run

    @property
    def contiguous(self) -> bool:
        return self.row >= self.size

    def index(self, key: Any) -> "Layout":
        """Apply numpy's basic indexing. Raises `TensorIndexError` for any other key."""
        # A fast path for the plain slices that kernels take.
        if type(key) is slice and key.step is None and (sizes := self.shape):
            steps = self.strides
            start = 0 if key.start is None else key.start
            stop = sizes[0] if key.stop is None else key.stop
            if type(start) is type(stop) is int and 0 <= start < stop <= sizes[0]:
                return Layout((stop - start, *sizes[1:]), steps, self.offset + steps[0] * start)
        parts = key if type(key) is tuple else (key,)
        plain: list[Any] = []  # Python 3.11 cannot hash a slice.
        for part in parts:
            if type(part) is slice:
                start, stop = part.start, part.stop
                if part.step is None and type(start) in _BOUNDS and type(stop) in _BOUNDS:
                    plain.append((start, stop))
            elif type(part) is int or part is None or part is Ellipsis:
                plain.append(part)
        if len(plain) < len(parts):
            return self._index(key)
        shape, strides, offset = _indexed(self.shape, self.strides, tuple(plain))
        return Layout(shape, strides, self.offset + offset)

    def _index(self, key: Any) -> "Layout":
        shape: Shape = ()
        strides: tuple[int, ...] = ()
        offset = self.offset
        axis = 0
        for part in self._expand_ellipsis(key):
            if part is None:
                shape, strides = (*shape, 1), (*strides, 0)
                continue
            picked = _pick(part, self.shape[axis])
            stride = self.strides[axis]
            axis += 1
            if isinstance(picked, range):
                shape, strides = (*shape, len(picked)), (*strides, stride * picked.step)
                offset += stride * picked.start if picked else 0
            else:
                offset += stride * picked
        return Layout(shape + self.shape[axis:], strides + self.strides[axis:], offset)

    def _expand_ellipsis(self, key: Any) -> Sequence[Any]:
        """The parts of a key, with full slices in the place of an ellipsis."""
        parts = key if isinstance(key, tuple) else (key,)
        given = 0
        ellipses = []
        for at, part in enumerate(parts):
            if part is Ellipsis:
                ellipses.append(at)
            elif part is not None:
                given += 1
        if given > len(self.shape) or len(ellipses) > 1:
            raise TensorIndexError(
                f"index: expected at most {len(self.shape)} axes and one ellipsis "
                f"for shape {self.shape}, found {key!r}"
            )
        for at in ellipses:
            return parts[:at] + (slice(None),) * (len(self.shape) - given) + parts[at + 1 :]
        return parts

    def transpose(self, axes: Sequence[int]) -> "Layout":
        rank = len(self.shape)
        order = [whole_number(axis, "transpose", -rank, rank - 1) % rank for axis in axes]
        if sorted(order) != list(range(rank)):
            raise ArgumentError(
                f"transpose: expected each of the {rank} axes once, found {tuple(axes)}",
                Code.INVALID_PARAM,
            )
        shape, strides = (tuple(of[axis] for axis in order) for of in (self.shape, self.strides))
        return Layout(shape, strides, self.offset)

    def reshape(self, *sizes: Any) -> "Layout":
        shape = to_shape(sizes[0] if len(sizes) == 1 else sizes, least=-1)
        return Layout(*_reshaped(self.shape, self.strides, shape), self.offset)


@functools.lru_cache(maxsize=4096)
def _dense_strides(shape: Shape) -> tuple[int, ...]:
    strides = []
    stride = 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size or 1
    return tuple(reversed(strides))


@functools.lru_cache(maxsize=4096)
def _indexed(
    shape: Shape, strides: tuple[int, ...], parts: tuple[Any, ...]
) -> tuple[Shape, tuple[int, ...], int]:
    """Index a layout with no offset. A pair among `parts` stands for a slice."""
    key = tuple([slice(*part) if type(part) is tuple else part for part in parts])
    picked = Layout(shape, strides)._index(key[0] if len(key) == 1 else key)
    return picked.shape, picked.strides, picked.offset


@functools.lru_cache(maxsize=4096)
def _reshaped(old: Shape, strides: tuple[int, ...], new: Shape) -> tuple[Shape, tuple[int, ...]]:
    if -1 not in new and math.prod(new) == math.prod(old) and Layout(old, strides).contiguous:
        return new, _dense_strides(new)
    # numpy knows when a reshape needs no copy. This dummy array's elements are never read.
    dummy = as_strided(np.empty(1, np.uint8), old, strides)
    try:
        reshaped = dummy.reshape(new, copy=False)
    except ValueError as error:
        raise ArgumentError(
            f"reshape: no view of shape {new} exists for shape {old} "
            f"with strides {strides} ({error})",
            Code.INVALID_PARAM,
        ) from None
    return reshaped.shape, reshaped.strides


def _pick(part: Any, size: int) -> int | range:
    """The position or the positions that one part of a key selects on an axis of `size`."""
    try:
        if not isinstance(part, bool):
            return range(size)[part if isinstance(part, slice) else operator.index(part)]
    except (IndexError, TypeError, ValueError):
        pass
    raise TensorIndexError(
        f"index: expected a slice, None, ... or an integer within an axis of {size}, found {part!r}"
    )
