"""Lowers a strided copy between device memory (GM) and a core's UB to DMA instructions.

One instruction moves rows of equal length. Chips with loop mode put two more axes around it, and
software loops do the rest.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from .chip import Chip
from .errors import ArgumentError, Code
from .units import round_up


class Axis(NamedTuple):
    """Strides run from start to start, in bytes."""

    size: int
    gm: int
    ub: int


class Descriptor(Struct, frozen=True):
    """One instruction: the vendor's `DataCopyPad`."""

    gm_offset: int
    ub_offset: int
    rows: int
    row_bytes: int
    gm_gap: int = 0
    """Bytes from the end of one row to the start of the next."""
    ub_gap: int = 0
    """Blocks from the end of one row's padding to the start of the next."""
    compact: bool = False
    """Rows lie back to back in UB. Otherwise each is padded to blocks, which a load writes."""
    loops: tuple[Axis, ...] = ()
    """Loop mode, innermost first."""

    def __str__(self) -> str:
        gaps = f", gaps {self.gm_gap} B and {self.ub_gap} blocks" * (self.rows > 1)
        loops = "".join(f", loop {_show(axis)}" for axis in self.loops)
        return (
            f"copy gm+{self.gm_offset} ub+{self.ub_offset}: {self.rows} x {self.row_bytes} B"
            f"{gaps}{', compact' * self.compact}{loops}"
        )


class Transfer(Struct, frozen=True):
    """A lowered copy: `body`, issued at each step of the software loops."""

    body: tuple[Descriptor, ...]
    software_loops: tuple[Axis, ...] = ()
    """Outermost first."""
    squeeze: bool = False
    """Whether the vector unit must then squeeze the padding out of the rows."""

    def __len__(self) -> int:
        return len(self.body) * math.prod(axis.size for axis in self.software_loops)

    def __iter__(self) -> Iterator[Descriptor]:
        """Every instruction, in the order of issue."""
        axes = self.software_loops
        for steps in itertools.product(*(range(axis.size) for axis in axes)):
            gm = sum(step * axis.gm for step, axis in zip(steps, axes, strict=True))
            ub = sum(step * axis.ub for step, axis in zip(steps, axes, strict=True))
            for each in self.body:
                yield replace(each, gm_offset=each.gm_offset + gm, ub_offset=each.ub_offset + ub)

    def __str__(self) -> str:
        lines = [
            f"{'  ' * depth}for {_show(axis)}:" for depth, axis in enumerate(self.software_loops)
        ]
        lines += ["  " * len(self.software_loops) + str(each) for each in self.body]
        return "\n".join(lines + ["squeeze the rows"] * self.squeeze) or "nothing to copy"


class MisalignedError(ArgumentError):
    """No DMA instruction can produce this layout in UB."""


def lower(
    chip: Chip, axes: Sequence[Axis], item: int, gm_offset: int, ub_offset: int, store: bool
) -> Transfer:
    """Everything counts bytes. `item` is the size of an element."""
    if any(axis.size == 0 for axis in axes):
        return Transfer(())
    # The order of a copy's elements is free, so walk UB forwards, whose rules are the stricter.
    for axis in axes:
        if axis.ub < 0:
            gm_offset += axis.gm * (axis.size - 1)
            ub_offset += axis.ub * (axis.size - 1)
    forwards = (Axis(n, -gm, -ub) if ub < 0 else Axis(n, gm, ub) for n, gm, ub in axes if n > 1)
    row, *outer = _merged([Axis(item, 1, 1), *sorted(forwards, key=lambda axis: axis.ub)])

    rows = _row_axis(chip, row.size, outer, store)
    if rows:
        outer.remove(rows)
    _check_alignment(chip, ub_offset, row.size, outer)
    loops = [axis for axis in outer if _fits_loop_mode(chip, axis)][: chip.dma_loop_axes]
    for axis in loops:
        outer.remove(axis)
    first = Descriptor(gm_offset, ub_offset, 1, row.size, loops=tuple(loops))
    return Transfer(tuple(_split(chip, first, rows)), tuple(reversed(outer)))


