"""`torch.npu`, and what torch itself expects of a device's module."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace

import torch

from ...scheduler.api.context import current, launcher, running
from ...scheduler.api.functions import get_device
from . import memory
from .generator import get_rng_state, initial_seed, manual_seed, set_rng_state
from .state import state
from .streams import (
    Device,
    Event,
    ExternalEvent,
    NPUGraph,
    Stream,
    current_stream,
    default_stream,
    graph,
    index_of,
    set_stream,
    stream,
)
from .unmodelled import missing_from

__all__ = [
    "Event",
    "ExternalEvent",
    "NPUGraph",
    "Stream",
    "current_stream",
    "default_stream",
    "get_rng_state",
    "graph",
    "initial_seed",
    "manual_seed",
    "set_rng_state",
    "set_stream",
    "stream",
]  # fmt: skip
manual_seed_all, StreamContext = manual_seed, stream
__getattr__ = missing_from("torch.npu")


def is_available() -> bool:
    """Outside a run there is no device, so other tests in the process see none."""
    return bool(running.get() or launcher.get())


is_initialized = is_available
_initialized = True  # or checkpointing would not keep the device's random state


def set_compile_mode(jit_compile: bool = False) -> None:
    """Nothing is compiled, either way."""


def init() -> None:
    current()


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return len(current()._devices) if is_available() else 0


def current_device() -> int:
    return state().thread.device if is_available() else 0


def set_device(device: Device) -> None:
    state().thread.device = index_of(device)


@contextlib.contextmanager
def device(device: Device) -> Iterator[None]:
    before = current_device()
    set_device(device)
    try:
        yield
    finally:
        set_device(before)


def synchronize(device: Device = None) -> None:
    get_device(index_of(device)).synchronize()


def is_current_stream_capturing() -> bool:
    return is_available() and state().stream()._worker.recording is not None


def graph_pool_handle() -> object:
    return object()


def get_device_name(device: Device = None) -> str:
    return state().host.chip.name


def get_device_properties(device: Device = None) -> SimpleNamespace:
    chip = state().host.chip
    cores = {"cube_core_num": chip.cube_cores, "vector_core_num": chip.vector_cores}
    return SimpleNamespace(name=chip.name, total_memory=chip.memory_bytes, **cores)


def is_bf16_supported() -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def memory_allocated(device: Device = None) -> int:
    return state().allocated[index_of(device)]


def max_memory_allocated(device: Device = None) -> int:
    return state().peaks["allocated", index_of(device)]


def memory_reserved(device: Device = None) -> int:
    return memory.reserved(state(), index_of(device))


def max_memory_reserved(device: Device = None) -> int:
    return state().peaks["reserved", index_of(device)]


def reset_peak_memory_stats(device: Device = None) -> None:
    state().peaks["allocated", index_of(device)] = memory_allocated(device)
    state().peaks["reserved", index_of(device)] = memory_reserved(device)


def memory_stats(device: Device = None) -> dict[str, int]:
    return {
        "allocated_bytes.all.current": memory_allocated(device),
        "allocated_bytes.all.peak": max_memory_allocated(device),
        "reserved_bytes.all.current": memory_reserved(device),
        "reserved_bytes.all.peak": max_memory_reserved(device),
    }


def mem_get_info(device: Device = None) -> tuple[int, int]:
    total = state().host.chip.memory_bytes
    return total - memory_reserved(device), total


def empty_cache() -> None:
    for each in current()._devices:
        each.empty_cache()
