"""Checks on the tensors of a caching pool, which take turns in the same memory."""

import bisect
import math
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from ...device.memory import Buffer
from ..core.observers import Observer
from ..core.task import RECORD, WAIT, Task
from ..core.vector_clock import Actor, VectorClock
from ..core.worker import Worker
from ..host.runtime import Runtime
from ..memory.block import Block
from .findings import allowed
from .hidden_races import as_whole_process
from .index import Access
from .reports import Reporter


class LastWrites:
    """The latest write to each range of a segment that graphs use. It is in the memory's `slots`.

    A replay writes to the blocks that its capture used, whoever lives there now. That is harmless
    until the present tenant is read.
    """

    def __init__(self) -> None:
        self._starts = [0]
        self._writes: list[Access | None] = [None]

    def add(self, write: Access) -> None:
        starts, writes, footprint = self._starts, self._writes, write.footprint
        first = bisect.bisect_left(starts, footprint.start)
        after = bisect.bisect_right(starts, footprint.stop)
        writes[first:after] = write, writes[after - 1]
        starts[first:after] = footprint.start, footprint.stop

    def by_other_tenant(self, read: Access) -> Access | None:
        """Return a write by another tenant whose bytes `read` would get."""
        first = bisect.bisect_right(self._starts, read.footprint.start) - 1
        for write in self._writes[first : bisect.bisect_left(self._starts, read.footprint.stop)]:
            if write and write.tenant != read.tenant and write.footprint.overlaps(read.footprint):
                return write
        return None


class _Use(NamedTuple):
    actor: Actor
    id: int
    name: str
    site: int


class _OtherUses(dict[Actor, _Use]):
    """The latest use of a tenant by each stream other than its pool's. It is in its `slots`."""


class _Release(NamedTuple):
    """A tenant has left its block, which `use` may still need."""

    name: str
    site: int
    last_id: int
    """The id of the last task that the pool's stream had been given."""
    use: _Use
    guards: list[Task]
    """The last tasks of the recorded streams. The block is not reused before these have ended."""


class OrdersItsReuse:
    """In a stream's `slots`: its owner always makes it wait before it uses its pool again."""


class UnrecordedStreams(Observer):
    """Gives `missing-record-stream` advice.

    A release is safe if the host or the pool's stream has waited for each other stream's last use.
    The stream may still do so before its next piece of work, so the verdict comes at that point.
    """

    def __init__(self, runtime: Runtime, reporter: Reporter) -> None:
        self._runtime = runtime
        self._reporter = reporter
        self._undecided = defaultdict[Worker, deque[_Release]](deque)
        """The releases into each stream's pool, in order."""

    def task_queued(self, task: Task, worker: Worker) -> None:
        if worker.actor.kind != "stream" or "missing-record-stream" in task.allowed:
            return
        for view in task.reads + task.writes:
            slots = view.buffer.slots
            if (block := slots.get(Block)) and (
                worker.parent or worker
            ).actor is not block.segment.owner:
                view.buffer.notes_drop = True
                uses = slots.setdefault(_OtherUses, _OtherUses())
                uses[(worker.parent or worker).actor] = _Use(
                    worker.actor, task.id, task.name, task.site
                )

    def block_released(self, tenant: Buffer) -> None:
        block, uses = tenant.slots[Block], tenant.slots.pop(_OtherUses, None)
        if not uses or block.segment.serves_graphs or self._runtime.finished:
            return
        if "missing-record-stream" in allowed.get():
            return
        hosts = [process.actor.vector_clock for process in self._runtime.processes]
        site = tenant.dropped_at or self._runtime.sites.caller(1)
        owner = block.segment.pool.owner
        if OrdersItsReuse in owner.slots:
            return
        recorded = [worker.actor for worker in block.recorded_streams]
        guards = [task for worker in block.recorded_streams for task in worker.tail]
        for stream, use in uses.items():
            if stream in recorded or any(_has_waited(host, use) for host in hosts):
                continue
            last_id = owner.last.id if owner.last else 0
            self._undecided[owner].append(_Release(tenant.name, site, last_id, use, guards))

    def task_started(self, task: Task) -> None:
        """The checker has not yet given the stream what the host knew when it queued `task`."""
        if self._undecided and task.kind is not WAIT and task.kind is not RECORD:
            for owner in [each for each in self._undecided if each.actor is task.actor]:
                self._judge(owner, before_id=task.id)

    def host_synchronized(self, tasks: Sequence[Task], site: int) -> None:
        self.conclude()

    def conclude(self) -> None:
        """Judge the releases into the pools of idle streams."""
        for owner in [each for each in self._undecided if not each.pending]:
            self._judge(owner, before_id=math.inf)

    def _judge(self, owner: Worker, before_id: float) -> None:
        releases = self._undecided[owner]
        while releases and releases[0].last_id < before_id:
            name, site, _, use, guards = releases.popleft()
            is_guarded = any(
                not each.done or _has_waited(each.vector_clock, use) for each in guards
            )
            if not (is_guarded or _has_waited(owner.actor.vector_clock, use)):
                self._reporter.missing_record_stream(
                    name, site, owner.actor, use.actor, use.name, use.site
                )
        if not releases:
            del self._undecided[owner]


def _has_waited(vector_clock: VectorClock, use: _Use) -> bool:
    return as_whole_process(vector_clock).get(use.actor.index, 0) >= use.id
