"""Streams: queues of device work, as the host sees them."""

import functools
import inspect
from collections.abc import Callable, Coroutine, Iterable
from threading import get_ident
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np

from ...device.cost import Cost
from ...device.dtypes import Array
from ...device.errors import ArgumentError, Code, NpuError, expect, whole_number
from ...device.memory import View
from ...device.units import to_ns
from ..check import advice
from ..check.findings import ADVICE, ERRORS, allow
from ..comm.signals import Notify
from ..core.clock import Action
from ..core.counters import applying, releasing
from ..core.task import Task
from ..core.worker import Worker
from ..debug.dumps.watch import Chosen
from ..graph.capture import Capture, refuse_unsafe
from ..host.runtime import exclusive
from ..memory.pool import Pool
from ..trace.model import Lane
from .event import Event
from .graph_calls import GraphCalls
from .tensor import Tensor, view_on
from .transfers import Memory, copy_ends, copy_task, fill_task
from .waitable import Waitable

if TYPE_CHECKING:
    from .device import Device

_Answer = TypeVar("_Answer")
_NONE: tuple[Tensor, ...] = ()
_NUMBERS = int, float


class Stream(Waitable, GraphCalls):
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
        host = self._host
        if type(cores) is int and not cores and type(us) in _NUMBERS:
            cost = _given(us)
        else:
            ns = to_ns(us, "stream.task")
            cores = whole_number(cores, "stream.task cores", 0, host.chip.vector_cores)
            cost = Cost(ns, "given", "vector" if cores else None, cores)
        inputs = () if reads is _NONE else self._views(reads)
        task = Task(name, "kernel", cost, inputs, () if writes is _NONE else self._views(writes))
        if run is not None:
            _expect_plain_function(run, "stream.task run")
            task.run = _with_arrays(run, task.reads, task.writes) if self._host.values else None
        if self._destroyed or host.shared or get_ident() != host.home:
            self._queue("stream.task", host.chip.launch_call_ns, task)
        else:  # the hot path does without the lock: a thread that joins first waits for its turn
            host.call("stream.task", host.chip.launch_call_ns)
            self._worker.submit(task)

    @exclusive
    def memcpy(self, dst: Memory, src: Memory) -> None:
        """Queue a copy. With a plain ndarray at either end, the host blocks until it is done."""
        call, host = "stream.memcpy", self._host
        ends = copy_ends(self.device, dst, src, call)
        task = copy_task(self.device, *ends)
        if all(isinstance(end, View) for end in ends):
            self._queue(call, host.chip.copy_call_ns, task)
        else:
            self._refuse_if_capturing("a copy with a plain ndarray", Code.RT_PARAM_INVALID)
            refuse_unsafe(host, self.device.index, call, Code.CAPTURE_PAGEABLE)
            start_ns = host.clock.now
            self._queue(call, host.chip.blocking_copy_call_ns, task)
            host.block(call, [task])
            advice.pageable_copy(host, self._worker.actor, task.cost.copied_bytes, start_ns)
            self._worker.raise_failure([task])

    def download(self, tensor: Tensor) -> Coroutine[Any, Any, Array]:
        """Queue a copy into a new ndarray now. Awaiting the result gives the array."""
        task, array = self.device._download(tensor, "stream.download")
        return self._ask("stream.download", self._host.chip.copy_call_ns, task, lambda: array)

    def fill(self, tensor: Tensor, value: complex) -> None:
        """Queue the writing of `value` to every element."""
        task = fill_task(self.device, tensor, value)
        self._queue("stream.fill", self._host.chip.copy_call_ns, task)

    @exclusive
    def callback(self, function: Callable[[], object]) -> None:
        """Call `function` on the host, after the earlier tasks and before the later ones."""
        _expect_plain_function(function, "stream.callback")
        name = getattr(function, "__name__", "callback")
        task = Task(name, "callback", run=function)
        host = self._host
        self._queue("stream.callback", host.chip.launch_call_ns, task)
        if not (host.loop or host.foreign or self._worker.recording):
            host.threads.escort(task)

    @overload
    def record(self, event: Event | None = None) -> Event: ...
    @overload
    def record(self, event: Notify) -> Notify: ...
    @exclusive
    def record(self, event: Event | Notify | None = None) -> Event | Notify:
        """Mark the end of the work queued so far: in a new event, a given one, or a notify."""
        host, call = self._host, "stream.record"
        with applying(host.tally.records):
            if event is not None:
                self._check_signal(event, call)
            if event is not None and event._signal:
                ns = 0 if event.device is self.device else host.chip.peer_notify_ns
                self._queue(call, host.chip.record_call_ns, event._signal.task("record", ns))
                return event
            self._queue(call, host.chip.record_call_ns, task := Task("record", "record"))
        if not isinstance(event, Event):
            with applying(host.tally.events):
                event = Event(self.device)
        recording = self._worker.recording
        event._record, event._worker = task, self._worker
        event._capture = recording if isinstance(recording, Capture) else None
        event._unseen_records += 1
        return event

    @exclusive
    def wait(self, other: "Event | Notify | Stream") -> None:
        """Hold later tasks until an event's latest record, or a stream's work so far, is done."""
        call, host = "stream.wait", self._host
        self._check(call)
        if isinstance(other, Stream):
            self._check_device(other, call)
            other = other.record()
        self._check_signal(other, call)
        if isinstance(other, Notify) or other._signal:
            assert other._signal
            return self._queue(call, host.chip.wait_call_ns, other._signal.task("wait"))
        self._cross_capture(other)
        self._queue(call, host.chip.wait_call_ns, Task("wait", "wait", awaits=other._record))
        other._unseen_records = 0
        if other._record is None:
            advice.unrecorded_wait(host, call)
        return None

    @exclusive
    def reset(self, event: Event) -> None:
        """Queue the clearing of an external event."""
        with releasing(self._host.tally.records):
            expect(event, Event, "stream.reset")
            self._check_signal(event, "stream.reset")
            if not event._signal:
                why = "stream.reset: expected an event from dev.event(external=True)"
                raise ArgumentError(why, Code.NOT_SUPPORTED)
            self._queue("stream.reset", self._host.chip.record_call_ns, event._signal.task("reset"))

    @exclusive
    def abort(self) -> None:
        """Stop the running task and discard the queued ones. The stream stays usable."""
        self._refuse_if_capturing("stream.abort")
        host = self._host
        host.call("stream.abort", host.chip.destroy_call_ns)
        for worker in (self._worker, *self._worker.sides.values()):
            worker.abort()
            host.hear(worker.tail)
            worker.last = None

    def dump(self, name: str, *tensors: Tensor) -> None:
        """Dump them when the stream gets here, if operator dumps are on. No check judges this."""
        expect(name, str, "stream.dump name")
        views = tuple([view_on(self.device, each, "stream.dump") for each in tensors])
        with allow(*ERRORS, *ADVICE):
            self._queue(
                "stream.dump", 0, Task(name, "record", reads=views, call_of=Chosen((), views))
            )

    def detect_overflow(self, on: bool = True) -> None:
        """Have the kernels queued from now on note an infinity or a NaN in their outputs."""
        self._check("stream.detect_overflow")
        if on and not self._host.values:
            raise NpuError("stream.detect_overflow: there are no values", Code.NOT_SUPPORTED)
        self._worker.detects_overflow = on

    def overflow(self, reset: bool = False) -> Coroutine[Any, Any, str | None]:
        """Await the device's status, read in stream order: the first kernel to overflow, or None.

        It covers every stream, and stays set until it is read with `reset=True`.
        """
        hardware, status = self._worker.hardware, list[str | None]()

        def read() -> None:
            status.append(hardware.overflow)
            hardware.overflow = None if reset else hardware.overflow

        task = Task("overflow status", "record", run=read)
        return self._ask("stream.overflow", self._host.chip.launch_call_ns, task, status.pop)

    @exclusive
    def destroy(self) -> None:
        """Block until the stream's work is done, then give the stream up."""
        host = self._host
        with releasing(host.tally.streams):
            self._refuse_if_capturing("stream.destroy")
            if self is self.device.default_stream:
                raise ArgumentError(
                    "stream.destroy: the default stream cannot be destroyed", Code.INVALID_PARAM
                )
            host.call("stream.destroy", host.chip.destroy_call_ns)
            host.block("stream.destroy", self._worker.tail)
            self._destroyed = True
            self.device._workers.remove(self._worker)
            for worker in (self._worker, *self._worker.sides.values()):
                worker.close()
            if "_pool" in vars(self):
                self._pool.retire()
        self._worker.raise_failure()

    @functools.cached_property
    def _pool(self) -> Pool:
        return Pool(self._host, self._worker, self.device.index)

    @exclusive
    def _ask(
        self, call: str, call_ns: int, task: Task, answer: Callable[[], _Answer]
    ) -> Coroutine[Any, Any, _Answer]:
        """Queue `task` now. Awaiting the result gives the `answer` once it has run."""
        self._refuse_if_capturing(call)
        self._queue(call, call_ns, task)

        async def answered() -> _Answer:
            with self._waiting(call, [task], [self._worker]):
                await self._host.wait(call, [task])
            if task.failure:  # which another wait has reported first
                raise task.failure._again()
            return answer()

        return answered()

    def _cross_capture(self, event: Event) -> None:
        """A wait draws a stream into the capture of its event, and cannot reach out of one."""
        if (capture := event._capture) and capture.active:
            capture.draw_in(self._worker, self is self.device.default_stream)
        elif (recording := self._worker.recording) and event._record:
            raise recording.error(
                "a capturing stream cannot wait for an event that was recorded outside the "
                "capture: wait before it begins, or use dev.event(external=True)",
                Code.CAPTURE_DEPENDENCY,
            )
        else:
            event._refuse_host("stream.wait")

    @exclusive
    def _queue(self, call: str, call_ns: int, task: Task) -> None:
        self._check(call)
        self._host.call(call, call_ns, 3)
        self._worker.submit(task)

    def _views(self, tensors: Iterable[Tensor]) -> tuple[View, ...]:
        if type(tensors) is not list and (
            isinstance(tensors, np.ndarray) or not hasattr(tensors, "__iter__")
        ):
            tensors = (tensors,)  # type: ignore[assignment]
        views: tuple[View, ...] = ()
        for tensor in tensors:
            plain = type(tensor) is Tensor and tensor.device is self.device
            views += (tensor._view if plain else view_on(self.device, tensor, "stream.task"),)
        return views

    def _check(self, call: str) -> None:
        if self._destroyed:
            raise ArgumentError(f"{call}: {self.name!r} has been destroyed", Code.INVALID_HANDLE)

    def _check_signal(self, event: Event | Notify, call: str) -> None:
        if isinstance(event, Notify) and event._host is self._host:
            return
        expect(event, Event, call)
        assert isinstance(event, Event)
        event._check(call)
        self._check_device(event, call)

    def _check_device(self, other: "Event | Stream", call: str) -> None:
        if other.device is not self.device:
            self._host.admit(call)
            same = other._host is self._host
            raise ArgumentError(
                f"{call}: expected an event or stream of device {self.device.index}, found one of "
                + (f"device {other.device.index}" if same else "another simulation")
                + "; between devices, use dev.notify()" * same,
                Code.WRONG_CONTEXT,
            )

    def _outstanding(self, call: str) -> tuple[list[Task], list[Worker]]:
        self._refuse_if_capturing(call)
        return self._worker.tail, [self._worker]

    def __repr__(self) -> str:
        pending = len(self._worker.pending)
        return f"<Stream {self.name!r} on device {self.device.index}, {pending} pending>"


@functools.lru_cache(maxsize=1024, typed=True)
def _given(us: float) -> Cost:
    return Cost(to_ns(us, "stream.task"), "given")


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
