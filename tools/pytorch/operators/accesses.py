"""Which tensors a call of an ATen operator reads and writes, by its schema and its record."""

from typing import Any, NamedTuple

import torch

from ....device.memory import View
from ..backend.memory import view_of
from ..backend.private import Op, schema_of
from .arguments import collect, map_nested
from .records import Arguments, Record
from .selections import Selected, Selector

SELECTING_ARGUMENTS = "dim", "index", "indices", "mask"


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
        needed: dict[str, Any] = {
            name: map_nested(
                arguments[name], lambda t: t.clone().numpy() if t.is_cpu else view_of(t)
            )
            for name in SELECTING_ARGUMENTS
            if name in arguments
        }
        return Selected(view.buffer, view.dtype, view.layout, self.select, needed)


class Accesses(NamedTuple):
    reads: list[Access]
    writes: list[Access]


def accesses_of(op: Op, record: Record, arguments: Arguments) -> Accesses:
    accesses = Accesses([], [])
    unread, also_written = record.unread(arguments), record.also_writes(arguments)
    for name, is_written, is_out, _ in schema_of(op).arguments:
        if not (tensors := collect(arguments.get(name))):
            continue
        select = None
        if record.gathers and name == record.gathers[0]:
            select = record.gathers[1]
        elif is_written and name == "self":
            select = record.scatters
        found = [Access(name, each, select if each.ndim else None) for each in tensors]
        if is_written or name in also_written:
            accesses.writes.extend(found)
        if not (is_out or name in unread or (is_written and record.overwrites)):
            accesses.reads.extend(found)
    return accesses
