"""The signature and the docstring that a caller sees, made from an operator's numpy function."""

import contextlib
import functools
import inspect
import operator
import re
import types
import typing
from collections.abc import Sequence
from inspect import Parameter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...device.dtypes import Array, DataType
from ...scheduler.api.stream import Stream
from ...scheduler.api.tensor import Tensor
from ..definitions.arguments import Operand
from ..definitions.elementwise import ElementwiseDefinition
from ..definitions.problem import Definition, Tiling

_MODULE_PATH = re.compile(r"\b(npuloop|collections|typing)(\.[a-z_]+)*\.")
_SECTION_TITLE = re.compile(r"^(Args|Returns|Raises):\n", re.MULTILINE)
_INPUT_HELP = {
    Array: "    {}: The input tensor.",
    Operand: "    {}: A tensor or a number. Tensors broadcast together.",
}
"""The lines for a built-in operator whose docstring has no Args section, by annotation."""
_LAUNCH_HELP = """\
    out: The tensor to write, or one for each output. It may be any view, even an input.
    stream: The stream to queue on. None is the default stream of the tensors' device.
    tiling: A layout by which to time the operator, in place of the vendor's kernel."""
_RESULT_HELP = """\
    The call returns at once, with `out` if that is given. The task writes the values later."""
_ERROR_HELP = """\
    ArgumentError: An argument has the wrong type, shape, dtype or device, or no engine runs
        the operator on such tensors.
    OutOfMemoryError: The device has no room for an output or the workspace."""


class _ShortSignature(inspect.Signature):
    """A signature that prints `Tensor` without the path of its internal module."""

    def __str__(self) -> str:
        return _MODULE_PATH.sub("", super().__str__())


def public_signature(definition: Definition) -> inspect.Signature:
    """Return the function's signature with tensors for arrays, plus `out`, `stream`, `tiling`."""
    own = definition.signature
    if not definition.built_in:
        # A program's annotations may be strings, and those may name what is not defined yet.
        with contextlib.suppress(Exception):
            own = inspect.signature(definition.function, eval_str=True)
    parameters = [
        each.replace(annotation=_public_type(each.annotation, definition.built_in))
        for each in own.parameters.values()
    ]
    result = _result_type(definition, own.return_annotation)
    out = Tensor if result is Tensor else Tensor | Sequence[Tensor]
    for name, kind in {"out": out, "stream": Stream, "tiling": Tiling}.items():
        if name not in own.parameters and not (name == "out" and definition.updates):
            parameters.append(
                Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind | None)
            )
    if definition.is_opaque:
        parameters.append(Parameter("attributes", Parameter.VAR_KEYWORD, annotation=Any))
    parameters.sort(key=lambda each: each.kind)  # which moves `**kwargs` to the end
    return _ShortSignature(parameters, return_annotation=result)


def public_docstring(definition: Definition) -> str:
    """Return the function's docstring, with what all operators share added to its sections."""
    own = inspect.cleandoc(definition.function.__doc__ or f"Queue the operator {definition.name}.")
    summary, *parts = _SECTION_TITLE.split(own)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    if definition.built_in and "Args" not in sections:
        sections["Args"] = "\n".join(
            _INPUT_HELP[each.annotation].format(each.name)
            for each in definition.signature.parameters.values()
            if each.annotation in _INPUT_HELP
        )
    paragraphs = [summary.rstrip()]
    for title, shared in {
        "Args": _LAUNCH_HELP.partition("\n")[2] if definition.updates else _LAUNCH_HELP,
        "Returns": _RESULT_HELP,
        "Raises": _ERROR_HELP,
    }.items():
        # A blank line ends a section. What follows it is a paragraph of its own.
        entries, _, rest = sections.get(title, "").rstrip().partition("\n\n")
        paragraphs += ["\n".join(filter(None, [f"{title}:", entries, shared])), rest]
    return "\n\n".join(filter(None, paragraphs))


def _public_type(annotation: Any, built_in: bool) -> Any:
    """Return what a caller passes for a parameter that the numpy function annotates so."""
    origin = typing.get_origin(annotation)
    if _is_array(annotation):
        return Tensor
    if built_in and annotation is DataType:
        return DataType | np.dtype[Any] | type | str | int  # all that `DataType(...)` takes
    if built_in and annotation == tuple[int, ...]:
        return Sequence[int]
    if origin in (types.UnionType, typing.Union, Sequence, list, tuple):
        given = typing.get_args(annotation)
        members = tuple(_public_type(each, built_in) for each in given)
        if members == given:
            return annotation
        if origin in (Sequence, list, tuple):
            return types.GenericAlias(origin, members)
        return functools.reduce(operator.or_, members)
    return annotation


def _result_type(definition: Definition, annotation: Any) -> Any:
    if isinstance(definition, ElementwiseDefinition) or _is_array(annotation):
        return Tensor
    if typing.get_origin(annotation) is tuple:
        return _public_type(annotation, definition.built_in)
    # The rule of a program's operator may give several outputs, and only a call can tell.
    return Tensor if definition.built_in else Tensor | tuple[Tensor, ...]


def _is_array(annotation: Any) -> bool:
    kind = typing.get_origin(annotation) or annotation
    return kind is np.ndarray or kind is NDArray
