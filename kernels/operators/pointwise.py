"""Declaring an element-wise operator, whose numpy function also gives its instructions."""

import functools
from collections.abc import Callable
from typing import Any, Literal, overload

import numpy as np

from ...device.dtypes import Array, DataType
from ...device.stages import StagePlan
from ...scheduler.tensor import Tensor
from ..tile.instructions import VECTOR
from .expression import Value, in_order
from .operator import Operator
from .problem import HALVES, Problem, Spec, broadcast, is_inexact, promoted, swapped, widened
from .vector_plan import is_int64, streamed

Result = Literal["promoted", "float", "bool"]
_UNKNOWN_PASSES = 20


class Elementwise(Operator[Tensor]):
    """An argument named `condition` is a mask, and one named `dtype` is the result's."""

    def __init__(self, function: Callable[..., Any], result: Result) -> None:
        if result not in ("promoted", "float", "bool"):
            raise ValueError(
                f'elementwise: expected "promoted", "float" or "bool", found {result!r}'
            )
        super().__init__(function, self._rule, self._plan)
        self._result = result

    def values(self, problem: Problem, arguments: dict[str, Any]) -> Any:
        work = widened(self._operand_type(problem)).stored
        converted = swapped(np.ndarray, arguments, lambda array: array.astype(work, copy=False))
        masks = {name: value for name, value in arguments.items() if name == "condition"}
        return self._apply(problem, converted | masks)

    def trace(self, problem: Problem, operands: list[Value]) -> Value | None:
        """Its result as instructions on `operands`, if the vector unit has them."""
        values = iter(operands)
        try:
            result = self._apply(problem, swapped(Spec, problem.arguments, lambda _: next(values)))
        except (TypeError, AttributeError):
            return None
        return result if isinstance(result, Value) else None

    def _apply(self, problem: Problem, arguments: dict[str, Any]) -> Any:
        if self._result == "bool" and is_inexact(dtype := self._operand_type(problem)):
            # A number is compared as the tensor's type holds it, so that x == 0.1 can be true.
            arguments = swapped(float, arguments, lambda number: float(dtype.stored.type(number)))
        return super().values(problem, arguments)

    def _operand_type(self, problem: Problem) -> DataType:
        operands = [value for name, value in problem.arguments.items() if name != "condition"]
        specs = [each for each in operands if isinstance(each, Spec)]
        dtype = promoted(*specs) if specs else DataType.BOOL
        if is_inexact(dtype):
            return dtype
        if self._result == "float" or any(type(each) is float for each in operands):
            return DataType.DOUBLE if self._result == "bool" else DataType.FLOAT
        counts = dtype is DataType.BOOL and any(type(each) is int for each in operands)
        return DataType.INT64 if counts else dtype

    def _rule(self, problem: Problem) -> Spec:
        if not (inputs := problem.inputs):
            raise ValueError("expected a tensor, found only numbers")
        mask = problem.arguments.get("condition")
        if isinstance(mask, Spec) and mask.dtype is not DataType.BOOL:
            raise ValueError(f"expected condition to be bool, found {mask}")
        dtype = DataType.BOOL if self._result == "bool" else self._operand_type(problem)
        try:  # what numpy refuses is refused now, and not when the task runs
            with np.errstate(all="ignore"):
                self.values(problem, swapped(Spec, problem.arguments, _sample))
        except (TypeError, OverflowError) as error:
            raise ValueError(f"cannot take {', '.join(map(str, inputs))}: {error}") from None
        shape = broadcast(*(spec.shape for spec in inputs))
        return Spec(shape, problem.arguments.get("dtype", dtype))

    def _plan(self, problem: Problem) -> StagePlan:
        chip, inputs, (out,) = problem.chip, problem.inputs, problem.outputs
        loads = [Value("load", dtype=spec.dtype) for spec in inputs]
        result = self.trace(problem, loads)
        steps = (
            [VECTOR[v.instruction] for v in in_order(result) if v.operands]
            if result is not None
            else []
        )
        dtypes = {spec.dtype for spec in (*inputs, out)}
        widens = (
            len(steps) > 2
            or len(dtypes - {DataType.BOOL}) > 1
            or (DataType.BF16 in dtypes and not chip.vector_has_bfloat16 and bool(steps))
        )
        item = 2 if dtypes & set(HALVES) and not widens else 4
        passes = (
            sum(step.cycles(chip, item) for step in steps)
            if result is not None
            else _UNKNOWN_PASSES
        )
        broadcasts = sum(1 < spec.size < out.size for spec in inputs)
        return streamed(
            problem, passes + broadcasts, widens=widens,
            setups=12 * broadcasts + 6 * any(map(is_int64, (*inputs, out))),
            emulated=out.size * len(steps) * any(map(is_int64, inputs)),
        )  # fmt: skip


def _sample(spec: Spec) -> Array:
    return np.ones(1, spec.dtype.stored)


@overload
def elementwise(function: Callable[..., Any], /) -> Operator[Tensor]: ...
@overload
def elementwise(*, result: Result) -> Callable[[Callable[..., Any]], Operator[Tensor]]: ...
def elementwise(
    function: Callable[..., Any] | None = None, /, *, result: Result = "promoted"
) -> Any:
    """Make a numpy function into an operator whose operands broadcast. Its `result` has their
    promoted dtype, or is a "float" even for integers, or is "bool"."""
    if function is None:
        return functools.partial(Elementwise, result=result)
    return Elementwise(function, result)
