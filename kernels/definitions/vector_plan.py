"""The stage plan of an operator that streams tiles through the vector cores."""

import math

from ...device.dtypes import DataType
from ...device.stages import StagePlan
from ...device.units import ceil_div, show_bytes
from .problem import Problem, Tiling
from .spec import HALVES, Spec

_TRANSPOSING_PASSES = 16
"""The extra instructions on each element of a tensor that has no contiguous rows."""


def vector_plan(
    problem: Problem, passes: float, *, axis: int | None = None, widens: bool = True
) -> StagePlan:
    """Make the stage plan of an operator that streams its tensors through the vector cores.

    Args:
        problem: The call, as the operator's `plan` function receives it.
        passes: How many one-cycle vector instructions the operator applies to each element.
        axis: An axis of the first input, if the operator needs whole lines along it, as softmax
            does. None lets the cores divide the elements freely.
        widens: Whether half precision is cast to float32 and back, which adds instructions.

    Returns:
        The plan, which follows the problem's `tiling` if it has one.

    Raises:
        ValueError: The input has no such axis, or the tile of the `tiling` does not fit in UB.
    """
    if axis is None:
        return streamed(problem, passes, widens=widens)
    x = problem.inputs[0]
    axis = problem.axis(axis, x)
    return axis_plan(problem, passes, x.shape[axis], math.prod(x.shape[axis + 1 :]), widens=widens)


def axis_plan(
    problem: Problem, passes: float, length: int, inner: int, *, widens: bool = True,
    setups: float = 0, splits: bool = False,
) -> StagePlan:  # fmt: skip
    """Plan an operator that works along lines of `length` elements, which are `inner` apart.

    If `splits` is true, several cores can share one line.
    """
    x = problem.inputs[0]
    chip = problem.chip
    if inner > 1:  # a tile is a strip, one vector wide, of neighbouring lines
        strip = min(inner, chip.vector_bytes // 4)
        shared = splits or x.size < length * strip * chip.vector_cores
        return streamed(
            problem, passes, widens=widens, grain=1 if shared else length * strip,
            unaligned=not _is_block_aligned(problem, inner, x), setups=setups + 1,
            bursts=0 if splits or strip == inner else x.size / strip,  # whole rows need none
        )  # fmt: skip
    lines = x.size // max(length, 1)
    shared = splits and lines < chip.vector_cores and x.nbytes > chip.core_share_bytes * lines
    return streamed(
        problem, passes, widens=widens, grain=1 if shared else length,
        setups=setups,
        rows=min(lines, x.nbytes / chip.dma_block_bytes),  # lines that share a block go together
        unaligned=not _is_block_aligned(problem, length, x),
        workspace_bytes=lines * chip.vector_cores * chip.dma_block_bytes if shared else 0,
    )  # fmt: skip


def streamed(
    problem: Problem, passes: float, *, widens: bool = False, grain: int = 1, rows: float = 0,
    bursts: float = 0, emulated: float = 0, unaligned: bool = False, setups: float = 0,
    read_bytes: int | None = None, workspace_bytes: int = 0,
) -> StagePlan:  # fmt: skip
    """Plan an operator whose cores each take a multiple of `grain` elements.

    `rows`, `bursts` and `emulated` are those of `StagePlan`, but counted over the whole operator.
    Give `read_bytes` for an operator that does not stream the whole of its inputs.
    """
    chip = problem.chip
    tiling = problem.tiling or Tiling()
    inputs = problem.inputs
    streaming = problem.outputs if read_bytes is not None else (*inputs, *problem.outputs)
    size = max(spec.size for spec in streaming)
    casts = sum(spec.dtype in HALVES for spec in streaming) if widens else 0
    item_bytes = max(spec.dtype.stored_bytes for spec in streaming)
    scattered = 0
    for spec in streaming:
        if (row := spec.layout.row) == 1 < spec.size:
            passes += _TRANSPOSING_PASSES
            if 1 not in spec.layout.strides:
                scattered += spec.size
        elif row < spec.size and row * spec.dtype.stored_bytes < chip.request_bytes:
            bursts += spec.size / row

    grains = ceil_div(size, max(grain, 1))
    cores = min(chip.vector_cores, tiling.cores or chip.vector_cores, grains)
    cores = max(min(cores, ceil_div(size * item_bytes, chip.core_share_bytes)), 1)
    share = min(ceil_div(grains, cores) * grain, size)
    # Each operand has its buffers, and a float32 scratch tile if it is cast.
    ub_bytes = sum(tiling.buffers * spec.dtype.stored_bytes for spec in streaming) + 4 * casts
    tiles = ceil_div(share, _tile_elements(problem, tiling, ub_bytes))
    part = share / max(tiles * size, 1)  # one tile, as a fraction of the whole
    vectors = math.ceil(size * part * (4 if casts else min(item_bytes, 4)) / chip.vector_bytes)
    conflict_cycles = vectors if len(inputs) == 2 else 0  # two sources meet in a UB bank group
    read_bytes = sum(spec.nbytes for spec in inputs) if read_bytes is None else read_bytes
    written_bytes = sum(spec.nbytes for spec in problem.outputs)
    return StagePlan(
        unit="vector", cores=cores, tiles=tiles, buffers=tiling.buffers,
        load_bytes=read_bytes * part, store_bytes=written_bytes * part,
        cycles=(passes + casts) * (vectors + chip.vector_start_cycles) + conflict_cycles,
        read_bytes=read_bytes, written_bytes=written_bytes, workspace_bytes=workspace_bytes,
        setups=setups, rows=rows * part, bursts=bursts * part, emulated=emulated * part,
        scattered=scattered * part, unaligned=unaligned,
    )  # fmt: skip


def is_int64(spec: Spec) -> bool:
    return spec.dtype is DataType.INT64


def _is_block_aligned(problem: Problem, row: int, spec: Spec) -> bool:
    return row * spec.dtype.stored_bytes % problem.chip.dma_block_bytes == 0


def _tile_elements(problem: Problem, tiling: Tiling, ub_bytes_per_element: int) -> int:
    fits = max(problem.chip.ub_bytes // ub_bytes_per_element, 1)
    tile = tiling.tile or fits
    if tile > fits:
        raise ValueError(
            f"{tiling} needs {show_bytes(tile * ub_bytes_per_element)} of UB, but a core "
            f"has {show_bytes(problem.chip.ub_bytes)}; the largest tile that fits is {fits}"
        )
    return tile
