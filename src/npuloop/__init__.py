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
    from .scheduler.api.context import current
    from .scheduler.api.data_buffer import DataBuffer
    from .scheduler.api.device import Device
    from .scheduler.api.event import Event, Notify
    from .scheduler.api.explore import explore
    from .scheduler.api.functions import annotate, get_device, host_work, pinned, pinned_empty
    from .scheduler.api.graph import Graph
    from .scheduler.api.group import Group, group
    from .scheduler.api.simulation import Simulation, run
    from .scheduler.api.stream import Stream
    from .scheduler.api.tensor import Tensor
    from .scheduler.check.findings import CheckError, Finding, allow
    from .scheduler.debug.dumps.config import Dump
    from .scheduler.debug.dumps.sinks import MemorySink, Sink
    from .scheduler.graph.capture import capture_mode
    from .scheduler.trace.trace import Trace
    from .tools.dumps.compare import compare_dumps
    from .tools.dumps.reading import read_dumps
    from .tools.dumps.rerun import rerun
    from .tools.views.lazy import timeline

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
    "tools.dumps.rerun": "rerun",
    "scheduler.api.functions": "annotate get_device host_work pinned pinned_empty",
    "scheduler.check.findings": "CheckError Finding allow",
    "scheduler.api.group": "Group group",
    "scheduler.api.context": "current",
    "scheduler.api.data_buffer": "DataBuffer",
    "scheduler.api.device": "Device",
    "tools.dumps.compare": "compare_dumps",
    "scheduler.debug.dumps.config": "Dump",
    "tools.dumps.reading": "read_dumps",
    "scheduler.debug.dumps.sinks": "MemorySink Sink",
    "scheduler.api.event": "Event Notify",
    "scheduler.api.explore": "explore",
    "scheduler.graph.capture": "capture_mode",
    "scheduler.api.graph": "Graph",
    "scheduler.api.simulation": "Simulation run",
    "scheduler.api.stream": "Stream",
    "scheduler.api.tensor": "Tensor",
    "scheduler.trace.trace": "Trace",
    "tools.views.lazy": "timeline",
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
