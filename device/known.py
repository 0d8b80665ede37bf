"""Which bytes of a buffer hold true values, in a run that computes only what is small."""

from typing import TYPE_CHECKING

import numpy as np

from .dtypes import Array, DataType
from .footprint import Footprint

if TYPE_CHECKING:
    from .memory import Buffer, View

MAX_BUFFER_BYTES = 2**24
"""A larger buffer is known as a whole or not at all, and no task computes with it."""
_MAX_INDICES = 2**20
_MAX_OTHERS = 2**11
_INDEX_TYPES = frozenset(
    map(DataType, ("bool", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"))
)
"""The types of indices, lengths, masks and flags. int8 is the type of quantized weights."""


def is_small(view: "View") -> bool:
    limit = _MAX_INDICES if view.dtype in _INDEX_TYPES else _MAX_OTHERS
    return view.buffer.stored_bytes <= MAX_BUFFER_BYTES and view.layout.size <= limit


def is_known(view: "View") -> bool:
    known = view.buffer.known
    if isinstance(known, bool):
        return known or not view.layout.size
    return bool(_bytes_of(view, known).all())


def known_elements(view: "View") -> Array:
    """Return a mask with the shape of the view."""
    known = view.buffer.known
    if isinstance(known, bool):
        return np.broadcast_to(known, view.layout.shape)
    return np.asarray(_bytes_of(view, known).all(-1))


def mark(view: "View", known: Array | bool) -> None:
    """Say which of a view's elements are known now."""
    buffer = view.buffer
    if buffer.known is known or not view.layout.size:
        return
    if isinstance(known, bool) and view.footprint().run == buffer.stored_bytes:
        buffer.known = known
    elif (mask := _mask_to_change(buffer, known is True)) is not None:
        _bytes_of(view, mask)[...] = np.expand_dims(known, -1)


def is_known_at(buffer: "Buffer", footprint: Footprint) -> bool:
    if isinstance(known := buffer.known, bool):
        return known or not footprint.run
    return all(known[start:stop].all() for start, stop in zip(*footprint.intervals(), strict=True))


def mark_known_at(buffer: "Buffer", footprint: Footprint) -> None:
    if footprint.run == buffer.stored_bytes:
        buffer.known = True
    elif buffer.known is not True and (mask := _mask_to_change(buffer, True)) is not None:
        for start, stop in zip(*footprint.intervals(), strict=True):
            mask[start:stop] = True


def _mask_to_change(buffer: "Buffer", adds_known: bool) -> Array | None:
    """Return a flag for each byte, or None if the buffer is too large to have them."""
    if buffer.stored_bytes > MAX_BUFFER_BYTES:
        buffer.known = adds_known and buffer.known
        return None
    if isinstance(buffer.known, bool):
        buffer.known = np.full(buffer.stored_bytes, buffer.known)
    return buffer.known


def _bytes_of(view: "View", mask: Array) -> Array:
    """Return the flags of a view's bytes, with a last axis for the bytes of one element."""
    layout, item = view.layout, view.dtype.stored_bytes
    if not layout.size:
        return np.ones((*layout.shape, item), bool)
    strides = (*(stride * item for stride in layout.strides), 1)
    return np.ndarray((*layout.shape, item), bool, mask, layout.offset * item, strides)
