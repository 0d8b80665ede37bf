"""Defines torch operators from annotated Python functions.

A *kernel* is one task. Its function computes on CPU tensors, and its `Record` gives the accesses
and the time. A *vendor call* has the name and the arguments of torch_npu's operator. It runs on the
host, where it checks the options, makes views and calls kernels.
"""

import contextlib
import functools
import inspect
import json
import typing
from collections.abc import Callable
from typing import Annotated, Any

import torch
from torch import Tensor

from ....device.errors import ArgumentError
from ....scheduler.check.findings import allow
from ..backend.private import Op, find_operator, has_kernel, returns_only_tensors, schema_of
from ..backend.unmodelled import Unmodelled, not_modelled
from ..operators.arguments import bind, collect, map_nested
from ..operators.launch import launch
from ..operators.records import OWN_RECORDS, Record
from .gradients import Gradient

Written = Annotated[Tensor, "written"]
Function = Callable[..., Any]
_TYPE_NAMES = {
    Tensor: "Tensor", Written: "Tensor!", int: "int", float: "float", bool: "bool", str: "str",
    torch.dtype: "ScalarType", type(None): "()",
}  # fmt: skip

VENDOR_CALLS: dict[str, Any] = {}
"""What `torch_npu` has under each name."""


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "FRAGMENT")


def define(operator: str) -> Op:
    """Return the operator with this name or schema, which is defined if it is new."""
    name, has_arguments, _ = operator.partition("(")
    namespace, _, unqualified = operator.partition("::")
    if not find_operator(name) and has_arguments and unqualified:
        try:
            _library(namespace).define(unqualified)
        except RuntimeError as error:
            raise ArgumentError(f"expected a schema, found {operator!r}: {error}") from None
    if not (op := find_operator(name)):
        raise ArgumentError(
            f'expected a schema such as "ext::f(Tensor x) -> Tensor", or the name of an operator '
            f"that is defined; found {operator!r}"
        )
    return op


def serve_on_device(op: Op, function: Function) -> None:
    _library(schema_of(op).namespace).impl(op, function, "PrivateUse1", allow_override=True)


def serve_by_function(op: Op, function: Function, record: Record) -> None:
    """Make each call of `op` a task, whose shapes and values come from `function`."""
    schema = schema_of(op)
    if not returns_only_tensors(op):
        raise ArgumentError(
            f"expected an operator that returns only tensors, found {op}{schema.text}"
        )
    own = define(f"npuloop_{len(OWN_RECORDS)}::{schema.name}{schema.text}")

    def complete(args: Any, named: dict[str, Any]) -> dict[str, Any]:
        """torch leaves out each argument that has its default."""
        given = schema.defaults | bind(op, args, named)
        return {each.name: given[each.name] for each in schema.arguments}

    def values(*args: Any, **named: Any) -> Any:
        arguments = complete(args, named)
        keywords = {name: arguments.pop(name) for name in schema.keywords}
        return function(*arguments.values(), **keywords)

    def shapes(*args: Any, **named: Any) -> Any:
        if not schema.returns:
            return None
        try:
            return (op if has_kernel(op.name(), "Meta") else values)(*args, **named)
        except Exception as error:
            name = f"{schema.namespace}::{schema.name}"
            raise ArgumentError(
                f"{name}: its stand-in cannot find the shapes of its results from meta tensors "
                f"({error}); give them with torch.library.register_fake({name!r})"
            ) from error

    def run(*args: Any, **named: Any) -> Any:
        with allow("uninitialized") if writes_in_place else contextlib.nullcontext():
            return launch(own, **complete(args, named))

    # The schema does not say whether a written argument is also read.
    writes_in_place = any(each.is_written for each in schema.arguments)
    _register(own, values, shapes, record)
    serve_on_device(op, run)


def _register(op: Op, function: Function, shapes: Function, record: Record) -> None:
    library = _library(schema_of(op).namespace)
    library.impl(op, function, "CPU")
    library.impl(op, shapes, "Meta")
    OWN_RECORDS[op] = record


