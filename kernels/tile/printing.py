"""What a kernel prints. Each block has an area of limited size, shown after the kernel has run."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ...device.cores import Step
from ...device.errors import ArgumentError, expect
from ...device.memory import View
from ...device.text import printable
from ...scheduler.check.known_values import are_known
from . import bits
from .context import RunContext

_AREA_HEADER_BYTES = 48
_RECORD_HEADER_BYTES = 8
_TIMESTAMP_BYTES = 24


class PrintArea:
    """The texts, tensors and timestamps that one block has printed."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._free_bytes = context.chip.print_area_bytes - _AREA_HEADER_BYTES
        self._lost_records = 0
        self._texts: list[str] = []
        self.timestamps: list[tuple[str, Step]] = []

    def add_text(self, kind: str, text: str) -> None:
        if self._reserve(kind, len(text.encode(errors="replace"))):
            self._texts.append(text.removesuffix("\n"))

    def add_tensor(self, view: View, memory: str, label: str) -> None:
        if not self._reserve("tensor", view.nbytes):
            return
        name = printable(label or view.buffer.name)
        heading = f"{name}: {view.dtype}{list(view.layout.shape)} in {memory}"
        values = "(no values)"
        if self._context.values or (self._context.known_values and are_known([bits.stored(view)])):
            values = np.array2string(bits.read(view), threshold=view.layout.size)
        self._texts.append(f"{heading}\n{values}")

    def add_timestamp(self, label: str, step: Step) -> None:
        if self._reserve("timestamp", _TIMESTAMP_BYTES):
            self.timestamps.append((label, step))

    def _reserve(self, kind: str, size: int) -> bool:
        """Take room for a record, and return whether the record is kept.

        Once a record is lost, all later ones are lost too, so that the output has no holes.
        """
        if kind not in self._context.kernel_data:
            return False
        self._free_bytes -= _RECORD_HEADER_BYTES + size
        if self._free_bytes < 0:
            self._lost_records += 1
        return self._free_bytes >= 0

    def lines(self) -> Iterator[str]:
        for text in self._texts:
            yield from text.split("\n")
        if self._lost_records:
            yield f"(its print area was full: {self._lost_records} more records were lost)"


def printed_text(name: str, areas: Iterable[tuple[str, PrintArea]]) -> str:
    """What the kernel `name` printed, block by block. Each area comes with its block's label."""
    name = printable(name)
    return "\n".join(f"[{name}, {label}] {line}" for label, area in areas for line in area.lines())


def format_message(format: str, values: tuple[Any, ...]) -> str:
    expect(format, str, "a kernel's message")
    try:
        return format % values if values else format
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{format!r} cannot format {values!r}: {error}") from None
