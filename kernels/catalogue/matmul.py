"""Matrix multiplication, which runs on the cube cores."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from ...device.chip import Chip
from ...device.dtypes import Array, DataType, Format
from ...device.stages import StagePlan
from ...device.units import ceil_div, round_up
from ..operators.operator import operator
from ..operators.problem import FLOATS, Problem, Spec, Tiling, broadcast

_ACCUMULATOR_BYTES = 4


def _product(problem: Problem) -> Spec:
    a, b = problem["a"], problem["b"]
    if not a.shape or not b.shape:
        raise ValueError("expected two tensors with at least one axis each, found a scalar")
    if a.dtype is not b.dtype:
        raise ValueError(f"expected operands of one dtype, found {a.dtype} and {b.dtype}")
    if a.shape[-1] != (inner := b.shape[-2:][0]):
        raise ValueError(
            f"expected the inner sizes to agree, found {a.shape[-1]} in {a.shape} "
            f"and {inner} in {b.shape}"
        )
    shape = broadcast(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1] + b.shape[1:][-1:]
    for name in ("scale", "bias"):
        if (each := problem.arguments.get(name)) and broadcast(each.shape, shape) != shape:
            raise ValueError(f"expected {name} to broadcast to {shape}, found {each}")
    return Spec(shape, a.dtype)


def cube_depth(chip: Chip, item: int) -> int:
    """How much of the inner axis a cycle covers."""
    return chip.cube_float32_depth if item == 4 else chip.dma_block_bytes // item


@functools.lru_cache(maxsize=4096)
def best_tile(chip: Chip, cores: int, batch: int, m: int, n: int, item: int) -> tuple[int, int]:
    """Of those that fit in L0C, the one with which the slowest core ends first."""
    block, cycle_ns = chip.cube_block, 1000 / chip.clock_mhz

    def ns(tile: tuple[int, int]) -> tuple[float, int]:
        rows, columns = min(tile[0], m), min(tile[1], n)
        tiles = batch * ceil_div(m, tile[0]) * ceil_div(n, tile[1])
        rate = min(chip.cube_load_gb_s, chip.l2_gb_s / max(min(tiles, cores), 1))
        blocks = ceil_div(rows, block) * ceil_div(columns, block)
        each = max(blocks * cycle_ns / cube_depth(chip, item), (rows + columns) * item / rate)
        return ceil_div(tiles, cores) * each, tiles

    sides = [block << doubling for doubling in range(2, 6)]
    fits = chip.l0c_bytes // _ACCUMULATOR_BYTES
    tiles = [(m, n) for m, n in itertools.product(sides, sides) if m * n <= fits]
    return min(tiles or [(block, block)], key=ns)


def _plan(problem: Problem) -> StagePlan:
    chip, tiling, a, b = problem.chip, problem.tiling or Tiling(), problem["a"], problem["b"]
    if tiling.tile:
        raise ValueError("a matmul picks its own tiles: give Tiling only cores and buffers")
    [out], item, block = problem.outputs, a.dtype.stored_bytes, chip.cube_block
    # One matrix serves the whole batch, so its rows tile as one.
    m = math.prod(a.shape[:-1] if len(b.shape) <= 2 else a.shape[-2:-1])
    k, n = a.shape[-1], math.prod(b.shape[1:][-1:])
    batch, cores = out.size // max(m * n, 1), min(chip.cube_cores, tiling.cores or chip.cube_cores)
    rows, columns = best_tile(chip, cores, batch, m, n, item)
    tiles = batch * ceil_div(m, rows) * ceil_div(n, columns)
    rows, columns, cores = min(rows, m), min(columns, n), max(min(cores, tiles), 1)
    # A step loads as much of the inner axis as one of L1's buffers holds.
    deepest = chip.l1_bytes // (tiling.buffers * item * max(rows + columns, 1))
    steps, depth = max(ceil_div(k, max(deepest, 1)), 1), cube_depth(chip, item)
    blocks = ceil_div(rows, block) * ceil_div(columns, block) * round_up(k, depth) / depth
    read_bytes, tile_bytes = (
        sum(spec.nbytes for spec in problem.inputs),
        (rows + columns) * k * item,
    )
    blocked = Format.FRACTAL_NZ in (a.format, b.format) or problem.operator is matmul_nz
    if tile_bytes * math.sqrt(cores) > chip.l2_bytes:  # L2 drops a panel before its next use
        read_bytes = max(read_bytes, tiles * tile_bytes)
    pitches = (max(spec.layout.strides[-2:]) * item for spec in (a, b) if len(spec.shape) > 1)
    rescaled = "scale" in problem.arguments
    return StagePlan(
        unit="cube", cores=cores, tiles=ceil_div(tiles, cores), steps=steps, buffers=tiling.buffers,
        load_bytes=tile_bytes / steps, cycles=blocks / steps,
        store_bytes=rows * columns * out.dtype.stored_bytes,
        read_bytes=read_bytes, written_bytes=out.nbytes,
        workspace_bytes=rescaled * cores * rows * columns * _ACCUMULATOR_BYTES,
        setups=8 * rescaled,
        unaligned=not blocked and any(pitch % min(chip.line_bytes, 128) for pitch in pitches),
    )  # fmt: skip


@operator(_product, _plan)
def matmul(a: Array, b: Array, bias: Array | None = None) -> Any:
    """As `numpy.matmul`, plus `bias`. For a transposed operand, pass its view: `b.T`."""
    return a @ b if bias is None else a @ b + bias


def _batched(problem: Problem) -> Spec:
    if min(len(problem["a"].shape), len(problem["b"].shape)) < 3:
        raise ValueError(f"expected batches of matrices, found {problem['a']} and {problem['b']}")
    return _product(problem)


@operator(_batched, _plan)
def batch_matmul(a: Array, b: Array, bias: Array | None = None) -> Any:
    """A `matmul` of two batches of matrices."""
    return matmul.function(a, b, bias)


@operator(_product, _plan)
def matmul_nz(a: Array, b: Array, bias: Array | None = None) -> Any:
    """A `matmul` of operands that are stored in the cube's own format. Shapes are logical."""
    return matmul.function(a, b, bias)


