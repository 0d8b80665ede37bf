"""The RMS norms. `gamma` covers the last axes, and `rstd` is the reciprocal root mean square."""

import torch
from torch import Tensor

from .... import ops
from ....kernels.definitions.spec import Spec
from ..operators.records import Arguments, NativeCall
from .declare import choose, kernel, vendor_call
from .gradients import Gradient
from .quantization import quantize_by, quantize_rows, rounded


def normalized(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the result and `rstd`, in float32."""
    x = x.float()
    rstd = torch.rsqrt(x.square().mean(_last_axes(gamma), keepdim=True) + epsilon)
    return x * rstd * gamma.float(), rstd


def _last_axes(gamma: Tensor) -> list[int]:
    return list(range(-gamma.ndim, 0))


def _as_native(a: Arguments, out: Spec) -> NativeCall:
    width = max(a["gamma"].size, 1)
    rows, gamma = Spec((a["x"].size // width, width), a["x"].dtype), Spec((width,), a["x"].dtype)
    return (ops.add_rms_norm, rows, rows, gamma) if "residual" in a else (ops.rms_norm, rows, gamma)


@kernel(native=_as_native)
def rms_norm(x: Tensor, gamma: Tensor, epsilon: float, shift: float) -> tuple[Tensor, Tensor]:
    y, rstd = normalized(x, gamma.float() + shift, epsilon)
    return y.to(x.dtype), rstd


@kernel(timed_as="norm_grad")
def rms_norm_backward(
    grad: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    unit, scaled = x.float() * rstd, grad.float() * gamma.float()
    dx = rstd * (scaled - unit * (scaled * unit).mean(_last_axes(gamma), keepdim=True))
    return dx.to(x.dtype), (grad.float() * unit).sum_to_size(gamma.shape)


rms_norm.gradient = Gradient(
    lambda results, x, gamma, epsilon, shift: (x, gamma, shift, results[1]),
    lambda grad, x, gamma, shift, rstd: rms_norm_backward(
        grad, x, gamma + shift if shift else gamma, rstd
    ),
)


@vendor_call()
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    return rms_norm(self, gamma, epsilon, 0.0)


@vendor_call()
def npu_gemma_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    return rms_norm(self, gamma, epsilon, 1.0)


@vendor_call()
def npu_rms_norm_backward(
    dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    return rms_norm_backward(dy, self, gamma, rstd)


@kernel(native=_as_native)
def add_rms_norm(
    x: Tensor, residual: Tensor, gamma: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    y, rstd = normalized(total := x + residual, gamma, epsilon)
    return y.to(x.dtype), rstd, total


@vendor_call()
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    return add_rms_norm(x1, x2, gamma, epsilon)


@kernel(native=_as_native)
def add_rms_norm_cast(
    x: Tensor, residual: Tensor, gamma: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    y, rstd = normalized(total := x + residual, gamma, epsilon)
    return y, y.to(x.dtype), rstd, total


@vendor_call()
def npu_add_rms_norm_cast(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return add_rms_norm_cast(x1, x2, gamma, epsilon)


def _sum_and_norm(
    x: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    total = x.float() + residual.float()
    y, _ = normalized(total, gamma, epsilon)
    return total.to(x.dtype), y if beta is None else y + beta.float()


@kernel(native=_as_native)
def add_rms_norm_quant(
    x: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor | None, scales: Tensor,
    zeros: Tensor | None, epsilon: float, divides: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    total, y = _sum_and_norm(x, residual, gamma, beta, epsilon)
    return rounded(quantize_by(y, scales, zeros, divides), torch.int8), total


@vendor_call(refuses="scales2 zero_points2 int:axis=-1")
def npu_add_rms_norm_quant(
    x1: Tensor, x2: Tensor, gamma: Tensor, scales1: Tensor, zero_points1: Tensor | None,
    beta: Tensor | None = None, scales2: Tensor | None = None, zero_points2: Tensor | None = None,
    *, epsilon: float = 1e-6, div_mode: bool = True, dst_type: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    choose("npu_add_rms_norm_quant", "dst_type", dst_type, dict.fromkeys([None, torch.int8]))
    y, total = add_rms_norm_quant(x1, x2, gamma, beta, scales1, zero_points1, epsilon, div_mode)
    return y, torch.empty_like(y), total


@kernel(native=_as_native)
def add_rms_norm_dynamic_quant(
    x: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor | None, first_smooth: Tensor | None,
    second_smooth: Tensor | None, epsilon: float, is_wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """A result that is not wanted has one element."""
    total, y = _sum_and_norm(x, residual, gamma, beta, epsilon)
    first, second = (
        quantize_rows(y if smooth is None else y * smooth.float())
        if wanted
        else (y.new_zeros((), dtype=torch.int8), y.new_zeros(()))
        for smooth, wanted in zip((first_smooth, second_smooth), is_wanted, strict=True)
    )
    return first[0], second[0], total, first[1], second[1]


@vendor_call()
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor, x2: Tensor, gamma: Tensor, *, smooth_scale1: Tensor | None = None,
    smooth_scale2: Tensor | None = None, beta: Tensor | None = None, epsilon: float = 1e-6,
    output_mask: list[bool] | None = None, y_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    choose("npu_add_rms_norm_dynamic_quant", "y_dtype", y_dtype, dict.fromkeys([None, torch.int8]))
    is_wanted = output_mask or [True, smooth_scale2 is not None]
    smooth = smooth_scale1, smooth_scale2
    return add_rms_norm_dynamic_quant(x1, x2, gamma, beta, *smooth, epsilon, is_wanted)
