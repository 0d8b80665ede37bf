# Written by `python -m npuloop.tools.ops_stub` from the operators here. Do not edit it by hand.
# Each class narrows the `*args` of `Operator` on purpose.
# mypy: disable-error-code="override"
# pyright: reportIncompatibleMethodOverride=false
# fmt: off

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import numpy

from ...device.dtypes import DataType
from ...scheduler.api.stream import Stream
from ...scheduler.api.tensor import Tensor
from ..definitions.problem import Tiling
from ..operators.named import named
from ..operators.operator import Operator, Plan

__all__ = [
    "Tiling",
    "abs",
    "add",
    "add_rms_norm",
    "argmax",
    "attention",
    "batch_matmul",
    "cast",
    "concat",
    "copy",
    "cos",
    "cumsum",
    "div",
    "dynamic_quant",
    "embedding",
    "equal",
    "exp",
    "fill",
    "gather",
    "gather_elements",
    "gelu",
    "greater",
    "greater_equal",
    "grouped_matmul",
    "layer_norm",
    "less",
    "less_equal",
    "log",
    "matmul",
    "matmul_nz",
    "maximum",
    "minimum",
    "mish",
    "mul",
    "named",
    "not_equal",
    "paged_attention",
    "permute_tokens",
    "quant_matmul",
    "reduce_max",
    "reduce_mean",
    "reduce_sum",
    "relu",
    "rms_norm",
    "rotary_embedding",
    "rsqrt",
    "scaled_exp",
    "scatter",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "sort",
    "sqrt",
    "sub",
    "swiglu",
    "tanh",
    "top_k",
    "transpose",
    "unpermute_tokens",
    "varlen_attention",
    "where",
    "write_paged_cache",
]

_T = TypeVar("_T")

def _instance_of(kind: type[_T]) -> Callable[[Callable[..., Any]], _T]: ...

