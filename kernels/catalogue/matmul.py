"""Matrix multiplication, which runs on the cube cores."""

import math
from typing import Any

import numpy as np

from ...device.dtypes import Array, DataType, Format
from ...device.stages import StagePlan
from ...device.units import ceil_div, round_up
from ..definitions.cube_tiles import ACCUMULATOR_BYTES, best_tile, cube_depth
from ..definitions.problem import Problem, Tiling
from ..definitions.spec import FLOATS, Spec, broadcast
from .declare import built_in

_PANELS_FETCHED = {1: 1, 2: 0.7}
"""The share of its panels that a tile fetches from memory when L2 is too small for them, for each
version of a chip's profile. The cores of one wave share the rest."""


def _matmul_rule(problem: Problem) -> Spec:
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


def matmul_plan(problem: Problem) -> StagePlan:
    chip = problem.chip
    tiling = problem.tiling or Tiling()
    a, b = problem["a"], problem["b"]
    if tiling.tile:
        raise ValueError("a matmul picks its own tiles: give Tiling only cores and buffers")
    [out] = problem.outputs
    item_bytes = a.dtype.stored_bytes
    block = chip.cube_block
    # If `b` is one matrix for the whole batch, all the rows of `a` are tiled as one matrix.
    m = math.prod(a.shape[:-1] if len(b.shape) <= 2 else a.shape[-2:-1])
    k, n = a.shape[-1], math.prod(b.shape[1:][-1:])
    batch = out.size // max(m * n, 1)
    cores = min(chip.cube_cores, tiling.cores or chip.cube_cores)
    rows, columns = best_tile(chip, cores, batch, m, n, item_bytes)
    tiles = batch * ceil_div(m, rows) * ceil_div(n, columns)
    rows, columns = min(rows, m), min(columns, n)
    cores = max(min(cores, tiles), 1)
    # A step loads as much of the inner axis as one of L1's buffers holds.
    deepest = chip.l1_bytes // (tiling.buffers * item_bytes * max(rows + columns, 1))
    steps = max(ceil_div(k, max(deepest, 1)), 1)
    depth = cube_depth(chip, item_bytes)
    blocks = ceil_div(rows, block) * ceil_div(columns, block) * round_up(k, depth) / depth
    read_bytes = sum(spec.nbytes for spec in problem.inputs)
    tile_bytes = (rows + columns) * k * item_bytes
    is_nz = Format.FRACTAL_NZ in (a.format, b.format) or problem.operator is matmul_nz
    if tile_bytes * math.sqrt(cores) > chip.l2_bytes:  # L2 evicts a panel before its next use
        read_bytes = max(read_bytes, round(tiles * tile_bytes * _PANELS_FETCHED[chip.version]))
    pitches = (max(spec.layout.strides[-2:]) * item_bytes for spec in (a, b) if len(spec.shape) > 1)
    rescaled = "scale" in problem.arguments
    return StagePlan(
        unit="cube", cores=cores, tiles=ceil_div(tiles, cores), steps=steps, buffers=tiling.buffers,
        load_bytes=tile_bytes / steps, cycles=blocks / steps,
        store_bytes=rows * columns * out.dtype.stored_bytes,
        read_bytes=read_bytes, written_bytes=out.nbytes,
        workspace_bytes=cores * rows * columns * ACCUMULATOR_BYTES if rescaled else 0,
        setups=8 if rescaled else 0,
        unaligned=not is_nz and any(pitch % min(chip.line_bytes, 128) for pitch in pitches),
    )  # fmt: skip


@built_in(_matmul_rule, matmul_plan)
def matmul(a: Array, b: Array, bias: Array | None = None) -> Any:
    """Compute `a @ b + bias`, with the rules of `numpy.matmul` for vectors and batches.

    For a transposed operand, pass its view, such as `b.T`.

    Args:
        a: The left operand, of shape [..., m, k].
        b: The right operand, of shape [..., k, n], with the dtype of `a`.
        bias: A tensor that is added to the product, and broadcasts to its shape.

    Returns:
        The product, of shape [..., m, n], with the dtype of `a`.
    """
    return a @ b if bias is None else a @ b + bias


def _batch_matmul_rule(problem: Problem) -> Spec:
    if min(len(problem["a"].shape), len(problem["b"].shape)) < 3:
        raise ValueError(f"expected batches of matrices, found {problem['a']} and {problem['b']}")
    return _matmul_rule(problem)


@built_in(_batch_matmul_rule, matmul_plan)
def batch_matmul(a: Array, b: Array, bias: Array | None = None) -> Any:
    """Compute the `matmul` of two batches of matrices, each with three axes or more.

    Args:
        a: The left operand, of shape [..., m, k].
        b: The right operand, of shape [..., k, n], with the dtype of `a`.
        bias: A tensor that is added to the product, and broadcasts to its shape.

    Returns:
        The product, of shape [..., m, n], with the dtype of `a`.
    """
    return matmul.function(a, b, bias)


@built_in(_matmul_rule, matmul_plan)
def matmul_nz(a: Array, b: Array, bias: Array | None = None) -> Any:
    """Compute a `matmul`, timed for operands in the cube's own format, FRACTAL_NZ.

    The shapes are the logical ones.

    Args:
        a: The left operand, of shape [..., m, k].
        b: The right operand, of shape [..., k, n], with the dtype of `a`.
        bias: A tensor that is added to the product, and broadcasts to its shape.

    Returns:
        The product, of shape [..., m, n], with the dtype of `a`.
    """
    return matmul.function(a, b, bias)


def _quant_matmul_rule(problem: Problem) -> Spec:
    shape = _matmul_rule(problem).shape
    dtype = problem["dtype"]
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


@built_in(_quant_matmul_rule, matmul_plan)
def quant_matmul(
    a: Array, b: Array, scale: Array, pertoken_scale: Array | None = None,
    bias: Array | None = None, dtype: DataType = DataType.FLOAT16,
) -> Any:  # fmt: skip
    """Compute `a @ b` in int8, and scale the product by column and by row.

    Args:
        a: The left operand, int8 of shape [..., m, k].
        b: The right operand, int8 of shape [..., k, n].
        scale: The factor of each column.
        pertoken_scale: The factor of each row.
        bias: An integer tensor that is added before the scaling, or a float one after it.
        dtype: The dtype of the result: float16, bfloat16, float32, int32 or int8.

    Returns:
        The scaled product, of shape [..., m, n]. An integer result is rounded and saturated.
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
