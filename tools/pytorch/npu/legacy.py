"""The old classes that name a device and a dtype, such as `torch.npu.FloatTensor`."""

from typing import Any

import torch

from ..backend import private
from . import devices

_DTYPES = {
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
}


class _TensorType(type):
    dtype: torch.dtype
    is_npu, is_cuda, is_sparse, layout = True, False, False, torch.strided

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        """Take sizes for an uninitialized tensor, or else its values."""
        place = {"dtype": cls.dtype, "device": torch.device("npu", devices.device_index(device))}
        if all(isinstance(each, int) for each in args):
            return torch.empty(args or (0,), **place)
        (given,) = args
        if isinstance(given, torch.Size):
            return torch.empty(given, **place)
        return torch.as_tensor(given, **place)

    def __instancecheck__(cls, value: Any) -> bool:
        return torch.is_tensor(value) and value.device.type == "npu" and value.dtype is cls.dtype


def _define_classes() -> None:
    for prefix, dtype in _DTYPES.items():
        # `Tensor.type` goes by the whole name of the class.
        tensor_type = _TensorType(f"torch.npu.{prefix}Tensor", (), {"dtype": dtype})
        globals()[f"{prefix}Tensor"] = tensor_type
        globals()[f"{prefix}Storage"] = private.legacy_storage_class(f"{prefix}Storage", dtype)


_define_classes()
