"""Private formats. They are labels on a storage: its bytes stay in the plain order."""

import warnings
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch

from ....device.errors import one_of
from ..backend.memory import expect_memory
from .options import config


class Format(IntEnum):
    """The vendor's `aclFormat`."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54

    def __str__(self) -> str:
        return self.name


_PLAIN_FORMATS = {Format.ND, Format.NCHW, Format.NHWC, Format.NCDHW}


def _default_format(tensor: torch.Tensor) -> Format:
    return {4: Format.NCHW, 5: Format.NCDHW}.get(tensor.ndim, Format.ND)


def get_npu_format(tensor: torch.Tensor) -> Format:
    label = expect_memory(tensor).format
    return _default_format(tensor) if label is None else Format(label)


def get_storage_size(tensor: torch.Tensor) -> int:
    """Return the elements of a tensor's storage. No format pads it here."""
    return tensor.untyped_storage().nbytes() // tensor.itemsize


def npu_format_cast(tensor: torch.Tensor, acl_format: Any, **_: Any) -> torch.Tensor:
    """Return a copy in another format, or the tensor itself if it has that format already."""
    wanted = _allowed_format(tensor, acl_format)
    if wanted == get_npu_format(tensor):
        return tensor
    return npu_format_cast_(tensor.clone(memory_format=torch.contiguous_format), wanted)


def npu_format_cast_(tensor: torch.Tensor, acl_format: Any, **_: Any) -> torch.Tensor:
    expect_memory(tensor).format = _allowed_format(tensor, acl_format)
    return tensor


def empty_with_format(size: Sequence[int], *, acl_format: Any = Format.ND, **options: Any) -> Any:
    return npu_format_cast_(torch.empty(size, **{"device": "npu"} | options), acl_format)


def _allowed_format(tensor: torch.Tensor, given: Any) -> Format:
    """`given` is a format, or a tensor that has it."""
    wanted = get_npu_format(given) if torch.is_tensor(given) else one_of(Format, given, "format")
    if wanted is Format.UNDEFINED:
        return _default_format(tensor)
    if wanted not in _PLAIN_FORMATS and not config.allow_internal_format:
        warnings.warn(f"allow_internal_format is off, so {wanted} is not used", stacklevel=3)
        return _default_format(tensor)
    return wanted
