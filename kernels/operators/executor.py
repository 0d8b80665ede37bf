"""The two phases of a launch: binding an operator to its tensors, then queuing its task."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from msgspec import Struct

from ...device.dtypes import Array, DataType
from ...device.errors import ArgumentError, Code, expect
from ...device.layout import Shape
from ...device.memory import Indexed, View
from ...scheduler.api.device import Device
from ...scheduler.api.stream import Stream
from ...scheduler.api.tensor import Tensor, allocate, view_on
from ...scheduler.core.task import Task
from ...scheduler.host.runtime import exclusive
from ..engines.manager import engines_of
from ..placement import choose_device, choose_stream
from ..recipes import to_text
from .problem import Problem, Spec, Tiling, plain, swapped

if TYPE_CHECKING:
    from .operator import Operator

_Out = Tensor | Sequence[Tensor] | None
_ARRAYS: tuple[Any, ...] = Tensor, np.ndarray  # the second only to be refused
_VIEW = attrgetter("_view")


class Call(Struct, frozen=True):
    """An operator on addresses, as its task keeps it."""

    problem: Problem
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]

    def recipe(self) -> dict[str, str]:
        problem, tiling = self.problem, self.problem.tiling
        arguments = to_text(problem.arguments, lambda each: isinstance(each, Spec), self.inputs)
        recipe = {"arguments": arguments, "tiling": to_text(tiling and vars(tiling), callable, ())}
        if problem.operator.planner:
            plan = problem.stages
            recipe["block_dim"], recipe["tiling_data"] = str(plan.cores), str(plan)
        return recipe | {"built_in": "yes" * problem.operator.built_in}

    def compute(self) -> None:
        problem, arrays = self.problem, map(_read_only, self.inputs)
        with np.errstate(all="ignore"):
            arguments = swapped(Spec, problem.arguments, lambda _: next(arrays))
            if problem.operator._in_place(problem, arguments, self.outputs[0]):
                return
            results = problem.operator._values(problem, arguments)
            results = tuple(map(_detached, results)) if isinstance(results, tuple) else (results,)
            for out, result in zip(self.outputs, results, strict=True):
                if problem.operator.built_in:
                    out.take(result)
                elif (found := None if result is None else np.shape(result)) == out.layout.shape:
                    out.array(overwrite=True)[...] = result
                else:
                    raise ValueError(
                        f"expected it to return shape {out.layout.shape}, found {found}"
                    )


def _detached(result: Any) -> Any:
    """It may be a view of an input, which writing an earlier output could change."""
    return result.copy() if isinstance(result, np.ndarray) and not result.flags.owndata else result


def _read_only(view: View) -> Array:
    array = view.array()
    array.flags.writeable = False  # a write to an input would go unchecked
    return array


class Executor:
    """An operator with its tensors bound. Unless it is made repeatable, one launch uses it up."""

    def __init__(
        self, operator: "Operator[Any]", args: tuple[Any, ...], named: dict[str, Any], out: _Out,
        device: Device, tiling: Tiling | None,
    ) -> None:  # fmt: skip
        self._operator, self._device, self._host = operator, device, device._host
        self._repeatable, self._spent = False, ""
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        if named:
            named = operator._in_order(named)
            args += tuple(named.values())
        values = list(map(self._described, args))
        given: tuple[Spec, ...] = ()
        if out is not None or operator.reads == "nothing":
            given = self._take_outputs(self._inputs[:1] if out is None else _listed(out))
        if tiling is not None:
            expect(tiling, Tiling, f"{operator._call} tiling")
        self._solution = engines_of(self._host).solve(operator, values, (*named,), given, tiling)
        self.workspace_size = self._solution.workspace_bytes

    @classmethod
    def _at_once(
        cls, operator: "Operator[Any]", args: tuple[Any, ...], named: dict[str, Any], out: _Out,
        stream: Stream | None, tiling: Tiling | None,
    ) -> Any:  # fmt: skip
        """Both phases in one host call, with a workspace of its own."""
        if type(stream) is not Stream or stream._destroyed:
            stream = choose_stream(stream, _flat((args, *named.values(), out)), operator._call)
        host = stream._host
        with host.lock:
            executor = cls(operator, args, named, out, stream.device, tiling)
            host.call(operator._call, host.chip.operator_call_ns, 2)
            executor._make_outputs()
            size = executor.workspace_size
            workspace = executor._allocate((size,), DataType.UINT8, "workspace") if size else None
            return executor._queue(workspace, stream)

    @classmethod
    def _planned(
        cls, operator: "Operator[Any]", args: tuple[Any, ...], named: dict[str, Any], out: _Out,
        tiling: Tiling | None,
    ) -> Self:  # fmt: skip
        device = choose_device(_flat((args, *named.values(), out)))
        host, chip = device._host, device._host.chip
        with host.lock:
            executor = cls(operator, args, named, out, device, tiling)
            host.call(f"{operator._call}.plan", max(chip.operator_call_ns - chip.launch_call_ns, 0))
            executor._make_outputs()
        return executor

    @exclusive
    def launch(self, workspace: Tensor | None = None, stream: Stream | None = None) -> Any:
        """Queue the kernel and give its output. The task writes to `workspace` while it runs."""
        call = f"{self._operator._call} launch"
        self._check(call)
        stream = choose_stream(stream, self._outputs, call)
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
            _overlap(workspace, t) for t in self._inputs + self._outputs
        ):
            raise self._operator._error(f"expected a workspace of its own, found {workspace!r}")
        self._host.call(call, self._host.chip.launch_call_ns)
        outputs = self._queue(workspace, stream)
        if not self._repeatable:
            self._spend("a launch has used it up; to launch it again, call set_repeatable() first")
        return outputs

    def set_repeatable(self) -> None:
        """Let it be launched many times. It then keeps its tensors until `destroy`."""
        self._check("executor.set_repeatable")
        self._repeatable = True

    def destroy(self) -> None:
        self._check("executor.destroy")
        self._spend("it has been destroyed")

    def _described(self, argument: Any) -> Any:
        """Made plain, with a `Spec` for each tensor, which it notes as an input."""
        if isinstance(argument, _ARRAYS):
            if type(argument) is not Tensor or argument.device is not self._device:
                view_on(self._device, argument, self._operator._call, pinned=False)
            self._inputs.append(argument)
            return _spec(argument)
        if type(argument := plain(argument)) is tuple:
            return tuple(map(self._described, argument))
        try:
            hash(argument)
        except TypeError as error:
            why = f"expected tensors, numbers, strings or lists ({error})"
            raise self._operator._error(why) from None
        return argument

    def _take_outputs(self, outputs: list[Tensor]) -> tuple[Spec, ...]:
        self._outputs = outputs
        for tensor in outputs:
            view_on(self._device, tensor, self._operator._call, False)
        if len(outputs) > 1 and any(_overlap(*two) for two in combinations(outputs, 2)):
            raise self._operator._error("expected each output to have its own memory")
        return tuple(map(_spec, outputs))

    def _make_outputs(self) -> None:
        for spec in () if self._outputs else self._solution.problem.outputs:
            self._outputs.append(self._allocate(spec.shape, spec.dtype))

    def _allocate(self, shape: Shape, dtype: DataType, name: str | None = None) -> Tensor:
        # No malloc is charged: frameworks draw these from a cache, within the launch.
        return allocate(self._host, self._device, shape, dtype, name)

    def _queue(self, workspace: Tensor | None, stream: Stream) -> Any:
        problem, cost, stages, size = self._solution
        reads, writes = tuple(map(_VIEW, self._inputs)), tuple(map(_VIEW, self._outputs))
        call = Call(problem, reads, writes)
        if self._operator.reads == "nothing":
            reads = ()
        elif self._operator.reads == "indexed":
            table, indices = reads
            axis = problem.arguments.get("dim", 0) % len(table.layout.shape)
            reads = indices, Indexed(table.buffer, table.dtype, table.layout, axis, indices)
        if size and workspace is not None:
            view = workspace._view
            writes += (view.buffer.bytes(view.layout.offset * view.dtype.stored_bytes, size),)
        run = call.compute if self._host.values else None
        task = Task(self._operator.name, "kernel", cost, reads, writes, run, None, stages)
        task.call_of, task.detail, outputs = call, problem.detail, self._outputs
        stream._worker.submit(task)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _spend(self, why: str) -> None:
        self._spent, self._inputs, self._outputs = why, [], []

    def _check(self, call: str) -> None:
        if self._spent:
            raise ArgumentError(f"{call}: the executor is gone: {self._spent}", Code.INVALID_HANDLE)


def _spec(tensor: Tensor) -> Spec:
    view = tensor._view
    return Spec(view.layout.shape, view.dtype, view.layout.strides, tensor.format)


def _flat(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        yield from _flat(value) if isinstance(value, (tuple, list)) else (value,)


def _listed(out: Any) -> list[Tensor]:
    return list(out) if isinstance(out, (tuple, list)) else [out]


def _overlap(one: Tensor, other: Tensor) -> bool:
    return one._view.overlaps(other._view)
