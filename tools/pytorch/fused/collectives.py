"""The matmuls that are fused with a collective.

The chip overlaps the two in pieces. Here one follows the other, so the time is an upper bound.
"""

import torch
from torch import Tensor

from ....device.errors import NpuError
from ..distributed import requests
from ..distributed.hccl import HcclGroup
from ..distributed.membership import current_membership
from ..distributed.vendor import COMMUNICATOR_PREFIX
from .declare import vendor_call
from .matmuls import quant_matmul, weight_quant_matmul

_IGNORES = "int:comm_turn=0 str?:comm_mode=None"


def _group_named(hcom: str, size: int | None = None) -> HcclGroup:
    membership = current_membership()
    group = membership and membership.hccl.get(hcom.removeprefix(COMMUNICATOR_PREFIX))
    if not group:
        raise NpuError(f"expected hcom to be what get_hccl_comm_name returned, found {hcom!r}")
    if size not in (None, group.communicator.size):
        raise RuntimeError(f"expected world_size to be {group.communicator.size}, found {size}")
    return group


def _product(
    x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None,
    token_scale: Tensor | None, dtype: torch.dtype | None,
) -> Tensor:  # fmt: skip
    if x.is_floating_point():
        return torch.nn.functional.linear(x, weight.T, None if bias is None else bias.to(x.dtype))
    is_bfloat16 = scale is not None and scale.dtype is torch.bfloat16
    dtype = dtype or (torch.bfloat16 if is_bfloat16 else torch.float16)
    rows = quant_matmul(x.flatten(0, -2), weight, scale, token_scale, bias, None, dtype)
    return rows.unflatten(0, x.shape[:-1])


def _gathered(group: HcclGroup, share: Tensor) -> Tensor:
    size = group.communicator.size
    whole = share.new_empty((size * len(share), *share.shape[1:]))
    group.run([requests.all_gather(whole, share.contiguous(), 0, [share.numel()] * size)]).wait()
    return whole


@vendor_call(
    'str:reduce_op="sum" comm_quant_scale_1 comm_quant_scale_2 int[]?:group_sizes=None '
    "ScalarType?:x1_dtype=None ScalarType?:x2_dtype=None ScalarType?:dequant_scale_dtype=None "
    "ScalarType?:pertoken_scale_dtype=None int:comm_quant_mode=0",
    f"{_IGNORES} int:antiquant_group_size=0",
)
def npu_mm_all_reduce_base(
    x1: Tensor, x2: Tensor, hcom: str, *, bias: Tensor | None = None,
    antiquant_scale: Tensor | None = None, antiquant_offset: Tensor | None = None,
    x3: Tensor | None = None, dequant_scale: Tensor | None = None,
    pertoken_scale: Tensor | None = None, y_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """Each rank adds its `bias` and `x3` before the sum."""
    group = _group_named(hcom)
    with torch.no_grad():
        if antiquant_scale is None:
            result = _product(x1, x2, bias, dequant_scale, pertoken_scale, y_dtype)
        else:
            result = weight_quant_matmul(x1, x2, antiquant_scale, antiquant_offset, bias)
        if x3 is not None:
            result += x3
    group.run([requests.Request("all_reduce", [result], [result], "sum")]).wait()
    return result


@vendor_call('str:reduce_op="sum"', _IGNORES)
def npu_mm_reduce_scatter_base(
    self: Tensor, x2: Tensor, hcom: str, world_size: int, *, bias: Tensor | None = None,
    x1_scale: Tensor | None = None, x2_scale: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    group = _group_named(hcom, world_size)
    with torch.no_grad():
        whole = _product(self, x2, bias, x2_scale, x1_scale, output_dtype)
    share = whole.new_empty((len(whole) // world_size, *whole.shape[1:]))
    group.run(
        [requests.reduce_scatter(share, [whole], "sum", 0, [share.numel()] * world_size)]
    ).wait()
    return share


@vendor_call("int:gather_index=0", _IGNORES)
def npu_all_gather_base_mm(
    self: Tensor, x2: Tensor, hcom: str, world_size: int, *, bias: Tensor | None = None,
    x1_scale: Tensor | None = None, x2_scale: Tensor | None = None, gather_output: bool = True,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    group = _group_named(hcom, world_size)
    with torch.no_grad():
        whole = _gathered(group, self)
        token_scale = None if x1_scale is None else _gathered(group, x1_scale)
        result = _product(whole, x2, bias, x2_scale, token_scale, output_dtype)
    return result, whole if gather_output else whole.new_empty(0)
