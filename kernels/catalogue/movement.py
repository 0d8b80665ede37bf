"""Operators that move elements and compute none."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...device.dtypes import Array
from ...device.layout import Layout
from ...device.selection import along, each_element
from ...device.stages import StagePlan
from ...scheduler.api.copies import to_element
from ..definitions.problem import Problem
from ..definitions.spec import INDICES, Spec
from ..definitions.vector_plan import streamed
from .declare import built_in_movement


def _fill_rule(problem: Problem) -> Spec:
    to_element(problem["value"], problem["x"].dtype.stored, "value")
    return Spec(problem["x"].shape, problem["x"].dtype)


@built_in_movement(
    _fill_rule, lambda problem: streamed(problem, 1, read_bytes=0), reads_nothing=True
)
def fill(x: Array, value: bool | int | float = 0) -> Any:
    """Set every element of `x` itself, or of `out` if that is given. `x` is not read.

    Args:
        x: The tensor to fill.
        value: A number that the dtype of `x` can hold.

    Returns:
        The tensor that is filled.
    """
    return value


def _concat_rule(problem: Problem) -> Spec:
    first, *_ = parts = problem["tensors"]
    axis = problem.axis(problem["dim"], first)
    if len({(p.dtype, len(p.shape), p.shape[:axis], p.shape[axis + 1 :]) for p in parts}) > 1:
        raise ValueError(
            f"expected one dtype, and shapes that differ only on {axis}, found {parts}"
        )
    length = sum(part.shape[axis] for part in parts)
    return Spec((*first.shape[:axis], length, *first.shape[axis + 1 :]), first.dtype)


def _concat_plan(problem: Problem) -> StagePlan:
    rows = math.prod(problem.outputs[0].shape[: problem["dim"]])
    return streamed(problem, 0, bursts=rows * len(problem.inputs), setups=len(problem.inputs))


@built_in_movement(_concat_rule, _concat_plan)
def concat(tensors: Sequence[Array], dim: int = 0) -> Any:
    """Join tensors along an axis.

    Args:
        tensors: A list or tuple of tensors of one dtype, whose shapes differ only on `dim`.
        dim: The axis to join along.

    Returns:
        The joined tensor.
    """
    return np.concatenate(tensors, dim)


def _transposed_layout(problem: Problem) -> Layout:
    x = problem["x"]
    order = range(len(x.shape))[::-1] if problem["perm"] is None else problem["perm"]
    return Layout.dense(x.shape).transpose(order)


def _transpose_plan(problem: Problem) -> StagePlan:
    x = problem["x"]
    layout = _transposed_layout(problem)
    block = problem.chip.dma_block_bytes
    item_bytes = x.dtype.stored_bytes
    row = max(layout.row, 1)
    if row > 1 or layout.contiguous:  # whole rows move, which DMA can do alone
        bursts = x.size / row * (1 if row * item_bytes % block == 0 else 8)
        return streamed(problem, 0, bursts=bursts, setups=8)
    unaligned = any(shape[-1] * item_bytes % block for shape in (x.shape, layout.shape))
    passes = (32 if unaligned else 16) * max(item_bytes // 4, 1)
    emulated = x.size if item_bytes == 1 else 0
    return streamed(
        problem, passes, emulated=emulated, unaligned=unaligned, setups=24 if unaligned else 8
    )


@built_in_movement(
    lambda problem: Spec(_transposed_layout(problem).shape, problem["x"].dtype), _transpose_plan
)
def transpose(x: Array, perm: tuple[int, ...] | None = None) -> Any:
    """Make a dense copy of `x` with its axes in another order.

    Args:
        x: The input tensor.
        perm: The axes of `x` in their new order. None reverses them.

    Returns:
        The copy. For a view, use `Tensor.transpose`.
    """
    return np.transpose(x, perm)


def _gather_operands(problem: Problem) -> tuple[Spec, Spec, int]:
    """Return the tensor that is indexed, the indices, and the axis that they index."""
    table, indices, *_ = problem.inputs
    if indices.dtype not in INDICES:
        raise ValueError(f"expected indices to be int32 or int64, found {indices}")
    return table, indices, problem.axis(problem.arguments.get("dim", 0), table)


def _gather_rule(problem: Problem) -> Spec:
    table, indices, axis = _gather_operands(problem)
    return Spec(table.shape[:axis] + indices.shape + table.shape[axis + 1 :], table.dtype)


def _gather_plan(problem: Problem) -> StagePlan:
    table, indices, axis = _gather_operands(problem)
    [out] = problem.outputs
    rows = out.size / max(math.prod(table.shape[axis + 1 :]), 1)
    read_bytes = min(table.nbytes, out.nbytes) + indices.nbytes
    return streamed(problem, 0, rows=rows, bursts=rows, read_bytes=read_bytes, setups=2)


def checked_indices(indices: Array, size: int, what: str = "indices") -> Array:
    if (wrong := indices[(indices < 0) | (indices >= size)]).size:
        raise IndexError(f"expected {what} from 0 to {size - 1}, found {wrong[0]}")
    return indices


@built_in_movement(_gather_rule, _gather_plan, selects={"x": along("indices")})
def gather(x: Array, indices: Array, dim: int = 0) -> Any:
    """Take the slices along `dim` that `indices` name, as `numpy.take` does.

    Args:
        x: The tensor to take from.
        indices: An int32 or int64 tensor. A negative or too large index fails the task.
        dim: The axis that is indexed.

    Returns:
        A tensor like `x`, with the axes of `indices` in the place of `dim`.
    """
    return np.take(x, checked_indices(indices, x.shape[dim]), dim)


@built_in_movement(_gather_rule, _gather_plan, selects={"weight": along("indices", 0)})
def embedding(weight: Array, indices: Array) -> Any:
    """Take the rows of `weight` that `indices` name.

    Args:
        weight: The table, with one row for each index.
        indices: An int32 or int64 tensor. A negative or too large index fails the task.

    Returns:
        A tensor of shape `indices.shape + weight.shape[1:]`.
    """
    return np.take(weight, checked_indices(indices, len(weight)), 0)


def _scatter_rule(problem: Problem) -> Spec:
    x, updates = problem["x"], problem["updates"]
    if Spec(updates.shape, updates.dtype) != (expected := _gather_rule(problem)):
        raise ValueError(f"expected updates to be {expected}, found {updates}")
    return Spec(x.shape, x.dtype)


@built_in_movement(
    _scatter_rule,
    lambda problem: _gather_plan(dataclasses.replace(problem, outputs=(problem["updates"],))),
    selects={"x": along("indices")},
    updates=("x",),
)
def scatter(x: Array, indices: Array, updates: Array, dim: int = 0) -> Any:
    """Replace the slices of `x` along `dim` that `indices` name, in place.

    Args:
        x: The tensor to write to.
        indices: An int32 or int64 tensor. A negative or too large index fails the task. If an index
            repeats, the last one wins here, and any of them may win on the chip.
        updates: A tensor like `x`, with the axes of `indices` in the place of `dim`.
        dim: The axis that is indexed.

    Returns:
        `x`.
    """
    x[(slice(None),) * (dim % x.ndim) + (checked_indices(indices, x.shape[dim]),)] = updates
    return x


def _gather_elements_rule(problem: Problem) -> Spec:
    table, indices, axis = _gather_operands(problem)
    sizes = enumerate(zip(indices.shape, table.shape, strict=False))
    if len(indices.shape) != len(table.shape) or any(a > b for at, (a, b) in sizes if at != axis):
        raise ValueError(
            f"expected indices to fit {table} on each axis but {axis}, found {indices}"
        )
    return Spec(indices.shape, table.dtype)


def _gather_elements_plan(problem: Problem) -> StagePlan:
    """On the last axis, the scalar unit picks each element. On other axes, the vector unit does."""
    table, indices, axis = _gather_operands(problem)
    [out] = problem.outputs
    by_scalars = math.prod(table.shape[axis + 1 :]) == 1
    read_bytes = min(table.nbytes, out.nbytes) + indices.nbytes
    return streamed(
        problem,
        0 if by_scalars else 300,
        emulated=12 * out.size if by_scalars else 0,
        read_bytes=read_bytes,
        setups=2,
    )


@built_in_movement(
    _gather_elements_rule, _gather_elements_plan, selects={"x": each_element("indices")}
)
def gather_elements(x: Array, indices: Array, dim: int = 0) -> Any:
    """Take one element for each index, as `torch.gather` does.

    For `dim=1`, `out[i, j] = x[i, indices[i, j]]`.

    Args:
        x: The tensor to take from.
        indices: An int32 or int64 tensor. A negative or too large index fails the task.
            It has as many axes as `x`, and is no larger than `x` on any axis but `dim`.
        dim: The axis that is indexed.

    Returns:
        A tensor with the shape of `indices` and the dtype of `x`.
    """
    kept = [slice(size) for size in indices.shape]
    kept[dim] = slice(None)
    return np.take_along_axis(x[tuple(kept)], checked_indices(indices, x.shape[dim]), dim)
