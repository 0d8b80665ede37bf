"""Checks the arguments of `stream.memcpy`, and turns them into the two ends of a copy."""

from typing import TYPE_CHECKING

import numpy as np

from ...device.dtypes import Array, DataType
from ...device.errors import ArgumentError, Code
from ...device.layout import Shape
from ...device.memory import View
from .copies import End, device_of
from .data_buffer import DataBuffer, bytes_of
from .handles import runtime_of
from .host_array import HostArray
from .tensor import Tensor, view_of, view_on

if TYPE_CHECKING:
    from .device import Device

Memory = Tensor | DataBuffer | Array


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
    places = {device_of(target), device_of(source)}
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


def _end(device: "Device", memory: Memory, call: str) -> End:
    if isinstance(memory, HostArray) and (pinned := memory.pinned_memory()):
        if pinned.runtime is runtime_of(device):
            return pinned.view
        memory = pinned.owner  # This belongs to another simulation, which is refused below.
    if isinstance(memory, np.ndarray):
        return memory
    if isinstance(memory, DataBuffer):
        return bytes_of(memory, runtime_of(device), device.index, call)
    if isinstance(memory, Tensor) and runtime_of(memory) is runtime_of(device):
        return view_of(memory)  # A copy may reach any device of the simulation.
    return view_on(device, memory, call)


def _as_bytes(end: End, call: str, count: int | None = None) -> End:
    """Return the first `count` bytes of one end, or all of them."""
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
