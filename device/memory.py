"""Allocations, and typed views of them."""

import functools
import math
from typing import Any

import numpy as np
from msgspec import Struct

from .dtypes import Array, DataType, Format, packed_bytes, poison
from .footprint import Footprint, pattern
from .layout import Layout, Shape
from .slots import Slots
from .storage import Storage

_ND = Format.ND


@functools.lru_cache(maxsize=4096)
def _extent(shape: Shape, dtype: DataType) -> tuple[Layout, int, int]:
    size = math.prod(shape)
    return Layout.dense(shape), packed_bytes(size, dtype), size * dtype.stored_bytes


class Buffer:
    """One allocation, on a device or pinned on the host (`device` is None)."""

    __slots__ = (
        "__weakref__", "address", "device", "dropped_at", "dtype", "format", "freed", "graph_uses",
        "held", "known", "made_by", "may_leak", "name", "nbytes", "notes_drop", "reserved", "site",
        "slots", "storage", "stored_bytes", "used_ns", "users", "values", "whole",
    )  # fmt: skip

    def __init__(self, name: str, device: int | None, shape: Shape, dtype: DataType) -> None:
        whole, nbytes, stored_bytes = _extent(shape, dtype)
        self.name = name
        self.device = device
        self.dtype = dtype
        self.format = _ND
        self.whole = whole
        """The layout of a view of all the elements."""
        self.nbytes = nbytes
        """The size on the chip, where types of less than a byte are packed."""
        self.stored_bytes = stored_bytes
        """The size in the simulator, where every element takes at least a byte."""
        self.address = self.reserved = 0  # An allocator sets both when it places the buffer.
        self.storage: Storage | None = None
        self.values: Array | None = None
        """An array of all the elements. Only a core's buffers keep one: no user can reach those."""
        self.known: Array | bool = False
        """With `values=False`, which bytes hold true values. See `known.py`."""
        self.freed = False
        self.held = True
        """Whether the program still has a tensor over the buffer."""
        self.users = 0
        """How many queued tasks read or write the buffer."""
        self.used_ns = 0
        """When the latest of those tasks ended."""
        self.site = self.made_by = 0
        """The site and the id of the host call that allocated the buffer."""
        self.may_leak = False
        """Whether the buffer was allocated under `allow("leak")`."""
        self.graph_uses = 0
        """How many times captured tasks name the buffer."""
        self.dropped_at = 0
        """The site at which the program dropped the buffer. Noted only if `notes_drop`."""
        self.notes_drop = False
        self.slots = Slots()

    def bytes(self, start: int, count: int) -> "View":
        return View(self, DataType.UINT8, Layout.dense((count,), start))


class View(Struct, frozen=True, gc=False, cache_hash=True):
    """Some elements of a buffer. A task names the memory that it touches by views."""

    buffer: Buffer
    dtype: DataType
    layout: Layout

    @property
    def nbytes(self) -> int:
        return packed_bytes(self.layout.size, self.dtype)

    def footprint(self) -> Footprint:
        item, layout = self.dtype.stored_bytes, self.layout
        offset = layout.offset * item
        if layout.strides == (1,):
            run = layout.shape[0] * item
            return Footprint(offset, offset + run, run)
        start, stop, run, repeats, period = pattern(layout.shape, layout.strides, item, item)
        return Footprint(offset + start, offset + stop, run, repeats, period)

    def overlaps(self, other: "View") -> bool:
        return self.buffer is other.buffer and self.footprint().overlaps(other.footprint())

    def array(self, overwrite: bool = False) -> Array:
        """Return the elements as a live array.

        With `overwrite`, the caller promises to write them all, so they need no poison.
        """
        buffer, layout = self.buffer, self.layout
        if buffer.values is not None and layout is buffer.whole:
            return buffer.values
        dtype = self.dtype.stored
        if 0 in layout.shape:
            return np.empty(layout.shape, dtype)
        storage = buffer.storage = buffer.storage or Storage(
            buffer.stored_bytes, poison(buffer.dtype)
        )
        if storage.has_fresh_pages:
            storage.touch(self.footprint(), overwrite)
        item, steps = dtype.itemsize, layout.strides
        is_dense = layout is buffer.whole or steps == (1,)
        strides = None if is_dense else [step * item for step in steps]
        return np.ndarray(layout.shape, dtype, storage.bytes, layout.offset * item, strides)

    def take(self, result: Any) -> None:
        """Write an array that no one else will use. A fresh allocation adopts it, with no copy."""
        buffer, flags = self.buffer, result.flags if type(result) is np.ndarray else None
        if (
            flags and flags.owndata and flags.c_contiguous and not (buffer.storage or buffer.freed)
            and (result.shape, result.dtype) == (self.layout.shape, self.dtype.stored)
            and self.layout == buffer.whole and self.dtype is buffer.dtype
        ):  # fmt: skip
            buffer.storage = Storage.of(result)
        else:
            self.array(overwrite=True)[...] = result


class Partial(View, frozen=True, gc=False):
    """A view of which a task touches only the elements that other tensors' values choose."""

    def footprints(self, values: bool) -> list[Footprint] | None:
        """Return the bytes that the task touches as it runs, or None if nobody can know."""
        return None


class Atomic(View, frozen=True, gc=False):
    """Bytes that a kernel only stores to atomically. Stores of one operation need no order."""

    operation: str
