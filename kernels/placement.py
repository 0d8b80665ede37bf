"""Where a launch goes when its caller names no stream."""

from collections.abc import Iterable

from ..device.errors import expect
from ..scheduler.api.device import Device
from ..scheduler.api.functions import get_device
from ..scheduler.api.handles import worker_of
from ..scheduler.api.launch import expect_alive
from ..scheduler.api.stream import Stream
from ..scheduler.api.tensor import Tensor


def choose_device(operands: Iterable[object]) -> Device:
    """Return the device of the first device tensor among `operands`, or else device 0."""
    devices = (each.device for each in operands if isinstance(each, Tensor) and each.device)
    return next(devices, None) or get_device()


def choose_stream(stream: Stream | None, operands: Iterable[object], call: str) -> Stream:
    """Check `stream` for the call named `call`. None gives the operands' default stream."""
    if stream is None:
        stream = choose_device(operands).default_stream
    expect(stream, Stream, f"{call} stream")
    expect_alive(worker_of(stream), call)
    return stream
