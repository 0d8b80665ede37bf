"""Sees each call of torch before its C++ code does, for what no kernel can be registered for."""

import contextlib
import threading
from typing import Any

import torch

from ....scheduler.stdlib.patching import Patch, wrapping
from ..backend import private
from ..backend.backward import note_accumulator
from ..backend.settings import settings
from ..npu import devices
from ..operators import pinned
from ..operators.copies import advise_on_memory_format
from .cuda import to_npu

_VIEWS_THAT_WRAPPERS_TAKE = {torch.Tensor.expand_as, torch.Tensor.view_as}


class _Mode(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), named: Any = None
    ) -> Any:
        try:
            return _call(function, args, named or {})
        except torch.OutOfMemoryError as error:
            # A handler that frees the cache must not find the call's tensors held by our frames.
            del args, named
            raise error.with_traceback(None)  # noqa: B904


def _call(function: Any, args: Any, named: dict[str, Any]) -> Any:
    if settings.cuda_means_npu:
        args = tuple(map(to_npu, args))
        named = {name: to_npu(each) for name, each in named.items()}
    if function is torch.Tensor.to:
        args = tuple(map(_with_index, args))
    if function is not torch.device and (
        device := named.get("device") or private.default_device(function)
    ):
        named = named | {"device": _with_index(device)}
    if named.get("pin_memory"):
        return pinned.from_factory(function, args, named)
    if function is torch.Tensor.contiguous and named and args[0].device.type == "npu":
        advise_on_memory_format("aten::contiguous", named.get("memory_format"))
    result = function(*args, **named)
    if function in _VIEWS_THAT_WRAPPERS_TAKE and args[0].is_leaf:
        note_accumulator(result)
    return result


def _with_index(value: Any) -> Any:
    """torch's C++ code would take a bare "npu" for device 0, and not for the current device."""
    if isinstance(value, str | torch.device) and str(value) == "npu":
        return torch.device("npu", devices.current_device())
    return value


_MODE = _Mode()


def active() -> contextlib.AbstractContextManager[None]:
    """torch keeps modes for each thread, and takes one away while it handles a call."""
    return private.function_mode(_MODE)


def _call_in_mode(function: Any, /, *args: Any, **named: Any) -> Any:
    with active():
        return function(*args, **named)


def _init_hooks(original: Any, hooks: Any, pack_hook: Any, unpack_hook: Any) -> None:
    original(hooks, wrapping(_call_in_mode)(pack_hook), unpack_hook)


def patches() -> list[Patch]:
    return [
        (threading.Thread, "_bootstrap_inner", wrapping(_call_in_mode)),
        (torch.autograd.graph.saved_tensors_hooks, "__init__", wrapping(_init_hooks)),
    ]
