"""The vendor's attention calls for inference. Their lengths are numbers on the host."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ..backend.state import current_state
from ..backend.wording import chip_refuses
from .attention import (
    ALL,
    Window,
    attention,
    by_token,
    lengths_from_ends,
    paged_attention,
    window_of,
    with_heads,
)
from .declare import Function, Written, choose, kernel, vendor_call

_CALL = "npu_fused_infer_attention_score"
_WORKSPACE_BYTES = 2**24
"""An assumed size. It is the part that the vendor's runtime reserves in every workspace."""
_FIRST_REFUSES = """
    pse_shift dequant_scale1 quant_scale1 dequant_scale2 quant_scale2 quant_offset2 antiquant_scale
    antiquant_offset key_antiquant_scale key_antiquant_offset value_antiquant_scale
    value_antiquant_offset query_padding_size kv_padding_size key_shared_prefix value_shared_prefix
    int[]?:actual_shared_prefix_len=None key_rope_antiquant_scale
"""
_FIRST_IGNORES = """
    int:inner_precise=0 int:antiquant_mode=0 int:key_antiquant_mode=0
    int:value_antiquant_mode=0
"""
_TYPED = """
    query key value query_rope key_rope key_shared_prefix value_shared_prefix dequant_scale_query
    dequant_scale_key dequant_scale_value dequant_scale_key_rope out
"""
_SECOND_REFUSES = """
    pse_shift dequant_scale_query dequant_scale_key dequant_offset_key dequant_scale_value
    dequant_offset_value dequant_scale_key_rope quant_scale_out quant_offset_out quant_scale_p
    learnable_sink
""" + " ".join(f"ScalarType?:{name}_dtype=None" for name in _TYPED.split())
_SECOND_IGNORES = """
    int:inner_precise=0 int:query_quant_mode=0 int:key_quant_mode=0
    int:value_quant_mode=0
"""
_SECOND_NAMES = {
    "actual_seq_lengths": "actual_seq_qlen", "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads", "scale": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
}  # fmt: skip
"""The options that the second version has renamed."""


def _as_cache(cache: Tensor, heads: int, block_size: int) -> Tensor:
    """A cache has the axes [blocks, tokens, heads * width] or [blocks, heads, tokens, width]."""
    choose(_CALL, "the axes of a paged key", cache.ndim, {3: None, 4: None})
    view = cache.unflatten(-1, (heads, -1)) if cache.ndim == 3 else cache.transpose(1, 2)
    if block_size not in (0, view.shape[1]):
        raise RuntimeError(f"{_CALL}: expected blocks of {block_size}, found {list(cache.shape)}")
    return with_heads(_CALL, view, heads)


def _padded_lengths(given: list[int] | None, sequences: int, longest: int) -> list[int]:
    lengths = given or [longest]
    return lengths * sequences if len(lengths) == 1 else lengths[:sequences]


def _new_outputs(q: Tensor, width: int, layout: str, wants_lse: bool) -> tuple[Tensor, Tensor]:
    """`q` is padded or packed."""
    sizes = dict(zip("TN" if q.ndim == 3 else "BSN", q.shape, strict=False))
    sizes |= {"D": width, "H": sizes["N"] * width}
    lse_shape = [*(sizes[axis] for axis in ("TN" if q.ndim == 3 else "BNS")), 1]
    out = q.new_empty([sizes[axis] for axis in layout])
    return out, q.new_empty(lse_shape if wants_lse else [0], dtype=torch.float32)


