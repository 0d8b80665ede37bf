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
    """One loop of a copy. Its strides run from the start of one step to the start of the next.

    Attributes:
        size: The number of steps.
        gm: The stride in device memory, in bytes.
        ub: The stride in UB, in bytes.
    """

    size: int
    gm: int
    ub: int


class Descriptor(Struct, frozen=True):
    """One DMA instruction, the vendor's `DataCopyPad`. It moves rows of equal length."""

    gm_offset: int
    """Where the first row starts in device memory, in bytes."""
    ub_offset: int
    """Where the first row starts in UB, in bytes."""
    rows: int
    """The number of rows."""
    row_bytes: int
    """The length of a row."""
    gm_gap: int = 0
    """The bytes in device memory from the end of one row to the start of the next."""
    ub_gap: int = 0
    """The 32-byte blocks in UB from the end of one row's padding to the start of the next row."""
    compact: bool = False
    """Whether rows lie back to back in UB. If not, each is padded to whole blocks, and a load
    writes the padding too."""
    loops: tuple[Axis, ...] = ()
    """The hardware loops around the rows, innermost first, on a chip that has loop mode."""

    def __str__(self) -> str:
        gaps = f", gaps {self.gm_gap} B and {self.ub_gap} blocks" if self.rows > 1 else ""
        compact = ", compact" if self.compact else ""
        loops = "".join(f", loop {_show(axis)}" for axis in self.loops)
        return (
            f"copy gm+{self.gm_offset} ub+{self.ub_offset}: {self.rows} x {self.row_bytes} B"
            f"{gaps}{compact}{loops}"
        )


class Transfer(Struct, frozen=True):
    """A copy as DMA instructions. `lower_copy` and `lower_tile` return one.

    `len()` counts the instructions that are issued, iterating gives them, and `str()` shows them.
    """

    body: tuple[Descriptor, ...]
    """The instructions that are issued at each step of the software loops."""
    software_loops: tuple[Axis, ...] = ()
    """The loops that the scalar unit runs around `body`, outermost first."""
    squeeze: bool = False
    """Whether the vector unit must then squeeze the padding out of the rows."""
    scalar_read: bool = False
    """Whether the scalar unit then waits for a flag from MTE2, and reads the loaded element."""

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
        if self.squeeze:
            lines.append("squeeze the rows")
        if self.scalar_read:
            lines.append("set and wait for a flag from mte2 to s, then read the element")
        return "\n".join(lines) or "nothing to copy"


class MisalignedError(ArgumentError):
    """No DMA instruction can produce this layout in UB."""


def lower(
    chip: Chip, axes: Sequence[Axis], item: int, gm_offset: int, ub_offset: int, store: bool
) -> Transfer:
    """Lower a strided copy. Strides and offsets count bytes, and `item` is an element's size."""
    if any(axis.size == 0 for axis in axes):
        return Transfer(())
    # Elements may be copied in any order. UB has the stricter rules, so walk it forwards.
    for axis in axes:
        if axis.ub < 0:
            gm_offset += axis.gm * (axis.size - 1)
            ub_offset += axis.ub * (axis.size - 1)
    forwards = (Axis(n, -gm, -ub) if ub < 0 else Axis(n, gm, ub) for n, gm, ub in axes if n > 1)
    # An axis that re-reads UB goes outermost, so that it does not break up the row.
    inner_first = sorted(forwards, key=lambda axis: axis.ub or math.inf)
    row, *outer = _merged([Axis(item, 1, 1), *inner_first])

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
    """Lower a load as fused cube and vector code does, without the analysis of axes.

    The load brings in the tile at `offset` of a matrix that is `width` wide. Sizes count elements.
    """
    block = chip.dma_block_bytes
    if width >= ub_width:  # it reads whole UB rows, even where the tile is narrower
        row_bytes = ub_width * item
        gm_stride = width * item
        ub_gap = 0
    else:
        row_bytes = gm_stride = columns * item
        ub_gap = (ub_width - width) * item // block
    pitch = round_up(row_bytes, block) + ub_gap * block
    first = Descriptor(offset * item, 0, 1, row_bytes)
    body = _split(chip, first, Axis(rows, gm_stride, pitch), compact=False)
    return Transfer(tuple(body), squeeze=pitch != ub_width * item)


def _merged(axes: list[Axis]) -> list[Axis]:
    """Merge each axis that continues the one inside it in both GM and UB. Innermost comes first."""
    merged = axes[:1]
    for axis in axes[1:]:
        inner = merged[-1]
        if (axis.gm, axis.ub) == (inner.size * inner.gm, inner.size * inner.ub):
            merged[-1] = Axis(inner.size * axis.size, inner.gm, inner.ub)
        else:
            merged.append(axis)
    return merged


def _row_axis(chip: Chip, row_bytes: int, outer: list[Axis], store: bool) -> Axis | None:
    """The axis that becomes the instruction's rows, or None if its fields can express none."""
    block = chip.dma_block_bytes
    padded = round_up(row_bytes, block)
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
    """Repeat the row `first` along `rows`, in aligned instructions whose fields are in range."""
    block = chip.dma_block_bytes
    length = first.row_bytes
    count, gm, ub = rows or Axis(1, length, round_up(length, block))
    longest = chip.dma_max_row_bytes // block * block
    if compact is None:
        compact = bool(rows) and chip.dma_has_compact and ub == length
    if length > chip.dma_max_row_bytes:
        if ub % block and count > 1:
            _check_alignment(chip, 0, length, [Axis(count, gm, ub)])
        pieces = range(0, length, longest)
        max_rows = 1
        compact = False
    else:
        aligned_every = block // math.gcd(ub, block)
        max_rows = chip.dma_max_rows
        if count > max_rows:  # the next instruction must start on a block too
            max_rows -= max_rows % aligned_every
        pieces = range(1)
        longest = length
    for row, start in itertools.product(range(0, count, max_rows), pieces):
        taken = min(max_rows, count - row)
        yield replace(
            first,
            gm_offset=first.gm_offset + row * gm + start,
            ub_offset=first.ub_offset + row * ub + start,
            rows=taken,
            row_bytes=min(longest, length - start),
            gm_gap=gm - length if taken > 1 else 0,
            ub_gap=(ub - length) // block if taken > 1 else 0,
            compact=compact,
        )


def _show(axis: Axis) -> str:
    return f"{axis.size} (gm {axis.gm:+} B, ub {axis.ub:+} B)"
