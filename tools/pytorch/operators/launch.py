"""Queues an ATen operator as a task. A meta kernel gives its shapes, a CPU kernel its values."""

import itertools
from typing import Any

import torch

from ....device.errors import NpuError
from ....device.memory import View
from ....scheduler.api.stream import Stream
from ....scheduler.core.task import KERNEL, Function, Task
from ..backend.generator import next_task_seed, seeded_cpu_generator
from ..backend.memory import cpu_alias, new_tensor, view_of
from ..backend.private import Op, no_dispatch, schema_of
from ..backend.state import State, current_state, index_or_current
from .accesses import Accesses, accesses_of
from .allocation import resize
from .arguments import (
    bind,
    call_kernel,
    collect,
    map_arguments,
    map_nested,
    new_results,
    return_value,
)
from .blocking import must_block, run_blocking
from .plans import Plan, TensorMeta, plan_for


def launch(op: Op, /, *args: Any, **named: Any) -> Any:
    """Queue `op` on the current stream, and return its results. This is torch's fallback kernel."""
    state = current_state()
    name = schema_of(op).name
    arguments = bind(op, args, named)
    device = _common_device(name, arguments)
    if not isinstance(arguments.get("generator"), torch.Generator | None) or op.is_view:
        raise NpuError(f"{op} is not modelled on the NPU")
    if isinstance(arguments.get("indices"), list):  # torch allows these to be on the host
        moved = map_nested(arguments["indices"], lambda t: t.to(torch.device("npu", device)))
        arguments["indices"] = moved
    with state.runtime.lock:
        stream = state.stream(device)
        if must_block(op, arguments):
            return run_blocking(state, stream, op, arguments)
        accesses = accesses_of(op, arguments)
        plan = plan_for(state, op, arguments, accesses)
        state.call(f"aten::{name}", state.runtime.chip.operator_call_ns)
        for tensor, wanted in zip(accesses.writes, plan.written, strict=True):
            if tuple(tensor.shape) != wanted.shape:
                resize(tensor, wanted.shape)
        return _queue(state, stream, op, arguments, accesses, plan)


def _common_device(name: str, arguments: dict[str, Any]) -> int:
    """Return the device of a call's tensors. Scalars and lists of indices may be on the host."""
    tensors = collect(
        [value for key, value in arguments.items() if key != "indices" or type(value) is not list]
    )
    devices = {each.device for each in tensors if each.ndim or not each.is_cpu}
    if len(devices) > 1 or any(device.type != "npu" for device in devices):
        found = " and ".join(sorted(map(str, devices)))
        if len(devices) == 1:
            found += " and an NPU"
        raise RuntimeError(
            f"{name}: expected all tensors to be on the same device, but found {found}"
        )
    return devices.pop().index if devices else index_or_current(arguments.get("device"))


def _queue(
    state: State, stream: Stream, op: Op, arguments: dict[str, Any], accesses: Accesses, plan: Plan
) -> Any:
    """Allocate the outputs, submit the task that will fill them, and return them."""
    name = schema_of(op).name
    device = stream.device.index

    def allocate(meta: TensorMeta) -> torch.Tensor:
        return new_tensor(device, meta.shape, meta.strides, meta.dtype, name)

    results = return_value(op, arguments, plan.results, allocate, TensorMeta)
    outputs = [view_of(tensor) for tensor in new_results(op, results)]
    # As on the chip, the task holds addresses and keeps no tensor alive. A pool or a graph thus
    # sees a tensor being freed.
    held = map_arguments(arguments, lambda t: t.clone() if t.is_cpu else view_of(t))
    seeds = itertools.count(next_task_seed(state, op, held))  # a new one for each replay

    def run() -> None:
        with no_dispatch(), seeded_cpu_generator(op, next(seeds)):
            values = call_kernel(op, map_arguments(held, cpu_alias, View), "cpu")
            for view, value in zip(outputs, new_results(op, values), strict=False):
                if value.shape == view.layout.shape:  # a kernel may leave out a secondary output
                    cpu_alias(view, overwrite=True).copy_(value)

    solution = plan.solution
    reads = tuple(accesses.device_views(accesses.reads))
    writes = (*outputs, *accesses.device_views(accesses.writes))
    task = Task(name, KERNEL, solution.cost, reads, writes)
    task.body = Function(run) if state.runtime.values else None
    task.stages = solution.stages
    task.detail = solution.problem.detail
    state.launch(stream, task)
    return results
