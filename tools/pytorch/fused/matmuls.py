"""Quantized and transposed matrix products."""

from typing import Any

import torch
from torch import Tensor

from .... import ops
from ....device.dtypes import DataType
from ....device.units import ceil_div
from ....kernels.definitions.spec import Spec
from ..operators.records import Arguments, NativeCall
from .declare import choose, kernel, vendor_call
from .quantization import rounded, scale_and_offset, unpack_int4

OUTPUT_TYPES = {None: torch.int8} | {
    each: each for each in (torch.int8, torch.int32, torch.float16, torch.bfloat16, torch.float32)
}


def integers(x: Tensor) -> Tensor:
    """Return quantized values as float64, in which their products are exact. int32 holds int4."""
    return (unpack_int4(x) if x.dtype is torch.int32 else x).double()


def expect_quantized(call: str, x: Tensor, weight: Tensor) -> None:
    pairs = dict.fromkeys([(torch.int8, torch.int8), (torch.int32, torch.int32)])
    choose(call, "the dtypes of the operands", (x.dtype, weight.dtype), pairs)


def dequantized_product(
    x: Tensor, weight: Tensor, scale: Tensor | None, token_scale: Tensor | None,
    bias: Tensor | None, offset: Tensor | None, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """An integer bias is added before the scaling, and a float one after it."""
    product = integers(x) @ integers(weight)
    if bias is not None and not bias.is_floating_point():
        product, bias = product + bias, None
    if scale is not None and dtype is not torch.int32:
        factor, packed_offset = scale_and_offset(scale)
        product = product.float() * factor + packed_offset
    if token_scale is not None:
        product = product * token_scale.reshape(-1, 1)
    for addend in (bias, offset):
        product = product if addend is None else product + addend
    return rounded(product, dtype)


def weights_as_floats(weight: Tensor, scale: Tensor, offset: Tensor | None, like: Tensor) -> Tensor:
    """Each row of `scale` and `offset` serves an equal group of the weight's rows."""
    values = integers(weight).to(torch.float32 if like.dtype is torch.bfloat16 else like.dtype)
    rows = values.shape[-2]

    def spread(x: Tensor) -> Tensor:
        groups = x.shape[-2] if x.ndim > 1 else 1
        return x.repeat_interleave(ceil_div(rows, groups), -2)[..., :rows, :] if groups > 1 else x

    shifted = values if offset is None else values + spread(offset)
    return (shifted * spread(scale)).to(like.dtype).float()


def unpacked_specs(x: Spec, weight: Spec, out: Spec, dtype: DataType) -> tuple[Spec, Spec]:
    """Describe the operands in `dtype`. int4 has no time of its own."""
    k = x.shape[-1] * (8 if x.dtype is DataType.INT32 else 1)
    return Spec((*x.shape[:-1], k), dtype), Spec((*weight.shape[:-2], k, out.shape[-1]), dtype)


def _quant_as_native(a: Arguments, out: Spec) -> NativeCall:
    operands = unpacked_specs(a["x"], a["weight"], out, DataType.INT8)
    return ops.quant_matmul, *operands, Spec(out.shape[-1:], DataType.FLOAT), None, None, out.dtype


@kernel(native=_quant_as_native)
def quant_matmul(
    x: Tensor, weight: Tensor, scale: Tensor | None, token_scale: Tensor | None,
    bias: Tensor | None, offset: Tensor | None, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    expect_quantized("npu_quant_matmul", x, weight)
    return dequantized_product(x, weight, scale, token_scale, bias, offset, dtype)


@vendor_call(
    refuses="ScalarType?:x1_dtype=None ScalarType?:x2_dtype=None ScalarType?:scale_dtype=None "
    "ScalarType?:pertoken_scale_dtype=None int[]?:group_sizes=None y_scale"
)
def npu_quant_matmul(
    x1: Tensor, x2: Tensor, scale: Tensor, *, offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None, bias: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    dtype = choose("npu_quant_matmul", "output_dtype", output_dtype, OUTPUT_TYPES)
    return quant_matmul(x1, x2, scale, pertoken_scale, bias, offset, dtype)


def _weight_quant_multiplications(a: Arguments, out: Spec) -> int:
    return int(out.size * a["x"].shape[-1])


@kernel(multiplications=_weight_quant_multiplications)
def weight_quant_matmul(
    x: Tensor, weight: Tensor, scale: Tensor, offset: Tensor | None, bias: Tensor | None
) -> Tensor:
    product = x.float() @ weights_as_floats(weight, scale, offset, x)
    return (product if bias is None else product + bias).to(x.dtype)


@vendor_call(refuses="quant_scale quant_offset weight_dtype")
def npu_weight_quant_batchmatmul(
    x: Tensor, weight: Tensor, antiquant_scale: Tensor, antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None, quant_offset: Tensor | None = None,
    bias: Tensor | None = None, antiquant_group_size: int = 0, inner_precise: int = 0,
    weight_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    def by_row(values: Any) -> Any:
        if values is None or not antiquant_group_size or not x.shape[-1] % antiquant_group_size:
            return values
        return values.repeat_interleave(antiquant_group_size, 0)[: x.shape[-1]]

    return weight_quant_matmul(x, weight, by_row(antiquant_scale), by_row(antiquant_offset), bias)


@kernel(native=lambda a, out: (ops.batch_matmul, a["x"], a["weight"]))
def transpose_batchmatmul(x: Tensor, weight: Tensor, scale: Tensor | None, splits: int) -> Tensor:
    product = (x.float() @ weight.float()).transpose(0, 1)
    if scale is not None:
        return rounded(product.flatten(1)[:, None] * scale_and_offset(scale)[0], torch.int8)
    if splits > 1:
        product = product.reshape(len(product), splits, -1).transpose(0, 1)
    return product.to(x.dtype)


@vendor_call(refuses="bias")
def npu_transpose_batchmatmul(
    input: Tensor, weight: Tensor, *, scale: Tensor | None = None, perm_x1: list[int] | None = None,
    perm_x2: list[int] | None = None, perm_y: list[int] | None = None,
    batch_split_factor: int | None = 1,
) -> Tensor:  # fmt: skip
    if not (input.is_floating_point() and weight.dtype is input.dtype):
        found = f"{input.dtype} and {weight.dtype}"
        raise RuntimeError(f"npu_transpose_batchmatmul: expected one float dtype, found {found}")
    same, swapped = [0, 1, 2], [1, 0, 2]
    for name, given, allowed in (
        ("perm_x1", perm_x1, [same, swapped]),
        ("perm_x2", perm_x2, [same, [0, 2, 1]]),
        ("perm_y", perm_y, [swapped]),
    ):
        if given and given not in allowed:
            raise RuntimeError(f"{name} should be one of {allowed}, found {given}")
    operands = input.permute(perm_x1 or same), weight.permute(perm_x2 or same)
    return transpose_batchmatmul(*operands, scale, batch_split_factor or 1)
