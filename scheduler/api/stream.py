"""Streams: queues of device work, as the host sees them."""

import functools
import inspect
from collections.abc import Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np

from ...device.cost import Cost
from ...device.dtypes import Array
from ...device.errors import ArgumentError, Code, NpuError, expect, whole_number
from ...device.memory import View
from ...device.selection import Selected
from ...device.units import to_ns
from ..check import advice
from ..check.findings import ADVICE, ERRORS, allow
from ..check.wording import wording_of
from ..core.task import CALLBACK, KERNEL, RECORD, WAIT, AfterRecord, Body, Function, Task
from ..core.worker import Worker, copy_of
from ..debug.dumps.watch import ChosenTensors
from ..debug.overflow import device_overflow, overflow_watcher
from ..graph.capture import Capture, Recording, refuse_blocking_copy
from ..host.strand import HostCall
from ..host.waits import await_tasks, block_on_tasks, synchronize_host
from ..memory.counters import applying, releasing
from ..memory.pool import Pool
from ..trace.model import Lane
from .copies import copy_task, download_task, fill_task
from .event import Event, EventState, Notify, state_of
from .graph_calls import GraphCalls
from .handles import exclusive, runtime_of
from .launch import expect_alive, expect_running, launch
from .queues import queues_of
from .tensor import Indexed, Tensor, slices_on, view_of, view_on
from .transfers import Memory, copy_ends
from .waitable import Waitable

if TYPE_CHECKING:
    from .device import Device

_Answer = TypeVar("_Answer")
_NO_TENSORS: tuple[Tensor, ...] = ()
_NUMBERS = int, float


