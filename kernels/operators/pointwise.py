"""Declaring an element-wise operator, whose numpy function also gives its instructions."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ...device.dtypes import Array, DataType
from ...device.memory import View
from ...device.stages import StagePlan
from ...scheduler.api.tensor import Tensor
from ..tile.instructions import VECTOR
from .expression import Value, in_order
from .operator import Operator
from .problem import (
    HALVES,
    Problem,
    Spec,
    broadcast,
    is_inexact,
    of_type,
    promoted,
    swapped,
    widened,
)
from .vector_plan import is_int64, streamed

Result = Literal["promoted", "float", "bool"]
"""A "float" takes integers as float32, and a "bool" compares."""
_UNKNOWN_PASSES = 20
_FEWEST_IN_PLACE = 2**17
"""Elements. For fewer, finding the one numpy call costs more than the copy that it saves."""


class Elementwise(Operator[Tensor]):
    """An argument named `condition` is a mask, and one named `dtype` is the result's."""

    def __init__(self, function: Callable[..., Any], result: Result) -> None:
        super().__init__(function, self._rule, self._plan)
        self._result = result

    def _values(self, problem: Problem, arguments: dict[str, Any]) -> Any:
        work = widened(self._operand_type(problem)).stored
        converted = swapped(np.ndarray, arguments, lambda array: array.astype(work, copy=False))
        masks = {name: value for name, value in arguments.items() if name == "condition"}
        return self._apply(problem, converted | masks)

    def _in_place(self, problem: Problem, arguments: dict[str, Any], out: View) -> bool:
        if not (self.built_in and out.buffer.storage and out.layout.size >= _FEWEST_IN_PLACE):
            return False
        dtypes = {widened(self._operand_type(problem)), *(spec.dtype for spec in problem.inputs)}
        arrays = {Value("load"): array for array in of_type(np.ndarray, arguments)}
        result = self.trace(problem, list(arrays)) if dtypes == {out.dtype} else None
        if result is None or not result.operands or any(v.operands for v in result.inputs):
            return False
        if not isinstance(ufunc := VECTOR[result.instruction].function, np.ufunc):
            return False
        operands = [arrays[each] if isinstance(each, Value) else each for each in result.operands]
        ufunc(*operands, out=out.array(overwrite=True), casting="unsafe")
        return True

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
        return super()._values(problem, arguments)

    def _operand_type(self, problem: Problem) -> DataType:
        operands = of_type(object, problem.arguments | {"condition": None})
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
        dtype = self._operand_type(problem)
        try:  # what numpy refuses is refused now, and not when the task runs
            with np.errstate(all="ignore"):
                sample = self._values(problem, swapped(Spec, problem.arguments, _sample))
            if self._result != "bool":  # which numpy.where would wrap round
                np.array(of_type(int, problem.arguments), dtype.stored)
        except (TypeError, OverflowError) as error:
            raise ValueError(f"cannot take {', '.join(map(str, inputs))}: {error}") from None
        if (kind := np.asarray(sample).dtype.kind) == "O":
            raise ValueError(f"expected its function to return an array, found {sample!r}")
        if kind == "b":
            dtype = DataType.BOOL
        elif kind == "f" and "float" not in str(dtype):  # as a quotient of integers is
            dtype = DataType.DOUBLE if dtype is DataType.COMPLEX128 else DataType.FLOAT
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


def elementwise(function: Callable[..., Any]) -> Operator[Tensor]:
    """Make a numpy function into an operator whose operands broadcast. The function must depend on
    its arguments alone, since it is also called on samples and on stand-ins."""
    return Elementwise(function, "promoted")
