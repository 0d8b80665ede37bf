"""The ATen operators that allocate: `empty`, `empty_strided` and `resize_`."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ....scheduler.check.findings import allow
from ..backend import private
from ..backend.memory import new_storage, new_tensor
from ..backend.state import index_or_current
from .transfers import transfer


def empty(size: Sequence[int], *, memory_format: Any = None, **options: Any) -> torch.Tensor:
    return empty_strided(size, _dense_strides(size, memory_format), **options)


def empty_strided(
    size: Sequence[int], stride: Sequence[int], *, dtype: Any = None, device: Any = None, **_: Any
) -> torch.Tensor:
    return new_tensor(index_or_current(device), size, stride, dtype or torch.get_default_dtype())


def resize(tensor: torch.Tensor, size: Sequence[int], *, memory_format: Any = None) -> torch.Tensor:
    """Resize a tensor in place.

    A tensor that outgrows its storage moves to a new one. Its other views stay on the old one.
    """
    if tuple(size) == tensor.shape and memory_format is None:
        return tensor
    strides = _dense_strides(size, memory_format)
    storage = tensor.untyped_storage()
    offset = int(tensor.storage_offset())
    if (offset + math.prod(size)) * tensor.itemsize <= storage.nbytes():
        return private.set_storage(tensor, storage, offset, size, strides)
    kept = storage.nbytes() // tensor.itemsize - offset
    old_elements = _first_elements(tensor, kept)
    larger = new_storage(tensor.device.index, size, tensor.dtype)
    private.set_storage(tensor, larger, 0, size, strides)
    if kept:
        with allow("uninitialized"):
            transfer(old_elements, _first_elements(tensor, kept), non_blocking=True)
    return tensor


def _dense_strides(size: Sequence[int], memory_format: Any) -> tuple[int, ...]:
    return torch.empty(size, device="meta", memory_format=memory_format).stride()


def _first_elements(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """Return a flat view of `count` elements of the storage, from where the tensor starts."""
    return private.redispatch_to_cpu(torch.ops.aten.as_strided.default, tensor, [count], [1])
