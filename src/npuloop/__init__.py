"""An Ascend NPU that runs on a Python event loop.

Each name loads its module on first use, so a program pays only for the parts that it needs.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import ops
    from .device.allocator import MallocPolicy
    from .device.dtypes import DataType, Format
    from .device.errors import (
        ArgumentError,
        CaptureError,
        DeadlockError,
        DumpError,
        NpuError,
        OutOfMemoryError,
        TaskError,
        TraceError,
    )
    from .kernels.rerun import rerun
    from .scheduler.api import annotate, get_device, host_work, pinned, pinned_empty
    from .scheduler.check.findings import CheckError, Finding, allow
    from .scheduler.collectives import Group, group
    from .scheduler.context import current
    from .scheduler.data_buffer import DataBuffer
    from .scheduler.device import Device
    from .scheduler.dump.compare import compare_dumps
    from .scheduler.dump.config import Dump
    from .scheduler.dump.reading import read_dumps
    from .scheduler.dump.sinks import MemorySink, Sink
    from .scheduler.event import Event
    from .scheduler.explore import explore
    from .scheduler.graph.capture import capture_mode
    from .scheduler.graph.graph import Graph
    from .scheduler.signals import Notify
    from .scheduler.simulation import Simulation, run
    from .scheduler.stream import Stream
    from .scheduler.tensor import Tensor
    from .scheduler.trace.trace import Trace
    from .tools.views import timeline

__all__ = [
    "ArgumentError",
    "CaptureError",
    "CheckError",
    "DataBuffer",
    "DataType",
    "DeadlockError",
    "Device",
    "Dump",
    "DumpError",
    "Event",
    "Finding",
    "Format",
    "Graph",
    "Group",
    "MallocPolicy",
    "MemorySink",
    "Notify",
    "NpuError",
    "OutOfMemoryError",
    "Simulation",
    "Sink",
    "Stream",
    "TaskError",
    "Tensor",
    "Trace",
    "TraceError",
    "allow",
    "annotate",
    "capture_mode",
    "compare_dumps",
    "current",
    "explore",
    "get_device",
    "group",
    "host_work",
    "ops",
    "pinned",
    "pinned_empty",
    "read_dumps",
    "rerun",
    "run",
    "timeline",
]

_HOMES = {
    "device.allocator": "MallocPolicy",
    "device.dtypes": "DataType Format",
    "device.errors": "ArgumentError CaptureError DeadlockError DumpError "
    "NpuError OutOfMemoryError TaskError TraceError",
    "kernels.rerun": "rerun",
    "scheduler.api": "annotate get_device host_work pinned pinned_empty",
    "scheduler.check.findings": "CheckError Finding allow",
    "scheduler.collectives": "Group group",
    "scheduler.context": "current",
    "scheduler.data_buffer": "DataBuffer",
    "scheduler.device": "Device",
    "scheduler.dump.compare": "compare_dumps",
    "scheduler.dump.config": "Dump",
    "scheduler.dump.reading": "read_dumps",
    "scheduler.dump.sinks": "MemorySink Sink",
    "scheduler.event": "Event",
    "scheduler.explore": "explore",
    "scheduler.graph.capture": "capture_mode",
    "scheduler.graph.graph": "Graph",
    "scheduler.signals": "Notify",
    "scheduler.simulation": "Simulation run",
    "scheduler.stream": "Stream",
    "scheduler.tensor": "Tensor",
    "scheduler.trace.trace": "Trace",
    "tools.views": "timeline",
}

if not TYPE_CHECKING:  # where it would make every misspelt name pass

    def __getattr__(name: str) -> object:
        if name in ("ops", "kernels"):
            return importlib.import_module(f".{name}", __name__)
        for home, names in _HOMES.items():
            if name in names.split():
                found = getattr(importlib.import_module(f".{home}", __name__), name)
                return globals().setdefault(name, found)
        raise AttributeError(f"module 'npuloop' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
