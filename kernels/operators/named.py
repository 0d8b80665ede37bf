"""Operators that npuloop knows only by name."""

from typing import Any

from ...device.errors import expect
from ...scheduler.tensor import Tensor
from .operator import Operator
from .problem import Problem, Spec


def named(name: str) -> Operator[Tensor]:
    """An operator that only a stub or a plugin's engine can run. It needs `out`, and zeroes it."""
    expect(name, str, "ops.named")

    def function(*inputs: Any) -> Any:
        return 0

    function.__name__ = name
    return _Named(function, _no_rule, None, moves=True)


class _Named(Operator[Tensor]):
    opaque = True

    def values(self, problem: Problem, arguments: dict[str, Any]) -> Any:
        return (0,) * len(problem.outputs)


def _no_rule(problem: Problem) -> tuple[Spec, ...]:
    if not problem.outputs:
        raise ValueError("expected out=, since nothing is known of this operator's shapes")
    return problem.outputs
