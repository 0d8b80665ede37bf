"""The methods of a storage that would call the device's C++ allocator, a null pointer."""

from typing import Any

import torch

from ..backend.memory import memory_of, new_storage
from ..backend.state import current_state, index_or_current
from ..backend.unmodelled import Unmodelled
from .allocation import bytes_of, resize_storage


def allocate(device: Any, nbytes: int) -> Any:
    """`UntypedStorage(nbytes, device=device)`, which deepcopy and load call."""
    stream = current_state().stream(index_or_current(torch.device(device)))
    return new_storage(stream, (nbytes,), torch.uint8)


def _clone(storage: Any) -> Any:
    cloned = bytes_of(storage).clone()
    source, target = memory_of(bytes_of(storage)), memory_of(cloned)
    if source and target:
        target.format = source.format
    return cloned.untyped_storage()


METHODS: dict[str, Any] = {
    "resize_": resize_storage,
    "resizable": lambda storage: True,
    "new": lambda storage: allocate(storage.device, 0),
    "clone": _clone,
    "is_shared": lambda storage: True,
    "_share_fd_cpu_": Unmodelled("sending an NPU tensor to another process"),
    "_share_filename_cpu_": Unmodelled("sending an NPU tensor to another process"),
}
"""What an NPU storage does in place of these methods."""
