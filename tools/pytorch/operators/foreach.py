"""torch's `_foreach_` operators, which torch_npu runs as one kernel if the tensors are alike."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..backend import private
from ..backend.private import Op, schema_of
from .arguments import collect
from .launch import launch
from .records import FOREACH


def foreach_kernels() -> dict[Op, Callable[..., Any]]:
    names = (name + end for name in FOREACH for end in ("", "_"))
    packets = (getattr(private.aten, name) for name in names if hasattr(private.aten, name))
    overloads = (getattr(packet, each) for packet in packets for each in packet.overloads())
    return {
        op: functools.partial(_foreach, op)
        for op in overloads
        if not any(each.is_out for each in schema_of(op).arguments)
    }


def _foreach(op: Op, /, *args: Any, **named: Any) -> Any:
    """Tensors that differ in their device, type or shape get a kernel each, as torch's own do.

    So do the calls whose errors only the operators on single tensors raise at once.
    """
    lists = [each for each in args if type(each) is list and collect(each)]
    tensors = collect(args)
    is_alike = (
        len({(each.device, each.dtype) for each in tensors}) == 1
        and all(each.is_contiguous() and each.is_floating_point() for each in tensors)
        and len({tuple(tensor.shape for tensor in each) for each in lists}) == 1
    )
    is_in_place = schema_of(op).arguments[0].is_written
    may_be_refused = collect([*args, *named.values()], complex) or (
        is_in_place
        and not torch.is_inference_mode_enabled()
        and any(each.is_inference() for each in args[0])
    )
    if may_be_refused or not is_alike:
        return private.call_generic_kernel(op, *args, **named)
    results = launch(op, *args, **named)
    if is_in_place:
        torch.autograd.graph.increment_version(args[0])
    return results
