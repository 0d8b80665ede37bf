"""`torch.autocast("npu")`, by torch_npu's lists of operators."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ..backend import private
from ..backend.private import Op
from .arguments import bind, collect, map_nested

_LOWER_PRECISION = """
    _convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum
    mm mv linear addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell
    _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm group_norm frobenius_norm.dim
    nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss
    nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
    margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss
    multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp
    norm.Scalar norm.ScalarOpt_dim
"""
_FLOAT32_RESULT = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put tensordot scatter_add"


class _Casts(threading.local):
    """A weight is cast once in an autocast scope, however often it is used."""

    def __init__(self) -> None:
        self.of_weights: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}


_casts = _Casts()


def register_autocast() -> None:
    policies: dict[str, Callable[..., Any]] = {
        _LOWER_PRECISION: _in_lower_precision,
        _FLOAT32: functools.partial(_call, dtype=torch.float32),
        _FLOAT32_RESULT: _with_float32_result,
        _WIDEST: _in_widest_type,
        "binary_cross_entropy": _refuse,
    }
    for names, policy in policies.items():
        for op in map(private.op_named, names.split()):
            private.register_autocast(op, functools.partial(_kernel, policy, op))


def forget_casts() -> None:
    """The outermost autocast scope has ended."""
    _casts.of_weights.clear()


def _kernel(policy: Callable[..., Any], op: Op, /, *args: Any, **named: Any) -> Any:
    return policy(op, args, named)


def _lower_precision() -> torch.dtype:
    return torch.get_autocast_dtype("npu")


def _is_eligible(tensor: torch.Tensor) -> bool:
    is_float = tensor.is_floating_point() and tensor.dtype is not torch.float64
    return is_float and tensor.device.type == "npu"


def _cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype is dtype or not _is_eligible(tensor):
        return tensor
    is_weight = tensor.requires_grad and tensor.is_leaf and tensor.dtype is torch.float32
    if not (is_weight and torch.is_autocast_cache_enabled() and torch.is_grad_enabled()):
        return tensor.to(dtype)
    _, cast = _casts.of_weights.get(id(tensor), (None, None))
    if cast is None or cast.dtype is not dtype:
        _casts.of_weights[id(tensor)] = tensor, (cast := tensor.to(dtype))
    return cast


def _call(op: Op, args: Any, named: dict[str, Any], dtype: torch.dtype) -> Any:
    cast = functools.partial(_cast, dtype)
    return op(*map_nested(args, cast), **{k: map_nested(v, cast) for k, v in named.items()})


def _in_lower_precision(op: Op, args: Any, named: dict[str, Any]) -> Any:
    return _call(op, args, named, _lower_precision())


def _with_float32_result(op: Op, args: Any, named: dict[str, Any]) -> Any:
    arguments = bind(op, args, named)
    if _is_eligible(args[0]) and arguments.get("dtype") is None:
        arguments["dtype"] = torch.float32
    return op(**arguments)


def _in_widest_type(op: Op, args: Any, named: dict[str, Any]) -> Any:
    dtypes = {tensor.dtype for tensor in collect(args) if _is_eligible(tensor)}
    return _call(op, args, named, torch.float32 if torch.float32 in dtypes else _lower_precision())


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast. Leave out the "
        "sigmoid before them, and use binary_cross_entropy_with_logits or BCEWithLogitsLoss"
    )
