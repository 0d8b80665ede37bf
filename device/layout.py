"""Strided layouts: where a view's elements lie in its allocation."""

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
_MOST_AXES = 32  # as many as numpy can broadcast


def to_shape(shape: ShapeLike, least: int = 0) -> Shape:
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    whole_number(len(sizes), "the number of axes", 0, _MOST_AXES)
    return tuple(whole_number(size, f"shape {shape!r}", least) for size in sizes)


class Layout(Struct, frozen=True, gc=False):
    """Strides and offset count elements, as the vendor's do."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def dense(shape: Shape, offset: int = 0) -> "Layout":
        strides, stride = [], 1
        for size in reversed(shape):
            strides.append(stride)
            stride *= size or 1
        return Layout(shape, tuple(reversed(strides)), offset)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row(self) -> int:
        """How many elements in a row, taken in C order, are neighbours in memory."""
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
        if type(key) is slice and key.step is None and len(self.shape) == 1:  # as kernels slice
            picked, stride = _pick(key, self.shape[0]), self.strides[0]
            if isinstance(picked, range) and picked:
                return Layout((len(picked),), self.strides, self.offset + stride * picked.start)
        shape, strides, offset = [], [], self.offset
        axes = zip(self.shape, self.strides, strict=True)
        for part in self._spell_out(key):
            if part is None:
                shape.append(1)
                strides.append(0)
                continue
            size, stride = next(axes)
            picked = _pick(part, size)
            if isinstance(picked, range):
                shape.append(len(picked))
                strides.append(stride * picked.step)
                offset += stride * picked.start if picked else 0
            else:
                offset += stride * picked
        return Layout(tuple(shape), tuple(strides), offset)

    def _spell_out(self, key: Any) -> list[Any]:
        """The key with one entry for each axis, and its Nones."""
        parts = list(key) if isinstance(key, tuple) else [key]
        ellipses = [i for i, part in enumerate(parts) if part is Ellipsis]
        given = sum(part is not None for part in parts) - len(ellipses)
        if given > len(self.shape) or len(ellipses) > 1:
            raise TensorIndexError(
                f"index: expected at most {len(self.shape)} axes and one ellipsis "
                f"for shape {self.shape}, found {key!r}"
            )
        at = ellipses[0] if ellipses else len(parts)
        parts[at : at + 1] = [slice(None)] * (len(self.shape) - given)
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
        if -1 not in shape and math.prod(shape) == self.size and self.contiguous:
            return Layout.dense(shape, self.offset)
        # numpy knows when a reshape needs no copy. This stand-in's elements are never read.
        stand_in = as_strided(np.empty(1, np.uint8), self.shape, self.strides)
        try:
            reshaped = stand_in.reshape(shape, copy=False)
        except ValueError as error:
            raise ArgumentError(
                f"reshape: no view of shape {shape} exists for shape {self.shape} "
                f"with strides {self.strides} ({error})",
                Code.INVALID_PARAM,
            ) from None
        return Layout(reshaped.shape, reshaped.strides, self.offset)


def _pick(part: Any, size: int) -> int | range:
    try:
        if not isinstance(part, bool):
            return range(size)[part if isinstance(part, slice) else operator.index(part)]
    except (IndexError, TypeError, ValueError):
        pass
    raise TensorIndexError(
        f"index: expected a slice, None, ... or an integer within an axis of {size}, found {part!r}"
    )
