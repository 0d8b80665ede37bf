"""Copies of bytes that need no kernel, with torch's rules for when they block the host."""

import torch

from ....device.errors import Code
from ....device.memory import View
from ....scheduler.api.copies import End, copy_task
from ....scheduler.api.handles import worker_of
from ....scheduler.api.launch import expect_running
from ....scheduler.core.task import Task
from ....scheduler.graph.capture import refuse_blocking_copy
from ..backend.chips import ASCEND_950, soc_version
from ..backend.memory import as_numpy, memory_of, view_of
from ..backend.settings import report_sync
from ..backend.state import current_state, wait_for_stream
from .values import PlainMove


def transfer(src: torch.Tensor, dst: torch.Tensor, non_blocking: bool) -> None:
    """Copy between the host and a device, or within a device, on the current stream.

    The host waits for the copy unless `non_blocking` is set and neither end is pageable memory.
    """
    state = current_state()
    runtime = state.runtime
    ends = _copy_end(dst), _copy_end(src)
    stream = state.stream((dst if src.is_cpu else src).device.index)
    with runtime.lock:
        task = _moving(copy_task(stream.device, *ends))
        if non_blocking and all(isinstance(end, View) for end in ends):
            state.call("aten::copy_", runtime.chip.copy_call_ns)
            state.launch(stream, task)
            return
        call = "aten::copy_ (a hidden sync)"
        expect_running(worker_of(stream), call)
        refuse_blocking_copy(
            runtime.running_process(), stream.device.index, call, Code.CAPTURE_PAGEABLE
        )
        report_sync()
        state.call(call, runtime.chip.blocking_copy_call_ns)
        state.launch(stream, task, blocking=True, pageable=non_blocking)


def transfer_between_devices(src: torch.Tensor, dst: torch.Tensor) -> None:
    """As in torch, the copy waits for both devices' current streams, and both then wait for it.

    On the 950, the host waits too.
    """
    state = current_state()
    sender = state.stream(src.device.index)
    receiver = state.stream(dst.device.index)
    wait_for_stream(sender, receiver)
    task = _moving(copy_task(sender.device, view_of(dst), view_of(src)))
    with state.runtime.lock:
        state.host_call("aten::copy_", state.runtime.chip.copy_call_ns)
        state.launch(sender, task, blocking=soc_version(state.runtime.chip) >= ASCEND_950)
    wait_for_stream(receiver, sender)


def _moving(copy: Task) -> Task:
    """Let a copy carry unwritten bytes. In pageable memory they cannot be followed any further."""
    if copy.reads and copy.writes:
        copy.move = PlainMove(copy.reads, copy.writes[0])
    else:
        copy.allowed = frozenset(["uninitialized"])
    return copy


def _copy_end(tensor: torch.Tensor) -> End:
    """Return an array for pageable memory, and a view for pinned or device memory."""
    return as_numpy(tensor) if tensor.is_cpu and memory_of(tensor) is None else view_of(tensor)
