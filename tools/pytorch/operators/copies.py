"""`Tensor.to` and `Tensor.copy_`: each becomes a transfer, a kernel, or one after the other."""

from typing import Any

import torch

from ..backend import private
from . import pinned
from .launch import launch
from .transfers import transfer, transfer_between_devices


def to_copy(
    tensor: torch.Tensor,
    *,
    dtype: Any = None,
    device: Any = None,
    non_blocking: bool = False,
    memory_format: Any = None,
    **_: Any,
) -> torch.Tensor:
    """Copy into a new tensor. The result of a non-blocking download is in pinned memory."""
    like = torch.empty_like(
        tensor, dtype=dtype, device="meta", memory_format=memory_format or torch.preserve_format
    )
    device = device or tensor.device
    if device.type == "meta":
        return like
    if device.type == "cpu" and non_blocking:
        return copy(tensor, pinned.empty_like(like), True)
    return copy(tensor, torch.empty_like(like, device=device), non_blocking)


def copy(src: torch.Tensor, dst: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """Copy `src` into `dst`, and return `dst`. At least one of them is on a device."""
    if dst.numel():
        _copy_resolved(*private.resolve_conj_and_neg(src, dst), non_blocking)
    return dst


def _copy_resolved(src: torch.Tensor, dst: torch.Tensor, non_blocking: bool) -> None:
    """Copy between tensors of which neither is a conjugate or a negative view."""
    same_device = src.device == dst.device
    alike = src.dtype is dst.dtype and src.shape == dst.shape
    if same_device and not (alike and src.is_contiguous() and dst.is_contiguous()):
        launch(torch.ops.aten.copy_.default, dst, src)
    elif not alike:
        # As in torch_npu, the device does the conversion: before a download, or after an upload.
        like, device = (dst, src.device) if dst.is_cpu else (src, dst.device)
        staged = torch.empty(like.shape, dtype=like.dtype, device=device)
        copy(src, staged, non_blocking)
        copy(staged, dst, non_blocking)
    elif not (same_device or src.is_cpu or dst.is_cpu):
        transfer_between_devices(src, dst)
    else:
        transfer(src, dst, non_blocking or same_device)
