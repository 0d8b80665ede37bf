"""Element-wise operators, which run on the vector cores."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from ..device.dtypes import Array, DataType
from ..device.errors import ArgumentError, Code
from ..device.layout import Shape
from ..device.stages import StagePlan, memory_traffic
from ..device.units import ceil_div, show_bytes
from ..scheduler.stream import Stream
from ..scheduler.tensor import Tensor
from .operator import Operand, Operator, Problem, Tiling, item_bytes, scalar


def add(
    x: Operand,
    y: Operand,
    *,
    alpha: float = 1,
    out: Tensor | None = None,
    stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """`x + alpha * y`, with broadcasting."""
    return _ADD.launch((x, y), (float(scalar(alpha, "ops.add alpha")),), out, stream, tiling)


def mul(
    x: Operand,
    y: Operand,
    *,
    out: Tensor | None = None,
    stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """`x * y`, with broadcasting."""
    return _MUL.launch((x, y), (), out, stream, tiling)


def gelu(
    x: Tensor,
    *,
    approximate: Literal["none", "tanh"] = "none",
    out: Tensor | None = None,
    stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """`x` times the normal distribution function of `x`, or its usual approximation by tanh."""
    if approximate not in ("none", "tanh"):
        raise ArgumentError(
            f"ops.gelu: expected approximate to be 'none' or 'tanh', found {approximate!r}",
            Code.OPERATOR_PARAM_INVALID,
        )
    return _GELU.launch((x,), (approximate,), out, stream, tiling)


def _gelu(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        below: Array = 0.5 + 0.5 * np.tanh(x * (1 + 0.044715 * x * x) * math.sqrt(2 / math.pi))
        return x * below
    # numpy has no erf. This is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7.
    t = 1 / (1 + np.abs(x) * (0.3275911 / math.sqrt(2)))
    series = t * 1.061405429
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series += coefficient
        series *= t
    tail = series * np.exp(x * x * -0.5) * 0.5
    result: Array = x * (tail + (x > 0) * (1 - 2 * tail))
    return result


def broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        found = " and ".join(map(str, shapes))
        raise ValueError(f"expected shapes that broadcast together, found {found}") from None


def _on_vector_cores(
    instructions: Callable[[Problem], float], in_float32: bool = False
) -> Callable[[Problem, Shape], StagePlan]:
    """`instructions` counts the operator's one-cycle passes over each vector."""

    def plan(problem: Problem, shape: Shape) -> StagePlan:
        chip, tiling, item = problem.chip, problem.tiling, item_bytes(problem)
        size, operands = math.prod(shape), len(problem.shapes) + 1
        cast = item < 4 and (
            in_float32 or (problem.dtype is DataType.BF16 and not chip.vector_has_bfloat16)
        )
        passes = instructions(problem) + operands * cast
        conflicts = len(problem.shapes) == 2  # two sources meet in a bank group
        cores = min(chip.vector_cores, tiling.cores or chip.vector_cores)
        cores = min(cores, max(ceil_div(size * item, chip.core_share_bytes), 1))
        # Each operand has its buffers, and a float32 scratch tile if it is cast.
        share, ub_bytes = ceil_div(size, cores), operands * (tiling.buffers * item + 4 * cast)
        tiles = ceil_div(share, _tile(problem, ub_bytes))
        tile = share / max(tiles, 1)
        read_bytes = sum(map(math.prod, problem.shapes)) * item
        vectors = math.ceil(tile * (4 if cast else item) / chip.vector_bytes)
        return StagePlan(
            unit="vector",
            cores=cores,
            tiles=tiles,
            load_bytes=read_bytes / max(cores * tiles, 1),
            cycles=passes * (vectors + chip.vector_start_cycles) + conflicts * vectors,
            store_bytes=tile * item,
            buffers=tiling.buffers,
            memory_bytes=memory_traffic(chip, read_bytes, size * item),
        )

    return plan


def _tile(problem: Problem, ub_bytes_per_element: int) -> int:
    fits = problem.chip.ub_bytes // ub_bytes_per_element
    tile = problem.tiling.tile or max(fits, 1)
    if tile > fits:
        raise ValueError(
            f"{problem.tiling} needs {show_bytes(tile * ub_bytes_per_element)} of UB, but a core "
            f"has {show_bytes(problem.chip.ub_bytes)}; the largest tile that fits is {fits}"
        )
    return tile


_ADD = Operator(
    "add",
    broadcast,
    lambda x, y, alpha: x + (y if alpha == 1 else alpha * y),
    _on_vector_cores(lambda problem: 1 if problem.attributes == (1,) else 2),
)
_MUL = Operator("mul", broadcast, np.multiply, _on_vector_cores(lambda problem: 1))
_GELU = Operator(
    "gelu",
    broadcast,
    _gelu,
    _on_vector_cores(lambda problem: problem.chip.gelu_cycles, in_float32=True),
)
