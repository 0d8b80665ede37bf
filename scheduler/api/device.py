"""A device, as the host sees it: where tensors, streams and events come from."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ...device.allocator import MallocPolicy
from ...device.dtypes import Array, Format, fixed_width
from ...device.errors import Code, NpuError, expect, one_of, whole_number
from ...device.layout import ShapeLike, to_shape
from ..check.findings import to_kinds
from ..comm.signals import Notify, Signal
from ..core.counters import applying
from ..core.resources import Hardware
from ..core.task import Task
from ..core.worker import Worker
from ..graph.capture import refuse_unsafe
from ..host.runtime import Host, exclusive
from ..trace.model import Lane
from .event import Event
from .stream import Stream
from .tensor import Tensor, allocate, to_array, view_on
from .transfers import copy_task
from .waitable import Waitable


class Device(Waitable):
    """Waiting for a device waits for every one of its streams."""

    _noun = "device"

    def __init__(self, host: Host, index: int) -> None:
        self.index, self._host = index, host
        self._hardware = Hardware(host.clock, host.chip)
        self.default_stream = Stream(self, "default", 0)
        """An ordinary stream: unlike CUDA's, it is not ordered with any other."""
        self.default_stream._worker.actor.variable = "dev.default_stream"
        self._workers = [self.default_stream._worker]
        self._streams_made = 0
        self._blocking = Worker(host, self._hardware, Lane("blocking copy", "blocking", index))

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
        """A tensor that holds poison until it is written: NaN, or all ones.

        With `pool`, it comes from that stream's cache, and goes back there as soon as it is freed
        or dropped: call `record_stream` for each other stream that uses it.
        """
        host = self._host
        if pool is not None:
            expect(pool, Stream, "dev.empty pool")
            self.default_stream._check_device(pool, "dev.empty pool")
        return allocate(
            host,
            self,
            to_shape(shape),
            fixed_width(dtype),
            name,
            lambda cached: host.call("dev.empty", 0 if cached else host.chip.malloc_call_ns),
            one_of(Format, format, "dev.empty format"),
            one_of(MallocPolicy, policy, "dev.empty policy"),
            pool=pool._pool if pool else None,
        )

    @exclusive
    def empty_cache(self) -> None:
        """Give back the blocks that the streams' pools hold for reuse."""
        self._host.call("dev.empty_cache", self._host.chip.free_call_ns)
        self._host.heap.empty_pools(self.index)

    @exclusive
    def tensor(self, array: ArrayLike, name: str | None = None) -> Tensor:
        """A new tensor with the values of `array`, uploaded while the host blocks."""
        source = to_array(array, "dev.tensor")
        tensor = self.empty(source.shape, source.dtype, name)
        self._copy_now("dev.tensor", copy_task(self, tensor._view, source))
        return tensor

    @exclusive
    def stream(self, name: str | None = None, priority: int = 0) -> Stream:
        """Priority 0 is the highest. One outside the chip's range is clamped."""
        host = self._host
        with applying(host.tally.streams):
            if name is not None:
                expect(name, str, "dev.stream name")
            priority = whole_number(priority, "dev.stream priority", -(2**63))
            if len(self._workers) >= host.chip.max_streams:
                raise NpuError(
                    f"dev.stream: device {self.index} has all its {host.chip.max_streams} streams; "
                    "reuse them, or call stream.destroy()",
                    Code.NO_STREAM_LEFT,
                )
            host.call("dev.stream", host.chip.create_call_ns)
            self._streams_made += 1
            priority = min(max(priority, 0), host.chip.lowest_priority)
            stream = Stream(self, name or f"stream{self._streams_made}", priority)
            if not name and (variable := host.sites.table[host.site].variable):
                stream._worker.actor.variable = variable
            self._workers.append(stream._worker)
        return stream

    @exclusive
    def event(self, external: bool = False) -> Event:
        host = self._host
        with applying(host.tally.events):
            host.call("dev.event", host.chip.create_call_ns)
            name = f"external event {host.sites.table[host.site].variable}".rstrip()
            return Event(self, Signal(host, name, consumed=False) if external else None)

    @exclusive
    def notify(self) -> Notify:
        host = self._host
        host.call("dev.notify", host.chip.create_call_ns)
        return Notify(self, host.sites.table[host.site].variable)

    def set_failure_mode(self, mode: Literal["continue", "stop"]) -> None:
        """After a task fails, later ones run on by default. In "stop", the whole device halts."""
        self._host.admit("dev.set_failure_mode")
        [chosen] = to_kinds([mode], ("continue", "stop"), "dev.set_failure_mode")
        if chosen == "continue" and self._hardware.stops_on_failure:
            raise NpuError("dev.set_failure_mode: stop mode cannot be undone", Code.NOT_SUPPORTED)
        self._hardware.stops_on_failure = chosen == "stop"

    def set_saturation(self, on: bool) -> None:
        """Whether streams made from now on clamp float16 infinities, and turn NaN into 0."""
        self._host.admit("dev.set_saturation")
        if on and not self._host.chip.has_saturation:
            why = f"dev.set_saturation: {self._host.chip.name} has no such mode"
            raise NpuError(why, Code.NOT_SUPPORTED)
        self._hardware.saturates = on

    def _download(self, tensor: Tensor, call: str) -> tuple[Task, Array]:
        """A task that copies `tensor` out, and the array that it will fill."""
        view = view_on(self, tensor, call, pinned=False)
        if self._host.values:
            array = np.empty(tensor.shape, tensor._numpy_dtype(call))
        else:
            array = tensor._zeros(call)
        task = copy_task(self, array, view)
        if not self._host.values:
            task.run = None
        return task, array

    def _read(self, tensor: Tensor) -> Array:
        task, array = self._download(tensor, "tensor.numpy")
        self._copy_now("tensor.numpy", task)
        return array

    def _copy_now(self, call: str, task: Task) -> None:
        """The vendor's synchronous copy: it queues for an engine, but waits for no stream."""
        refuse_unsafe(self._host, self.index, call, Code.CAPTURE_MODE)
        self._host.call(call, self._host.chip.blocking_copy_call_ns)
        self._blocking.submit(task)
        self._host.block(call, [task])
        self._blocking.raise_failure([task])

    def _outstanding(self, call: str) -> tuple[list[Task], list[Worker]]:
        for worker in self._workers:
            if worker.recording:
                why = f"{call} cannot be used while {worker.name!r} is capturing"
                raise worker.recording.error(why, Code.STREAM_CAPTURING)
        return [task for worker in self._workers for task in worker.tail], list(self._workers)

    def __repr__(self) -> str:
        return f"<Device {self.index}, a simulated {self._host.chip.name}>"
