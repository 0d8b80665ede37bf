"""What a kernel prints: a bounded area for each block, shown in block order once it has run."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ...device.cores import Step
from ...device.errors import ArgumentError, expect
from ...device.memory import View

if TYPE_CHECKING:
    from .run import Run

_HEAD_BYTES, _RECORD_BYTES, _TIMESTAMP_BYTES = 48, 8, 24


class Area:
    def __init__(self, run: "Run") -> None:
        self._run, self._room, self._lost = run, run.chip.print_area_bytes - _HEAD_BYTES, 0
        self._texts: list[str] = []
        self.timestamps: list[tuple[str, Step]] = []

    def say(self, kind: str, text: str) -> None:
        if self._takes(kind, len(text.encode(errors="replace"))):
            self._texts.append(text.removesuffix("\n"))

    def tensor(self, view: View, memory: str, label: str) -> None:
        if self._takes("tensor", view.nbytes):
            about = (
                f"{label or view.buffer.name}: {view.dtype}{list(view.layout.shape)} in {memory}"
            )
            values = (
                np.array2string(view.array(), threshold=view.layout.size)
                if self._run.values
                else "(no values)"
            )
            self._texts.append(f"{about}\n{values}")

    def timestamp(self, label: str, step: Step) -> None:
        if self._takes("timestamp", _TIMESTAMP_BYTES):
            self.timestamps.append((label, step))

    def _takes(self, kind: str, size: int) -> bool:
        """Once a record is lost, so are all later ones, so that what is shown has no holes."""
        if kind not in self._run.kernel_data:
            return False
        self._room -= _RECORD_BYTES + size
        self._lost += self._room < 0
        return self._room >= 0

    def lines(self) -> Iterator[str]:
        for text in self._texts:
            yield from text.split("\n")
        if self._lost:
            yield f"(its print area was full: {self._lost} more records were lost)"


def shown(name: str, areas: Iterable[tuple[str, Area]]) -> str:
    return "\n".join(f"[{name}, {label}] {line}" for label, area in areas for line in area.lines())


def formatted(format: str, values: tuple[Any, ...]) -> str:
    expect(format, str, "a kernel's message")
    try:
        return format % values if values else format
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{format!r} cannot format {values!r}: {error}") from None
