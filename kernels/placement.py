"""Where a launch goes when its caller names no stream, or passes a framework's tensors."""

from collections.abc import Iterable
from typing import Any

from ..device.dtypes import DataType
from ..device.errors import expect
from ..device.layout import Shape
from ..scheduler.api.context import current_runtime
from ..scheduler.api.device import Device
from ..scheduler.api.functions import get_device
from ..scheduler.api.handles import worker_of
from ..scheduler.api.launch import expect_alive
from ..scheduler.api.stream import Stream
from ..scheduler.api.tensor import Tensor
from ..scheduler.host.strand import HostCall
from ..scheduler.host.thread import memberships

_OWN = Tensor, Stream, int, float, str, type(None)


class FrontEnd:
    """Lets operators and kernels take a framework's tensors. It is in a process's `slots`."""

    def owns(self, value: object) -> bool:
        """Return whether `value` is one of its tensors on a device, or one of its streams."""
        raise NotImplementedError

    def to_native(self, value: Any) -> Any:
        """Replace each of its tensors and streams in `value`, also in lists, with npuloop's."""
        raise NotImplementedError

    def current_stream(self, device: Device) -> Stream:
        raise NotImplementedError

    def empty(self, stream: Stream, shape: Shape, dtype: DataType, call: HostCall) -> Any:
        """Allocate one of its tensors, as the output of `call`."""
        raise NotImplementedError

    def latest_call_id(self) -> int:
        """Return the id of the call that `empty` was given, or of the malloc that it needed."""
        raise NotImplementedError


def front_end_of(operands: Iterable[object]) -> FrontEnd | None:
    """Return the framework to which some of `operands` belong, if there is one."""
    foreign = [each for each in operands if not isinstance(each, _OWN)]
    simulation_is_open = foreign and memberships()
    front_end = (
        current_runtime().running_process().slots.get(FrontEnd) if simulation_is_open else None
    )
    return front_end if front_end and any(map(front_end.owns, foreign)) else None


def choose_device(operands: Iterable[object]) -> Device:
    """Return the device of the first device tensor among `operands`, or else device 0."""
    devices = (each.device for each in operands if isinstance(each, Tensor) and each.device)
    return next(devices, None) or get_device()


def choose_stream(
    stream: Stream | None, operands: Iterable[object], call: str, front_end: FrontEnd | None = None
) -> Stream:
    """Check `stream` for the call named `call`.

    None gives the default stream of the operands' device, or the front end's current one there.
    """
    if stream is None:
        device = choose_device(operands)
        stream = front_end.current_stream(device) if front_end else device.default_stream
    elif front_end:
        stream = front_end.to_native(stream)
    expect(stream, Stream, f"{call} stream")
    expect_alive(worker_of(stream), call)
    return stream
