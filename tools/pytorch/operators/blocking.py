"""Hidden syncs: operators such as `item` and `nonzero`, whose results the host must wait for."""

import contextlib
from typing import Any

import torch

from ....device.cost import Cost, copy_cost
from ....device.errors import CaptureError, Code
from ....kernels.definitions.spec import Spec
from ....kernels.engines.manager import engines_of
from ....scheduler.api.handles import worker_of
from ....scheduler.api.launch import expect_running
from ....scheduler.api.stream import Stream
from ....scheduler.check.findings import allow
from ....scheduler.check.known_values import are_known, task_read_for_host, values_or_zeros
from ....scheduler.core.task import COPY, KERNEL, Function, Task, Write
from ....scheduler.graph.capture import refuse_blocking_copy
from ..backend.memory import TORCH_TYPES, as_torch, cpu_alias, new_tensor, view_of
from ..backend.private import ITEM, Op, no_dispatch, schema_of
from ..backend.settings import report_sync
from ..backend.state import State
from ..backend.wording import chip_refuses
from .accesses import accesses_of
from .allocation import resize
from .arguments import call_kernel, map_arguments, results_with_aliases, return_value
from .costs import price
from .records import Arguments, Record
from .values import Operand

_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_SCALAR_BYTES = 8


def must_block(op: Op, arguments: Arguments) -> bool:
    """Whether the host needs values from the device, as the result or to know its shape."""
    if not _DATA_DEPENDENT.intersection(op.tags) or arguments.get("output_size") is not None:
        return False
    if isinstance(indices := arguments.get("indices"), list):
        return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in indices)
    return True


def read_on_host(state: State, stream: Stream, name: str, tensor: torch.Tensor) -> None:
    """Block as torch_npu does when it needs a tensor's values in order to launch an operator."""
    try:
        _begin(state, stream, name)
    except CaptureError as refusal:
        _advise_on_capture(state, name, refusal)
    else:
        task = Task(name, COPY, _scalar_cost(state), (view_of(tensor),))
        with allow("uninitialized"):  # The operator's own task is judged for that.
            state.launch(stream, task, blocking=True)


def run_blocking(state: State, stream: Stream, op: Op, record: Record, arguments: Arguments) -> Any:
    """Run an operator while the host waits, and then allocate and write its results."""
    schema = schema_of(op)
    results, is_known = _compute(state, stream, op, record, arguments)
    for alias, result in results_with_aliases(op, results):
        if alias is not None:
            target = arguments[schema.arguments[alias].name]
            resize(target, result.shape)
            _write_result(state, stream, schema.name, target, result if is_known else None)

    def to_device(result: torch.Tensor) -> torch.Tensor:
        tensor = new_tensor(stream, result.shape, result.stride(), result.dtype, schema.name)
        _write_result(state, stream, schema.name, tensor, result if is_known else None)
        return tensor

    return return_value(op, arguments, results, to_device, torch.Tensor)


def _begin(state: State, stream: Stream, name: str) -> None:
    """Make the host call of a hidden sync."""
    runtime, call = state.runtime, f"aten::{name} (a hidden sync)"
    expect_running(worker_of(stream), call)
    try:
        refuse_blocking_copy(
            runtime.running_process(), stream.device.index, call, Code.CAPTURE_MODE
        )
    except CaptureError as refusal:
        _advise_on_capture(state, name, refusal)
    report_sync()
    state.call(call, runtime.chip.operator_call_ns)


def _advise_on_capture(state: State, name: str, refusal: CaptureError) -> None:
    chip_refuses(
        state.runtime,
        f"aten::{name}",
        f"torch_npu blocks the host here, which the capture at {refusal.sites[0]} forbids",
        "move the call out of the capture, or use one that does not block, such as torch.where",
    )


def _scalar_cost(state: State) -> Cost:
    return copy_cost(state.runtime.chip, "d2h", _SCALAR_BYTES, _SCALAR_BYTES)


def _compute(
    state: State, stream: Stream, op: Op, record: Record, arguments: Arguments
) -> tuple[Any, bool]:
    """Queue the operator's task, and wait for it.

    Return its results with tensors on the CPU, and whether they came from known values.
    """
    runtime = state.runtime
    name = schema_of(op).name
    _begin(state, stream, name)
    operands = map_arguments(arguments, Operand.of)
    out_names = {each.name for each in schema_of(op).arguments if each.is_out}
    outcome: list[Any] = []

    def values_of(operand: Operand) -> torch.Tensor:
        if runtime.values or are_known([operand.view]):
            return operand.on_cpu()
        return as_torch(values_or_zeros(operand.view).copy(), TORCH_TYPES[operand.view.dtype])

    def run() -> None:
        outcome.append(runtime.values or are_known(reads))
        if not runtime.values:  # What is only moved does not decide the shape of the result.
            pairs = zip(accesses, reads, strict=True)
            deciding = [view for access, view in pairs if access.argument not in record.moves]
            task_read_for_host(runtime, task, deciding)
        with no_dispatch():
            values = map_arguments(operands, values_of, Operand)
            try:
                resizable = {out: values[out].new_empty(0) for out in out_names}
                outcome.append(call_kernel(op, values | resizable, "cpu"))
            except Exception as error:  # the host's call fails, and the stream goes on
                outcome.append(error)

    accesses = [each for each in accesses_of(op, record, arguments).reads if not each.tensor.is_cpu]
    reads = tuple([access.view(arguments) for access in accesses])
    if op is ITEM:
        task = Task(name, COPY, _scalar_cost(state), reads, (), Function(run))
    else:
        specs = [Spec(view.layout.shape, view.dtype) for view in reads]
        cost = price(engines_of(runtime), name, Record(), {}, specs, []).main.solution.cost
        task = Task(name, KERNEL, cost, reads, (), Function(run))
    with allow("uninitialized") if record.moves else contextlib.nullcontext():
        state.launch(stream, task, blocking=True)
    if isinstance(results := outcome.pop(), Exception):
        raise results
    return results, outcome.pop()


def _write_result(
    state: State, stream: Stream, name: str, tensor: torch.Tensor, value: torch.Tensor | None
) -> None:
    """Queue a task that writes `value` in no time, since the operator's time is already spent."""
    view = view_of(tensor)

    def run() -> None:
        with no_dispatch():
            cpu_alias(view, overwrite=True).copy_(value)

    body = None if value is None else Write(run)
    state.launch(stream, Task(name, KERNEL, writes=(view,), body=body))
