"""The streams and events of `torch.npu`."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any, Self

import torch

from ....device.errors import ArgumentError, Code, expect
from ....scheduler.api import event as events
from ....scheduler.api import stream as streams
from ....scheduler.api.functions import get_device
from ....scheduler.api.handles import worker_of
from ....scheduler.check.wording import FixWording
from ..backend.memory import as_npuloop
from ..backend.state import current_state, running_task
from ..backend.wording import TORCH
from .devices import Device, device_index


class Stream:
    """`torch.npu.Stream`, which wraps an npuloop stream. Unlike torch's, it can be awaited."""

    def __init__(self, device: Device = None, priority: int = 0) -> None:
        # In torch, 0 is the usual priority, and lower numbers come first.
        self._native = get_device(device_index(device)).stream(priority=priority)
        self._scopes: list[Any] = []
        worker = worker_of(self._native)
        worker.actor.slots[FixWording] = TORCH
        worker.rename(worker.actor.variable)
        self._native.name = worker.name

    @classmethod
    def _wrap(cls, native: streams.Stream) -> Self:
        """Wrap a stream that exists already."""
        stream = cls.__new__(cls)
        stream._native = native
        stream._scopes = []
        return stream

    @property
    def device(self) -> torch.device:
        return torch.device("npu", self._native.device.index)

    @property
    def npu_stream(self) -> int:
        return worker_of(self._native).number

    def wait_stream(self, stream: "Stream") -> None:
        expect(stream, Stream, "wait_stream")
        if stream._native.device is self._native.device:
            self._native.wait(stream._native)
        else:
            self._native.wait(stream._native.record(self._native.device.notify()))

    def wait_event(self, event: "Event") -> None:
        expect(event, Event, "wait_event")
        event.wait(self)

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return self._native.query()

    def synchronize(self) -> None:
        self._native.synchronize()

    def __await__(self) -> Generator[Any, None, None]:
        return self._native.__await__()

    def __enter__(self) -> Self:
        scope = stream(self)
        self._scopes.append(scope)
        scope.__enter__()
        return self

    def __exit__(self, *raised: Any) -> None:
        self._scopes.pop().__exit__(*raised)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other._native is self._native

    def __hash__(self) -> int:
        return self.npu_stream

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Stream {self._native.name!r} device={self.device}>"


def current_stream(device: Device = None) -> Stream:
    """Return the stream on which the calling thread queues a device's work."""
    return Stream._wrap(current_state().stream(device_index(device)))


def default_stream(device: Device = None) -> Stream:
    """Return the stream that is current on a device until another is set."""
    return Stream._wrap(current_state().default_stream(device_index(device)))


def set_stream(stream: Stream | None) -> None:
    """Make a stream and its device current in the calling thread. None changes nothing."""
    if stream is not None:
        expect(stream, Stream, "set_stream")
        thread = current_state().thread
        thread.device = stream._native.device.index
        thread.streams[thread.device] = stream._native


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    """Make a stream current within a scope.

    The current stream belongs to the thread, so other asyncio tasks see it while this one awaits.
    """
    if stream is None:
        yield
        return
    expect(stream, Stream, "torch.npu.stream")
    state = current_state()
    before = current_stream(stream.device), current_stream()
    scope = running_task(), state.runtime.sites.caller(1)
    state.thread.scopes.append(scope)
    set_stream(stream)
    try:
        yield
    finally:
        state.thread.scopes.remove(scope)
        for each in before:
            set_stream(each)


def record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    """`Tensor.record_stream`."""
    expect(stream, Stream, "record_stream")
    as_npuloop(tensor).record_stream(stream._native)


class Event:
    """`torch.npu.Event`, which wraps an npuloop event. Unlike torch's, it can be awaited.

    The event is created on the device of the stream that first uses it.
    """

    _external = False

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        if interprocess:
            raise ArgumentError("events between processes are not modelled", Code.NOT_SUPPORTED)
        self._timed = enable_timing
        self._native: events.Event | None = None

    def _resolve(self, stream: Stream | None) -> tuple[streams.Stream, events.Event]:
        """Return npuloop's stream and event, and create the event if this is its first use."""
        stream = stream or current_stream()
        expect(stream, Stream, "an event's stream")
        self._native = self._native or stream._native.device.event(self._external)
        return stream._native, self._native

    def record(self, stream: Stream | None = None) -> None:
        native, event = self._resolve(stream)
        native.record(event)

    def wait(self, stream: Stream | None = None) -> None:
        native, event = self._resolve(stream)
        native.wait(event)

    def query(self) -> bool:
        return self._native is None or self._native.query()

    def synchronize(self) -> None:
        self._resolve(None)[1].synchronize()

    def elapsed_time(self, end_event: "Event") -> float:
        """Return the simulated time from this event to `end_event`, in milliseconds."""
        if not (self._timed and end_event._timed):
            raise RuntimeError("both events must be created with enable_timing=True")
        return self._resolve(None)[1].elapsed_ns(end_event._resolve(None)[1]) / 1e6

    def __await__(self) -> Generator[Any, None, None]:
        return self._resolve(None)[1].__await__()


class ExternalEvent(Event):
    """An event that stays set until it is reset, and that a captured graph can wait for."""

    _external = True

    def reset(self, stream: Stream | None = None) -> None:
        native, event = self._resolve(stream)
        native.reset(event)
