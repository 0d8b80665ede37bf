"""Quantizing to int8 and int4. Eight int4 values are packed in an int32, the lowest bits first."""

from typing import Any

import torch
from torch import Tensor

from .... import ops
from ..backend.unmodelled import not_modelled
from ..npu.formats import Format, get_npu_format
from .declare import choose, kernel, vendor_call

INT4 = torch.quint4x2
_STORED = {
    None: torch.int8, torch.int8: torch.int8, torch.qint8: torch.int8, torch.uint8: torch.uint8,
    torch.quint8: torch.uint8, torch.int32: torch.int32, torch.qint32: torch.int32, INT4: INT4,
}  # fmt: skip
_SCALE_BITS = 0xFFFFE000
"""The cube keeps only these bits of a float32 scale."""
_OFFSET_SHIFT, _IS_SIGNED = 37, 1 << 46


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert as the chip does: an integer is rounded and saturates."""
    if dtype.is_floating_point:
        return x.to(dtype)
    if dtype is INT4:
        return pack_int4(x.round().clamp(-8, 7))
    limits = torch.iinfo(dtype)
    return x.double().round().clamp(limits.min, limits.max).to(dtype)


def _nibbles(like: Tensor) -> Tensor:
    return torch.arange(0, 32, 4, device=like.device)


def pack_int4(x: Tensor) -> Tensor:
    return ((x.long().unflatten(-1, (-1, 8)) & 15) << _nibbles(x)).sum(-1).int()


def unpack_int4(x: Tensor) -> Tensor:
    """A transposed matrix is packed along its rows."""
    if x.ndim > 1 and x.stride(-2) == 1 < x.stride(-1):
        return unpack_int4(x.mT).mT
    return (((x[..., None].long() >> _nibbles(x) & 15) ^ 8) - 8).flatten(-2)


def scale_and_offset(scale: Tensor) -> tuple[Tensor, Tensor | int]:
    """An integer scale is what `npu_trans_quant_param` has packed."""
    if scale.is_floating_point():
        return scale.float(), 0
    bits = scale.view(torch.int64)
    return (bits & _SCALE_BITS).int().view(torch.float32), (
        (bits >> _OFFSET_SHIFT & 511) ^ 256
    ) - 256


def quantize_rows(x: Tensor, dtype: torch.dtype = torch.int8) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True) / (7 if dtype is INT4 else 127)
    return rounded(x / scale.where(scale > 0, 1), dtype), scale.squeeze(-1)


@kernel(native=lambda a, out: (ops.dynamic_quant, a["x"]))
def dynamic_quant(
    x: Tensor, smooth: Tensor | None, group_ends: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    if smooth is not None and group_ends is not None:
        rows = torch.arange(x[..., 0].numel(), device=x.device)
        groups = (rows[:, None] >= group_ends[:-1]).sum(1)
        smooth = smooth[groups].view(x.shape)
    return quantize_rows(x.float() if smooth is None else x.float() * smooth.float(), dtype)


@vendor_call(refuses='str:quant_mode="pertoken" float:dst_type_max=0.0')
def npu_dynamic_quant(
    input: Tensor, *, smooth_scales: Tensor | None = None, group_index: Tensor | None = None,
    dst_type: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    modelled = {None: torch.int8, torch.int8: torch.int8, INT4: INT4}
    dtype = choose("npu_dynamic_quant", "dst_type", dst_type, modelled)
    return dynamic_quant(input, smooth_scales, group_index, dtype)


def quantize_by(x: Tensor, scales: Tensor, zeros: Tensor | None, divides: bool) -> Tensor:
    scaled = x.float() / scales.float() if divides else x.float() * scales.float()
    return scaled if zeros is None else scaled + zeros.float()


@kernel()
def quantize(
    x: Tensor, scales: Tensor, zeros: Tensor | None, divides: bool, dtype: torch.dtype
) -> Tensor:
    return rounded(quantize_by(x, scales, zeros, divides), dtype)


@vendor_call()
def npu_quantize(
    self: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: torch.dtype, axis: int = 1,
    div_mode: bool = True,
) -> Tensor:  # fmt: skip
    def on_axis(values: Any) -> Any:
        if values is None or values.ndim != 1 or (not div_mode and axis != -2):
            return values
        return values.view(-1, *[1] * (self.ndim - 1 - axis % self.ndim))

    stored = choose("npu_quantize", "dtype", dtype, _STORED)
    if stored is INT4 and not self.is_meta and get_npu_format(self) is Format.FRACTAL_NZ:
        raise not_modelled("npu_quantize of FRACTAL_NZ to int4")
    return quantize(self, on_axis(scales), on_axis(zero_points), div_mode, stored)


@kernel()
def trans_quant_param(scale: Tensor, offset: Tensor | None, rounds: bool) -> Tensor:
    bits = scale.view(torch.int32).long()
    packed = (bits + (0x1000 if rounds else 0)) & _SCALE_BITS | _IS_SIGNED
    if offset is None:
        return packed
    return packed | (offset.round().clamp(-256, 255).long() & 511) << _OFFSET_SHIFT


@vendor_call()
def npu_trans_quant_param(
    scale: Tensor, offset: Tensor | None = None, round_mode: int | None = 0
) -> Tensor:
    if round_mode not in (None, 0, 1):
        raise RuntimeError(f"npu_trans_quant_param: round_mode must be 0 or 1, found {round_mode}")
    return trans_quant_param(scale, offset, bool(round_mode))


@kernel()
def int4pack(weight: Tensor) -> Tensor:
    return pack_int4(weight)


@vendor_call()
def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    return int4pack(weight)
