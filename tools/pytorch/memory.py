"""The simulated memory behind torch's tensors. A storage carries it, so views share it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...device.dtypes import Array, DataType
from ...device.errors import ArgumentError, Code, NpuError
from ...device.layout import Layout, to_shape
from ...device.memory import View
from ...device.units import round_up
from ...scheduler.api.functions import get_device
from ...scheduler.api.tensor import Tensor, allocate
from . import private
from .state import State, state

_GRANULE = 512
_BY_SIZE = {1: np.uint8, 2: np.int16, 4: np.int32, 8: np.int64, 16: np.complex128}
_TYPES = {
    dtype: kind
    for kind in DataType
    if kind.bits >= 8 and isinstance(dtype := getattr(torch, str(kind), None), torch.dtype)
}
TORCH_TYPES = {kind: dtype for dtype, kind in _TYPES.items()}


class Memory:
    def __init__(self, owner: State, tensor: Tensor) -> None:
        self.tensor, self._owner, self._size = tensor, owner, round_up(tensor.nbytes, _GRANULE)
        if tensor.device:
            index, peaks = tensor.device.index, owner.peaks
            owner.allocated[index] += self._size
            peaks["allocated", index] = max(peaks["allocated", index], owner.allocated[index])
            peaks["reserved", index] = max(peaks["reserved", index], reserved(owner, index))

    def __del__(self) -> None:
        if device := self.tensor.device:
            self._owner.allocated[device.index] -= self._size
        else:
            self._owner.spare_pinned[_pinned_size(self.tensor.nbytes)].append(
                self.tensor._view.buffer
            )


def reserved(owner: State, device: int) -> int:
    pools = (pool for pool in owner.host.heap.pools if pool.worker.actor.device == device)
    return sum(pool.reserved for pool in pools)


def data_type(dtype: torch.dtype) -> DataType:
    if dtype not in _TYPES:
        raise ArgumentError(f"an NPU tensor cannot be {dtype}", Code.UNSUPPORTED_DATA_TYPE)
    return _TYPES[dtype]


def _extent(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The shape of the allocation: the tensor's own where it can be, so that reports use it."""
    layout = Layout(tuple(shape), tuple(strides))
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return layout.shape if layout.contiguous else (reach,)


def new_storage(device: int, shape: Sequence[int], dtype: torch.dtype, call: str = "") -> Any:
    """From the current stream's pool. Within an operator's `call`, only a miss takes time."""
    owner = state()
    host, pool = owner.host, owner.stream(device)._pool

    def spend(cached: bool) -> None:
        if not (cached and call):
            host.call("malloc" if call else "empty", 0 if cached else host.chip.malloc_call_ns)

    sizes, kind = to_shape(shape), data_type(dtype)
    tensor = allocate(host, get_device(device), sizes, kind, None, spend, pool=pool)
    storage = private.device_storage(device, tensor.address, tensor.nbytes)
    storage.npuloop_memory = Memory(owner, tensor)
    return storage


def new_tensor(
    device: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, call: str = ""
) -> torch.Tensor:
    storage = new_storage(device, _extent(shape, strides), dtype, call)
    return private.over(storage, dtype, shape, strides)


def new_pinned(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A CPU tensor on pinned memory. As in torch, a block is reused only once its copies end."""
    owner, extent = state(), _extent(shape, strides)
    host, spare = owner.host, owner.spare_pinned[_pinned_size(math.prod(extent) * dtype.itemsize)]
    cached = bool(spare) and not spare[0].users and bool(spare.pop(0))
    ns = 0 if cached else host.chip.malloc_call_ns
    tensor = allocate(
        host, None, extent, data_type(dtype), None, lambda _: host.call("pin_memory", ns)
    )
    array = tensor._view.array()
    with private.apart():
        flat = as_torch(array.reshape(-1), dtype) if array.size else torch.empty(0, dtype=dtype)
        flat.untyped_storage().npuloop_memory = Memory(owner, tensor)
        return flat.as_strided(shape, strides)


def _pinned_size(nbytes: int) -> int:
    return 1 << max(nbytes - 1, 0).bit_length()


def memory_of(tensor: torch.Tensor) -> Tensor | None:
    """None for pageable memory, which is also what pinned memory becomes when its run ends."""
    memory: Memory | None = getattr(tensor.untyped_storage(), "npuloop_memory", None)
    if memory and memory.tensor._host.finished and not memory.tensor.device:
        return None
    return memory.tensor if memory else None


def view_of(tensor: torch.Tensor) -> View:
    if (whole := memory_of(tensor)) is None:
        raise NpuError(
            f"expected a tensor that the simulation allocated, found one on {tensor.device}"
        )
    if whole._host.finished:
        raise ArgumentError(f"{whole.name!r} belongs to a finished simulation", Code.WRONG_CONTEXT)
    layout = Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
    return View(whole._view.buffer, data_type(tensor.dtype), layout)


def ours(tensor: torch.Tensor) -> Tensor:
    """The same elements, as npuloop's own kind of tensor."""
    view, whole = view_of(tensor), memory_of(tensor)
    assert whole is not None
    return Tensor(whole._host, whole.device, view, whole._lease, whole.format)


def as_torch(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """By way of integers, since torch knows none of numpy's extra types."""
    return torch.from_numpy(array.view(_BY_SIZE[array.itemsize])).view(dtype)


def as_numpy(tensor: torch.Tensor) -> Array:
    integers = getattr(torch, np.dtype(_BY_SIZE[tensor.itemsize]).name)
    with private.apart():
        array: Array = tensor.detach().resolve_conj().view(integers).numpy()
    return array.view(data_type(tensor.dtype).stored)


def live(view: View, overwrite: bool = False) -> torch.Tensor:
    """A CPU tensor on the simulated bytes."""
    return as_torch(view.array(overwrite), TORCH_TYPES[view.dtype])
