"""The one shape of everything that runs on a stream."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, cast

from msgspec import Struct

from ...device.cores import Stage
from ...device.cost import Cost
from ...device.errors import TaskError
from ...device.memory import View
from ..check.findings import Kinds
from .clock import Action
from .vector_clock import HOST, Actor, Known

if TYPE_CHECKING:
    from ..debug.dumps.watch import Watch

_INSTANT = Cost(0, "modelled")
_NOBODY = Actor(HOST, "host", "", None)


class Gate:
    """What a task waits for that is not known when it is queued: a signal, or other ranks."""

    def queued(self, task: "Task") -> None:
        pass

    async def enter(self, task: "Task") -> Sequence["Task"]:
        """Hold the task, and give those that it then comes after."""
        raise NotImplementedError

    def start(self, task: "Task") -> None:
        """The task has its cores. A kernel only now finds out what it costs and touches."""

    def leave(self, task: "Task") -> None:
        pass

    def describe(self, task: "Task") -> str:
        """Why the task is held, for a deadlock report."""
        return "is held"


class Task(Struct, eq=False, gc=False):
    """Hidden from the cycle collector for speed: `forget` drops all that could lead back to it."""

    name: str
    kind: str
    cost: Cost = _INSTANT
    reads: tuple[View, ...] = ()
    writes: tuple[View, ...] = ()
    run: Action | None = None
    """Computes the values. Called at the task's end, so that a reader who is early sees none."""
    awaits: "Task | None" = None
    stages: Callable[[], Iterable[Stage]] | None = None
    """What its cores' pipes do, with cores numbered from 0."""
    gate: Gate | None = None
    call_of: object = None
    """For an operator, what it was called with."""
    detail: str = ""
    marks: Sequence[tuple[str, Stage]] = ()
    """A kernel's timestamps, by name."""
    watch: "Watch | None" = None

    # Set when it is queued.
    id: int = 0
    call: int = 0
    site: int = 0
    queued_ns: int = 0
    actor: Actor = _NOBODY
    allowed: Kinds = frozenset()
    known: Known = cast(Known, None)
    """What the host knew then. Once the task has run, all that came before it."""

    # Set when it has run.
    done: bool = False
    discarded: bool = False
    failure: TaskError | None = None
    end_ns: int = 0
    waiters: list[Action] | None = None

    def forget(self) -> None:
        self.run = self.stages = self.call_of = self.watch = None
        self.awaits = self.gate = self.waiters = None

    def when_done(self, action: Action) -> None:
        if self.waiters is None:
            self.waiters = []
        self.waiters.append(action)
