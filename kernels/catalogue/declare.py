"""The decorators that declare a built-in operator.

To add an operator, write its numpy function in this folder under one of these decorators, export it
from `npuloop/ops.py`, and run `python -m npuloop.tools.ops_stub` to rewrite `generated.pyi`.

Annotate every parameter: `Array` for a tensor, and `Operand` for a tensor or a number. Each call is
checked against the annotations, and the operator's public signature is made from them. In the
docstring, describe only the function's own arguments, result and errors. What all operators share
is added to it.
"""

from typing import Any

from ..definitions.elementwise import ElementwiseDefinition, ResultType
from ..definitions.problem import Definition, Planner, Rule
from ..operators.operator import Decorator, Operator


def built_in(rule: Rule, plan: Planner, **options: Any) -> Decorator[Any]:
    """Declare an operator that computes. Its function gets half precision as float32.

    `options` are those of `Definition`.
    """
    return lambda function: Operator(Definition(function, rule, plan, built_in=True, **options))


def built_in_movement(rule: Rule, plan: Planner, **options: Any) -> Decorator[Any]:
    """Declare an operator that only moves elements. Its function gets every dtype as it is."""
    return built_in(rule, plan, moves_only=True, **options)


def built_in_elementwise(result: ResultType) -> Decorator[Any]:
    """Declare an element-wise operator, whose rule and plan are found from its function."""
    return lambda function: Operator(ElementwiseDefinition(function, result, built_in=True))
