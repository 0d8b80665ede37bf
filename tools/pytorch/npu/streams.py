"""The streams of `torch.npu`."""

import contextlib
import ctypes
from collections.abc import Callable, Generator
from typing import Any, Self

import torch

from ....device.errors import expect
from ....scheduler.api import stream as native_streams
from ....scheduler.api.handles import worker_of
from ....scheduler.graph.capture import Recording
from ..backend import private
from ..backend import streams as pools
from ..backend.settings import report_sync
from ..backend.state import current_state, running_task
from ..backend.streams import Kind
from . import devices
from .devices import DeviceLike


class Stream(private.Stream):
    """`torch.npu.Stream`, which wraps an npuloop stream. Unlike torch's, it can be awaited."""

    _native: native_streams.Stream
    _scopes: list["StreamContext"]

    def __new__(
        cls,
        device: DeviceLike = None,
        priority: int = 0,
        *,
        is_sync_launch: bool = False,
        stream_id: int | None = None,
        device_index: int = 0,
        device_type: int = private.DEVICE_TYPE,
    ) -> Self:
        state = current_state()
        if device_type != private.DEVICE_TYPE:
            raise RuntimeError(f"expected device type {private.DEVICE_TYPE}, found {device_type}")
        if stream_id is not None:
            return cls.wrap(pools.stream_with_id(state, device_index, stream_id))
        kind = Kind.HIGH_PRIORITY if priority < 0 else Kind.NORMAL
        index = devices.device_index(device)
        return cls.wrap(
            pools.next_stream(state, index, Kind.SYNC_LAUNCH if is_sync_launch else kind)
        )

    @classmethod
    def wrap(cls, native: native_streams.Stream) -> Self:
        ids = current_state().stream_ids[native], native.device.index, private.DEVICE_TYPE
        self = super().__new__(cls, *ids)
        self._native = native
        self._scopes = []
        return self

    @property
    def npu_stream(self) -> int:
        return pools.handle_of(current_state(), self._native)

    native_handle = npu_stream

    @property
    def priority(self) -> int:
        return -1 if pools.kind_of(self.stream_id) is Kind.HIGH_PRIORITY else 0

    def wait_stream(self, stream: "Stream") -> None:
        expect(stream, Stream, "wait_stream")
        self.wait_event(stream.record_event())

    def wait_event(self, event: Any) -> None:
        expect(event, private.Event, "wait_event")
        event.wait(self)

    def record_event(self, event: Any = None) -> Any:
        event = torch.npu.Event() if event is None else event
        event.record(self)
        return event

    def query(self) -> bool:
        self._refuse_if_external("Cannot query")
        return self._native.query()

    def synchronize(self) -> None:
        self._refuse_if_external("NPUStream::synchronize cannot wait for")
        report_sync()
        self._native.synchronize()

    def is_capturing(self) -> bool:
        return Recording in worker_of(self._native).slots

    def _refuse_if_external(self, refusal: str) -> None:
        if pools.kind_of(self.stream_id) is Kind.EXTERNAL:
            raise RuntimeError(f"{refusal} a stream that torch_npu did not create")

    def __await__(self) -> Generator[Any, None, None]:
        return self._native.__await__()

    def __enter__(self) -> Self:
        self._scopes.append(scope := StreamContext(self))
        scope.__enter__()
        return self

    def __exit__(self, *raised: object) -> None:
        self._scopes.pop().__exit__(*raised)

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Stream {self._native.name!r} device={self.device}>"


class SyncLaunchStream(Stream):
    """A stream that bypasses the host's task queue, as every stream does here."""

    def __new__(cls, device: DeviceLike = None, priority: int = 0, **ids: Any) -> Self:
        return super().__new__(cls, device, priority, is_sync_launch=True, **ids)


class ExternalStream(Stream):
    def __new__(cls, stream_ptr: int, device: DeviceLike = None) -> Self:
        index = devices.device_index(device)
        return cls.wrap(pools.stream_with_handle(current_state(), index, stream_ptr))


def native_of(stream: Any, call: str) -> native_streams.Stream:
    """Return the npuloop stream behind a call's argument, which may be a plain `torch.Stream`."""
    expect(stream, private.Stream, call)
    if isinstance(stream, Stream):
        return stream._native
    return pools.stream_with_id(current_state(), stream.device_index, stream.stream_id)


def current_stream(device: DeviceLike = None) -> Stream:
    """Return the stream on which the calling thread queues a device's work."""
    return Stream.wrap(current_state().stream(devices.device_index(device)))


def default_stream(device: DeviceLike = None) -> Stream:
    """Return the stream that is current on a device until another is set."""
    return Stream.wrap(current_state().default_streams[devices.device_index(device)])


def set_stream(stream: Stream | None) -> None:
    """Make a stream and its device current in the calling thread. None changes nothing."""
    if stream is not None:
        state = current_state()
        state.set_stream(native := native_of(stream, "set_stream"))
        state.thread.device = native.device.index


class StreamContext(contextlib.ContextDecorator):
    """Makes a stream current within a scope. None changes nothing.

    The current stream belongs to the thread, so other asyncio tasks see it while this one awaits.
    """

    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream
        self._entries: list[tuple[list[Stream], tuple[object, int]]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            state = current_state()
            device = native_of(self.stream, "torch.npu.stream").device.index
            scope = running_task(), state.runtime.sites.caller(1)
            self._entries.append(([current_stream(device), current_stream()], scope))
            state.thread.scopes.append(scope)
            set_stream(self.stream)

    def __exit__(self, *raised: object) -> None:
        if self.stream is not None:
            before, scope = self._entries.pop()
            current_state().thread.scopes.remove(scope)
            for each in before:
                set_stream(each)


def stream(stream: Stream | None) -> StreamContext:
    return StreamContext(stream)


def _sleep(cycles: int) -> None:
    """Keep the current stream busy for some cycles of a core."""
    if cycles < 0:
        raise RuntimeError(f"_sleep: expected 0 or more cycles, found {cycles}")
    state = current_state()
    state.stream().task("sleep", cycles / state.runtime.chip.clock_mhz)


def _launch_host_func(op_stream: Stream, fn: Callable[[Any], object], user_data: Any) -> None:
    def host_func() -> None:
        with private.with_function_modes():  # It may run in the middle of an operator's launch.
            fn(user_data)

    native_of(op_stream, "_launch_host_func").callback(host_func)


def _subscribe_report(op_stream: Stream) -> None:
    """On the chip, this starts the thread that runs a stream's host functions. We need none."""
    native_of(op_stream, "_subscribe_report")


_unsubscribe_report = _subscribe_report


class npurt:
    """The runtime's own calls for streams. Each returns the `aclError` for success."""

    def npuStreamCreate(self, address: int) -> int:
        state = current_state()
        made = pools.next_stream(state, state.thread.device, Kind.EXTERNAL)
        ctypes.c_void_p.from_address(address).value = pools.handle_of(state, made)
        return 0

    def npuStreamDestroy(self, handle: int) -> int:
        state = current_state()
        pools.stream_with_handle(state, state.thread.device, handle).destroy()
        return 0