def _rescaled(problem: Problem) -> Spec:
    shape, dtype = _product(problem).shape, problem["dtype"]
    if problem["a"].dtype is not DataType.INT8 or dtype not in (
        *FLOATS,
        DataType.INT32,
        DataType.INT8,
    ):
        raise ValueError(
            f"expected int8 into a float, int32 or int8, found {problem['a']} into {dtype}"
        )
    if (each := problem["pertoken_scale"]) and broadcast(each.shape, shape[:-1]) != shape[:-1]:
        raise ValueError(f"expected pertoken_scale to broadcast to {shape[:-1]}, found {each}")
    return Spec(shape, dtype)


@operator(_rescaled, _plan)
def quant_matmul(
    a: Array, b: Array, scale: Array, pertoken_scale: Array | None = None,
    bias: Array | None = None, dtype: DataType = DataType.FLOAT16,
) -> Any:  # fmt: skip
    """`a @ b` in int8, times a `scale` for each column and a `pertoken_scale` for each row.

    An integer `bias` is added before the scaling, and a float one after it.
    """
    shift: Any = 0 if bias is None else bias
    before, after = (shift, 0) if np.asarray(shift).dtype.kind == "i" else (0, shift)
    result = a.astype(np.float64) @ b.astype(np.float64)  # exact, and far faster than integers
    result = (result + before) * scale
    result = result if pertoken_scale is None else result * pertoken_scale[..., None]
    result = result + after
    if dtype in FLOATS:
        return result
    return np.clip(np.rint(result), np.iinfo(dtype.stored).min, np.iinfo(dtype.stored).max)
