"""A run of element-wise operators as one loop body: loads, instructions and stores."""

from collections.abc import Callable, Sequence

import numpy as np

from ...device.dtypes import DataType
from ...device.memory import View
from ...scheduler.api.tensor import Tensor
from ..operators.expression import Value, in_order
from ..operators.pointwise import Elementwise
from ..operators.problem import HALVES
from .editing import GraphNode

_ROUNDED_ONCE = ("add", "sub", "mul", "div", "max", "min", "abs", "sqrt", "select")
"""These give the same in float16 as they do through float32."""


def result_of(node: GraphNode, operands: list[Value] | None = None) -> Value | None:
    """An element-wise operator's result before it is rounded, if it has instructions."""
    if not (node.problem and isinstance(operator := node.problem.operator, Elementwise)):
        return None
    operands = operands or [Value("load", dtype=tensor._view.dtype) for tensor in node.inputs]
    result = operator.trace(node.problem, operands)
    wants_mask = node.outputs[0]._view.dtype is DataType.BOOL
    return result if result is not None and result.is_mask == wants_mask else None


class Chain:
    """Each operator's result is rounded to its dtype, so that the values are those of the run."""

    def __init__(self, run: Sequence[GraphNode], is_private: Callable[[Tensor], bool]) -> None:
        self.shape = run[0].outputs[0].shape
        self._latest: dict[View, Value] = {}
        self._widened: dict[Value, Value] = {}
        self._loads: dict[Value, Tensor] = {}
        outputs, unread = dict[View, Tensor](), set[View]()
        for node in run:
            result = result_of(node, [self._wide(self._read(tensor)) for tensor in node.inputs])
            assert result is not None
            view = node.outputs[0]._view
            self._latest[view], outputs[view] = _rounded(result, view.dtype), node.outputs[0]
            unread = unread - {tensor._view for tensor in node.inputs} | {view}
        # What the run loads and then writes, its next replay reads.
        carried = {tensor._view.buffer for tensor in self._loads.values()}
        stores = {
            Value("store", self._latest[view], dtype=view.dtype): tensor
            for view, tensor in outputs.items()
            if view in unread or view.buffer in carried or not is_private(tensor)
        }
        self.values = in_order(*stores)
        tensors = self._loads | stores
        self.tensors = {value: tensors[value] for value in self.values if value in tensors}
        """What each load and store moves."""

    def _read(self, tensor: Tensor) -> Value:
        if (view := tensor._view) not in self._latest:
            load = self._latest[view] = Value("load", dtype=view.dtype)
            self._loads[load] = tensor
        return self._latest[view]

    def _wide(self, value: Value) -> Value:
        if value.dtype not in HALVES:
            return value
        return self._widened.setdefault(value, Value("cast", value))


def _rounded(value: Value, dtype: DataType) -> Value:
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
    widens = value.instruction == "cast" and value.operands[0].dtype is dtype
    return value.operands[0] if widens else None


def _as_half(operand: Value | float) -> Value | float | None:
    if isinstance(operand, Value):
        return operand if operand.is_mask else _before_widening(operand, DataType.FLOAT16)
    return operand if abs(operand) <= 65504 and float(np.float16(operand)) == operand else None
