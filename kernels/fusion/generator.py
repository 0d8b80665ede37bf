"""Makes the source of a fused kernel, and the kernel from it."""

import hashlib
import linecache
import math
import re
import textwrap
from typing import Any

import numpy as np

from ...device.chip import Chip
from ...device.errors import ArgumentError
from ...device.layout import Layout, Shape
from ...device.units import ceil_div, round_up
from ...scheduler.api.tensor import Tensor, view_of, with_layout
from ..definitions.cube_tiles import best_tile
from ..library import matmul_tiles
from ..tile.launch import Kernel, kernel
from .chain import Chain
from .editing import GraphNode
from .emitters import Body
from .tiling import access_pattern, first_tile, merge_axes, shrink_tile

_ELEMENTWISE = """\
@kernel
def {name}(core, {parameters}):
{about}
{setup}
    for part in core.tiles({tiles}, 1):
        *at, down, across = np.unravel_index(part.start, {grid})
        rows = slice(down * {height}, min((down + 1) * {height}, {rows}))
        columns = slice(across * {width}, min((across + 1) * {width}, {columns}))
        r, c = rows.stop - rows.start, columns.stop - columns.start
{body}
"""
_AFTER_MATMUL = """\
@kernel(unit="mix")
async def {name}(core, {parameters}):
{about}
    if core.unit == "cube":
        for _ in matmul_tiles(core, a, b, product, {m}, {width}, {k}):
            core.signal("fix", 0)
        return
{setup}
    at, (block, turn) = (), divmod(core.index, {pair})
    # The tiles of this block's cube core, whose rows its vector cores take in turn.
    for tile in range(-(-{tiles} * block // {blocks}), -(-{tiles} * (block + 1) // {blocks})):
        await core.wait_signal(0)
        down, across = divmod(tile, {across})
        bottom = min((down + 1) * {m}, {rows})
        columns = slice(across * {width}, min((across + 1) * {width}, {columns}))
        for top in range(down * {m} + turn * {height}, bottom, {pair} * {height}):
            rows = slice(top, min(top + {height}, bottom))
            r, c = rows.stop - rows.start, columns.stop - columns.start
{body}
"""
_LONGEST_NAME = 60


def generate(
    chip: Chip, title: str, chain: Chain, head: GraphNode | None
) -> tuple[Any, ...] | None:
    """Return the kernel, its blocks and its arguments, or None if no loop suits these tensors.

    `head` is the matmul whose product the chain reads, if that is fused too.
    """
    tensors = list(chain.tensors.items())
    tensors.sort(key=lambda each: each[0].instruction == "store")
    moved = [tensor for _, tensor in tensors] + list(head.outputs if head else ())
    layouts = merge_axes(chain.shape, [view_of(t).layout for t in moved[::-1]], bool(head))[::-1]
    loads = sum(value.instruction == "load" for value, _ in tensors)
    names = [f"in{n}" for n in range(loads)] + [f"out{n}" for n in range(len(tensors) - loads)]
    parameters = {
        value: (n, layout) for (value, _), n, layout in zip(tensors, names, layouts, strict=False)
    }
    arguments = {
        n: with_layout(t, layout)
        for n, t, layout in zip([*names, "product"], moved, layouts, strict=False)
    }
    shape = layouts[0].shape
    patterns = {access_pattern(layout, at < loads) for at, layout in enumerate(layouts)}
    square = "transposed" in patterns
    if head:
        if not (fields := _matmul_fields(chip, head, shape, arguments)):
            return None
        tile = ceil_div(fields["m"], fields["pair"]), fields["width"]
    else:
        tile = first_tile(chip, shape, square, "elements" in patterns)
    while (body := Body(chip, chain.values, parameters, tile)).ub_bytes > chip.ub_bytes:
        smaller = (
            (max(tile[0] // 2, 1), tile[1]) if head else shrink_tile(chip, shape, *tile, square)
        )
        if smaller == tile:
            return None
        tile = smaller
    if not head:
        grid = (*shape[:-2], ceil_div(shape[-2], tile[0]), ceil_div(shape[-1], tile[1]))
        tiles = math.prod(grid)
        fields = {"grid": grid, "tiles": tiles, "blocks": min(tiles, chip.vector_cores)}
    fields |= {"height": tile[0], "width": tile[1], "rows": shape[-2], "columns": shape[-1]}
    name = re.sub(r"\W", "_", f"fused_{title}", flags=re.ASCII)[:_LONGEST_NAME]
    source = (_AFTER_MATMUL if head else _ELEMENTWISE).format(
        name=name,
        parameters=", ".join(arguments),
        about=_indented([f"# {n}: {_described(t)}" for n, t in arguments.items()], 1),
        setup=_indented(body.setup, 1),
        body=_indented([*body.loading, *body.computing, *body.storing], 3 if head else 2),
        **fields,
    )
    return _compiled(name, source), fields["blocks"], *arguments.values()


def _matmul_fields(
    chip: Chip, head: GraphNode, shape: Shape, arguments: dict[str, Tensor]
) -> dict[str, Any]:
    """Return the fields of `_AFTER_MATMUL`, and add the matmul's operands to `arguments`.

    The result is empty if the matmul cannot be fused with this loop.
    """
    a, b = head.inputs
    item_bytes = view_of(a).dtype.stored_bytes
    try:
        arguments |= {"a": a.reshape(-1, a.shape[-1]), "b": b}
    except ArgumentError:
        return {}
    if len(shape) > 2 or not (pair := chip.vector_cores // chip.cube_cores):
        return {}
    m, n = best_tile(chip, chip.cube_cores, 1, *shape, item_bytes)
    m = min(m, round_up(shape[0], chip.cube_block))
    n = min(n, round_up(shape[1], chip.dma_block_bytes))
    deepest = min(chip.l0a_bytes // m, chip.l0b_bytes // n) // (2 * item_bytes)
    if not (k := deepest // chip.cube_block * chip.cube_block):
        return {}
    across = ceil_div(shape[1], n)
    tiles = ceil_div(shape[0], m) * across
    blocks = min(tiles, chip.cube_cores)
    return {
        "m": m,
        "width": n,
        "k": k,
        "pair": pair,
        "across": across,
        "tiles": tiles,
        "blocks": blocks,
    }


def _described(tensor: Tensor) -> str:
    layout: Layout = view_of(tensor).layout
    strides = "" if layout.contiguous else f", strides {layout.strides}"
    return f"{tensor.name!a}, {view_of(tensor).dtype}{list(layout.shape)}{strides}"


def _indented(lines: list[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


def _compiled(name: str, source: str) -> Kernel:
    """Compile a kernel, and keep its source where tracebacks, findings and `inspect` look."""
    file = f"{name}-{hashlib.sha256(source.encode()).hexdigest()[:8]}.generated"
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    scope: dict[str, Any] = {"kernel": kernel, "np": np, "matmul_tiles": matmul_tiles}
    exec(compile(source, file, "exec"), scope)
    made: Kernel = scope[name]
    made.source = source
    return made
