"""The simulated memory behind torch's tensors. It is attached to a storage, so views share it."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from ....device.dtypes import Array, DataType, Format
from ....device.errors import ArgumentError, Code, NpuError
from ....device.layout import Layout, Shape, to_shape
from ....device.memory import Buffer, View
from ....device.storage import Storage
from ....scheduler.api.allocation import allocate, label
from ....scheduler.api.context import running
from ....scheduler.api.device import Device
from ....scheduler.api.functions import get_device
from ....scheduler.api.handles import runtime_of, worker_of
from ....scheduler.api.stream import Stream
from ....scheduler.api.tensor import Tensor, with_view
from ....scheduler.api.tensor import view_of as native_view_of
from ....scheduler.check.checker import Checker
from ....scheduler.host.runtime import Runtime
from ....scheduler.memory.lease import Lease
from . import private
from .host_allocator import HostAllocator
from .state import State, current_state

_SHARED_TYPES = {1: np.uint8, 2: np.int16, 4: np.int32, 8: np.int64, 16: np.complex128}
"""For each element size, a type that both numpy and torch have."""
_DATA_TYPES = {
    dtype: kind
    for kind in DataType
    if kind.bits >= 8 and isinstance(dtype := getattr(torch, str(kind), None), torch.dtype)
}
_ND = Format.ND
TORCH_TYPES = {kind: dtype for dtype, kind in _DATA_TYPES.items()}


class Memory:
    """What a torch storage stands for. It keeps the simulated memory for as long as it lives."""

    def __init__(self, tensor: Tensor, offset_bytes: int = 0) -> None:
        self.tensor = tensor
        self.buffer = native_view_of(tensor).buffer
        self.offset_bytes = offset_bytes
        """Where in the allocation the storage starts."""
        self.format: int | None = None
        """The format that `npu_format_cast` has labelled it with."""


class _PinnedMemory(Memory):
    def __init__(self, tensor: Tensor, allocator: HostAllocator) -> None:
        super().__init__(tensor)
        self._allocator = allocator

    def __del__(self) -> None:
        self._allocator.give_back(self.buffer)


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


def new_storage(
    stream: Stream, shape: Sequence[int], dtype: torch.dtype, operator: str = ""
) -> Any:
    """Allocate a storage from a pool of `stream`.

    `operator` names the operator whose output this is, if any. An output that the pool has a
    cached block for needs no host call of its own.
    """
    return _new_storage(current_state(), stream, to_shape(shape), data_type(dtype), operator)


def _new_storage(state: State, stream: Stream, shape: Shape, kind: DataType, operator: str) -> Any:
    runtime, device = state.runtime, stream.device
    buffer = Buffer("", device.index, shape, kind)
    allocator = state.allocators[device.index]
    capture = state.capture_of(stream)
    pool_id = capture[0] if capture else state.thread.mem_pools.get(device.index)
    with runtime.lock:
        pool = allocator.pool_for(pool_id, worker_of(stream), buffer.nbytes)
        block = pool.take_cached(buffer.nbytes) if buffer.nbytes else None
        must_grow = buffer.nbytes > 0 and block is None
        if must_grow or not operator:
            ns = runtime.chip.malloc_call_ns if must_grow else 0
            state.host_call("malloc" if operator else "empty", ns, 2)
        label(runtime, state.thread.last_call, buffer, None, _ND)
        if must_grow:
            block = allocator.grow(pool, buffer, device.synchronize)
        lease = pool.assign(block, buffer) if block else None
        # A pipeline runs its stages on such tensors to learn their shapes, and drops the results.
        line = None if operator else runtime.sites.library_line(buffer.site)
        is_dummy = line and private.is_in_torch(line, "distributed", "pipelining")
        if is_dummy and (checker := runtime.slots.get(Checker)):
            checker.mark_initialized(buffer)
    return _storage_over(device, buffer, lease, buffer.nbytes)


def _storage_over(
    device: Device, buffer: Buffer, lease: Lease | None, nbytes: int, offset_bytes: int = 0
) -> Any:
    storage = private.device_storage(device.index, buffer.address + offset_bytes, nbytes)
    storage.npuloop_memory = _memory_over(device, buffer, lease, offset_bytes)
    return storage


def _memory_over(device: Device, buffer: Buffer, lease: Lease | None, offset_bytes: int) -> Memory:
    view = View(buffer, buffer.dtype, buffer.whole)
    return Memory(Tensor(runtime_of(device), device, view, lease, _ND), offset_bytes)


class Blank(NamedTuple):
    """All that a tensor's shape, strides and dtype decide, worked out once for many tensors."""

    layout: Layout
    dtype: torch.dtype
    kind: DataType
    allocation_shape: Shape
    """It has as many elements as lie from the tensor's first to its last."""
    allocation_size: int

    @staticmethod
    def of(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> "Blank":
        sizes = to_shape(_allocation_shape(shape, strides))
        layout = Layout(tuple(shape), tuple(strides))
        return Blank(layout, dtype, data_type(dtype), sizes, math.prod(sizes))

    def view_of(self, tensor: torch.Tensor, runtime: Runtime) -> View:
        """Do what `view_of` does, more quickly, for a tensor of this description."""
        memory: Memory | None = getattr(tensor.untyped_storage(), "npuloop_memory", None)
        if not memory or memory.offset_bytes or runtime_of(memory.tensor) is not runtime:
            return view_of(tensor)
        layout, offset = self.layout, tensor.storage_offset()
        if (offset + self.allocation_size) * self.kind.stored_bytes > memory.buffer.stored_bytes:
            return view_of(tensor)
        if offset:
            layout = Layout(layout.shape, layout.strides, offset)
        return View(memory.buffer, self.kind, layout)


def allocate_blank(
    state: State, stream: Stream, blank: Blank, operator: str
) -> tuple[torch.Tensor, View]:
    """Allocate an uninitialized device tensor. `operator` is as for `new_storage`."""
    layout, dtype, kind, allocation_shape, _ = blank
    storage = _new_storage(state, stream, allocation_shape, kind, operator)
    tensor = private.tensor_on_storage(storage, dtype, layout.shape, layout.strides)
    return tensor, View(storage.npuloop_memory.buffer, kind, layout)


def new_tensor(
    stream: Stream,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    operator: str = "",
) -> torch.Tensor:
    return allocate_blank(current_state(), stream, Blank.of(shape, strides, dtype), operator)[0]


def weak_alias(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor at the same address, which does not keep the memory."""
    memory, nbytes = expect_memory(tensor), tensor.untyped_storage().nbytes()
    device = get_device(memory.buffer.device or 0)
    storage = _storage_over(device, memory.buffer, None, nbytes, memory.offset_bytes)
    storage.npuloop_memory.format = memory.format
    alias = private.tensor_on_storage(storage, tensor.dtype, (0,), (1,))
    return private.set_storage(
        alias, storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def new_pinned(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Allocate a CPU tensor in pinned memory."""
    state = current_state()
    runtime = state.runtime
    sizes, kind = _allocation_shape(shape, strides), data_type(dtype)
    with runtime.lock:
        runtime.heap.process_dropped()
        is_cached = state.host_allocator.take(math.prod(sizes) * dtype.itemsize)
        call = state.host_call("pin_memory", 0 if is_cached else runtime.chip.malloc_call_ns)
        tensor = allocate(runtime, None, call, sizes, kind)
    if not runtime.values:
        buffer = native_view_of(tensor).buffer
        buffer.storage = Storage.of_zeros(buffer.stored_bytes, is_writable=True)
        buffer.known = True
    array = native_view_of(tensor).array()
    with private.no_dispatch():
        flat = as_torch(array.reshape(-1), dtype) if array.size else torch.empty(0, dtype=dtype)
        flat.untyped_storage().npuloop_memory = _PinnedMemory(tensor, state.host_allocator)
        return flat.as_strided(shape, strides)


def memory_of(tensor: torch.Tensor) -> Memory | None:
    """Return the simulated memory behind a tensor, or None for pageable memory.

    Pinned memory counts as pageable once its simulation has ended.
    """
    storage = tensor.untyped_storage()
    memory: Memory | None = getattr(storage, "npuloop_memory", None)
    if memory is None and storage.device.type == "npu":
        memory = storage.npuloop_memory = _find_memory(storage)
    is_stale = memory and not memory.tensor.device and runtime_of(memory.tensor).finished
    return None if is_stale else memory


def _find_memory(storage: Any) -> Memory | None:
    """torch has made a storage from an address, as it does for DLPack."""
    address = storage.data_ptr()
    if not storage.nbytes():
        empty = Buffer("empty", storage.device.index, (0,), DataType.UINT8)
        return _memory_over(get_device(storage.device.index), empty, None, 0)
    buffer = current_state().runtime.heap.find(address)
    if buffer is None:
        return None
    return _memory_over(get_device(buffer.device or 0), buffer, None, address - buffer.address)


def expect_memory(tensor: torch.Tensor) -> Memory:
    if (memory := memory_of(tensor)) is None:
        raise NpuError(
            f"expected a tensor that the simulation allocated, found one on {tensor.device}"
        )
    if runtime_of(memory.tensor).finished:
        why = f"{memory.tensor.name!r} belongs to a finished simulation"
        raise ArgumentError(why, Code.WRONG_CONTEXT)
    if (simulation := running.get()) and runtime_of(simulation) is not runtime_of(memory.tensor):
        why = f"{memory.tensor.name!r} belongs to another simulation"
        raise ArgumentError(why, Code.WRONG_CONTEXT)
    return memory


def view_of(tensor: torch.Tensor) -> View:
    """Return the part of simulated memory that a device tensor or a pinned tensor covers."""
    memory = expect_memory(tensor)
    buffer = memory.buffer
    offset = tensor.storage_offset() + memory.offset_bytes // tensor.itemsize
    view = View(
        buffer, data_type(tensor.dtype), Layout(tuple(tensor.shape), tensor.stride(), offset)
    )
    if view.footprint().stop > buffer.stored_bytes and tensor.numel():
        raise RuntimeError(
            f"expected a storage of at least {view.footprint().stop} bytes for a tensor of shape "
            f"{list(tensor.shape)}, found {buffer.stored_bytes}: it has been resized"
        )
    return view


def as_npuloop(tensor: torch.Tensor) -> Tensor:
    """Return an `npuloop.Tensor` that shares the elements of a torch tensor."""
    return with_view(expect_memory(tensor).tensor, view_of(tensor))


def record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    expect_memory(tensor).tensor.record_stream(stream)


def as_torch(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """Share an array with torch, by way of a plain type: torch knows no extension type of numpy."""
    return torch.from_numpy(array.view(_SHARED_TYPES[array.itemsize])).view(dtype)


def as_numpy(tensor: torch.Tensor) -> Array:
    """Share a contiguous CPU tensor with numpy. `Tensor.numpy` would forbid a later resize."""
    interface = {"data": (tensor.data_ptr(), False), "shape": (tensor.nbytes,), "typestr": "u1"}
    array = np.asarray(
        SimpleNamespace(__array_interface__=interface, owner=tensor.untyped_storage())
    )
    return array.view(data_type(tensor.dtype).stored).reshape(tensor.shape)


def cpu_alias(view: View, overwrite: bool = False) -> torch.Tensor:
    """Return a CPU tensor on the simulated bytes. `overwrite` says that all will be replaced."""
    dtype = TORCH_TYPES[view.dtype]
    if not view.layout.size:
        return torch.empty_strided(
            view.layout.shape, view.layout.strides, dtype=dtype, device="cpu"
        )
    return as_torch(view.array(overwrite), dtype)
