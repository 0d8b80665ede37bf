"""The ATen operators that allocate, and the resizing of storages."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..backend import private
from ..backend.memory import new_storage, new_tensor
from ..backend.state import current_state, index_or_current
from .transfers import transfer


def empty(size: Sequence[int], *, memory_format: Any = None, **options: Any) -> torch.Tensor:
    return empty_strided(size, _dense_strides(size, memory_format), **options)


def empty_strided(
    size: Sequence[int], stride: Sequence[int], *, dtype: Any = None, device: Any = None,
    pin_memory: bool | None = None, **_: Any,
) -> torch.Tensor:  # fmt: skip
    if pin_memory:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    if len(size) != len(stride) or min((*size, *stride), default=0) < 0:
        torch.empty_strided(size, stride, device="meta")  # This raises torch's own error.
    stream = current_state().stream(index_or_current(device))
    return new_tensor(stream, size, stride, dtype or torch.get_default_dtype())


def resize(tensor: torch.Tensor, size: Sequence[int], *, memory_format: Any = None) -> torch.Tensor:
    """Resize a tensor in place. If it outgrows its storage, that moves, with all its views."""
    if tuple(size) == tensor.shape and memory_format is None:
        return tensor
    strides = _dense_strides(size, memory_format)
    return set_(tensor, tensor.untyped_storage(), tensor.storage_offset(), size, strides)


def set_(
    tensor: torch.Tensor, source: Any, offset: int, size: Sequence[int], stride: Sequence[int] = ()
) -> torch.Tensor:
    """Make a tensor a view of a storage, which grows if it is too small."""
    stride = stride or _dense_strides(size, None)
    last = offset + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    nbytes = (last + 1) * tensor.itemsize
    if math.prod(size) and nbytes > source.nbytes() and source.device.type == "npu":
        is_whole = nbytes == math.prod(size) * tensor.itemsize
        _move_storage(source, size if is_whole else (last + 1,), tensor.dtype)
    return private.set_storage(tensor, source, offset, size, stride)


def set_to_nothing(tensor: torch.Tensor) -> torch.Tensor:
    """`Tensor.set_()`."""
    return private.set_storage(tensor, tensor.new_empty(0).untyped_storage(), 0, (0,), (1,))


def resize_storage(storage: Any, nbytes: int) -> Any:
    """`UntypedStorage.resize_`."""
    _move_storage(storage, (nbytes,), torch.uint8)
    return storage


def bytes_of(storage: Any) -> torch.Tensor:
    """Return a tensor of the bytes of an NPU storage."""
    return private.tensor_on_storage(storage, torch.uint8, (storage.nbytes(),), (1,))


def _move_storage(storage: Any, shape: Sequence[int], dtype: torch.dtype) -> None:
    """Give a storage new memory, which gets as much of the old contents as fits."""
    new = new_storage(current_state().stream(storage.device.index), shape, dtype)
    if kept := min(storage.nbytes(), new.nbytes()):
        old_bytes, new_bytes = (
            private.tensor_on_storage(each, torch.uint8, (kept,), (1,)) for each in (storage, new)
        )
        transfer(old_bytes, new_bytes, non_blocking=True)
    private.repoint_storage(storage, new.data_ptr(), new.nbytes())
    storage.npuloop_memory = new.npuloop_memory


def _dense_strides(size: Sequence[int], memory_format: Any) -> tuple[int, ...]:
    return torch.empty(size, device="meta", memory_format=memory_format).stride()
