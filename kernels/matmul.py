"""Matrix multiplication, which runs on the cube cores."""

import itertools
import math

import numpy as np

from ..device.layout import Shape
from ..device.stages import Pipeline, StagePlan, memory_traffic
from ..device.units import ceil_div, round_up
from ..scheduler.stream import Stream
from ..scheduler.tensor import Tensor
from .elementwise import broadcast
from .operator import Operator, Problem, Tiling, item_bytes

_ACCUMULATOR_BYTES = 4


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    out: Tensor | None = None,
    stream: Stream | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """As `numpy.matmul`: leading axes broadcast, and a vector counts as one row or one column."""
    return _MATMUL.launch((a, b), (), out, stream, tiling)


def _shape(*shapes: Shape) -> Shape:
    if len(shapes) < 2 or not all(shapes):
        raise ValueError("expected two tensors with at least one axis each, found a scalar")
    a, b = shapes
    if a[-1] != (inner := b[-2:][0]):
        raise ValueError(
            f"expected the inner sizes to agree, found {a[-1]} in {a} and {inner} in {b}"
        )
    return broadcast(a[:-2], b[:-2]) + a[-2:-1] + b[1:][-1:]


def _plan(problem: Problem, shape: Shape) -> StagePlan:
    """The fastest of the tile shapes that fit in a core."""
    chip = problem.chip
    if problem.tiling.tile:
        raise ValueError("a matmul picks its own tiles: give Tiling only cores and buffers")
    elements = chip.l0c_bytes // _ACCUMULATOR_BYTES
    sides = [chip.cube_block << doubling for doubling in range(6)]
    tiles = [(m, n) for m, n in itertools.product(sides, sides) if m * n <= elements]
    plans = [_tiled(problem, shape, *tile) for tile in tiles or [(sides[0], sides[0])]]
    return min(plans, key=lambda plan: Pipeline(chip, plan).cost.ns)


def _tiled(problem: Problem, shape: Shape, tile_m: int, tile_n: int) -> StagePlan:
    chip, tiling, item, block = (
        problem.chip,
        problem.tiling,
        item_bytes(problem),
        problem.chip.cube_block,
    )
    a, b = problem.shapes
    m, k, n = math.prod(a[-2:-1]), a[-1], math.prod(b[1:][-1:])
    if len(b) <= 2:  # one matrix serves the whole batch, so its rows tile as one
        m = math.prod(a[:-1])
    batch = math.prod(shape) // max(m * n, 1)
    tile_m, tile_n = min(tile_m, m), min(tile_n, n)
    tiles = batch and batch * ceil_div(m, tile_m) * ceil_div(n, tile_n)
    cores = max(min(chip.cube_cores, tiling.cores or chip.cube_cores, tiles), 1)
    # A step loads as much of the inner axis as one of L1's buffers holds.
    deepest = chip.l1_bytes // (tiling.buffers * item * max(tile_m + tile_n, 1))
    steps = max(ceil_div(k, max(deepest, 1)), 1)
    depth = chip.cube_float32_depth if item == 4 else block
    blocks = ceil_div(tile_m, block) * ceil_div(tile_n, block) * round_up(k, depth) / depth
    read_bytes = (math.prod(a) + math.prod(b)) * item
    return StagePlan(
        unit="cube",
        cores=cores,
        tiles=ceil_div(tiles, cores),
        steps=steps,
        load_bytes=(tile_m + tile_n) * k * item / steps,
        cycles=blocks / steps / chip.cube_efficiency,
        store_bytes=tile_m * tile_n * item,
        buffers=tiling.buffers,
        memory_bytes=memory_traffic(chip, read_bytes, math.prod(shape) * item),
    )


_MATMUL = Operator("matmul", _shape, np.matmul, _plan)