class Stream(Waitable, GraphCalls):
    """A queue of device tasks. `dev.stream()` makes one.

    The tasks of one stream run in order. Nothing orders different streams unless the program does.
    A method that queues a task returns at once, unless the queue is full. A destroyed stream
    refuses every call.

    Attributes:
        device: The device that runs the stream's tasks.
        name: The stream's name in traces and findings.
        priority: The stream's claim on cores and copy engines. 0 is the highest.
    """

    _noun = "stream"

    def __init__(self, device: "Device", name: str, priority: int) -> None:
        self.device = device
        self.name = name
        self.priority = priority
        self._runtime = runtime_of(device)
        self._worker = Worker(self._runtime, Lane(name, "stream", device.index, priority))

    def task(
        self,
        name: str,
        us: float,
        reads: Iterable[Tensor | Indexed] = _NO_TENSORS,
        writes: Iterable[Tensor | Indexed] = _NO_TENSORS,
        run: Callable[..., object] | None = None,
        cores: int = 0,
    ) -> None:
        """Queue an opaque kernel, of which you state the duration and the accesses.

        Args:
            name: The task's name in the trace.
            us: The duration in microseconds.
            reads: The tensors that the task reads. `tensor.indexed(...)` names only some slices.
            writes: The tensors that the task writes, likewise.
            run: A function that computes the values when the task ends. It gets read-only arrays
                for `reads`, then arrays for `writes`. It is skipped with `values=False`.
            cores: How many vector cores the task holds while it runs.

        Raises:
            ArgumentError: An argument is not valid, or a tensor is on another device.
        """
        if type(name) is not str:
            expect(name, str, "stream.task name")
        runtime, worker = self._runtime, self._worker
        if type(cores) is int and not cores and type(us) in _NUMBERS:
            cost = _given_cost(us)
        else:
            ns = to_ns(us, "stream.task")
            cores = whole_number(cores, "stream.task cores", 0, runtime.chip.vector_cores)
            cost = Cost(ns, "given", "vector" if cores else None, cores)
        inputs = () if reads is _NO_TENSORS else self._views(reads)
        outputs = () if writes is _NO_TENSORS else self._views(writes)
        task = Task(name, KERNEL, cost, inputs, outputs)
        for view in inputs + outputs:
            if type(view) is Selected:
                task.reads += tuple(view.indices)
        if run is not None:
            _expect_plain_function(run, "stream.task run")
            task.body = _RunOnArrays(run, len(inputs)) if runtime.values else None
        if worker.destroyed:
            expect_alive(worker, "stream.task")
        with runtime.lock:  # This is `_launch`, inlined because the path is hot.
            launch(runtime, runtime.call("stream.task", runtime.chip.launch_call_ns), worker, task)

    @exclusive
    def memcpy(self, dst: Memory, src: Memory) -> None:
        """Queue a copy. If either end is a plain ndarray, the host blocks until the copy is done.

        Args:
            dst: The destination: a tensor, a `DataBuffer` or an ndarray.
            src: The source, with the same shape and dtype. One end must be on this device.

        Raises:
            ArgumentError: The ends differ in shape or dtype, or neither is on this device.
            CaptureError: The copy would block during a capture.
        """
        runtime, name = self._runtime, "stream.memcpy"
        ends = copy_ends(self.device, dst, src, name)
        task = copy_task(self.device, *ends)
        if all(isinstance(end, View) for end in ends):
            self._launch(name, runtime.chip.copy_call_ns, task)
            return
        expect_running(self._worker, "a copy with a plain ndarray", Code.RT_PARAM_INVALID)
        refuse_blocking_copy(
            runtime.running_process(), self.device.index, name, Code.CAPTURE_PAGEABLE
        )
        call = runtime.call(name, runtime.chip.blocking_copy_call_ns)
        launch(runtime, call, self._worker, task, blocking=True, pageable=True)

    def download(self, tensor: Tensor) -> Coroutine[Any, Any, Array]:
        """Queue a copy of a device tensor into a new ndarray. The copy is queued at once.

        Args:
            tensor: A tensor on this stream's device.

        Returns:
            An awaitable that gives the array when the copy is done, or raises `TaskError`.

        Raises:
            ArgumentError: The tensor is not on this device, or numpy has no type for it.
            CaptureError: The stream is capturing.
        """
        view = view_on(self.device, tensor, "stream.download", pinned=False)
        task, array = download_task(self.device, view, "stream.download")
        call_ns = self._runtime.chip.copy_call_ns
        return self._launch_for_answer("stream.download", call_ns, task, lambda: array)

    def fill(self, tensor: Tensor, value: complex) -> None:
        """Queue a task that writes one value to every element.

        Args:
            tensor: A pinned tensor, or one on this stream's device.
            value: A number. A float may be rounded, but an integer must fit exactly.

        Raises:
            ArgumentError: The tensor is on another device, or cannot hold the value.
        """
        task = fill_task(self.device, view_on(self.device, tensor, "stream.fill"), value)
        self._launch("stream.fill", self._runtime.chip.copy_call_ns, task)

    @exclusive
    def callback(self, function: Callable[[], object]) -> None:
        """Queue a call of `function` on the host, after the earlier tasks and before later ones.

        Args:
            function: A plain function with no arguments. It may wake the event loop, but must
                not call the runtime. If it raises, the next wait raises `TaskError`.

        Raises:
            ArgumentError: `function` is async, or is not callable.
        """
        _expect_plain_function(function, "stream.callback")
        runtime = self._runtime
        driver = runtime.driver
        body = Function(driver.bind_callback(function))
        task = Task(getattr(function, "__name__", "callback"), CALLBACK, body=body)
        self._launch("stream.callback", runtime.chip.launch_call_ns, task)
        if Recording not in self._worker.slots:
            runtime.baton.callback_queued(task, driver)

    @overload
    def record(self, event: Event | None = None) -> Event: ...
    @overload
    def record(self, event: Notify) -> Notify: ...
    @exclusive
    def record(self, event: Event | Notify | None = None) -> Event | Notify:
        """Mark the end of the work that has been queued on this stream so far.

        Args:
            event: An event of this device, or a notify of any device. By default, a new event.

        Returns:
            The event or the notify.

        Raises:
            ArgumentError: The event has been destroyed, or is another device's.
        """
        runtime, name = self._runtime, "stream.record"
        with applying(runtime.counters.records):
            if event is not None and (signal := self._usable(event, name).signal):
                ns = 0 if event.device is self.device else runtime.chip.peer_notify_ns
                self._launch(name, runtime.chip.record_call_ns, signal.record_task(ns))
                return event
            self._launch(name, runtime.chip.record_call_ns, task := Task("record", RECORD))
        if event is None:
            with applying(runtime.counters.events):
                event = Event(self.device)
        recording = self._worker.slots.get(Recording)
        state = state_of(event)
        state.record = task
        state.worker = self._worker
        state.capture = recording if isinstance(recording, Capture) else None
        state.unwaited_records += 1
        return event

    @exclusive
    def wait(self, other: "Event | Notify | Stream") -> None:
        """Hold the tasks that are queued on this stream from now on. The host does not wait.

        Args:
            other: What they wait for. For a stream, that is its work so far. For an event, it is
                the latest record so far. For a notify or an external event, it is the signal.

        Raises:
            ArgumentError: The stream or the event is another device's, or has been destroyed.
            CaptureError: The wait would cross the edge of a capture.
        """
        runtime, name = self._runtime, "stream.wait"
        expect_alive(self._worker, name)
        if isinstance(other, Stream):
            expect_same_device(self.device, other, name)
            other = other.record()
        state = self._usable(other, name)
        if state.signal:
            self._launch(name, runtime.chip.wait_call_ns, state.signal.wait_task())
            return
        self._join_capture_of(state)
        task = Task("wait", WAIT, dependency=AfterRecord(state.record) if state.record else None)
        call = self._launch(name, runtime.chip.wait_call_ns, task)
        state.unwaited_records = 0
        if state.record is None:
            advice.unrecorded_wait(runtime, call)

    @exclusive
    def reset(self, event: Event) -> None:
        """Queue a task that clears an external event.

        Args:
            event: An event from `dev.event(external=True)`.

        Raises:
            ArgumentError: The event is not external, is another device's, or has been destroyed.
        """
        runtime = self._runtime
        with releasing(runtime.counters.records):
            expect(event, Event, "stream.reset")
            if not (signal := self._usable(event, "stream.reset").signal):
                why = "stream.reset: expected an event from dev.event(external=True)"
                raise ArgumentError(why, Code.NOT_SUPPORTED)
            self._launch("stream.reset", runtime.chip.record_call_ns, signal.reset_task())

    @exclusive
    def abort(self) -> None:
        """Stop the running task and discard the queued ones. The stream stays usable.

        A host wait that is already waiting for a discarded task raises, and so does a wait for its
        event. Another stream that waits for such an event hangs.

        Raises:
            CaptureError: The stream is capturing.
        """
        runtime = self._runtime
        expect_running(self._worker, "stream.abort")
        call = runtime.call("stream.abort", runtime.chip.destroy_call_ns)
        for worker in (self._worker, *self._worker.children):
            worker.abort()
            synchronize_host(runtime, call, worker.tail)
            worker.last = None

    def dump(self, name: str, *tensors: Tensor) -> None:
        """Dump some tensors when the stream gets here, if operator dumps are on.

        The checker does not judge this read.

        Args:
            name: The name of the dump.
            *tensors: Pinned tensors, or tensors on this stream's device.

        Raises:
            ArgumentError: A tensor is on another device.
        """
        expect(name, str, "stream.dump name")
        views = tuple([view_on(self.device, each, "stream.dump") for each in tensors])
        task = Task(name, RECORD, reads=views, invocation=ChosenTensors((), views))
        with allow(*ERRORS, *ADVICE):
            self._launch("stream.dump", 0, task)

    def detect_overflow(self, on: bool = True) -> None:
        """Make the operators and opaque tasks that are queued from now on report an overflow.

        An infinity or a NaN in their outputs then sets the status that `overflow` reads. An opaque
        task is checked only if it has a `run` function.

        Args:
            on: Whether to start or to stop detecting.

        Raises:
            NpuError: The simulation has no values.
        """
        expect_alive(self._worker, "stream.detect_overflow")
        if on and not self._runtime.values:
            raise NpuError("stream.detect_overflow: there are no values", Code.NOT_SUPPORTED)
        detecting = overflow_watcher(self._runtime).detecting
        if on:
            detecting.add(self._worker)
        else:
            detecting.discard(self._worker)

    def overflow(self, reset: bool = False) -> Coroutine[Any, Any, str | None]:
        """Queue a read of the device's overflow status, which covers all its streams.

        Args:
            reset: Whether to clear the status after reading it. Otherwise it stays set.

        Returns:
            An awaitable that gives the name and line of the first kernel to overflow, or None.

        Raises:
            CaptureError: The stream is capturing.
        """
        device = device_overflow(self._worker.hardware)
        answers: list[str | None] = []

        def read_status() -> None:
            answers.append(device.status)
            if reset:
                device.status = None

        task = Task("overflow status", RECORD, body=Function(read_status))
        call_ns = self._runtime.chip.launch_call_ns
        return self._launch_for_answer("stream.overflow", call_ns, task, answers.pop)

    @exclusive
    def destroy(self) -> None:
        """Block until the stream's work is done, then destroy the stream.

        Raises:
            ArgumentError: This is the default stream.
            CaptureError: The stream is capturing.
            TaskError: A task has failed, and no wait has reported it. The stream is destroyed.
        """
        runtime, worker = self._runtime, self._worker
        with releasing(runtime.counters.streams):
            expect_running(worker, "stream.destroy")
            if self is self.device.default_stream:
                raise ArgumentError(
                    "stream.destroy: the default stream cannot be destroyed", Code.INVALID_PARAM
                )
            call = runtime.call("stream.destroy", runtime.chip.destroy_call_ns)
            block_on_tasks(runtime, call, worker.tail)
            worker.destroyed = True
            queues_of(self.device).streams.remove(worker)
            for each in (worker, *worker.children):
                each.close()
            if pool := worker.slots.get(Pool):
                pool.retire()
        worker.raise_failure()

    @exclusive
    def _launch(self, name: str, call_ns: int, task: Task) -> HostCall:
        expect_alive(self._worker, name)
        call = self._runtime.call(name, call_ns, 3)
        launch(self._runtime, call, self._worker, task)
        return call

    @exclusive
    def _launch_for_answer(
        self, name: str, call_ns: int, task: Task, answer: Callable[[], _Answer]
    ) -> Coroutine[Any, Any, _Answer]:
        """Queue `task` now. Awaiting the result gives `answer()` once the task has run."""
        expect_running(self._worker, name)
        call = self._launch(name, call_ns, task)

        async def answered() -> _Answer:
            with self._waiting(call, [task], [self._worker]):
                await await_tasks(self._runtime, call, [task])
            if task.failure:  # Another wait has already reported it, but there is no answer.
                raise copy_of(task.failure)
            return answer()

        return answered()

    def _join_capture_of(self, event: EventState) -> None:
        """A stream that waits for a captured event joins the capture. It may wait for no other."""
        if event.capture and event.capture.active:
            event.capture.fork_to(self._worker, self is self.device.default_stream)
        elif (recording := self._worker.slots.get(Recording)) and event.record:
            raise recording.error(
                "a capturing stream cannot wait for an event that was recorded outside the "
                "capture: wait before it begins, or use "
                + wording_of(self._worker.actor).external_event,
                Code.CAPTURE_DEPENDENCY,
            )
        else:
            event.expect_real_record("stream.wait")

    def _views(self, tensors: Iterable[Tensor | Indexed]) -> tuple[View, ...]:
        """Return the views of some tensors. A lone tensor is accepted in place of a list."""
        if type(tensors) is not list and (
            isinstance(tensors, np.ndarray) or not hasattr(tensors, "__iter__")
        ):
            tensors = (tensors,)  # type: ignore[assignment]
        views: tuple[View, ...] = ()
        for tensor in tensors:
            if type(tensor) is Tensor and tensor.device is self.device:
                views += (view_of(tensor),)
            elif isinstance(tensor, Indexed):
                views += (slices_on(self.device, tensor, "stream.task"),)
            else:
                views += (view_on(self.device, tensor, "stream.task"),)
        return views

    def _usable(self, event: Event | Notify, call: str) -> EventState:
        """Return the state of an event or a notify, or raise if this stream cannot use it."""
        if not (isinstance(event, Notify) and runtime_of(event) is self._runtime):
            expect(event, Event, call)
            state_of(event).expect_alive(call)
            expect_same_device(self.device, event, call)
        return state_of(event)

    def _outstanding(self, call: str) -> tuple[list[Task], list[Worker]]:
        expect_running(self._worker, call)
        return self._worker.tail, [self._worker]

    def __repr__(self) -> str:
        pending = len(self._worker.pending)
        return f"<Stream {self.name!r} on device {self.device.index}, {pending} pending>"


