"""Copies of bytes that need no kernel, with torch's rules for when they block the host."""

import torch

from ....device.errors import Code
from ....device.memory import View
from ....scheduler.api.stream import Stream
from ....scheduler.api.transfers import End, copy_task
from ....scheduler.check import advice
from ....scheduler.core.task import Task
from ....scheduler.graph.capture import refuse_unsafe
from ..backend.memory import as_numpy, memory_of, view_of
from ..backend.state import current_state


def transfer(src: torch.Tensor, dst: torch.Tensor, non_blocking: bool) -> None:
    """Copy between the host and a device, or within a device, on the current stream.

    The host waits for the copy unless `non_blocking` is set and neither end is pageable memory.
    """
    state = current_state()
    host = state.host
    ends = _copy_end(dst), _copy_end(src)
    stream = state.stream((dst if src.is_cpu else src).device.index)
    with host.lock:
        task = copy_task(stream.device, *ends)
        start_ns = host.clock.now
        if non_blocking and all(isinstance(end, View) for end in ends):
            state.call("aten::copy_", host.chip.copy_call_ns)
            stream._worker.submit(task)
            return
        call = "aten::copy_ (a hidden sync)"
        stream._refuse_if_capturing(call)
        refuse_unsafe(host, stream.device.index, call, Code.CAPTURE_PAGEABLE)
        state.call(call, host.chip.blocking_copy_call_ns)
        submit_and_wait(stream, call, task)
        if non_blocking:
            advice.pageable_copy(host, stream._worker.actor, task.cost.copied_bytes, start_ns)


def transfer_between_devices(src: torch.Tensor, dst: torch.Tensor) -> None:
    """As in torch, the copy waits for both devices' current streams, and both then wait for it."""
    sender = current_state().stream(src.device.index)
    receiver = current_state().stream(dst.device.index)
    sender.wait(receiver.record(sender.device.notify()))
    task = copy_task(sender.device, view_of(dst), view_of(src))
    sender._queue("aten::copy_", sender._host.chip.copy_call_ns, task)
    receiver.wait(sender.record(receiver.device.notify()))


def submit_and_wait(stream: Stream, call: str, task: Task) -> None:
    """Queue a task, block the host in `call` until the task ends, and raise if it failed."""
    stream._worker.submit(task)
    stream._host.block(call, [task])
    stream._worker.raise_failure([task])


def _copy_end(tensor: torch.Tensor) -> End:
    """Return an array for pageable memory, and a view for pinned or device memory."""
    return as_numpy(tensor) if tensor.is_cpu and memory_of(tensor) is None else view_of(tensor)
