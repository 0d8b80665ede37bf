"""`torch_npu.contrib.transfer_to_npu`, which sends a program for CUDA to the NPU."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.distributed import device_mesh

from ....scheduler.stdlib.patching import Patch, replacing, wrapping
from ..backend import private
from ..backend.settings import settings
from ..distributed.vendor import ProcessGroupHCCL, is_hccl_available

_SUBMODULES = "amp", "memory", "random", "streams", "graphs"


def to_npu(value: Any) -> Any:
    """Return the NPU in place of a CUDA device, once the program has asked for that."""
    if not settings.cuda_means_npu:
        return value
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if isinstance(value, str) and value.partition(":")[0] == "cuda":
        return value.replace("cuda", "npu")
    if type(value) is dict:
        return {to_npu(key): to_npu(each) for key, each in value.items()}
    return value


def call_on_npu(function: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    return function(*map(to_npu, args), **{name: to_npu(each) for name, each in named.items()})


def patches(npu: ModuleType, profiler: ModuleType) -> list[Patch]:
    """The arguments of torch's operators are changed elsewhere, by a function mode."""
    replaced: list[tuple[Any, str, Any]] = [
        *_counterparts(torch.cuda, npu),
        (torch.cuda, "CUDAGraph", npu.NPUGraph),
        (torch.cuda, "DoubleTensor", npu.FloatTensor),
        (torch.Tensor, "cuda", torch.Tensor.npu),
        (torch.Tensor, "is_cuda", torch.Tensor.is_npu),
        (torch.nn.Module, "cuda", torch.nn.Module.npu),
        (torch.distributed, "is_nccl_available", is_hccl_available),
        (torch.distributed, "ProcessGroupNCCL", ProcessGroupHCCL),
        *[
            (torch.profiler, name, getattr(profiler, name))
            for name in ("profile", "tensorboard_trace_handler", "ProfilerActivity")
        ],
    ]
    for name in _SUBMODULES:
        replaced += _counterparts(getattr(torch.cuda, name), getattr(npu, name))
    take_devices = [
        (torch, "load"),
        (torch, "get_device_module"),
        (torch.amp.autocast, "__init__"),
        (torch.amp.GradScaler, "__init__"),
        (private.DeviceContext, "__init__"),
        (torch.distributed, "init_process_group"),
        (device_mesh, "init_device_mesh"),
        (device_mesh.DeviceMesh, "__init__"),
        (torch.nn.parallel.DistributedDataParallel, "__init__"),
    ]
    return [
        *[(owner, name, replacing(new)) for owner, name, new in replaced],
        *[(owner, name, wrapping(call_on_npu)) for owner, name in take_devices],
    ]


def _counterparts(cuda: ModuleType, npu: ModuleType) -> list[tuple[Any, str, Any]]:
    found = []
    for name in dir(npu):
        value = getattr(npu, name)
        if not (name.startswith("_") or isinstance(value, ModuleType)) and hasattr(cuda, name):
            takes_device = callable(value) and not isinstance(value, type)
            if takes_device:
                value = functools.update_wrapper(functools.partial(call_on_npu, value), value)
            found.append((cuda, name, value))
    return found
