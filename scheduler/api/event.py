"""Events and notifies: points in a stream that other streams can wait for."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...device.errors import ArgumentError, Code, NpuError, expect
from ..check import advice
from ..check.checker import Checker
from ..check.findings import allowed
from ..comm.signals import Signal
from ..core.task import Task
from ..core.worker import Worker
from ..graph.capture import Capture
from ..host.strand import HostCall
from ..memory.counters import releasing
from .handles import Handle, exclusive, runtime_of
from .waitable import Waitable

if TYPE_CHECKING:
    from .device import Device


@dataclass
class EventState:
    """The inside of an event or a notify, which streams read and change."""

    signal: Signal | None = None
    """The bit behind a notify or an external event. An ordinary event has none."""
    record: Task | None = None
    """The latest record."""
    worker: Worker | None = None
    """The stream that the latest record is on."""
    capture: Capture | None = None
    """The capture that stored the latest record, if one did."""
    unwaited_records: int = 0
    """How many records were made since anyone last waited for the event."""
    destroyed: bool = False

    def expect_alive(self, call: str) -> None:
        if self.destroyed:
            raise ArgumentError(f"{call}: the event has been destroyed", Code.INVALID_HANDLE)

    def expect_real_record(self, call: str) -> None:
        """Raise unless the latest record is one that the host could wait for."""
        if self.signal:
            raise NpuError(f"{call}: only streams can use an external event", Code.NOT_SUPPORTED)
        if self.capture:
            why = f"{call}: the event's latest record was stored in a graph, not run"
            raise self.capture.error(why, Code.EVENT_CAPTURED)


class Event(Waitable):
    """A point in a stream. `dev.event()` and `stream.record()` make events.

    A wait binds to the latest record that was made before it. With no record, it waits for
    nothing. The host can await an event, synchronize with it, or query it.

    An external event is a latch instead. A record sets it, and only `stream.reset` clears it.

    Attributes:
        device: The device whose streams can record the event and wait for it.
    """

    _noun = "event"
    _timeout_code = Code.EVENT_TIMEOUT

    def __init__(self, device: "Device", latch: Signal | None = None) -> None:
        self.device = device
        self._runtime = runtime_of(device)
        self._state = EventState(latch)

    def elapsed_ns(self, end: "Event") -> int:
        """Return the simulated time from this event's record to that of `end`.

        Args:
            end: The other event. If it was reached first, the result is negative.

        Raises:
            NpuError: Either event has no record, or its record has not been reached yet.
        """
        expect(end, Event, "event.elapsed_ns")
        if end._runtime is not self._runtime:
            raise ArgumentError("event.elapsed_ns: the events belong to different simulations")
        return end._timestamp("the end event") - self._timestamp("the start event")

    @exclusive
    def destroy(self) -> None:
        """Destroy the event without blocking. A pending record still releases its waiters.

        Raises:
            ArgumentError: The event has been destroyed already.
        """
        with releasing(self._runtime.counters.events):
            self._state.expect_alive("event.destroy")
            self._runtime.call("event.destroy", self._runtime.chip.destroy_call_ns)
            self._state.destroyed = True

    def _timestamp(self, which: str) -> int:
        self._state.expect_real_record("event.elapsed_ns")
        if (record := self._state.record) is None:
            raise NpuError(f"event.elapsed_ns: {which} was never recorded", Code.INTERNAL)
        if not record.done or record.discarded:
            raise NpuError(
                f"event.elapsed_ns: {which} has not been reached yet; wait for it first",
                Code.NO_TIMESTAMP,
            )
        return record.end_ns

    def _outstanding(self, call: str) -> tuple[list[Task], list[Worker]]:
        state = self._state
        state.expect_alive(call)
        state.expect_real_record(call)
        return ([state.record], [state.worker]) if state.record and state.worker else ([], [])

    @contextlib.contextmanager
    def _waiting(self, call: HostCall, tasks: list[Task], workers: list[Worker]) -> Iterator[None]:
        """If the event was recorded again before this wait, the wait may be too broad."""
        runtime = self._runtime
        checker = runtime.slots.get(Checker) if self._state.unwaited_records > 1 else None
        self._state.unwaited_records = 0
        if not tasks:
            advice.unrecorded_wait(runtime, call)
        host = call.strand.process.actor
        start_ns = runtime.clock.now
        clock_before = host.vector_clock
        with super()._waiting(call, tasks, workers):
            yield
        if checker:
            checker.broad_waits.wait_ended(
                host, call.site, start_ns, clock_before, allowed.get(), tasks[0]
            )

    def __del__(self) -> None:
        if not self._state.destroyed:
            with releasing(self._runtime.counters.events):
                self._state.destroyed = True

    def __repr__(self) -> str:
        state = self._state
        if state.signal:
            return "<Event, external>"
        if state.record is None or state.worker is None:
            return "<Event, never recorded>"
        return f"<Event on {state.worker.name!r}, {'done' if state.record.done else 'pending'}>"


class Notify(Handle):
    """A signal that streams of any device can record. `dev.notify()` makes one.

    `stream.wait(notify)` holds its stream until a record has set the signal, and then clears it.
    The wait may be queued before the record. The host cannot wait for a notify.

    Attributes:
        device: The device on which the signal lives. A record from another one takes longer.
    """

    def __init__(self, device: "Device", name: str) -> None:
        self.device = device
        self._runtime = runtime_of(device)
        signal = Signal(self._runtime.clock, f"notify {name}".rstrip(), cleared_by_wait=True)
        self._state = EventState(signal)

    def __repr__(self) -> str:
        return f"<Notify on device {self.device.index}>"


def state_of(event: Event | Notify) -> EventState:
    return event._state
