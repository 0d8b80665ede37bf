"""A paged KV cache: which of its slots an operator touches, and writing to it.

A cache has the axes [blocks, tokens in a block, heads, width]. A *slot* counts its tokens.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...device.dtypes import Array
from ...device.layout import Shape
from ...device.selection import Coordinates, Selector
from ...device.stages import StagePlan
from ...device.units import ceil_div
from ..definitions.problem import Problem
from ..definitions.spec import INDICES, Spec
from ..definitions.vector_plan import streamed
from .declare import built_in_movement
from .movement import checked_indices


def positions(lengths: Sequence[int]) -> tuple[Array, Array]:
    """For each token of some sequences, return its sequence and its position in that sequence."""
    sizes = np.array(lengths, np.int64)
    sequences = np.repeat(np.arange(len(sizes)), sizes)
    return sequences, np.arange(len(sequences)) - (np.cumsum(sizes) - sizes)[sequences]


def places_in_cache(table: Array, lengths: Sequence[int], shape: Shape) -> tuple[Array, Array]:
    """For each token of some sequences, return its block and its place in that block."""
    sequences, position = positions(lengths)
    blocks = checked_indices(table[sequences, position // shape[1]], shape[0], "blocks")
    return blocks, position % shape[1]


def _named_slots(a: dict[str, Any], shape: Shape) -> Coordinates:
    return dict(enumerate(np.divmod(a["slots"][a["slots"] >= 0], shape[1])))


def _used_entries(a: dict[str, Any], shape: Shape) -> Coordinates:
    block_size = a["key_cache.shape"][1]
    return dict(enumerate(positions([ceil_div(length, block_size) for length in a["lengths"]])))


NAMED_SLOTS = Selector(("slots",), _named_slots)
CACHED_TOKENS = Selector(
    ("block_table", "lengths"),
    lambda a, shape: dict(enumerate(places_in_cache(a["block_table"], a["lengths"], shape))),
)
USED_ENTRIES = Selector(("key_cache.shape", "lengths"), _used_entries)
"""The entries of a block table that the sequences need. The rest may be unwritten."""


def _write_rule(problem: Problem) -> tuple[Spec, Spec]:
    slots = problem["slots"]
    if slots.dtype not in INDICES or len(slots.shape) != 1:
        raise ValueError(f"expected slots to be a vector of int32 or int64, found {slots}")
    for name in ("key", "value"):
        rows, cache = problem[name], problem[f"{name}_cache"]
        fits = len(cache.shape) == 4 and rows.shape == slots.shape + cache.shape[2:]
        if not fits or rows.dtype is not cache.dtype:
            raise ValueError(
                f"expected {name} of [tokens, heads, width], a slot for each token, and a cache of "
                f"[blocks, block size, heads, width] in one dtype; found {rows}, {slots}, {cache}"
            )
    return problem["key_cache"], problem["value_cache"]


def _write_plan(problem: Problem) -> StagePlan:
    moved = problem["key"], problem["value"]
    rows = 2 * problem["slots"].size
    read_bytes = sum(spec.nbytes for spec in (*moved, problem["slots"]))
    only_moved = dataclasses.replace(problem, outputs=moved)
    return streamed(only_moved, 0, rows=rows, bursts=rows, read_bytes=read_bytes, setups=2)


@built_in_movement(
    _write_rule,
    _write_plan,
    selects={"key_cache": NAMED_SLOTS, "value_cache": NAMED_SLOTS},
    updates=("key_cache", "value_cache"),
)
def write_paged_cache(
    key: Array, value: Array, key_cache: Array, value_cache: Array, slots: Array
) -> tuple[Array, Array]:
    """Write the keys and the values of some tokens into a paged cache, in place.

    Args:
        key: The keys, of shape [tokens, heads, width].
        value: The values, likewise.
        key_cache: The cache of keys, of shape [blocks, block size, heads, width].
        value_cache: The cache of values, likewise.
        slots: For each token, its block times the block size, plus its place in the block. A token
            with a negative slot is skipped. A slot beyond the cache fails the task.

    Returns:
        The two caches.
    """
    for rows, cache in ((key, key_cache), (value, value_cache)):
        cache[np.divmod(slots[slots >= 0], cache.shape[1])] = rows[slots >= 0]
    return key_cache, value_cache
