"""Lines of execution on the host, and what wakes them."""

import re
from collections.abc import Sequence

from msgspec import Struct

from ..core.task import Task
from ..trace.model import Lane
from ..trace.recorder import Recorder


class Wake(Struct, frozen=True, gc=False):
    """Why something on the host became ready to run."""

    cause: str
    after: tuple[int, ...]
    queued_ns: int
    ready_ns: int
    turns: int = 0
    """How many callbacks have passed it on, each in a turn of the loop."""


class Strand:
    """A task, a thread, or the code outside any. Each has a lane in the trace."""

    __slots__ = (
        "awaiting",
        "joined",
        "lane",
        "last_span",
        "name",
        "paused_ns",
        "polls",
        "resumption",
    )

    def __init__(self, name: str, recorder: Recorder, on_loop: bool = False) -> None:
        self.name, self.lane = name, recorder.lane(Lane(name, "host", on_loop=on_loop))
        self.last_span: tuple[int, ...] = ()
        self.resumption: tuple[int, ...] = ()
        """`last_span` as it was when the strand last resumed."""
        self.joined: list[int] = []
        """The last spans of tasks that it was listening for, and that have ended since."""
        self.polls = 0
        """Bare yields in a row."""
        self.paused_ns: int | None = None
        self.awaiting: Sequence[Task] = ()


def task_name(name: str, coroutine: object) -> str:
    """asyncio's default names are numbered by the process, so they would not repeat.

    Under a task factory, Python 3.13.0 names a task "None" instead.
    """
    return getattr(coroutine, "__name__", "task") if re.fullmatch(r"Task-\d+|None", name) else name
