"""A call of an operator, described by names and shapes alone."""

import math
from typing import Any, NamedTuple

from ... import ops
from ...device.errors import ArgumentError
from ...device.layout import Layout
from ...kernels.catalogue.timed import TIMED, timed_problem
from ...kernels.definitions.arguments import plain
from ...kernels.definitions.problem import definition_of
from ...kernels.definitions.spec import Spec
from ...kernels.engines.manager import Engines, Solution
from ...kernels.operators.operator import Operator

_MAX_ELEMENTS = 2**63


class Call(NamedTuple):
    op: str
    inputs: list[Spec]
    attributes: dict[str, Any]
    outputs: tuple[Spec, ...] = ()
    """A profile gives them. With them, a call that no operator takes still gets an estimate."""

    def solve(self, engines: Engines) -> tuple[Solution, list[str]]:
        """Return how a chip's engines would run the call, and the attributes that they ignore."""
        for spec in (*self.inputs, *self.outputs):
            if math.prod(filter(None, spec.shape)) > _MAX_ELEMENTS:
                raise ArgumentError(f"expected at most {_MAX_ELEMENTS} elements, found {spec}")
        if self.op in TIMED and self.outputs:
            problem = timed_problem(
                self.op, engines.chip, self.inputs, self.outputs, **self.attributes
            )
            return engines.priced(problem, problem.stages), []
        try:
            operator, inputs, named, unused = self._bind()
            solution = engines.solve(operator, plain((*inputs, *named.values())), tuple(named))
        except ArgumentError:
            if not self.outputs:
                raise
            return Call("estimate", self.inputs, {}, self.outputs).solve(engines)
        return solution, unused

    def _bind(self) -> tuple[Operator[Any], list[Any], dict[str, Any], list[str]]:
        """Return the operator, its inputs, its keyword arguments, and the attributes it ignores.

        Raises ArgumentError if this is not a call of one of `npuloop.ops`.
        """
        named = dict(self.attributes)
        inputs: list[Any] = list(self.inputs)
        name = "scaled_exp" if named.pop("fused_affine", 0) and self.op == "exp" else self.op
        if not isinstance(operator := getattr(ops, name, None), Operator):
            raise ArgumentError(f"there is no operator {self.op!r}")
        for at, flag in enumerate(("trans_a", "trans_b")):
            if named.pop(flag, 0) and at < len(inputs) and (rank := len(inputs[at].shape)) > 1:
                layout = Layout.dense(inputs[at].shape).transpose([*range(rank - 2), -1, -2])
                inputs[at] = Spec(layout.shape, inputs[at].dtype, layout.strides, inputs[at].format)
        # "extra" names the last inputs, such as "weight+bias", which are then passed by keyword.
        extras = [each for each in str(named.pop("extra", "")).split("+") if each]
        named |= dict(zip(extras[::-1], inputs[::-1], strict=False))
        inputs = inputs[: len(inputs) - len(extras)]
        if named.pop("scalar_operand", 0):
            inputs.append(1.5)  # a table does not give the number
        parameters = definition_of(operator).signature.parameters
        out = named.pop("out", self.inputs[0].dtype)
        if "dtype" in parameters:
            named.setdefault("dtype", out)
        for each, parameter in parameters.items():
            if parameter.annotation is bool and each in named:
                named[each] = bool(named[each])
        if named.get("base") == "e":
            del named["base"]
        unused = [key for key in named if key not in parameters]
        named = {key: value for key, value in named.items() if key in parameters}
        return operator, [inputs] if name == "concat" else inputs, named, unused
