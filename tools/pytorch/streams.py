"""The streams, events and graphs of `torch.npu`."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any, Self, TypeAlias

import torch

from ...device.errors import ArgumentError, CaptureError, Code, expect
from ...scheduler.api import event as events
from ...scheduler.api import stream as streams
from ...scheduler.api.functions import get_device
from ...scheduler.graph.graph import Graph
from .state import running_task, state

Device: TypeAlias = torch.device | str | int | None


def index_of(device: Device) -> int:
    """The current device, unless it names one."""
    index: Any = device
    if isinstance(device, str | torch.device):
        if (named := torch.device(device)).type != "npu":
            raise ArgumentError(f"expected an npu device, found {device!r}", Code.INVALID_DEVICE)
        index = named.index
    return state().thread.device if index is None else get_device(index).index


class Stream:
    """Awaitable, unlike torch's."""

    def __init__(self, device: Device = None, priority: int = 0) -> None:
        # In torch, 0 is the usual priority, and lower numbers come first.
        self._own = get_device(index_of(device)).stream(priority=priority)
        self._scopes: list[Any] = []
        worker = self._own._worker
        worker.actor.in_torch = True
        self._own.name = worker.rename(worker.actor.variable)

    @classmethod
    def _of(cls, own: streams.Stream) -> Self:
        stream = cls.__new__(cls)
        stream._own, stream._scopes = own, []
        return stream

    @property
    def device(self) -> torch.device:
        return torch.device("npu", self._own.device.index)

    @property
    def npu_stream(self) -> int:
        return self._own._worker.number

    def wait_stream(self, stream: "Stream") -> None:
        expect(stream, Stream, "wait_stream")
        if stream._own.device is self._own.device:
            self._own.wait(stream._own)
        else:
            self._own.wait(stream._own.record(self._own.device.notify()))

    def wait_event(self, event: "Event") -> None:
        expect(event, Event, "wait_event")
        event.wait(self)

    def record_event(self, event: "Event | None" = None) -> "Event":
        (event := event or Event()).record(self)
        return event

    def query(self) -> bool:
        return self._own.query()

    def synchronize(self) -> None:
        self._own.synchronize()

    def __await__(self) -> Generator[Any, None, None]:
        return self._own.__await__()

    def __enter__(self) -> Self:
        self._scopes.append(scope := stream(self))
        scope.__enter__()
        return self

    def __exit__(self, *raised: Any) -> None:
        self._scopes.pop().__exit__(*raised)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other._own is self._own

    def __hash__(self) -> int:
        return self.npu_stream

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Stream {self._own.name!r} device={self.device}>"


def current_stream(device: Device = None) -> Stream:
    return Stream._of(state().stream(index_of(device)))


def default_stream(device: Device = None) -> Stream:
    return Stream._of(state().default_stream(index_of(device)))


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        expect(stream, Stream, "set_stream")
        thread = state().thread
        thread.device = stream._own.device.index
        thread.streams[thread.device] = stream._own


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    """The current stream is the thread's, so other tasks see it while this one awaits."""
    if stream is None:
        yield
        return
    expect(stream, Stream, "torch.npu.stream")
    owner = state()
    before = current_stream(stream.device), current_stream()
    owner.thread.scopes.append(scope := (running_task(), owner.host.sites.caller(1)))
    set_stream(stream)
    try:
        yield
    finally:
        owner.thread.scopes.remove(scope)
        for each in before:
            set_stream(each)


class Event:
    """It is made on the device of the stream that first uses it. Awaitable, unlike torch's."""

    _external = False

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        if interprocess:
            raise ArgumentError("events between processes are not modelled", Code.NOT_SUPPORTED)
        self._timed = enable_timing
        self._made: events.Event | None = None

    def _on(self, stream: Stream | None) -> tuple[streams.Stream, events.Event]:
        expect(stream := stream or current_stream(), Stream, "an event's stream")
        self._made = self._made or stream._own.device.event(self._external)
        return stream._own, self._made

    def record(self, stream: Stream | None = None) -> None:
        own, event = self._on(stream)
        own.record(event)

    def wait(self, stream: Stream | None = None) -> None:
        own, event = self._on(stream)
        own.wait(event)

    def query(self) -> bool:
        return self._made is None or self._made.query()

    def synchronize(self) -> None:
        self._on(None)[1].synchronize()

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds of simulated time."""
        if not (self._timed and end_event._timed):
            raise RuntimeError("both events must be created with enable_timing=True")
        return self._on(None)[1].elapsed_ns(end_event._on(None)[1]) / 1e6

    def __await__(self) -> Generator[Any, None, None]:
        return self._on(None)[1].__await__()


class ExternalEvent(Event):
    """A latch, which a graph can wait for."""

    _external = True

    def reset(self, stream: Stream | None = None) -> None:
        own, event = self._on(stream)
        own.reset(event)


class NPUGraph:
    def __init__(self) -> None:
        self._graph: Graph | None = None
        self._capture: Any = None

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        """Each graph keeps what its capture allocates, so `pool` shares nothing."""
        capture = state().stream().capture(capture_error_mode)
        self._graph, self._capture = capture.__enter__(), capture

    def capture_end(self) -> None:
        self._end(None, None, None)

    def _end(self, *raised: Any) -> None:
        if self._capture is None:
            raise CaptureError("capture_end: this graph is not capturing", Code.NOT_CAPTURING)
        capture, self._capture = self._capture, None
        capture.__exit__(*raised)

    def replay(self) -> None:
        if self._graph is None:
            raise ArgumentError("replay: this graph has captured nothing", Code.INVALID_HANDLE)
        state().stream(self._graph.device.index).replay(self._graph)

    def reset(self) -> None:
        self._graph = None

    def pool(self) -> object:
        return self


@contextlib.contextmanager
def graph(
    npu_graph: NPUGraph, pool: object = None, stream: Stream | None = None,
    capture_error_mode: str = "global",
) -> Iterator[None]:  # fmt: skip
    """As torch does, it first waits for the device, and captures on a side stream."""
    expect(npu_graph, NPUGraph, "torch.npu.graph")
    owner = state()
    get_device(owner.thread.device).synchronize()
    if stream is None:
        if owner.thread.device not in owner.capture_streams:
            owner.capture_streams[owner.thread.device] = Stream()
        stream = owner.capture_streams[owner.thread.device]
    with stream:
        npu_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        except BaseException as error:
            npu_graph._end(type(error), error, error.__traceback__)
            raise
        npu_graph.capture_end()
