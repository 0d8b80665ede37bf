"""An Ascend NPU that runs on a Python event loop."""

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
