"""The kernels behind all the vendor's attention calls.

A tensor of tokens is *padded*, with the axes [sequences, tokens, heads, width], or *packed*, with
the sequences end to end on one axis. With a block table, keys and values are in a paged cache.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .... import ops
from ....device.layout import Shape
from ....device.selection import Coordinates, Selector
from ....kernels.catalogue.paged_cache import (
    CACHED_TOKENS,
    USED_ENTRIES,
    places_in_cache,
    positions,
)
from ....kernels.definitions.spec import Spec
from ..operators.records import Arguments, NativeCall
from ..operators.vendor_kernels import Step, attention_gradient, dense
from .declare import Written, choose, kernel

ALL = 2**31 - 1
"""The vendor's number for a window with no limit."""
_CHECKED_CORNER = 128


class Window(NamedTuple):
    """The keys that a query sees."""

    before: int = ALL
    after: int = ALL
    is_from_end: bool = False
    """Whether the last query lines up with the last key, and not the first with the first."""
    applies_mask: bool = True
    """If not, the mask is the vendor's fixed triangle, which is read and says nothing new."""


def window_of(call: str, mask: Tensor | None, sparse_mode: int, before: int, after: int) -> Window:
    """With no mask, every query sees every key, whatever the mode."""
    modes = {
        0: Window(before, after),
        1: Window(),
        2: Window(after=0, applies_mask=False),
        3: Window(after=0, is_from_end=True, applies_mask=False),
        4: Window(before, after, is_from_end=True, applies_mask=False),
    }
    window: Window = choose(call, "sparse_mode", sparse_mode, modes)
    return Window() if mask is None else window


