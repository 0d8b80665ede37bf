"""A capture under way: which streams it has drawn in, what it has stored, and what it forbids."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING

from ...device.errors import CaptureError, Code, one_of
from ..check.findings import allowed
from ..core.task import Task
from ..memory.heap import Lease

if TYPE_CHECKING:
    from ..core.worker import Worker
    from ..host.runtime import Host


class CaptureMode(IntEnum):
    GLOBAL = 0
    THREAD_LOCAL = 1
    RELAXED = 2


_caller_mode = ContextVar("npuloop.capture_mode", default=CaptureMode.GLOBAL)


@contextlib.contextmanager
def capture_mode(mode: str) -> Iterator[None]:
    """Change which captures refuse this caller's blocking copies: "relaxed" allows them all."""
    token = _caller_mode.set(one_of(CaptureMode, mode, "capture_mode"))
    try:
        yield
    finally:
        _caller_mode.reset(token)


@dataclass(eq=False)
class Node:
    task: Task
    """A template, which each replay copies."""
    worker: "Worker"
    watched: bool = False
    """Whether its outputs are watched for overflow."""
    updatable: bool = False
    updates: list[Task] = field(default_factory=list)
    """Replacements that have been queued, but have not taken effect."""
    replays: dict[object, Callable[[Task], None]] = field(default_factory=dict)
    """For each queued copy of it, what to tell of a new replacement."""


@dataclass(eq=False)
class TaskGroup:
    """Captured tasks that `stream.update` can replace."""

    _capture: "Capture"
    _site: int
    _nodes: list[Node] = field(default_factory=list)
    _leases: list[Lease] = field(default_factory=list)
    _updated_at: int | None = None
    """Where the update that is under way began."""


class Recording:
    """Takes the tasks of some streams in place of running them."""

    def __init__(self, host: "Host", origin: "Worker", what: str) -> None:
        self.host, self.origin, self.site, self._what = host, origin, host.site, what
        self.nodes: list[Node] = []
        self.leases: list[Lease] = []
        """What was allocated meanwhile, which lives as long as the graph."""

    def add(self, worker: "Worker", task: Task) -> None:
        task.allowed = allowed.get()
        for view in task.reads + task.writes:
            view.buffer.in_graph += 1
        self.nodes.append(Node(task, worker, worker.detects_overflow or worker.saturates))

    def error(self, what: str, code: Code, site: int | None = None) -> CaptureError:
        sites = self.host.sites
        began, here = sites.table[self.site], sites.table[sites.caller(1) if site is None else site]
        error = CaptureError(
            f"{what} (error {code.value})\n"
            f"  {self._what:8} {began.brief}  {began.text}\n  {'this':8} {here.brief}  {here.text}",
            code,
        )
        error.sites = str(began), str(here)
        return error


class Capture(Recording):
    def __init__(self, host: "Host", origin: "Worker", mode: CaptureMode) -> None:
        super().__init__(host, origin, "capture")
        self.mode, self.thread = mode, threading.current_thread()
        self.forks: dict[Worker, int] = {}
        """The streams that were drawn in, and where."""
        self.group: TaskGroup | None = None
        self.active, self.invalidated_at = True, None
        origin.recording = self
        host.captures.append(self)

    invalidated_at: int | None

    def add(self, worker: "Worker", task: Task) -> None:
        if self.group and (task.kind != "kernel" or task.gate):
            why = f"a task group holds only operators and opaque tasks, not {task.name!r}"
            raise self.error(why, Code.TASK_TYPE)
        super().add(worker, task)
        if self.group:
            self.nodes[-1].updatable = True
            self.group._nodes.append(self.nodes[-1])

    def draw_in(self, worker: "Worker", is_default: bool) -> None:
        """`worker` waits for an event that was recorded in this capture."""
        if worker.recording is self:
            return
        here = self.host.sites.caller(1)
        if isinstance(other := worker.recording, Capture):
            self.invalidated_at = other.invalidated_at = here
        if other:
            raise self.error("an event cannot link two captures", Code.CAPTURE_CONFLICT)
        if is_default:
            raise self.error("the default stream cannot join a capture", Code.CAPTURE_IMPLICIT)
        worker.recording, self.forks[worker] = self, here

    def close(self) -> None:
        self.active = False
        self.host.captures.remove(self)
        for worker in (self.origin, *self.forks):
            worker.recording = None

    def validate(self) -> None:
        if self.mode is not CaptureMode.RELAXED and threading.current_thread() is not self.thread:
            raise self.error("only the thread that began a capture may end it", Code.CAPTURE_THREAD)
        if self.invalidated_at is not None:
            raise self.error(
                "the capture was invalidated", Code.CAPTURE_INVALID, self.invalidated_at
            )
        if self.group:
            raise self.error("a task group is still open", Code.TASK_GROUP, self.group._site)
        last = {node.worker: node.task for node in self.nodes}
        joined = {self.origin}
        for node in reversed(self.nodes):
            if node.worker in joined and node.task.awaits:
                joined.update(worker for worker, task in last.items() if task is node.task.awaits)
        for worker, site in self.forks.items():
            if worker not in joined:
                raise self.error(
                    f"{worker.name!r} entered the capture at {self.host.sites.table[site].brief}, "
                    f"and its last task was never joined back: before the capture ends, add "
                    f"{self.origin.actor.variable}.wait({worker.actor.variable})",
                    Code.UNJOINED,
                    last[worker].site,
                )


def refuse_unsafe(host: "Host", device: int, call: str, code: Code) -> None:
    """A blocking copy would run now and never be replayed, so most captures forbid it."""
    caller = _caller_mode.get()
    for capture in host.captures:
        if not isinstance(capture, Capture) or capture.origin.actor.device != device:
            continue
        if capture.thread is threading.current_thread():
            refused = CaptureMode.RELAXED not in (capture.mode, caller)
        else:
            refused = capture.mode is caller is CaptureMode.GLOBAL
        if refused:
            raise capture.error(
                f"{call} is a blocking copy, which the capture on {capture.origin.name!r} forbids; "
                'move it out, or put it under npu.capture_mode("relaxed") to run it once',
                code,
            )
