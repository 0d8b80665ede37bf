"""Serves `torch.Stream`, `torch.Event`, `torch.Generator` and `torch.accelerator`.

Their C++ code asks a device guard, and a guard that is written in Python knows no streams.
"""

from collections.abc import Callable
from typing import Any

import torch

from ....scheduler.stdlib.patching import Patch, replacing, stand_in_class
from ..backend import private
from ..backend.generator import Generator
from ..backend.unmodelled import Unmodelled
from ..npu import devices, graphs, memory, memory_reports, random, streams
from ..npu.events import Event
from .cuda import to_npu


def patches() -> list[Patch]:
    classes = {"Stream": _new_stream, "Event": _new_event, "Generator": _new_generator}
    found = [_with_constructor(name, new) for name, new in classes.items()]
    replaced = [(torch._C, f"_accelerator_{name}", each) for name, each in _ACCELERATOR.items()]
    replaced.append((torch.accelerator, "Graph", Graph))
    return found + [
        (owner, name, replacing(new))
        for owner, name, new in replaced
        if hasattr(owner, name)  # The versions of torch differ.
    ]


def _with_constructor(name: str, new: Callable[..., Any]) -> Patch:
    return torch, name, lambda original: stand_in_class(original, new)


def _is_npu(device: Any) -> bool:
    """To these classes, no device means the accelerator, and so does a number."""
    return device is None or isinstance(device, int) or torch.device(device).type == "npu"


def _new_stream(*args: Any, **named: Any) -> Any:
    ids = dict(zip(("stream_id", "device_index", "device_type"), args, strict=False)) | named
    if "device_type" in ids:
        is_ours = ids["device_type"] == private.DEVICE_TYPE
        return streams.Stream(**ids) if is_ours else private.Stream(**ids)
    device = to_npu(args[0] if args else named.pop("device", None))
    return (streams.Stream if _is_npu(device) else private.Stream)(device, **named)


def _new_event(device: Any = None, **options: Any) -> Any:
    return Event(**options) if _is_npu(to_npu(device)) else private.Event(device, **options)


def _new_generator(device: Any = "cpu") -> Any:
    device = to_npu(device)
    if device is None or not _is_npu(device):
        return private.Generator(device or "cpu")
    return Generator(torch.device("npu", devices.device_index(device)))


def _exchange_device(index: int) -> int:
    before = devices.current_device()
    devices.set_device(index)
    return before


class Graph(graphs.NPUGraph):
    """`torch.accelerator.Graph`, which captures the current stream."""

    def __init__(
        self, keep_graph: bool = False, *, pool: Any = None, capture_error_mode: str = "default"
    ) -> None:
        super().__init__()
        self._options = pool, "global" if capture_error_mode == "default" else capture_error_mode

    def capture_begin(self) -> None:  # type: ignore[override]
        super().capture_begin(*self._options)

    def instantiate(self) -> None:
        """A graph is ready as soon as its capture has ended."""

    def __enter__(self) -> None:
        devices.synchronize()
        memory.empty_cache()
        self.capture_begin()

    def __exit__(self, *raised: Any) -> None:
        self._end(*raised)


_ACCELERATOR: dict[str, Callable[..., Any]] = {
    "getDeviceIndex": devices.current_device,
    "setDeviceIndex": devices.set_device,
    "exchangeDevice": _exchange_device,
    "maybeExchangeDevice": _exchange_device,
    "getDeviceCapability": Unmodelled("torch.accelerator.get_device_capability"),
    "getDefaultGenerator": random.default_generators.__getitem__,
    "synchronizeDevice": devices.synchronize,
    "getStream": streams.current_stream,
    "setStream": streams.set_stream,
    "isAllocatorInitialized": devices.is_initialized,
    "emptyCache": memory.empty_cache,
    "emptyHostCache": memory.host_empty_cache,
    "getDeviceStats": memory_reports.memory_stats_as_nested_dict,
    "getMemoryInfo": memory_reports.mem_get_info,
    "resetAccumulatedStats": memory_reports.reset_accumulated_memory_stats,
    "resetPeakStats": memory_reports.reset_peak_memory_stats,
    "setAllocatorSettings": memory._set_allocator_settings,
}
