"""`npu_grouped_matmul`: one product for each expert."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .... import ops
from ....device.dtypes import DataType
from ....device.layout import Shape
from ....device.selection import Coordinates, Selector
from ....device.units import ceil_div
from ....kernels.definitions.spec import Spec
from ..operators.records import Arguments, NativeCall
from .declare import choose, kernel, vendor_call
from .matmuls import OUTPUT_TYPES, dequantized_product, expect_quantized, weights_as_floats

_CALL = "npu_grouped_matmul"
_REFUSES = """
    Tensor[]?:offset=None Tensor[]?:activation_input=None Tensor[]?:activation_quant_scale=None
    Tensor[]?:activation_quant_offset=None int?:act_type=0 ScalarType?:x_dtype=None
    ScalarType?:weight_dtype=None ScalarType?:scale_dtype=None
    ScalarType?:per_token_scale_dtype=None
"""
_BY = "groups", "is_cumulative"


def _sizes(groups: Any, is_cumulative: bool) -> Any:
    return np.diff(groups, prepend=0) if is_cumulative else groups


def _used_rows(a: dict[str, Any], shape: Shape) -> Coordinates:
    return {} if a["groups"] is None else {0: np.arange(_sizes(**a).sum())}


def _used_weights(a: dict[str, Any], shape: Shape) -> Coordinates:
    is_stacked = a["groups"] is not None and len(shape) == 3
    return {0: np.flatnonzero(_sizes(**a))} if is_stacked else {}


def _columns(weight: Tensor) -> int:
    is_packed = weight.dtype is torch.int32 and weight.stride(-2) != 1
    return weight.shape[-1] * (8 if is_packed else 1)


def _new_results(x: list[Tensor], weight: list[Tensor], *rest: Any) -> list[Tensor]:
    *_, groups, _, is_joined, dtype = rest
    if groups is not None or is_joined:
        return [x[0].new_zeros((sum(map(len, x)), _columns(weight[0])), dtype=dtype)]
    pairs = zip(x, weight, strict=True)
    return [rows.new_zeros((*rows.shape[:-1], _columns(each)), dtype=dtype) for rows, each in pairs]


def _as_native(a: Arguments, out: Spec) -> NativeCall:
    """Operands of different shapes are priced as their average."""
    x, weight = a["x"], a["weight"]
    groups = a["groups"].size if a["groups"] else len(weight)
    k = ceil_div(sum(each.shape[-1] for each in x), len(x))
    rows, n = sum(each.size // max(each.shape[-1], 1) for each in x), out.shape[-1]
    if x[0].dtype in (DataType.INT8, DataType.INT32):
        used = max(min(groups, rows), 1)
        operands = (
            Spec(shape, DataType.INT8) for shape in ((used, ceil_div(rows, used), k), (used, k, n))
        )
        return ops.quant_matmul, *operands, Spec((n,), DataType.FLOAT), None, None, out.dtype
    operands = (Spec(shape, x[0].dtype) for shape in ((rows, k), (groups, k, n)))
    return ops.grouped_matmul, *operands, Spec((groups,), DataType.INT64)


@kernel(
    _new_results,
    native=_as_native,
    selects={
        "x": Selector(_BY, _used_rows),
        "token_scale": Selector(_BY, _used_rows),
        "weight": Selector(_BY, _used_weights),
    },
)
def grouped_matmul(
    x: list[Tensor], weight: list[Tensor], bias: list[Tensor], scale: list[Tensor],
    token_scale: list[Tensor], weight_scale: list[Tensor], weight_offset: list[Tensor],
    groups: Tensor | None, is_cumulative: bool, is_joined: bool, dtype: torch.dtype,
) -> list[Tensor]:  # fmt: skip
    """With `groups`, one `x` is split by rows. Rows after the last group give zeros."""
    results = _new_results(x, weight, groups, is_cumulative, is_joined, dtype)
    sizes = [len(each) for each in x] if groups is None else _sizes(groups.numpy(), is_cumulative)
    is_stacked = weight[0].ndim == 3

    def by_rows(tensors: list[Tensor]) -> Sequence[Any]:
        if len(tensors) != 1 or (len(sizes) == 1 == len(x) and groups is None):
            return tensors or [None] * len(sizes)
        return tensors[0][: sum(sizes)].split(list(map(int, sizes)))

    def by_group(tensors: list[Tensor]) -> Any:
        return (
            (tensors[0] if is_stacked else tensors)
            if tensors
            else itertools.repeat(None, len(sizes))
        )

    parts = (
        *map(by_rows, (results, x, token_scale)),
        *map(by_group, (weight, bias, scale, weight_scale, weight_offset)),
    )
    for result, rows, own_token_scale, w, b, own_scale, w_scale, w_offset in zip(
        *parts, strict=True
    ):
        if not len(rows):
            continue
        if not rows.is_floating_point():
            result.copy_(dequantized_product(rows, w, own_scale, own_token_scale, b, None, dtype))
            continue
        floats = w.float() if w_scale is None else weights_as_floats(w, w_scale, w_offset, rows)
        result.copy_(rows.float() @ floats + (0 if b is None else b))
    return results


@kernel(
    lambda x, weight, groups, *_: x.new_empty((len(groups), len(x), weight.shape[1])),
    native=lambda a, out: (ops.matmul, a["x"], a["weight"]),
    selects={
        "x": Selector(_BY, lambda a, shape: {1: _used_rows(a, shape)[0]}),
        "weight": Selector(_BY, _used_rows),
    },
)
def grouped_matmul_by_depth(
    x: Tensor, weight: Tensor, groups: Tensor, is_cumulative: bool
) -> Tensor:
    """Split the inner axis, as the gradient of the weights does."""
    sizes = _sizes(groups.numpy(), is_cumulative).tolist()
    pairs = zip(x[:, : sum(sizes)].split(sizes, 1), weight[: sum(sizes)].split(sizes), strict=True)
    return torch.stack([a.float() @ b.float() for a, b in pairs]).to(x.dtype)


@vendor_call(_REFUSES, "int[]?:tuning_config=None")
def npu_grouped_matmul(
    x: list[Tensor], weight: list[Tensor], *, bias: list[Tensor] | None = None,
    scale: list[Tensor] | None = None, antiquant_scale: list[Tensor] | None = None,
    antiquant_offset: list[Tensor] | None = None, per_token_scale: list[Tensor] | None = None,
    group_list: Tensor | None = None, split_item: int | None = 0, group_type: int | None = None,
    group_list_type: int | None = 0, output_dtype: torch.dtype | None = None,
) -> list[Tensor]:  # fmt: skip
    if not (x and weight):
        raise RuntimeError(f"{_CALL}: expected at least one x and one weight, found an empty list")
    is_cumulative = choose(_CALL, "group_list_type", group_list_type or 0, {0: True, 1: False})
    is_joined = choose(_CALL, "split_item", split_item or 0, {0: False, 1: False, 2: True, 3: True})
    splits_depth = choose(
        _CALL, "group_type", group_type, {None: False, -1: False, 0: False, 2: True}
    )
    groups = group_list if len(x) == 1 else None
    if splits_depth:
        choose(
            _CALL, "group_type=2 with this many x", len(x) if groups is not None else 0, {1: None}
        )
        return [grouped_matmul_by_depth(x[0], weight[0], groups, is_cumulative)]
    if groups is not None:
        choose(_CALL, "split_item with a group_list on the device", split_item, {2: None, 3: None})
    dtype = output_dtype or x[0].dtype
    if x[0].itemsize == 1 or not x[0].is_floating_point():
        expect_quantized(_CALL, x[0], weight[0])
        dtype = choose(_CALL, "output_dtype", output_dtype, OUTPUT_TYPES)
    if groups is None and len(x) != len(weight):
        raise RuntimeError(
            f"{_CALL}: expected a group_list, or {len(x)} weights; found {len(weight)}"
        )
    for rows, matrix in zip(x, weight, strict=False):
        if rows.dtype is not torch.int32 is not matrix.dtype and rows.shape[-1] != matrix.shape[-2]:
            found = f"{list(rows.shape)} and {list(matrix.shape)}"
            raise RuntimeError(f"{_CALL}: expected the inner sizes to agree, found {found}")
    lists = (
        each or [] for each in (bias, scale, per_token_scale, antiquant_scale, antiquant_offset)
    )
    return grouped_matmul(x, weight, *lists, groups, is_cumulative, is_joined, dtype)


@vendor_call(_REFUSES, "int[]?:tuning_config=None", f"{_CALL}.List")
def _with_groups_on_host(
    x: list[Tensor], weight: list[Tensor], *, bias: list[Tensor] | None = None,
    scale: list[Tensor] | None = None, antiquant_scale: list[Tensor] | None = None,
    antiquant_offset: list[Tensor] | None = None, per_token_scale: list[Tensor] | None = None,
    group_list: list[int] | None = None, split_item: int | None = 0, group_type: int | None = None,
    group_list_type: int | None = 0, output_dtype: torch.dtype | None = None,
) -> list[Tensor]:  # fmt: skip
    choose(
        _CALL, "group_type with a group_list on the host", group_type, dict.fromkeys([None, -1, 0])
    )
    sizes = _sizes(np.array(group_list or []), not group_list_type).tolist()

    if sizes and len(x) == 1 and sum(sizes) != len(x[0]):
        raise RuntimeError(
            f"{_CALL}: expected a group_list of all {len(x[0])} rows, found {group_list}"
        )

    def split(tensors: Any) -> Any:
        is_whole = tensors and len(tensors) == 1 and sizes
        return list(tensors[0].split(sizes)) if is_whole else tensors

    return npu_grouped_matmul(
        split(x), weight, bias=bias, scale=scale, antiquant_scale=antiquant_scale,
        antiquant_offset=antiquant_offset, per_token_scale=split(per_token_scale),
        split_item=split_item, output_dtype=output_dtype,
    )  # fmt: skip
