"""Which tensors a call of an ATen operator reads and writes, by its schema and its record."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ....device.memory import View
from ....device.selection import Selector
from ..backend.memory import view_of
from ..backend.private import Op, schema_of
from .arguments import collect, map_nested
from .records import Arguments, Record


class Access(NamedTuple):
    argument: str
    tensor: torch.Tensor
    select: Selector | None
    """Selects the only elements that the call touches."""

    def view(self, arguments: Arguments) -> View:
        """Return the simulated memory of an access by a task."""
        view = view_of(self.tensor)
        if not self.select:
            return view
        return self.select.of(view, deciding(self.select, arguments, on_host_or_view))


def deciding(
    select: Selector, arguments: Arguments, convert: Callable[[Any], Any], kind: type = torch.Tensor
) -> Arguments:
    """Return the arguments that select, with each instance of `kind` converted."""
    names = {key.partition(".")[0] for key in select.by}
    return {name: map_nested(arguments[name], convert, kind) for name in names & arguments.keys()}


def on_host_or_view(tensor: torch.Tensor) -> Any:
    return tensor.clone().numpy() if tensor.is_cpu else view_of(tensor)


class Accesses(NamedTuple):
    reads: list[Access]
    writes: list[Access]


def accesses_of(op: Op, record: Record, arguments: Arguments) -> Accesses:
    accesses = Accesses([], [])
    unread, also_written = record.unread(arguments), record.also_writes(arguments)
    for name, is_written, is_out, _ in schema_of(op).arguments:
        if not (tensors := collect(arguments.get(name))):
            continue
        select = record.selects.get(name)
        if not select and is_written and name == "self":
            select = record.scatters
        found = [Access(name, each, select if each.ndim else None) for each in tensors]
        if is_written or name in also_written:
            accesses.writes.extend(found)
        if not (is_out or name in unread or (is_written and record.overwrites)):
            accesses.reads.extend(found)
    return accesses
