"""Writes the operators' type stub. Run it as `python -m npuloop.tools.ops_stub`.

Python's type system cannot turn a function's arrays into tensors, or add keywords to it. So editors
and type checkers read each operator's signature and docstring from `catalogue/generated.pyi`, which
`npuloop/ops.pyi` exports.
"""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

from .. import ops
from ..kernels import catalogue
from ..kernels.operators.operator import Operator

STUB = Path(catalogue.__file__).with_name("generated.pyi")
_WIDTH = 100
_HEADER = """\
# Written by `python -m npuloop.tools.ops_stub` from the operators here. Do not edit it by hand.
# Each class narrows the `*args` of `Operator` on purpose.
# mypy: disable-error-code="override"
# pyright: reportIncompatibleMethodOverride=false
# fmt: off

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import numpy

from ...device.dtypes import DataType
from ...scheduler.api.stream import Stream
from ...scheduler.api.tensor import Tensor
from ..definitions.problem import Tiling
from ..operators.named import named
from ..operators.operator import Operator, Plan

__all__ = [
{names}
]

_T = TypeVar("_T")

def _instance_of(kind: type[_T]) -> Callable[[Callable[..., Any]], _T]: ...
"""
# Type checkers use the class, which types `plan` too. Editors show the function's docstring, which
# repeats the signature because pyright's hover shows only the name of the class.
_OPERATOR = '''
class _{name}(Operator[{result}]):
    def __call__(
{call_parameters}
    ) -> {result}:
        """{summary}"""
    def plan(
{plan_parameters}
    ) -> Plan:
        """Check the arguments of `{name}`, and return its `Plan`."""

@_instance_of(_{name})
def {name}(
{parameters}
) -> {result}:
    """```python
    {name}(
{shown_parameters}
    ) -> {result}
    ```

{docstring}
    """
'''


def stub_text() -> str:
    """Return the text that the stub should have."""
    names = "\n".join(f'    "{name}",' for name in ops.__all__)
    exported = [getattr(ops, name) for name in ops.__all__]
    declarations = [_declaration(each) for each in exported if isinstance(each, Operator)]
    return _HEADER.format(names=names) + "".join(declarations)


def _declaration(operator: Operator[Any]) -> str:
    signature = re.sub(r"<(DataType\.\w+): \d+>", r"\1", str(inspect.signature(operator)))
    listed, _, result = signature.removeprefix("(").rpartition(") -> ")
    parameters = re.split(r", (?=\*|\w+:)", listed)
    plan_parameters = [each for each in parameters if not each.startswith("stream:")]
    docstring = operator.__doc__ or ""
    return _OPERATOR.format(
        name=operator.name,
        result=result,
        parameters=_wrapped(parameters, 4),
        shown_parameters=_wrapped(parameters, 8),
        call_parameters=_wrapped(["self", *parameters], 8),
        plan_parameters=_wrapped(["self", *plan_parameters], 8),
        summary=docstring.partition("\n")[0],
        docstring=textwrap.indent(docstring, " " * 4),
    )


def _wrapped(parameters: list[str], indent: int) -> str:
    """Put as many whole parameters on each line as fit."""
    lines: list[str] = []
    for parameter in parameters:
        if lines and len(f"{lines[-1]} {parameter},") <= _WIDTH:
            lines[-1] += f" {parameter},"
        else:
            lines.append(f"{' ' * indent}{parameter},")
    return "\n".join(lines)


if __name__ == "__main__":
    STUB.write_text(stub_text(), "utf-8")
