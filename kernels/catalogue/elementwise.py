"""The built-in element-wise operators."""

import math
from typing import Any, Literal

import numpy as np

from ...device.dtypes import Array, DataType
from ..definitions.arguments import Operand
from .declare import built_in_elementwise


@built_in_elementwise("promoted")
def add(x: Operand, y: Operand, *, alpha: int | float | None = None) -> Any:
    """Compute `x + alpha * y` for each element.

    Args:
        x: A tensor or a number.
        y: A tensor or a number. Tensors broadcast together.
        alpha: The factor of `y`. None means 1.

    Returns:
        A tensor of the operands' common dtype.
    """
    return x + (y if alpha in (None, 1) else alpha * y)


@built_in_elementwise("promoted")
def sub(x: Operand, y: Operand, *, alpha: int | float | None = None) -> Any:
    """Compute `x - alpha * y` for each element.

    Args:
        x: A tensor or a number.
        y: A tensor or a number. Tensors broadcast together.
        alpha: The factor of `y`. None means 1.

    Returns:
        A tensor of the operands' common dtype.
    """
    return x - (y if alpha in (None, 1) else alpha * y)


@built_in_elementwise("promoted")
def mul(x: Operand, y: Operand) -> Any:
    """Compute `x * y` for each element.

    Returns:
        A tensor of the operands' common dtype.
    """
    return x * y


@built_in_elementwise("float")
def div(x: Operand, y: Operand) -> Any:
    """Compute the true quotient `x / y` for each element.

    Returns:
        A tensor of the operands' common dtype. Integers give float32.
    """
    return x / y


@built_in_elementwise("promoted")
def maximum(x: Operand, y: Operand) -> Any:
    """Take the larger of `x` and `y` for each element.

    Returns:
        A tensor of the operands' common dtype.
    """
    return np.maximum(x, y)


@built_in_elementwise("promoted")
def minimum(x: Operand, y: Operand) -> Any:
    """Take the smaller of `x` and `y` for each element.

    Returns:
        A tensor of the operands' common dtype.
    """
    return np.minimum(x, y)


@built_in_elementwise("promoted")
def where(condition: Array, x: Operand, y: Operand) -> Any:
    """Take each element from `x` where `condition` is true, and from `y` elsewhere.

    Args:
        condition: A bool tensor.
        x: A tensor or a number.
        y: A tensor or a number. Tensors broadcast together.

    Returns:
        A tensor of the common dtype of `x` and `y`.
    """
    return np.where(condition, x, y)


