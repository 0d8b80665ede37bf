"""Our own versions of the ATen operators for which torch's do not suit this device."""

from typing import Any

import torch
from torch import Tensor

from ..backend import private
from .launch import launch


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    """Run attention as one task if the CPU's fused kernel accepts the call.

    Otherwise attention is decomposed, and takes the time of its parts.
    """
    tensors = query, key, value
    mask_fits = attn_mask is None or (
        attn_mask.ndim in (2, 4) and not attn_mask.requires_grad and not is_causal
    )
    can_fuse = (
        all(each.ndim == 4 and each.numel() and each.stride(-1) == 1 for each in tensors)
        and not dropout_p
        and key.shape == value.shape
        and query.shape[::3] == key.shape[::3]  # the batch and the head size
        and mask_fits
        and (enable_gqa or query.shape[1] == key.shape[1])
    )
    if not can_fuse:
        return torch.ops.aten.scaled_dot_product_attention.default.decompose(
            *tensors, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(
            ~attn_mask, -torch.inf
        )
    return private.fused_attention(*tensors, 0.0, is_causal, attn_mask=attn_mask, scale=scale)


def histc(tensor: Tensor, *args: Any) -> Any:
    """torch_npu counts integers too, which the CPU's kernel refuses."""
    floats = tensor if tensor.is_floating_point() else tensor.float()
    return launch(torch.ops.aten.histc.default, floats, *args).to(tensor.dtype)


def can_share_data(*tensors: Tensor) -> bool:
    """Allow `a.data = b` between dense tensors, whether on the CPU or on the NPU.

    Otherwise moving a module would replace its parameters, which would untie shared weights and
    leave an optimizer with the old ones.
    """
    return all(
        each.layout is torch.strided and not (each.is_meta or each.is_quantized) for each in tensors
    )


def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The fused LSTM cell, which torch expects of a device, and has no CPU kernel for."""
    gates = _add_bias(input_gates, input_bias) + _add_bias(hidden_gates, hidden_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The fused GRU cell, which torch expects of a device, and has no CPU kernel for."""
    from_input = _add_bias(input_gates, input_bias)
    from_hidden = _add_bias(hidden_gates, hidden_bias)
    width = 2 * hidden.shape[1]
    gates = (from_input[:, :width] + from_hidden[:, :width]).sigmoid()
    reset_gate, update_gate = gates.chunk(2, 1)
    candidate = (from_input[:, width:] + reset_gate * from_hidden[:, width:]).tanh()
    return torch.lerp(candidate, hidden, update_gate), gates


def _add_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias
