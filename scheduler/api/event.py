"""Events: points in a stream that other streams and the host can wait for."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...device.errors import ArgumentError, Code, NpuError, expect
from ..check import advice
from ..check.findings import allowed
from ..comm.signals import Signal
from ..core.counters import releasing
from ..core.task import Task
from ..core.worker import Worker
from ..graph.capture import Capture
from ..host.runtime import exclusive
from .waitable import Waitable

if TYPE_CHECKING:
    from .device import Device


class Event(Waitable):
    """A wait binds to the latest record made before it. With no record, it waits for nothing.

    An external event is a latch instead: set by a record, and cleared only by `stream.reset`.
    """

    _noun, _timeout_code = "event", Code.EVENT_TIMEOUT

    def __init__(self, device: "Device", latch: Signal | None = None) -> None:
        self._signal = latch
        self._capture: Capture | None = None
        """The one that stored its latest record, if one did."""
        self.device, self._host = device, device._host
        self._record: Task | None = None
        self._worker: Worker | None = None
        self._destroyed = False
        self._unseen_records = 0
        """How many records were made since anyone last waited."""

    def elapsed_ns(self, end: "Event") -> int:
        """The time from this event's record to that of `end`, negative if `end` came first."""
        expect(end, Event, "event.elapsed_ns")
        if end._host is not self._host:
            raise ArgumentError("event.elapsed_ns: the events belong to different simulations")
        return end._timestamp("the end event") - self._timestamp("the start event")

    @exclusive
    def destroy(self) -> None:
        """Never blocks: whoever already waits for a pending record is still released by it."""
        with releasing(self._host.tally.events):
            self._check("event.destroy")
            self._host.call("event.destroy", self._host.chip.destroy_call_ns)
            self._destroyed = True

    def _timestamp(self, which: str) -> int:
        self._refuse_host("event.elapsed_ns")
        if self._record is None:
            raise NpuError(f"event.elapsed_ns: {which} was never recorded", Code.INTERNAL)
        if not self._record.done or self._record.discarded:
            raise NpuError(
                f"event.elapsed_ns: {which} has not been reached yet; wait for it first",
                Code.NO_TIMESTAMP,
            )
        return self._record.end_ns

    def _check(self, call: str) -> None:
        if self._destroyed:
            raise ArgumentError(f"{call}: the event has been destroyed", Code.INVALID_HANDLE)

    def _refuse_host(self, call: str) -> None:
        if self._signal:
            raise NpuError(f"{call}: only streams can use an external event", Code.NOT_SUPPORTED)
        if self._capture:
            why = f"{call}: the event's latest record was stored in a graph, not run"
            raise self._capture.error(why, Code.EVENT_CAPTURED)

    def _outstanding(self, call: str) -> tuple[list[Task], list[Worker]]:
        self._check(call)
        self._refuse_host(call)
        return ([self._record], [self._worker]) if self._record and self._worker else ([], [])

    @contextlib.contextmanager
    def _waiting(self, call: str, tasks: list[Task], workers: list[Worker]) -> Iterator[None]:
        host, checker = self._host, self._host.checker
        overtaken, self._unseen_records = self._unseen_records > 1, 0
        if not tasks:
            advice.unrecorded_wait(host, call)
        before = (host.site, host.clock.now, checker.host_actor.known if checker else {})
        with super()._waiting(call, tasks, workers):
            yield
        if checker and overtaken:
            checker.waits.ended(checker.host_actor, *before, allowed.get(), tasks[0])

    def __del__(self) -> None:
        if not self._destroyed:
            with releasing(self._host.tally.events):
                self._destroyed = True

    def __repr__(self) -> str:
        if self._signal:
            return "<Event, external>"
        if self._record is None or self._worker is None:
            return "<Event, never recorded>"
        return f"<Event on {self._worker.name!r}, {'done' if self._record.done else 'pending'}>"
