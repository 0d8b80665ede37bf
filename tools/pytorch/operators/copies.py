"""`Tensor.to` and `Tensor.copy_`, in the steps that torch_npu takes.

Only contiguous memory of one type crosses between the host and a device. Whatever else a copy
needs is done before or after, and a temporary tensor on the host is pageable.
"""

from typing import Any

import torch

from ....scheduler.check.findings import allow
from ..backend import private
from ..backend.state import current_state
from ..backend.wording import chip_refuses
from . import pinned
from .allocation import empty_strided
from .launch import launch
from .transfers import transfer, transfer_between_devices


def to_copy(
    tensor: torch.Tensor,
    *,
    dtype: Any = None,
    device: Any = None,
    non_blocking: bool = False,
    memory_format: Any = None,
    pin_memory: bool | None = None,
    **_: Any,
) -> torch.Tensor:
    """Copy into a new tensor. The result of a non-blocking download is in pinned memory."""
    memory_format = memory_format or torch.preserve_format
    like = torch.empty_like(tensor, dtype=dtype, device="meta", memory_format=memory_format)
    device = device or tensor.device
    if device.type == "meta":
        return like
    _advise_on_conversion(tensor, like, device, memory_format)
    if device.type == "cpu" and (non_blocking or pin_memory):
        return copy(tensor, pinned.empty_like(like), non_blocking)
    allocate: Any = empty_strided if device.type == "npu" else torch.empty_strided
    result = allocate(like.shape, like.stride(), dtype=like.dtype, device=device)
    return copy(tensor, result, non_blocking)


def advise_on_memory_format(call: str, memory_format: Any) -> None:
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        what = f"torch_npu refuses memory_format={memory_format}"
        chip_refuses(current_state().runtime, call, what, "leave the memory format out")


def _advise_on_conversion(
    tensor: torch.Tensor, like: torch.Tensor, device: torch.device, memory_format: Any
) -> None:
    runtime = current_state().runtime
    advise_on_memory_format("aten::to", memory_format)
    becomes_double = like.dtype is torch.float64 and tensor.dtype is not torch.float64
    # Libraries, such as torch's own GradScaler, ask for float64 and do well enough without it.
    sites = runtime.sites
    if becomes_double and device == tensor.device and sites.with_library(1) not in sites.pairs:
        what = "torch_npu casts to float32 where a program asks for float64"
        chip_refuses(runtime, "aten::to", what, "use float32, or move the tensor to the CPU")


def copy(src: torch.Tensor, dst: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """Copy `src` into `dst`, and return `dst`. At least one of them is on a device."""
    if not torch.is_tensor(src):  # A number that C++ passed as a tensor arrives as a number.
        return dst.fill_(src)
    if dst.numel():
        source, target = private.resolve_conj_and_neg(src, dst)
        step = _upload if src.is_cpu else _download if dst.is_cpu else _on_devices
        step(source, target, non_blocking)
    return dst


def _upload(src: torch.Tensor, dst: torch.Tensor, non_blocking: bool) -> None:
    dtype = src.dtype if non_blocking else dst.dtype
    if not _is_packed(src, dst.shape, dtype):
        src = _on_host(src, torch.empty(dst.shape, dtype=dtype, device="cpu"))
    if _is_packed(dst, dst.shape, dtype):
        transfer(src, dst, non_blocking)
    else:
        transfer(src, staged := dst.new_empty(dst.shape, dtype=dtype), non_blocking)
        _on_devices(staged, dst)


def _download(src: torch.Tensor, dst: torch.Tensor, non_blocking: bool) -> None:
    dtype = dst.dtype if non_blocking else src.dtype
    if not _is_packed(src, dst.shape, dtype):
        _on_devices(src, staged := src.new_empty(dst.shape, dtype=dtype))
        src = staged
    if _is_packed(dst, dst.shape, dtype):
        transfer(src, dst, non_blocking)
    else:
        transfer(src, staged := torch.empty(dst.shape, dtype=dtype, device="cpu"), non_blocking)
        _on_host(staged, dst)


def _on_devices(src: torch.Tensor, dst: torch.Tensor, non_blocking: bool = True) -> None:
    is_alike = src.dtype is dst.dtype and src.shape == dst.shape
    if src.device != dst.device:
        staged = dst if is_alike else dst.new_empty(src.shape, dtype=src.dtype)
        transfer_between_devices(src, staged)
        if not is_alike:
            _on_devices(staged, dst)
    elif is_alike and src.is_contiguous() and dst.is_contiguous():
        transfer(src, dst, non_blocking=True)
    else:
        launch(torch.ops.aten.copy_.default, dst, src)


def _on_host(src: torch.Tensor, dst: torch.Tensor) -> torch.Tensor:
    with allow("uninitialized"):
        pinned.report_access(src, "copy_", is_write=False)
    pinned.report_access(dst, "copy_", is_write=True)
    with private.no_dispatch():
        return dst.copy_(src)


def _is_packed(tensor: torch.Tensor, shape: torch.Size, dtype: torch.dtype) -> bool:
    return tensor.dtype is dtype and tensor.shape == shape and tensor.is_contiguous()
