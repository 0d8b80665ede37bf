"""Which tensors an ATen operator reads and writes: what its schema says, and the exceptions."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ....device.memory import Indexed, View
from ..backend.memory import view_of
from ..backend.private import Op, schema_of
from .arguments import map_nested

# In-place operators that do not read what they write, or that keep what they do not write.
_WRITE_ONLY = {
    "fill_", "zero_", "copy_", "normal_", "uniform_", "bernoulli_", "random_", "exponential_",
    "cauchy_", "geometric_", "log_normal_", "masked_fill_", "masked_scatter_", "index_fill_",
    "index_copy_", "scatter_", "index_put_", "_index_put_impl_", "put_", "_foreach_zero_",
    "_foreach_copy_", "_cummax_helper", "_cummin_helper",
}  # fmt: skip
# Operators that touch only the slices that an index names. Each has the names of two of its
# arguments: the tensor, and the index.
_INDEXED = {
    "embedding": ("weight", "indices"),
    **dict.fromkeys(("index", "index_put_", "_index_put_impl_"), ("self", "indices")),
    **dict.fromkeys(("index_select", "gather", "scatter_", "scatter_add_"), ("self", "index")),
    **dict.fromkeys(("index_copy_", "index_fill_", "index_add_"), ("self", "index")),
}
# Arguments that are updated in training, although the schema does not mark them as written.
_WRITTEN_IN_TRAINING = ("running_mean", "running_var")


class Accesses(NamedTuple):
    """The tensors that one call of an operator reads and writes."""

    reads: list[torch.Tensor]
    writes: list[torch.Tensor]
    indexed: dict[int, tuple[int, torch.Tensor]]
    """By a tensor's id: the axis and the indices of the only slices that the call touches."""

    def device_views(self, tensors: list[torch.Tensor]) -> Iterator[View]:
        """Yield the device memory that the call touches in `tensors`: its reads or its writes."""
        for tensor in tensors:
            if tensor.is_cpu:
                continue
            view = view_of(tensor)
            if slices := self.indexed.get(id(tensor)):
                axis, indices = slices
                yield Indexed(view.buffer, view.dtype, view.layout, axis, view_of(indices))
            else:
                yield view


def accesses_of(op: Op, arguments: dict[str, Any]) -> Accesses:
    """Find what a call of `op` reads and writes."""
    schema = schema_of(op)
    accesses = Accesses([], [], {})
    is_write_only = schema.name in _WRITE_ONLY and not arguments.get("accumulate")
    unread = _unread_argument(schema.name, arguments)
    for name, is_written, is_out, _ in schema.arguments:
        value = arguments.get(name)
        if is_written or (name in _WRITTEN_IN_TRAINING and arguments.get("training")):
            map_nested(value, accesses.writes.append)
        if not (is_out or name == unread or (is_written and is_write_only)):
            map_nested(value, accesses.reads.append)
    if schema.name in _INDEXED:
        tensor, index = (arguments[name] for name in _INDEXED[schema.name])
        axis, first = _first_index(index, arguments.get("dim", 0))
        if tensor.ndim and first is not None and first.dtype in (torch.int32, torch.int64):
            accesses.indexed[id(tensor)] = axis % tensor.ndim, first
    return accesses


def _first_index(index: Any, dim: int) -> tuple[int, torch.Tensor | None]:
    """Return the first axis that is indexed, and its indices. A list has one entry an axis."""
    if not isinstance(index, list | tuple):
        return dim, index
    return next(((axis, each) for axis, each in enumerate(index) if each is not None), (0, None))


def _unread_argument(name: str, arguments: dict[str, Any]) -> str:
    """Return the name of an input that this call does not read, or "" if it reads them all."""
    if name.startswith("rrelu_with_noise") and "backward" not in name:
        return "noise"
    beta = arguments.get("beta")  # as in addmm, where a beta of 0 leaves out the addend
    ignores_self = name.startswith(("add", "badd")) and isinstance(beta, int | float) and not beta
    return "self" if ignores_self else ""
