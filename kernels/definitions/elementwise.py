"""Element-wise operators, whose numpy function also gives their dtype and their instructions."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from ...device.dtypes import Array, DataType
from ...device.memory import View
from ...device.stages import StagePlan
from ..tile.instructions import VECTOR
from .arguments import find_values, map_values
from .expression import Value, topological_order
from .problem import Definition, Problem
from .spec import HALVES, Spec, broadcast, compute_type, is_inexact, promoted_type
from .vector_plan import is_int64, streamed

ResultType = Literal["promoted", "float", "bool"]
"""The dtype of the result. "promoted" is the operands' common dtype, "float" is the same but takes
integers as float32, and "bool" is for comparisons."""
_UNKNOWN_PASSES = 20
"""The instructions on each element that are assumed for a function that cannot be traced."""
_FEWEST_IN_PLACE = 2**17
"""Below this many elements, finding the one numpy call costs more than the copy that it saves."""


class ElementwiseDefinition(Definition):
    """A definition whose rule and plan are found by calling its function.

    An argument named `condition` is a mask, and one named `dtype` is the dtype of the result.
    """

    def __init__(
        self, function: Callable[..., Any], result: ResultType, *, built_in: bool = False
    ) -> None:
        super().__init__(function, self._rule, self._plan, built_in=built_in)
        self._result = result

    def arguments_for_values(self, problem: Problem) -> dict[str, Any]:
        """A comparison rounds a number to the tensor's dtype, so that x == 0.1 can be true."""
        if self._result == "bool" and is_inexact(dtype := self._operand_type(problem)):
            return map_values(float, problem.arguments, lambda x: float(dtype.stored.type(x)))
        return problem.arguments

    def work_type(self, problem: Problem, name: str, spec: Spec) -> DataType:
        return spec.dtype if name == "condition" else compute_type(self._operand_type(problem))

    def compute_in_place(self, problem: Problem, arrays: Sequence[Array], out: View) -> bool:
        if not (self.built_in and out.layout.size >= _FEWEST_IN_PLACE):
            return False
        dtypes = {
            compute_type(self._operand_type(problem)),
            *(spec.dtype for spec in problem.inputs),
        }
        loads = {Value("load"): array for array in arrays}
        result = self.trace(problem, list(loads)) if dtypes == {out.dtype} else None
        if result is None or not result.operands or any(v.operands for v in result.inputs):
            return False
        if not isinstance(ufunc := VECTOR[result.instruction].function, np.ufunc):
            return False
        operands = [loads[each] if isinstance(each, Value) else each for each in result.operands]
        ufunc(*operands, out=out.array(overwrite=True), casting="unsafe")
        return True

    def trace(self, problem: Problem, operands: list[Value]) -> Value | None:
        """Return the result as instructions on `operands`, or None if the vector unit lacks one."""
        values = iter(operands)
        try:
            arguments = map_values(Spec, self.arguments_for_values(problem), lambda _: next(values))
            args, named = self.unbind(arguments)
            result = self.function(*args, **named)
        except (TypeError, AttributeError):
            return None
        return result if isinstance(result, Value) else None

    def _operand_type(self, problem: Problem) -> DataType:
        """Return the dtype to which the tensors and numbers, but not the mask, are promoted."""
        operands = find_values(object, problem.arguments | {"condition": None})
        specs = [each for each in operands if isinstance(each, Spec)]
        dtype = promoted_type(*specs) if specs else DataType.BOOL
        if is_inexact(dtype):
            return dtype
        if self._result == "float" or any(type(each) is float for each in operands):
            return DataType.DOUBLE if self._result == "bool" else DataType.FLOAT
        bool_with_int = dtype is DataType.BOOL and any(type(each) is int for each in operands)
        return DataType.INT64 if bool_with_int else dtype

    def _rule(self, problem: Problem) -> Spec:
        if not (inputs := problem.inputs):
            raise ValueError("expected a tensor, found only numbers")
        mask = problem.arguments.get("condition")
        if isinstance(mask, Spec) and mask.dtype is not DataType.BOOL:
            raise ValueError(f"expected condition to be bool, found {mask}")
        dtype = self._operand_type(problem)
        # Run the function on samples, so that numpy's errors come at the call and not in the task.
        try:
            with np.errstate(all="ignore"):
                sample = self.prepare(problem)([np.ones(1, spec.dtype.stored) for spec in inputs])
            if self._result != "bool":  # refuse an integer out of range: numpy.where would wrap it
                np.array(find_values(int, problem.arguments), dtype.stored)
        except (TypeError, OverflowError) as error:
            raise ValueError(f"cannot take {', '.join(map(str, inputs))}: {error}") from None
        if (kind := np.asarray(sample).dtype.kind) == "O":
            raise ValueError(f"expected its function to return an array, found {sample!r}")
        if kind == "b":
            dtype = DataType.BOOL
        elif kind == "f" and "float" not in str(dtype):  # such as a quotient of integers
            dtype = DataType.DOUBLE if dtype is DataType.COMPLEX128 else DataType.FLOAT
        shape = broadcast(*(spec.shape for spec in inputs))
        return Spec(shape, problem.arguments.get("dtype", dtype))

    def _plan(self, problem: Problem) -> StagePlan:
        chip = problem.chip
        inputs = problem.inputs
        [out] = problem.outputs
        loads = [Value("load", dtype=spec.dtype) for spec in inputs]
        result = self.trace(problem, loads)
        steps = (
            [VECTOR[v.instruction] for v in topological_order(result) if v.operands]
            if result is not None
            else []
        )
        dtypes = {spec.dtype for spec in (*inputs, out)}
        widens = (
            len(steps) > 2
            or len(dtypes - {DataType.BOOL}) > 1
            or (DataType.BF16 in dtypes and not chip.vector_has_bfloat16 and bool(steps))
        )
        item_bytes = 2 if dtypes & set(HALVES) and not widens else 4
        passes = (
            sum(step.cycles(chip, item_bytes) for step in steps)
            if result is not None
            else _UNKNOWN_PASSES
        )
        broadcasts = sum(1 < spec.size < out.size for spec in inputs)
        int64_setups = 6 if any(map(is_int64, (*inputs, out))) else 0
        return streamed(
            problem, passes + broadcasts, widens=widens, setups=12 * broadcasts + int64_setups,
            emulated=out.size * len(steps) if any(map(is_int64, inputs)) else 0,
        )  # fmt: skip
