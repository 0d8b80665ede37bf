"""The cost of an ATen operator: that of the matching npuloop operator, or else an estimate."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from .... import ops
from ....device.dtypes import DataType
from ....device.errors import ArgumentError
from ....device.stages import StagePlan
from ....device.units import ceil_div
from ....kernels.definitions.arguments import plain
from ....kernels.definitions.cube_tiles import cube_depth
from ....kernels.definitions.problem import Problem
from ....kernels.definitions.spec import Spec
from ....kernels.definitions.vector_plan import streamed
from ....kernels.engines.manager import Solution, engines_of
from ....kernels.operators.operator import Operator
from ....scheduler.host.runtime import Runtime

_Arguments = dict[str, Any]
_Call = tuple[Any, ...]
"""An npuloop operator, followed by its arguments."""

# The npuloop names of the ATen operators that take the same operands in the same order.
_ELEMENTWISE = {
    name: name
    for name in (
        "abs", "add", "cos", "div", "exp", "log", "maximum", "minimum", "mish", "mul", "relu",
        "rsqrt", "sigmoid", "silu", "sin", "sqrt", "sub", "tanh", "where",
    )
} | {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal",
}  # fmt: skip
_ESTIMATED_PASSES = 4
"""How many vector instructions an estimate assumes for each element."""


def _reduction(operator: Operator[Any]) -> Callable[[_Arguments, Spec], _Call]:
    return lambda a, out: (operator, a["self"], a.get("dim") or None)


# For other ATen operators: the matching call, from the arguments `a` and the first output.
_MATCHES: dict[str, Callable[[_Arguments, Spec], _Call]] = {
    "mm": lambda a, out: (ops.matmul, a["self"], a["mat2"]),
    "addmm": lambda a, out: (ops.matmul, a["mat1"], a["mat2"], a["self"]),
    "bmm": lambda a, out: (ops.batch_matmul, a["self"], a["mat2"]),
    "baddbmm": lambda a, out: (ops.batch_matmul, a["batch1"], a["batch2"], a["self"]),
    "gelu": lambda a, out: (ops.gelu, a["self"], a.get("approximate", "none")),
    "_softmax": lambda a, out: (ops.softmax, a["self"], a["dim"]),
    "native_layer_norm": lambda a, out: (ops.layer_norm, a["input"], a["weight"], a["bias"]),
    "sum": _reduction(ops.reduce_sum),
    "mean": _reduction(ops.reduce_mean),
    "amax": _reduction(ops.reduce_max),
    "argmax": lambda a, out: (ops.argmax, a["self"], a.get("dim")),
    "cat": lambda a, out: (ops.concat, tuple(t for t in a["tensors"] if t.size), a.get("dim", 0)),
    "index_select": lambda a, out: (ops.gather, a["self"], a["index"], a["dim"]),
    "gather": lambda a, out: (ops.gather_elements, a["self"], a["index"], a["dim"]),
    "fill": lambda a, out: (ops.fill, out),
    "zero": lambda a, out: (ops.fill, out),
    "copy": lambda a, out: (
        (ops.copy, a["src"]) if a["src"].dtype is out.dtype else (ops.cast, a["src"], out.dtype)
    ),
    "attention": lambda a, out: (
        ops.attention, a["query"], a["key"], a["value"], a.get("is_causal", False), None, "BNSD"
    ),
}  # fmt: skip


def price(
    runtime: Runtime, name: str, arguments: _Arguments, inputs: list[Spec], outputs: list[Spec]
) -> Solution:
    """Return the cost and the stages of a call of the ATen operator `name`.

    `arguments` has a `Spec` for each tensor on the device, and a number for each on the host.
    """
    name = name.removesuffix("_")
    engines = engines_of(runtime)
    with contextlib.suppress(ArgumentError, LookupError, AttributeError):
        if name in _ELEMENTWISE:
            operands = (
                arguments[each] for each in ("condition", "self", "other") if each in arguments
            )
            operator, *args = getattr(ops, _ELEMENTWISE[name]), *operands
        else:
            operator, *args = _MATCHES[name](arguments, outputs[0])
        solution = engines.solve(operator, plain(args))
        if solution.problem.outputs[0].size == outputs[0].size:
            return solution
    tensors = {"inputs": tuple(inputs)}
    problem = Problem(
        ops.named(name), runtime.chip, tensors, None, tuple(outputs) or (Spec((), DataType.FLOAT),)
    )
    solution = engines.priced(
        problem, _estimate(problem, _multiplications(name, arguments, outputs))
    )
    return solution._replace(cost=replace(solution.cost, basis="estimated"))


def _multiplications(name: str, arguments: _Arguments, outputs: list[Spec]) -> int:
    """Count the multiplications of an operator that runs on the cube. Others have 0."""
    if name.startswith("convolution"):
        is_backward = "grad_output" in arguments
        # Each element of this tensor takes one multiplication with each weight of a filter.
        if arguments["transposed"]:
            tensor = arguments["input"]
        else:
            tensor = arguments["grad_output"] if is_backward else outputs[0]
        filter_size = math.prod(arguments["weight"].shape[1:])
        return int(tensor.size * filter_size * (2 if is_backward else 1))
    if "attention" in name and "query" in arguments:
        matmuls = 5 if "backward" in name else 2
        return int(arguments["query"].size * arguments["key"].shape[-2] * matmuls)
    return 0


def _estimate(problem: Problem, multiplications: int) -> StagePlan:
    """Plan an operator that has no match, and assume that it moves each byte once.

    The cube does its `multiplications`. With none, each element takes a few vector instructions.
    """
    plan = streamed(problem, _ESTIMATED_PASSES, widens=True)
    if not multiplications:
        return plan
    chip = problem.chip
    depth = cube_depth(chip, problem.inputs[0].dtype.stored_bytes)
    cycles = multiplications / chip.cube_block**2 / depth
    cores = min(chip.cube_cores, plan.cores)
    tiles = max(ceil_div(plan.tiles * plan.cores, cores), 1)
    return replace(plan, unit="cube", cores=cores, tiles=tiles, cycles=cycles / cores / tiles)
