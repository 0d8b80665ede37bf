"""DMA lowering for users, who count elements where the hardware counts bytes."""

import os
from collections.abc import Sequence
from typing import Any

from ..device import dma
from ..device.chip import load_chip
from ..device.dtypes import fixed_width
from ..device.errors import ArgumentError, Code, whole_number
from ..device.layout import Layout, ShapeLike, to_shape

_ANY = -(2**62)


def lower_copy(
    shape: ShapeLike,
    dtype: Any,
    gm_strides: Sequence[int] | None = None,
    ub_strides: Sequence[int] | None = None,
    *,
    gm_offset: int = 0,
    ub_offset: int = 0,
    store: bool = False,
    chip: str | os.PathLike[str] = "910B2",
) -> dma.Transfer:
    """The instructions that load a view into UB, or `store` it. Strides default to dense ones."""
    sizes, bits = to_shape(shape), fixed_width(dtype).bits
    gm, ub = (_strides(given, sizes) for given in (gm_strides, ub_strides))
    offsets = [whole_number(offset, "lower_copy offset") for offset in (gm_offset, ub_offset)]
    if any(
        size > 1 and not stride for size, stride in zip(sizes, gm if store else ub, strict=True)
    ):
        raise ArgumentError("lower_copy: a stride of 0 in the destination writes one place twice")
    # Elements narrower than a byte move only in runs of whole bytes.
    packed = [n for n, a, b in zip(sizes, gm, ub, strict=True) if bits % 8 and a == b == 1][-1:]
    axes = [
        (n, a, b) for n, a, b in zip(sizes, gm, ub, strict=True) if not packed or (a, b) != (1, 1)
    ]
    item, gm_start, ub_start = (_bytes(count, bits) for count in (*(packed or [1]), *offsets))
    in_bytes = [dma.Axis(n, *(_bytes(s * (n > 1), bits) for s in strides)) for n, *strides in axes]
    in_bytes += [dma.Axis(0, 0, 0)] * (0 in sizes)
    return dma.lower(load_chip(chip), in_bytes, item, gm_start, ub_start, store)


def lower_tile(
    tile: tuple[int, int],
    dtype: Any,
    width: int,
    ub_width: int,
    *,
    gm_offset: int = 0,
    chip: str | os.PathLike[str] = "950PR",
) -> dma.Transfer:
    """The load of a (rows, columns) tile of a matrix `width` wide, as code fused after a matmul
    makes it, into UB rows that are `ub_width` wide."""
    if len(sizes := to_shape(tile, least=1)) != 2:
        raise ArgumentError(f"lower_tile: expected (rows, columns), found {tile!r}")
    for name, value in {"width": width, "ub_width": ub_width}.items():
        whole_number(value, f"lower_tile {name}", sizes[1])
    if width < ub_width:  # the tile is then the matrix's whole width
        whole_number(sizes[1], "lower_tile columns", width, width)
    item, offset = (
        _bytes(1, fixed_width(dtype).bits),
        whole_number(gm_offset, "lower_tile gm_offset"),
    )
    return dma.lower_tile(load_chip(chip), item, sizes[0], sizes[1], ub_width, width, offset)


def _strides(given: Sequence[int] | None, shape: tuple[int, ...]) -> tuple[int, ...]:
    if given is None:
        return Layout.dense(shape).strides
    if not isinstance(given, tuple | list) or len(given) != len(shape):
        raise ArgumentError(f"lower_copy: expected {len(shape)} strides, found {given!r}")
    return tuple(whole_number(stride, "lower_copy stride", _ANY) for stride in given)


def _bytes(elements: int, bits: int) -> int:
    if elements * bits % 8:
        raise dma.MisalignedError(
            f"DMA moves whole bytes, but a row, stride or offset of {elements} {bits}-bit elements "
            "is not a whole number of them",
            Code.MISALIGNED,
        )
    return elements * bits // 8
