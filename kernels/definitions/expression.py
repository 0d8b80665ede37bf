"""Traces an element-wise numpy function into vector instructions, by using symbolic values."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ...device.dtypes import DataType
from ..tile.instructions import VECTOR

_INSTRUCTIONS: dict[Any, str] = {
    instruction.function: name
    for name, instruction in VECTOR.items()
    if isinstance(instruction.function, np.ufunc)
}
_COMPOSITES: dict[Any, Callable[..., Any]] = {
    np.negative: lambda x: x * -1,
    np.positive: lambda x: x,
    np.square: lambda x: x * x,
    np.power: lambda x, n: x * x * x if type(n) is int and n == 3 else NotImplemented,
    np.clip: lambda x, least, most: np.minimum(np.maximum(x, least), most),
    np.where: lambda mask, x, y: Value("select", mask, x, y),
}
"""The numpy functions that have no instruction of their own name, written with others."""


class Value(NDArrayOperatorsMixin):
    """A symbolic array: the result of one instruction on other values and numbers.

    A numpy call on a `Value` returns a new `Value`, or raises TypeError if the vector unit has no
    instruction for it. Besides the vector instructions, there are "load", "store" and "cast".
    """

    def __init__(self, instruction: str, *operands: Any, dtype: DataType = DataType.FLOAT) -> None:
        self.instruction = instruction
        self.operands = operands
        self.dtype = dtype
        if instruction in VECTOR:
            self.dtype = DataType.BOOL if VECTOR[instruction].result == "mask" else dtype
            masks = [isinstance(each, Value) and each.is_mask for each in operands]
            supported = all(isinstance(each, Value | int | float) for each in operands)
            # Only select takes a mask, as its first operand.
            if not supported or masks != [instruction == "select", False, False][: len(masks)]:
                raise TypeError(f"{instruction} has no instruction for these operands")

    @property
    def is_mask(self) -> bool:
        return self.dtype is DataType.BOOL

    @property
    def inputs(self) -> list["Value"]:
        return [each for each in self.operands if isinstance(each, Value)]

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        options.pop("out", None)  # as in `x += 1`, which then binds x to the result
        if method != "__call__" or options:
            return NotImplemented
        if ufunc in _INSTRUCTIONS:
            converted = (each.item() if isinstance(each, np.generic) else each for each in operands)
            return Value(_INSTRUCTIONS[ufunc], *converted)
        return self.__array_function__(ufunc, (), operands, {})

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return (
            _COMPOSITES[function](*args, **options) if function in _COMPOSITES else NotImplemented
        )

    def __bool__(self) -> bool:
        raise TypeError("a branch on values has no instruction")

    # A dict must tell values apart by identity, because == builds a comparison instruction.
    __hash__ = object.__hash__


def topological_order(*results: Value) -> list[Value]:
    """List every value that the results depend on, each after its operands."""
    ordered: dict[int, Value] = {}
    stack = [(value, False) for value in reversed(results)]
    while stack:
        value, ready = stack.pop()
        if ready:
            ordered.setdefault(id(value), value)
        elif id(value) not in ordered:
            stack.append((value, True))
            stack += [(each, False) for each in reversed(value.inputs)]
    return list(ordered.values())
