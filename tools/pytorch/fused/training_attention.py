"""`npu_fusion_attention`, with its gradient and its dropout."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....device.units import round_up
from ..backend.generator import default_generator
from ..backend.state import current_state
from ..backend.unmodelled import not_modelled
from .attention import (
    ALL,
    attention,
    by_token,
    fused_attention_backward,
    lengths_from_ends,
    window_of,
)
from .declare import Written, kernel, vendor_call
from .gradients import Gradient

_CALL = "npu_fusion_attention"
_LANES = 8
"""The chip repeats each row's maximum and sum to fill a block."""
_MASK_ALIGNMENT = 128
_OFFSET_STEP = 12


@kernel()
def dropout_mask(p: float, seed: int, offset: int, bits: Written) -> None:
    draws = np.random.default_rng([seed % 2**64, offset]).random(bits.numel() * 8, np.float32)
    bits.copy_(torch.from_numpy(np.packbits(draws >= p, bitorder="little")))


def _new_mask(like: Tensor, count: int, p: float, seed: int, offset: int) -> Tensor:
    bits = like.new_empty(round_up(count, _MASK_ALIGNMENT) // 8, dtype=torch.uint8)
    dropout_mask(p, seed, offset, bits)
    return bits


@vendor_call(ignores="bool?:parallel=True bool?:sync=None")
def _npu_dropout_gen_mask(
    self: Tensor, size: list[int], p: float, seed: int, offset: int
) -> Tensor:
    return _new_mask(self, math.prod(size), p, seed, offset)


class _Layout:
    """The shapes of one call."""

    def __init__(
        self, query: Tensor, key: Tensor, heads: int, layout: str, query_ends: list[int] | None,
        key_ends: list[int] | None,
    ) -> None:  # fmt: skip
        self._heads = heads
        self._layout = layout = layout.upper()
        if "N" in layout[: key.ndim]:
            self._key_heads = key.shape[layout.index("N")]
        else:
            self._key_heads = max(key.shape[-1] * heads // max(query.shape[-1], 1), 1)
        q, k = self.queries(query), self.keys(key)
        if q.ndim == 3 and not (query_ends and key_ends):
            raise RuntimeError(f"{_CALL}: TND needs actual_seq_qlen and actual_seq_kvlen")
        self.lengths = [
            [x.shape[1]] * len(x) if x.ndim == 4 else lengths_from_ends(_CALL, ends or [])
            for x, ends in ((q, query_ends), (k, key_ends))
        ]
        self.scores = q.shape[-2] * sum(map(math.prod, zip(*self.lengths, strict=False)))

    def queries(self, x: Tensor) -> Tensor:
        return by_token(_CALL, x, self._layout, self._heads)

    def keys(self, x: Tensor) -> Tensor:
        return by_token(_CALL, x, self._layout, self._key_heads)

    def new_output(self, query: Tensor, value: Tensor) -> Tensor:
        width = self.keys(value).shape[-1] * (self._heads if self._layout.endswith("H") else 1)
        return query.new_empty((*query.shape[:-1], width))


def _draw(query: Tensor) -> tuple[int, int]:
    """Return the seed and the offset of a new dropout mask."""
    state = current_state()
    if state.capture_of(state.stream(query.device.index)):
        raise not_modelled(f"the option keep_prob of {_CALL} in a captured graph")
    generator = default_generator(query.device.index)
    offset = generator.get_offset()
    generator.set_offset(offset + _OFFSET_STEP)
    return generator.initial_seed() % 2**63, offset


@vendor_call(refuses="pse padding_mask prefix sink")
def npu_fusion_attention(
    query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str,
    pse: Tensor | None = None, padding_mask: Tensor | None = None, atten_mask: Tensor | None = None,
    scale: float = 1.0, keep_prob: float = 1.0, pre_tockens: int = ALL, next_tockens: int = ALL,
    inner_precise: int = 0, prefix: list[int] | None = None,
    actual_seq_qlen: list[int] | None = None, actual_seq_kvlen: list[int] | None = None,
    sparse_mode: int = 0, gen_mask_parallel: bool = True, sync: bool = False,
    softmax_layout: str = "", sink: Tensor | None = None, dropout_mask: Tensor | None = None,
    seed: int = 0, offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:  # fmt: skip
    layout = _Layout(query, key, head_num, input_layout, actual_seq_qlen, actual_seq_kvlen)
    window = window_of(_CALL, atten_mask, sparse_mode, pre_tockens, next_tockens)
    if not 0 < keep_prob <= 1:
        raise RuntimeError(f"{_CALL}: expected keep_prob above 0 and at most 1, found {keep_prob}")
    kept = dropout_mask if keep_prob < 1 else None
    if keep_prob < 1 and kept is None:
        seed, offset = _draw(query)
        kept = _new_mask(query, layout.scores, 1 - keep_prob, seed, offset)
    options = *layout.lengths, scale, keep_prob, window

    def forward(query: Tensor, key: Tensor, value: Tensor) -> Any:
        q, out = layout.queries(query), layout.new_output(query, value)
        is_packed = q.ndim == 3
        rows = q.shape[:2] if is_packed else (len(q), q.shape[2], q.shape[1])
        statistics = [q.new_empty((*rows, _LANES), dtype=torch.float32) for _ in range(2)]
        by_row = statistics if is_packed else [each.transpose(1, 2) for each in statistics]
        attention(
            q, layout.keys(key), layout.keys(value), None, None, None, atten_mask, kept, *options,
            layout.queries(out), by_row, is_packed and softmax_layout != "TND", None,
        )  # fmt: skip
        return out, *statistics

    def backward(grad: Tensor, *saved: Tensor) -> Any:
        return _gradients(layout, grad, saved[:3], (atten_mask, kept, list(saved[3:]), *options))

    gradient = Gradient(lambda results, *inputs: (*inputs, *results), backward)
    out, row_max, row_sum = gradient.around(forward, query, key, value)
    return out, row_max, row_sum, query.new_empty(0), seed, offset, layout.scores


def _gradients(layout: _Layout, grad: Tensor, inputs: Any, options: Any) -> list[Tensor]:
    def views(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        return [layout.queries(query), layout.keys(key), layout.keys(value)]

    results = [each.new_empty(each.shape) for each in inputs]
    fused_attention_backward(layout.queries(grad), *views(*inputs), *options, views(*results))
    return results


@vendor_call(
    refuses="pse padding_mask int[]?:prefix=None sink",
    ignores="softmax_in int:inner_precise=0 int:numels=0 bool:gen_mask_parallel=True "
    'bool:sync=False str:softmax_layout=""',
)
def npu_fusion_attention_grad(
    query: Tensor, key: Tensor, value: Tensor, dy: Tensor, head_num: int, input_layout: str, *,
    atten_mask: Tensor | None = None, softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None, attention_in: Tensor | None = None, scale_value: float = 1.0,
    keep_prob: float = 1.0, pre_tockens: int = ALL, next_tockens: int = ALL, seed: int = 0,
    offset: int = 0, actual_seq_qlen: list[int] | None = None,
    actual_seq_kvlen: list[int] | None = None, sparse_mode: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    layout = _Layout(query, key, head_num, input_layout, actual_seq_qlen, actual_seq_kvlen)
    window = window_of(_CALL, atten_mask, sparse_mode, pre_tockens, next_tockens)
    kept = _new_mask(query, layout.scores, 1 - keep_prob, seed, offset) if keep_prob < 1 else None
    saved = [each for each in (attention_in, softmax_max, softmax_sum) if each is not None]
    options = atten_mask, kept, saved, *layout.lengths, scale_value, keep_prob, window
    dq, dk, dv = _gradients(layout, dy, (query, key, value), options)
    return dq, dk, dv, query.new_empty(0), query.new_empty(0)
