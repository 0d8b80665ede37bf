"""Attention over sequences of different lengths, whose tokens are packed or in a paged cache."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...device.dtypes import Array
from ...device.selection import Selector
from ...device.stages import StagePlan
from ..definitions.problem import Problem
from ..definitions.spec import INDICES, Spec, require_floats, widened
from .attention import attend, attention_plan, expect_mask
from .declare import built_in
from .paged_cache import CACHED_TOKENS, USED_ENTRIES, places_in_cache

Lengths = tuple[int, ...]


def _first_rows(lengths: str, default: str) -> Selector:
    """A packed tensor may end in padding, which is not read."""

    def count(a: dict[str, Any]) -> int:
        is_one_each = a[lengths] is None
        return len(a[default]) if is_one_each else sum(a[lengths])

    return Selector((lengths, default), lambda a, shape: {0: np.arange(count(a))})


_QUERY_ROWS, _KEY_ROWS = _first_rows("query_lengths", "lengths"), _first_rows("lengths", "lengths")


def _query_lengths(lengths: Lengths, given: Lengths | None) -> Lengths:
    return (1,) * len(lengths) if given is None else given


def _rule(problem: Problem, k: Spec, v: Spec, key_axes: int) -> Spec:
    q, lengths = problem["q"], problem["lengths"]
    queries = _query_lengths(lengths, problem["query_lengths"])
    axes_fit = (len(q.shape), len(k.shape)) == (3, key_axes) and k.shape[:-1] == v.shape[:-1]
    fits = axes_fit and q.shape[2] == k.shape[-1] and k.shape[-2] and not q.shape[1] % k.shape[-2]
    if not fits or len({q.dtype, k.dtype, v.dtype}) > 1:
        raise ValueError(
            f"expected q of [tokens, heads, width], and keys and values of {key_axes} axes in its "
            f"dtype, with heads that divide its own; found {q}, {k} and {v}"
        )
    if (
        len(queries) != len(lengths)
        or min((*queries, *lengths, 0)) < 0
        or sum(queries) > q.shape[0]
    ):
        raise ValueError(
            f"expected two lengths from 0 for each sequence, and at most {q.shape[0]} queries; "
            f"found {list(queries)} and {list(lengths)}"
        )
    longest = max(queries, default=0), max(lengths, default=0)
    expect_mask(problem["mask"], len(lengths), q.shape[1], *longest)
    return Spec((*q.shape[:2], v.shape[-1]), require_floats(q))


def _plan(problem: Problem, k: Spec, v: Spec) -> StagePlan:
    lengths, q = problem["lengths"], problem["q"]
    pairs = zip(_query_lengths(lengths, problem["query_lengths"]), lengths, strict=True)
    groups, widths = k.shape[-2], (k.shape[-1], v.shape[-1])
    read_bytes = q.nbytes + sum(lengths) * groups * sum(widths) * q.dtype.stored_bytes
    return attention_plan(problem, list(pairs), q.shape[1], groups, widths, read_bytes)


def _each_sequence(
    q: Array, k: Array, v: Array, query_lengths: Sequence[int], lengths: Sequence[int],
    causal: bool, scale: float | None, mask: Array | None,
) -> Array:  # fmt: skip
    result = widened(np.zeros((*q.shape[:2], v.shape[2]), q.dtype))
    ends = itertools.accumulate(query_lengths), itertools.accumulate(lengths)
    for number, (query_end, key_end) in enumerate(zip(*ends, strict=True)):
        queries = slice(query_end - query_lengths[number], query_end)
        keys = slice(key_end - lengths[number], key_end)
        own_mask = mask
        if mask is not None and mask.ndim == 4 and len(mask) > 1:
            own_mask = mask[number : number + 1]
        operands = (widened(each).swapaxes(0, 1)[None] for each in (q[queries], k[keys], v[keys]))
        result[queries] = attend(*operands, causal=causal, scale=scale, mask=own_mask)[0].swapaxes(
            0, 1
        )
    return result


def _varlen_rule(problem: Problem) -> Spec:
    result = _rule(problem, problem["k"], problem["v"], 3)
    if (total := sum(problem["lengths"])) > problem["k"].shape[0]:
        raise ValueError(f"expected {total} keys, found {problem['k']}")
    return result


@built_in(
    _varlen_rule,
    lambda problem: _plan(problem, problem["k"], problem["v"]),
    selects={"q": _QUERY_ROWS, "k": _KEY_ROWS, "v": _KEY_ROWS},
    timed_as="attention",
)
def varlen_attention(
    q: Array, k: Array, v: Array, lengths: Lengths, query_lengths: Lengths, causal: bool = False,
    scale: float | None = None, mask: Array | None = None,
) -> Any:  # fmt: skip
    """Compute `attention` for each of some sequences that are laid end to end.

    Args:
        q: The queries, of shape [tokens, heads, width].
        k: The keys, likewise. They may have fewer heads, each shared by a group of those of `q`.
        v: The values, with the tokens and heads of `k`.
        lengths: The number of keys in each sequence. These are numbers on the host.
        query_lengths: The number of queries in each sequence.
        causal: If true, a sequence's last query sees all its keys, and each earlier one fewer.
        scale: The factor of the scores. None means `1 / sqrt(width)`.
        mask: As for `attention`. Each sequence takes the top left corner.

    Returns:
        A tensor like `q`, but with the width of `v`. Rows after the last sequence are zero.
    """
    return _each_sequence(q, k, v, query_lengths, lengths, causal, scale, mask)


def _paged_rule(problem: Problem) -> Spec:
    cache, table, lengths = problem["key_cache"], problem["block_table"], problem["lengths"]
    result = _rule(problem, cache, problem["value_cache"], 4)
    is_table = table.dtype in INDICES and len(table.shape) == 2 and table.shape[0] >= len(lengths)
    if not is_table or max(lengths, default=0) > table.shape[1] * cache.shape[1]:
        raise ValueError(
            f"expected an integer block_table with room for the lengths {list(lengths)}, in blocks "
            f"of {cache.shape[1]}; found {table}"
        )
    return result


@built_in(
    _paged_rule,
    lambda problem: _plan(problem, problem["key_cache"], problem["value_cache"]),
    selects={
        "q": _QUERY_ROWS,
        "key_cache": CACHED_TOKENS,
        "value_cache": CACHED_TOKENS,
        "block_table": USED_ENTRIES,
    },
    timed_as="attention",
)
def paged_attention(
    q: Array, key_cache: Array, value_cache: Array, block_table: Array, lengths: Lengths,
    query_lengths: Lengths | None = None, causal: bool = True, scale: float | None = None,
    mask: Array | None = None,
) -> Any:  # fmt: skip
    """Compute `attention` for sequences whose keys and values are in a paged cache.

    Args:
        q: The queries of all the sequences, of shape [tokens, heads, width].
        key_cache: The keys, of shape [blocks, block size, heads, width]. It may have fewer heads.
        value_cache: The values, likewise.
        block_table: A row for each sequence, which names its blocks in order.
        lengths: The number of cached tokens in each sequence. As on the chip, these are numbers on
            the host, so a graph needs an update when they change.
        query_lengths: The number of queries in each sequence. None means one each, as in decoding.
        causal: If true, a sequence's last query sees all its keys, and each earlier one fewer.
        scale: The factor of the scores. None means `1 / sqrt(width)`.
        mask: As for `attention`. Each sequence takes the top left corner.

    Returns:
        A tensor like `q`, but with the width of the values. Rows after the last sequence are zero.
    """
    places = places_in_cache(block_table, lengths, key_cache.shape)
    queries = _query_lengths(lengths, query_lengths)
    return _each_sequence(
        q, key_cache[places], value_cache[places], queries, lengths, causal, scale, mask
    )
