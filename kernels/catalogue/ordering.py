"""Operators that order or accumulate the elements along an axis."""

import math
from typing import Any

import numpy as np

from ...device.dtypes import Array, DataType
from ...device.stages import StagePlan
from ..definitions.problem import Problem
from ..definitions.spec import Spec, is_inexact
from ..definitions.vector_plan import vector_plan
from .declare import built_in

_PASSES_FOR_EACH_MERGE = 4
"""The vector unit sorts runs of 32 elements, and then merges four runs at a time."""


def _sort_rule(problem: Problem) -> tuple[Spec, Spec]:
    x = problem["x"]
    shape = list(x.shape)
    axis = problem.axis(problem["dim"], x)
    if not 0 <= (k := problem.arguments.get("k", shape[axis])) <= shape[axis]:
        raise ValueError(f"expected k from 0 to {shape[axis]}, found {k}")
    shape[axis] = k
    return Spec(tuple(shape), x.dtype), Spec(tuple(shape), DataType.INT64)


def sort_passes(length: int) -> float:
    return _PASSES_FOR_EACH_MERGE * (2 + math.log(max(length / 32, 1), 4))


def _sort_plan(problem: Problem) -> StagePlan:
    kept = problem.outputs[0].shape[problem["dim"]]
    return vector_plan(problem, sort_passes(kept), axis=problem["dim"])


def _order(x: Array, dim: int, descending: bool) -> Array:
    if not descending:
        return np.argsort(x, dim, "stable")
    from_end = np.argsort(np.flip(x, dim), dim, "stable")
    return np.asarray(x.shape[dim] - 1 - np.flip(from_end, dim))


@built_in(_sort_rule, _sort_plan)
def sort(x: Array, dim: int = -1, descending: bool = False) -> tuple[Array, Array]:
    """Sort along an axis. Equal elements keep their order, and NaN counts as the largest.

    Args:
        x: The input tensor.
        dim: The axis to sort along.
        descending: Whether the largest comes first.

    Returns:
        The sorted elements, and the int64 index of each in `x`.
    """
    order = _order(x, dim, descending)
    return np.take_along_axis(x, order, dim), order


@built_in(_sort_rule, _sort_plan)
def top_k(x: Array, k: int, dim: int = -1) -> tuple[Array, Array]:
    """Find the `k` largest elements along an axis, in falling order.

    Args:
        x: The input tensor.
        k: How many elements to keep.
        dim: The axis to choose along.

    Returns:
        Those elements, of which equal ones keep their order, and the int64 index of each in `x`.
    """
    order = np.take(_order(x, dim, descending=True), np.arange(k), dim)
    return np.take_along_axis(x, order, dim), order


def _cumsum_rule(problem: Problem) -> Spec:
    x = problem["x"]
    problem.axis(problem["dim"], x)
    return Spec(x.shape, x.dtype if is_inexact(x.dtype) else DataType.INT64)


def _cumsum_plan(problem: Problem) -> StagePlan:
    length = problem["x"].shape[problem["dim"]]
    return vector_plan(problem, 1 + math.log2(max(length, 1)), axis=problem["dim"])


@built_in(_cumsum_rule, _cumsum_plan)
def cumsum(x: Array, dim: int = -1) -> Any:
    """Compute the running sums along an axis.

    Args:
        x: The input tensor.
        dim: The axis to add along.

    Returns:
        A tensor with the shape and dtype of `x`. Integers and bools give int64.
    """
    return np.cumsum(x, dim, np.float64 if x.dtype == np.float32 else None)
