"""The records that a trace is made of.

Stored traces hold these as arrays, so a field may only be added at the end, with a default.
"""

from pathlib import PurePath
from typing import Literal

from msgspec import Struct, field

from ...device.cost import Cost

KINDS = (
    "kernel", "copy", "fill", "collective", "callback", "record", "wait", "step", "other",
    "host", "blocked", "await", "range", "pipe", "mark",
)  # fmt: skip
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
    on_loop: bool = False
    """Whether it is a task of the event loop, which runs one at a time."""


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
    """Every task of a device has one, and no other span."""
    detail: str = ""
    """An operator's inputs and outputs."""
    inferred: bool = False
    """Whether `after` is a guess from the times in a profile."""
    turns: int = 0
    """For an await, the turns of the loop that its wake-up took beyond the first."""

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
    source: str = ""
    """For an imported profile, what kind of file it was."""
    times: str = "simulated"
    origin_ns: int = 0
    """The profiler's own clock at time 0."""
    totals: dict[str, int] = {}
    changes: list[str] = []
    """What a what-if has changed."""
    notes: list[str] = []
    cut_short: bool = False


class Report(Struct, frozen=True):
    """A finding of the run."""

    kind: str
    severity: str
    sites: tuple[str, ...]
    fix: str
    text: str


class Block(Struct):
    """A stretch of a run. Its spans refer only to lanes and sites in it or in earlier blocks."""

    lanes: list[Lane] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    memory: list[MemoryChange] = field(default_factory=list)
    findings: list[Report] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Those that came after the header was written. Reading moves them there."""
