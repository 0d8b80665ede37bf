"""Which tensors an ATen operator reads and writes: what its schema says, and the exceptions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .private import Op, schema_of

# In-place operators that do not read what they write, or that keep what they do not write.
_ONLY_WRITE = {
    "fill_", "zero_", "copy_", "normal_", "uniform_", "bernoulli_", "random_", "exponential_",
    "cauchy_", "geometric_", "log_normal_", "masked_fill_", "masked_scatter_", "index_fill_",
    "index_copy_", "scatter_", "index_put_", "_index_put_impl_", "put_", "_foreach_zero_",
    "_foreach_copy_", "_cummax_helper", "_cummin_helper",
}  # fmt: skip
# For those that touch only the slices that an index names: the tensor, and the index.
_PICKS = {
    "embedding": ("weight", "indices"),
    **dict.fromkeys(("index", "index_put_", "_index_put_impl_"), ("self", "indices")),
    **dict.fromkeys(("index_select", "gather", "scatter_", "scatter_add_"), ("self", "index")),
    **dict.fromkeys(("index_copy_", "index_fill_", "index_add_"), ("self", "index")),
}
_UNDECLARED = ("running_mean", "running_var")


class Accesses(NamedTuple):
    reads: list[torch.Tensor]
    writes: list[torch.Tensor]
    picked: dict[int, tuple[int, torch.Tensor]]
    """By a tensor's id: the axis and the indices of the only slices that are touched."""


def by_name(op: Op, args: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    return {
        each.name: value for each, value in zip(schema_of(op).arguments, args, strict=False)
    } | named


def mapped(value: Any, change: Callable[[Any], Any], kind: type = torch.Tensor) -> Any:
    if isinstance(value, kind):
        return change(value)
    if type(value) is list or type(value) is tuple:
        return type(value)([mapped(each, change, kind) for each in value])
    return value


def accesses(op: Op, arguments: dict[str, Any]) -> Accesses:
    schema, found = schema_of(op), Accesses([], [], {})
    overwrites = schema.name in _ONLY_WRITE and not arguments.get("accumulate")
    unused = _unread(schema.name, arguments)
    for name, is_written, is_out, _ in schema.arguments:
        value = arguments.get(name)
        if is_written or (name in _UNDECLARED and arguments.get("training")):
            mapped(value, found.writes.append)
        if not (is_out or name == unused or (is_written and overwrites)):
            mapped(value, found.reads.append)
    if schema.name in _PICKS:
        tensor, index = (arguments[name] for name in _PICKS[schema.name])
        listed = (
            enumerate(index)
            if isinstance(index, list | tuple)
            else [(arguments.get("dim", 0), index)]
        )
        axis, first = next(((at, each) for at, each in listed if each is not None), (0, None))
        if tensor.ndim and first is not None and first.dtype in (torch.int32, torch.int64):
            found.picked[id(tensor)] = axis % tensor.ndim, first
    return found


def _unread(name: str, arguments: dict[str, Any]) -> str:
    if name.startswith("rrelu_with_noise") and "backward" not in name:
        return "noise"
    beta = arguments.get("beta")  # as in addmm, where a beta of 0 leaves out the addend
    leaves_out = name.startswith(("add", "badd")) and isinstance(beta, int | float) and not beta
    return "self" if leaves_out else ""
