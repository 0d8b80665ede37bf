"""A run of element-wise operators as one loop body: loads, instructions and stores."""

from collections.abc import Callable, Sequence

import numpy as np

from ...device.dtypes import DataType
from ...device.memory import View
from ...scheduler.api.tensor import Tensor, view_of
from ..definitions.elementwise import ElementwiseDefinition
from ..definitions.expression import Value, topological_order
from ..definitions.problem import definition_of
from ..definitions.spec import HALVES
from .editing import GraphNode

_ROUNDED_ONCE = ("add", "sub", "mul", "div", "max", "min", "abs", "sqrt", "select")
"""The instructions that give the same result in float16 as they do through float32."""


def result_of(node: GraphNode, operands: list[Value] | None = None) -> Value | None:
    """Trace an element-wise operator to its result before rounding, or return None if it cannot."""
    if not node.problem:
        return None
    definition = definition_of(node.problem.operator)
    if not isinstance(definition, ElementwiseDefinition):
        return None
    operands = operands or [Value("load", dtype=view_of(tensor).dtype) for tensor in node.inputs]
    result = definition.trace(node.problem, operands)
    wants_mask = view_of(node.outputs[0]).dtype is DataType.BOOL
    return result if result is not None and result.is_mask == wants_mask else None


class Chain:
    """The instructions of a run of operators, from its loads to its stores.

    Each operator's result is rounded to its dtype, so that fusion does not change the values.

    Attributes:
        shape: The shape of every output.
        values: The loads, instructions and stores, each after its operands.
        tensors: The tensor that each load reads and each store writes.
    """

    def __init__(self, run: Sequence[GraphNode], is_private: Callable[[Tensor], bool]) -> None:
        self.shape = run[0].outputs[0].shape
        self._latest: dict[View, Value] = {}
        self._widened: dict[Value, Value] = {}
        self._loads: dict[Value, Tensor] = {}
        outputs: dict[View, Tensor] = {}
        unread: set[View] = set()
        for node in run:
            result = result_of(
                node, [self._as_float32(self._read(tensor)) for tensor in node.inputs]
            )
            assert result is not None
            view = view_of(node.outputs[0])
            self._latest[view] = _rounded(result, view.dtype)
            outputs[view] = node.outputs[0]
            unread = unread - {view_of(tensor) for tensor in node.inputs} | {view}
        # A buffer that the run loads and then writes must be stored, as the next replay reads it.
        carried = {view_of(tensor).buffer for tensor in self._loads.values()}
        stores = {
            Value("store", self._latest[view], dtype=view.dtype): tensor
            for view, tensor in outputs.items()
            if view in unread or view.buffer in carried or not is_private(tensor)
        }
        self.values = topological_order(*stores)
        tensors = self._loads | stores
        self.tensors = {value: tensors[value] for value in self.values if value in tensors}

    def _read(self, tensor: Tensor) -> Value:
        if (view := view_of(tensor)) not in self._latest:
            load = self._latest[view] = Value("load", dtype=view.dtype)
            self._loads[load] = tensor
        return self._latest[view]

    def _as_float32(self, value: Value) -> Value:
        if value.dtype not in HALVES:
            return value
        return self._widened.setdefault(value, Value("cast", value))


def _rounded(value: Value, dtype: DataType) -> Value:
    """Round `value` to `dtype`, with no cast where the result is the same without one."""
    if dtype not in HALVES:
        return value
    if (narrow := _before_widening(value, dtype)) is not None:
        return narrow
    if dtype is DataType.FLOAT16 and value.instruction in _ROUNDED_ONCE:
        operands = [_as_half(each) for each in value.operands]
        if all(each is not None for each in operands):
            return Value(value.instruction, *operands, dtype=dtype)
    return Value("cast", value, dtype=dtype)


def _before_widening(value: Value, dtype: DataType) -> Value | None:
    """Return the operand of `value` if `value` is a cast from `dtype`, or else None."""
    widens = value.instruction == "cast" and value.operands[0].dtype is dtype
    return value.operands[0] if widens else None


def _as_half(operand: Value | float) -> Value | float | None:
    """Return the operand in float16 if that loses nothing, or else None."""
    if isinstance(operand, Value):
        return operand if operand.is_mask else _before_widening(operand, DataType.FLOAT16)
    return operand if abs(operand) <= 65504 and float(np.float16(operand)) == operand else None
