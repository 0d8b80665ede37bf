"""The loop of a fused kernel: its axes, how each tensor lies along them, and its tiles."""

import math
from collections.abc import Sequence
from typing import Literal

from ...device.chip import Chip
from ...device.layout import Layout, Shape
from ...device.units import ceil_div, round_up

Access = Literal["rows", "transposed", "elements"]
"""How a tile travels: in whole rows, in whole columns, or with each element in a block of UB."""


def along_one_loop(shape: Shape, layouts: Sequence[Layout], matrix: bool) -> list[Layout]:
    """The layouts on as few axes as all of them allow, of which the last two are tiled.

    The first layout says which axis is innermost. Of a `matrix`, the last axis stays apart.
    """
    strides = [_broadcast_strides(layout, shape) for layout in layouts]
    axes = [(size, *steps) for size, *steps in zip(shape, *strides, strict=True)]
    last = [axes.pop()] if matrix else []
    axes = [axis for axis in axes if axis[0] > 1]
    if not matrix:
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


def access(layout: Layout, loads: bool) -> Access:
    if layout.shape[-1] == 1 or layout.strides[-1] in (0, 1):
        return "rows"
    return (
        "transposed" if loads and layout.shape[-2] > 1 and layout.strides[-2] == 1 else "elements"
    )


def first_tile(chip: Chip, shape: Shape, square: bool, by_elements: bool) -> tuple[int, int]:
    """Each core's share, which `shrunk` then shrinks until it fits."""
    least = chip.core_share_bytes // (chip.dma_block_bytes if by_elements else 4)
    share = max(ceil_div(math.prod(shape), chip.vector_cores), least)
    most = min(share, chip.ub_bytes)
    columns = _even(shape[-1], max(math.isqrt(most), most // shape[-2]) if square else most, chip)
    return min(shape[-2], ceil_div(most, columns)), columns


def shrunk(chip: Chip, shape: Shape, rows: int, columns: int, square: bool) -> tuple[int, int]:
    if rows > 1 and not (square and columns > 2 * rows and columns > chip.dma_block_bytes):
        return rows * 4 // 5, columns
    return rows, _even(shape[-1], columns * 4 // 5, chip)


def _even(size: int, most: int, chip: Chip) -> int:
    """A width near `most`, which is whole blocks in any dtype, and cuts `size` evenly."""
    block = chip.dma_block_bytes
    unit = chip.request_bytes // 2 if size > most > chip.request_bytes * 2 else block
    most = max(most // unit, 1) * unit
    return round_up(ceil_div(size, ceil_div(size, most)), unit)
