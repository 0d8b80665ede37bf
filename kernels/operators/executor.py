"""The two phases of a launch: binding an operator to its tensors, then queuing its task."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from msgspec.structs import replace

from ...device.dtypes import DataType
from ...device.errors import ArgumentError, Code, expect
from ...device.memory import View
from ...scheduler.api.allocation import allocate
from ...scheduler.api.device import Device
from ...scheduler.api.handles import Handle, exclusive, runtime_of, worker_of
from ...scheduler.api.launch import launch
from ...scheduler.api.stream import Stream
from ...scheduler.api.tensor import Tensor, view_of, view_on
from ...scheduler.core.task import KERNEL, Task
from ...scheduler.host.strand import HostCall
from ..definitions.arguments import plain
from ..definitions.call import Call
from ..definitions.problem import BaseOperator, Tiling, definition_of
from ..definitions.spec import Spec
from ..engines.manager import Solution, engines_of
from ..placement import FrontEnd, choose_device, choose_stream, front_end_of

Out = Tensor | Sequence[Tensor] | None
_ARRAYS: tuple[Any, ...] = Tensor, np.ndarray  # an ndarray is matched only to be refused


class Executor(Handle):
    """An operator with its tensors bound, as `plan` returns it.

    One launch uses the executor up, unless `set_repeatable` was called first.

    Attributes:
        workspace_size: The bytes of workspace that a launch needs, which may be 0.
    """

    def __init__(
        self, operator: BaseOperator, args: tuple[Any, ...], named: dict[str, Any], out: Out,
        device: Device, tiling: Tiling | None, front_end: FrontEnd | None = None,
    ) -> None:  # fmt: skip
        self._front_end = front_end
        self._results: list[Any] = []
        """With a front end: the outputs as its own tensors."""
        if front_end:
            self._results = [] if out is None else _as_list(out)
            self._foreign_inputs = [
                each for each in _flatten((args, *named.values())) if front_end.owns(each)
            ]
            args, out = front_end.to_native((args, out))
            named = {name: front_end.to_native(value) for name, value in named.items()}
        definition = self._definition = definition_of(operator)
        self._device = device
        self._runtime = runtime_of(device)
        self._repeatable = False
        self._why_invalid = ""
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        if named:
            named = definition.in_parameter_order(named)
            args += tuple(named.values())
        values = list(map(self._bind_argument, args))
        given: tuple[Spec, ...] = ()
        if definition.updates and out is not None:
            raise definition.error("it writes in place, and so takes no out")
        if out is not None or definition.reads_nothing:
            given = self._bind_outputs(self._inputs[:1] if out is None else _as_list(out))
        if tiling is not None:
            expect(tiling, Tiling, f"{definition.call_name} tiling")
        self._solution = engines_of(self._runtime).solve(operator, values, (*named,), given, tiling)
        if definition.updates:
            arguments = self._solution.problem.arguments.items()
            names = [name for name, each in arguments if isinstance(each, Spec)]
            self._bind_outputs([self._inputs[names.index(name)] for name in definition.updates])
        self.workspace_size = self._solution.workspace_bytes

    @exclusive
    def launch(self, workspace: Tensor | None = None, stream: Stream | None = None) -> Any:
        """Queue the kernel, and return at once. This is the second phase of a launch.

        Args:
            workspace: A contiguous tensor of at least `workspace_size` bytes, which the task writes
                while it runs. It may be None if that size is 0.
            stream: The stream to queue on. By default, the default stream of the tensors' device.

        Returns:
            The output tensor, or a tuple of them if the operator has several.

        Raises:
            ArgumentError: The executor is used up or destroyed, the stream is on another device,
                or the workspace is too small, is not contiguous or overlaps an input or output.
        """
        call = f"{self._definition.call_name} launch"
        self._check(call)
        if front_end := self._front_end:
            workspace = front_end.to_native(workspace)
        stream = choose_stream(stream, self._outputs, call, front_end)
        view_on(stream.device, self._outputs[0], call)
        found = view_on(stream.device, workspace, call, False) if workspace is not None else None
        if self.workspace_size and not (
            found and found.layout.contiguous and found.nbytes >= self.workspace_size
        ):
            raise ArgumentError(
                f"{call}: expected a contiguous workspace of {self.workspace_size} bytes or more, "
                f"found {workspace!r}",
                Code.OPERATOR_PARAM_INVALID,
            )
        if workspace is not None and any(
            _overlap(workspace, tensor) for tensor in self._inputs + self._outputs
        ):
            raise self._definition.error(f"expected a workspace of its own, found {workspace!r}")
        host_call = self._runtime.call(call, self._runtime.chip.launch_call_ns)
        outputs = self._queue(host_call, workspace, stream)
        if not self._repeatable:
            self._invalidate(
                "a launch has used it up; to launch it again, call set_repeatable() first"
            )
        return outputs

    def set_repeatable(self) -> None:
        """Allow many launches. The executor then keeps its tensors alive until `destroy`.

        Raises:
            ArgumentError: The executor is used up or destroyed.
        """
        self._check("executor.set_repeatable")
        self._repeatable = True

    def destroy(self) -> None:
        """Release the executor's tensors. Tasks that are already queued still run.

        Raises:
            ArgumentError: The executor is used up or destroyed.
        """
        self._check("executor.destroy")
        self._invalidate("it has been destroyed")

    def _bind_argument(self, argument: Any) -> Any:
        """Record each tensor as an input. Return the argument hashable, with Specs for tensors."""
        if isinstance(argument, _ARRAYS):
            if type(argument) is not Tensor or argument.device is not self._device:
                view_on(self._device, argument, self._definition.call_name, pinned=False)
            self._inputs.append(argument)
            return _spec(argument)
        if type(argument := plain(argument)) is tuple:
            return tuple(map(self._bind_argument, argument))
        if hasattr(argument, "__dlpack__"):  # This refuses a framework's tensor on the CPU.
            view_on(self._device, argument, self._definition.call_name)
        try:
            hash(argument)
        except TypeError as error:
            why = f"expected tensors, numbers, strings or lists ({error})"
            raise self._definition.error(why) from None
        return argument

    def _bind_outputs(self, outputs: list[Tensor]) -> tuple[Spec, ...]:
        self._outputs = outputs
        for tensor in outputs:
            view_on(self._device, tensor, self._definition.call_name, False)
        if len(outputs) > 1 and any(_overlap(*pair) for pair in combinations(outputs, 2)):
            raise self._definition.error("expected each output to have its own memory")
        return tuple(map(_spec, outputs))

    def _allocate_outputs(self, call: HostCall, stream: Stream | None = None) -> HostCall:
        """Return the call that a task now follows: a front end's malloc may come after `call`."""
        if (front_end := self._front_end) and not self._outputs:
            stream = stream or front_end.current_stream(self._device)
            specs = self._solution.problem.outputs
            self._results = [
                front_end.empty(stream, spec.shape, spec.dtype, call) for spec in specs
            ]
            self._outputs = front_end.to_native(self._results)
            call = replace(call, id=front_end.latest_call_id()) if specs else call
        elif front_end and not self._results:  # The operator writes to some of its inputs.
            foreign = {view_of(front_end.to_native(each)): each for each in self._foreign_inputs}
            self._results = [foreign.get(view_of(each), each) for each in self._outputs]
        elif not self._outputs:
            for spec in self._solution.problem.outputs:
                self._outputs.append(allocate_output(self._device, call, spec))
        return call

    def _queue(self, call: HostCall, workspace: Tensor | None, stream: Stream) -> Any:
        inputs, outputs = (tuple(map(view_of, each)) for each in (self._inputs, self._outputs))
        scratch = None
        if self.workspace_size and workspace is not None:
            view = view_of(workspace)
            offset = view.layout.offset * view.dtype.stored_bytes
            scratch = view.buffer.bytes(offset, self.workspace_size)
        queue_kernel(call, stream, self._solution, inputs, outputs, scratch)
        results = self._results or self._outputs
        return results[0] if len(results) == 1 else tuple(results)

    def _invalidate(self, why: str) -> None:
        self._why_invalid = why
        self._inputs = []
        self._outputs = []
        self._results = self._foreign_inputs = []

    def _check(self, call: str) -> None:
        if self._why_invalid:
            raise ArgumentError(
                f"{call}: the executor is gone: {self._why_invalid}", Code.INVALID_HANDLE
            )