def _infer(
    query: Tensor, key: Tensor, value: Tensor, *, atten_mask: Tensor | None = None,
    actual_seq_lengths: list[int] | None = None, actual_seq_lengths_kv: list[int] | None = None,
    block_table: Tensor | None = None, query_rope: Tensor | None = None,
    key_rope: Tensor | None = None, num_heads: int = 1, scale: float = 1.0, pre_tokens: int = ALL,
    next_tokens: int = ALL, input_layout: str = "BSH", num_key_value_heads: int = 0,
    sparse_mode: int = 0, block_size: int = 0, softmax_lse_flag: bool = False,
    workspace: Tensor | None = None, out: list[Written] | None = None, only_allocates: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    layout, _, out_layout = input_layout.partition("_")
    key_heads = num_key_value_heads or num_heads

    def queries(x: Any) -> Any:
        return x if x is None else by_token(_CALL, x, layout, num_heads)

    def keys(x: Any) -> Any:
        if x is not None and block_table is not None:
            return _as_cache(x, key_heads, block_size)
        return x if x is None else by_token(_CALL, x, layout, key_heads)

    q, k, v = queries(query), keys(key), keys(value)
    result, lse = out or _new_outputs(q, v.shape[-1], out_layout or layout, softmax_lse_flag)
    if only_allocates:
        return result, lse
    if (q.ndim == 3 and not actual_seq_lengths) or (
        (k.ndim == 3 or block_table is not None) and not actual_seq_lengths_kv
    ):
        raise RuntimeError(f"{_CALL}: TND and a block table need the actual lengths")
    window = window_of(_CALL, atten_mask, sparse_mode, pre_tokens, next_tokens)
    if q.ndim == 3:
        query_lengths = lengths_from_ends(_CALL, actual_seq_lengths or [])
    elif q.shape[1] == 1:
        # In decoding, a mask has a row for each sequence, and there is no window without rope.
        query_lengths = [1] * len(q)
        if query_rope is None:
            window = Window(applies_mask=window.applies_mask)
        if atten_mask is not None and window.applies_mask:
            atten_mask = atten_mask.view(-1, 1, 1, atten_mask.shape[-1])
    else:
        query_lengths = _padded_lengths(actual_seq_lengths, len(q), q.shape[1])
    if atten_mask is not None and atten_mask.ndim == 3:
        atten_mask = atten_mask[:, None]
    if k.ndim == 3:
        lengths = lengths_from_ends(_CALL, actual_seq_lengths_kv or [])
    else:
        lengths = _padded_lengths(actual_seq_lengths_kv, len(query_lengths), k.shape[1])
    statistics = [lse if q.ndim == 3 else lse.transpose(1, 2)] if softmax_lse_flag else []
    (attention if block_table is None else paged_attention)(
        q, k, v, queries(query_rope), keys(key_rope), block_table, atten_mask, None, query_lengths,
        lengths, scale, 1.0, window, by_token(_CALL, result, out_layout or layout, num_heads),
        statistics, False, workspace,
    )  # fmt: skip
    return result, lse


def _infer_output(query: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    return _infer(query, value, value, **options, only_allocates=True)


def _new_workspace(query: Tensor, *args: Any, **options: Any) -> Tensor:
    return query.new_empty(_WORKSPACE_BYTES, dtype=torch.uint8)


def _with_options(
    function: Function, renamed: dict[str, str], omits: str, returns: Any
) -> Function:
    """Return `function` with the arguments of `_infer`, but some renamed and some left out."""
    original = {new: old for old, new in renamed.items()}
    parameters = [
        each.replace(name=renamed.get(name, name))
        for name, each in inspect.signature(_infer).parameters.items()
        if name not in (*omits.split(), "only_allocates")
    ]

    def call(**named: Any) -> Any:
        return function(**{original.get(name, name): each for name, each in named.items()})

    vars(call)["__signature__"] = inspect.Signature(parameters)
    call.__annotations__ = {each.name: each.annotation for each in parameters} | {"return": returns}
    return call


def _declare_forms(name: str, renamed: dict[str, str], refuses: str, ignores: str) -> None:
    """One version has a plain form, an `out` form, and two that only allocate."""
    pair = tuple[Tensor, Tensor]
    for form, function, omits, returns in (
        (name, _infer, "workspace out", pair),
        (f"{name}.out", _infer, "", pair),
        (f"_{name}_get_max_workspace", _new_workspace, "workspace out", Tensor),
        (
            f"_{name}_infer_output",
            _infer_output,
            "key workspace out",
            pair,
        ),
    ):
        vendor_call(refuses, ignores, form)(_with_options(function, renamed, omits, returns))


_declare_forms(_CALL, {}, _FIRST_REFUSES, _FIRST_IGNORES)
_declare_forms(f"{_CALL}_v2", _SECOND_NAMES, _SECOND_REFUSES, _SECOND_IGNORES)
vendor_call(
    "padding_mask pse_shift deq_scale1 quant_scale1 deq_scale2 quant_scale2 quant_offset2",
    name="npu_prompt_flash_attention",
)(
    _with_options(
        lambda **named: _infer(next_tokens=named.pop("next_tokens", 0), **named)[0],
        {"scale": "scale_value"},
        "block_table block_size query_rope key_rope softmax_lse_flag workspace out",
        Tensor,
    )
)


def _in_heads(x: Tensor, heads: int) -> Tensor:
    """Return tokens with the axes [tokens, heads, width]. They may come with two axes."""
    return with_heads(
        "attention", x.unflatten(1, (heads, x.shape[1] // heads)) if x.ndim == 2 else x, heads
    )


def _on_host(call: str, lengths: Tensor) -> list[int]:
    if not lengths.is_cpu:
        what = f"{call} reads its lengths on the host, and they are on the device"
        chip_refuses(current_state().runtime, call, what, "keep the lengths in a CPU tensor")
    return list(lengths.tolist())


@vendor_call(namespace="atb")
def _npu_paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, num_kv_heads: int, num_heads: int,
    scale_value: float, block_table: Tensor, context_lens: Tensor, out: Written, *,
    workspace: Tensor | None = None,
) -> None:  # fmt: skip
    lengths = _on_host("_npu_paged_attention", context_lens)[: len(query)]
    q, result = (_in_heads(each, num_heads) for each in (query, out))
    paged_attention(
        q, key_cache, value_cache, None, None, block_table, None, None, [1] * len(lengths), lengths,
        scale_value, 1.0, Window(), result, [], False, workspace,
    )  # fmt: skip


@vendor_call(namespace="atb")
def _npu_paged_attention_get_workspace(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, num_kv_heads: int, num_heads: int,
    scale_value: float, block_table: Tensor, context_lens: Tensor, out: Written,
) -> Tensor:  # fmt: skip
    return _new_workspace(query)


def _prefill(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, lengths: list[int],
    scale: float, heads: int, key_heads: int, out: Tensor,
) -> None:  # fmt: skip
    """A mask that is smaller than a sequence is the vendor's short form of a causal one."""
    is_short = mask is not None and mask.shape[-1] < max(lengths, default=0)
    window = Window(after=0, applies_mask=False) if is_short else Window()
    if mask is not None and mask.ndim == 3:
        mask = mask[:, None]
    q, result = (_in_heads(each, heads) for each in (query, out))
    k, v = (_in_heads(each, key_heads) for each in (key, value))
    attention(
        q, k, v, None, None, None, mask, None, lengths, lengths, scale, 1.0, window, result, [],
        False, None,
    )  # fmt: skip


@vendor_call(namespace="atb")
def _npu_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, seq_len: Tensor, scale_value: float,
    num_heads: int, num_kv_heads: int, out: Written,
) -> None:  # fmt: skip
    lengths = _on_host("_npu_flash_attention", seq_len)
    _prefill(query, key, value, mask, lengths, scale_value, num_heads, num_kv_heads, out)


@vendor_call(namespace="atb")
def _npu_flash_attention_unpad(
    query: Tensor, key: Tensor, value: Tensor, seq_len: Tensor, scale_value: float, num_heads: int,
    num_kv_heads: int, out: Written,
) -> None:  # fmt: skip
    lengths = _on_host("_npu_flash_attention_unpad", seq_len)
    _prefill(query, key, value, None, lengths, scale_value, num_heads, num_kv_heads, out)


@kernel()
def attention_update(lse: list[Tensor], parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Merge attention over several parts of the keys. An empty part has no weight."""
    each = torch.stack(lse).nan_to_num(posinf=-torch.inf, neginf=-torch.inf)
    total = each.logsumexp(0)
    weights = (each - total).exp().nan_to_num()[..., None]
    return (torch.stack(parts).float() * weights).sum(0).to(parts[0].dtype), total


@vendor_call()
def npu_attention_update(
    lse: list[Tensor], local_out: list[Tensor], update_type: int
) -> tuple[Tensor, Tensor]:
    return attention_update(lse, local_out)
