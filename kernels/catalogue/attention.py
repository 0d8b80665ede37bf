"""Attention, and the rotary embedding that comes before it."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ...device.dtypes import Array, DataType
from ...device.stages import StagePlan
from ...device.units import ceil_div, round_up
from ..definitions.cube_tiles import cube_depth
from ..definitions.problem import Problem, Tiling
from ..definitions.spec import FLOATS, Spec, broadcast, require_floats
from ..definitions.vector_plan import streamed
from .declare import built_in
from .reductions import softmax_of

_QUERIES, _KEYS = 128, 512
"""The rows and columns of one tile of scores."""
_TILE_ROWS = {1: 30, 2: 8}
"""The fixed cost of a tile, in rows of softmax, for each version of a chip's profile."""


def _sizes(problem: Problem, name: str) -> tuple[int, int, int, int]:
    """Return a tensor's batch size, sequence length, number of heads and head width."""
    if len(shape := problem[name].shape) != 4:
        raise ValueError(f"expected {name} to have the axes {problem['layout']}, found {shape}")
    batch, sequence, heads, width = (shape[problem["layout"].index(axis)] for axis in "BSND")
    return batch, sequence, heads, width


def _attention_rule(problem: Problem) -> Spec:
    q, k, v = (_sizes(problem, name) for name in "qkv")
    agree = (q[0], q[3]) == (k[0], k[3]) and k[:3] == v[:3] and k[2] and q[2] % k[2] == 0
    if not agree or len({problem[name].dtype for name in "qkv"}) > 1:
        raise ValueError(
            f"expected {problem['layout']} tensors of one dtype and batch, k as long as v and as "
            f"wide as q, and heads that divide q's; found {', '.join(map(str, problem.inputs))}"
        )
    if problem["causal"] and q[1] > k[1]:
        raise ValueError(f"expected a key for each causal query, found {k[1]} for {q[1]}")
    expect_mask(problem["mask"], q[0], q[2], q[1], k[1])
    return Spec((*problem["q"].shape[:3], v[3]), require_floats(problem["q"]))


def expect_mask(mask: Spec | None, batch: int, heads: int, queries: int, keys: int) -> None:
    if mask:
        *outer, rows, columns = (1,) * (4 - len(mask.shape)) + mask.shape
        outer_fits = len(outer) == 2 and outer[0] in (1, batch) and outer[1] in (1, heads)
        fits = outer_fits and (rows == 1 or rows >= queries) and columns >= keys
        if not fits or not (mask.dtype is DataType.BOOL or mask.dtype in FLOATS):
            expected = [batch, heads, queries, keys]
            raise ValueError(f"expected a bool or float mask that covers {expected}, found {mask}")


def _attention_plan(problem: Problem) -> StagePlan:
    batch, length, heads, width = _sizes(problem, "q")
    _, keys, groups, value_width = _sizes(problem, "v")
    sequences = [(length, keys)] * batch
    read_bytes = sum(spec.nbytes for spec in problem.inputs)
    return attention_plan(problem, sequences, heads, groups, (width, value_width), read_bytes)


