"""The calls of `torch.npu` that steer the caching allocator."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ....scheduler.api.handles import worker_of
from ....scheduler.api.tensor import view_of
from ....scheduler.graph.capture import recordings_of
from ....scheduler.memory.block import Block
from ..backend import memory as backend_memory
from ..backend.allocator import Allocator, new_pool_id
from ..backend.state import current_state
from ..backend.streams import stream_with_handle
from ..backend.unmodelled import not_modelled
from . import devices, memory_reports
from .devices import DeviceLike
from .streams import Stream, native_of


def _allocator(device: DeviceLike) -> Allocator:
    return current_state().allocators[devices.device_index(device)]


def empty_cache() -> None:
    """Wait for each device that is in use, and give its free segments back."""
    if not devices.is_initialized():
        return
    state = current_state()
    is_capturing = bool(recordings_of(state.runtime.running_process()).open)
    for allocator in state.allocators:
        if allocator.pools:
            if not is_capturing:
                allocator.device.synchronize()
            with state.runtime.lock:
                allocator.refresh()
            allocator.device.empty_cache()


def host_empty_cache() -> None:
    state = current_state()
    with state.runtime.lock:
        state.runtime.heap.process_dropped()
        state.host_allocator.empty()


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError(f"Invalid type of fraction: expected float, found {fraction!r}")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: expected 0 to 1, found {fraction}")
    _allocator(device).fraction = fraction


def get_per_process_memory_fraction(device: DeviceLike = None) -> float:
    fraction = _allocator(device).fraction
    return 1.0 if fraction is None else fraction


def get_allocator_backend() -> str:
    return "native"


def _set_allocator_settings(settings: str) -> None:
    for allocator in current_state().allocators:
        allocator.configure(settings)


def caching_allocator_alloc(size: int, device: DeviceLike = None, stream: Any = None) -> int:
    """Allocate bytes that no tensor owns, and return their address."""
    state, index = current_state(), devices.device_index(device)
    if stream is None:
        owner = state.stream(index)
    elif isinstance(stream, int):
        owner = stream_with_handle(state, index, stream)
    else:
        owner = native_of(stream, "caching_allocator_alloc")
    storage = backend_memory.new_storage(owner, (size,), torch.uint8)
    state.objects[caching_allocator_alloc, storage.data_ptr()] = storage
    return storage.data_ptr()


def caching_allocator_delete(mem_ptr: int) -> None:
    if current_state().objects.pop((caching_allocator_alloc, mem_ptr), None) is None:
        raise RuntimeError(f"expected an address from caching_allocator_alloc, found {mem_ptr:#x}")


def record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    """`Tensor.record_stream`."""
    backend_memory.record_stream(tensor, native_of(stream, "record_stream"))


def erase_stream(tensor: torch.Tensor, stream: Stream) -> None:
    """Undo `record_stream`."""
    buffer = view_of(backend_memory.as_npuloop(tensor)).buffer
    if block := buffer.slots.get(Block):
        block.recorded_streams.pop(worker_of(native_of(stream, "erase_stream")), None)


_erase_stream = erase_stream


class MemPool:
    """A private pool, whose free segments stay reserved for as long as this object lives."""

    def __init__(
        self, allocator: Any = None, use_on_oom: bool = False, no_split: bool = False
    ) -> None:
        if allocator or use_on_oom or no_split:
            raise not_modelled("a MemPool with an allocator, use_on_oom or no_split")
        self.id = new_pool_id()
        for each in current_state().allocators:
            each.keep(self.id)
            weakref.finalize(self, each.let_go, self.id, frees_cache=True).atexit = False

    def use_count(self) -> int:
        return _allocator(None).users[self.id]

    def snapshot(self) -> list[dict[str, Any]]:
        return memory_reports.memory_snapshot(self.id)


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, device: DeviceLike = None) -> Iterator[None]:
    """Make the calling thread allocate from `pool` within a scope."""
    allocator, thread = _allocator(device), current_state().thread
    before = thread.mem_pools
    thread.mem_pools = before | {allocator.device.index: pool.id}
    allocator.keep(pool.id)
    try:
        yield
    finally:
        allocator.let_go(pool.id)
        thread.mem_pools = before
