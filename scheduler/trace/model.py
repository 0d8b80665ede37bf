"""The records that a trace is made of.

Stored traces hold these as arrays, so a field may only be added at the end, with a default.
"""

from pathlib import PurePath
from typing import Literal

from msgspec import Struct, field

from ...device.cost import Cost

WAITS = frozenset({"wait", "await", "blocked"})
"""The kinds of span in which nothing works."""


class Site(Struct, frozen=True, array_like=True):
    """A line of the user's program."""

    file: str
    line: int
    text: str
    variable: str
    """What the line assigns the call's result to, if anything."""
    replayed_at: int = 0
    """For a task of a graph, the number of the site that replayed it."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def brief(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}"


class Lane(Struct, frozen=True, array_like=True):
    """A row of the timeline: a stream, a host task, a core's pipe, or blocking copies."""

    name: str
    kind: Literal["stream", "host", "pipe", "blocking"]
    device: int | None = None
    priority: int = 0


class Span(Struct, frozen=True, array_like=True, gc=False):
    """An interval on a lane. docs/traces.md lists the kinds and the causes."""

    id: int
    name: str
    kind: str
    lane: int
    start_ns: int
    end_ns: int
    site: int
    stream: str | None = None
    queued_ns: int | None = None
    ready_ns: int | None = None
    cause: str | None = None
    """What it was last waiting for."""
    after: tuple[int, ...] = ()
    """The ids of the spans behind that cause."""
    parent: int | None = None
    """The id of the host call that queued a task, or of the task that a pipe works for."""
    cost: Cost | None = None

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns


class MemoryChange(Struct, frozen=True, array_like=True, gc=False):
    ns: int
    device: int
    bytes: int
    """Reserved if positive, given back if negative."""
    name: str


class Header(Struct, frozen=True):
    chip: dict[str, object]
    """The whole profile, as plain data, so that old traces still open when profiles grow."""
    devices: int
    seed: int


class Block(Struct):
    """A stretch of a run. Its spans refer only to lanes and sites in it or in earlier blocks."""

    lanes: list[Lane] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    memory: list[MemoryChange] = field(default_factory=list)
