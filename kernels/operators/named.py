"""Operators that npuloop knows only by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...device.dtypes import Array
from ...device.errors import expect
from ...scheduler.api.tensor import Tensor
from ..definitions.problem import Definition, Evaluate, Problem
from ..definitions.spec import Spec
from .operator import Operator


def named(name: str) -> Operator[Tensor]:
    """Make an operator that only a `StubEngine` or a plugin's engine can run.

    Args:
        name: The name by which the engine knows the operator, such as "Conv2D".

    Returns:
        An operator that takes any inputs and any keyword attributes. It needs `out`, which it
        fills with zeros.

    Raises:
        ArgumentError: `name` is not a string.
    """
    expect(name, str, "ops.named")

    def function(*inputs: Array) -> Any:
        """Read the inputs and fill `out`, which must be given, with zeros."""

    function.__name__ = name
    return Operator(_OpaqueDefinition(function, _given_outputs, None, moves_only=True))


class _OpaqueDefinition(Definition):
    is_opaque = True

    def bind(self, args: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        """Accept any keyword arguments, as attributes for an engine to read."""
        return super().bind(args, {}) | named

    def prepare(self, problem: Problem) -> Evaluate:
        return lambda _: tuple(np.broadcast_to(0, spec.shape) for spec in problem.outputs)


def _given_outputs(problem: Problem) -> tuple[Spec, ...]:
    if not problem.outputs:
        raise ValueError("expected out=, since nothing is known of this operator's shapes")
    return problem.outputs
