"""Pinned CPU tensors, which tell the checker what the host reads and writes."""

import contextlib
import functools
import re
from typing import Any

import numpy as np
import torch

from ....device.footprint import Footprint
from ....scheduler.api.context import current_runtime
from ....scheduler.api.handles import runtime_of
from ....scheduler.check.checker import Checker
from ....scheduler.check.findings import allow
from ....scheduler.check.known_values import host_accessed
from ..backend import private
from ..backend.memory import as_npuloop, memory_of, new_pinned, view_of
from .accesses import Access, accesses_of, deciding
from .arguments import bind, collect, map_arguments, map_nested
from .records import Arguments, record_of

_METADATA_ONLY = re.compile(r"\w+_like|new_\w+")
"""The operators that look at a tensor's description, and not at its elements."""
_COPIES = "copy_", "_to_copy", "_foreach_copy_"


class Pinned(torch.Tensor):
    """A CPU tensor in pinned memory, which reports each access by the host to the checker."""

    __torch_function__ = private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), named: Any = None) -> Any:
        if op is private.aten.is_pinned.default:
            return is_pinned(args[0])
        named = named or {}
        arguments = bind(op, args, named)
        name = private.schema_of(op).name
        is_on_host = _runs_on_host(op, arguments)
        if not (is_on_host or name in _COPIES):
            as_operand = functools.partial(_as_operand, name)
            args = map_nested(args, as_operand, Pinned)
            named = map_arguments(named, as_operand, Pinned)
        if is_on_host and not (op.is_view or _METADATA_ONLY.fullmatch(name)):
            record = record_of(op, arguments)
            reads, writes = accesses_of(op, record, arguments)
            for read in reads:
                is_moved = read.argument in record.moves
                with allow("uninitialized") if is_moved else contextlib.nullcontext():
                    report_access(read.tensor, name, False, _selected(read, arguments))
            for write in writes:
                report_access(write.tensor, name, True, _selected(write, arguments))
        with private.no_subclass_dispatch():
            result = op(*args, **named)
        return map_nested(result, _wrap_if_pinned)

    def numpy(self, *, force: bool = False) -> Any:
        return as_npuloop(self).numpy() if memory_of(self) else _unwrap(self).numpy(force=force)

    def tolist(self) -> Any:
        report_access(self, "tolist", is_write=False)
        return _unwrap(self).tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        report_access(self, "array", is_write=False)
        return np.array(self.numpy().view(np.ndarray), dtype, copy=copy)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        report_access(self, "repr", is_write=False)
        return repr(_unwrap(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()


def _runs_on_host(op: private.Op, arguments: dict[str, Any]) -> bool:
    """Whether the host does the accesses. If a device takes part, its task declares them."""
    if any(each.device.type == "npu" for each in collect(list(arguments.values()))):
        return False
    is_upload = op is private.TO_COPY and getattr(arguments.get("device"), "type", "") == "npu"
    return not is_upload


def _as_operand(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The host reads a scalar to pass it by value. torch's fallback cannot take a subclass."""
    if not tensor.ndim:
        report_access(tensor, name, is_write=False)
    return _unwrap(tensor)


def _unwrap(tensor: torch.Tensor) -> torch.Tensor:
    """Return a plain tensor on the same memory, which reports nothing."""
    with private.no_dispatch():
        return torch.empty(0, dtype=tensor.dtype).set_(tensor)


def _wrap_if_pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Make a new view of pinned memory a `Pinned` too."""
    is_new_view = type(tensor) is torch.Tensor and is_pinned(tensor)
    return private.as_subclass(Pinned, tensor) if is_new_view else tensor


def _selected(access: Access, arguments: Arguments) -> list[Footprint] | None:
    """Return the bytes that an index or a mask selects in pinned memory, if the access has one."""
    if not (access.select and memory_of(access.tensor)):
        return None
    arrays = deciding(access.select, arguments, lambda tensor: _unwrap(tensor).numpy())
    return access.select.of(view_of(access.tensor), arrays).footprints(True)


def report_access(
    tensor: torch.Tensor, name: str, is_write: bool, footprints: list[Footprint] | None = None
) -> None:
    """Tell the checker that the host accesses a tensor, or only some `footprints` of it."""
    if memory := memory_of(tensor):
        runtime, view = runtime_of(memory.tensor), view_of(tensor)
        footprints = [view.footprint()] if footprints is None else footprints
        with runtime.lock:
            host_accessed(runtime, view.buffer, footprints, is_write, name)


def is_pinned(tensor: torch.Tensor, device: Any = None) -> bool:
    """`Tensor.is_pinned`."""
    return tensor.is_cpu and tensor.layout is torch.strided and memory_of(tensor) is not None


def empty_like(tensor: torch.Tensor) -> torch.Tensor:
    """Allocate an uninitialized pinned tensor with the shape, strides and dtype of another.

    The checker is told that the host can reach these bytes unseen, as it can through a numpy view.
    """
    strides = torch.empty_like(tensor, device="meta").stride()
    pinned: torch.Tensor = private.as_subclass(
        Pinned, new_pinned(tensor.shape, strides, tensor.dtype)
    )
    if checker := current_runtime().slots.get(Checker):
        checker.mark_exposed(view_of(pinned).buffer)
    return pinned


def pin_memory(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    """`Tensor.pin_memory`."""
    if not tensor.is_cpu:
        raise RuntimeError(f"only dense CPU tensors can be pinned, but this is on {tensor.device}")
    # A DataLoader's thread polls a pipe between these calls, and must not hold the clock meanwhile.
    with current_runtime().baton.attached():
        return tensor if is_pinned(tensor) else empty_like(tensor).copy_(tensor)


def from_factory(function: Any, args: Any, named: dict[str, Any]) -> torch.Tensor:
    """Serve `pin_memory=True` in a factory. A Python backend has no allocator for torch to ask."""
    pageable = function(*args, **named | {"pin_memory": False})
    with torch.no_grad():
        is_empty = "empty" in function.__name__ and pageable.is_cpu
        pinned = empty_like(pageable) if is_empty else pin_memory(pageable)
    return pinned.requires_grad_(pageable.requires_grad)
