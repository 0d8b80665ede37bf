"""Turns a call of a vector instruction into work for the vector pipe, and checks its operands."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ...device.chip import Chip
from ...device.cores import vector_cycles
from ...device.dtypes import DataType
from ...device.errors import ArgumentError, Code
from ...device.layout import Shape
from ...device.memory import View
from ...device.units import ceil_div
from ...scheduler.api.copies import to_element
from ...scheduler.api.tensor import Tensor
from . import bits
from .block import Fault
from .instructions import VectorInstruction
from .local import Local, check_writable, is_broadcast, view_of
from .pipes import Instruction


def prepare(
    chip: Chip, name: str, instruction: VectorInstruction, dst: Local, sources: Sequence[Any]
) -> Instruction:
    """Check the dtypes and shapes of a call, and make the instruction that performs it."""
    tensors = _source_tensors(name, instruction, dst, sources)
    out = view_of(dst)
    views = tuple(map(view_of, tensors))
    # The views that decide the dtype and the shape. The mask of `select` is not one of them.
    typed = (views[1:] if name == "select" else views) or (out,)
    dtype, shape = typed[0].dtype, typed[0].layout.shape
    check_dtype(chip, name, instruction, dtype)
    if instruction.result == "reshaped":
        shape = out.layout.shape
        typed = (out,)
        if out.dtype is not dtype or not _can_become(name, views[0].layout.shape, shape):
            raise ArgumentError(f"{name}: {tensors[0]} cannot become {dst}")
    elif not _operands_match(instruction, out, views, typed):
        raise ArgumentError(
            f"{name}: nothing broadcasts or converts, but found {dst} and {tensors}; "
            "use broadcast_to or core.cast first"
        )
    repeated = [each for each in tensors if is_broadcast(view_of(each))]
    for each in repeated:
        check_broadcast(chip, name, each)
    width = max(dtype.bits, out.dtype.bits)
    row = min(view.layout.row for view in typed)
    repeats = count_repeats(chip, shape, row, width, bool(repeated))
    ns = duration_ns(chip, instruction, repeats, dst, tensors, ceil_div(width, 8))
    operands = [
        view_of(each) if isinstance(each, Local) else to_element(each, dtype.stored, name)
        for each in sources
    ]

    def compute() -> None:
        arrays = [bits.read(each) if isinstance(each, View) else each for each in operands]
        if isinstance(instruction.function, np.ufunc):
            instruction.function(*arrays, out=out.array())
        elif instruction.result == "ramp":
            bits.write(out, instruction.function(*arrays, out.layout.size).reshape(shape))
        elif instruction.result == "row":
            bits.write(out, instruction.function(*arrays).reshape(out.layout.shape))
        else:
            bits.write(out, instruction.function(*arrays))

    if 0 in shape:
        return Instruction(name, 0)
    reads = tuple(map(bits.stored, views))
    work = Instruction(name, ns, reads, (bits.stored(out),), compute, in_order=True)
    if isinstance(instruction.function, np.ufunc) and out.buffer.values is not None:
        # A core's memory never moves, so an instruction that is issued again keeps its arrays.
        arrays = [each.array() if isinstance(each, View) else each for each in operands]
        work.compute = functools.partial(instruction.function, *arrays, out=out.array())
    return work


def duration_ns(
    chip: Chip, instruction: VectorInstruction, repeats: float, dst: Local,
    sources: Sequence[Local], item: int,
) -> float:  # fmt: skip
    """How long `repeats` vectors take, whose elements are `item` bytes wide."""
    addresses = [each.address for each in sources]
    cycles = vector_cycles(chip, repeats, instruction.cycles(chip, item), dst.address, addresses)
    return cycles * 1000 / chip.clock_mhz


def faults(
    chip: Chip, name: str, instruction: VectorInstruction, dst: Local, sources: Sequence[Any]
) -> Iterator[Fault]:
    """The findings about a call's operands.

    A reduction writes single elements, so its destination may lie anywhere.
    """
    tensors = [each for each in sources if isinstance(each, Local)]
    if instruction.result == "row":
        yield from misaligned(chip, name, tensors, math.prod(tensors[0].shape[-1:]))
        return
    # All operands step to their next row together, so a repeated row cuts the others' rows too.
    repeated_rows = [view.layout.row for view in map(view_of, tensors) if is_broadcast(view)]
    row = min(repeated_rows, default=None) if instruction.result != "reshaped" else None
    yield from misaligned(chip, name, (dst, *tensors), row)
    yield from partial_overlaps(name, dst, tensors)


def misaligned(
    chip: Chip, name: str, tensors: Iterable[Local], row: int | None = None
) -> Iterator[Fault]:
    """A finding for each tensor in which a row does not start on a block.

    Rows that touch count as one, up to `row` elements. That limit is not for a mask, which has a
    bit for each element on the chip.
    """
    block = chip.dma_block_bytes
    for each in tensors:
        view = view_of(each)
        layout, width = view.layout, view.dtype.bits
        length = layout.row if row is None or view.dtype is DataType.BOOL else row
        axes = zip(layout.shape, layout.strides, strict=True)
        steps = (stride * width for size, stride in axes if size > 1 and abs(stride) >= length)
        if any(step % (block * 8) for step in (each.address * 8, *steps)):
            fix = f"slice at multiples of {block * 8 // width} elements"
            yield "misaligned", f"{name} needs rows on {block} bytes, but has {each}", fix


def partial_overlaps(name: str, dst: Local, sources: Iterable[Local]) -> Iterator[Fault]:
    """A finding for each source that an element-wise instruction overwrites before it reads it."""
    out = view_of(dst)
    for each in sources:
        source = view_of(each)
        if (
            source.buffer is out.buffer
            and not _may_overlap(source, out)
            and bits.stored(source).overlaps(bits.stored(out))
        ):
            what = f"{name} writes {dst}, partly over its source {each}"
            yield "pipe-race", what, "let them coincide exactly, or not at all"


def overlap(name: str, dst: Local, source: Local) -> Fault:
    """The finding for an instruction that cannot work in place."""
    what = f"{name} writes {dst} over its source {source}"
    return "pipe-race", what, "give the result memory of its own"


def check_in_ub(name: str, dst: Any, sources: Iterable[Any]) -> None:
    """Refuse operands that are not in UB, and a destination that cannot be written."""
    for each in (dst, *sources):
        if not isinstance(each, Local) or each.memory != "ub":
            raise ArgumentError(f"{name}: expected tensors in UB, found {each!r}")
    check_writable(name, dst)


def check_dtype(chip: Chip, name: str, instruction: VectorInstruction, dtype: DataType) -> None:
    if not instruction.takes(chip, dtype):
        expected = ", ".join(sorted(str(d) for d in DataType if instruction.takes(chip, d)))
        hint = f"cast or reinterpret first, to one of {expected}"
        if dtype is bits.INT4:
            hint = "cast to float16 first"
        why = f"{name}: {chip.name} has no such instruction for {dtype}; {hint}"
        raise ArgumentError(why, Code.UNSUPPORTED_DATA_TYPE)


def check_contiguous(name: str, *tensors: Local) -> None:
    for each in tensors:
        if not (layout := view_of(each).layout).contiguous:
            why = f"{name}: expected a contiguous tensor, found {each} of strides {layout.strides}"
            raise ArgumentError(why)


def _source_tensors(
    name: str, instruction: VectorInstruction, dst: Any, sources: Sequence[Any]
) -> list[Local]:
    """The sources that are not numbers. They and `dst` must be in UB."""
    tensors: list[Any] = [each for each in sources if isinstance(each, Local | Tensor)]
    if instruction.result == "ramp" and tensors:
        raise ArgumentError(f"{name}: expected numbers after the destination, found {tensors[0]!r}")
    if not tensors and name not in ("fill", "arange"):
        raise ArgumentError(f"{name}: expected a destination and {instruction.operands} operands")
    check_in_ub(name, dst, tensors)
    return tensors


def _operands_match(
    instruction: VectorInstruction, out: View, views: Sequence[View], typed: Sequence[View]
) -> bool:
    """Whether all operands have the shapes and dtypes that the first of `typed` asks for."""
    dtype, shape = typed[0].dtype, typed[0].layout.shape
    reduces = instruction.result == "row"
    return (
        out.dtype is {"mask": DataType.BOOL, "cast": out.dtype}.get(instruction.result, dtype)
        and (out.layout.size == math.prod(shape[:-1]) if reduces else out.layout.shape == shape)
        and all(view.layout.shape == shape for view in views)
        and all(view.dtype is dtype for view in typed)
        and all(view.dtype is DataType.BOOL for view in views[: len(views) - len(typed)])
    )


def _can_become(name: str, source: Shape, target: Shape) -> bool:
    """Whether a transpose or a broadcast can turn `source` into `target`."""
    if name == "transpose":
        return len(source) == 2 and source[::-1] == target
    sizes = zip(source, target, strict=False)
    return len(source) == len(target) and all(old in (1, new) for old, new in sizes)


def _may_overlap(source: View, out: View) -> bool:
    """Whether an instruction reads each element of `source` before it writes over it.

    Elements of one width must coincide. A narrower result may start where its source does, and a
    wider one may end where its source does.
    """
    (source_start, source_steps), (start, steps) = map(_in_bits, (source, out))
    if source.dtype.bits == out.dtype.bits:
        return (source_start, source_steps) == (start, steps)
    if source.layout.contiguous and out.layout.contiguous:
        return source_start >= start and source_start + source.nbytes * 8 >= start + out.nbytes * 8
    pairs = zip(steps, source_steps, strict=True)
    return source_start == start and all(0 < own <= other for (_, own), (_, other) in pairs)


def _in_bits(view: View) -> tuple[int, list[tuple[int, int]]]:
    """A view's start, and the size and stride of each axis that is longer than 1."""
    layout, width = view.layout, view.dtype.bits
    axes = zip(layout.shape, layout.strides, strict=True)
    return layout.offset * width, [(size, stride * width) for size, stride in axes if size > 1]


def count_repeats(chip: Chip, shape: Shape, row: int, width: int, broadcasts: bool = False) -> int:
    """How many vectors an instruction takes, if `row` elements of `width` bits are neighbours."""
    if broadcasts and row * width == chip.dma_block_bytes * 8 and row == shape[-1]:
        row = math.prod(shape[-2:])  # the block stride, which may be 0, steps along the next axis
    return math.prod(shape) // (row or 1) * ceil_div(row * width, chip.vector_bytes * 8)


def check_broadcast(chip: Chip, name: str, source: Local) -> None:
    view = view_of(source)
    if source.shape and source.shape[-1] > 1 and not view.layout.strides[-1]:
        block = chip.dma_block_bytes
        raise ArgumentError(
            f"{name}: expected a stride of 0 to repeat whole {block}-byte blocks, but {source} "
            f"repeats single elements; fill {block * 8 // view.dtype.bits} elements with each "
            "value by core.broadcast, and repeat those"
        )
