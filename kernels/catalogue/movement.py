"""Operators that move elements and compute none."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...device.dtypes import Array
from ...device.layout import Layout
from ...device.stages import StagePlan
from ...scheduler.api.transfers import to_element
from ..operators.operator import mover
from ..operators.problem import INDICES, Problem, Spec
from ..operators.vector_plan import streamed


def _filled(problem: Problem) -> Spec:
    to_element(problem["value"], problem["x"].dtype.stored, "value")
    return Spec(problem["x"].shape, problem["x"].dtype)


@mover(_filled, lambda problem: streamed(problem, 1, read_bytes=0), reads="nothing")
def fill(x: Array, value: bool | int | float = 0) -> Any:
    """Sets every element of `x` itself, unless `out` is given. It does not read `x`."""
    return value


def _joined(problem: Problem) -> Spec:
    first, *_ = parts = problem["tensors"]
    axis = problem.axis(problem["dim"], first)
    if len({(p.dtype, len(p.shape), p.shape[:axis], p.shape[axis + 1 :]) for p in parts}) > 1:
        raise ValueError(
            f"expected one dtype, and shapes that differ only on {axis}, found {parts}"
        )
    length = sum(part.shape[axis] for part in parts)
    return Spec((*first.shape[:axis], length, *first.shape[axis + 1 :]), first.dtype)


def _joining(problem: Problem) -> StagePlan:
    rows = math.prod(problem.outputs[0].shape[: problem["dim"]])
    return streamed(problem, 0, bursts=rows * len(problem.inputs), setups=len(problem.inputs))


@mover(_joined, _joining)
def concat(tensors: Sequence[Array], dim: int = 0) -> Any:
    return np.concatenate(tensors, dim)


def _permuted(problem: Problem) -> Layout:
    x = problem["x"]
    order = range(len(x.shape))[::-1] if problem["perm"] is None else problem["perm"]
    return Layout.dense(x.shape).transpose(order)


def _permuting(problem: Problem) -> StagePlan:
    x, layout, block = problem["x"], _permuted(problem), problem.chip.dma_block_bytes
    item, row = x.dtype.stored_bytes, max(layout.row, 1)
    if row > 1 or layout.contiguous:  # whole rows move, which DMA can do alone
        bursts = x.size / row * (1 if row * item % block == 0 else 8)
        return streamed(problem, 0, bursts=bursts, setups=8)
    unaligned = any(shape[-1] * item % block for shape in (x.shape, layout.shape))
    passes, emulated = 16 * (1 + unaligned) * max(item // 4, 1), x.size * (item == 1)
    return streamed(
        problem, passes, emulated=emulated, unaligned=unaligned, setups=8 + 16 * unaligned
    )


@mover(lambda problem: Spec(_permuted(problem).shape, problem["x"].dtype), _permuting)
def transpose(x: Array, perm: tuple[int, ...] | None = None) -> Any:
    """A dense copy with the axes in this order, which by default reverses them."""
    return np.transpose(x, perm)


def _table(problem: Problem) -> tuple[Spec, Spec, int]:
    table, indices = problem.inputs
    if indices.dtype not in INDICES:
        raise ValueError(f"expected indices to be int32 or int64, found {indices}")
    return table, indices, problem.axis(problem.arguments.get("dim", 0), table)


def _gathered(problem: Problem) -> Spec:
    table, indices, axis = _table(problem)
    return Spec(table.shape[:axis] + indices.shape + table.shape[axis + 1 :], table.dtype)


def _gathering(problem: Problem) -> StagePlan:
    (table, indices, axis), [out] = _table(problem), problem.outputs
    rows = out.size / max(math.prod(table.shape[axis + 1 :]), 1)
    read_bytes = min(table.nbytes, out.nbytes) + indices.nbytes
    return streamed(problem, 0, rows=rows, bursts=rows, read_bytes=read_bytes, setups=2)


def _in_range(indices: Array, size: int) -> Array:
    if (wrong := indices[(indices < 0) | (indices >= size)]).size:
        raise IndexError(f"expected indices from 0 to {size - 1}, found {wrong[0]}")
    return indices


@mover(_gathered, _gathering, reads="indexed")
def gather(x: Array, indices: Array, dim: int = 0) -> Any:
    """The slices along `dim` that `indices` name, as `numpy.take` gives them."""
    return np.take(x, _in_range(indices, x.shape[dim]), dim)


@mover(_gathered, _gathering, reads="indexed")
def embedding(weight: Array, indices: Array) -> Any:
    """The rows of `weight` that `indices` name."""
    return np.take(weight, _in_range(indices, len(weight)), 0)


def _picked(problem: Problem) -> Spec:
    table, indices, axis = _table(problem)
    sizes = enumerate(zip(indices.shape, table.shape, strict=False))
    if len(indices.shape) != len(table.shape) or any(a > b for at, (a, b) in sizes if at != axis):
        raise ValueError(
            f"expected indices to fit {table} on each axis but {axis}, found {indices}"
        )
    return Spec(indices.shape, table.dtype)


def _picking(problem: Problem) -> StagePlan:
    """Along the last axis the scalar unit picks each element, and along others a vector does."""
    (table, indices, axis), [out] = _table(problem), problem.outputs
    by_scalars = math.prod(table.shape[axis + 1 :]) == 1
    read_bytes = min(table.nbytes, out.nbytes) + indices.nbytes
    return streamed(
        problem,
        0 if by_scalars else 300,
        emulated=12 * out.size * by_scalars,
        read_bytes=read_bytes,
        setups=2,
    )


@mover(_picked, _picking, reads="indexed")
def gather_elements(x: Array, indices: Array, dim: int = 0) -> Any:
    """As `torch.gather`: for `dim=1`, `out[i, j] = x[i, indices[i, j]]`."""
    kept = [slice(size) for size in indices.shape]
    kept[dim] = slice(None)
    return np.take_along_axis(x[tuple(kept)], _in_range(indices, x.shape[dim]), dim)
