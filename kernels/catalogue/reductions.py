"""Operators that work along axes: reductions, softmax, norms, quantization and SwiGLU."""

import math
from typing import Any

import numpy as np

from ...device.dtypes import Array, DataType
from ...device.stages import StagePlan
from ..definitions.problem import Problem
from ..definitions.spec import Spec, is_inexact, require_floats
from ..definitions.vector_plan import axis_plan, streamed, vector_plan
from .declare import built_in

Dims = int | tuple[int, ...] | None


def _axes(problem: Problem) -> list[int]:
    x = problem["x"]
    dims = problem.arguments.get("dims", problem.arguments.get("dim"))
    listed = range(len(x.shape)) if dims is None else dims if isinstance(dims, tuple) else (dims,)
    axes = sorted({problem.axis(dim, x) for dim in listed})
    if len(axes) < len(listed):
        raise ValueError(f"expected each axis once, found {dims}")
    return axes


def _reduction_rule(problem: Problem, dtype: DataType, needs_elements: bool = False) -> Spec:
    x = problem["x"]
    axes = _axes(problem)
    keep = problem["keepdims"]
    if needs_elements and any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"expected elements to choose from, found {x}")
    sizes = [1 if at in axes else size for at, size in enumerate(x.shape) if keep or at not in axes]
    return Spec(tuple(sizes), dtype)


def _reduction_plan(problem: Problem) -> StagePlan:
    x = problem["x"]
    axes = _axes(problem)
    if (length := math.prod(x.shape[axis] for axis in axes)) <= 1:
        return streamed(problem, 0)
    inner = math.prod(x.shape[axes[-1] + 1 :])
    scattered = length != math.prod(x.shape[axes[0] : axes[-1] + 1])
    setups = 56 if inner > 1 or scattered else 16
    return axis_plan(problem, 2, length, inner, setups=setups, splits=True)


def _sum_rule(problem: Problem) -> Spec:
    dtype = problem["x"].dtype
    return _reduction_rule(problem, dtype if is_inexact(dtype) else DataType.INT64)


@built_in(_sum_rule, _reduction_plan)
def reduce_sum(x: Array, dims: Dims = None, keepdims: bool = False) -> Any:
    """Add up the elements along some axes.

    Args:
        x: The input tensor.
        dims: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        The sums, with the dtype of `x`. Integers and bools give int64.
    """
    return np.sum(x, dims, _accumulator_type(x, dims), keepdims=keepdims)


