"""Where a launch goes when its caller names no stream."""

from collections.abc import Iterable

from ..device.errors import expect
from ..scheduler.api.device import Device
from ..scheduler.api.functions import get_device
from ..scheduler.api.stream import Stream
from ..scheduler.api.tensor import Tensor


def choose_device(operands: Iterable[object]) -> Device:
    devices = (each.device for each in operands if isinstance(each, Tensor) and each.device)
    return next(devices, None) or get_device()


def choose_stream(stream: Stream | None, operands: Iterable[object], call: str) -> Stream:
    if stream is None:
        stream = choose_device(operands).default_stream
    expect(stream, Stream, f"{call} stream")
    stream._check(call)
    return stream
