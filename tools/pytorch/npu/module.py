"""The module that programs see as `torch.npu`, with what torch expects of a device's module."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace

import torch

from ....scheduler.api.context import current, current_runtime, launcher, running
from ....scheduler.api.device import Devices
from ....scheduler.api.functions import get_device
from ....scheduler.api.handles import worker_of
from ....scheduler.graph.capture import Recording
from ..backend import memory
from ..backend.generator import get_rng_state, initial_seed, manual_seed, set_rng_state
from ..backend.state import current_state
from ..backend.unmodelled import fallback_getattr
from .devices import Device, device_index
from .graphs import NPUGraph, graph
from .streams import (
    Event,
    ExternalEvent,
    Stream,
    current_stream,
    default_stream,
    set_stream,
    stream,
)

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
]
manual_seed_all = manual_seed
StreamContext = stream
__getattr__ = fallback_getattr("torch.npu")


def is_available() -> bool:
    """Whether a run is in progress. Other tests in the same process thus see no device."""
    return bool(running.get() or launcher.get())


is_initialized = is_available
_initialized = True  # without this, checkpointing would not save the device's random state


def set_compile_mode(jit_compile: bool = False) -> None:
    """Accept the setting and ignore it, since no operator is compiled in either mode."""


def init() -> None:
    current()


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return len(current_runtime().slots[Devices]) if is_available() else 0


def current_device() -> int:
    return current_state().thread.device if is_available() else 0


def set_device(device: Device) -> None:
    current_state().thread.device = device_index(device)


@contextlib.contextmanager
def device(device: Device) -> Iterator[None]:
    before = current_device()
    set_device(device)
    try:
        yield
    finally:
        set_device(before)


def synchronize(device: Device = None) -> None:
    get_device(device_index(device)).synchronize()


def is_current_stream_capturing() -> bool:
    return is_available() and Recording in worker_of(current_state().stream()).slots


def graph_pool_handle() -> object:
    """Return a token for a capture's `pool` argument. Graphs share no memory through it."""
    return object()


def get_device_name(device: Device = None) -> str:
    return current_state().runtime.chip.name


def get_device_properties(device: Device = None) -> SimpleNamespace:
    chip = current_state().runtime.chip
    cores = {"cube_core_num": chip.cube_cores, "vector_core_num": chip.vector_cores}
    return SimpleNamespace(name=chip.name, total_memory=chip.memory_bytes, **cores)


def is_bf16_supported() -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def memory_allocated(device: Device = None) -> int:
    return current_state().allocated[device_index(device)]


def max_memory_allocated(device: Device = None) -> int:
    return current_state().peaks["allocated", device_index(device)]


def memory_reserved(device: Device = None) -> int:
    return memory.reserved_bytes(current_state(), device_index(device))


def max_memory_reserved(device: Device = None) -> int:
    return current_state().peaks["reserved", device_index(device)]


def reset_peak_memory_stats(device: Device = None) -> None:
    current_state().peaks["allocated", device_index(device)] = memory_allocated(device)
    current_state().peaks["reserved", device_index(device)] = memory_reserved(device)


def memory_stats(device: Device = None) -> dict[str, int]:
    return {
        "allocated_bytes.all.current": memory_allocated(device),
        "allocated_bytes.all.peak": max_memory_allocated(device),
        "reserved_bytes.all.current": memory_reserved(device),
        "reserved_bytes.all.peak": max_memory_reserved(device),
    }


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Return the free bytes and the total bytes of a device's memory."""
    total = current_state().runtime.chip.memory_bytes
    return total - memory_reserved(device), total


def empty_cache() -> None:
    for each in current_runtime().slots[Devices]:
        each.empty_cache()
