"""Routing tokens to experts and back. `places` says to which row each token's copies went."""

from typing import Any

import torch
from torch import Tensor

from .... import ops
from ....device.dtypes import DataType
from ....device.selection import Selector
from ....kernels.definitions.spec import Spec
from ..operators.records import Arguments, NativeCall
from .declare import choose, kernel, vendor_call
from .gradients import Gradient
from .quantization import quantize_rows, rounded


def _count_up(like: Tensor, size: int) -> Tensor:
    return torch.arange(size, device=like.device)


def _inverse(order: Tensor) -> Tensor:
    return order.argsort().int()


def _permute_as_native(a: Arguments, out: Spec) -> NativeCall:
    tokens = a["x"].shape[0]
    experts = Spec((tokens, a["experts"].size // max(tokens, 1)), DataType.INT32)
    return ops.permute_tokens, a["x"], experts, 1


@kernel(native=_permute_as_native)
def permute_tokens(x: Tensor, experts: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    order = experts.flatten().argsort(stable=True)
    return x[order[:rows] // max(experts.shape[1], 1)], _inverse(order)


def _unpermute_as_native(a: Arguments, out: Spec) -> NativeCall:
    return ops.unpermute_tokens, a["rows"], a["places"], a["weights"]


_PLACED_ROWS = Selector(("places",), lambda a, shape: {0: a["places"][a["places"] >= 0]})


def _rows_at(rows: Tensor, places: Tensor) -> Tensor:
    """Return float32, with zeros for a copy that was dropped."""
    padded = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    return padded[places.where((places >= 0) & (places < len(rows)), len(rows))].float()


@kernel(native=_unpermute_as_native, selects={"rows": _PLACED_ROWS})
def unpermute_tokens(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    chosen = _rows_at(rows, places)
    return (chosen if weights is None else chosen * weights[..., None]).sum(1).to(rows.dtype)


@kernel(selects={"rows": _PLACED_ROWS})
def unpermute_tokens_backward(
    grad: Tensor, count: int, places: Tensor, rows: Tensor | None, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the `count` rows and of the weights, which alone needs `rows`."""
    wide = grad.float()[:, None].expand(*places.shape, -1)
    each = wide if weights is None else wide * weights[..., None]
    targets = places.where((places >= 0) & (places < count), count).flatten()
    drows = wide.new_zeros(count + 1, grad.shape[1]).index_add(0, targets, each.flatten(0, 1))
    if rows is None or weights is None:
        return drows[:-1].to(grad.dtype), grad.new_zeros(places.shape)
    return drows[:-1].to(grad.dtype), (wide * _rows_at(rows, places)).sum(-1).to(weights.dtype)


def _unpermute_gradients(
    grad: Tensor, count: int, places: Tensor, rows: Tensor | None, weights: Tensor | None
) -> Any:
    drows, dweights = unpermute_tokens_backward(grad, count, places, rows, weights)
    return drows, None, None if weights is None else dweights


permute_tokens.gradient = Gradient(
    lambda results, x, experts, rows: (results[1], experts.shape),
    lambda grad, places, shape: [unpermute_tokens(grad, places.view(shape), None)],
)
unpermute_tokens.gradient = Gradient(
    lambda _, rows, places, weights: (
        len(rows),
        places,
        None if weights is None else rows,
        weights,
    ),
    _unpermute_gradients,
)


@vendor_call(refuses="padded_mode")
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    experts = indices if indices.ndim == 2 else indices[:, None]
    return permute_tokens(tokens, experts, num_out_tokens or indices.numel())


@vendor_call(refuses="padded_mode")
def npu_moe_token_unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None = None,
    padded_mode: bool = False, restore_shape: list[int] | None = None,
) -> Tensor:  # fmt: skip
    places = sorted_indices.view((-1, 1) if probs is None else probs.shape)
    return unpermute_tokens(permuted_tokens, places, probs)


@vendor_call(refuses="padded_mode")
def npu_moe_token_permute_grad(
    tokens: Tensor, grad_permuted_tokens: Tensor, indices: Tensor, sorted_indices: Tensor,
    padded_mode: bool = False,
) -> Tensor:  # fmt: skip
    return unpermute_tokens(grad_permuted_tokens, sorted_indices.view(len(tokens), -1), None)


@vendor_call(refuses="padded_mode")
def npu_moe_token_unpermute_grad(
    permuted_tokens: Tensor, grad_unpermuted_tokens: Tensor, sorted_indices: Tensor,
    probs: Tensor | None = None, padded_mode: bool = False, restore_shape: list[int] | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    places = sorted_indices.view((-1, 1) if probs is None else probs.shape)
    return unpermute_tokens_backward(
        grad_unpermuted_tokens, len(permuted_tokens), places, permuted_tokens, probs
    )


@kernel(native=_permute_as_native)
def moe_init_routing(
    x: Tensor, sources: Tensor, experts: Tensor, rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    in_order, order = experts.flatten().sort(stable=True)
    sorted_sources = sources.flatten()[order]
    return x[sorted_sources[:rows] % len(x)], _inverse(sorted_sources), in_order


@vendor_call()
def npu_moe_init_routing(
    x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int
) -> tuple[Tensor, Tensor, Tensor]:
    return moe_init_routing(x, row_idx, expert_idx, min(active_num, len(x)) * expert_idx.shape[1])


@kernel(native=_permute_as_native)
def moe_init_routing_v2(
    x: Tensor, experts: Tensor, scale: Tensor | None, offset: Tensor | None, rows: int, first: int,
    last: int, quantization: str, counting: str, gives_sources: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Only the experts from `first` up to `last` are on this rank. Their rows come first."""
    flat = experts.flatten().long()
    local, order = (flat - first).where(flat >= first, 2**31).sort(stable=True)
    is_local, tokens = local < last - first, order[:rows] // experts.shape[1]
    places = (
        order.int() if gives_sources else _inverse(order).where((flat >= first) & (flat < last), -1)
    )
    ends = (local[:, None] <= _count_up(x, last - first)).sum(0)
    counts = ends if counting == "ends" else ends.diff(prepend=ends.new_zeros(1))
    moved, row_scale = x[tokens], x.new_zeros(len(tokens), dtype=torch.float32)
    if quantization == "dynamic":
        smooth = 1 if scale is None or not rows else scale[local[:rows].clamp(max=len(scale) - 1)]
        moved, row_scale = quantize_rows(moved.float() * smooth)
    elif quantization == "static" and scale is not None and offset is not None:
        moved = rounded(moved.half() * scale.half() + offset.half(), torch.int8)
    elif scale is not None:
        row_scale = scale[tokens]
    return moved.where(is_local[:rows, None], 0), places, counts, row_scale


@vendor_call(
    refuses="int:drop_pad_mode=0 ScalarType?:x_dtype=None",
    ignores="int:expert_capacity=-1 bool:expert_tokens_num_flag=False",
)
def npu_moe_init_routing_v2(
    x: Tensor, expert_idx: Tensor, *, scale: Tensor | None = None, offset: Tensor | None = None,
    active_num: int = -1, expert_num: int = -1, expert_tokens_num_type: int = 0,
    quant_mode: int = -1, active_expert_range: list[int] | None = None, row_idx_type: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    call = "npu_moe_init_routing_v2"
    quantization = choose(call, "quant_mode", quant_mode, {-1: "", 0: "static", 1: "dynamic"})
    counting = choose(
        call, "expert_tokens_num_type", expert_tokens_num_type, {0: "ends", 1: "sizes"}
    )
    first, last = active_expert_range or (0, expert_num)
    if last <= first or (quantization == "static" and (scale is None or offset is None)):
        raise RuntimeError(
            f"{call}: expected a range of experts, and for quant_mode=0 a scale and an offset; "
            f"found the experts from {first} to {last}"
        )
    rows = min(active_num, expert_idx.numel()) if active_num > 0 else expert_idx.numel()
    options = rows, first, last, quantization, counting, bool(row_idx_type)
    return moe_init_routing_v2(x, expert_idx, scale, offset, *options)


@kernel(native=_unpermute_as_native, selects={"rows": _PLACED_ROWS})
def moe_finalize_routing(
    rows: Tensor, places: Tensor, weights: Tensor | None, skips: list[Tensor], bias: Tensor | None,
    experts: Tensor | None,
) -> Tensor:  # fmt: skip
    chosen = _rows_at(rows, places)
    if bias is not None and experts is not None:
        chosen = chosen + bias[experts.view(places.shape)]
    total = (chosen if weights is None else chosen * weights[..., None]).sum(1)
    return sum((skip.float() for skip in skips), total).to(rows.dtype)


@vendor_call()
def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor, skip1: Tensor | None, skip2: Tensor | None, bias: Tensor | None,
    scales: Tensor | None, expanded_src_to_dst_row: Tensor, export_for_source_row: Tensor | None,
    drop_pad_mode: int | None = 0, k: int | None = 1,
) -> Tensor:  # fmt: skip
    modes = {0: False, 1: False, 2: True, 3: True}
    is_by_token = choose("npu_moe_finalize_routing", "drop_pad_mode", drop_pad_mode or 0, modes)
    copies, flat = (k or 1) if scales is None else scales.shape[1], expanded_src_to_dst_row
    places = flat.view(-1, copies) if is_by_token else flat.view(copies, -1).T
    skips = [each for each in (skip1, skip2) if each is not None]
    rows = expanded_permuted_rows.flatten(0, -2)
    return moe_finalize_routing(rows, places, scales, skips, bias, export_for_source_row)


@kernel()
def moe_compute_expert_tokens(experts: Tensor, count: int) -> Tensor:
    return (experts[:, None] <= _count_up(experts, count)).sum(0).to(experts.dtype)


@vendor_call()
def npu_moe_compute_expert_tokens(sorted_expert_for_source_row: Tensor, num_expert: int) -> Tensor:
    return moe_compute_expert_tokens(sorted_expert_for_source_row, num_expert)
