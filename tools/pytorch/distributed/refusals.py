"""What HCCL would refuse. The collective runs here all the same, with `chip-refuses` advice."""

from collections.abc import Iterator

import torch

from ....device.chip import Chip
from .requests import Request

_REDUCIBLE = (
    torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32,
)  # fmt: skip
_REDUCIBLE_ON_950 = (*_REDUCIBLE, torch.uint64, torch.float64)


def refusals(chip: Chip, request: Request) -> Iterator[tuple[str, str]]:
    """Yield each reason for a refusal, and its fix."""
    if op := request.op:
        dtype = request.inputs[0].dtype
        if op in ("band", "bor", "bxor"):
            yield f"HCCL has no reduction {op.upper()}", "use MIN or MAX on flags"
        elif dtype not in (_REDUCIBLE_ON_950 if chip.family == "950" else _REDUCIBLE):
            wider = "float32" if dtype.is_floating_point else "int32"
            yield f"HCCL cannot reduce {dtype} on this chip", f"cast the tensor to {wider} first"
        elif op == "prod" and dtype in (torch.int16, torch.bfloat16):
            yield f"HCCL cannot multiply {dtype}", "cast the tensor to 32 bits first"
    if not all(map(_is_dense, request.tensors)):
        yield "torch_npu refuses a tensor with gaps or overlaps", "pass tensor.contiguous()"


def _is_dense(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(by_stride).is_contiguous()
