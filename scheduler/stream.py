"""Streams: queues of device work, as the host sees them."""

import inspect
from collections.abc import Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..device.cost import Cost
from ..device.dtypes import Array
from ..device.errors import ArgumentError, Code, expect, whole_number
from ..device.memory import View
from ..device.units import to_ns
from .check import advice
from .clock import Action
from .event import Event
from .stats import applying, releasing
from .task import Task
from .tensor import Tensor, view_on
from .trace.model import Lane
from .transfers import Memory, copy_ends, copy_task, fill_task
from .waitable import Waitable
from .worker import Worker

if TYPE_CHECKING:
    from .device import Device

_NONE: tuple[Tensor, ...] = ()


class Stream(Waitable):
    """Tasks on one stream run in order. Nothing orders different streams unless you do."""

    _noun = "stream"

    def __init__(self, device: "Device", name: str, priority: int) -> None:
        self.device, self.name, self.priority = device, name, priority
        self._host = device._host
        lane = Lane(name, "stream", device.index, priority)
        self._worker = Worker(self._host, device._hardware, lane)
        self._destroyed = False

    def task(
        self,
        name: str,
        us: float,
        reads: Iterable[Tensor] = _NONE,
        writes: Iterable[Tensor] = _NONE,
        run: Callable[..., object] | None = None,
        cores: int = 0,
    ) -> None:
        """Queue an opaque kernel that takes `us` microseconds and holds `cores` vector cores.

        When it ends, `run` is called with the arrays of `reads`, then those of `writes`.
        """
        if type(name) is not str:
            expect(name, str, "stream.task name")
        ns, chip = to_ns(us, "stream.task"), self._host.chip
        if type(cores) is int and not cores:
            cost = Cost(ns, "given")
        else:
            cores = whole_number(cores, "stream.task cores", 0, chip.vector_cores)
            cost = Cost(ns, "given", "vector" if cores else None, cores)
        task = Task(name, "kernel", cost)
        if reads is not _NONE:
            task.reads = self._views(reads)
        if writes is not _NONE:
            task.writes = self._views(writes)
        if run is not None:
            _expect_plain_function(run, "stream.task run")
            task.run = _with_arrays(run, task.reads, task.writes) if self._host.values else None
        if self._destroyed:
            self._check("stream.task")
        self._host.call("stream.task", chip.launch_call_ns)  # not `_queue`: this is the hot path
        self._worker.submit(task)

    def memcpy(self, dst: Memory, src: Memory) -> None:
        """Queue a copy. With a plain ndarray at either end, the host blocks until it is done."""
        call, host = "stream.memcpy", self._host
        ends = copy_ends(self.device, dst, src, call)
        task = copy_task(self.device, *ends)
        if all(isinstance(end, View) for end in ends):
            self._queue(call, host.chip.copy_call_ns, task)
        else:
            start_ns = host.clock.now
            self._queue(call, host.chip.blocking_copy_call_ns, task)
            host.block(call, [task])
            advice.pageable_copy(host, self.name, task.cost.copied_bytes, start_ns)
            self._worker.raise_failure()

    def download(self, tensor: Tensor) -> Coroutine[Any, Any, Array]:
        """Queue a copy into a new ndarray now. Awaiting the result gives the array."""
        task, array = self.device._download(tensor, "stream.download")
        self._queue("stream.download", self._host.chip.copy_call_ns, task)

        async def download() -> Array:
            await self._host.wait("stream.download", [task])
            self._worker.raise_failure()
            return array

        return download()

    def fill(self, tensor: Tensor, value: complex) -> None:
        """Queue the writing of `value` to every element."""
        task = fill_task(self.device, tensor, value)
        self._queue("stream.fill", self._host.chip.copy_call_ns, task)

    def callback(self, function: Callable[[], object]) -> None:
        """Call `function` on the host, after the earlier tasks and before the later ones."""
        _expect_plain_function(function, "stream.callback")
        name = getattr(function, "__name__", "callback")
        task = Task(name, "callback", run=function)
        self._queue("stream.callback", self._host.chip.launch_call_ns, task)

    def record(self, event: Event | None = None) -> Event:
        """Mark the end of the work queued so far, in `event` or in a new one."""
        host = self._host
        with applying(host.tally.records):
            if event is not None:
                self._check_event(event, "stream.record")
            task = Task("record", "record")
            self._queue("stream.record", host.chip.record_call_ns, task)
        if event is None:
            with applying(host.tally.events):
                event = Event(self.device)
        event._record, event._worker = task, self._worker
        event._unseen_records += 1
        return event

    def wait(self, other: "Event | Stream") -> None:
        """Hold later tasks until an event's latest record, or a stream's work so far, is done."""
        self._check("stream.wait")
        if isinstance(other, Stream):
            self._check_device(other, "stream.wait")
            other = other.record()
        self._check_event(other, "stream.wait")
        task = Task("wait", "wait", awaits=other._record)
        self._queue("stream.wait", self._host.chip.wait_call_ns, task)
        other._unseen_records = 0
        if other._record is None:
            advice.unrecorded_wait(self._host, "stream.wait")

    def destroy(self) -> None:
        """Block until the stream's work is done, then give the stream up."""
        host = self._host
        with releasing(host.tally.streams):
            self._check("stream.destroy")
            if self is self.device.default_stream:
                raise ArgumentError(
                    "stream.destroy: the default stream cannot be destroyed", Code.INVALID_PARAM
                )
            host.call("stream.destroy", host.chip.destroy_call_ns)
            host.block("stream.destroy", self._worker.tail)
            self._destroyed = True
            self.device._workers.remove(self._worker)
            self._worker.close()
        self._worker.raise_failure()

    def _queue(self, call: str, call_ns: int, task: Task) -> None:
        if self._destroyed:
            self._check(call)
        self._host.call(call, call_ns, 2)
        self._worker.submit(task)

    def _views(self, tensors: Iterable[Tensor]) -> tuple[View, ...]:
        if type(tensors) is not list and (
            isinstance(tensors, np.ndarray) or not hasattr(tensors, "__iter__")
        ):
            tensors = (tensors,)  # type: ignore[assignment]
        views, device = [], self.device
        for tensor in tensors:
            plain = type(tensor) is Tensor and tensor.device is device
            views.append(tensor._view if plain else view_on(device, tensor, "stream.task"))
        return tuple(views)

    def _check(self, call: str) -> None:
        if self._destroyed:
            raise ArgumentError(f"{call}: {self.name!r} has been destroyed", Code.INVALID_HANDLE)

    def _check_event(self, event: Event, call: str) -> None:
        expect(event, Event, call)
        event._check(call)
        self._check_device(event, call)

    def _check_device(self, other: "Event | Stream", call: str) -> None:
        if other.device is not self.device:
            self._host.admit(call)
            same = other._host is self._host
            raise ArgumentError(
                f"{call}: expected an event or stream of device {self.device.index}, found one of "
                + (f"device {other.device.index}" if same else "another simulation"),
                Code.WRONG_CONTEXT,
            )

    def _outstanding(self, call: str) -> tuple[list[Task], list[Worker]]:
        self._check(call)
        return self._worker.tail, [self._worker]

    def __repr__(self) -> str:
        pending = len(self._worker.pending)
        return f"<Stream {self.name!r} on device {self.device.index}, {pending} pending>"


def _expect_plain_function(function: object, call: str) -> None:
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise ArgumentError(
            f"{call}: expected a plain function, not async, found {function!r}", Code.INVALID_PARAM
        )


def _with_arrays(
    run: Callable[..., object], reads: tuple[View, ...], writes: tuple[View, ...]
) -> Action:
    def call() -> None:
        inputs = [view.array() for view in reads]
        for array in inputs:
            array.flags.writeable = False  # a write that was not declared would go unchecked
        run(*inputs, *(view.array() for view in writes))

    return call