def allocate_output(device: Device, call: HostCall, spec: Spec, name: str | None = None) -> Tensor:
    # No malloc time is charged: frameworks take this memory from a cache, within the launch.
    return allocate(runtime_of(device), device, call, spec.shape, spec.dtype, name, may_wait=True)


def queue_kernel(
    host_call: HostCall, stream: Stream, solution: Solution, inputs: tuple[View, ...],
    outputs: tuple[View, ...], workspace: View | None = None,
) -> None:  # fmt: skip
    runtime = runtime_of(stream)
    problem = solution.problem
    definition = definition_of(problem.operator)
    call = Call(problem, inputs, outputs)
    is_plain = not (definition.selects or definition.reads_nothing)
    reads, writes = (inputs, outputs) if is_plain else call.accesses()
    if solution.with_l2:
        l2 = engines_of(runtime).pass_through_l2(stream.device.index, reads, writes)
        solution = solution.with_l2(l2)
    if workspace:
        writes += (workspace,)
    body = call if runtime.values or definition.built_in else None
    task = Task(
        definition.name, KERNEL, solution.cost, reads, writes, body, None, solution.stages, call,
        problem.detail,
    )  # fmt: skip
    launch(runtime, host_call, worker_of(stream), task)


def launch_with_own_memory(
    executor: Executor, call: HostCall, stream: Stream
) -> tuple[Any, Solution]:
    """Queue a kernel with new outputs and a new workspace. Return the outputs and its solution."""
    call = executor._allocate_outputs(call, stream)
    spec = Spec((executor.workspace_size,), DataType.UINT8)
    workspace = allocate_output(stream.device, call, spec, "workspace") if spec.size else None
    return executor._queue(call, workspace, stream), executor._solution


