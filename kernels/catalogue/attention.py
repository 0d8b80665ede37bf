"""Attention, and the rotary embedding that comes before it."""

import math
from typing import Any, Literal

import numpy as np

from ...device.dtypes import Array
from ...device.stages import StagePlan
from ...device.units import ceil_div, round_up
from ..operators.operator import operator
from ..operators.problem import Problem, Spec, Tiling, broadcast, floats
from ..operators.vector_plan import streamed
from .matmul import cube_depth
from .reductions import softmax_of

_QUERIES, _KEYS = 128, 512
"""A tile of scores."""
_TILE_ROWS = 30
"""The fixed cost of a tile, in rows of softmax."""


def _sizes(problem: Problem, name: str) -> tuple[int, int, int, int]:
    """The batch, the sequence, the heads and their width."""
    if len(shape := problem[name].shape) != 4:
        raise ValueError(f"expected {name} to have the axes {problem['layout']}, found {shape}")
    batch, sequence, heads, width = (shape[problem["layout"].index(axis)] for axis in "BSND")
    return batch, sequence, heads, width


def _attended(problem: Problem) -> Spec:
    q, k, v = (_sizes(problem, name) for name in "qkv")
    agree = (q[0], q[3]) == (k[0], k[3]) and k[:3] == v[:3] and k[2] and q[2] % k[2] == 0
    if not agree or len({spec.dtype for spec in problem.inputs}) > 1:
        raise ValueError(
            f"expected {problem['layout']} tensors of one dtype and batch, k as long as v and as "
            f"wide as q, and heads that divide q's; found {', '.join(map(str, problem.inputs))}"
        )
    if problem["causal"] and q[1] > k[1]:
        raise ValueError(f"expected a key for each causal query, found {k[1]} for {q[1]}")
    return Spec((*problem["q"].shape[:3], v[3]), floats(problem["q"]))


def _plan(problem: Problem) -> StagePlan:
    """A cube core takes a block of queries along their keys. Its vector cores do the softmax."""
    chip, tiling, item = problem.chip, problem.tiling or Tiling(), problem["q"].dtype.stored_bytes
    (batch, length, heads, width), (_, keys, groups, _) = _sizes(problem, "q"), _sizes(problem, "k")
    if length < chip.cube_block:  # in decoding, the heads that share keys go together
        length, heads = length * heads // groups, groups
    elif problem["causal"]:
        keys = min(keys, keys - (length - 2 * _QUERIES) // 2)
    tiles, queries = batch * heads * ceil_div(length, _QUERIES), min(length, _QUERIES)
    cores = max(min(chip.cube_cores, tiling.cores or chip.cube_cores, tiles), 1)
    steps, widths = max(ceil_div(keys, _KEYS), 1), width + problem["v"].shape[3]
    scores = round_up(queries, chip.cube_block) * keys / steps
    on_cube = scores * widths / chip.cube_block**2 / cube_depth(chip, item)
    softmaxes = queries * keys / steps / _KEYS * chip.cube_cores / chip.vector_cores
    return StagePlan(
        unit="cube", cores=cores, tiles=ceil_div(tiles, cores), steps=steps, buffers=tiling.buffers,
        load_bytes=(queries * width + keys * widths) * item / steps,
        cycles=on_cube,
        store_bytes=queries * (widths - width) * item, setups=32,
        rows=softmaxes + _TILE_ROWS / steps,
        read_bytes=sum(spec.nbytes for spec in problem.inputs),
        written_bytes=problem.outputs[0].nbytes, workspace_bytes=cores * math.ceil(scores) * 4,
    )  # fmt: skip


@operator(_attended, _plan)
def attention(
    q: Array, k: Array, v: Array, causal: bool = False, scale: float | None = None,
    layout: Literal["BSND", "BNSD"] = "BSND",
) -> Any:  # fmt: skip
    """Batch, sequence, heads and width. `k` and `v` may have fewer heads, which groups share.

    If it is `causal`, the last query sees every key, and each earlier one sees one fewer.
    """
    order = (0, 2, 1, 3) if layout == "BSND" else (0, 1, 2, 3)
    q, k, v = (each.transpose(order) for each in (q, k, v))
    (batch, heads, length, width), (_, groups, keys, _) = q.shape, k.shape
    grouped = q.reshape(batch, groups, heads // groups, length, width)
    scores = grouped @ k[:, :, None].swapaxes(-1, -2)
    scores *= max(width, 1) ** -0.5 if scale is None else scale
    if causal:
        scores[..., ~np.tri(length, keys, keys - length, bool)] = -np.inf
    mixed = softmax_of(scores, -1) @ v[:, :, None]
    return mixed.reshape(batch, heads, length, v.shape[3]).transpose(order)


def _rotated(problem: Problem) -> Spec:
    x, cos, sin = problem.inputs
    floats(x, cos, sin)
    if not x.shape or x.shape[-1] % 2 or broadcast(x.shape, cos.shape, sin.shape) != x.shape:
        raise ValueError(
            f"expected x of even width, and angles that broadcast to it; found {x}, {cos}, {sin}"
        )
    return Spec(x.shape, x.dtype)


@operator(_rotated, lambda problem: streamed(problem, 5, widens=True, setups=2))
def rotary_embedding(x: Array, cos: Array, sin: Array, interleaved: bool = False) -> Any:
    """Turns pairs on the last axis: its halves, or neighbours. `cos` and `sin` are full width."""
    half = x.shape[-1] // 2
    first, second = (
        (np.s_[..., ::2], np.s_[..., 1::2])
        if interleaved
        else (np.s_[..., :half], np.s_[..., half:])
    )
    turned = np.empty_like(x)
    turned[first], turned[second] = -x[second], x[first]
    return x * cos + turned * sin
