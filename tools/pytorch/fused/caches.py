"""Writing to a KV cache, and reading from one."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .... import ops
from ....device.dtypes import DataType
from ....device.layout import Shape
from ....device.selection import Coordinates, Selector
from ....kernels.catalogue.paged_cache import NAMED_SLOTS, positions
from ....kernels.definitions.spec import Spec
from ..npu.formats import Format, get_npu_format
from ..operators.records import Arguments, NativeCall
from .declare import Written, choose, kernel, vendor_call
from .norms import normalized
from .quantization import rounded
from .rotary import pairs_to_halves, rotated

_BLOCK_BYTES = 32
_TOKENS_WITH_SLOTS = Selector(("slots",), lambda a, shape: {0: np.flatnonzero(a["slots"] >= 0)})


def _write(rows: Tensor, cache: Tensor, slots: Tensor) -> None:
    used = slots[slots >= 0].long()
    shaped = rows.reshape(-1, *cache.shape[2:])[: len(slots)]
    cache[used // cache.shape[1], used % cache.shape[1]] = shaped[slots >= 0].to(cache.dtype)


def _as_native(a: Arguments, out: Spec) -> NativeCall:
    caches = a["caches"][0], a["caches"][-1]
    rows = (Spec((a["slots"].size, *cache.shape[2:]), cache.dtype) for cache in caches)
    return ops.write_paged_cache, *rows, *caches, Spec((a["slots"].size,), DataType.INT32)


def _check_rows(rows: list[Tensor], caches: list[Tensor], slots: Tensor) -> None:
    for each, cache in zip(rows, caches, strict=True):
        fits = cache.ndim == 4 and math.prod(each.shape[1:]) == math.prod(cache.shape[2:])
        if not fits or each.dtype is not cache.dtype or len(each) < len(slots):
            raise RuntimeError(
                f"write_paged_cache: expected {len(slots)} rows that fit a cache of {cache.dtype}"
                f"{list(cache.shape)}, found {each.dtype}{list(each.shape)}"
            )


@kernel(_check_rows, native=_as_native, selects={"caches": NAMED_SLOTS, "rows": _TOKENS_WITH_SLOTS})
def write_paged_cache(rows: list[Tensor], caches: list[Written], slots: Tensor) -> None:
    for each, cache in zip(rows, caches, strict=True):
        _write(each, cache, slots)


def _by_token(cache: Tensor, rows: Tensor) -> Tensor:
    """In the NZ format, a block has the axes [strips of 32 bytes, tokens, elements].

    A cache may have that shape and no label, since private formats are off by default.
    """
    is_labelled = not cache.is_meta and get_npu_format(cache) is Format.FRACTAL_NZ
    has_strips = cache.ndim == 4 and cache.shape[3] * cache.itemsize == _BLOCK_BYTES
    is_nz = is_labelled or (has_strips and cache.shape[2:] != rows.shape[1:])
    return cache.transpose(1, 2) if is_nz else cache


@vendor_call(namespace="atb")
def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Written, value_cache: Written, slot_indices: Tensor
) -> None:
    write_paged_cache(
        [key, value], [_by_token(key_cache, key), _by_token(value_cache, value)], slot_indices
    )


@vendor_call(refuses="compress_lens compress_seq_offsets seq_lens")
def npu_scatter_pa_kv_cache(
    key: Tensor, value: Tensor, key_cache: Written, value_cache: Written, slot_mapping: Tensor, *,
    cache_mode: str | None = "PA_NZ",
) -> None:  # fmt: skip
    choose(
        "npu_scatter_pa_kv_cache", "cache_mode", cache_mode, dict.fromkeys([None, "Norm", "PA_NZ"])
    )
    _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_mapping)


@vendor_call(refuses="compress_lens compress_seq_offsets seq_lens")
def npu_scatter_pa_cache(key: Tensor, slot_mapping: Tensor, *, key_cache: Written) -> Tensor:
    write_paged_cache([key], [key_cache], slot_mapping)
    return key_cache


_GATHERED_BY = "block_table", "lengths", "starts", "is_cumulative"


def _gathered(a: dict[str, Any], shape: Shape) -> Coordinates:
    lengths = np.diff(a["lengths"]) if a["is_cumulative"] else a["lengths"]
    sequences, position = positions(lengths)
    first = 0 if a["starts"] is None else a["starts"][sequences] // shape[1]
    return {0: a["block_table"][sequences, first + position // shape[1]], 1: position % shape[1]}


@kernel(selects={"caches": Selector(_GATHERED_BY, _gathered)})
def read_paged_cache(
    caches: list[Tensor], block_table: Tensor, lengths: Tensor, starts: Tensor | None,
    is_cumulative: bool, results: list[Written],
) -> None:  # fmt: skip
    arrays = [each if each is None else each.numpy() for each in (block_table, lengths, starts)]
    arguments = dict(zip(_GATHERED_BY, (*arrays, is_cumulative), strict=True))
    for cache, result in zip(caches, results, strict=True):
        blocks, places = _gathered(arguments, tuple(cache.shape)).values()
        rows = cache[blocks, places][: len(result)]
        result[: len(rows)] = rows.view(len(rows), *result.shape[1:])


@vendor_call()
def npu_gather_pa_kv_cache(
    key_cache: Tensor, value_cache: Tensor, block_tables: Tensor, seq_lens: Tensor, key: Written,
    value: Written, *, seq_offset: Tensor | None = None, is_seq_lens_cumsum: bool = False,
) -> None:  # fmt: skip
    caches = [_by_token(key_cache, key), _by_token(value_cache, value)]
    read_paged_cache(caches, block_tables, seq_lens, seq_offset, is_seq_lens_cumsum, [key, value])


@kernel(selects={"caches": NAMED_SLOTS})
def kv_rmsnorm_rope_cache(
    kv: Tensor, value: Tensor | None, gamma: Tensor, cos: Tensor, sin: Tensor, slots: Tensor,
    epsilon: float, first_scale: Tensor | None, second_scale: Tensor | None, caches: list[Written],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`kv` has a part to normalize and then a part to rotate, and each goes to its own cache.

    With `value`, all of `kv` is normalized, its start is rotated, and `value` has the second cache.
    """
    normal, rope = normalized(kv[..., : len(gamma)], gamma, epsilon)[0], kv[..., len(gamma) :]
    if value is None:
        results = rotated(pairs_to_halves(rope), cos, sin), normal
    else:
        rope, rest = normal.tensor_split([cos.shape[-1]], -1)
        results = torch.cat([rotated(pairs_to_halves(rope), cos, sin), rest], -1), value.float()
    for rows, scale, cache in zip(results, (first_scale, second_scale), caches, strict=True):
        if not cache.is_meta:
            _write(rounded(rows if scale is None else rows * scale, cache.dtype), cache, slots)
    return results[0].to(kv.dtype), results[1].to(kv.dtype)