def attention_plan(
    problem: Problem, sequences: Sequence[tuple[int, int]], heads: int, groups: int,
    widths: tuple[int, int], read_bytes: int,
) -> StagePlan:  # fmt: skip
    """A cube core takes a block of queries along their keys. Its vector cores do the softmax.

    `sequences` has the queries and the keys of each, and `widths` those of keys and values. The
    plan describes the average tile.
    """
    chip = problem.chip
    tiling = problem.tiling or Tiling()
    item_bytes = problem["q"].dtype.stored_bytes
    tiles = all_queries = all_keys = all_scores = padded_scores = 0
    for length, seen in sequences:
        if length < chip.cube_block:  # in decoding, the heads that share keys go together
            length, count = length * heads // groups, groups
        else:
            count = heads
            seen = min(seen, seen - (length - 2 * _QUERIES) // 2) if problem["causal"] else seen
        count *= ceil_div(length, _QUERIES)
        rows, seen = min(length, _QUERIES), max(seen, 0)
        tiles += count
        all_queries += count * rows
        all_keys += count * seen
        all_scores += count * rows * seen
        padded_scores += count * round_up(rows, chip.cube_block) * seen
    queries, keys = all_queries / max(tiles, 1), all_keys / max(tiles, 1)
    cores = max(min(chip.cube_cores, tiling.cores or chip.cube_cores, tiles), 1)
    steps = max(math.ceil(keys / _KEYS), 1)
    scores = padded_scores / max(tiles, 1) / steps
    cube_cycles = scores * sum(widths) / chip.cube_block**2 / cube_depth(chip, item_bytes)
    softmaxes = all_scores / max(tiles, 1) / steps / _KEYS * chip.cube_cores / chip.vector_cores
    return StagePlan(
        unit="cube", cores=cores, tiles=ceil_div(tiles, cores), steps=steps, buffers=tiling.buffers,
        load_bytes=(queries * widths[0] + keys * sum(widths)) * item_bytes / steps,
        cycles=cube_cycles, store_bytes=queries * widths[1] * item_bytes, setups=32,
        rows=softmaxes + _TILE_ROWS[chip.version] / steps, read_bytes=read_bytes,
        written_bytes=problem.outputs[0].nbytes, workspace_bytes=cores * math.ceil(scores) * 4,
    )  # fmt: skip


def attend(
    q: Array, k: Array, v: Array, *, causal: bool, scale: float | None, mask: Array | None
) -> Array:
    """Compute attention on arrays with the axes BNSD."""
    batch, heads, length, width = q.shape
    _, groups, keys, _ = k.shape
    grouped = q.reshape(batch, groups, heads // groups, length, width)
    scores = (grouped @ k[:, :, None].swapaxes(-1, -2)).reshape(batch, heads, length, keys)
    scores *= max(width, 1) ** -0.5 if scale is None else scale
    if causal:
        scores[..., ~np.tri(length, keys, keys - length, bool)] = -np.inf
    if mask is not None:
        corner = np.atleast_2d(mask)[..., :length, :keys]
        scores = np.where(corner, -np.inf, scores) if mask.dtype == bool else scores + corner
    weights = softmax_of(scores, -1)
    if mask is not None or length > keys:
        weights[(scores == -np.inf).all(-1)] = 0
    mixed = weights.reshape(*grouped.shape[:4], keys) @ v[:, :, None]
    return np.asarray(mixed.reshape(batch, heads, length, v.shape[3]))


@built_in(_attention_rule, _attention_plan)
def attention(
    q: Array, k: Array, v: Array, causal: bool = False, scale: float | None = None,
    layout: Literal["BSND", "BNSD"] = "BSND", mask: Array | None = None,
) -> Any:  # fmt: skip
    """Compute scaled dot-product attention: `softmax(q @ k.T * scale) @ v` for each head.

    Args:
        q: The queries, with four axes in the order of `layout`.
        k: The keys. They may have fewer heads than `q`, each shared by a group of its heads.
        v: The values, with the batch, sequence and heads of `k`.
        causal: If true, the last query sees every key, and each earlier one sees one fewer.
        scale: The factor of the scores. None means `1 / sqrt(width of a head)`.
        layout: The order of the axes: batch (B), sequence (S), heads (N) and head width (D).
        mask: It broadcasts to [batch, heads, queries, keys], and may have more queries and keys. A
            bool that is true hides a key, and a float is added to the score. A query that sees no
            key gives zeros.

    Returns:
        A tensor like `q`, but with the head width of `v`.
    """
    order = (0, 2, 1, 3) if layout == "BSND" else (0, 1, 2, 3)
    q, k, v = (each.transpose(order) for each in (q, k, v))
    return attend(q, k, v, causal=causal, scale=scale, mask=mask).transpose(order)


def _rotary_rule(problem: Problem) -> Spec:
    x, cos, sin = problem.inputs
    require_floats(x, cos, sin)
    if not x.shape or x.shape[-1] % 2 or broadcast(x.shape, cos.shape, sin.shape) != x.shape:
        raise ValueError(
            f"expected x of even width, and angles that broadcast to it; found {x}, {cos}, {sin}"
        )
    return Spec(x.shape, x.dtype)


@built_in(_rotary_rule, lambda problem: streamed(problem, 5, widens=True, setups=2))
def rotary_embedding(x: Array, cos: Array, sin: Array, interleaved: bool = False) -> Any:
    """Rotate pairs of elements on the last axis, as rotary position embedding (RoPE) does.

    Args:
        x: A float tensor whose last axis has an even size.
        cos: The cosine for each element, not for each pair. It broadcasts to `x`.
        sin: The sine for each element, likewise.
        interleaved: If true, neighbours form a pair. Otherwise the two halves are paired.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    half = x.shape[-1] // 2
    first, second = (
        (np.s_[..., ::2], np.s_[..., 1::2])
        if interleaved
        else (np.s_[..., :half], np.s_[..., half:])
    )
    rotated = np.empty_like(x)
    rotated[first], rotated[second] = -x[second], x[first]
    return x * cos + rotated * sin
