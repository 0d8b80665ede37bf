"""The built-in element-wise operators."""

import functools
import math
from typing import Any, Literal

import numpy as np

from ...device.dtypes import Array, DataType
from ..operators.operator import Operand
from ..operators.pointwise import Elementwise, elementwise

_floating = functools.partial(Elementwise, result="float")
_comparison = functools.partial(Elementwise, result="bool")


@elementwise
def add(x: Operand, y: Operand, *, alpha: int | float | None = None) -> Any:
    """`x + alpha * y`."""
    return x + (y if alpha in (None, 1) else alpha * y)


@elementwise
def sub(x: Operand, y: Operand, *, alpha: int | float | None = None) -> Any:
    """`x - alpha * y`."""
    return x - (y if alpha in (None, 1) else alpha * y)


@elementwise
def mul(x: Operand, y: Operand) -> Any:
    return x * y


@_floating
def div(x: Operand, y: Operand) -> Any:
    return x / y


@elementwise
def maximum(x: Operand, y: Operand) -> Any:
    return np.maximum(x, y)


@elementwise
def minimum(x: Operand, y: Operand) -> Any:
    return np.minimum(x, y)


@elementwise
def where(condition: Array, x: Operand, y: Operand) -> Any:
    return np.where(condition, x, y)


@elementwise
def copy(x: Array) -> Any:
    """A dense copy, or with `out`, a copy into any view."""
    return x


@elementwise
def cast(x: Array, dtype: DataType) -> Any:
    """A float becomes an integer by rounding towards zero."""
    return x


@elementwise
def abs(x: Array) -> Any:
    return np.abs(x)


@elementwise
def relu(x: Array) -> Any:
    return np.maximum(x, 0)


@_floating
def exp(x: Array) -> Any:
    return np.exp(x)


@_floating
def scaled_exp(x: Array, scale: float = 1, shift: float = 0, base: float = math.e) -> Any:
    """`base ** (x * scale + shift)`."""
    return np.exp((x * scale + shift) * math.log(base))


@_floating
def log(x: Array) -> Any:
    return np.log(x)


@_floating
def sqrt(x: Array) -> Any:
    return np.sqrt(x)


@_floating
def rsqrt(x: Array) -> Any:
    return np.reciprocal(np.sqrt(x))


@_floating
def sin(x: Array) -> Any:
    return np.sin(x)


@_floating
def cos(x: Array) -> Any:
    return np.cos(x)


@_floating
def tanh(x: Array) -> Any:
    return np.tanh(x)


@_floating
def sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


@_floating
def silu(x: Array) -> Any:
    """`x * sigmoid(x)`."""
    return x / (1 + np.exp(-x))


@_floating
def mish(x: Array) -> Any:
    """`x * tanh(log(1 + exp(x)))`."""
    grown = np.exp(np.minimum(x, 20))
    product = grown * (grown + 2)
    return x * (product / (product + 2))


@_floating
def gelu(x: Array, approximate: Literal["none", "tanh", "sigmoid"] = "none") -> Any:
    """`x` times the normal distribution function of `x`, or one of its usual approximations."""
    if approximate == "sigmoid":
        return x / (1 + np.exp(x * -1.702))
    if approximate == "tanh":
        return x * (0.5 + 0.5 * np.tanh(x * (1 + 0.044715 * x * x) * math.sqrt(2 / math.pi)))
    # numpy has no erf. This is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7.
    t = np.reciprocal(1 + np.abs(x) * (0.3275911 / math.sqrt(2)))
    series = t * (1.061405429 / 2)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series += coefficient / 2
        series *= t
    tail = series * np.exp(x * x * -0.5)
    return x * np.where(x > 0, 1 - tail, tail)


@_comparison
def equal(x: Operand, y: Operand) -> Any:
    return x == y


@_comparison
def not_equal(x: Operand, y: Operand) -> Any:
    return x != y


@_comparison
def less(x: Operand, y: Operand) -> Any:
    return x < y


@_comparison
def less_equal(x: Operand, y: Operand) -> Any:
    return x <= y


@_comparison
def greater(x: Operand, y: Operand) -> Any:
    return x > y


@_comparison
def greater_equal(x: Operand, y: Operand) -> Any:
    return x >= y
