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
    """A line of the user's program. `str(site)` gives "file:line".

    Attributes:
        file: The path of the source file, or "<unknown>".
        line: The line number, or 0 if it is unknown.
        text: The source code of the line.
        variable: The variable to which the line assigns the call's result, if there is one.
        replayed_at: For a task of a graph, the index of the site that replayed it. Otherwise 0.
    """

    file: str
    line: int
    text: str
    variable: str
    replayed_at: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def brief(self) -> str:
        """The file's name without its folder, and the line number, as in "serve.py:12"."""
        return f"{PurePath(self.file).name}:{self.line}"


class Lane(Struct, frozen=True, array_like=True):
    """A row of the timeline: a stream, a host task, a core's pipe, or blocking copies.

    Attributes:
        name: The name of the stream, host task, thread or pipe.
        kind: "stream", "host", "pipe", or "blocking" for the blocking copies of a device.
        device: The index of the device, or None for a lane of the host.
        priority: A stream's priority.
        on_loop: Whether the lane is a task of the event loop, which runs one task at a time.
        loop: The number of that loop. Each rank has its own, and so may any thread.
    """

    name: str
    kind: Literal["stream", "host", "pipe", "blocking"]
    device: int | None = None
    priority: int = 0
    on_loop: bool = False
    loop: int = 0


class VendorFacts(Struct, frozen=True, array_like=True, gc=False):
    """What a real profiler says about a task, beyond its times and shapes.

    Attributes:
        type: The vendor's type of kernel, such as "MatMulV2".
        dtypes: The data types of the inputs and outputs, written as `Span.detail` is.
        formats: Their memory formats, written in the same way.
        step: The profiler's step that the task belongs to, if a table names it.
        group: The communication group of a collective.
        absent_wait_ns: The part of a collective's cost in which it waited for ranks that are not
            in the profile.
        absent_rank: The rank that it waited for in that time, if the profile names it.
    """

    type: str = ""
    dtypes: str = ""
    formats: str = ""
    step: int | None = None
    group: str = ""
    absent_wait_ns: int = 0
    absent_rank: int | None = None


class Span(Struct, frozen=True, array_like=True, gc=False):
    """An interval of time on a lane: a device task, a host call, a wait or a range.

    docs/traces.md lists the kinds and the causes.

    Attributes:
        id: A number that is unique in the trace.
        name: The name of the task, call or range.
        kind: What the span is, such as "kernel", "copy", "wait" or "host".
        lane: An index into `Trace.lanes`.
        start_ns: When the span started.
        end_ns: When the span ended.
        site: An index into `Trace.sites`, for the line that made the call.
        stream: The name of a task's stream. It is None for a blocking copy, and for other spans.
        queued_ns: When a task was queued. For an await, when its timer or wait was set up.
        ready_ns: When a task reached the head of its stream. For an await, when its timer or
            wait fired.
        cause: What the span last waited for, such as "event" or "cores".
        after: The ids of the spans behind that cause.
        parent: The id of the host call that queued a task, or of the task that a pipe or a
            collective's part works for.
        cost: What a task asks of the chip. Every device task has a cost, and no other span has.
        detail: An operator's inputs and outputs.
        inferred: Whether `after` is a guess from the times in a profile.
        turns: For an await, the turns of the event loop that its wake-up took beyond the first.
        operator: In a real profile, the framework's operator behind a task, such as "aten::mm".
        vendor: In a real profile, what else the profiler says about a task.
        launch_ns: The time in which torch_npu's task queue launched a task. It ends at `queued_ns`.
    """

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
    after: tuple[int, ...] = ()
    parent: int | None = None
    cost: Cost | None = None
    detail: str = ""
    inferred: bool = False
    turns: int = 0
    operator: str = ""
    vendor: VendorFacts | None = None
    launch_ns: int = 0

    @property
    def duration_ns(self) -> int:
        """The time from the span's start to its end."""
        return self.end_ns - self.start_ns


class MemoryChange(Struct, frozen=True, array_like=True, gc=False):
    """An allocation or a release of device memory.

    Attributes:
        ns: When the change happened.
        device: The index of the device.
        bytes: The size: positive for an allocation, and negative for a release.
        name: The name of the tensor or buffer.
    """

    ns: int
    device: int
    bytes: int
    name: str


class StepTotals(Struct, frozen=True):
    """The totals that a profiler wrote for one step of one rank, in nanoseconds, by its names."""

    rank: int
    step: int | None
    totals: dict[str, int]


class LinkUse(Struct, frozen=True):
    """What one communication group moved over one link.

    Attributes:
        rank: The rank at this end of the link.
        peer: The rank at the other end, or None if the profile does not name it.
        kind: The kind of link, such as "HCCS" or "RDMA".
        group: The name of the communication group.
        step: The profiler's step, if the profile has steps.
        collectives: How many collectives used the link.
        bytes: The bytes that the link carried.
        ns: The time in which it carried them.
    """

    rank: int
    peer: int | None
    kind: str
    group: str
    step: int | None
    collectives: int
    bytes: int
    ns: int

    @property
    def gb_s(self) -> float:
        """The link's bandwidth while it carried data."""
        return self.bytes / max(self.ns, 1)


class Header(Struct, frozen=True):
    """The facts about a whole run, which a trace file holds in its first frame."""

    chip: dict[str, object]
    """The whole profile, as plain data, so that old traces still open when profiles grow."""
    devices: int
    seed: int
    source: str = ""
    """For an imported profile, the kind of file that it came from. Empty for a simulation."""
    times: str = "simulated"
    origin_ns: int = 0
    """The profiler's own clock at time 0."""
    totals: dict[str, int] = {}
    """The totals that a profiler wrote, in nanoseconds and under its own names."""
    changes: list[str] = []
    """What a what-if has changed."""
    notes: list[str] = []
    cut_short: bool = False
    has_hand_overs: bool = False
    """Whether the run recorded the hand-overs that did not have to wait."""
    steps: list[StepTotals] = []
    links: list[LinkUse] = []
    """The links' traffic, as a profiler measured it."""


class Report(Struct, frozen=True):
    """A finding of the run, in the form that a trace stores.

    Attributes:
        kind: The kind of finding, such as "race".
        severity: "error" or "advice".
        sites: The lines of the program that are involved, each as "file:line".
        fix: What to change in the program.
        text: The whole report, as it is printed.
        accesses: For a race, the role of each side, such as "write", and the id of its span.
    """

    kind: str
    severity: str
    sites: tuple[str, ...]
    fix: str
    text: str
    accesses: tuple[tuple[str, int], ...] = ()


class Block(Struct):
    """The records of a part of a run, or of all of it.

    A block's spans refer only to the lanes and sites of the same block or of earlier blocks.
    """

    lanes: list[Lane] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    memory: list[MemoryChange] = field(default_factory=list)
    findings: list[Report] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Notes that came after the header was written. Reading a file moves them to the header."""
