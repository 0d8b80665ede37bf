"""Registers the "npu" device with torch, and says which function serves which ATen operator."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from .backend import private
from .backend.backward import on_forward_streams
from .backend.state import current_state, on_new_state
from .distributed.backend import register_backend
from .npu import devices, memory
from .npu.front_end import TorchFrontEnd
from .operators import allocation, composites, copies, pinned, storages
from .operators.autocast import register_autocast
from .operators.foreach import foreach_kernels
from .operators.launch import launch
from .patches import function_mode

aten = torch.ops.aten


def register_device(module: ModuleType) -> None:
    """Make "npu" a device of torch. Call this once in a process; it cannot be undone."""
    kernels: dict[private.Op, Callable[..., Any]] = {
        aten.empty.memory_format: allocation.empty,
        aten.empty_strided.default: allocation.empty_strided,
        aten.resize_.default: allocation.resize,
        aten.set_.source_Storage_storage_offset: allocation.set_,
        aten.set_.default: allocation.set_to_nothing,
        aten.histc.default: composites.histc,
        aten.record_stream.default: memory.record_stream,
        private.TO_COPY: copies.to_copy,
        private.COPY_FROM: copies.copy,
        **foreach_kernels(),
    }
    for op in private.METADATA_OPS:
        kernels[op] = functools.partial(private.redispatch_to_cpu, op)
    for op in (aten.convolution.default, aten.convolution_backward.default):
        kernels[op] = functools.partial(launch, op)
    private.register_backend(module, launch, kernels)
    private.serve_storages(storages.allocate, storages.METHODS)
    private.enclose_backward(_backward_pass)
    register_autocast()
    register_backend()
    on_new_state.append(TorchFrontEnd.add_to)

    private.override_composite(private.HAS_COMPATIBLE_SHALLOW_COPY_TYPE, composites.can_share_data)
    private.override_composite(private.LSTM_CELL, composites.lstm_cell)
    private.override_composite(private.GRU_CELL, composites.gru_cell)
    private.override_composite(aten.scaled_dot_product_attention.default, composites.attention)
    torch.Tensor.npu = _to_npu
    private.replace_for_npu(torch.Tensor, "__dlpack_device__", _dlpack_device)


def _dlpack_device(tensor: torch.Tensor) -> tuple[int, int]:
    return torch.utils.dlpack.DLDeviceType.kDLExtDev, tensor.device.index


@contextlib.contextmanager
def _backward_pass(outputs: Any, gradients: Any, inputs: Any) -> Iterator[None]:
    with contextlib.ExitStack() as scope:
        if devices.is_initialized():
            scope.enter_context(function_mode.active())
            if current_state().backward_pins_memory:
                scope.enter_context(private.pinning_for_cpp(pinned.empty_like))
            scope.enter_context(on_forward_streams(current_state(), outputs, gradients, inputs))
        yield


def _to_npu(
    tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **named: Any
) -> Any:
    """`Tensor.npu`. The method that torch generates would ignore the current device."""
    target = torch.device("npu", devices.device_index(device))
    return tensor.to(target, non_blocking=non_blocking, **named)
