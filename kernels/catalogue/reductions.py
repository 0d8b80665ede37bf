"""Operators that work along axes: reductions, softmax, norms and what is built like them."""

import math
from typing import Any

import numpy as np

from ...device.dtypes import Array, DataType
from ...device.stages import StagePlan
from ..operators.operator import operator
from ..operators.problem import Problem, Spec, floats, is_inexact
from ..operators.vector_plan import along, streamed, vector_plan

Dims = int | tuple[int, ...] | None


def _axes(problem: Problem) -> list[int]:
    x, dims = problem["x"], problem.arguments.get("dims", problem.arguments.get("dim"))
    listed = range(len(x.shape)) if dims is None else dims if isinstance(dims, tuple) else (dims,)
    axes = sorted({problem.axis(dim, x) for dim in listed})
    if len(axes) < len(listed):
        raise ValueError(f"expected each axis once, found {dims}")
    return axes


def _reduced(problem: Problem, dtype: DataType, needs_elements: bool = False) -> Spec:
    x, axes, keep = problem["x"], _axes(problem), problem["keepdims"]
    if needs_elements and any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"expected elements to choose from, found {x}")
    sizes = [1 if at in axes else size for at, size in enumerate(x.shape) if keep or at not in axes]
    return Spec(tuple(sizes), dtype)


def _reducing(problem: Problem) -> StagePlan:
    x, axes = problem["x"], _axes(problem)
    if (length := math.prod(x.shape[axis] for axis in axes)) <= 1:
        return streamed(problem, 0)
    inner = math.prod(x.shape[axes[-1] + 1 :])
    scattered = length != math.prod(x.shape[axes[0] : axes[-1] + 1])
    setups = 16 + 40 * (inner > 1 or scattered)
    return along(problem, 2, length, inner, setups=setups, splits=True)


def _summed(problem: Problem) -> Spec:
    dtype = problem["x"].dtype
    return _reduced(problem, dtype if is_inexact(dtype) else DataType.INT64)


@operator(_summed, _reducing)
def reduce_sum(x: Array, dims: Dims = None, keepdims: bool = False) -> Any:
    """Integers add up in int64."""
    return np.sum(x, dims, _accumulator(x, dims), keepdims=keepdims)


@operator(lambda problem: _reduced(problem, floats(problem["x"])), _reducing)
def reduce_mean(x: Array, dims: Dims = None, keepdims: bool = False) -> Any:
    total = np.sum(x, dims, _accumulator(x, dims), keepdims=keepdims)
    return total / (x.size // max(total.size, 1))


def _accumulator(x: Array, dims: Dims) -> Any:
    # Along any axis but the last, numpy adds one by one, which loses more than the chip's trees.
    pairwise = x.flags.c_contiguous and dims in (None, -1, x.ndim - 1)
    return np.float64 if x.dtype == np.float32 and not pairwise else None


@operator(lambda problem: _reduced(problem, problem["x"].dtype, True), _reducing)
def reduce_max(x: Array, dims: Dims = None, keepdims: bool = False) -> Any:
    return np.max(x, dims, keepdims=keepdims)


@operator(lambda problem: _reduced(problem, DataType.INT64, True), _reducing)
def argmax(x: Array, dim: int | None = None, keepdims: bool = False) -> Any:
    """The first of the largest, as int64."""
    return np.argmax(x, dim, keepdims=keepdims)


def _like_x(problem: Problem) -> Spec:
    """Any weight and bias are as long as a row."""
    x = problem["x"]
    problem.axis(problem.arguments.get("dim", -1), x)
    floats(*problem.inputs)
    for name in ("weight", "bias", "residual"):
        expected = x.shape if name == "residual" else x.shape[-1:]
        if (given := problem.arguments.get(name)) and not _is_only(given.shape, expected, x):
            raise ValueError(f"expected {name} to have shape {expected}, found {given}")
    return Spec(x.shape, x.dtype)


def _is_only(shape: tuple[int, ...], expected: tuple[int, ...], x: Spec) -> bool:
    """Leading axes of one element do no harm."""
    return len(shape) <= len(x.shape) and shape == (1,) * (len(shape) - len(expected)) + expected


def softmax_of(x: Array, axis: int) -> Array:
    grown: Array = np.exp(x - np.max(x, axis, keepdims=True, initial=-np.inf))
    grown /= np.sum(grown, axis, keepdims=True)
    return grown


@operator(_like_x, lambda problem: vector_plan(problem, 9, axis=problem["dim"]))
def softmax(x: Array, dim: int = -1) -> Any:
    return softmax_of(x, dim)


def _normalized(x: Array, weight: Array | None, eps: float) -> Array:
    scaled: Array = x / np.sqrt(np.sum(x * x, -1, keepdims=True) / x.shape[-1] + eps)
    return scaled if weight is None else scaled * weight


@operator(_like_x, lambda problem: vector_plan(problem, 6, axis=-1))
def rms_norm(x: Array, weight: Array | None = None, eps: float = 1e-6) -> Any:
    """Over the last axis."""
    return _normalized(x, weight, eps)


@operator(lambda problem: (_like_x(problem),) * 2, lambda problem: vector_plan(problem, 7, axis=-1))
def add_rms_norm(
    x: Array, residual: Array, weight: Array | None = None, eps: float = 1e-6
) -> tuple[Array, Array]:
    """The `rms_norm` of `x + residual`, and that sum."""
    total = x + residual
    return _normalized(total, weight, eps), total


@operator(_like_x, lambda problem: vector_plan(problem, 10, axis=-1))
def layer_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Any:
    """Over the last axis."""
    scaled = _normalized(x - np.sum(x, -1, keepdims=True) / x.shape[-1], weight, eps)
    return scaled if bias is None else scaled + bias


def _quantized(problem: Problem) -> tuple[Spec, Spec]:
    shape = _like_x(problem).shape
    return Spec(shape, DataType.INT8), Spec(shape[:-1], DataType.FLOAT)


@operator(_quantized, lambda problem: vector_plan(problem, 7, axis=-1))
def dynamic_quant(x: Array) -> tuple[Array, Array]:
    """Each row as int8, and the float32 scale that restores it."""
    scale = np.max(np.abs(x), -1, keepdims=True, initial=0) / 127
    return np.rint(x / np.where(scale == 0, 1, scale)), scale[..., 0]


def _halved(problem: Problem) -> Spec:
    shape = list(_like_x(problem).shape)
    shape[problem["dim"]], odd = divmod(shape[problem["dim"]], 2)
    if odd:
        raise ValueError(f"expected an even size along {problem['dim']}, found {problem['x']}")
    return Spec(tuple(shape), problem["x"].dtype)


def _gating(problem: Problem) -> StagePlan:
    [out] = problem.outputs
    row = max(math.prod(out.shape[problem["dim"] :]), 1)
    return streamed(problem, 4, widens=True, rows=out.size / row)


@operator(_halved, _gating)
def swiglu(x: Array, dim: int = -1) -> Any:
    """`silu(a) * b`, where `a` and `b` are the halves of `x` along `dim`."""
    gate, value = np.split(x, 2, dim)
    return gate / (1 + np.exp(-gate)) * value