@built_in(lambda problem: _reduction_rule(problem, require_floats(problem["x"])), _reduction_plan)
def reduce_mean(x: Array, dims: Dims = None, keepdims: bool = False) -> Any:
    """Average the elements along some axes.

    Args:
        x: A float tensor.
        dims: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        The means, with the dtype of `x`.
    """
    total = np.sum(x, dims, _accumulator_type(x, dims), keepdims=keepdims)
    return total / (x.size // max(total.size, 1))


def _accumulator_type(x: Array, dims: Dims) -> Any:
    # Along any axis but the last, numpy adds one element at a time. In float32, that is less
    # accurate than the chip's tree of additions.
    pairwise = x.flags.c_contiguous and dims in (None, -1, x.ndim - 1)
    return np.float64 if x.dtype == np.float32 and not pairwise else None


@built_in(
    lambda problem: _reduction_rule(problem, problem["x"].dtype, needs_elements=True),
    _reduction_plan,
)
def reduce_max(x: Array, dims: Dims = None, keepdims: bool = False) -> Any:
    """Find the largest element along some axes, which must not be empty.

    Args:
        x: The input tensor.
        dims: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        The largest elements, with the dtype of `x`.
    """
    return np.max(x, dims, keepdims=keepdims)


@built_in(
    lambda problem: _reduction_rule(problem, DataType.INT64, needs_elements=True), _reduction_plan
)
def argmax(x: Array, dim: int | None = None, keepdims: bool = False) -> Any:
    """Find the index of the largest element along an axis. Among equals, the first wins.

    Args:
        x: The input tensor.
        dim: The axis to reduce, which must not be empty. None indexes the flattened tensor.
        keepdims: Whether each reduced axis stays, with size 1.

    Returns:
        The indices, as int64.
    """
    return np.argmax(x, dim, keepdims=keepdims)


def _like_x_rule(problem: Problem) -> Spec:
    """The output is like `x`. A weight or bias must match a row, and a residual must match `x`."""
    x = problem["x"]
    problem.axis(problem.arguments.get("dim", -1), x)
    require_floats(*problem.inputs)
    for name in ("weight", "bias", "residual"):
        expected = x.shape if name == "residual" else x.shape[-1:]
        if (given := problem.arguments.get(name)) and not _shape_matches(given.shape, expected, x):
            raise ValueError(f"expected {name} to have shape {expected}, found {given}")
    return Spec(x.shape, x.dtype)


def _shape_matches(shape: tuple[int, ...], expected: tuple[int, ...], x: Spec) -> bool:
    """Compare shapes, allowing extra leading axes of size 1 up to the rank of `x`."""
    return len(shape) <= len(x.shape) and shape == (1,) * (len(shape) - len(expected)) + expected


def softmax_of(x: Array, axis: int) -> Array:
    weights: Array = np.exp(x - np.max(x, axis, keepdims=True, initial=-np.inf))
    weights /= np.sum(weights, axis, keepdims=True)
    return weights


@built_in(_like_x_rule, lambda problem: vector_plan(problem, 9, axis=problem["dim"]))
def softmax(x: Array, dim: int = -1) -> Any:
    """Compute `exp(x) / sum(exp(x))` along an axis.

    Args:
        x: A float tensor.
        dim: The axis along which the results add up to 1.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    return softmax_of(x, dim)


def _normalized(x: Array, weight: Array | None, eps: float) -> Array:
    scaled: Array = x / np.sqrt(np.sum(x * x, -1, keepdims=True) / x.shape[-1] + eps)
    return scaled if weight is None else scaled * weight


@built_in(_like_x_rule, lambda problem: vector_plan(problem, 6, axis=-1))
def rms_norm(x: Array, weight: Array | None = None, eps: float = 1e-6) -> Any:
    """Divide `x` by its root mean square over the last axis.

    Args:
        x: A float tensor.
        weight: The factor of each element of a row.
        eps: The number that is added to the mean square, before the root.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    return _normalized(x, weight, eps)


@built_in(
    lambda problem: (_like_x_rule(problem),) * 2, lambda problem: vector_plan(problem, 7, axis=-1)
)
def add_rms_norm(
    x: Array, residual: Array, weight: Array | None = None, eps: float = 1e-6
) -> tuple[Array, Array]:
    """Compute `x + residual`, and the `rms_norm` of that sum.

    Args:
        x: A float tensor.
        residual: A float tensor with the shape of `x`.
        weight: The factor of each element of a row.
        eps: The number that is added to the mean square, before the root.

    Returns:
        The normalized sum and the plain sum, each with the shape and dtype of `x`.
    """
    total = x + residual
    return _normalized(total, weight, eps), total


@built_in(_like_x_rule, lambda problem: vector_plan(problem, 10, axis=-1))
def layer_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Any:
    """Normalize `x` over the last axis, to a mean of 0 and a variance of 1.

    Args:
        x: A float tensor.
        weight: The factor of each element of a row.
        bias: What is added to each element of a row, after `weight`.
        eps: The number that is added to the variance, before the root.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    scaled = _normalized(x - np.sum(x, -1, keepdims=True) / x.shape[-1], weight, eps)
    return scaled if bias is None else scaled + bias


def _dynamic_quant_rule(problem: Problem) -> tuple[Spec, Spec]:
    shape = _like_x_rule(problem).shape
    return Spec(shape, DataType.INT8), Spec(shape[:-1], DataType.FLOAT)


@built_in(_dynamic_quant_rule, lambda problem: vector_plan(problem, 7, axis=-1))
def dynamic_quant(x: Array) -> tuple[Array, Array]:
    """Quantize each row to int8, so that its largest magnitude becomes 127.

    Args:
        x: A float tensor. A row lies along its last axis.

    Returns:
        The int8 tensor, and for each row the float32 scale that restores it.
    """
    scale = np.max(np.abs(x), -1, keepdims=True, initial=0) / 127
    return np.rint(x / np.where(scale == 0, 1, scale)), scale[..., 0]


def _swiglu_rule(problem: Problem) -> Spec:
    shape = list(_like_x_rule(problem).shape)
    shape[problem["dim"]], odd = divmod(shape[problem["dim"]], 2)
    if odd:
        raise ValueError(f"expected an even size along {problem['dim']}, found {problem['x']}")
    return Spec(tuple(shape), problem["x"].dtype)


def _swiglu_plan(problem: Problem) -> StagePlan:
    [out] = problem.outputs
    row = max(math.prod(out.shape[problem["dim"] :]), 1)
    return streamed(problem, 4, widens=True, rows=out.size / row)


@built_in(_swiglu_rule, _swiglu_plan)
def swiglu(x: Array, dim: int = -1) -> Any:
    """Compute `silu(a) * b`, where `a` and `b` are the halves of `x` along an axis.

    Args:
        x: A float tensor.
        dim: The axis to split, which must have an even size.

    Returns:
        A tensor like `x`, with half the size on `dim`.
    """
    gate, value = np.split(x, 2, dim)
    return gate / (1 + np.exp(-gate)) * value
