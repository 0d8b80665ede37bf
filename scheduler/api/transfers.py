"""Turns the arguments of a copy or a fill into a task."""

import numbers
from typing import TYPE_CHECKING, Any

import numpy as np

from ...device.cost import Direction, copy_cost, fill_cost
from ...device.dtypes import Array, DataType, packed_bytes
from ...device.errors import ArgumentError, Code
from ...device.layout import Shape
from ...device.memory import View
from ..core.task import Task
from .data_buffer import DataBuffer
from .host_array import HostArray
from .tensor import Tensor, view_on

if TYPE_CHECKING:
    from .device import Device

Memory = Tensor | DataBuffer | Array
End = View | Array
"""One end of a copy. An array is pageable host memory."""


def copy_ends(device: "Device", dst: Memory, src: Memory, call: str) -> tuple[End, End]:
    target, source = _end(device, dst, call), _end(device, src, call)
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        raise ArgumentError(f"{call}: the destination array is read-only", Code.INVALID_PARAM)
    if isinstance(dst, DataBuffer) or isinstance(src, DataBuffer):
        source = _as_bytes(source, call)
        target = _as_bytes(target, call, source.nbytes)
    if (into := _type_of(target)) != (out_of := _type_of(source)):
        raise ArgumentError(
            f"{call}: expected one shape and dtype at both ends, "
            f"found {out_of[1]}{list(out_of[0])} into {into[1]}{list(into[0])}",
            Code.RT_PARAM_INVALID,
        )
    places = {_device_of(target), _device_of(source)}
    if places != {None} and device.index not in places:
        raise ArgumentError(
            f"{call}: expected an end on device {device.index}, found {dst!r} and {src!r}",
            Code.WRONG_CONTEXT,
        )
    if places == {None}:
        raise ArgumentError(
            f"{call}: a stream cannot copy from host to host; assign to `numpy()` instead",
            Code.NOT_SUPPORTED,
        )
    return target, source


def copy_task(device: "Device", dst: End, src: End) -> Task:
    into, out_of = _device_of(dst), _device_of(src)
    direction: Direction = "d2h" if into is None else "h2d" if out_of is None else "d2d"
    if (peer := next(iter({into, out_of} - {None, device.index}), None)) is not None:
        direction = "link"
    writes, reads = (((end,) if isinstance(end, View) else ()) for end in (dst, src))
    views = writes + reads
    cost = copy_cost(device._host.chip, direction, views[0].nbytes, _row_bytes(*views), peer)

    def copy() -> None:
        source = src.array() if isinstance(src, View) else src
        np.copyto(dst.array(overwrite=True) if isinstance(dst, View) else dst, source)

    if device._host.values:
        return Task("memcpy", "copy", cost, reads, writes, copy)
    zero = None if isinstance(dst, View) else lambda: dst.fill(0)
    return Task("memcpy", "copy", cost, reads, writes, zero)


def fill_task(device: "Device", tensor: Tensor, value: Any) -> Task:
    view = view_on(device, tensor, "stream.fill")
    element = to_element(value, tensor._numpy_dtype("stream.fill"), "stream.fill")
    cost = fill_cost(device._host.chip, view.nbytes, _row_bytes(view), tensor.device is None)
    run = (lambda: np.copyto(view.array(overwrite=True), element)) if device._host.values else None
    return Task("fill", "fill", cost, (), (view,), run)


def to_element(value: Any, dtype: np.dtype[Any], call: str) -> Array:
    """`value` in `dtype`. A float may be rounded, but an integer must be exact."""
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


def _end(device: "Device", memory: Memory, call: str) -> End:
    if isinstance(memory, HostArray) and (tensor := memory.as_tensor()) is not None:
        memory = tensor  # it is still pinned memory
    if isinstance(memory, np.ndarray):
        return memory
    if isinstance(memory, DataBuffer):
        return memory._bytes(device._host, device.index, call)
    peer = isinstance(memory, Tensor) and memory._host is device._host
    return memory._view if peer else view_on(device, memory, call)


def _as_bytes(end: End, call: str, count: int | None = None) -> End:
    """The first `count` bytes of one end, or all of them."""
    count = end.nbytes if count is None else count
    if count > end.nbytes:
        raise ArgumentError(
            f"{call}: the source has {count} bytes, but the destination only {end.nbytes}",
            Code.RT_PARAM_INVALID,
        )
    if not (end.layout.contiguous if isinstance(end, View) else end.flags.c_contiguous):
        raise ArgumentError(f"{call}: a DataBuffer pairs only with contiguous memory")
    dtype = end.buffer.dtype if isinstance(end, View) else DataType(end.dtype)
    if dtype.bits < 8:
        raise ArgumentError(f"{call}: the packed bytes of {dtype} are not modelled")
    if not isinstance(end, View):
        return end.reshape(-1).view(np.uint8)[:count]
    offset = end.layout.offset * end.dtype.stored_bytes
    return end.buffer.bytes(offset, count)


def _type_of(end: End) -> tuple[Shape, DataType]:
    return (
        (end.layout.shape, end.dtype) if isinstance(end, View) else (end.shape, DataType(end.dtype))
    )


def _device_of(end: End) -> int | None:
    return end.buffer.device if isinstance(end, View) else None


def _row_bytes(first: View, *others: View) -> int:
    """The longest stretch that is in one piece at every end, walking the first in memory order."""
    layouts = [view.layout for view in (first, *others)]
    if not all(layout.contiguous for layout in layouts):
        strides = first.layout.strides
        axes = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
        layouts = [layout.transpose(axes) for layout in layouts]
    return packed_bytes(min(layout.row for layout in layouts), first.dtype)