def _type_name(annotation: Any) -> str:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is tuple:
        return f"({', '.join(map(_type_name, members))})"
    if annotation == list[int]:
        return "SymInt[]"  # This also accepts a tensor of integers, which the host then reads.
    if origin is list:
        return f"{_type_name(members[0])}[]"
    return _TYPE_NAMES.get(annotation) or f"{_type_name(members[0])}?"


def _schema(function: Function, extra: list[str]) -> str:
    """Write a function's signature as torch does. `extra` are further keyword arguments."""
    hints = typing.get_type_hints(function, include_extras=True)
    positional: list[str] = []
    keywords: list[str] = []
    for name, parameter in inspect.signature(function).parameters.items():
        text, default = f"{_type_name(hints[name])} {name}", parameter.default
        if default is not parameter.empty:
            text += f"={json.dumps(default) if isinstance(default, str | tuple) else default}"
        (keywords if parameter.kind is parameter.KEYWORD_ONLY else positional).append(text)
    star = ["*"] if keywords or extra else []
    return (
        f"({', '.join([*positional, *star, *keywords, *extra])}) -> {_type_name(hints['return'])}"
    )


class Kernel:
    """It is called with positional arguments only."""

    def __init__(
        self, name: str, function: Function, record: Record, shapes: Function | None
    ) -> None:
        self.function = function
        self._op = define(f"npuloop::{name}{_schema(function, [])}")
        self.gradient: Gradient | None = None
        if schema_of(self._op).returns:
            self.gradient = Gradient(lambda *_: (), Unmodelled(f"the gradient of {name}"))
        returns = bool(schema_of(self._op).returns)

        def dense(*args: Any) -> Any:
            return map_nested(function(*args), Tensor.contiguous)

        _register(self._op, dense, shapes or (dense if returns else lambda *_: None), record)

    def __call__(self, *args: Any) -> Any:
        return self.gradient.around(self._op, *args) if self.gradient else self._op(*args)


def kernel(shapes: Function | None = None, name: str = "", **record: Any) -> Callable[..., Kernel]:
    """Declare a kernel with the fields of its `Record`. It reads none of its `Written` arguments.

    `shapes` gives the results on meta tensors, if the function itself cannot.
    """
    complete = Record(overwrites=True, is_always_native=True, **record)
    return lambda function: Kernel(name or function.__name__, function, complete, shapes)


def vendor_call(
    refuses: str = "", ignores: str = "", name: str = "", namespace: str = "npu"
) -> Callable[[Function], Function]:
    """Declare an operator of `torch_npu` and `torch.ops`.

    `refuses` lists the options that are not modelled, and `ignores` those that change no result.
    One that the function lacks is a keyword: a tensor, unless it is written with a type and a
    default, as in `int:mode=0`.
    """

    def declare(function: Function) -> Function:
        full_name = name or function.__name__
        parameters = inspect.signature(function).parameters
        options = {
            each.split(":")[-1].split("=")[0]: each for each in f"{refuses} {ignores}".split()
        }
        extra = [
            text.replace(":", " ") if ":" in text else f"Tensor? {option}=None"
            for option, text in options.items()
            if option not in parameters
        ]
        op = define(f"{namespace}::{full_name}{_schema(function, extra)}")
        refused = list(options)[: len(refuses.split())]

        def call(*args: Any, **named: Any) -> Any:
            given = bind(op, args, named)
            tensors = collect(list(given.values()))
            if tensors and all(each.is_cpu for each in tensors):
                raise NotImplementedError(f"{full_name}: expected tensors on an NPU, found the CPU")
            for option in refused:
                if not _is_default(given.get(option), schema_of(op).defaults.get(option)):
                    raise not_modelled(f"the option {option} of {full_name}")
            return function(**{key: each for key, each in given.items() if key in parameters})

        _library(namespace).impl(op, call, "CompositeImplicitAutograd")
        VENDOR_CALLS[full_name.partition(".")[0]] = op.overloadpacket
        return function

    return declare


def _is_default(value: Any, default: Any) -> bool:
    return not collect(value) and (value is None or value in (default, []))


def choose(call: str, option: str, value: Any, modelled: dict[Any, Any]) -> Any:
    """Return what an option's value stands for, or raise if that value is not modelled."""
    if value not in modelled:
        raise not_modelled(f"{option}={value!r} of {call}")
    return modelled[value]
