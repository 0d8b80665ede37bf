"""The events of `torch.npu`."""

from collections.abc import Generator
from typing import Any, Self

import torch

from ....device.errors import ArgumentError, Code, expect
from ....scheduler.api import event as native_events
from ....scheduler.api import stream as native_streams
from ....scheduler.api.event import state_of
from ....scheduler.api.functions import get_device
from ..backend import private
from ..backend.state import current_state
from ..backend.wording import chip_refuses
from .streams import Stream, native_of


class Event(private.Event):
    """`torch.npu.Event`, which wraps an npuloop event. Unlike torch's, it can be awaited.

    The event belongs to the device of the stream that first records it.
    """

    def __new__(cls, *args: Any, **named: Any) -> Self:
        return super().__new__(cls, "cpu")

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        if interprocess:
            raise ArgumentError("events between processes are not modelled", Code.NOT_SUPPORTED)
        self._is_timed = enable_timing
        self._native: native_events.Event | None = None

    @property
    def device(self) -> torch.device | None:
        return self._native and torch.device("npu", self._native.device.index)

    @property
    def npu_event(self) -> int:
        return id(self._native) if self._native else 0

    event_id = npu_event

    def record(self, stream: Stream | None = None) -> None:
        native = _given_or_current(stream)
        self._native = self._native or native.device.event()
        native.record(self._native)

    def wait(self, stream: Stream | None = None) -> None:
        native = _given_or_current(stream)
        native.wait(self._on_device(native.device.index))

    def query(self) -> bool:
        return self._native is None or self._native.query()

    def synchronize(self) -> None:
        self._recorded_or_blank().synchronize()

    def elapsed_time(self, end_event: "Event") -> float:
        """Wait for both events, and return the simulated time between them in milliseconds."""
        expect(end_event, Event, "elapsed_time")
        start, end = self._reach("elapsed_time"), end_event._reach("elapsed_time")
        return start.elapsed_ns(end) / 1e6

    def recorded_time(self) -> int:
        """Wait for the event, and return the simulated time of its record in nanoseconds."""
        record = state_of(self._reach("recorded_time")).record
        assert record
        return record.end_ns

    def _reach(self, call: str) -> native_events.Event:
        if not self._is_timed:
            raise RuntimeError(f"{call}: the event must be created with enable_timing=True")
        if self._native is None:
            raise _NotRecorded(f"{call}: the event must be recorded first", Code.INTERNAL)
        self._native.synchronize()
        return self._native

    def _recorded_or_blank(self) -> native_events.Event:
        return self._native or get_device(current_state().thread.device).event()

    def _on_device(self, index: int) -> native_events.Event:
        """torch lets a stream wait for another device's event. That takes an event of its own."""
        if self._native and self._native.device.index == index:
            return self._native
        local = get_device(index).event()
        if self._native:
            vars(state_of(local)).update(vars(state_of(self._native)))
        return local

    def __await__(self) -> Generator[Any, None, None]:
        return self._recorded_or_blank().__await__()

    def __repr__(self) -> str:
        state = f"device={self.device}" if self._native else "uninitialized"
        return f"<torch_npu.npu.{type(self).__name__} {state}>"


class _NotRecorded(ArgumentError, RuntimeError):
    """Programs that were written for torch catch `RuntimeError`."""


class ExternalEvent(Event):
    """An event that can cross the edge of a graph. A wait clears it, so `reset` is not needed."""

    _has_waited = False
    """Whether the program has queued a wait since its latest record."""

    def record(self, stream: Stream | None = None) -> None:
        native = _given_or_current(stream)
        native.record(self._made_for(native))
        self._has_waited = False

    def wait(self, stream: Stream | None = None) -> None:
        native = _given_or_current(stream)
        event = self._made_for(native)
        if self._has_waited and (signal := state_of(event).signal):
            chip_refuses(
                current_state().runtime,
                "ExternalEvent.wait",
                "torch_npu refuses a second wait for one record of an external event",
                "give each wait an event of its own",
            )
            signal.stay_set()
        self._has_waited = True
        native.wait(event)

    def reset(self, stream: Stream | None = None) -> None:
        native = _given_or_current(stream)
        native.reset(self._made_for(native))

    def _made_for(self, stream: native_streams.Stream) -> native_events.Event:
        if self._native is None:
            self._native = stream.device.event(external=True)
            if signal := state_of(self._native).signal:
                signal.is_cleared_by_wait = True
        return self._native


def _given_or_current(stream: Stream | None) -> native_streams.Stream:
    return current_state().stream() if stream is None else native_of(stream, "an event's stream")
