"""Strands, which are the host's lines of execution, and the calls that they make."""

import re
from collections.abc import Sequence

from msgspec import Struct

from ..core.task import Task
from ..core.vector_clock import EMPTY, VectorClock, join
from ..trace.model import Lane
from ..trace.recorder import Recorder
from .process import Process


class Wake(Struct, frozen=True, gc=False):
    """Why something on the host became ready to run. The fields are those of its span."""

    cause: str
    after: tuple[int, ...]
    queued_ns: int
    ready_ns: int
    turns: int = 0
    """How many callbacks have passed the wake-up on, each in its own turn of the loop."""
    vector_clock: VectorClock = EMPTY
    """What the waker knew. The woken strand is ordered after it."""


class Strand:
    """An asyncio task, a thread, or the code outside both. Each strand has a lane in the trace."""

    __slots__ = (
        "awaiting", "has_lane", "joined_spans", "lane", "last_span", "may_know_anything", "name",
        "paused_ns", "polls", "process", "span_at_resume", "task_clock", "vector_clock",
        "woken_after", "woken_ns",
    )  # fmt: skip

    def __init__(self, name: str, process: Process) -> None:
        self.name = name if process.rank is None else f"{name} (rank {process.rank})"
        self.process = process
        self.has_lane = False
        """A thread gets its lane only when it first uses the simulation."""
        self.lane = 0
        self.vector_clock = EMPTY
        """What this strand has waited for itself, or has been told of through a hand-over."""
        self.task_clock = EMPTY, EMPTY, EMPTY
        """The checker's cache: the strand's clock, the process's, and the two combined."""
        self.may_know_anything = False
        """Whether the strand has blocked, since its clock was last used, on something unseen."""
        self.woken_after: tuple[int, ...] = ()
        """The spans that the strand's latest wait came after."""
        self.woken_ns = 0
        """When that wait was over."""
        self.last_span: tuple[int, ...] = ()
        """The id of the strand's latest span, if it has one."""
        self.span_at_resume: tuple[int, ...] = ()
        """The value of `last_span` when the strand last resumed."""
        self.joined_spans: list[int] = []
        """The last spans of the tasks that ended while this strand was waiting for them."""
        self.polls = 0
        """How many times in a row the strand has yielded without doing anything."""
        self.paused_ns: int | None = None
        """When the strand last suspended, or None before its first step."""
        self.awaiting: Sequence[Task] = ()
        """The device tasks that the strand is awaiting now."""

    def add_lane(self, recorder: Recorder, loop: int | None = None) -> None:
        """Give the strand its lane. For a task of an event loop, `loop` is that loop's number."""
        self.lane = recorder.lane(Lane(self.name, "host", on_loop=loop is not None, loop=loop or 0))
        self.has_lane = True

    def synchronize_with(self, other: VectorClock) -> None:
        """Order the strand after all that another vector clock covers."""
        own, host = self.vector_clock, self.process.actor
        if other is own or not other:
            return
        if self.process.has_peers and any(
            id > host.vector_clock.get(index, 0) for index, id in other.items()
        ):
            host.vector_clock = join(host.vector_clock, other)
        # The process knows all that its strands know. Sharing its clock keeps checks cheap.
        if other is host.vector_clock or not own:
            self.vector_clock = other
        elif own is not host.vector_clock:
            self.vector_clock = join(own, other)


class HostCall(Struct, gc=False):
    """One call that the program made to the runtime."""

    id: int
    name: str
    site: int
    strand: Strand
    start_ns: int


def task_name(name: str, coroutine: object) -> str:
    """Return the name of an asyncio task's strand.

    asyncio numbers its default names across the whole process, so they would not repeat from run
    to run. Under a task factory, Python 3.13.0 names a task "None" instead.
    """
    return getattr(coroutine, "__name__", "task") if re.fullmatch(r"Task-\d+|None", name) else name
