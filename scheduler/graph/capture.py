"""A capture in progress: the streams that have joined it, what it stores, and what it forbids."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from enum import IntEnum

from ...device.errors import CaptureError, Code, one_of
from ...device.memory import Buffer
from ..check.findings import allowed
from ..check.wording import wording_of
from ..core.task import KERNEL, RECORD, AfterRecord, Task, awaited_record
from ..core.worker import Worker
from ..host.process import Process
from ..host.strand import HostCall
from ..memory.lease import Lease
from .nodes import Node, NodeGroup


class CaptureMode(IntEnum):
    """The vendor's `aclmdlRICaptureMode`."""

    GLOBAL = 0
    THREAD_LOCAL = 1
    RELAXED = 2


_caller_mode = ContextVar("npuloop.capture_mode", default=CaptureMode.GLOBAL)


@contextlib.contextmanager
def capture_mode(mode: str) -> Iterator[None]:
    """Choose which captures refuse the blocking copies that this task makes in a `with` scope.

    Args:
        mode: "global" lets this thread's captures refuse them, and other threads' global ones.
            "thread_local" lets only this thread's captures refuse them. "relaxed" lets none.

    Raises:
        ArgumentError: The mode is unknown.
    """
    token = _caller_mode.set(one_of(CaptureMode, mode, "capture_mode"))
    try:
        yield
    finally:
        _caller_mode.reset(token)


class Recordings:
    """The captures and updates that are open in a process. They are kept in `process.slots`."""

    def __init__(self) -> None:
        self.open: list[Recording] = []
        self.graph_numbers = itertools.count()


def recordings_of(process: Process) -> Recordings:
    if Recordings not in process.slots:
        process.slots[Recordings] = Recordings()
    return process.slots[Recordings]


class Recording:
    """Stores the tasks of some streams instead of running them, for a capture or an update.

    While it is open, it is in the `slots` of each of those streams' workers.
    """

    def __init__(self, origin: Worker, call: HostCall, what: str) -> None:
        self.origin = origin
        """The stream on which the recording began."""
        self.site = call.site
        self.process = call.strand.process
        self.nodes: list[Node] = []
        self.leases: list[Lease] = []
        """What was allocated for the graph during the recording. It lives as long as the graph."""
        self._what = what
        self._other_devices = weakref.WeakValueDictionary[Buffer, Lease]()
        """What other devices allocated during the recording."""

    def open(self) -> None:
        self.origin.slots[Recording] = self
        recordings_of(self.process).open.append(self)

    def close(self) -> None:
        self.origin.slots.pop(Recording, None)
        recordings_of(self.process).open.remove(self)

    def allocated(self, lease: Lease) -> None:
        """Keep a new buffer for the graph. Keep one of another device only if a task names it."""
        if lease.buffer.device in (None, self.origin.actor.device):
            self.leases.append(lease)
        else:
            self._other_devices[lease.buffer] = lease

    def add(self, task: Task, worker: Worker) -> Node:
        task.allowed |= allowed.get()
        if self._other_devices:
            for view in task.reads + task.writes:
                if lease := self._other_devices.pop(view.buffer, None):
                    self.leases.append(lease)
        self.nodes.append(node := Node.of(task, worker))
        return node

    def error(self, why: str, code: Code, site: int | None = None) -> CaptureError:
        """Build an error that shows where the recording began, and `site` or the caller's line."""
        sites = self.origin.scheduler.sites
        began = sites.table[self.site]
        here = sites.table[sites.caller(1) if site is None else site]
        error = CaptureError(
            f"{why} (error {code.value})\n"
            f"  {self._what:8} {began.brief}  {began.text}\n  {'this':8} {here.brief}  {here.text}",
            code,
        )
        error.sites = str(began), str(here)
        return error


