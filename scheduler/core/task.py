"""The task: the one shape of everything that runs on a stream."""

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import ClassVar, Protocol

from msgspec import Struct

from ...device.cores import Stage
from ...device.cost import Cost
from ...device.dtypes import Array
from ...device.errors import TaskError
from ...device.memory import View
from .clock import Action, Steps, forever
from .sites import Sites
from .vector_clock import EMPTY, HOST, Actor, VectorClock

_NO_COST = Cost(0, "modelled")
_NO_ACTOR = Actor(HOST, "host", "", None)


class TaskKind(StrEnum):
    """What a task is. The value is the kind of the task's span in the trace."""

    KERNEL = "kernel"
    COPY = "copy"
    FILL = "fill"
    COLLECTIVE = "collective"
    CALLBACK = "callback"
    RECORD = "record"
    """An event's record, or any other marker in a stream that does no work."""
    WAIT = "wait"


# Python 3.11 is slow to look a member up on its enum, so the hot paths use these names.
KERNEL, COPY, FILL, COLLECTIVE, CALLBACK, RECORD, WAIT = TaskKind


class Dependency:
    """What a task must wait for at the head of its stream: an event, a signal, or other ranks."""

    __slots__ = ()

    decides_duration: ClassVar[bool] = False
    """Whether the task's duration is final once the wait is over. A fuzzer then leaves it alone."""
    spent_ns = 0
    """How much of the task's duration has passed when the wait is over."""

    def queued(self, task: "Task") -> None:
        """The task is about to join a queue. An exception refuses the launch."""

    def wait(self, task: "Task") -> Steps[Sequence["Task"]]:
        """Suspend until the task may start. Return the tasks that it now comes after."""
        yield from ()
        return ()

    def cancel(self, task: "Task") -> None:
        """An abort has discarded the task. This may happen before, during or after `wait`."""

    def describe(self, task: "Task", sites: Sites) -> str:
        """Say what the task waits for. A deadlock report puts the stream's name before this."""
        return f"has yet to finish {task.name!r}"


class Body:
    """The Python code that gives a task its effect."""

    __slots__ = ()

    runs_at_start: ClassVar[bool] = False
    """Whether the body needs `prepare`. Until then, its task's cost and accesses are unknown."""
    marks_known: ClassVar[bool] = False
    """With `values=False`, whether the body itself says which of its writes are known."""

    def prepare(self, task: "Task") -> None:
        """The task has its cores. Set its true cost, reads and writes."""

    def watch_stores(self, look: Callable[[Iterable[View]], None]) -> None:
        """Have `prepare` pass what it has stored to `look`, in the types that it stored."""

    def compute(self, task: "Task") -> None:
        """The task's time is over. Write its values. An exception makes the task fail.

        Values appear only at the end, so that a reader that did not wait sees the old ones.
        """


class Function(Body):
    """A body that calls a function with no arguments."""

    __slots__ = ("_function",)

    def __init__(self, function: Action) -> None:
        self._function = function

    def compute(self, task: "Task") -> None:
        self._function()


class Computation(Body):
    """A body that does nothing but compute its task's writes from its reads.

    With `values=False`, it runs only if they are all small and the reads are known.
    """

    __slots__ = ()

    def traced_inputs(self, task: "Task") -> Sequence[View]:
        """Return the reads that need not be known, because the body only moves their elements or
        combines them by "and" and "or". Each result that does not depend on them is then known."""
        return task.move.sources if task.move else ()

    def skip(self) -> None:
        """The task has ended, and the body will not run."""


class Write(Function, Computation):
    """A computation that copies its reads, or writes values that it has by itself."""

    __slots__ = ()

    def traced_inputs(self, task: "Task") -> Sequence[View]:
        return task.reads


class Invocation(Protocol):
    """What an operator or a kernel was called with."""

    @property
    def inputs(self) -> Sequence[View]: ...
    @property
    def outputs(self) -> Sequence[View]: ...
    def recipe(self) -> dict[str, str]:
        """Return the other arguments and the tiling as text, from which the call can be redone."""


class Move(Protocol):
    """Says that a task only moves some of what it reads, so that those may be unwritten."""

    @property
    def sources(self) -> Sequence[View]:
        """Those of the task's `reads`."""

    def follow(self, marked: Sequence[Array | bool]) -> list[tuple[View, Array | bool]]:
        """Return where the `marked` elements of each source go. A bool is a uniform mask."""


class Task(Struct, eq=False, gc=False):
    """One entry of a stream's queue.

    For speed, Python's cycle collector does not see tasks. So a task that has ended must `forget`
    every object that could lead back to it.
    """

    name: str
    kind: TaskKind
    cost: Cost = _NO_COST
    reads: tuple[View, ...] = ()
    writes: tuple[View, ...] = ()
    body: Body | None = None
    dependency: Dependency | None = None
    stages: Callable[[], Iterable[Stage]] | None = None
    """Gives what the pipes of the task's cores do. The cores are numbered from 0."""
    invocation: Invocation | None = None
    detail: str = ""
    """An operator's inputs and outputs, for the trace."""
    marks: Sequence[tuple[str, Stage]] = ()
    """A kernel's timestamps, each with its label."""
    error: Exception | None = None
    """An error that the task will fail with at its end, instead of computing its values."""
    fusable: bool = True
    """Whether a graph optimizer may replace the task."""
    replaces: Sequence[str] = ()
    """The names of the operators that a graph optimizer replaced with this task."""
    replay: tuple[int, int] | None = None
    """If a graph's replay queued the task: the number of the graph, and of the replay."""

    move: Move | None = None
    launch_ns: int = 0
    """The time that the thread of torch_npu's task queue needs to launch the task. A device has one
    such queue, and each later task of the device goes through it in order."""

    # These fields are set when the task is queued.
    id: int = 0
    call_id: int = 0
    site: int = 0
    queued_ns: int = 0
    actor: Actor = _NO_ACTOR
    allowed: frozenset[str] = frozenset()
    """The kinds of finding that `allow` has switched off for the task."""
    vector_clock: VectorClock = EMPTY
    """The host's vector clock when queued, replaced by the stream's when the task runs."""

    # These fields are set when the task has run.
    done: bool = False
    discarded: bool = False
    """Whether an abort ended the task."""
    failure: TaskError | None = None
    end_ns: int = 0
    waiters: list[Action] | None = None

    @property
    def runs_at_start(self) -> bool:
        """Whether the task is a tile kernel, whose cost and accesses are found by running it."""
        return self.body is not None and self.body.runs_at_start

    def forget(self) -> None:
        self.body = self.dependency = self.stages = self.invocation = self.move = None
        self.error = self.waiters = None

    def when_done(self, action: Action) -> None:
        if self.waiters is None:
            self.waiters = []
        self.waiters.append(action)


class AfterRecord(Dependency):
    """Holds a task until the record of an event has run."""

    __slots__ = ("record",)

    def __init__(self, record: Task) -> None:
        self.record = record

    def wait(self, task: Task) -> Steps[Sequence[Task]]:
        if not self.record.done:
            yield self.record.when_done
        if self.record.discarded:
            yield from forever()
        return (self.record,)

    def describe(self, task: Task, sites: Sites) -> str:
        record = self.record
        at = sites.table[record.site].brief
        fate = ", which an abort discarded" if record.discarded else ""
        return f"waits for the record at {at} on {record.actor.name!r}{fate}"


def awaited_record(task: Task) -> Task | None:
    """Return the record that `task` waits for, if it is a wait for an ordinary event."""
    return task.dependency.record if isinstance(task.dependency, AfterRecord) else None
