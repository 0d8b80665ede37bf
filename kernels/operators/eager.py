"""An operator's direct call, which does both phases of a launch in one host call."""

from typing import Any

from ...device.dtypes import DataType
from ...device.memory import View
from ...scheduler.api.allocation import allocate
from ...scheduler.api.device import Device
from ...scheduler.api.handles import runtime_of, worker_of
from ...scheduler.api.stream import Stream
from ...scheduler.api.tensor import Tensor, view_of
from ..definitions.problem import BaseOperator, Tiling, definition_of
from ..engines.manager import Solution
from ..placement import choose_stream, front_end_of
from .executor import (
    Executor,
    Out,
    allocate_output,
    launch_with_own_memory,
    operands_of,
    queue_kernel,
)

_MAX_SIGNATURES = 4096
_PLAIN_TYPES = frozenset({int, bool, str, type(None), DataType})


class _Checked(dict[tuple[Any, ...], Solution]):
    """The solutions of calls that have passed their checks, by signature. It is in `slots`."""


def call_operator(
    operator: BaseOperator, args: tuple[Any, ...], named: dict[str, Any], out: Out,
    stream: Stream | None, tiling: Tiling | None,
) -> Any:  # fmt: skip
    """Queue an operator, and return its outputs. A repeated call is not checked again."""
    device = args[0].device if args and type(args[0]) is Tensor else None
    chosen = device.default_stream if device and stream is None else stream
    if tiling is not None or type(chosen) is not Stream or worker_of(chosen).destroyed:
        return _check_and_launch(operator, args, named, out, stream, tiling)[0]
    runtime = runtime_of(chosen)
    views: list[View] = []
    signature = _signature(operator, chosen.device, args, named, out, views)
    checked = runtime.slots.get(_Checked) or runtime.slots.setdefault(_Checked, _Checked())
    if signature is None or (solution := checked.get(signature)) is None:
        results, solution = _check_and_launch(operator, args, named, out, stream, tiling)
        definition = definition_of(operator)
        writes_an_input = definition.updates or definition.reads_nothing
        if signature and not (solution.workspace_bytes or writes_an_input):
            if len(checked) >= _MAX_SIGNATURES:
                checked.clear()
            checked[signature] = solution
        return results
    with runtime.lock:
        name = definition_of(operator).call_name
        call = runtime.call(name, runtime.chip.operator_call_ns, 2)
        specs = solution.problem.outputs
        if out is not None:
            written: tuple[View, ...] = (views.pop(),)
        elif len(specs) == 1:  # This is `allocate_output`, inlined because the path is hot.
            spec = specs[0]
            out = allocate(runtime, chosen.device, call, spec.shape, spec.dtype, may_wait=True)
            written = (view_of(out),)
        else:
            out = tuple([allocate_output(chosen.device, call, spec) for spec in specs])
            written = tuple(map(view_of, out))
        queue_kernel(call, chosen, solution, tuple(views), written)
    return out


def _signature(
    operator: BaseOperator, device: Device, args: tuple[Any, ...], named: dict[str, Any], out: Out,
    views: list[View],
) -> tuple[Any, ...] | None:  # fmt: skip
    """Return all that a call's checks depend on, and add the views of its tensors to `views`.

    Only a call of plain tensors and scalars has a signature.
    """
    key: list[Any] = [operator, out is None]
    if named:
        if any(type(each) is Tensor for each in named.values()):
            return None
        key += named
        args += tuple(named.values())
    if out is not None:
        if type(out) is not Tensor:
            return None
        args += (out,)
    for each in args:
        kind = type(each)
        if kind is Tensor and each.device is device:
            views.append(view := view_of(each))
            layout = view.layout
            key += layout.shape, layout.strides, view.dtype, each.format
        elif kind in _PLAIN_TYPES or (kind is float and each):  # 0.0 would stand for -0.0 too.
            key += kind, each
        else:
            return None
    return tuple(key)


def _check_and_launch(
    operator: BaseOperator, args: tuple[Any, ...], named: dict[str, Any], out: Out,
    stream: Stream | None, tiling: Tiling | None,
) -> tuple[Any, Solution]:  # fmt: skip
    operands = operands_of(args, named, out)
    if front_end := front_end_of((*operands, stream)):
        operands = front_end.to_native(operands)
    name = definition_of(operator).call_name
    stream = choose_stream(stream, operands, name, front_end)
    runtime = runtime_of(stream)
    with runtime.lock:
        executor = Executor(operator, args, named, out, stream.device, tiling, front_end)
        call = runtime.call(name, runtime.chip.operator_call_ns, 3)
        return launch_with_own_memory(executor, call, stream)
