"""The simulated memory behind torch's tensors. It is attached to a storage, so views share it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ....device.dtypes import Array, DataType
from ....device.errors import ArgumentError, Code, NpuError
from ....device.layout import Layout, to_shape
from ....device.memory import View
from ....device.units import round_up
from ....scheduler.api.allocation import allocate, allocate_from_pool
from ....scheduler.api.functions import get_device
from ....scheduler.api.handles import runtime_of
from ....scheduler.api.stream import pool_of
from ....scheduler.api.tensor import Tensor, with_view
from ....scheduler.api.tensor import view_of as native_view_of
from ....scheduler.host.strand import HostCall
from . import private
from .state import State, current_state

_ALLOCATION_UNIT_BYTES = 512
_SHARED_TYPES = {1: np.uint8, 2: np.int16, 4: np.int32, 8: np.int64, 16: np.complex128}
"""For each element size, a type that both numpy and torch have."""
_DATA_TYPES = {
    dtype: kind
    for kind in DataType
    if kind.bits >= 8 and isinstance(dtype := getattr(torch, str(kind), None), torch.dtype)
}
TORCH_TYPES = {kind: dtype for dtype, kind in _DATA_TYPES.items()}


class _Allocation:
    """Keeps simulated memory alive for as long as a torch storage, and updates the statistics."""

    def __init__(self, state: State, tensor: Tensor) -> None:
        self.tensor = tensor
        self._state = state
        self._size = round_up(tensor.nbytes, _ALLOCATION_UNIT_BYTES)
        if tensor.device:
            index = tensor.device.index
            state.allocated[index] += self._size
            peaks = state.peaks
            peaks["allocated", index] = max(peaks["allocated", index], state.allocated[index])
            peaks["reserved", index] = max(peaks["reserved", index], reserved_bytes(state, index))

    def __del__(self) -> None:
        if device := self.tensor.device:
            self._state.allocated[device.index] -= self._size
        else:
            size = _pinned_block_size(self.tensor.nbytes)
            self._state.pinned_cache[size].append(native_view_of(self.tensor).buffer)


def reserved_bytes(state: State, device: int) -> int:
    """Return the bytes that the pools of a device's streams hold, whether in use or cached."""
    pools = (pool for pool in state.runtime.heap.pools if pool.device == device)
    return sum(pool.reserved_bytes for pool in pools)


def data_type(dtype: torch.dtype) -> DataType:
    """Return npuloop's type for a torch dtype, or raise ArgumentError if there is none."""
    if dtype not in _DATA_TYPES:
        raise ArgumentError(f"an NPU tensor cannot be {dtype}", Code.UNSUPPORTED_DATA_TYPE)
    return _DATA_TYPES[dtype]


def _allocation_shape(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Return the tensor's own shape where possible, so that findings use it, or else a flat one."""
    layout = Layout(tuple(shape), tuple(strides))
    elements = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return layout.shape if layout.contiguous else (elements,)


def new_storage(device: int, shape: Sequence[int], dtype: torch.dtype, operator: str = "") -> Any:
    """Allocate a storage from the pool of the device's current stream.

    `operator` names the operator whose output this is, if any. An output that the pool has a
    cached block for needs no host call of its own.
    """
    state = current_state()
    runtime = state.runtime
    pool = pool_of(state.stream(device))

    def call(is_cached: bool) -> HostCall:
        if is_cached and operator:
            return state.thread.last_call
        ns = 0 if is_cached else runtime.chip.malloc_call_ns
        return state.host_call("malloc" if operator else "empty", ns)

    sizes = to_shape(shape)
    kind = data_type(dtype)
    with runtime.lock:
        tensor = allocate_from_pool(get_device(device), pool, call, sizes, kind)
    storage = private.device_storage(device, tensor.address, tensor.nbytes)
    storage.npuloop_memory = _Allocation(state, tensor)
    return storage


def new_tensor(
    device: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    operator: str = "",
) -> torch.Tensor:
    """Allocate an uninitialized device tensor. `operator` is as for `new_storage`."""
    storage = new_storage(device, _allocation_shape(shape, strides), dtype, operator)
    return private.tensor_on_storage(storage, dtype, shape, strides)


def new_pinned(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Allocate a CPU tensor in pinned memory.

    As in torch, a freed block counts as reusable only after its copies have ended.
    """
    state = current_state()
    runtime = state.runtime
    sizes = _allocation_shape(shape, strides)
    cache = state.pinned_cache[_pinned_block_size(math.prod(sizes) * dtype.itemsize)]
    if cache and not cache[0].users:
        cache.pop(0)
        ns = 0
    else:
        ns = runtime.chip.malloc_call_ns
    kind = data_type(dtype)
    with runtime.lock:
        tensor = allocate(runtime, None, state.host_call("pin_memory", ns), sizes, kind)
    array = native_view_of(tensor).array()
    with private.no_dispatch():
        flat = as_torch(array.reshape(-1), dtype) if array.size else torch.empty(0, dtype=dtype)
        flat.untyped_storage().npuloop_memory = _Allocation(state, tensor)
        return flat.as_strided(shape, strides)


def _pinned_block_size(nbytes: int) -> int:
    """Round up to a power of two, as torch's host allocator does."""
    return 1 << max(nbytes - 1, 0).bit_length()


def memory_of(tensor: torch.Tensor) -> Tensor | None:
    """Return the whole simulated allocation behind a tensor, or None for pageable memory.

    Pinned memory counts as pageable once its simulation has ended.
    """
    memory: _Allocation | None = getattr(tensor.untyped_storage(), "npuloop_memory", None)
    if memory and runtime_of(memory.tensor).finished and not memory.tensor.device:
        return None
    return memory.tensor if memory else None


def view_of(tensor: torch.Tensor) -> View:
    """Return the part of simulated memory that a device tensor or a pinned tensor covers."""
    if (whole := memory_of(tensor)) is None:
        raise NpuError(
            f"expected a tensor that the simulation allocated, found one on {tensor.device}"
        )
    if runtime_of(whole).finished:
        raise ArgumentError(f"{whole.name!r} belongs to a finished simulation", Code.WRONG_CONTEXT)
    layout = Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
    return View(native_view_of(whole).buffer, data_type(tensor.dtype), layout)


def as_npuloop(tensor: torch.Tensor) -> Tensor:
    """Return an `npuloop.Tensor` that shares the elements of a torch tensor."""
    view = view_of(tensor)
    whole = memory_of(tensor)
    assert whole is not None
    return with_view(whole, view)


def as_torch(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """Share an array with torch, by way of a plain type: torch knows no extension type of numpy."""
    return torch.from_numpy(array.view(_SHARED_TYPES[array.itemsize])).view(dtype)


def as_numpy(tensor: torch.Tensor) -> Array:
    """Share a CPU tensor with numpy, even if its type is one that plain numpy lacks."""
    shared_type = getattr(torch, np.dtype(_SHARED_TYPES[tensor.itemsize]).name)
    with private.no_dispatch():
        array: Array = tensor.detach().resolve_conj().view(shared_type).numpy()
    return array.view(data_type(tensor.dtype).stored)


def cpu_alias(view: View, overwrite: bool = False) -> torch.Tensor:
    """Return a CPU tensor on the simulated bytes. `overwrite` says that all will be replaced."""
    return as_torch(view.array(overwrite), TORCH_TYPES[view.dtype])