@built_in_elementwise("promoted")
def copy(x: Array) -> Any:
    """Make a dense copy of `x`, or with `out`, copy `x` into any view.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    return x


@built_in_elementwise("promoted")
def cast(x: Array, dtype: DataType) -> Any:
    """Convert `x` to another dtype. A float becomes an integer by rounding towards zero.

    Args:
        x: The input tensor.
        dtype: The dtype of the result, as a `DataType`, a name or a numpy type.

    Returns:
        A tensor with the shape of `x`.
    """
    return x


@built_in_elementwise("promoted")
def abs(x: Array) -> Any:
    """Compute the absolute value of each element.

    Returns:
        A tensor with the shape of `x`.
    """
    return np.abs(x)


@built_in_elementwise("promoted")
def relu(x: Array) -> Any:
    """Compute `max(x, 0)` for each element.

    Returns:
        A tensor with the shape of `x`.
    """
    return np.maximum(x, 0)


@built_in_elementwise("float")
def exp(x: Array) -> Any:
    """Compute `e ** x` for each element.

    Returns:
        A tensor like `x`. Integers give float32.
    """
    return np.exp(x)


@built_in_elementwise("float")
def scaled_exp(x: Array, scale: float = 1, shift: float = 0, base: float = math.e) -> Any:
    """Compute `base ** (x * scale + shift)` for each element.

    Args:
        x: The input tensor.
        scale: The factor of `x`.
        shift: The number that is added after scaling.
        base: The base of the power, above 0.

    Returns:
        A tensor like `x`. Integers give float32.
    """
    return np.exp((x * scale + shift) * math.log(base))


@built_in_elementwise("float")
def log(x: Array) -> Any:
    """Compute the natural logarithm of each element.

    Returns:
        A tensor like `x`. Integers give float32.
    """
    return np.log(x)


@built_in_elementwise("float")
def sqrt(x: Array) -> Any:
    """Compute the square root of each element.

    Returns:
        A tensor like `x`. Integers give float32.
    """
    return np.sqrt(x)


@built_in_elementwise("float")
def rsqrt(x: Array) -> Any:
    """Compute `1 / sqrt(x)` for each element.

    Returns:
        A tensor like `x`. Integers give float32.
    """
    return np.reciprocal(np.sqrt(x))


@built_in_elementwise("float")
def sin(x: Array) -> Any:
    """Compute the sine of each element, which is an angle in radians.

    Returns:
        A tensor like `x`. Integers give float32.
    """
    return np.sin(x)


@built_in_elementwise("float")
def cos(x: Array) -> Any:
    """Compute the cosine of each element, which is an angle in radians.

    Returns:
        A tensor like `x`. Integers give float32.
    """
    return np.cos(x)


@built_in_elementwise("float")
def tanh(x: Array) -> Any:
    """Compute the hyperbolic tangent of each element.

    Returns:
        A tensor like `x`. Integers give float32.
    """
    return np.tanh(x)


@built_in_elementwise("float")
def sigmoid(x: Array) -> Any:
    """Compute `1 / (1 + exp(-x))` for each element.

    Returns:
        A tensor like `x`. Integers give float32.
    """
    return 1 / (1 + np.exp(-x))


@built_in_elementwise("float")
def silu(x: Array) -> Any:
    """Compute `x * sigmoid(x)` for each element.

    Returns:
        A tensor like `x`. Integers give float32.
    """
    return x / (1 + np.exp(-x))


@built_in_elementwise("float")
def mish(x: Array) -> Any:
    """Compute `x * tanh(log(1 + exp(x)))` for each element.

    Returns:
        A tensor like `x`. Integers give float32.
    """
    exp_x = np.exp(np.minimum(x, 20))
    product = exp_x * (exp_x + 2)
    return x * (product / (product + 2))


@built_in_elementwise("float")
def gelu(x: Array, approximate: Literal["none", "tanh", "sigmoid"] = "none") -> Any:
    """Multiply each element by the standard normal distribution function of that element.

    Args:
        x: The input tensor.
        approximate: "none" for the exact function, or the name of a usual approximation.

    Returns:
        A tensor like `x`. Integers give float32.
    """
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


@built_in_elementwise("bool")
def equal(x: Operand, y: Operand) -> Any:
    """Compute `x == y` for each element.

    Returns:
        A bool tensor.
    """
    return x == y


@built_in_elementwise("bool")
def not_equal(x: Operand, y: Operand) -> Any:
    """Compute `x != y` for each element.

    Returns:
        A bool tensor.
    """
    return x != y


@built_in_elementwise("bool")
def less(x: Operand, y: Operand) -> Any:
    """Compute `x < y` for each element.

    Returns:
        A bool tensor.
    """
    return x < y


@built_in_elementwise("bool")
def less_equal(x: Operand, y: Operand) -> Any:
    """Compute `x <= y` for each element.

    Returns:
        A bool tensor.
    """
    return x <= y


@built_in_elementwise("bool")
def greater(x: Operand, y: Operand) -> Any:
    """Compute `x > y` for each element.

    Returns:
        A bool tensor.
    """
    return x > y


@built_in_elementwise("bool")
def greater_equal(x: Operand, y: Operand) -> Any:
    """Compute `x >= y` for each element.

    Returns:
        A bool tensor.
    """
    return x >= y
