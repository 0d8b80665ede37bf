"""Lets `npuloop.ops` and tile kernels take torch's tensors and streams."""

from typing import Any

import torch

from ....device.dtypes import DataType
from ....device.layout import Layout, Shape
from ....device.slots import Slots
from ....kernels.placement import FrontEnd
from ....scheduler.api.device import Device
from ....scheduler.api.stream import Stream
from ....scheduler.host.strand import HostCall
from ..backend import private
from ..backend.memory import TORCH_TYPES, as_npuloop, new_tensor
from ..backend.state import current_state
from ..backend.streams import stream_with_id


class TorchFrontEnd(FrontEnd):
    @classmethod
    def add_to(cls, slots: Slots) -> None:
        slots[FrontEnd] = cls()

    def owns(self, value: object) -> bool:
        return isinstance(value, torch.Tensor | private.Stream) and value.device.type == "npu"

    def to_native(self, value: Any) -> Any:
        if type(value) is list or type(value) is tuple:
            return type(value)(map(self.to_native, value))
        if not self.owns(value):
            return value
        if isinstance(value, torch.Tensor):
            return as_npuloop(value)
        return stream_with_id(current_state(), value.device_index, value.stream_id)

    def current_stream(self, device: Device) -> Stream:
        return current_state().stream(device.index)

    def empty(self, stream: Stream, shape: Shape, dtype: DataType, call: HostCall) -> Any:
        current_state().thread.last_call = call
        strides = Layout.dense(shape).strides
        return new_tensor(stream, shape, strides, TORCH_TYPES[dtype], call.name)

    def latest_call_id(self) -> int:
        return current_state().thread.last_call.id
