"""Strands, which are the host's lines of execution, and the calls that they make."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from ..core.task import Task
from ..trace.model import Lane
from ..trace.recorder import Recorder

if TYPE_CHECKING:
    from .process import Process


class Wake(Struct, frozen=True, gc=False):
    """Why something on the host became ready to run. The fields are those of its span."""

    cause: str
    after: tuple[int, ...]
    queued_ns: int
    ready_ns: int
    turns: int = 0
    """How many callbacks have passed the wake-up on, each in its own turn of the loop."""


class Strand:
    """An asyncio task, a thread, or the code outside both. Each strand has a lane in the trace."""

    __slots__ = (
        "awaiting", "joined_spans", "lane", "last_span", "name", "paused_ns", "polls", "process",
        "span_at_resume",
    )  # fmt: skip

    def __init__(
        self, name: str, process: "Process", recorder: Recorder, on_loop: bool = False
    ) -> None:
        self.name = name
        self.process = process
        self.lane = recorder.lane(Lane(name, "host", on_loop=on_loop))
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


class HostCall(Struct):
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
