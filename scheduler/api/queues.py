"""The queues of one device."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.worker import Worker
from .handles import runtime_of

if TYPE_CHECKING:
    from .device import Device


@dataclass
class DeviceQueues:
    streams: list[Worker]
    """The workers of the device's streams that have not been destroyed."""
    blocking_copies: Worker
    """Runs the vendor's synchronous copies, which wait for an engine but for no stream."""


def queues_of(device: "Device") -> DeviceQueues:
    return runtime_of(device).hardware(device.index).slots[DeviceQueues]
