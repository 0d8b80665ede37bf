"""Making, resizing and copying tensors, with torch's rules for what blocks the host."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...device.cost import Cost, copy_cost
from ...device.errors import Code
from ...device.memory import View
from ...scheduler.api.stream import Stream
from ...scheduler.api.transfers import End, copy_task
from ...scheduler.check import advice
from ...scheduler.check.findings import allow
from ...scheduler.core.task import Task
from ...scheduler.graph.capture import refuse_unsafe
from ...scheduler.host.runtime import Host
from . import pinned, private
from .memory import as_numpy, live, memory_of, new_storage, new_tensor, view_of
from .state import state


def index_of(device: Any) -> int:
    index = getattr(device, "index", None)
    return state().thread.device if index is None else int(index)


def empty(size: Sequence[int], *, memory_format: Any = None, **options: Any) -> torch.Tensor:
    strides = torch.empty(size, device="meta", memory_format=memory_format).stride()
    return empty_strided(size, strides, **options)


def empty_strided(
    size: Sequence[int], stride: Sequence[int], *, dtype: Any = None, device: Any = None, **_: Any
) -> torch.Tensor:
    return new_tensor(index_of(device), size, stride, dtype or torch.get_default_dtype())


def resize(tensor: torch.Tensor, size: Sequence[int], *, memory_format: Any = None) -> torch.Tensor:
    """It moves to new memory if it outgrows the old, and other views stay behind."""
    if tuple(size) == tensor.shape and memory_format is None:
        return tensor
    strides = torch.empty(size, device="meta", memory_format=memory_format).stride()
    storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
    if (offset + math.prod(size)) * tensor.itemsize <= storage.nbytes():
        return private.point(tensor, storage, offset, size, strides)
    kept = storage.nbytes() // tensor.itemsize - offset
    old = private.as_on_cpu(torch.ops.aten.as_strided.default, tensor, [kept], [1])
    private.point(tensor, new_storage(tensor.device.index, size, tensor.dtype), 0, size, strides)
    if kept:
        with allow("uninitialized"):
            copy(old, private.as_on_cpu(torch.ops.aten.as_strided.default, tensor, [kept], [1]))
    return tensor


def to_copy(
    tensor: torch.Tensor, *, dtype: Any = None, device: Any = None, non_blocking: bool = False,
    memory_format: Any = None, **_: Any,
) -> torch.Tensor:  # fmt: skip
    """A download that must not block lands in pinned memory."""
    like = torch.empty_like(
        tensor, dtype=dtype, device="meta", memory_format=memory_format or torch.preserve_format
    )
    if (device := device or tensor.device).type == "meta":
        return like
    if device.type == "cpu" and non_blocking:
        return copy(tensor, pinned.empty_like(like), True)
    return copy(tensor, torch.empty_like(like, device=device), non_blocking)


def copy(src: torch.Tensor, dst: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if dst.numel():
        _copy_plain(*private.without_flags(src, dst), non_blocking)
    return dst


def _copy_plain(src: torch.Tensor, dst: torch.Tensor, non_blocking: bool) -> None:
    alike = src.dtype is dst.dtype and src.shape == dst.shape
    if src.device == dst.device and not (alike and src.is_contiguous() and dst.is_contiguous()):
        _launch(torch.ops.aten.copy_.default, dst, src)
    elif not alike:  # the conversion is the device's, as in torch_npu
        like = dst if dst.is_cpu else src
        staged = torch.empty(
            like.shape, dtype=like.dtype, device=(src if dst.is_cpu else dst).device
        )
        copy(copy(src, staged, non_blocking), dst, non_blocking)
    elif src.device != dst.device and not (src.is_cpu or dst.is_cpu):
        _between_devices(src, dst)
    else:
        _transfer(src, dst, non_blocking or src.device == dst.device)


def _launch(op: private.Op, *args: Any) -> None:
    from .launch import launch  # which needs this module for its own copies

    launch(op, *args)


def _end(tensor: torch.Tensor) -> End:
    return as_numpy(tensor) if tensor.is_cpu and memory_of(tensor) is None else view_of(tensor)


def _transfer(src: torch.Tensor, dst: torch.Tensor, non_blocking: bool) -> None:
    owner, ends = state(), (_end(dst), _end(src))
    host, stream = owner.host, owner.stream((dst if src.is_cpu else src).device.index)
    with host.lock:
        task, start_ns = copy_task(stream.device, *ends), host.clock.now
        if non_blocking and all(isinstance(end, View) for end in ends):
            owner.call("aten::copy_", host.chip.copy_call_ns)
            return stream._worker.submit(task)
        call = "aten::copy_ (a hidden sync)"
        stream._refuse_if_capturing(call)
        refuse_unsafe(host, stream.device.index, call, Code.CAPTURE_PAGEABLE)
        owner.call(call, host.chip.blocking_copy_call_ns)
        wait_for(stream, call, task)
        if non_blocking:
            advice.pageable_copy(host, stream._worker.actor, task.cost.copied_bytes, start_ns)
    return None


def _between_devices(src: torch.Tensor, dst: torch.Tensor) -> None:
    """As in torch, it comes after both current streams, and both go on after it."""
    sender, receiver = (state().stream(each.device.index) for each in (src, dst))
    sender.wait(receiver.record(sender.device.notify()))
    task = copy_task(sender.device, view_of(dst), view_of(src))
    sender._queue("aten::copy_", sender._host.chip.copy_call_ns, task)
    receiver.wait(sender.record(receiver.device.notify()))


def wait_for(stream: Stream, call: str, task: Task) -> None:
    stream._worker.submit(task)
    stream._host.block(call, [task])
    stream._worker.raise_failure([task])


def scalar_cost(host: Host) -> Cost:
    return copy_cost(host.chip, "d2h", 8, 8)


def deposit(stream: Stream, name: str, tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Writes the result of an operator whose time has been charged already."""
    view = view_of(tensor)

    def run() -> None:
        with private.apart():
            live(view, overwrite=True).copy_(value)

    stream._worker.submit(
        Task(name, "kernel", writes=(view,), run=run if stream._host.values else None)
    )
    return tensor