def lower_tile(
    chip: Chip, item: int, rows: int, columns: int, ub_width: int, width: int, offset: int
) -> Transfer:
    """The load of fused cube and vector code, which skips the analysis of axes.

    It brings in the tile at `offset` of a matrix that is `width` wide. Sizes count elements.
    """
    block = chip.dma_block_bytes
    if width >= ub_width:  # it reads whole UB rows, even where the tile is narrower
        row_bytes, gm_stride, ub_gap = ub_width * item, width * item, 0
    else:
        row_bytes = gm_stride = columns * item
        ub_gap = (ub_width - width) * item // block
    pitch = round_up(row_bytes, block) + ub_gap * block
    first = Descriptor(offset * item, 0, 1, row_bytes)
    body = _split(chip, first, Axis(rows, gm_stride, pitch), compact=False)
    return Transfer(tuple(body), squeeze=pitch != ub_width * item)


def _merged(axes: list[Axis]) -> list[Axis]:
    """Innermost first. An axis joins the one inside it if it continues it at both ends."""
    merged = axes[:1]
    for axis in axes[1:]:
        inner = merged[-1]
        if (axis.gm, axis.ub) == (inner.size * inner.gm, inner.size * inner.ub):
            merged[-1] = inner._replace(size=inner.size * axis.size)
        else:
            merged.append(axis)
    return merged


def _row_axis(chip: Chip, row_bytes: int, outer: list[Axis], store: bool) -> Axis | None:
    """Which axis the instruction itself steps along, if any can."""
    block, padded = chip.dma_block_bytes, round_up(row_bytes, chip.dma_block_bytes)
    least_gap = -row_bytes if chip.dma_rereads_rows and not store else 0

    def fits(axis: Axis) -> bool:
        if not least_gap <= axis.gm - row_bytes <= chip.dma_max_gm_gap:
            return False
        if chip.dma_has_compact and axis.ub == row_bytes:
            return True
        return axis.ub % block == 0 and 0 <= (axis.ub - padded) // block <= chip.dma_max_ub_gap

    candidates = [axis for axis in outer[:2] if fits(axis)]
    if chip.dma_loop_axes:
        return next(iter(candidates), None)
    return max(candidates, key=lambda axis: axis.size, default=None)  # for the fewest instructions


def _check_alignment(chip: Chip, ub_offset: int, row_bytes: int, outer: list[Axis]) -> None:
    block = chip.dma_block_bytes
    if ub_offset % block:
        raise MisalignedError(
            f"the copy starts at byte {ub_offset} of UB; it needs a multiple of {block}",
            Code.MISALIGNED,
        )
    for axis in outer:
        if axis.ub % block:
            raise MisalignedError(
                f"UB row pitch is {axis.ub} bytes; a multi-row copy needs a multiple of {block}. "
                f"Pad the rows to {round_up(max(axis.ub, row_bytes), block)} bytes, "
                "or make both ends contiguous",
                Code.MISALIGNED,
            )


def _fits_loop_mode(chip: Chip, axis: Axis) -> bool:
    return max(axis.size, axis.ub) <= chip.dma_max_loop and 0 <= axis.gm <= chip.dma_max_gm_gap


def _split(
    chip: Chip, first: Descriptor, rows: Axis | None, compact: bool | None = None
) -> Iterator[Descriptor]:
    """`first` along `rows`, cut so that each piece is within the fields' ranges, and aligned."""
    block, length = chip.dma_block_bytes, first.row_bytes
    count, gm, ub = rows or Axis(1, length, round_up(length, block))
    longest = chip.dma_max_row_bytes // block * block
    if compact is None:
        compact = bool(rows) and chip.dma_has_compact and ub == length
    if length > chip.dma_max_row_bytes:
        if ub % block and count > 1:
            _check_alignment(chip, 0, length, [Axis(count, gm, ub)])
        pieces, most, compact = range(0, length, longest), 1, False
    else:
        aligned_every = block // math.gcd(ub, block)
        most = chip.dma_max_rows
        most -= most % aligned_every * (count > most)
        pieces, longest = range(1), length
    for row, start in itertools.product(range(0, count, most), pieces):
        taken = min(most, count - row)
        yield replace(
            first,
            gm_offset=first.gm_offset + row * gm + start,
            ub_offset=first.ub_offset + row * ub + start,
            rows=taken,
            row_bytes=min(longest, length - start),
            gm_gap=(gm - length) * (taken > 1),
            ub_gap=(ub - length) // block * (taken > 1),
            compact=compact,
        )


def _show(axis: Axis) -> str:
    return f"{axis.size} (gm {axis.gm:+} B, ub {axis.ub:+} B)"
