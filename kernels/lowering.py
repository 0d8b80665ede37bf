"""The public calls for DMA lowering. They count elements, where device/dma.py counts bytes."""

import os
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from ..device import dma
from ..device.chip import load_chip
from ..device.dtypes import fixed_width
from ..device.errors import ArgumentError, Code, whole_number
from ..device.layout import Layout, ShapeLike, to_shape

_MIN_STRIDE = -(2**62)


def lower_copy(
    shape: ShapeLike,
    dtype: Any,
    gm_strides: Sequence[int] | None = None,
    ub_strides: Sequence[int] | None = None,
    *,
    gm_offset: int = 0,
    ub_offset: int = 0,
    tile_offset: int = 0,
    store: bool = False,
    as_scalar: bool = False,
    chip: str | os.PathLike[str] = "910B2",
) -> dma.Transfer:
    """Find the DMA instructions that copy a strided view between device memory (GM) and UB.

    Args:
        shape: The shape of the view.
        dtype: Its element type.
        gm_strides: The strides in GM, in elements. By default, dense ones.
        ub_strides: The strides in UB, in elements. By default, dense ones.
        gm_offset: Where the view starts in GM, in elements.
        ub_offset: Where the view starts in UB, in elements.
        tile_offset: How far the loops around the copy have moved in GM, in elements. It is added
            to `gm_offset`, except in a scalar load: a load in which every axis has size 1.
        store: Whether the copy goes from UB to GM. By default it is a load into UB.
        as_scalar: Whether the scalar unit then reads the element. Only for a scalar load.
        chip: The name of a built-in chip, or the path of a chip profile.

    Returns:
        A `Transfer`. Print it, or iterate over its instructions.

    Raises:
        ArgumentError: An argument is invalid, the destination has a stride of 0, or DMA cannot
            produce the layout, such as a start or a row pitch in UB that is not on 32 bytes.
    """
    sizes = to_shape(shape)
    bits = fixed_width(dtype).bits
    gm, ub = (_strides(given, sizes) for given in (gm_strides, ub_strides))
    gm_offset, ub_offset, tile_offset = (
        whole_number(offset, "lower_copy offset") for offset in (gm_offset, ub_offset, tile_offset)
    )
    is_scalar_load = not store and all(size == 1 for size in sizes)
    if as_scalar and not is_scalar_load:
        found = "a store" if store else f"the shape {sizes}"
        raise ArgumentError(f"lower_copy: as_scalar expects a load of one element, found {found}")
    if not is_scalar_load:  # every tile uses the same scalar, wherever the loops are
        gm_offset += tile_offset
    if any(
        size > 1 and not stride for size, stride in zip(sizes, gm if store else ub, strict=True)
    ):
        raise ArgumentError("lower_copy: a stride of 0 in the destination writes one place twice")
    # Elements narrower than a byte move only in runs of whole bytes.
    packed = [n for n, a, b in zip(sizes, gm, ub, strict=True) if bits % 8 and a == b == 1][-1:]
    axes = [
        (n, a, b) for n, a, b in zip(sizes, gm, ub, strict=True) if not packed or (a, b) != (1, 1)
    ]
    item, gm_start, ub_start = (_bytes(n, bits) for n in (*(packed or [1]), gm_offset, ub_offset))
    in_bytes = [
        dma.Axis(n, _bytes(a, bits), _bytes(b, bits)) if n > 1 else dma.Axis(n, 0, 0)
        for n, a, b in axes
    ]
    if 0 in sizes:  # the empty axis may be the packed one, which `axes` leaves out
        in_bytes.append(dma.Axis(0, 0, 0))
    transfer = dma.lower(load_chip(chip), in_bytes, item, gm_start, ub_start, store)
    return replace(transfer, scalar_read=bool(as_scalar))


def lower_tile(
    tile: tuple[int, int],
    dtype: Any,
    width: int,
    ub_width: int,
    *,
    gm_offset: int = 0,
    chip: str | os.PathLike[str] = "950PR",
) -> dma.Transfer:
    """Find the DMA instructions with which code fused after a matmul loads a tile into UB.

    Args:
        tile: The tile's (rows, columns).
        dtype: Its element type.
        width: The columns of the matrix that the tile is part of.
        ub_width: The columns of a row in UB. The load fills whole rows even if the tile is
            narrower. If the matrix is narrower too, the tile must span the whole matrix.
        gm_offset: Where the tile starts in device memory, in elements.
        chip: The name of a built-in chip, or the path of a chip profile.

    Returns:
        A `Transfer`. Its `squeeze` says whether the vector unit must then remove row padding.

    Raises:
        ArgumentError: An argument is invalid, the tile is wider than the matrix or the UB row, or
            an element is not a whole number of bytes.
    """
    if len(sizes := to_shape(tile, least=1)) != 2:
        raise ArgumentError(f"lower_tile: expected (rows, columns), found {tile!r}")
    for name, value in {"width": width, "ub_width": ub_width}.items():
        whole_number(value, f"lower_tile {name}", sizes[1])
    if width < ub_width:  # the tile is then the matrix's whole width
        whole_number(sizes[1], "lower_tile columns", width, width)
    item = _bytes(1, fixed_width(dtype).bits)
    offset = whole_number(gm_offset, "lower_tile gm_offset")
    return dma.lower_tile(load_chip(chip), item, sizes[0], sizes[1], ub_width, width, offset)


def _strides(given: Sequence[int] | None, shape: tuple[int, ...]) -> tuple[int, ...]:
    if given is None:
        return Layout.dense(shape).strides
    if not isinstance(given, tuple | list) or len(given) != len(shape):
        raise ArgumentError(f"lower_copy: expected {len(shape)} strides, found {given!r}")
    return tuple(whole_number(stride, "lower_copy stride", _MIN_STRIDE) for stride in given)


def _bytes(elements: int, bits: int) -> int:
    if elements * bits % 8:
        raise dma.MisalignedError(
            f"DMA moves whole bytes, but a row, stride or offset of {elements} {bits}-bit elements "
            "is not a whole number of them",
            Code.MISALIGNED,
        )
    return elements * bits // 8