class Capture(Recording):
    def __init__(self, origin: Worker, call: HostCall, mode: CaptureMode) -> None:
        super().__init__(origin, call, "capture")
        self.mode = mode
        self.thread = threading.current_thread()
        self.active = True
        self.forks: dict[Worker, int] = {}
        """The other streams that have joined the capture, and the site at which each did."""
        self.groups: list[NodeGroup] = []
        self.open_group: NodeGroup | None = None
        self._invalidated_at: int | None = None
        self._records: dict[Task, Task] = {}
        """Maps each captured record, as its event knows it, to its template."""

    def close(self) -> None:
        super().close()
        self.active = False
        for worker in self.forks:
            worker.slots.pop(Recording, None)
        # Events refer to the capture, and only the graph may keep the memory that these hold.
        self.leases = []
        self.groups = []

    def add(self, task: Task, worker: Worker) -> Node:
        if self.open_group and not is_updatable(task):
            why = f"a task group holds only operators and opaque tasks, not {task.name!r}"
            raise self.error(why, Code.TASK_TYPE)
        node = super().add(task, worker)
        if task.kind is RECORD:
            self._records[task] = node.task
        elif record := awaited_record(task):
            node.task.dependency = AfterRecord(self._records[record])
        if self.open_group:
            node.updatable = True
            node.task.fusable = False
            self.open_group.nodes.append(node)
        return node

    def fork_to(self, worker: Worker, is_default: bool) -> None:
        """Add a stream to the capture, because it waits for an event that was recorded here."""
        other = worker.slots.get(Recording)
        if other is self:
            return
        here = worker.scheduler.sites.caller(1)
        if isinstance(other, Capture):
            self._invalidated_at = other._invalidated_at = here
        if other:
            raise self.error("an event cannot link two captures", Code.CAPTURE_CONFLICT)
        if is_default:
            raise self.error("the default stream cannot join a capture", Code.CAPTURE_IMPLICIT)
        worker.slots[Recording] = self
        self.forks[worker] = here

    def validate(self) -> None:
        """Raise if the capture may not end now."""
        if self.mode is not CaptureMode.RELAXED and threading.current_thread() is not self.thread:
            raise self.error("only the thread that began a capture may end it", Code.CAPTURE_THREAD)
        if (site := self._invalidated_at) is not None:
            raise self.error("the capture was invalidated", Code.CAPTURE_INVALID, site)
        if self.open_group:
            raise self.error("a task group is still open", Code.TASK_GROUP, self.open_group.site)
        last = {node.worker: node.task for node in self.nodes}
        joined = {self.origin}
        for node in reversed(self.nodes):
            if node.worker in joined and (record := awaited_record(node.task)):
                joined.update(worker for worker, task in last.items() if task is record)
        for worker, site in self.forks.items():
            if worker not in joined:
                join = wording_of(worker.actor).stream_wait
                entered = worker.scheduler.sites.table[site].brief
                raise self.error(
                    f"{worker.name!r} entered the capture at {entered}, "
                    f"and its last task was never joined back: before the capture ends, add "
                    f"{join(self.origin.actor.variable, worker.actor.variable)}",
                    Code.UNJOINED,
                    last[worker].site,
                )


def is_updatable(task: Task) -> bool:
    """Return whether a task may be in a task group: an operator or an opaque task may."""
    return task.kind is KERNEL and not task.runs_at_start


def refuse_blocking_copy(process: Process, device: int | None, call: str, code: Code) -> None:
    """Raise if a capture forbids a blocking copy, which would run now and never be replayed."""
    caller_mode = _caller_mode.get()
    for capture in recordings_of(process).open:
        if not isinstance(capture, Capture) or capture.origin.actor.device != device:
            continue
        if is_own_thread := capture.thread is threading.current_thread():
            refused = CaptureMode.RELAXED not in (capture.mode, caller_mode)
        else:
            refused = capture.mode is caller_mode is CaptureMode.GLOBAL
        if refused:
            remedy = wording_of(capture.origin.actor).allow_copy_in_capture(is_own_thread)
            raise capture.error(
                f"{call} is a blocking copy, which the capture on {capture.origin.name!r} forbids; "
                f"move it out, or {remedy}",
                code,
            )
