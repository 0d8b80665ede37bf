"""Lines of execution on the host, and what wakes them."""

import re
from collections.abc import Sequence

from msgspec import Struct

from ..task import Task
from ..trace.model import Lane
from ..trace.recorder import Recorder


class Wake(Struct, frozen=True, gc=False):
    """Why something on the host became ready to run."""

    cause: str
    after: tuple[int, ...]
    queued_ns: int
    ready_ns: int


class Strand:
    """A task, a thread, or the code outside any. Each has a lane in the trace."""

    __slots__ = ("awaiting", "lane", "last_span", "name", "paused_ns", "resumption")

    def __init__(self, name: str, recorder: Recorder) -> None:
        self.name, self.lane = name, recorder.lane(Lane(name, "host"))
        self.last_span: tuple[int, ...] = ()
        self.resumption: tuple[int, ...] = ()
        """`last_span` as it was when the strand last resumed."""
        self.paused_ns: int | None = None
        self.awaiting: Sequence[Task] = ()


def task_name(name: str, coroutine: object) -> str:
    """asyncio's default names are numbered by the process, so they would not repeat.

    Under a task factory, Python 3.13.0 names a task "None" instead.
    """
    return getattr(coroutine, "__name__", "task") if re.fullmatch(r"Task-\d+|None", name) else name
