"""The parts of `torch_npu._C` that other projects call."""

from typing import Any

import torch

from ....scheduler.api.graph import TaskGroup
from ..backend import private
from ..backend.memory import weak_alias
from . import devices, memory, streams
from .mstx import ranges

_npu_getDevice = devices.current_device
_npu_setDevice = devices.set_device
_npu_getDeviceCount = devices.device_count
_npu_synchronize = devices.synchronize
_npu_emptyCache = memory.empty_cache
_npu_hostEmptyCache = memory.host_empty_cache
_weak_ref_tensor = weak_alias
_NPUStreamBase = private.Stream
_NPUEventBase = private.Event
_NPUTaskGroupHandle = TaskGroup
_mstx = ranges


def _empty_strided_npu(sizes: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device="npu")


def _npu_getCurrentRawStream(device: Any) -> int:
    return streams.current_stream(device).npu_stream


_npu_getCurrentRawStreamNoWait = _npu_getCurrentRawStream
