"""Turns a call of a vector instruction into work for the vector pipe, and checks its operands."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...device.chip import Chip
from ...device.cores import vector_cycles
from ...device.dtypes import Array, DataType
from ...device.errors import ArgumentError, Code
from ...device.layout import Layout, Shape
from ...device.memory import View
from ...device.units import ceil_div
from ...scheduler.api.copies import to_element
from ...scheduler.api.tensor import Tensor
from .instructions import VectorInstruction
from .local import Local, view_of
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
    if not instruction.takes(chip, dtype):
        why = f"{name}: {chip.name} has no such instruction for {dtype}; cast first"
        raise ArgumentError(why, Code.UNSUPPORTED_DATA_TYPE)
    if instruction.result == "reshaped":
        shape = out.layout.shape
        typed = (out,)
        if out.dtype is not dtype or not _can_become(name, views[0].layout.shape, shape):
            raise ArgumentError(f"{name}: {tensors[0]} cannot become {dst}")
    elif not _operands_match(instruction, out, views, typed):
        raise ArgumentError(
            f"{name}: nothing broadcasts or converts, but found {dst} and {tensors}"
        )
    item = max(dtype.stored_bytes, out.dtype.stored_bytes)
    row = min(view.layout.row for view in typed) or 1
    repeats = math.prod(shape) // row * ceil_div(row * item, chip.vector_bytes)
    addresses = [each.address for each in tensors]
    cycles = vector_cycles(chip, repeats, instruction.cycles(chip, item), dst.address, addresses)
    operands = [
        view_of(each) if isinstance(each, Local) else to_element(each, dtype.stored, name)
        for each in sources
    ]

    reduces = instruction.result == "row"

    def compute() -> None:
        arrays = [each.array() if isinstance(each, View) else each for each in operands]
        if isinstance(instruction.function, np.ufunc):
            instruction.function(*arrays, out=out.array())
        else:
            result: Array = instruction.function(*arrays)
            out.array()[...] = result.reshape(out.layout.shape) if reduces else result

    if 0 in shape:
        return Instruction(name, 0)
    return Instruction(name, cycles * 1000 / chip.clock_mhz, views, (out,), compute, in_order=True)


def faults(
    chip: Chip, name: str, instruction: VectorInstruction, dst: Local, sources: Sequence[Any]
) -> Iterator[tuple[str, str, str]]:
    """The kind, the text and the fix of each finding about a call's operands.

    A reduction writes single elements, so its destination may lie anywhere.
    """
    block = chip.dma_block_bytes
    reduces = instruction.result == "row"
    tensors = [each for each in sources if isinstance(each, Local)]
    for each in tensors if reduces else (dst, *tensors):
        if not _is_aligned(each, block, reduces):
            fix = f"slice at multiples of {block // view_of(each).dtype.stored_bytes} elements"
            yield "misaligned", f"{name} needs rows on {block} bytes, but has {each}", fix
    if reduces:
        return
    out = view_of(dst)
    for each in tensors:
        source = view_of(each)
        if (
            source.buffer is out.buffer
            and not _coincide(source.layout, out.layout)
            and source.footprint().overlaps(out.footprint())
        ):
            what = f"{name} writes {dst}, partly over its source {each}"
            yield "pipe-race", what, "let them coincide exactly, or not at all"


def _source_tensors(
    name: str, instruction: VectorInstruction, dst: Any, sources: Sequence[Any]
) -> list[Local]:
    """The sources that are not numbers. They and `dst` must be in UB."""
    tensors: list[Any] = [each for each in sources if isinstance(each, Local | Tensor)]
    if not tensors and name != "fill":
        raise ArgumentError(f"{name}: expected a destination and {instruction.operands} operands")
    for each in (dst, *tensors):
        if not isinstance(each, Local) or each.memory != "ub":
            raise ArgumentError(f"{name}: expected tensors in UB, found {each!r}")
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


def _coincide(one: Layout, other: Layout) -> bool:
    """Whether two layouts visit the same elements in the same order. Axes of size 1 are ignored."""
    steps = [
        [axis for axis in zip(each.shape, each.strides, strict=True) if axis[0] > 1]
        for each in (one, other)
    ]
    return one.offset == other.offset and steps[0] == steps[1]


def _is_aligned(tensor: Local, block: int, by_rows: bool) -> bool:
    """Whether each row starts on a block. Rows that touch count as one, unless `by_rows`."""
    view = view_of(tensor)
    layout = view.layout
    item = view.dtype.stored_bytes
    row = math.prod(layout.shape[-1:]) if by_rows else layout.row
    axes = zip(layout.shape, layout.strides, strict=True)
    steps = (stride * item for size, stride in axes if size > 1 and abs(stride) >= row)
    return not any(each % block for each in (tensor.address, *steps))
