"""The vendor's kernels that npuloop can time, but that are not among `npuloop.ops`.

A real profile or the torch front end gives their inputs and outputs. Nothing here computes values.
Kernels of one `family` share their fitted factors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from ...device.chip import Chip
from ...device.stages import StagePlan
from ...device.units import ceil_div, round_up
from ..definitions.cube_tiles import cube_depth
from ..definitions.problem import BaseOperator, Definition, Planner, Problem
from ..definitions.spec import Spec
from ..definitions.vector_plan import axis_plan, streamed
from .attention import attention_plan

_MOST_OPERANDS = 8
"""A kernel with more tensors than this works through lists of them, one after another."""
_NARROWEST_FILTERS = 128
"""With fewer filters, the cube waits for the rows of the image to be laid out."""
_ATTENTION_GRAD_WORK = 2.5
"""The backward pass multiplies five pairs of matrices, and the forward pass two."""

TIMED: dict[str, BaseOperator] = {}
"""The kernels by name. Like the catalogue of operators, it is filled once, on import."""


class _TimedDefinition(Definition):
    is_only_timed = True


def _timed(family: str) -> Callable[[Planner], Planner]:
    def declare(plan: Planner) -> Planner:
        definition = _TimedDefinition(
            plan, lambda p: p.outputs, plan, built_in=True, timed_as=family
        )
        TIMED[plan.__name__] = BaseOperator(definition)
        return plan

    return declare


def timed_problem(
    name: str, chip: Chip, inputs: Sequence[Spec], outputs: Sequence[Spec], **attributes: Any
) -> Problem:
    return Problem(TIMED[name], chip, {"inputs": tuple(inputs), **attributes}, None, tuple(outputs))


def _with(problem: Problem, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Problem:
    return Problem(problem.operator, problem.chip, {"inputs": tuple(inputs)}, None, tuple(outputs))


def _joined(problem: Problem) -> Problem:
    """Describe lists of tensors as a few long ones, which move the same bytes."""
    if len(problem.inputs) + len(problem.outputs) <= _MOST_OPERANDS:
        return problem
    dtype = max((*problem.inputs, *problem.outputs), key=lambda spec: spec.nbytes).dtype
    read, written = (sum(s.nbytes for s in side) for side in (problem.inputs, problem.outputs))
    operands = min(max(round(read / max(written, 1)), 1), _MOST_OPERANDS)
    source = Spec((read // operands // dtype.stored_bytes,), dtype)
    return _with(problem, [source] * operands, [Spec((written // dtype.stored_bytes,), dtype)])


@_timed("estimate")
def estimate(problem: Problem) -> StagePlan:
    """Any other kernel is taken to move each byte once, with a few instructions for each element.

    If it has `multiplications`, the cube does those.
    """
    plan = streamed(_joined(problem), 4, widens=True, setups=12)
    if not (multiplications := problem.arguments.get("multiplications")):
        return plan
    chip = problem.chip
    cycles = multiplications / chip.cube_block**2
    cycles /= cube_depth(chip, problem.inputs[0].dtype.stored_bytes)
    return _on_cube(plan, min(chip.cube_cores, plan.cores), cycles)


def _on_cube(plan: StagePlan, cores: int, cycles: float) -> StagePlan:
    """Move a plan's traffic to some cube cores, which compute for these cycles in all."""
    tiles = max(ceil_div(plan.tiles * plan.cores, cores), 1)
    return replace(plan, unit="cube", cores=cores, tiles=tiles, cycles=cycles / cores / tiles)


@_timed("attention")
def attention_grad(problem: Problem) -> StagePlan:
    """It takes the arguments of `attention_plan`."""
    read_bytes = sum(spec.nbytes for spec in problem.inputs)
    forward = Problem(
        problem.operator, problem.chip, {"q": problem.inputs[0], "causal": problem["causal"]}
    )
    forward.outputs = problem.outputs
    heads, groups = problem["heads"], problem["groups"]
    plan = attention_plan(
        forward, problem["sequences"], heads, groups, problem["widths"], read_bytes
    )
    return replace(
        plan,
        cycles=plan.cycles * _ATTENTION_GRAD_WORK,
        rows=plan.rows * _ATTENTION_GRAD_WORK,
        load_bytes=plan.load_bytes * 2,
        written_bytes=sum(spec.nbytes for spec in problem.outputs),
    )


