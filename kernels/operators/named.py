"""Operators that npuloop knows only by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...device.errors import expect
from ...scheduler.api.tensor import Tensor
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
    _opaque = True

    def _bind(self, args: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        """It takes any attributes, for an engine to read."""
        return super()._bind(args, {}) | named

    def _values(self, problem: Problem, arguments: dict[str, Any]) -> Any:
        return tuple(np.broadcast_to(0, spec.shape) for spec in problem.outputs)


def _no_rule(problem: Problem) -> tuple[Spec, ...]:
    if not problem.outputs:
        raise ValueError("expected out=, since nothing is known of this operator's shapes")
    return problem.outputs
