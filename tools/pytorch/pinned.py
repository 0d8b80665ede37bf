"""Pinned CPU tensors, which tell the checker what the host reads and writes."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ...device.memory import Indexed, View
from ...scheduler.api.context import current
from . import private
from .accesses import accesses, by_name, mapped
from .memory import memory_of, new_pinned, ours, view_of


class Pinned(torch.Tensor):
    __torch_function__ = private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), named: Any = None) -> Any:
        named = named or {}
        arguments = by_name(op, args, named)
        found = accesses(op, arguments)
        if not any(each.device.type == "npu" for each in _tensors(arguments)) and not _uploads(
            op, named
        ):
            name = private.schema_of(op).name
            for tensors, writes in ((found.reads, False), (found.writes, True)):
                for tensor in () if op.is_view or _ONLY_DESCRIBE.fullmatch(name) else tensors:
                    _note(tensor, name, writes, found.picked.get(id(tensor)))
        with private.below_subclasses():
            result = op(*args, **named)
        return mapped(result, _tracked)

    def numpy(self, *, force: bool = False) -> Any:
        return ours(self).numpy() if memory_of(self) else _plain(self).numpy(force=force)

    def tolist(self) -> Any:
        _note(self, "tolist", False)
        return _plain(self).tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        _note(self, "array", False)
        return np.array(self.numpy().view(np.ndarray), dtype, copy=copy)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        _note(self, "repr", False)
        return repr(_plain(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()


_ONLY_DESCRIBE = re.compile(r"\w+_like|new_\w+|is_pinned")


def _uploads(op: Any, named: dict[str, Any]) -> bool:
    return op is private.TO and getattr(named.get("device"), "type", "") == "npu"


def _tensors(arguments: dict[str, Any]) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    mapped(list(arguments.values()), found.append)
    return found


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    with private.apart():
        return torch.empty(0, dtype=tensor.dtype).set_(tensor)


def _tracked(tensor: torch.Tensor) -> torch.Tensor:
    is_new_view = type(tensor) is torch.Tensor and is_pinned(tensor)
    return private.as_subclass(Pinned, tensor) if is_new_view else tensor


def _note(
    tensor: torch.Tensor, name: str, writes: bool, picked: tuple[int, torch.Tensor] | None = None
) -> None:
    if (whole := memory_of(tensor)) is not None and (checker := whole._host.checker):
        views: list[View] = [view_of(tensor)]
        if picked:
            views = Indexed.parts(views[0], picked[0], _plain(picked[1]).numpy())
        with whole._host.lock:
            for view in views:
                checker.host_access(view.buffer, view.footprint(), writes, name)


def is_pinned(tensor: torch.Tensor, device: Any = None) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and memory_of(tensor) is not None


def empty_like(tensor: torch.Tensor) -> torch.Tensor:
    """The host can reach its bytes in ways that no one sees, as it can through a numpy view."""
    strides = torch.empty_like(tensor, device="meta").stride()
    pinned: torch.Tensor = private.as_subclass(
        Pinned, new_pinned(tensor.shape, strides, tensor.dtype)
    )
    if checker := current()._host.checker:
        checker.expose(view_of(pinned).buffer)
    return pinned


def pin_memory(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    if not tensor.is_cpu:
        raise RuntimeError(f"only dense CPU tensors can be pinned, but this is on {tensor.device}")
    with current()._host.threads.errand():  # a DataLoader's thread polls a pipe in between
        return tensor if is_pinned(tensor) else empty_like(tensor).copy_(tensor)


class PinningFactories(TorchFunctionMode):
    """A backend in Python has no allocator that `pin_memory=True` could ask."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), named: Any = None
    ) -> Any:
        if not (named and named.get("pin_memory")) or isinstance(function, private.Op):
            return function(*args, **named or {})
        made = function(*args, **named | {"pin_memory": False})
        with torch.no_grad():
            pinned = (
                empty_like(made)
                if "empty" in function.__name__ and made.is_cpu
                else pin_memory(made)
            )
        return pinned.requires_grad_(made.requires_grad)
