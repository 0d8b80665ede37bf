"""The ways in which a `torch.npu` call can name a device."""

from typing import Any, TypeAlias

import torch

from ....device.errors import ArgumentError, Code
from ....scheduler.api.functions import get_device
from ..backend.state import current_state

Device: TypeAlias = torch.device | str | int | None


def device_index(device: Device) -> int:
    """Return the checked index of a device. None and a bare "npu" mean the current device."""
    index: Any = device
    if isinstance(device, str | torch.device):
        parsed = torch.device(device)
        if parsed.type != "npu":
            raise ArgumentError(f"expected an npu device, found {device!r}", Code.INVALID_DEVICE)
        index = parsed.index
    return current_state().thread.device if index is None else get_device(index).index