@vendor_call(refuses="k_rope_offset c_kv_offset", ignores="bool:is_output_kv=False")
def npu_kv_rmsnorm_rope_cache(
    kv: Tensor, gamma: Tensor, cos: Tensor, sin: Tensor, index: Tensor, k_cache: Tensor,
    ckv_cache: Tensor, *, k_rope_scale: Tensor | None = None, c_kv_scale: Tensor | None = None,
    v: Tensor | None = None, epsilon: float = 1e-5, cache_mode: str = "Norm",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    modes = {"PA": False, "PA_BNSD": False, "PA_NZ": True}
    caches = [k_cache, ckv_cache]
    if choose("npu_kv_rmsnorm_rope_cache", "cache_mode", cache_mode, modes):
        caches = [
            each.view(len(each), -1, each.shape[1], _BLOCK_BYTES // each.itemsize).transpose(1, 2)
            for each in caches
        ]
    scales = k_rope_scale, c_kv_scale
    rope, latent = kv_rmsnorm_rope_cache(
        kv, v, gamma, cos, sin, index.view(-1), epsilon, *scales, caches
    )
    return k_cache, ckv_cache, rope, latent


def _rows_in_range(indices: Any, shape: Shape) -> Any:
    """Say which rows of indices name an element. The chip skips the others."""
    return ((indices >= 0) & (indices < np.array(shape[: indices.shape[-1]]))).all(-1)


def _named_elements(a: dict[str, Any], shape: Shape) -> Coordinates:
    return dict(enumerate(a["places"][_rows_in_range(a["places"], shape)].T))


@kernel(selects={"x": Selector(("places",), _named_elements)})
def scatter_nd_update(updates: Tensor, places: Tensor, x: Written) -> None:
    is_used = torch.as_tensor(_rows_in_range(places.numpy(), tuple(x.shape)), device="cpu")
    shaped = updates.reshape(*places.shape[:-1], *x.shape[places.shape[-1] :])
    x[tuple(places[is_used].long().T)] = shaped[is_used]


@vendor_call()
def npu_scatter_nd_update_(self: Written, indices: Tensor, updates: Tensor) -> Tensor:
    scatter_nd_update(updates, indices, self)
    return self


@vendor_call()
def npu_scatter_nd_update(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return npu_scatter_nd_update_(self.clone(), indices, updates)
