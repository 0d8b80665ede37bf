"""The devices of `torch.npu`: which there are, which is current, and what each is."""

import contextlib
import os
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from ....device.errors import ArgumentError, Code
from ....scheduler.api.context import current, current_runtime, launcher, running
from ....scheduler.api.functions import get_device
from ..backend.chips import soc_version
from ..backend.state import current_state

DeviceLike: TypeAlias = "torch.device | device | str | int | None"

_initialized = True  # Without this, checkpointing would not save the device's random state.


def is_initialized() -> bool:
    """Whether a run is in progress."""
    return bool(running.get() or launcher.get())


def is_available() -> bool:
    """This is true while pytest collects marked tests too. Unmarked tests see no device."""
    return device_count() > 0


def device_count() -> int:
    if running.get():
        count = current_runtime().device_count
    elif command := launcher.get():
        count = command.defaults.get("devices", 1)
    else:
        count = int("torch_npu" in sys.modules)
    if (visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES")) is not None:
        count = min(count, len(visible.replace(",", " ").split()))
    return count


def init() -> None:
    current()


def _lazy_init() -> None:
    """torch calls this before it first uses the device. A simulation opens when it is needed."""


def _lazy_call(function: Callable[[], object], **_: object) -> None:
    function()


def _is_in_bad_fork() -> bool:
    return False


def _get_device_index(given: DeviceLike, optional: bool = False, allow_cpu: bool = False) -> int:
    """Return the index that an argument names, unchecked. The CPU's is -1."""
    index: Any = given.idx if isinstance(given, device) else given
    if isinstance(given, str | torch.device):
        parsed = torch.device(given)
        if allow_cpu and parsed.type == "cpu":
            return -1
        if parsed.type != "npu":
            raise ArgumentError(f"Expected a npu device, but got: {given}", Code.INVALID_DEVICE)
        index = parsed.index
    if index is None and not optional:
        raise ArgumentError(f"expected a device with an index, found {given}", Code.INVALID_DEVICE)
    return current_device() if index is None else index


def device_index(given: DeviceLike) -> int:
    """Return the checked index of a device. None and a bare "npu" mean the current device."""
    return get_device(_get_device_index(given, optional=True)).index


def current_device() -> int:
    return current_state().thread.device if is_initialized() else 0


def set_device(device: DeviceLike) -> None:
    """Make a device current in the calling thread. A negative index changes nothing."""
    if (index := _get_device_index(device, optional=True)) >= 0:
        current_state().thread.device = device_index(index)


class device(contextlib.ContextDecorator):
    """Makes a device current within a scope."""

    def __init__(self, device: DeviceLike) -> None:
        self.idx = _get_device_index(device, optional=True)
        self._before: list[int] = []

    def __enter__(self) -> None:
        before = current_device() if self.idx >= 0 else -1
        set_device(self.idx)
        self._before.append(before)

    def __exit__(self, *raised: object) -> None:
        set_device(self._before.pop())


class device_of(device):
    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.device.type == "npu" else -1)


def synchronize(device: DeviceLike = None) -> None:
    get_device(device_index(device)).synchronize()


def can_device_access_peer(device_id: DeviceLike, peer_device_id: DeviceLike) -> bool:
    return device_index(device_id) != device_index(peer_device_id)


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    L2_cache_size: int
    multi_processor_count: int
    uuid: str
    # torch_npu has these for the sake of code that was written for CUDA.
    major = minor = is_multi_gpu_board = is_integrated = warp_size = gcnArchName = None
    max_threads_per_multi_processor = regs_per_multiprocessor = None


def get_device_properties(
    device: DeviceLike = None, *, device_name: DeviceLike = None
) -> DeviceProperties:
    """`device_name` is torch_npu's name for the argument, and `device` is torch's."""
    index = device_index(device if device_name is None else device_name)
    chip = current_runtime().chip
    return DeviceProperties(
        name=chip.name,
        total_memory=chip.memory_bytes,
        cube_core_num=chip.cube_cores,
        vector_core_num=chip.vector_cores,
        L2_cache_size=chip.l2_bytes,
        multi_processor_count=chip.vector_cores,
        uuid=str(uuid.UUID(int=index + 1)),
    )


def get_device_name(device: DeviceLike = None, *, device_name: DeviceLike = None) -> str:
    return get_device_properties(device, device_name=device_name).name


def get_device_capability(device: object = None) -> tuple[int, int] | None:
    """An NPU has no capability in CUDA's sense, unless the environment gives it one."""
    major, _, minor = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", "").partition(".")
    return (int(major), int(minor)) if major.isdecimal() and minor.isdecimal() else None


def get_soc_version() -> int:
    return soc_version(current_runtime().chip)


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return True


def is_support_inf_nan() -> bool:
    return True


def get_device_limit(device: DeviceLike) -> dict[str, int]:
    """No limit can be set, so these are all the device's cores."""
    found = get_device_properties(device)
    return {"cube_core_num": found.cube_core_num, "vector_core_num": found.vector_core_num}


def current_blas_handle() -> None:
    """An NPU has no such handle."""


def ipc_collect() -> None:
    """No memory is ever shared between processes, so there is none to collect."""
