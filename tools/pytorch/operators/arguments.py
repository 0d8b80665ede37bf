"""Handles the arguments and results of any ATen operator, as its schema describes them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..backend.private import Op, no_dispatch, schema_of


def bind(op: Op, args: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    """Return all the arguments of a call by name. Defaults are not filled in."""
    parameters = schema_of(op).arguments
    return {each.name: value for each, value in zip(parameters, args, strict=False)} | named


def map_nested(value: Any, convert: Callable[[Any], Any], kind: Any = torch.Tensor) -> Any:
    """Apply `convert` to each instance of `kind` in a value, or in its lists and tuples."""
    if isinstance(value, kind):
        return convert(value)
    if type(value) is list or type(value) is tuple:
        return type(value)([map_nested(each, convert, kind) for each in value])
    return value


def map_arguments(
    arguments: dict[str, Any], convert: Callable[[Any], Any], kind: type = torch.Tensor
) -> dict[str, Any]:
    """Apply `map_nested` to each argument."""
    return {name: map_nested(value, convert, kind) for name, value in arguments.items()}


def collect(value: Any, kind: Any = torch.Tensor) -> list[Any]:
    """Return each instance of `kind` in a value, or in its lists and tuples."""
    found: list[Any] = []
    map_nested(value, found.append, kind)
    return found


def call_kernel(op: Op, arguments: dict[str, Any], device: str) -> Any:
    """Run torch's own kernel for "cpu" or "meta". The tensors must be on that device already."""
    if arguments.get("device"):
        arguments = arguments | {"device": torch.device(device), "pin_memory": None}
    # A number that C++ passed as a tensor arrives as a number, which only another overload takes.
    tensors = (arguments.get(each.name) for each in schema_of(op).arguments if each.is_tensor)
    has_number = any(isinstance(each, int | float | complex) for each in tensors)
    function = op.overloadpacket if has_number else op
    with no_dispatch():
        return function(**arguments)


def results_with_aliases(op: Op, results: Any) -> list[tuple[int | None, Any]]:
    """Pair each result with the position of the argument that it aliases, or with None."""
    aliases = schema_of(op).returns
    return list(zip(aliases, [results] if len(aliases) == 1 else results or (), strict=True))


def new_results(op: Op, results: Any, kind: Any = torch.Tensor) -> list[Any]:
    """Return the tensors, or their descriptions, among the results that alias no argument.

    A tensor that the operator has left out is None.
    """
    pairs = results_with_aliases(op, results)
    return collect([result for alias, result in pairs if alias is None], kind | None)


def return_value(
    op: Op, arguments: dict[str, Any], results: Any, convert: Callable[[Any], Any], kind: type
) -> Any:
    """Build what the operator returns to torch.

    A result that aliases an argument is that argument. In the others, each `kind` is converted.
    """
    parameters = schema_of(op).arguments
    values = [
        map_nested(result, convert, kind) if alias is None else arguments[parameters[alias].name]
        for alias, result in results_with_aliases(op, results)
    ]
    return tuple(values) if len(values) > 1 else next(iter(values), None)
