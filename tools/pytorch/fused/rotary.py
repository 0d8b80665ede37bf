"""Rotary position embeddings."""

import torch
from torch import Tensor

from .... import ops
from ....device.selection import along
from ....kernels.definitions.spec import Spec
from ..operators.records import Arguments, NativeCall
from .declare import Written, choose, kernel, vendor_call
from .gradients import Gradient, arguments

_IS_INTERLEAVED = {None: False, "half": False, "interleave": True}


def _quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Return float32."""
    return x.float() * cos.float() + _quarter_turn(x.float(), interleaved) * sin.float()


def pairs_to_halves(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, 2)).mT.flatten(-2)


def _as_native(a: Arguments, out: Spec) -> NativeCall:
    return ops.rotary_embedding, a["x"], a["cos"], a["sin"]


def _query_and_key_as_native(a: Arguments, out: Spec) -> NativeCall:
    query = a["query"]
    width = max(query.shape[-1], 1)
    angles = Spec((width,), query.dtype)
    both = Spec(((query.size + a["key"].size) // width, width), query.dtype)
    return ops.rotary_embedding, both, angles, angles


@kernel(native=_as_native)
def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return rotated(x, cos, sin, interleaved).to(x.dtype)


@kernel(timed_as="elementwise")
def rotary_mul_backward(
    grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor, Tensor]:
    wide = grad.float()
    dx = wide * cos.float() - _quarter_turn(wide * sin.float(), interleaved)
    dcos = (wide * x.float()).sum_to_size(cos.shape)
    dsin = (wide * _quarter_turn(x.float(), interleaved)).sum_to_size(sin.shape)
    return dx.to(x.dtype), dcos.to(cos.dtype), dsin.to(sin.dtype)


rotary_mul.gradient = Gradient(arguments, rotary_mul_backward)


@vendor_call(refuses="rotate")
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    interleaved = choose("npu_rotary_mul", "rotary_mode", rotary_mode, _IS_INTERLEAVED)
    return rotary_mul(self, r1, r2, interleaved)


@vendor_call()
def npu_rotary_mul_backward(
    grad: Tensor, self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half"
) -> tuple[Tensor, Tensor, Tensor]:
    interleaved = choose("npu_rotary_mul_backward", "rotary_mode", rotary_mode, _IS_INTERLEAVED)
    return rotary_mul_backward(grad, self, r1, r2, interleaved)


@kernel(native=_as_native)
def interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rotated(pairs_to_halves(x), cos, sin).to(x.dtype)


@vendor_call()
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return interleave_rope(x, cos, sin)


@kernel(native=_query_and_key_as_native)
def apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, results: list[Written]
) -> None:
    for x, result in zip((query, key), results, strict=True):
        result.copy_(rotated(x, cos, sin, interleaved))


@vendor_call()
def npu_apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str = "BSND",
    rotary_mode: str = "half",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """It works in place."""
    interleaved = choose("npu_apply_rotary_pos_emb", "rotary_mode", rotary_mode, _IS_INTERLEAVED)
    apply_rotary_pos_emb(query, key, cos, sin, interleaved, [query, key])
    return query, key


@kernel(native=_query_and_key_as_native, selects={"angles": along("positions", 0)})
def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, angles: Tensor, width: int, interleaved: bool,
    sources: list[int], results: list[Written],
) -> None:  # fmt: skip
    """A row of `angles` has the cosines and then the sines of a position.

    With several rows of `positions`, `sources` says which of them each frequency follows.
    """
    chosen = angles[positions]
    if sources:
        chosen = chosen[sources * 2, :, torch.arange(angles.shape[1], device="cpu")].T
    cos, sin = (
        half.repeat_interleave(2, -1) if interleaved else half.repeat(1, 1, 2)
        for half in chosen.flatten(0, -2)[:, None].chunk(2, -1)
    )
    for x, result in zip((query, key), results, strict=True):
        heads = x.reshape(len(cos), x.numel() // max(len(cos) * width, 1), width).clone()
        heads[..., : cos.shape[-1]] = rotated(heads[..., : cos.shape[-1]], cos, sin, interleaved)
        result.copy_(heads.view(x.shape))


@vendor_call(namespace="atb")
def _npu_rotary_embedding(
    positions: Tensor, query: Written, key: Written, head_size: int, cos_sin_cache: Tensor,
    is_neox_style: bool,
) -> None:  # fmt: skip
    rotary_embedding(
        positions, query, key, cos_sin_cache, head_size, not is_neox_style, [], [query, key]
    )


@vendor_call()
def npu_mrope(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin_cache: Tensor, head_size: int, *,
    mrope_section: list[int] | None = None, rotary_mode: str | None = "half",
    cache_mode: str | None = "default",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    interleaved = choose("npu_mrope", "rotary_mode", rotary_mode, _IS_INTERLEAVED)
    modes = {None: False, "default": False, "interleave": True}
    sections = (mrope_section or []) if positions.ndim == 2 else []
    sources = [row for row, size in enumerate(sections) for _ in range(size)]
    if choose("npu_mrope", "cache_mode", cache_mode, modes):
        sources = [at % 3 if at < 3 * sections[at % 3] else 0 for at in range(len(sources))]
    results = [torch.empty_like(query), torch.empty_like(key)]
    rotary_embedding(positions, query, key, cos_sin_cache, head_size, interleaved, sources, results)
    return results[0], results[1]
