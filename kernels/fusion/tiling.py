"""The loop of a fused kernel: its axes, how each tensor lies along them, and its tiles."""

import math
from collections.abc import Sequence
from typing import Literal

from ...device.chip import Chip
from ...device.layout import Layout, Shape
from ...device.units import ceil_div, round_up

Access = Literal["rows", "transposed", "elements"]
"""How a tile is copied: in whole rows, in whole columns, or with each element in a UB block."""


def merge_axes(shape: Shape, layouts: Sequence[Layout], keeps_last_axis: bool) -> list[Layout]:
    """Return the layouts on as few axes as all of them allow. The last two axes are tiled.

    The first layout decides which axis is innermost. With `keeps_last_axis`, as after a matmul,
    the last axis stays the last and merges with no other.
    """
    strides = [_broadcast_strides(layout, shape) for layout in layouts]
    axes = [(size, *steps) for size, *steps in zip(shape, *strides, strict=True)]
    last = [axes.pop()] if keeps_last_axis else []
    axes = [axis for axis in axes if axis[0] > 1]
    if not keeps_last_axis:
        axes.sort(key=lambda axis: -abs(axis[1]))
    merged: list[tuple[int, ...]] = []
    for size, *steps in axes:
        if merged and all(a == b * size for a, b in zip(merged[-1][1:], steps, strict=True)):
            size *= merged.pop()[0]
        merged.append((size, *steps))
    one = (1,) * (len(layouts) + 1)
    *outer, columns = merged + last or [one]
    # Rows go along an axis on which some tensor is dense, if there is one, or else the longest.
    outer.sort(key=lambda axis: (1 in axis[1:], axis[0]))
    sizes, *steps_of_each = zip(*outer or [one], columns, strict=True)
    return [
        Layout(sizes, steps, layout.offset)
        for layout, steps in zip(layouts, steps_of_each, strict=True)
    ]


def _broadcast_strides(layout: Layout, shape: Shape) -> list[int]:
    own = [step * (size > 1) for size, step in zip(layout.shape, layout.strides, strict=True)]
    return [0] * (len(shape) - len(own)) + own


def access_pattern(layout: Layout, is_load: bool) -> Access:
    if layout.shape[-1] == 1 or layout.strides[-1] in (0, 1):
        return "rows"
    return (
        "transposed" if is_load and layout.shape[-2] > 1 and layout.strides[-2] == 1 else "elements"
    )


def first_tile(chip: Chip, shape: Shape, square: bool, by_elements: bool) -> tuple[int, int]:
    """Return each core's share as a tile, which `shrink_tile` then reduces until it fits in UB."""
    least = chip.core_share_bytes // (chip.dma_block_bytes if by_elements else 4)
    share = max(ceil_div(math.prod(shape), chip.vector_cores), least)
    most = min(share, chip.ub_bytes)
    columns = _even_width(
        shape[-1], max(math.isqrt(most), most // shape[-2]) if square else most, chip
    )
    return min(shape[-2], ceil_div(most, columns)), columns


def shrink_tile(chip: Chip, shape: Shape, rows: int, columns: int, square: bool) -> tuple[int, int]:
    """Return a tile that is about a fifth smaller. A `square` tile is kept roughly square."""
    if rows > 1 and not (square and columns > 2 * rows and columns > chip.dma_block_bytes):
        return rows * 4 // 5, columns
    return rows, _even_width(shape[-1], columns * 4 // 5, chip)


def _even_width(size: int, most: int, chip: Chip) -> int:
    """Return a width near `most` that is whole blocks in any dtype, and cuts `size` evenly."""
    block = chip.dma_block_bytes
    unit = chip.request_bytes // 2 if size > most > chip.request_bytes * 2 else block
    most = max(most // unit, 1) * unit
    return round_up(ceil_div(size, ceil_div(size, most)), unit)