def operands_of(args: tuple[Any, ...], named: dict[str, Any], out: Out) -> list[Any]:
    return list(_flatten((args, *named.values(), out)))


def plan_launch(
    operator: BaseOperator, args: tuple[Any, ...], named: dict[str, Any], out: Out,
    tiling: Tiling | None,
) -> Executor:  # fmt: skip
    """Do the first phase alone: check the arguments, choose an engine and allocate the outputs."""
    operands = operands_of(args, named, out)
    front_end = front_end_of(operands)
    device = choose_device(front_end.to_native(operands) if front_end else operands)
    runtime = runtime_of(device)
    with runtime.lock:
        executor = Executor(operator, args, named, out, device, tiling, front_end)
        planning_ns = max(runtime.chip.operator_call_ns - runtime.chip.launch_call_ns, 0)
        call = runtime.call(f"{executor._definition.call_name}.plan", planning_ns)
        executor._allocate_outputs(call)
    return executor


def _spec(tensor: Tensor) -> Spec:
    view = view_of(tensor)
    return Spec(view.layout.shape, view.dtype, view.layout.strides, tensor.format)


def _flatten(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        yield from _flatten(value) if isinstance(value, (tuple, list)) else (value,)


def _as_list(out: Any) -> list[Tensor]:
    return list(out) if isinstance(out, (tuple, list)) else [out]


def _overlap(one: Tensor, other: Tensor) -> bool:
    return view_of(one).overlaps(view_of(other))
