"""The record of a run, as users hold it."""

import functools
import os
from operator import attrgetter
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from ...device.units import show_time
from . import file
from .model import Block, Header, Span
from .selection import Selection


class _Named(Protocol):
    @property
    def name(self) -> str: ...


class Trace:
    def __init__(self, header: Header, body: Block) -> None:
        self._header, self._body = header, body
        self.chip, self.devices, self.seed = header.chip, header.devices, header.seed
        self.lanes, self.sites, self.memory = body.lanes, body.sites, body.memory

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Trace":
        return Trace(*file.read(Path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        file.write(Path(path), self._header, self._body)

    @functools.cached_property
    def spans(self) -> Selection:
        return Selection(sorted(self._body.spans, key=attrgetter("start_ns", "id")))

    @property
    def start_ns(self) -> int:
        return self.spans[0].start_ns if self.spans else 0

    @functools.cached_property
    def duration_ns(self) -> int:
        """From the start of the first span to the end of the last."""
        return max((span.end_ns for span in self.spans), default=0) - self.start_ns

    def select(
        self,
        stream: str | _Named | None = None,
        kind: str | None = None,
        name: str | None = None,
        device: int | None = None,
    ) -> Selection:
        """The spans that match everything given. A stream is matched by its name."""
        stream = getattr(stream, "name", stream)
        selection = Selection(
            span
            for span in self.spans
            if (stream is None or span.stream == stream)
            and (kind is None or span.kind == kind)
            and (name is None or span.name == name)
            and (device is None or self.lanes[span.lane].device == device)
        )
        selection.trace = self
        return selection

    def _of(self, spans: list[Span]) -> "Trace":
        return Trace(self._header, replace(self._body, spans=spans))

    def __repr__(self) -> str:
        return f"<Trace of {len(self.spans)} spans over {show_time(self.duration_ns)}>"
