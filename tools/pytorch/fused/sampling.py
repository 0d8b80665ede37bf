"""Choosing the best few: experts for a token, and tokens to sample from."""

import torch
from torch import Tensor

from .... import ops
from ....kernels.definitions.spec import Spec
from ..operators.records import Arguments, NativeCall
from .declare import choose, kernel, vendor_call
from .gradients import Gradient


def _best(scores: Tensor, k: int) -> Tensor:
    """Among equals, the first wins."""
    if not 0 < k <= scores.shape[-1]:
        raise RuntimeError(f"expected to keep from 1 to {scores.shape[-1]}, found {k}")
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :k]


def _as_top_k(a: Arguments, out: Spec) -> NativeCall:
    return ops.top_k, a["x"], a["k"]


@kernel(native=_as_top_k)
def moe_gating_top_k_softmax(
    x: Tensor, finished: Tensor | None, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    weights = x.float().softmax(-1).to(x.dtype)
    experts = _best(weights, k)
    sources = torch.arange(experts.numel(), device=x.device).view(k, -1).T.reshape(experts.shape)
    named = experts if finished is None else experts.where(~finished[..., None], x.shape[-1])
    return weights.gather(-1, experts), named.int(), sources.int()


@vendor_call()
def npu_moe_gating_top_k_softmax(
    x: Tensor, finished: Tensor | None = None, k: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    return moe_gating_top_k_softmax(x, finished, k)


@kernel(native=_as_top_k)
def moe_gating_top_k(
    x: Tensor, bias: Tensor | None, k: int, groups: int, kept_groups: int, best_in_group: int,
    is_sigmoid: bool, factor: float, epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """A group's score is the sum of its `best_in_group` highest."""
    weights = x.float().sigmoid() if is_sigmoid else x.float().softmax(-1)
    scores = (weights if bias is None else weights + bias.float()).unflatten(-1, (groups, -1))
    best_groups = _best(scores.topk(best_in_group).values.sum(-1), kept_groups)
    is_kept = torch.zeros_like(scores[..., 0], dtype=torch.bool).scatter(-1, best_groups, True)
    experts = _best(scores.where(is_kept[..., None], -torch.inf).flatten(-2), k)
    chosen = weights.gather(-1, experts)
    if is_sigmoid:
        chosen = chosen / (chosen.sum(-1, keepdim=True) + epsilon)
    return (chosen * factor).to(x.dtype), experts.int(), weights


@kernel()
def moe_gating_top_k_backward(
    grad: Tensor, experts: Tensor, weights: Tensor, is_sigmoid: bool, factor: float, epsilon: float
) -> Tensor:
    chosen, dchosen = weights.gather(-1, experts.long()), grad.float() * factor
    if is_sigmoid:
        total = chosen.sum(-1, keepdim=True) + epsilon
        dchosen = (dchosen - (dchosen * chosen).sum(-1, keepdim=True) / total) / total
    dweights = torch.zeros_like(weights).scatter(-1, experts.long(), dchosen)
    shared = dweights * weights if is_sigmoid else (dweights * weights).sum(-1, keepdim=True)
    return (weights * (dweights - shared)).to(grad.dtype)


moe_gating_top_k.gradient = Gradient(
    lambda results, *args: (*results[1:], *args[-3:]),
    lambda *saved: [moe_gating_top_k_backward(*saved)],
)


@vendor_call(refuses="input_ids tid2eid int:renorm=0", ignores="bool:out_flag=False")
def npu_moe_gating_top_k(
    x: Tensor, k: int, *, bias: Tensor | None = None, k_group: int = 1, group_count: int = 1,
    group_select_mode: int = 0, norm_type: int = 0, routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    call = "npu_moe_gating_top_k"
    best_in_group = choose(call, "group_select_mode", group_select_mode, {0: 1, 1: 2})
    is_sigmoid = choose(call, "norm_type", norm_type, {0: False, 1: True})
    groups = group_count, k_group, best_in_group
    return moe_gating_top_k(x, bias, k, *groups, is_sigmoid, routed_scaling_factor, eps)


@kernel(native=lambda a, out: (ops.sort, a["logits"]))
def top_k_top_p(logits: Tensor, p: Tensor | None, k: Tensor | None) -> Tensor:
    rising, order = logits.sort(dim=-1, stable=True)
    if k is not None:
        lowest = rising.gather(
            1, (logits.shape[1] - k.long()).clamp(0, logits.shape[1] - 1)[:, None]
        )
        rising = rising.masked_fill(rising < lowest, -torch.inf)
    if p is not None:
        is_in_tail = rising.float().softmax(-1).cumsum(-1) <= 1 - p[:, None]
        is_in_tail[:, -1] = False
        rising = rising.masked_fill(is_in_tail, -torch.inf)
    return rising.scatter(-1, order, rising)


@vendor_call()
def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    if p is None and k is None:
        raise RuntimeError("npu_top_k_top_p: expected p or k, found neither")
    return top_k_top_p(logits, p, k)
