"""A device, as the host sees it: the source of tensors, streams and events."""

from typing import Any, Literal

from numpy.typing import ArrayLike

from ...device.allocator import MallocPolicy
from ...device.dtypes import Format, fixed_width
from ...device.errors import Code, NpuError, expect, known_words, one_of, whole_number
from ...device.layout import ShapeLike, to_shape
from ..comm.signals import Signal
from ..core.task import Task
from ..core.worker import Worker
from ..debug.overflow import device_overflow, overflow_watcher
from ..graph.capture import Recording
from ..host.runtime import Runtime
from ..host.strand import HostCall
from ..memory.counters import applying
from ..trace.model import Lane
from .allocation import allocate, allocate_from_pool
from .copies import copy_synchronously, copy_task
from .event import Event, Notify
from .handles import exclusive, worker_of
from .queues import DeviceQueues
from .stream import Stream, expect_same_device, pool_of
from .tensor import Tensor, to_array, view_of
from .waitable import Waitable


class Device(Waitable):
    """One simulated NPU. `npu.get_device(index)` returns it.

    Waiting for a device waits for every one of its streams.

    Attributes:
        index: The device's number in its simulation, from 0.
        default_stream: The stream for operators that are given none. It is an ordinary stream:
            unlike CUDA's default stream, it is not ordered with any other.
    """

    _noun = "device"

    def __init__(self, runtime: Runtime, index: int) -> None:
        self.index = index
        self._runtime = runtime
        self._hardware = runtime.hardware(index)
        self._streams_made = 0
        self.default_stream = Stream(self, "default", 0)
        default = worker_of(self.default_stream)
        default.actor.variable = "dev.default_stream"
        blocking_copies = Worker(runtime, Lane("blocking copy", "blocking", index))
        self._queues = self._hardware.slots[DeviceQueues] = DeviceQueues([default], blocking_copies)

    def empty(
        self,
        shape: ShapeLike,
        dtype: Any,
        name: str | None = None,
        pool: Stream | None = None,
        *,
        format: Format | str = Format.ND,
        policy: MallocPolicy | str = MallocPolicy.HUGE_FIRST,
    ) -> Tensor:
        """Allocate a tensor. Until it is written it holds NaN, all ones, or a pool's old bytes.

        Args:
            shape: A size, or a sequence of sizes.
            dtype: A numpy dtype, a `DataType`, or the name of either.
            name: The name in findings. By default, the variable that the result is assigned to.
            pool: A stream from whose cache the memory comes. The memory goes back there as soon as
                the tensor is freed or dropped, so call `record_stream` for each other stream.
            format: The `Format` that the tensor is labelled with.
            policy: The `MallocPolicy`, which decides on the page size.

        Raises:
            ArgumentError: An argument is not valid.
            OutOfMemoryError: The device has no room.
        """
        runtime = self._runtime
        if pool is not None:
            expect(pool, Stream, "dev.empty pool")
            expect_same_device(self, pool, "dev.empty pool")
        sizes = to_shape(shape)
        element = fixed_width(dtype)
        format = one_of(Format, format, "dev.empty format")
        policy = one_of(MallocPolicy, policy, "dev.empty policy")
        if name is not None:
            expect(name, str, "name")

        def call(is_cached: bool = False) -> HostCall:
            return runtime.call("dev.empty", 0 if is_cached else runtime.chip.malloc_call_ns)

        with runtime.lock:
            if pool:
                return allocate_from_pool(self, pool_of(pool), call, sizes, element, name, format)
            return allocate(runtime, self, call(), sizes, element, name, format, policy)

    @exclusive
    def empty_cache(self) -> None:
        """Give back to the device the free blocks that its streams' pools hold for reuse."""
        self._runtime.call("dev.empty_cache", self._runtime.chip.free_call_ns)
        self._runtime.heap.empty_pools(self.index)

    @exclusive
    def tensor(self, array: ArrayLike, name: str | None = None) -> Tensor:
        """Allocate a tensor and upload values to it. The host blocks during the upload.

        Args:
            array: The values, as anything that numpy can turn into an array.
            name: The name in findings. By default, the variable that the result is assigned to.

        Raises:
            ArgumentError: The values are no array, or the chip has no such dtype.
            OutOfMemoryError: The device has no room.
            CaptureError: A capture forbids blocking copies.
        """
        source = to_array(array, "dev.tensor")
        tensor = self.empty(source.shape, source.dtype, name)
        copy_synchronously(self, "dev.tensor", copy_task(self, view_of(tensor), source))
        return tensor

    @exclusive
    def stream(self, name: str | None = None, priority: int = 0) -> Stream:
        """Create a stream.

        Args:
            name: The name in traces and findings. By default, "stream1", "stream2" and so on.
            priority: 0 is the highest. A priority outside the chip's range is clamped.

        Raises:
            NpuError: The device has as many streams as the chip allows.
        """
        runtime, chip = self._runtime, self._runtime.chip
        with applying(runtime.counters.streams):
            if name is not None:
                expect(name, str, "dev.stream name")
            priority = whole_number(priority, "dev.stream priority", -(2**63))
            if len(self._queues.streams) >= chip.max_streams:
                raise NpuError(
                    f"dev.stream: device {self.index} has all its {chip.max_streams} streams; "
                    "reuse them, or call stream.destroy()",
                    Code.NO_STREAM_LEFT,
                )
            call = runtime.call("dev.stream", chip.create_call_ns)
            self._streams_made += 1
            priority = min(max(priority, 0), chip.lowest_priority)
            stream = Stream(self, name or f"stream{self._streams_made}", priority)
            if not name and (variable := runtime.sites.table[call.site].variable):
                worker_of(stream).actor.variable = variable
            self._queues.streams.append(worker_of(stream))
        return stream

    @exclusive
    def event(self, external: bool = False) -> Event:
        """Create an event that has not been recorded yet.

        Args:
            external: Whether it is a latch, which can cross the edge of a graph. Only streams can
                wait for such an event.
        """
        runtime = self._runtime
        with applying(runtime.counters.events):
            call = runtime.call("dev.event", runtime.chip.create_call_ns)
            if not external:
                return Event(self)
            name = f"external event {runtime.sites.table[call.site].variable}".rstrip()
            return Event(self, Signal(runtime.clock, name, cleared_by_wait=False))

    @exclusive
    def notify(self) -> Notify:
        """Create a notify, by which the streams of different devices can signal each other."""
        runtime = self._runtime
        call = runtime.call("dev.notify", runtime.chip.create_call_ns)
        return Notify(self, runtime.sites.table[call.site].variable)

    def set_failure_mode(self, mode: Literal["continue", "stop"]) -> None:
        """Choose what the device does after a task has failed.

        Args:
            mode: With "continue", which is the default, later tasks still run. With "stop", the
                whole device halts, and every later launch, wait and query raises the failure.

        Raises:
            ArgumentError: The mode is neither of those.
            NpuError: "continue" was asked for after "stop", which cannot be undone.
        """
        self._runtime.expect_callable("dev.set_failure_mode")
        known_words([mode], ("continue", "stop"), "dev.set_failure_mode")
        if mode == "continue" and self._hardware.stops_on_failure:
            raise NpuError("dev.set_failure_mode: stop mode cannot be undone", Code.NOT_SUPPORTED)
        self._hardware.stops_on_failure = mode == "stop"

    def set_saturation(self, on: bool) -> None:
        """Choose whether the streams that are created from now on saturate.

        Args:
            on: If true, their float16 outputs have infinities clamped, and NaNs turned into 0.

        Raises:
            NpuError: The chip has no saturation mode.
        """
        runtime = self._runtime
        runtime.expect_callable("dev.set_saturation")
        if on and not runtime.chip.has_saturation:
            why = f"dev.set_saturation: {runtime.chip.name} has no such mode"
            raise NpuError(why, Code.NOT_SUPPORTED)
        overflow_watcher(runtime)
        device_overflow(self._hardware).saturates = on

    def _outstanding(self, call: str) -> tuple[list[Task], list[Worker]]:
        workers = self._queues.streams
        for worker in workers:
            if recording := worker.slots.get(Recording):
                why = f"{call} cannot be used while {worker.name!r} is capturing"
                raise recording.error(why, Code.STREAM_CAPTURING)
        return [task for worker in workers for task in worker.tail], list(workers)

    def __repr__(self) -> str:
        return f"<Device {self.index}, a simulated {self._runtime.chip.name}>"


class Devices(list[Device]):
    """The devices of a simulation. They are kept in `runtime.slots`."""
