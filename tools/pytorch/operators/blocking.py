"""Hidden syncs: operators such as `item` and `nonzero`, whose results the host must wait for."""

from typing import Any

import torch

from ....device.cost import copy_cost
from ....device.memory import View
from ....kernels.definitions.spec import Spec
from ....scheduler.api.handles import worker_of
from ....scheduler.api.launch import expect_running
from ....scheduler.api.stream import Stream
from ....scheduler.core.task import COPY, KERNEL, Function, Task
from ..backend.memory import TORCH_TYPES, cpu_alias, new_tensor, view_of
from ..backend.private import ITEM, Op, no_dispatch, schema_of
from ..backend.state import State
from .accesses import accesses_of
from .allocation import resize
from .arguments import call_kernel, map_arguments, results_with_aliases, return_value
from .costs import price

_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_SCALAR_BYTES = 8


def must_block(op: Op, arguments: dict[str, Any]) -> bool:
    """Whether the host needs values from the device, as the result or to know its shape."""
    if not _DATA_DEPENDENT.intersection(op.tags) or arguments.get("output_size") is not None:
        return False
    if isinstance(indices := arguments.get("indices"), list):
        return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in indices)
    return True


def run_blocking(state: State, stream: Stream, op: Op, arguments: dict[str, Any]) -> Any:
    """Run an operator while the host waits, and then allocate and write its results."""
    schema = schema_of(op)
    results = _compute(state, stream, op, arguments)
    for alias, result in results_with_aliases(op, results):
        if alias is not None:
            target = arguments[schema.arguments[alias].name]
            resize(target, result.shape)
            _write_result(state, stream, schema.name, target, result)

    def to_device(result: torch.Tensor) -> torch.Tensor:
        device = stream.device.index
        tensor = new_tensor(device, result.shape, result.stride(), result.dtype, schema.name)
        _write_result(state, stream, schema.name, tensor, result)
        return tensor

    return return_value(op, arguments, results, to_device, torch.Tensor)


def _compute(state: State, stream: Stream, op: Op, arguments: dict[str, Any]) -> Any:
    """Queue the operator's task, wait for it, and return its results with tensors on the CPU."""
    runtime = state.runtime
    name = schema_of(op).name
    accesses = accesses_of(op, arguments)
    call = f"aten::{name} (a hidden sync)"
    expect_running(worker_of(stream), call)
    state.call(call, runtime.chip.operator_call_ns)
    held = map_arguments(arguments, lambda t: t if t.is_cpu else view_of(t))
    out_names = {each.name for each in schema_of(op).arguments if each.is_out}
    outcome: list[Any] = []

    def values_of(view: View) -> torch.Tensor:
        if runtime.values:
            return cpu_alias(view)
        return torch.zeros(view.layout.shape, dtype=TORCH_TYPES[view.dtype])

    def run() -> None:
        with no_dispatch():
            values = map_arguments(held, values_of, View)
            try:
                resizable = {out: values[out].clone() for out in out_names}
                outcome.append(call_kernel(op, values | resizable, "cpu"))
            except Exception as error:  # the host's call fails, and the stream goes on
                outcome.append(error)

    reads = tuple(accesses.device_views(accesses.reads))
    if op is ITEM:
        cost = copy_cost(runtime.chip, "d2h", _SCALAR_BYTES, _SCALAR_BYTES)
        task = Task(name, COPY, cost, reads, (), Function(run))
    else:
        specs = [Spec(view.layout.shape, view.dtype) for view in reads]
        task = Task(
            name, KERNEL, price(runtime, name, {}, specs, []).cost, reads, (), Function(run)
        )
    state.launch(stream, task, blocking=True)
    if isinstance(results := outcome.pop(), Exception):
        raise results
    return results


def _write_result(
    state: State, stream: Stream, name: str, tensor: torch.Tensor, value: torch.Tensor
) -> None:
    """Queue a task that writes `value` in no time, since the operator's time is already spent."""
    view = view_of(tensor)

    def run() -> None:
        with no_dispatch():
            cpu_alias(view, overwrite=True).copy_(value)

    body = Function(run) if state.runtime.values else None
    state.launch(stream, Task(name, KERNEL, writes=(view,), body=body))