def by_token(call: str, x: Tensor, layout: str, heads: int) -> Tensor:
    """Return a view that is padded or packed."""
    layouts = {
        "BSND": (0, 1, 2, 3), "BNSD": (0, 2, 1, 3), "NBSD": (1, 2, 0, 3), "BSH": (0, 1, 2, 3),
        "SBH": (1, 0, 2, 3), "TND": (0, 1, 2), "NTD": (1, 0, 2),
    }  # fmt: skip
    order = choose(call, "input_layout", layout, layouts)
    if x.ndim != len(layout):
        raise RuntimeError(
            f"{call}: expected a tensor with the axes {layout}, found {list(x.shape)}"
        )
    split = x.unflatten(-1, (heads, x.shape[-1] // heads)) if layout.endswith("H") else x
    return with_heads(call, split.permute(order), heads)


def with_heads(call: str, x: Tensor, heads: int) -> Tensor:
    if x.shape[-2] != heads:
        raise RuntimeError(f"{call}: expected {heads} heads, found {x.shape[-2]}")
    return x


def lengths_from_ends(call: str, ends: Sequence[int]) -> list[int]:
    """Zeros at the end are sequences that are not there."""
    lengths = [end and end - start for start, end in itertools.pairwise([0, *ends])]
    if min(lengths, default=0) < 0 or sum(lengths) != max(ends, default=0):
        raise RuntimeError(f"{call}: expected running sums of lengths, found {list(ends)}")
    return lengths


def _sequences(x: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
    """Return a view of each sequence, with the axes [heads, tokens, width]."""
    if x.ndim == 4:
        parts = [each[:length] for each, length in zip(x, lengths, strict=True)]
    else:
        parts = list(x[: sum(lengths)].split(list(lengths)))
    return [part.transpose(0, 1) for part in parts]


def _used_tokens(lengths: Sequence[int], shape: Shape) -> Coordinates:
    if sum(lengths) == np.prod(shape[:-2]):
        return {}
    return dict(enumerate(positions(lengths))) if len(shape) == 4 else {0: np.arange(sum(lengths))}


def _used_keys(a: dict[str, Any], shape: Shape) -> Coordinates:
    if a.get("block_table") is None:
        return _used_tokens(a["lengths"], shape)
    return CACHED_TOKENS.coordinates(a, shape)


_QUERIES = Selector(("query_lengths",), lambda a, shape: _used_tokens(a["query_lengths"], shape))
_KEYS = Selector(CACHED_TOKENS.by, _used_keys)
_SELECTS = {
    "query": _QUERIES, "query_rope": _QUERIES, "grad": _QUERIES, "key_cache": _KEYS,
    "key": _KEYS, "value": _KEYS, "key_rope": _KEYS, "block_table": USED_ENTRIES,
}  # fmt: skip


@dataclasses.dataclass
class _Softmax:
    """The attention weights of one sequence, with the axes [heads, queries, keys]."""

    weights: Tensor
    row_max: Tensor
    row_sum: Tensor
    dropout: Tensor | float
    """The factor of each weight."""


def _softmaxes(
    queries: Sequence[Tensor], keys: Sequence[Tensor], mask: Tensor | None, kept: Tensor | None,
    scale: float, keep_prob: float, window: Window,
) -> Iterator[_Softmax]:  # fmt: skip
    """`kept` has a bit for each weight of each sequence in turn."""
    bits = (
        None if kept is None else torch.from_numpy(np.unpackbits(kept.numpy(), bitorder="little"))
    )
    if mask is not None and not window.applies_mask and window.after != ALL:
        corner = mask[..., :_CHECKED_CORNER, :_CHECKED_CORNER] != 0
        if (corner != torch.ones_like(corner).triu(1)).any():
            raise ValueError("expected this sparse_mode's mask to be true only above the diagonal")
    for number, (q, k) in enumerate(zip(queries, keys, strict=True)):
        scores = q.float() @ _for_each_head(k, len(q)).mT * scale
        rows, columns = scores.shape[1:]
        distance = torch.arange(columns, device="cpu") - torch.arange(rows, device="cpu")[:, None]
        distance -= columns - rows if window.is_from_end else 0
        hidden = (distance > window.after) | (-distance > window.before)
        if mask is not None and window.applies_mask:
            own = mask[number if len(mask) > 1 else 0] if mask.ndim == 4 else mask
            hidden = hidden | (own[..., :rows, :columns] != 0)
        scores.masked_fill_(hidden, -torch.inf)
        row_max = scores.amax(-1, keepdim=True) if columns else scores.sum(-1, keepdim=True)
        weights = scores.sub_(row_max.where(row_max > -torch.inf, 0)).exp_()
        row_sum = weights.sum(-1, keepdim=True)
        dropout: Tensor | float = 1.0
        if bits is not None:
            dropout, bits = (
                bits[: scores.numel()].view(scores.shape) / keep_prob,
                bits[scores.numel() :],
            )
        yield _Softmax(weights.div_(row_sum.where(row_sum != 0, 1)), row_max, row_sum, dropout)


def _for_each_head(shared: Tensor, heads: int) -> Tensor:
    return shared.float().repeat_interleave(heads // len(shared), 0)


def _attend(
    query: Tensor, key_cache: Tensor, value: Tensor, query_rope: Tensor | None,
    key_rope: Tensor | None, block_table: Tensor | None, mask: Tensor | None, kept: Tensor | None,
    query_lengths: list[int], lengths: list[int], scale: float, keep_prob: float, window: list[int],
    out: Written, statistics: list[Written], are_heads_first: bool, workspace: Written | None,
) -> None:  # fmt: skip
    """`statistics` is empty, or has the log-sum-exp of each row, or its maximum and its sum.

    `are_heads_first` says that each packed sequence keeps those in the order [heads, tokens].
    """

    def keys_in(x: Tensor) -> Sequence[Tensor]:
        if block_table is not None:
            x = x[places_in_cache(block_table.numpy(), lengths, tuple(x.shape))]
        return _sequences(x, lengths)

    queries, keys = _sequences(query, query_lengths), keys_in(key_cache)
    if query_rope is not None and key_rope is not None:
        ropes = _sequences(query_rope, query_lengths), keys_in(key_rope)
        queries, keys = (
            [torch.cat(pair, -1) for pair in zip(plain, rope, strict=True)]
            for plain, rope in zip((queries, keys), ropes, strict=True)
        )
    results = [
        torch.zeros_like(each, memory_format=torch.contiguous_format) for each in (out, *statistics)
    ]
    softmaxes = _softmaxes(queries, keys, mask, kept, scale, keep_prob, Window._make(window))
    parts = (_sequences(each, query_lengths) for each in results)
    for softmax, v, own_out, *own_statistics in zip(softmaxes, keys_in(value), *parts, strict=True):
        own_out.copy_(softmax.weights.mul_(softmax.dropout) @ _for_each_head(v, len(own_out)))
        found = [softmax.row_max, softmax.row_sum]
        if len(statistics) == 1:
            found = [
                (softmax.row_max + softmax.row_sum.log()).where(softmax.row_sum != 0, torch.inf)
            ]
        for target, values in zip(own_statistics, found, strict=False):
            (target.transpose(0, 1).view(target.shape) if are_heads_first else target).copy_(values)
    for target, result in zip((out, *statistics), results, strict=True):
        target.copy_(result)


def _check_shapes(
    query: Tensor, key: Tensor, value: Tensor, query_rope: Any, key_rope: Any, table: Tensor | None,
    mask: Tensor | None, kept: Any, query_lengths: list[int], lengths: list[int], scale: float,
    keep_prob: float, window: list[int], out: Tensor, *_: Any,
) -> None:  # fmt: skip
    def holds(x: Tensor, sizes: list[int]) -> bool:
        if min(sizes, default=0) < 0:
            return False
        if x.ndim == 3:
            return sum(sizes) <= len(x)
        return len(sizes) == len(x) and max(sizes, default=0) <= x.shape[1]

    if table is None:
        has_room = holds(key, lengths)
    else:
        has_room = (
            len(lengths) <= len(table) and max(lengths, default=0) <= table.shape[1] * key.shape[1]
        )
    heads_fit = key.shape[:-1] == value.shape[:-1] and not query.shape[-2] % key.shape[-2]
    shapes = [list(each.shape) for each in (query, key, value)]
    if (
        not heads_fit
        or query.shape[-1] != key.shape[-1]
        or not query.dtype == key.dtype == value.dtype
    ):
        raise RuntimeError(
            f"attention: expected a query, a key and a value of one dtype, whose last axes are "
            f"heads and width and agree; found {shapes} of {query.dtype}, {key.dtype} and "
            f"{value.dtype}"
        )
    if not (has_room and holds(query, query_lengths) and len(lengths) == len(query_lengths)):
        raise RuntimeError(
            f"attention: expected lengths that fit {shapes} and any block table, found "
            f"{query_lengths} queries and {lengths} keys"
        )
    if not query.is_floating_point() or out.shape != (*query.shape[:-1], value.shape[-1]):
        raise RuntimeError(
            f"attention: expected floats, and an output with the query's tokens and heads and the "
            f"value's width; found {query.dtype}, and {list(out.shape)} for {shapes}"
        )
    if (query_rope is None) != (key_rope is None):
        raise RuntimeError("attention: expected both query_rope and key_rope, found only one")
    rows, columns = max(query_lengths, default=0), max(lengths, default=0)
    if mask is None or not Window._make(window).applies_mask:
        return
    if mask.ndim < 2 or 1 != mask.shape[-2] < rows or mask.shape[-1] < columns:
        raise RuntimeError(
            f"attention: expected a mask of at least {rows} by {columns}, found {list(mask.shape)}"
        )


def _as_native(a: Arguments, out: Spec) -> NativeCall:
    query, key, queries, lengths = a["query"], a["key_cache"], a["query_lengths"], a["lengths"]
    window, rope = Window(*a["window"]), a["query_rope"].shape[-1] if a["query_rope"] else 0
    causal = window.after == 0
    widths = query.shape[-1] + rope, key.shape[-1] + rope, a["value"].shape[-1]
    heads = query.shape[-2], key.shape[-2], key.shape[-2]
    tokens: list[Shape]
    operator: Any
    rest: tuple[Any, ...]
    if (
        query.shape[1:-2]
        and not a["block_table"]
        and len({*zip(queries, lengths, strict=True)}) == 1
    ):
        tokens = [(len(queries), length) for length in (queries[0], lengths[0], lengths[0])]
        operator, rest = ops.attention, (causal and queries[0] <= lengths[0],)
    else:
        tokens = [(sum(each),) for each in (queries, lengths, lengths)]
        operator, rest = ops.varlen_attention, (lengths, queries, causal)
    shapes = zip(tokens, heads, widths, strict=True)
    return operator, *(Spec((*outer, n, width), query.dtype) for outer, n, width in shapes), *rest


attention, paged_attention = (
    kernel(_check_shapes, name, native=_as_native, selects=_SELECTS)(_attend)
    for name in ("fused_attention", "paged_attention")
)


def _backward_steps(a: Arguments, outputs: list[Spec]) -> list[Step]:
    query, key, value, _ = inputs = [dense(a[name]) for name in ("query", "key", "value", "grad")]
    sequences = tuple(zip(a["query_lengths"], a["lengths"], strict=True))
    causal = Window(*a["window"]).after == 0 and all(q <= k for q, k in sequences)
    sizes = {"sequences": sequences, "heads": query.shape[-2], "groups": key.shape[-2]}
    widths = query.shape[-1], value.shape[-1]
    return [attention_gradient(inputs, outputs, widths, causal, **sizes)]


@kernel(steps=_backward_steps, selects=_SELECTS)
def fused_attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None,
    kept: Tensor | None, saved: list[Tensor], query_lengths: list[int], lengths: list[int],
    scale: float, keep_prob: float, window: list[int], results: list[Written],
) -> None:  # fmt: skip
    """The chip reads what the forward pass has `saved`. Here the weights are computed again."""
    queries, keys = _sequences(query, query_lengths), _sequences(key, lengths)
    softmaxes = _softmaxes(queries, keys, mask, kept, scale, keep_prob, Window._make(window))
    sizes = query_lengths, lengths, lengths
    parts = (_sequences(each.zero_(), size) for each, size in zip(results, sizes, strict=True))
    inputs = queries, keys, _sequences(value, lengths), _sequences(grad.float(), query_lengths)
    for softmax, q, k, v, dy, dq, dk, dv in zip(softmaxes, *inputs, *parts, strict=True):
        weights, groups = softmax.weights, (len(k), len(q) // len(k))
        dweights = dy @ _for_each_head(v, len(q)).mT * softmax.dropout
        dscores = weights * (dweights - (dweights * weights).sum(-1, keepdim=True)) * scale
        dq.copy_(dscores @ _for_each_head(k, len(q)))
        dk.copy_((dscores.mT @ q.float()).unflatten(0, groups).sum(1))
        dv.copy_(((weights * softmax.dropout).mT @ dy).unflatten(0, groups).sum(1))
