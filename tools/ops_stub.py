"""Writes `npuloop/ops.pyi` from the operators. Run it as `python -m npuloop.tools.ops_stub`.

Python's type system cannot turn a function's arrays into tensors, or add keywords to it. So editors
and type checkers read each operator's signature and docstring from that stub.
"""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

from .. import ops
from ..kernels.operators.operator import Operator

STUB = Path(ops.__file__).with_suffix(".pyi")
_WIDTH = 100
_HEADER = '''\
# Written by `python -m npuloop.tools.ops_stub` from kernels/catalogue/. Do not edit it by hand.
# Each class narrows the `*args` of `Operator` on purpose.
# mypy: disable-error-code="override"
# pyright: reportIncompatibleMethodOverride=false
# fmt: off
"""{docstring}"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy

from .device.dtypes import DataType
from .kernels.definitions.problem import Tiling
from .kernels.operators.named import named
from .kernels.operators.operator import Operator, Plan
from .scheduler.api.stream import Stream
from .scheduler.api.tensor import Tensor

__all__ = [
{names}
]
'''
_OPERATOR = '''
class _{name}(Operator[{result}]):
    def __call__(
{call_parameters}
    ) -> {result}:
{docstring}
        """
    def plan(
{plan_parameters}
    ) -> Plan:
        """Check the arguments of `{name}`, and return its workspace size and executor."""

{name}: _{name}
"""{summary}"""
'''


def stub_text() -> str:
    """Return the text that the stub should have."""
    names = "\n".join(f'    "{name}",' for name in ops.__all__)
    exported = [getattr(ops, name) for name in ops.__all__]
    declarations = [_declaration(each) for each in exported if isinstance(each, Operator)]
    return _HEADER.format(docstring=ops.__doc__, names=names) + "".join(declarations)


def _declaration(operator: Operator[Any]) -> str:
    """Declare an operator as the only instance of a class, so that `plan` is typed as well."""
    signature = inspect.signature(operator)
    planned = [each for each in signature.parameters.values() if each.name != "stream"]
    docstring = operator.__doc__ or ""
    return _OPERATOR.format(
        name=operator.name,
        result=str(signature).rpartition(" -> ")[2],
        call_parameters=_parameter_lines(signature),
        plan_parameters=_parameter_lines(signature.replace(parameters=planned)),
        docstring=textwrap.indent(f'"""{docstring}', " " * 8),
        summary=docstring.partition("\n")[0],
    )


def _parameter_lines(signature: inspect.Signature) -> str:
    text = str(signature.replace(return_annotation=signature.empty))[1:-1]
    text = re.sub(r"<(DataType\.\w+): \d+>", r"\1", text)
    lines = [" " * 8 + "self,"]
    for parameter in re.split(r", (?=\*|\w+:)", text):
        if len(f"{lines[-1]} {parameter},") > _WIDTH:
            lines.append(" " * 7)
        lines[-1] += f" {parameter},"
    return "\n".join(lines)


if __name__ == "__main__":
    STUB.write_text(stub_text(), "utf-8")
