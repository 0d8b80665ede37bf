"""What a reader takes from a profiler's files, before it becomes a trace."""

import functools
import re
from typing import Literal

from msgspec import Struct, field

from ....device.cost import Resource
from ....scheduler.trace.model import Lane, MemoryChange, StepTotals

_FRAME = re.compile(r"(.+?\.py)\((\d+)\)")
_LIBRARY_FILE = re.compile(
    r"(site|dist)-packages[/\\]|[/\\]lib[/\\]python\d|^(torch\w*|multiprocessing|importlib)/"
    r"|^(threading|runpy|contextlib|queue|selectors|typing|functools|abc|enum)\.py$"
)

SourceLine = tuple[str, int]


class Slice(Struct, eq=False):
    """An event of a profile before it becomes a span, with times on the profiler's own clock."""

    name: str
    kind: str
    lane: Lane
    start_ns: int
    end_ns: int
    id: int = 0
    after: tuple["Slice", ...] = ()
    """The slices that this one waited for."""
    inferred: bool = False
    operator: str = ""
    line: SourceLine | None = None

    # These describe a slice of the host.
    role: Literal["", "operator", "enqueue", "dequeue"] = ""
    """What the slice is in the framework. The last two are the ends of torch_npu's task queue."""
    number: int = -1
    """An operator's sequence number in autograd, or the id that an enqueue and a dequeue share."""
    outer_call: "Slice | None" = None
    """For a call inside another call, the outermost one."""

    # These describe a task of a device.
    launch: "Slice | None" = None
    """The host call that queued the task."""
    caller: "Slice | None" = None
    """The framework's operator that queued the task, if the profile links the two."""
    queued_ns: int | None = None
    connection: int = -1
    """The id that the vendor's profiler gives to a task and to the call that queued it."""
    resource: Resource | None = None
    copied_bytes: int = 0
    basis: str = "measured"
    detail: str = ""
    type: str = ""
    dtypes: str = ""
    formats: str = ""
    step: int | None = None

    # These describe a collective, or a part of one.
    group: str = ""
    collective: "Slice | None" = None
    """The collective that this task is a part of."""
    transfer_ns: int | None = None
    """The most time in which the collective can have moved data, if the profile says."""
    awaited_rank: int | None = None
    """The rank, as its group numbers it, that the collective waited for longest."""
    arrived_ns: int | None = None
    """When the last of the profile's ranks reached the collective."""
    peer_ids: tuple[int, ...] = ()


class Traffic(Struct):
    """What a rank's collectives of one group moved over a link. The group numbers the ranks."""

    group: str
    step: int | None
    peer: int | None
    kind: str
    collectives: int
    bytes: int
    ns: int


class Capture(Struct, dict=True):
    """What one file, or all the files of one rank, hold."""

    source: str
    """The kind of file, as in `Header.source`."""
    slices: list[Slice] = field(default_factory=list)
    chip: str = ""
    rank: int | None = None
    base_ns: int = 0
    """The time from which the slices' times count."""
    is_simulated: bool = False
    totals: dict[str, int] = field(default_factory=dict)
    steps: list[StepTotals] = field(default_factory=list)
    memory: list[MemoryChange] = field(default_factory=list)
    traffic: list[Traffic] = field(default_factory=list)
    rank_in_group: dict[str, int] = field(default_factory=dict)
    """This rank's own number in each of its communication groups."""
    notes: list[str] = field(default_factory=list)

    @functools.cached_property
    def collectives(self) -> list[Slice]:
        """The collectives, once all the slices have been read."""
        return [each for each in self.slices if each.kind == "collective"]


@functools.lru_cache(4096)
def users_line(stack: str) -> SourceLine | None:
    """Return the innermost line of a Python call stack that is not a library's, if there is one."""
    for frame in stack.split(";"):
        if (found := _FRAME.match(frame.strip())) and not _LIBRARY_FILE.search(found[1]):
            return found[1], int(found[2][:9])
    return None


def step_number(text: object) -> int | None:
    """Read a step such as "13", "13.0" or "step13". A profile with no steps leaves it empty."""
    found = re.fullmatch(r"(?:step)?([0-9]{1,9})(?:\.0)?", str(text).strip(), re.I)
    return int(found[1]) if found else None