class _abs(Operator[Tensor]):
    def __call__(
        self, x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute the absolute value of each element."""
    def plan(
        self, x: Tensor, *, out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `abs`, and return its `Plan`."""

@_instance_of(_abs)
def abs(
    x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    abs(
        x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute the absolute value of each element.

    Args:
        x: The input tensor.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor with the shape of `x`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _add(Operator[Tensor]):
    def __call__(
        self, x: Tensor | float, y: Tensor | float, *, alpha: int | float | None = None,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `x + alpha * y` for each element."""
    def plan(
        self, x: Tensor | float, y: Tensor | float, *, alpha: int | float | None = None,
        out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `add`, and return its `Plan`."""

@_instance_of(_add)
def add(
    x: Tensor | float, y: Tensor | float, *, alpha: int | float | None = None,
    out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    add(
        x: Tensor | float, y: Tensor | float, *, alpha: int | float | None = None,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `x + alpha * y` for each element.

    Args:
        x: A tensor or a number.
        y: A tensor or a number. Tensors broadcast together.
        alpha: The factor of `y`. None means 1.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor of the operands' common dtype.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _add_rms_norm(Operator[tuple[Tensor, Tensor]]):
    def __call__(
        self, x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-06, *,
        out: Tensor | Sequence[Tensor] | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Compute `x + residual`, and the `rms_norm` of that sum."""
    def plan(
        self, x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-06, *,
        out: Tensor | Sequence[Tensor] | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `add_rms_norm`, and return its `Plan`."""

@_instance_of(_add_rms_norm)
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-06, *,
    out: Tensor | Sequence[Tensor] | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> tuple[Tensor, Tensor]:
    """```python
    add_rms_norm(
        x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-06, *,
        out: Tensor | Sequence[Tensor] | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> tuple[Tensor, Tensor]
    ```

    Compute `x + residual`, and the `rms_norm` of that sum.

    Args:
        x: A float tensor.
        residual: A float tensor with the shape of `x`.
        weight: The factor of each element of a row.
        eps: The number that is added to the mean square, before the root.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        The normalized sum and the plain sum, each with the shape and dtype of `x`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _argmax(Operator[Tensor]):
    def __call__(
        self, x: Tensor, dim: int | None = None, keepdims: bool = False, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Find the index of the largest element along an axis. Among equals, the first wins."""
    def plan(
        self, x: Tensor, dim: int | None = None, keepdims: bool = False, *,
        out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `argmax`, and return its `Plan`."""

@_instance_of(_argmax)
def argmax(
    x: Tensor, dim: int | None = None, keepdims: bool = False, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    argmax(
        x: Tensor, dim: int | None = None, keepdims: bool = False, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Find the index of the largest element along an axis. Among equals, the first wins.

    Args:
        x: The input tensor.
        dim: The axis to reduce, which must not be empty. None indexes the flattened tensor.
        keepdims: Whether each reduced axis stays, with size 1.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        The indices, as int64.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _attention(Operator[Tensor]):
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool = False, scale: float | None = None,
        layout: Literal['BSND', 'BNSD'] = 'BSND', mask: Tensor | None = None, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute scaled dot-product attention: `softmax(q @ k.T * scale) @ v` for each head."""
    def plan(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool = False, scale: float | None = None,
        layout: Literal['BSND', 'BNSD'] = 'BSND', mask: Tensor | None = None, *,
        out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `attention`, and return its `Plan`."""

@_instance_of(_attention)
def attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, scale: float | None = None,
    layout: Literal['BSND', 'BNSD'] = 'BSND', mask: Tensor | None = None, *,
    out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    attention(
        q: Tensor, k: Tensor, v: Tensor, causal: bool = False, scale: float | None = None,
        layout: Literal['BSND', 'BNSD'] = 'BSND', mask: Tensor | None = None, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute scaled dot-product attention: `softmax(q @ k.T * scale) @ v` for each head.

    Args:
        q: The queries, with four axes in the order of `layout`.
        k: The keys. They may have fewer heads than `q`, each shared by a group of its heads.
        v: The values, with the batch, sequence and heads of `k`.
        causal: If true, the last query sees every key, and each earlier one sees one fewer.
        scale: The factor of the scores. None means `1 / sqrt(width of a head)`.
        layout: The order of the axes: batch (B), sequence (S), heads (N) and head width (D).
        mask: It broadcasts to [batch, heads, queries, keys], and may have more queries and keys. A
            bool that is true hides a key, and a float is added to the score. A query that sees no
            key gives zeros.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor like `q`, but with the head width of `v`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _batch_matmul(Operator[Tensor]):
    def __call__(
        self, a: Tensor, b: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute the `matmul` of two batches of matrices, each with three axes or more."""
    def plan(
        self, a: Tensor, b: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `batch_matmul`, and return its `Plan`."""

@_instance_of(_batch_matmul)
def batch_matmul(
    a: Tensor, b: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    batch_matmul(
        a: Tensor, b: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute the `matmul` of two batches of matrices, each with three axes or more.

    Args:
        a: The left operand, of shape [..., m, k].
        b: The right operand, of shape [..., k, n], with the dtype of `a`.
        bias: A tensor that is added to the product, and broadcasts to its shape.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        The product, of shape [..., m, n], with the dtype of `a`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _cast(Operator[Tensor]):
    def __call__(
        self, x: Tensor, dtype: DataType | numpy.dtype[Any] | type | str | int, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Convert `x` to another dtype. A float becomes an integer by rounding towards zero."""
    def plan(
        self, x: Tensor, dtype: DataType | numpy.dtype[Any] | type | str | int, *,
        out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `cast`, and return its `Plan`."""

@_instance_of(_cast)
def cast(
    x: Tensor, dtype: DataType | numpy.dtype[Any] | type | str | int, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    cast(
        x: Tensor, dtype: DataType | numpy.dtype[Any] | type | str | int, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Convert `x` to another dtype. A float becomes an integer by rounding towards zero.

    Args:
        x: The input tensor.
        dtype: The dtype of the result, as a `DataType`, a name or a numpy type.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor with the shape of `x`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _concat(Operator[Tensor]):
    def __call__(
        self, tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Join tensors along an axis."""
    def plan(
        self, tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `concat`, and return its `Plan`."""

@_instance_of(_concat)
def concat(
    tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    concat(
        tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Join tensors along an axis.

    Args:
        tensors: A list or tuple of tensors of one dtype, whose shapes differ only on `dim`.
        dim: The axis to join along.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        The joined tensor.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _copy(Operator[Tensor]):
    def __call__(
        self, x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Make a dense copy of `x`, or with `out`, copy `x` into any view."""
    def plan(
        self, x: Tensor, *, out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `copy`, and return its `Plan`."""

@_instance_of(_copy)
def copy(
    x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    copy(
        x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Make a dense copy of `x`, or with `out`, copy `x` into any view.

    Args:
        x: The input tensor.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor with the shape and dtype of `x`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _cos(Operator[Tensor]):
    def __call__(
        self, x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute the cosine of each element, which is an angle in radians."""
    def plan(
        self, x: Tensor, *, out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `cos`, and return its `Plan`."""

@_instance_of(_cos)
def cos(
    x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    cos(
        x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute the cosine of each element, which is an angle in radians.

    Args:
        x: The input tensor.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor like `x`. Integers give float32.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _cumsum(Operator[Tensor]):
    def __call__(
        self, x: Tensor, dim: int = -1, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute the running sums along an axis."""
    def plan(
        self, x: Tensor, dim: int = -1, *, out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `cumsum`, and return its `Plan`."""

@_instance_of(_cumsum)
def cumsum(
    x: Tensor, dim: int = -1, *, out: Tensor | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    cumsum(
        x: Tensor, dim: int = -1, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute the running sums along an axis.

    Args:
        x: The input tensor.
        dim: The axis to add along.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor with the shape and dtype of `x`. Integers and bools give int64.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _div(Operator[Tensor]):
    def __call__(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute the true quotient `x / y` for each element."""
    def plan(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `div`, and return its `Plan`."""

@_instance_of(_div)
def div(
    x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    div(
        x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute the true quotient `x / y` for each element.

    Args:
        x: A tensor or a number. Tensors broadcast together.
        y: A tensor or a number. Tensors broadcast together.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor of the operands' common dtype. Integers give float32.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _dynamic_quant(Operator[tuple[Tensor, Tensor]]):
    def __call__(
        self, x: Tensor, *, out: Tensor | Sequence[Tensor] | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Quantize each row to int8, so that its largest magnitude becomes 127."""
    def plan(
        self, x: Tensor, *, out: Tensor | Sequence[Tensor] | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `dynamic_quant`, and return its `Plan`."""

@_instance_of(_dynamic_quant)
def dynamic_quant(
    x: Tensor, *, out: Tensor | Sequence[Tensor] | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> tuple[Tensor, Tensor]:
    """```python
    dynamic_quant(
        x: Tensor, *, out: Tensor | Sequence[Tensor] | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> tuple[Tensor, Tensor]
    ```

    Quantize each row to int8, so that its largest magnitude becomes 127.

    Args:
        x: A float tensor. A row lies along its last axis.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        The int8 tensor, and for each row the float32 scale that restores it.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _embedding(Operator[Tensor]):
    def __call__(
        self, weight: Tensor, indices: Tensor, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Take the rows of `weight` that `indices` name."""
    def plan(
        self, weight: Tensor, indices: Tensor, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `embedding`, and return its `Plan`."""

@_instance_of(_embedding)
def embedding(
    weight: Tensor, indices: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    embedding(
        weight: Tensor, indices: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Take the rows of `weight` that `indices` name.

    Args:
        weight: The table, with one row for each index.
        indices: An int32 or int64 tensor. A negative or too large index fails the task.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor of shape `indices.shape + weight.shape[1:]`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _equal(Operator[Tensor]):
    def __call__(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `x == y` for each element."""
    def plan(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `equal`, and return its `Plan`."""

@_instance_of(_equal)
def equal(
    x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    equal(
        x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `x == y` for each element.

    Args:
        x: A tensor or a number. Tensors broadcast together.
        y: A tensor or a number. Tensors broadcast together.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A bool tensor.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _exp(Operator[Tensor]):
    def __call__(
        self, x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `e ** x` for each element."""
    def plan(
        self, x: Tensor, *, out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `exp`, and return its `Plan`."""

@_instance_of(_exp)
def exp(
    x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    exp(
        x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `e ** x` for each element.

    Args:
        x: The input tensor.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor like `x`. Integers give float32.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _fill(Operator[Tensor]):
    def __call__(
        self, x: Tensor, value: bool | int | float = 0, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Set every element of `x` itself, or of `out` if that is given. `x` is not read."""
    def plan(
        self, x: Tensor, value: bool | int | float = 0, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `fill`, and return its `Plan`."""

@_instance_of(_fill)
def fill(
    x: Tensor, value: bool | int | float = 0, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    fill(
        x: Tensor, value: bool | int | float = 0, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Set every element of `x` itself, or of `out` if that is given. `x` is not read.

    Args:
        x: The tensor to fill.
        value: A number that the dtype of `x` can hold.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        The tensor that is filled.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _gather(Operator[Tensor]):
    def __call__(
        self, x: Tensor, indices: Tensor, dim: int = 0, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Take the slices along `dim` that `indices` name, as `numpy.take` does."""
    def plan(
        self, x: Tensor, indices: Tensor, dim: int = 0, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `gather`, and return its `Plan`."""

@_instance_of(_gather)
def gather(
    x: Tensor, indices: Tensor, dim: int = 0, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    gather(
        x: Tensor, indices: Tensor, dim: int = 0, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Take the slices along `dim` that `indices` name, as `numpy.take` does.

    Args:
        x: The tensor to take from.
        indices: An int32 or int64 tensor. A negative or too large index fails the task.
        dim: The axis that is indexed.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor like `x`, with the axes of `indices` in the place of `dim`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _gather_elements(Operator[Tensor]):
    def __call__(
        self, x: Tensor, indices: Tensor, dim: int = 0, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Take one element for each index, as `torch.gather` does."""
    def plan(
        self, x: Tensor, indices: Tensor, dim: int = 0, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `gather_elements`, and return its `Plan`."""

@_instance_of(_gather_elements)
def gather_elements(
    x: Tensor, indices: Tensor, dim: int = 0, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    gather_elements(
        x: Tensor, indices: Tensor, dim: int = 0, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Take one element for each index, as `torch.gather` does.

    For `dim=1`, `out[i, j] = x[i, indices[i, j]]`.

    Args:
        x: The tensor to take from.
        indices: An int32 or int64 tensor. A negative or too large index fails the task.
            It has as many axes as `x`, and is no larger than `x` on any axis but `dim`.
        dim: The axis that is indexed.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor with the shape of `indices` and the dtype of `x`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _gelu(Operator[Tensor]):
    def __call__(
        self, x: Tensor, approximate: Literal['none', 'tanh', 'sigmoid'] = 'none', *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Multiply each element by the standard normal distribution function of that element."""
    def plan(
        self, x: Tensor, approximate: Literal['none', 'tanh', 'sigmoid'] = 'none', *,
        out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `gelu`, and return its `Plan`."""

@_instance_of(_gelu)
def gelu(
    x: Tensor, approximate: Literal['none', 'tanh', 'sigmoid'] = 'none', *,
    out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    gelu(
        x: Tensor, approximate: Literal['none', 'tanh', 'sigmoid'] = 'none', *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Multiply each element by the standard normal distribution function of that element.

    Args:
        x: The input tensor.
        approximate: "none" for the exact function, or the name of a usual approximation.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor like `x`. Integers give float32.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _greater(Operator[Tensor]):
    def __call__(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `x > y` for each element."""
    def plan(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `greater`, and return its `Plan`."""

@_instance_of(_greater)
def greater(
    x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    greater(
        x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `x > y` for each element.

    Args:
        x: A tensor or a number. Tensors broadcast together.
        y: A tensor or a number. Tensors broadcast together.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A bool tensor.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _greater_equal(Operator[Tensor]):
    def __call__(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `x >= y` for each element."""
    def plan(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `greater_equal`, and return its `Plan`."""

@_instance_of(_greater_equal)
def greater_equal(
    x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    greater_equal(
        x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `x >= y` for each element.

    Args:
        x: A tensor or a number. Tensors broadcast together.
        y: A tensor or a number. Tensors broadcast together.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A bool tensor.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _grouped_matmul(Operator[Tensor]):
    def __call__(
        self, x: Tensor, weight: Tensor, group_sizes: Tensor, bias: Tensor | None = None, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Multiply each group of neighbouring rows by a matrix of its own."""
    def plan(
        self, x: Tensor, weight: Tensor, group_sizes: Tensor, bias: Tensor | None = None, *,
        out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `grouped_matmul`, and return its `Plan`."""

@_instance_of(_grouped_matmul)
def grouped_matmul(
    x: Tensor, weight: Tensor, group_sizes: Tensor, bias: Tensor | None = None, *,
    out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    grouped_matmul(
        x: Tensor, weight: Tensor, group_sizes: Tensor, bias: Tensor | None = None, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Multiply each group of neighbouring rows by a matrix of its own.

    Args:
        x: A float matrix of shape [rows, k].
        weight: A matrix for each group, of shape [groups, k, n].
        group_sizes: The rows in each group. Sizes that exceed `x` fail the task.
        bias: What is added to each row of a group, of shape [groups, n].
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        The product, of shape [rows, n]. Rows after the last group are zero.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _layer_norm(Operator[Tensor]):
    def __call__(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None,
        eps: float = 1e-05, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Normalize `x` over the last axis, to a mean of 0 and a variance of 1."""
    def plan(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None,
        eps: float = 1e-05, *, out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `layer_norm`, and return its `Plan`."""

@_instance_of(_layer_norm)
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-05, *,
    out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    layer_norm(
        x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-05, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Normalize `x` over the last axis, to a mean of 0 and a variance of 1.

    Args:
        x: A float tensor.
        weight: The factor of each element of a row.
        bias: What is added to each element of a row, after `weight`.
        eps: The number that is added to the variance, before the root.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor with the shape and dtype of `x`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _less(Operator[Tensor]):
    def __call__(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `x < y` for each element."""
    def plan(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `less`, and return its `Plan`."""

@_instance_of(_less)
def less(
    x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    less(
        x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `x < y` for each element.

    Args:
        x: A tensor or a number. Tensors broadcast together.
        y: A tensor or a number. Tensors broadcast together.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A bool tensor.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _less_equal(Operator[Tensor]):
    def __call__(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `x <= y` for each element."""
    def plan(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `less_equal`, and return its `Plan`."""

@_instance_of(_less_equal)
def less_equal(
    x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    less_equal(
        x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `x <= y` for each element.

    Args:
        x: A tensor or a number. Tensors broadcast together.
        y: A tensor or a number. Tensors broadcast together.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A bool tensor.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _log(Operator[Tensor]):
    def __call__(
        self, x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute the natural logarithm of each element."""
    def plan(
        self, x: Tensor, *, out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `log`, and return its `Plan`."""

@_instance_of(_log)
def log(
    x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    log(
        x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute the natural logarithm of each element.

    Args:
        x: The input tensor.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor like `x`. Integers give float32.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _matmul(Operator[Tensor]):
    def __call__(
        self, a: Tensor, b: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `a @ b + bias`, with the rules of `numpy.matmul` for vectors and batches."""
    def plan(
        self, a: Tensor, b: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `matmul`, and return its `Plan`."""

@_instance_of(_matmul)
def matmul(
    a: Tensor, b: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    matmul(
        a: Tensor, b: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `a @ b + bias`, with the rules of `numpy.matmul` for vectors and batches.

    For a transposed operand, pass its view, such as `b.T`.

    Args:
        a: The left operand, of shape [..., m, k].
        b: The right operand, of shape [..., k, n], with the dtype of `a`.
        bias: A tensor that is added to the product, and broadcasts to its shape.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        The product, of shape [..., m, n], with the dtype of `a`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _matmul_nz(Operator[Tensor]):
    def __call__(
        self, a: Tensor, b: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute a `matmul`, timed for operands in the cube's own format, FRACTAL_NZ."""
    def plan(
        self, a: Tensor, b: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `matmul_nz`, and return its `Plan`."""

@_instance_of(_matmul_nz)
def matmul_nz(
    a: Tensor, b: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    matmul_nz(
        a: Tensor, b: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute a `matmul`, timed for operands in the cube's own format, FRACTAL_NZ.

    The shapes are the logical ones.

    Args:
        a: The left operand, of shape [..., m, k].
        b: The right operand, of shape [..., k, n], with the dtype of `a`.
        bias: A tensor that is added to the product, and broadcasts to its shape.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        The product, of shape [..., m, n], with the dtype of `a`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _maximum(Operator[Tensor]):
    def __call__(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Take the larger of `x` and `y` for each element."""
    def plan(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `maximum`, and return its `Plan`."""

@_instance_of(_maximum)
def maximum(
    x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    maximum(
        x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Take the larger of `x` and `y` for each element.

    Args:
        x: A tensor or a number. Tensors broadcast together.
        y: A tensor or a number. Tensors broadcast together.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor of the operands' common dtype.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _minimum(Operator[Tensor]):
    def __call__(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Take the smaller of `x` and `y` for each element."""
    def plan(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `minimum`, and return its `Plan`."""

@_instance_of(_minimum)
def minimum(
    x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    minimum(
        x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Take the smaller of `x` and `y` for each element.

    Args:
        x: A tensor or a number. Tensors broadcast together.
        y: A tensor or a number. Tensors broadcast together.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor of the operands' common dtype.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _mish(Operator[Tensor]):
    def __call__(
        self, x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `x * tanh(log(1 + exp(x)))` for each element."""
    def plan(
        self, x: Tensor, *, out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `mish`, and return its `Plan`."""

@_instance_of(_mish)
def mish(
    x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    mish(
        x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `x * tanh(log(1 + exp(x)))` for each element.

    Args:
        x: The input tensor.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor like `x`. Integers give float32.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _mul(Operator[Tensor]):
    def __call__(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `x * y` for each element."""
    def plan(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `mul`, and return its `Plan`."""

@_instance_of(_mul)
def mul(
    x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    mul(
        x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `x * y` for each element.

    Args:
        x: A tensor or a number. Tensors broadcast together.
        y: A tensor or a number. Tensors broadcast together.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor of the operands' common dtype.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _not_equal(Operator[Tensor]):
    def __call__(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `x != y` for each element."""
    def plan(
        self, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `not_equal`, and return its `Plan`."""

@_instance_of(_not_equal)
def not_equal(
    x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    not_equal(
        x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `x != y` for each element.

    Args:
        x: A tensor or a number. Tensors broadcast together.
        y: A tensor or a number. Tensors broadcast together.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A bool tensor.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _paged_attention(Operator[Tensor]):
    def __call__(
        self, q: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor,
        lengths: Sequence[int], query_lengths: Sequence[int] | None = None, causal: bool = True,
        scale: float | None = None, mask: Tensor | None = None, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `attention` for sequences whose keys and values are in a paged cache."""
    def plan(
        self, q: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor,
        lengths: Sequence[int], query_lengths: Sequence[int] | None = None, causal: bool = True,
        scale: float | None = None, mask: Tensor | None = None, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `paged_attention`, and return its `Plan`."""

@_instance_of(_paged_attention)
def paged_attention(
    q: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, lengths: Sequence[int],
    query_lengths: Sequence[int] | None = None, causal: bool = True, scale: float | None = None,
    mask: Tensor | None = None, *, out: Tensor | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    paged_attention(
        q: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor,
        lengths: Sequence[int], query_lengths: Sequence[int] | None = None, causal: bool = True,
        scale: float | None = None, mask: Tensor | None = None, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `attention` for sequences whose keys and values are in a paged cache.

    Args:
        q: The queries of all the sequences, of shape [tokens, heads, width].
        key_cache: The keys, of shape [blocks, block size, heads, width]. It may have fewer heads.
        value_cache: The values, likewise.
        block_table: A row for each sequence, which names its blocks in order.
        lengths: The number of cached tokens in each sequence. As on the chip, these are numbers on
            the host, so a graph needs an update when they change.
        query_lengths: The number of queries in each sequence. None means one each, as in decoding.
        causal: If true, a sequence's last query sees all its keys, and each earlier one fewer.
        scale: The factor of the scores. None means `1 / sqrt(width)`.
        mask: As for `attention`. Each sequence takes the top left corner.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor like `q`, but with the width of the values. Rows after the last sequence are zero.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _permute_tokens(Operator[tuple[Tensor, Tensor, Tensor]]):
    def __call__(
        self, x: Tensor, experts: Tensor, count: int, *,
        out: Tensor | Sequence[Tensor] | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Copy each token once for each of its experts, so that an expert's rows lie together."""
    def plan(
        self, x: Tensor, experts: Tensor, count: int, *,
        out: Tensor | Sequence[Tensor] | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `permute_tokens`, and return its `Plan`."""

@_instance_of(_permute_tokens)
def permute_tokens(
    x: Tensor, experts: Tensor, count: int, *, out: Tensor | Sequence[Tensor] | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """```python
    permute_tokens(
        x: Tensor, experts: Tensor, count: int, *, out: Tensor | Sequence[Tensor] | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]
    ```

    Copy each token once for each of its experts, so that an expert's rows lie together.

    Args:
        x: The tokens, of shape [tokens, width].
        experts: The experts that each token goes to, of shape [tokens, k].
        count: How many experts there are. An expert outside that range fails the task.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        The rows; the int32 row of each entry of `experts`; and the int64 size of each group.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _quant_matmul(Operator[Tensor]):
    def __call__(
        self, a: Tensor, b: Tensor, scale: Tensor, pertoken_scale: Tensor | None = None,
        bias: Tensor | None = None,
        dtype: DataType | numpy.dtype[Any] | type | str | int = DataType.FLOAT16, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `a @ b` in int8, and scale the product by column and by row."""
    def plan(
        self, a: Tensor, b: Tensor, scale: Tensor, pertoken_scale: Tensor | None = None,
        bias: Tensor | None = None,
        dtype: DataType | numpy.dtype[Any] | type | str | int = DataType.FLOAT16, *,
        out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `quant_matmul`, and return its `Plan`."""

@_instance_of(_quant_matmul)
def quant_matmul(
    a: Tensor, b: Tensor, scale: Tensor, pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    dtype: DataType | numpy.dtype[Any] | type | str | int = DataType.FLOAT16, *,
    out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    quant_matmul(
        a: Tensor, b: Tensor, scale: Tensor, pertoken_scale: Tensor | None = None,
        bias: Tensor | None = None,
        dtype: DataType | numpy.dtype[Any] | type | str | int = DataType.FLOAT16, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `a @ b` in int8, and scale the product by column and by row.

    Args:
        a: The left operand, int8 of shape [..., m, k].
        b: The right operand, int8 of shape [..., k, n].
        scale: The factor of each column.
        pertoken_scale: The factor of each row.
        bias: An integer tensor that is added before the scaling, or a float one after it.
        dtype: The dtype of the result: float16, bfloat16, float32, int32 or int8.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        The scaled product, of shape [..., m, n]. An integer result is rounded and saturated.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _reduce_max(Operator[Tensor]):
    def __call__(
        self, x: Tensor, dims: int | Sequence[int] | None = None, keepdims: bool = False, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Find the largest element along some axes, which must not be empty."""
    def plan(
        self, x: Tensor, dims: int | Sequence[int] | None = None, keepdims: bool = False, *,
        out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `reduce_max`, and return its `Plan`."""

@_instance_of(_reduce_max)
def reduce_max(
    x: Tensor, dims: int | Sequence[int] | None = None, keepdims: bool = False, *,
    out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    reduce_max(
        x: Tensor, dims: int | Sequence[int] | None = None, keepdims: bool = False, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Find the largest element along some axes, which must not be empty.

    Args:
        x: The input tensor.
        dims: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether each reduced axis stays, with size 1.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        The largest elements, with the dtype of `x`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _reduce_mean(Operator[Tensor]):
    def __call__(
        self, x: Tensor, dims: int | Sequence[int] | None = None, keepdims: bool = False, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Average the elements along some axes."""
    def plan(
        self, x: Tensor, dims: int | Sequence[int] | None = None, keepdims: bool = False, *,
        out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `reduce_mean`, and return its `Plan`."""

@_instance_of(_reduce_mean)
def reduce_mean(
    x: Tensor, dims: int | Sequence[int] | None = None, keepdims: bool = False, *,
    out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    reduce_mean(
        x: Tensor, dims: int | Sequence[int] | None = None, keepdims: bool = False, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Average the elements along some axes.

    Args:
        x: A float tensor.
        dims: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether each reduced axis stays, with size 1.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        The means, with the dtype of `x`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _reduce_sum(Operator[Tensor]):
    def __call__(
        self, x: Tensor, dims: int | Sequence[int] | None = None, keepdims: bool = False, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Add up the elements along some axes."""
    def plan(
        self, x: Tensor, dims: int | Sequence[int] | None = None, keepdims: bool = False, *,
        out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `reduce_sum`, and return its `Plan`."""

@_instance_of(_reduce_sum)
def reduce_sum(
    x: Tensor, dims: int | Sequence[int] | None = None, keepdims: bool = False, *,
    out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    reduce_sum(
        x: Tensor, dims: int | Sequence[int] | None = None, keepdims: bool = False, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Add up the elements along some axes.

    Args:
        x: The input tensor.
        dims: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether each reduced axis stays, with size 1.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        The sums, with the dtype of `x`. Integers and bools give int64.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _relu(Operator[Tensor]):
    def __call__(
        self, x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `max(x, 0)` for each element."""
    def plan(
        self, x: Tensor, *, out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `relu`, and return its `Plan`."""

@_instance_of(_relu)
def relu(
    x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    relu(
        x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `max(x, 0)` for each element.

    Args:
        x: The input tensor.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor with the shape of `x`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _rms_norm(Operator[Tensor]):
    def __call__(
        self, x: Tensor, weight: Tensor | None = None, eps: float = 1e-06, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Divide `x` by its root mean square over the last axis."""
    def plan(
        self, x: Tensor, weight: Tensor | None = None, eps: float = 1e-06, *,
        out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `rms_norm`, and return its `Plan`."""

@_instance_of(_rms_norm)
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-06, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    rms_norm(
        x: Tensor, weight: Tensor | None = None, eps: float = 1e-06, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Divide `x` by its root mean square over the last axis.

    Args:
        x: A float tensor.
        weight: The factor of each element of a row.
        eps: The number that is added to the mean square, before the root.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor with the shape and dtype of `x`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _rotary_embedding(Operator[Tensor]):
    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Rotate pairs of elements on the last axis, as rotary position embedding (RoPE) does."""
    def plan(
        self, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, *,
        out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `rotary_embedding`, and return its `Plan`."""

@_instance_of(_rotary_embedding)
def rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    rotary_embedding(
        x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Rotate pairs of elements on the last axis, as rotary position embedding (RoPE) does.

    Args:
        x: A float tensor whose last axis has an even size.
        cos: The cosine for each element, not for each pair. It broadcasts to `x`.
        sin: The sine for each element, likewise.
        interleaved: If true, neighbours form a pair. Otherwise the two halves are paired.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor with the shape and dtype of `x`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _rsqrt(Operator[Tensor]):
    def __call__(
        self, x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `1 / sqrt(x)` for each element."""
    def plan(
        self, x: Tensor, *, out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `rsqrt`, and return its `Plan`."""

@_instance_of(_rsqrt)
def rsqrt(
    x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    rsqrt(
        x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `1 / sqrt(x)` for each element.

    Args:
        x: The input tensor.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor like `x`. Integers give float32.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _scaled_exp(Operator[Tensor]):
    def __call__(
        self, x: Tensor, scale: float = 1, shift: float = 0, base: float = 2.718281828459045, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `base ** (x * scale + shift)` for each element."""
    def plan(
        self, x: Tensor, scale: float = 1, shift: float = 0, base: float = 2.718281828459045, *,
        out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `scaled_exp`, and return its `Plan`."""

@_instance_of(_scaled_exp)
def scaled_exp(
    x: Tensor, scale: float = 1, shift: float = 0, base: float = 2.718281828459045, *,
    out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    scaled_exp(
        x: Tensor, scale: float = 1, shift: float = 0, base: float = 2.718281828459045, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `base ** (x * scale + shift)` for each element.

    Args:
        x: The input tensor.
        scale: The factor of `x`.
        shift: The number that is added after scaling.
        base: The base of the power, above 0.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor like `x`. Integers give float32.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _scatter(Operator[Tensor]):
    def __call__(
        self, x: Tensor, indices: Tensor, updates: Tensor, dim: int = 0, *,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Replace the slices of `x` along `dim` that `indices` name, in place."""
    def plan(
        self, x: Tensor, indices: Tensor, updates: Tensor, dim: int = 0, *,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `scatter`, and return its `Plan`."""

@_instance_of(_scatter)
def scatter(
    x: Tensor, indices: Tensor, updates: Tensor, dim: int = 0, *, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    scatter(
        x: Tensor, indices: Tensor, updates: Tensor, dim: int = 0, *, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Replace the slices of `x` along `dim` that `indices` name, in place.

    Args:
        x: The tensor to write to.
        indices: An int32 or int64 tensor. A negative or too large index fails the task. If an index
            repeats, the last one wins here, and any of them may win on the chip.
        updates: A tensor like `x`, with the axes of `indices` in the place of `dim`.
        dim: The axis that is indexed.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        `x`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _sigmoid(Operator[Tensor]):
    def __call__(
        self, x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `1 / (1 + exp(-x))` for each element."""
    def plan(
        self, x: Tensor, *, out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `sigmoid`, and return its `Plan`."""

@_instance_of(_sigmoid)
def sigmoid(
    x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    sigmoid(
        x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `1 / (1 + exp(-x))` for each element.

    Args:
        x: The input tensor.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor like `x`. Integers give float32.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _silu(Operator[Tensor]):
    def __call__(
        self, x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `x * sigmoid(x)` for each element."""
    def plan(
        self, x: Tensor, *, out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `silu`, and return its `Plan`."""

@_instance_of(_silu)
def silu(
    x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    silu(
        x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `x * sigmoid(x)` for each element.

    Args:
        x: The input tensor.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor like `x`. Integers give float32.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _sin(Operator[Tensor]):
    def __call__(
        self, x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute the sine of each element, which is an angle in radians."""
    def plan(
        self, x: Tensor, *, out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `sin`, and return its `Plan`."""

@_instance_of(_sin)
def sin(
    x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    sin(
        x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute the sine of each element, which is an angle in radians.

    Args:
        x: The input tensor.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor like `x`. Integers give float32.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _softmax(Operator[Tensor]):
    def __call__(
        self, x: Tensor, dim: int = -1, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `exp(x) / sum(exp(x))` along an axis."""
    def plan(
        self, x: Tensor, dim: int = -1, *, out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `softmax`, and return its `Plan`."""

@_instance_of(_softmax)
def softmax(
    x: Tensor, dim: int = -1, *, out: Tensor | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    softmax(
        x: Tensor, dim: int = -1, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `exp(x) / sum(exp(x))` along an axis.

    Args:
        x: A float tensor.
        dim: The axis along which the results add up to 1.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor with the shape and dtype of `x`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _sort(Operator[tuple[Tensor, Tensor]]):
    def __call__(
        self, x: Tensor, dim: int = -1, descending: bool = False, *,
        out: Tensor | Sequence[Tensor] | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Sort along an axis. Equal elements keep their order, and NaN counts as the largest."""
    def plan(
        self, x: Tensor, dim: int = -1, descending: bool = False, *,
        out: Tensor | Sequence[Tensor] | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `sort`, and return its `Plan`."""

@_instance_of(_sort)
def sort(
    x: Tensor, dim: int = -1, descending: bool = False, *,
    out: Tensor | Sequence[Tensor] | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> tuple[Tensor, Tensor]:
    """```python
    sort(
        x: Tensor, dim: int = -1, descending: bool = False, *,
        out: Tensor | Sequence[Tensor] | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> tuple[Tensor, Tensor]
    ```

    Sort along an axis. Equal elements keep their order, and NaN counts as the largest.

    Args:
        x: The input tensor.
        dim: The axis to sort along.
        descending: Whether the largest comes first.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        The sorted elements, and the int64 index of each in `x`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _sqrt(Operator[Tensor]):
    def __call__(
        self, x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute the square root of each element."""
    def plan(
        self, x: Tensor, *, out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `sqrt`, and return its `Plan`."""

@_instance_of(_sqrt)
def sqrt(
    x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    sqrt(
        x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute the square root of each element.

    Args:
        x: The input tensor.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor like `x`. Integers give float32.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _sub(Operator[Tensor]):
    def __call__(
        self, x: Tensor | float, y: Tensor | float, *, alpha: int | float | None = None,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `x - alpha * y` for each element."""
    def plan(
        self, x: Tensor | float, y: Tensor | float, *, alpha: int | float | None = None,
        out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `sub`, and return its `Plan`."""

@_instance_of(_sub)
def sub(
    x: Tensor | float, y: Tensor | float, *, alpha: int | float | None = None,
    out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    sub(
        x: Tensor | float, y: Tensor | float, *, alpha: int | float | None = None,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `x - alpha * y` for each element.

    Args:
        x: A tensor or a number.
        y: A tensor or a number. Tensors broadcast together.
        alpha: The factor of `y`. None means 1.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor of the operands' common dtype.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _swiglu(Operator[Tensor]):
    def __call__(
        self, x: Tensor, dim: int = -1, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `silu(a) * b`, where `a` and `b` are the halves of `x` along an axis."""
    def plan(
        self, x: Tensor, dim: int = -1, *, out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `swiglu`, and return its `Plan`."""

@_instance_of(_swiglu)
def swiglu(
    x: Tensor, dim: int = -1, *, out: Tensor | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    swiglu(
        x: Tensor, dim: int = -1, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `silu(a) * b`, where `a` and `b` are the halves of `x` along an axis.

    Args:
        x: A float tensor.
        dim: The axis to split, which must have an even size.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor like `x`, with half the size on `dim`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _tanh(Operator[Tensor]):
    def __call__(
        self, x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute the hyperbolic tangent of each element."""
    def plan(
        self, x: Tensor, *, out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `tanh`, and return its `Plan`."""

@_instance_of(_tanh)
def tanh(
    x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """```python
    tanh(
        x: Tensor, *, out: Tensor | None = None, stream: Stream | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute the hyperbolic tangent of each element.

    Args:
        x: The input tensor.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor like `x`. Integers give float32.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _top_k(Operator[tuple[Tensor, Tensor]]):
    def __call__(
        self, x: Tensor, k: int, dim: int = -1, *, out: Tensor | Sequence[Tensor] | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Find the `k` largest elements along an axis, in falling order."""
    def plan(
        self, x: Tensor, k: int, dim: int = -1, *, out: Tensor | Sequence[Tensor] | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `top_k`, and return its `Plan`."""

@_instance_of(_top_k)
def top_k(
    x: Tensor, k: int, dim: int = -1, *, out: Tensor | Sequence[Tensor] | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> tuple[Tensor, Tensor]:
    """```python
    top_k(
        x: Tensor, k: int, dim: int = -1, *, out: Tensor | Sequence[Tensor] | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> tuple[Tensor, Tensor]
    ```

    Find the `k` largest elements along an axis, in falling order.

    Args:
        x: The input tensor.
        k: How many elements to keep.
        dim: The axis to choose along.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        Those elements, of which equal ones keep their order, and the int64 index of each in `x`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _transpose(Operator[Tensor]):
    def __call__(
        self, x: Tensor, perm: Sequence[int] | None = None, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Make a dense copy of `x` with its axes in another order."""
    def plan(
        self, x: Tensor, perm: Sequence[int] | None = None, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `transpose`, and return its `Plan`."""

@_instance_of(_transpose)
def transpose(
    x: Tensor, perm: Sequence[int] | None = None, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    transpose(
        x: Tensor, perm: Sequence[int] | None = None, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Make a dense copy of `x` with its axes in another order.

    Args:
        x: The input tensor.
        perm: The axes of `x` in their new order. None reverses them.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        The copy. For a view, use `Tensor.transpose`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _unpermute_tokens(Operator[Tensor]):
    def __call__(
        self, rows: Tensor, places: Tensor, weights: Tensor | None = None, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Add up the rows that each token's experts have made."""
    def plan(
        self, rows: Tensor, places: Tensor, weights: Tensor | None = None, *,
        out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `unpermute_tokens`, and return its `Plan`."""

@_instance_of(_unpermute_tokens)
def unpermute_tokens(
    rows: Tensor, places: Tensor, weights: Tensor | None = None, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    unpermute_tokens(
        rows: Tensor, places: Tensor, weights: Tensor | None = None, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Add up the rows that each token's experts have made.

    Args:
        rows: A float matrix, in the order that `permute_tokens` gave.
        places: The rows of each token, of shape [tokens, k].
        weights: The factor of each of those rows, with the shape of `places`.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor of shape [tokens, width], with the dtype of `rows`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _varlen_attention(Operator[Tensor]):
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], query_lengths: Sequence[int],
        causal: bool = False, scale: float | None = None, mask: Tensor | None = None, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Compute `attention` for each of some sequences that are laid end to end."""
    def plan(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], query_lengths: Sequence[int],
        causal: bool = False, scale: float | None = None, mask: Tensor | None = None, *,
        out: Tensor | None = None, tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `varlen_attention`, and return its `Plan`."""

@_instance_of(_varlen_attention)
def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], query_lengths: Sequence[int],
    causal: bool = False, scale: float | None = None, mask: Tensor | None = None, *,
    out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    varlen_attention(
        q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], query_lengths: Sequence[int],
        causal: bool = False, scale: float | None = None, mask: Tensor | None = None, *,
        out: Tensor | None = None, stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Compute `attention` for each of some sequences that are laid end to end.

    Args:
        q: The queries, of shape [tokens, heads, width].
        k: The keys, likewise. They may have fewer heads, each shared by a group of those of `q`.
        v: The values, with the tokens and heads of `k`.
        lengths: The number of keys in each sequence. These are numbers on the host.
        query_lengths: The number of queries in each sequence.
        causal: If true, a sequence's last query sees all its keys, and each earlier one fewer.
        scale: The factor of the scores. None means `1 / sqrt(width)`.
        mask: As for `attention`. Each sequence takes the top left corner.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor like `q`, but with the width of `v`. Rows after the last sequence are zero.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _where(Operator[Tensor]):
    def __call__(
        self, condition: Tensor, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor:
        """Take each element from `x` where `condition` is true, and from `y` elsewhere."""
    def plan(
        self, condition: Tensor, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `where`, and return its `Plan`."""

@_instance_of(_where)
def where(
    condition: Tensor, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> Tensor:
    """```python
    where(
        condition: Tensor, x: Tensor | float, y: Tensor | float, *, out: Tensor | None = None,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> Tensor
    ```

    Take each element from `x` where `condition` is true, and from `y` elsewhere.

    Args:
        condition: A bool tensor.
        x: A tensor or a number.
        y: A tensor or a number. Tensors broadcast together.
        out: The tensor to write, or one for each output. It may be any view, even an input.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        A tensor of the common dtype of `x` and `y`.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """

class _write_paged_cache(Operator[tuple[Tensor, Tensor]]):
    def __call__(
        self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Write the keys and the values of some tokens into a paged cache, in place."""
    def plan(
        self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *,
        tiling: Tiling | None = None,
    ) -> Plan:
        """Check the arguments of `write_paged_cache`, and return its `Plan`."""

@_instance_of(_write_paged_cache)
def write_paged_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *,
    stream: Stream | None = None, tiling: Tiling | None = None,
) -> tuple[Tensor, Tensor]:
    """```python
    write_paged_cache(
        key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *,
        stream: Stream | None = None, tiling: Tiling | None = None,
    ) -> tuple[Tensor, Tensor]
    ```

    Write the keys and the values of some tokens into a paged cache, in place.

    Args:
        key: The keys, of shape [tokens, heads, width].
        value: The values, likewise.
        key_cache: The cache of keys, of shape [blocks, block size, heads, width].
        value_cache: The cache of values, likewise.
        slots: For each token, its block times the block size, plus its place in the block. A token
            with a negative slot is skipped. A slot beyond the cache fails the task.
        stream: The stream to queue on. None is the default stream of the tensors' device.
        tiling: A layout by which to time the operator, in place of the vendor's kernel.

    Returns:
        The two caches.
        The call returns at once, with `out` if that is given. The task writes the values later.

    Raises:
        ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
            the operator on such tensors.
        OutOfMemoryError: The device has no room for an output or the workspace.
    """
