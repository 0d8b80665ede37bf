"""SwiGLU, and the vendor's fast GELU."""

from typing import Any

import torch
from torch import Tensor

from .... import ops
from .declare import kernel, vendor_call
from .gradients import Gradient, arguments

_GELU_SLOPE = 1.702


def _halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    if x.shape[dim] % 2:
        raise RuntimeError(f"swiglu: expected an even size on axis {dim}, found {list(x.shape)}")
    return x.float().tensor_split(2, dim)


def _silu_slope(x: Tensor) -> Tensor:
    return x.sigmoid() * (1 + x * (1 - x.sigmoid()))


@kernel(native=lambda a, out: (ops.swiglu, a["x"], a["dim"]))
def swiglu(x: Tensor, dim: int) -> Tensor:
    gate, value = _halves(x, dim)
    return (torch.nn.functional.silu(gate) * value).to(x.dtype)


@kernel(timed_as="activation_grad")
def swiglu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    gate, value = _halves(x, dim)
    slopes = value * _silu_slope(gate), torch.nn.functional.silu(gate)
    return torch.cat([grad.float() * slope for slope in slopes], dim).to(x.dtype)


swiglu.gradient = Gradient(arguments, lambda *args: [swiglu_backward(*args)])


@vendor_call()
def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    return swiglu(self, dim)


@vendor_call()
def npu_swiglu_backward(grad_output: Tensor, self: Tensor, dim: int = -1) -> Tensor:
    return swiglu_backward(grad_output, self, dim)


@kernel(native=lambda a, out: (ops.swiglu, a["x"], a["dim"]))
def clipped_swiglu(
    x: Tensor, dim: int, alpha: float, limit: float, bias: float, interleaved: bool
) -> Tensor:
    gate, value = _halves(x, dim)
    if interleaved:
        pairs: Any = x.float().flatten(dim).unflatten(-1, (-1, 2))
        gate, value = (each.reshape(gate.shape) for each in pairs.unbind(-1))
    gate = gate.clamp(max=limit)
    return (gate * (alpha * gate).sigmoid() * (value.clamp(-limit, limit) + bias)).to(x.dtype)


@vendor_call(refuses="group_index")
def npu_clipped_swiglu(
    x: Tensor, *, dim: int = -1, alpha: float = _GELU_SLOPE, limit: float = 7.0, bias: float = 1.0,
    interleaved: bool = True,
) -> Tensor:  # fmt: skip
    return clipped_swiglu(x, dim, alpha, limit, bias, interleaved)


@kernel(native=lambda a, out: (ops.gelu, a["x"], "sigmoid"))
def fast_gelu(x: Tensor) -> Tensor:
    return (x.float() * (_GELU_SLOPE * x.float()).sigmoid()).to(x.dtype)


@kernel(timed_as="activation_grad")
def fast_gelu_backward(grad: Tensor, x: Tensor) -> Tensor:
    return (grad.float() * _silu_slope(_GELU_SLOPE * x.float())).to(x.dtype)


fast_gelu.gradient = Gradient(arguments, lambda *args: [fast_gelu_backward(*args)])


@vendor_call()
def npu_fast_gelu(self: Tensor) -> Tensor:
    return fast_gelu(self)


@vendor_call()
def npu_fast_gelu_backward(grad: Tensor, self: Tensor) -> Tensor:
    return fast_gelu_backward(grad, self)
