"""Observers: how the checker, dumps, faults and overflow detection follow a run.

The code that runs a simulation knows only the hooks below. A hook that no observer uses is an
empty list, and so costs almost nothing.
"""

from asyncio import Task as Coroutine
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ...device.memory import Buffer
from .task import Task

if TYPE_CHECKING:
    from .worker import Worker


class Observer:
    """A subclass overrides the hooks that it needs. A task meets its hooks in the order below."""

    def worker_opened(self, worker: "Worker") -> None:
        """A stream, or another queue of a device, has been created."""

    def worker_closed(self, worker: "Worker") -> None:
        """A stream has been destroyed, or the run has ended."""

    def task_launched(self, task: Task, worker: "Worker") -> None:
        """The program has launched a task, which will be queued or stored in a graph.

        The replay of a graph does not call this hook again.
        """

    def task_queued(self, task: Task, worker: "Worker") -> None:
        """A task has its id, and is joining the queue."""

    def task_started(self, task: Task) -> None:
        """A task has its cores. Its body has not been prepared yet."""

    def task_ended(self, task: Task, ready_ns: int, predecessors: Sequence[Task]) -> None:
        """A task's time is over. Its values have not been computed yet.

        The task reached the head of its stream at `ready_ns`, and waited for `predecessors`.
        """

    def task_computed(self, task: Task) -> None:
        """A task's body has computed its values or failed. It may have run the program's code."""

    def task_retired(self, task: Task) -> None:
        """A task is leaving the queue, because it has ended or an abort has discarded it."""

    def buffer_requested(self, buffer: Buffer) -> None:
        """Memory is about to be reserved for `buffer`. An exception refuses the allocation."""

    def block_assigned(self, memory: Buffer, tenant: Buffer, waited_for: Sequence[Task]) -> None:
        """A pool has put `tenant` in a segment's `memory`, after it saw `waited_for` end."""

    def block_released(self, tenant: Buffer) -> None:
        """A pool is taking back the block of a tenant that was freed or dropped."""

    def host_blocked(self, call: str, site: int, start_ns: int, tasks: Sequence[Task]) -> None:
        """A call has blocked its thread from `start_ns` until now, waiting for `tasks`."""

    def host_synchronized(self, tasks: Sequence[Task], site: int) -> None:
        """The call at `site` has told the running strand that `tasks` are done."""

    def host_wait_cancelled(self, tasks: Sequence[Task], site: int) -> None:
        """An await for `tasks` was cancelled. The tasks themselves continue."""

    def coroutine_created(self, coroutine: Coroutine[Any]) -> None:
        """An asyncio task has been created on npuloop's own loop."""

    def coroutine_stepped(self, coroutine: Coroutine[Any]) -> None:
        """An asyncio task on npuloop's own loop has run up to its next await, or to its end."""


class Observers:
    """For each hook, the methods of the observers that override it. The lists change in place."""

    def __init__(self) -> None:
        self.worker_opened: list[Callable[[Worker], None]] = []
        self.worker_closed: list[Callable[[Worker], None]] = []
        self.task_launched: list[Callable[[Task, Worker], None]] = []
        self.task_queued: list[Callable[[Task, Worker], None]] = []
        self.task_started: list[Callable[[Task], None]] = []
        self.task_ended: list[Callable[[Task, int, Sequence[Task]], None]] = []
        self.task_computed: list[Callable[[Task], None]] = []
        self.task_retired: list[Callable[[Task], None]] = []
        self.buffer_requested: list[Callable[[Buffer], None]] = []
        self.block_assigned: list[Callable[[Buffer, Buffer, Sequence[Task]], None]] = []
        self.block_released: list[Callable[[Buffer], None]] = []
        self.host_blocked: list[Callable[[str, int, int, Sequence[Task]], None]] = []
        self.host_synchronized: list[Callable[[Sequence[Task], int], None]] = []
        self.host_wait_cancelled: list[Callable[[Sequence[Task], int], None]] = []
        self.coroutine_created: list[Callable[[Coroutine[Any]], None]] = []
        self.coroutine_stepped: list[Callable[[Coroutine[Any]], None]] = []

    def add(self, observer: Observer) -> None:
        """Start calling the observer's hooks. Adding an observer twice changes nothing."""
        for name, hooks in vars(self).items():
            hook = getattr(observer, name)
            if hook.__func__ is not getattr(Observer, name) and hook not in hooks:
                hooks.append(hook)

    def remove(self, observer: Observer) -> None:
        for name, hooks in vars(self).items():
            if (hook := getattr(observer, name)) in hooks:
                hooks.remove(hook)
