"""Registers the "npu" device with torch, and says which function serves which ATen operator."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .backend import private
from .backend.memory import new_storage
from .npu import module as npu
from .npu.devices import device_index
from .operators import allocation, composites, copies
from .operators.launch import launch

aten = torch.ops.aten


def register_device() -> None:
    """Make "npu" a device of torch. Call this once in a process; it cannot be undone."""
    kernels: dict[private.Op, Callable[..., Any]] = {
        aten.empty.memory_format: allocation.empty,
        aten.empty_strided.default: allocation.empty_strided,
        aten.resize_.default: allocation.resize,
        private.TO_COPY: copies.to_copy,
        private.COPY_FROM: copies.copy,
    }
    for op in private.METADATA_OPS:
        kernels[op] = functools.partial(private.redispatch_to_cpu, op)
    for op in (aten.convolution.default, aten.convolution_backward.default):
        kernels[op] = functools.partial(launch, op)
    private.register_backend(npu, launch, kernels)
    private.set_storage_allocator(_allocate_storage)

    private.override_composite(private.HAS_COMPATIBLE_SHALLOW_COPY_TYPE, composites.can_share_data)
    private.override_composite(private.LSTM_CELL, composites.lstm_cell)
    private.override_composite(private.GRU_CELL, composites.gru_cell)
    private.override_composite(private.PAD_CIRCULAR, composites.pad_circular)
    private.override_composite(aten.scaled_dot_product_attention.default, composites.attention)
    setattr(torch.Tensor, "npu", _to_npu)  # noqa: B010


def _allocate_storage(device: Any, nbytes: int) -> Any:
    return new_storage(device_index(device), (nbytes,), torch.uint8)


def _to_npu(
    tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **named: Any
) -> Any:
    """`Tensor.npu`. The method that torch generates would ignore the current device."""
    return tensor.to(torch.device("npu", device_index(device)), non_blocking=non_blocking, **named)
