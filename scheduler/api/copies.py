"""Builds the tasks of copies and fills, from ends that have already been checked."""

import numbers
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ...device.cost import Direction, copy_cost, fill_cost
from ...device.dtypes import Array, DataType, packed_bytes
from ...device.errors import ArgumentError, Code
from ...device.known import is_small
from ...device.memory import View
from ..check.known_values import task_read_for_host, values_or_zeros
from ..core.task import COPY, FILL, Body, Task, Write
from ..graph.capture import refuse_blocking_copy
from ..host.runtime import Runtime
from .handles import runtime_of
from .launch import launch
from .queues import queues_of

if TYPE_CHECKING:
    from .device import Device

End = View | Array
"""One end of a copy. An array is pageable host memory."""


def copy_task(device: "Device", dst: End, src: End) -> Task:
    """Return a copy that runs on one of the engines of `device`."""
    runtime = runtime_of(device)
    into, out_of = device_of(dst), device_of(src)
    direction: Direction = "d2h" if into is None else "h2d" if out_of is None else "d2d"
    if (peer := next(iter({into, out_of} - {None, device.index}), None)) is not None:
        direction = "link"
    reads = (src,) if isinstance(src, View) else ()
    writes = (dst,) if isinstance(dst, View) else ()
    views = writes + reads
    cost = copy_cost(runtime.chip, direction, views[0].nbytes, _row_bytes(*views), peer)

    def copy() -> None:
        source = src.array() if isinstance(src, View) else src
        np.copyto(dst.array(overwrite=True) if isinstance(dst, View) else dst, source)

    if runtime.values or isinstance(dst, View):
        return Task("memcpy", COPY, cost, reads, writes, Write(copy))
    return Task("memcpy", COPY, cost, reads, writes, _DownloadKnown(runtime, dst))


@dataclass
class _DownloadKnown(Body):
    """A copy to pageable memory in a run with no values. The host gets zeros for the unknown."""

    runtime: Runtime
    array: Array

    def compute(self, task: Task) -> None:
        task_read_for_host(self.runtime, task, task.reads)
        if self.array.flags.writeable:
            np.copyto(self.array, values_or_zeros(task.reads[0]))


def download_task(device: "Device", view: View, call: str) -> tuple[Task, Array]:
    """Return a task that copies `view` to the host, and the new array that it will fill."""
    shape, dtype = view.layout.shape, numpy_dtype(view, call)
    has_values = runtime_of(device).values or is_small(view)
    array = np.empty(shape, dtype) if has_values else np.broadcast_to(np.zeros((), dtype), shape)
    return copy_task(device, array, view), array


def copy_synchronously(device: "Device", name: str, task: Task) -> None:
    """Make the vendor's synchronous copy, which waits for an engine but for no stream."""
    runtime = runtime_of(device)
    refuse_blocking_copy(runtime.running_process(), device.index, name, Code.CAPTURE_MODE)
    call = runtime.call(name, runtime.chip.blocking_copy_call_ns)
    launch(runtime, call, queues_of(device).blocking_copies, task, blocking=True)


def fill_task(device: "Device", view: View, value: Any) -> Task:
    runtime = runtime_of(device)
    element = to_element(value, numpy_dtype(view, "stream.fill"), "stream.fill")
    cost = fill_cost(runtime.chip, view.nbytes, _row_bytes(view), view.buffer.device is None)
    body = Write(lambda: np.copyto(view.array(overwrite=True), element))
    return Task("fill", FILL, cost, writes=(view,), body=body)


def to_element(value: Any, dtype: np.dtype[Any], call: str) -> Array:
    """Convert `value` to `dtype`. A float may be rounded, but an integer must be exact."""
    if isinstance(value, numbers.Number | np.generic) and not isinstance(value, str):
        try:
            with np.errstate(all="ignore"):
                element = np.array(np.asarray(value).item(), dtype)
            if "int" not in dtype.name or element.item() == value:
                return element
        except (TypeError, ValueError, OverflowError):
            pass
    raise ArgumentError(
        f"{call}: expected a number that {dtype} can hold, found {value!r}", Code.INVALID_PARAM
    )


def numpy_dtype(view: View, call: str) -> np.dtype[Any]:
    """Return numpy's type for the elements of `view`, or raise if numpy has none."""
    dtype = view.dtype
    if dtype.numpy is None:
        extra = "; pip install en-dtypes" if dtype is DataType.HIFLOAT8 else ""
        raise ArgumentError(
            f"{call}: numpy has no type for {dtype}{extra}", Code.UNSUPPORTED_DATA_TYPE
        )
    return dtype.numpy


def device_of(end: End) -> int | None:
    return end.buffer.device if isinstance(end, View) else None


def _row_bytes(first: View, *others: View) -> int:
    """Return the longest run that is contiguous at every end, in the first's memory order."""
    layouts = [view.layout for view in (first, *others)]
    if not all(layout.contiguous for layout in layouts):
        strides = first.layout.strides
        axes = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
        layouts = [layout.transpose(axes) for layout in layouts]
    return packed_bytes(min(layout.row for layout in layouts), first.dtype)
