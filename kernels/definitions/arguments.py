"""An operator's arguments: walking through them, and checking them against their annotations."""

import typing
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from ...device.dtypes import Array, DataType, fixed_width
from .spec import Spec

Operand = Array | float
"""The annotation of a parameter that takes a tensor or a number."""

_TENSOR_LIST = Sequence[Array]
_TENSOR_ANNOTATIONS: dict[Any, tuple[str, tuple[type, ...]]] = {
    Array: ("a Tensor", (Spec,)),
    Array | None: ("a Tensor or None", (Spec, type(None))),
    Operand: ("a Tensor or a number", (Spec, int, float)),
}
"""For each annotation: how an error message names it, and the types that it accepts."""


def plain(value: Any) -> Any:
    """Turn lists into tuples and numpy scalars into Python numbers, so a cache can use them."""
    if type(value) is list or type(value) is tuple:
        return tuple(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value


def find_values(kind: type, arguments: dict[str, Any]) -> list[Any]:
    """List the values of one type, in order, including those inside tuples and `**kwargs`."""
    found: list[Any] = []
    map_values(kind, arguments, found.append)
    return found


def map_values(
    kind: type, arguments: dict[str, Any], change: Callable[[Any], Any]
) -> dict[str, Any]:
    """Apply `change` to the values of one type, including those inside tuples and `**kwargs`."""

    def visit(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(visit, value))
        if type(value) is dict:
            return map_values(kind, value, change)
        return change(value) if isinstance(value, kind) else value

    return {name: visit(value) for name, value in arguments.items()}


def check_argument(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` as the annotated type, or raise ValueError. A tensor arrives as a `Spec`."""
    if annotation == _TENSOR_LIST and type(value) is tuple and value:
        return tuple(check_argument(name, each, Array) for each in value)
    if annotation is DataType:
        return fixed_width(value)
    if annotation in _TENSOR_ANNOTATIONS or annotation == _TENSOR_LIST:
        expected, kinds = _TENSOR_ANNOTATIONS.get(annotation, ("a list of Tensors", ()))
        if not isinstance(value, kinds):
            raise ValueError(f"expected {name} to be {expected}, found {value!r}")
        return value
    if isinstance(value, Spec) and annotation is not Any:
        raise ValueError(f"expected {name} to be on the host, as a number or a list; found {value}")
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        choices = (
            typing.get_args(annotation) if typing.get_origin(annotation) is typing.Literal else ()
        )
        why = f"expected {' or '.join(map(repr, choices))}" if choices else error
        raise ValueError(f"{name}={value!r}: {why}") from None