def pool_of(stream: Stream) -> Pool:
    """Return the stream's caching pool, which is made when it is first needed."""
    runtime, worker = stream._runtime, stream._worker
    if Pool not in worker.slots:
        worker.slots[Pool] = Pool(runtime.heap, worker, runtime.values)
    return worker.slots[Pool]


def expect_same_device(device: "Device", other: Event | Notify | Stream, call: str) -> None:
    if other.device is device:
        return
    runtime_of(device).expect_callable(call)
    if runtime_of(other) is runtime_of(device):
        found = f"device {other.device.index}; between devices, use dev.notify()"
    else:
        found = "another simulation"
    raise ArgumentError(
        f"{call}: expected an event or stream of device {device.index}, found one of {found}",
        Code.WRONG_CONTEXT,
    )


@functools.lru_cache(maxsize=1024, typed=True)
def _given_cost(us: float) -> Cost:
    return Cost(to_ns(us, "stream.task"), "given")


def _expect_plain_function(function: object, call: str) -> None:
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise ArgumentError(
            f"{call}: expected a plain function, not async, found {function!r}", Code.INVALID_PARAM
        )


class _RunOnArrays(Body):
    """The body of an opaque task."""

    __slots__ = ("_inputs", "_run")

    def __init__(self, run: Callable[..., object], inputs: int) -> None:
        self._run = run
        self._inputs = inputs
        """How many of the task's reads the function gets. The rest are indices."""

    def compute(self, task: Task) -> None:
        inputs = [view.array() for view in task.reads[: self._inputs]]
        for array in inputs:
            array.flags.writeable = False  # A write that was not declared would go unchecked.
        self._run(*inputs, *(view.array() for view in task.writes))
