"""The cost of an ATen operator: that of the matching npuloop operator, or else an estimate."""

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
from ....scheduler.host.runtime import Runtime
from .records import Arguments, NativeCall, Record

_ESTIMATED_PASSES = 4
"""How many vector instructions an estimate assumes for each element."""


def price(
    runtime: Runtime, name: str, record: Record, arguments: Arguments, inputs: list[Spec],
    outputs: list[Spec],
) -> Solution:  # fmt: skip
    """Return the cost and the stages of a call of the ATen operator `name`.

    `arguments` has a `Spec` for each tensor on the device, and a number for each on the host.
    """
    outputs = outputs or [Spec((), DataType.FLOAT)]
    call = record.native(arguments, outputs[0]) if record.native else None
    solution = _solve(runtime, call) if call else None
    if solution and (
        record.is_always_native or solution.problem.outputs[0].size == outputs[0].size
    ):
        return solution
    operator = ops.named(name.removesuffix("_"))
    problem = Problem(operator, runtime.chip, {"inputs": tuple(inputs)}, None, tuple(outputs))
    if record.us:
        return engines_of(runtime).priced(problem, record.us(arguments))
    multiplications = record.multiplications(arguments, outputs[0]) if record.multiplications else 0
    solution = engines_of(runtime).priced(problem, _estimate(problem, multiplications))
    return solution._replace(cost=replace(solution.cost, basis="estimated"))


def _solve(runtime: Runtime, call: NativeCall) -> Solution | None:
    """Return None if our operator refuses these types or shapes, which torch's accepts."""
    operator, *args = call
    try:
        return engines_of(runtime).solve(operator, plain(args))
    except ArgumentError:
        return None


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