@_timed("norm_grad")
def norm_grad(problem: Problem) -> StagePlan:
    """The gradient of a layer norm or an RMS norm reduces each row twice, and then all the rows."""
    x = max(problem.inputs, key=lambda spec: spec.size)
    ordered = _with(problem, sorted(problem.inputs, key=lambda spec: -spec.size), problem.outputs)
    return axis_plan(ordered, 24, math.prod(x.shape[-1:]), 1, setups=32)


@_timed("softmax")
def softmax_grad(problem: Problem) -> StagePlan:
    return axis_plan(problem, 6, math.prod(problem.inputs[0].shape[-1:]), 1)


@_timed("activation_grad")
def activation_grad(problem: Problem) -> StagePlan:
    """The gradient of a smooth activation computes that again, and then its slope."""
    return streamed(problem, 16, widens=True, setups=2)


@_timed("add")
def elementwise(problem: Problem) -> StagePlan:
    """One or two instructions for each element, as for a ReLU's gradient or a dropout's mask."""
    return streamed(problem, 2, widens=True, setups=6)


@_timed("foreach")
def foreach(problem: Problem) -> StagePlan:
    return streamed(_joined(problem), 2, widens=True, setups=len(problem.outputs))


@_timed("optimizer")
def optimizer(problem: Problem) -> StagePlan:
    return streamed(_joined(problem), 16, widens=True, setups=8)


@_timed("slice")
def slice(problem: Problem) -> StagePlan:
    """It reads only what it writes, row by row."""
    written = sum(spec.nbytes for spec in problem.outputs)
    out = problem.outputs[0]
    rows = out.size / max(math.prod(out.shape[-1:]), 1)
    is_short = written < rows * problem.chip.request_bytes
    return streamed(problem, 0, bursts=rows if is_short else 0, read_bytes=written, setups=4)


@_timed("gather")
def scatter(problem: Problem) -> StagePlan:
    """It writes only the rows of its updates, which are the largest input but for the target."""
    target = problem.outputs[0]
    others = [spec for spec in problem.inputs if spec.shape != target.shape] or problem.inputs
    updates = max(others, key=lambda spec: spec.nbytes)
    rows = updates.size / max(math.prod(updates.shape[-1:]), 1)
    return streamed(_with(problem, [updates] * 2, [updates]), 2, rows=rows, setups=4)


@_timed("format")
def format_conversion(problem: Problem) -> StagePlan:
    """TransData transposes blocks in UB. Filters, whose rows are a few elements, are slowest."""
    size = max(spec.size for spec in (*problem.inputs, *problem.outputs))
    if problem.arguments.get("of_filters"):
        return streamed(problem, 8, rows=size / problem.chip.cube_block, setups=4)
    return streamed(problem, 8, setups=12)


@_timed("pool")
def pool(problem: Problem) -> StagePlan:
    """A core takes a row of 16 channels, and passes over it for each place of `window`."""
    chip = problem.chip
    small = min((*problem.inputs[:2], problem.outputs[0]), key=lambda spec: spec.size)
    large = max((problem.inputs[0], problem.outputs[0]), key=lambda spec: spec.size)
    rows = small.size / max(problem["width"] * chip.cube_block, 1)
    passes = 3 * problem["window"] * small.size / max(large.size, 1)
    item_bytes = large.dtype.stored_bytes
    return streamed(problem, passes, rows=rows * problem["window"] * item_bytes / 1.5, setups=64)


@_timed("convolution")
def convolution(problem: Problem) -> StagePlan:
    """A convolution, or either gradient, multiplies `positions` x `depth` by `depth` x `filters`.

    Cores share out whole images. float32 runs as HF32, which torch_npu allows by default.
    """
    chip = problem.chip
    block = chip.cube_block
    item_bytes = problem.inputs[0].dtype.stored_bytes
    filters = max(round_up(problem["filters"], block), _NARROWEST_FILTERS)
    cycles = problem["positions"] * problem["depth"] * filters / block**2
    cycles /= chip.dma_block_bytes // min(item_bytes, 4)
    batch = max(problem["batch"], 1)
    cores = ceil_div(batch, ceil_div(batch, chip.cube_cores)) if batch > 8 else chip.cube_cores
    return _on_cube(streamed(problem, 0, setups=8), cores, cycles)
