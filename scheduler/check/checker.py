"""The checker judges each access to memory against the order that the program set up.

A task is checked when it runs, against what the host knew when it queued the task.
"""

import functools
import itertools
from collections.abc import Sequence

from ...device.footprint import Footprint
from ...device.memory import Atomic, Buffer, Partial, View
from ..core.observers import Observer
from ..core.task import CALLBACK, COLLECTIVE, COPY, Task, awaited_record
from ..core.vector_clock import HOST, VectorClock, join
from ..core.worker import Worker
from ..host.process import Process
from ..host.runtime import Runtime
from ..host.strand import HostCall, Strand
from ..memory.block import Block
from .broad_waits import BroadWaits
from .findings import Findings, allowed
from .hidden_races import HostWaits, as_whole_process, clock_for_access, is_ordered_by_bystander
from .history import DeferredAccesses, FirstWrites, History, history_of
from .index import Access, Tenant
from .lost_overlap import LostOverlap
from .ownership import first_writes, is_written, offer_ownership, owner_of_tenant
from .reports import Reporter
from .snapshots import Snapshots
from .tenants import LastWrites, UnrecordedStreams
from .unwritten import Spread, is_surely_unwritten, report_use

_KEPT_FOR_BYSTANDERS = 1024


class Checker(Observer):
    """Finds races, uses after free and reads of unwritten memory. It is in `runtime.slots`."""

    def __init__(self, runtime: Runtime, findings: Findings) -> None:
        self._runtime = runtime
        self._findings = findings
        self._reporter = Reporter(findings, runtime)
        self._snapshots = Snapshots(self._reporter)
        self._baton = runtime.baton
        self._has_bystanders = False
        """Whether any strand has queued work without knowing of another strand's wait."""
        self.finds_unwritten = True
        """Whether a read of unwritten bytes is an error."""
        self.broad_waits = BroadWaits(runtime, findings)
        self._new_indexes = itertools.count(HOST + 1)
        self._spare_indexes: dict[Process, list[int]] = {}
        self._pending_callbacks = 0
        """How many callbacks are queued. Any of them may use a numpy view of pinned memory."""
        self._tenant_numbers = itertools.count()
        self._unrecorded_streams = UnrecordedStreams(runtime, self._reporter)

    def worker_opened(self, worker: Worker) -> None:
        spare = self._spare_indexes.get(self._runtime.running_process())
        worker.actor.index = spare.pop() if spare else next(self._new_indexes)

    def worker_closed(self, worker: Worker) -> None:
        """The process has waited for all the stream's work, so its next stream takes the index."""
        self.broad_waits.conclude(worker.actor)
        process = self._runtime.running_process()
        self._spare_indexes.setdefault(process, []).append(worker.actor.index)

    def task_queued(self, task: Task, worker: Worker) -> None:
        strand = self._baton.holder.strand
        if strand.vector_clock is strand.process.actor.vector_clock:
            task.vector_clock = strand.vector_clock
        else:
            task.vector_clock = self._clock_of(strand)
        if kinds := allowed.get():
            task.allowed |= kinds
        if task.kind is COPY:
            self._snapshot_sources(task)
        elif task.kind is CALLBACK:
            self._pending_callbacks += 1

    def task_ended(self, task: Task, ready_ns: int, predecessors: Sequence[Task]) -> None:
        actor, broad_waits = task.actor, self.broad_waits
        if task.vector_clock is not actor.host_clock:
            actor.synchronize_with_host(task.vector_clock)
        if predecessors and (record := awaited_record(task)):
            broad_waits.wait_ended(
                actor, task.site, ready_ns, actor.vector_clock, task.allowed, record
            )
        elif broad_waits.open:
            broad_waits.task_ended(task, ready_ns)
        if predecessors and task.kind is COLLECTIVE:  # All its ranks share one vector clock.
            actor.vector_clock = predecessors[0].vector_clock
        elif predecessors:
            for earlier in predecessors:
                actor.synchronize_with(earlier.vector_clock, earlier.actor.index, earlier.id)
        actor.latest_id = task.id
        task.vector_clock = actor.vector_clock
        if task.move and not all(map(is_written, task.move.sources)):
            self._check_move(task, Spread(task.move))
        else:
            if task.reads:
                self._check_views(task, task.reads, False)
            if task.writes:
                self._check_views(task, task.writes, True)
        if task.cost.ns:
            broad_waits.last_work[actor.index] = task
        if task.kind is CALLBACK:
            self._pending_callbacks -= 1
            self._announce(task)

    def task_computed(self, task: Task) -> None:
        """A callback may have written to pinned memory through a view that nobody tracks."""
        if task.kind is CALLBACK and self._snapshots.open:
            self._snapshots.refresh(after=task.id)

    def block_assigned(self, memory: Buffer, tenant: Buffer, waited_for: Sequence[Task]) -> None:
        """Give the tenant the segment's accesses, which its earlier tenants may still add to."""
        shared, block = memory.slots.get(History) or history_of(memory), tenant.slots[Block]
        own = tenant.slots[History] = History(tenant.stored_bytes, shared)
        if not (number := next(self._tenant_numbers)):
            self._runtime.observers.add(self._unrecorded_streams)
        own.tenant = Tenant(tenant.name, tenant.site, tenant.made_by, block.offset, number)
        if block.segment.serves_graphs:
            tenant.slots[LastWrites] = memory.slots.setdefault(LastWrites, LastWrites())
        for task in waited_for:
            ended = as_whole_process(_clock_after(task))
            shared.pool_waited_for = join(shared.pool_waited_for, ended)
        own.pool_waited_for = shared.pool_waited_for

    def host_synchronized(self, tasks: Sequence[Task], site: int) -> None:
        strand = self._baton.current().strand
        host = strand.process.actor
        if self.broad_waits.open and any(task.actor.kind == "stream" for task in tasks):
            self.broad_waits.conclude(host)
        before = host.vector_clock
        knew_all = strand.vector_clock is before
        for task in tasks:
            host.synchronize_with(task.vector_clock, task.actor.index, task.id)
        if knew_all:
            strand.vector_clock = host.vector_clock
        else:
            for task in tasks:
                strand.vector_clock = join(strand.vector_clock, _clock_after(task))
        if host.vector_clock is not before:
            slots = self._runtime.slots
            waits = slots.get(HostWaits) or slots.setdefault(HostWaits, HostWaits())
            waits.append((host.vector_clock, site, strand.name))
        if self._snapshots.open:
            self._snapshots.host_synchronized(host.vector_clock)

    def host_heard(self, vector_clock: VectorClock) -> None:
        """The hosts of other ranks have told the running strand what they knew."""
        strand = self._baton.current().strand
        host = strand.process.actor
        if any(id > host.vector_clock.get(index, 0) for index, id in vector_clock.items()):
            knew_all = strand.vector_clock is host.vector_clock
            host.vector_clock = join(host.vector_clock, vector_clock)
            strand.synchronize_with(host.vector_clock if knew_all else vector_clock)
            if self._snapshots.open:
                self._snapshots.host_synchronized(host.vector_clock)

    def host_wait_cancelled(self, tasks: Sequence[Task], site: int) -> None:
        for task in tasks:
            self._reporter.cancelled_awaits[task.actor.index] = task.id, site

    def check_host_access(
        self, buffer: Buffer, footprint: Footprint, writes: bool, name: str
    ) -> None:
        """Judge an access that host code makes to pinned memory."""
        runtime = self._runtime
        now = runtime.clock.now
        site = runtime.sites.caller(2)
        if task := runtime.computing_task:  # The code is a callback, or a task's `run` function.
            access = Access(footprint, writes, task.actor, task.id, name, site, now, task.allowed)
            clocks = (process.actor.vector_clock for process in runtime.processes)
            vector_clock = functools.reduce(join, clocks, task.vector_clock)
            vector_clock[HOST] = task.vector_clock.get(HOST, 0)
        else:
            strand = self._baton.current().strand
            vector_clock = self._clock_of(strand)
            host = strand.process.actor
            id = runtime.recorder.next_id()
            access = Access(footprint, writes, host, id, name, site, now, allowed.get())
            self.broad_waits.host_accessed(buffer, access)
            if lost_overlap := runtime.slots.get(LostOverlap):
                lost_overlap.host_used_results()
        # Every task that is queued later comes after this access. Only pending ones can race.
        may_race_later = buffer.users > 0 or self._pending_callbacks > 0
        self._check(buffer, access, vector_clock, keep=may_race_later)

    def check_free(self, buffer: Buffer, call: HostCall) -> None:
        """Judge `tensor.free()` as a write to the whole buffer."""
        history = history_of(buffer)
        size = buffer.stored_bytes
        free = Access(
            Footprint(0, size, size), True, call.strand.process.actor, call.id, "free", call.site,
            self._runtime.clock.now, allowed.get(),
        )  # fmt: skip
        if history.freed_by:
            self._reporter.use_after_free(buffer, free, history.freed_by)
            return
        # A pool's block may still be in use when it is freed. Its next tenant is judged instead.
        if Block not in buffer.slots:
            vector_clock = self._clock_of(self._baton.current().strand)
            for index in (history.writes, history.reads):
                for use in index.unordered(free, vector_clock):
                    if is_ordered_by_bystander(use, vector_clock):
                        self._reporter.hidden_race(buffer, use, free, vector_clock)
                    else:
                        self._reporter.use_after_free(buffer, use, free)
            history = buffer.slots[History] = History(size)
        history.freed_by = free

    def check_replay(self, task: Task, dropped: set[Buffer]) -> None:
        """Report the buffers of a replayed task that the program dropped after the capture."""
        for views, writes in ((task.reads, False), (task.writes, True)):
            for view in views:
                if view.buffer in dropped and not history_of(view.buffer).freed_by:
                    self._reporter.stale_address(view.buffer, _access(task, view, writes))

    def mark_initialized(self, buffer: Buffer) -> None:
        """The host filled the buffer as it allocated it."""
        history_of(buffer).written.whole = True

    def mark_exposed(self, buffer: Buffer) -> None:
        """The host has a view of pinned memory, through which it may write without being seen."""
        if (history := history_of(buffer)).exposed_at is None:
            history.exposed_at = self._runtime.sites.caller(2)
            self._snapshots.exposed(buffer)

    def conclude(self) -> None:
        """Report what was still waiting for more evidence when the program ended."""
        self._runtime.heap.process_dropped()
        self._unrecorded_streams.conclude()
        self._snapshots.host_synchronized(None)
        if lost_overlap := self._runtime.slots.get(LostOverlap):
            lost_overlap.conclude()
        for actor in list(self.broad_waits.open):
            self.broad_waits.conclude(actor)

    def _snapshot_sources(self, copy: Task) -> None:
        """Snapshot the pinned memory that a queued copy will read."""
        for view in copy.reads:
            has_values = self._runtime.values or view.buffer.known is True
            if view.buffer.device is None and has_values and view.layout.size:
                self._snapshots.queued(view, _access(copy, view, False))

    def _clock_of(self, strand: Strand) -> VectorClock:
        vector_clock = clock_for_access(self._runtime, strand)
        self._has_bystanders |= vector_clock is not strand.process.actor.vector_clock
        return vector_clock

    def _announce(self, callback: Task) -> None:
        """A callback runs on the host, where it can pass its news to any strand unseen."""
        for process in self._runtime.processes:
            host = process.actor
            host.synchronize_with(callback.vector_clock, callback.actor.index, callback.id)
            process.announced = join(process.announced, as_whole_process(_clock_after(callback)))
            if self._snapshots.open:
                self._snapshots.host_synchronized(host.vector_clock)

    def _check_views(self, task: Task, views: tuple[View, ...], writes: bool) -> None:
        """Judge the reads or the writes of a task.

        A stream owns a buffer while only it uses the buffer. Its accesses then need no search.
        """
        actor = task.actor
        for view in views:
            buffer = view.buffer
            owned = buffer.slots.get(DeferredAccesses)
            tenant, offset = None, 0
            if type(view) is not View:
                owned = None
            elif not owned:
                if history := buffer.slots.get(History):
                    if (tenant := history.tenant) and history.segment:
                        owned = owner_of_tenant(history, history.segment, view, writes, actor)
                        offset = tenant.offset
                elif writes and buffer.device is not None:
                    rows = buffer.slots.get(FirstWrites)
                    if view.layout is buffer.whole and not rows:
                        owned = buffer.slots[DeferredAccesses] = DeferredAccesses(actor)
                    elif (rows or first_writes(view)).add(task, view):
                        continue
            if owned and owned.actor is actor:
                key = view.layout, view.dtype, writes, task.site, task.allowed, offset
                owned.latest[key] = task.id, task.name, task.end_ns, tenant
                if len(owned.latest) > owned.prune_at:
                    owned.prune(self._known_to_all(len(owned.latest)))
                continue
            if type(view) is not View:
                self._check_parts(task, view, writes)
            else:
                access = _access(task, view, writes)
                history = self._check(buffer, access, task.vector_clock)
                offer_ownership(buffer, history, access, task.vector_clock)
            if buffer.device is None and not writes and buffer in self._snapshots.open:
                self._snapshots.copy_ran(buffer, task.id)

    def _check_move(self, task: Task, spread: Spread) -> None:
        """Judge a task for which unwritten bytes are no error, since it only moves them."""
        for view in task.reads:
            is_moved = any(view is source for source in spread.move.sources)
            self._check_parts(task, view, False, spread if is_moved else None)
            if view.buffer in self._snapshots.open:
                self._snapshots.copy_ran(view.buffer, task.id)
        spread.follow()
        self._check_views(task, task.writes, True)
        spread.apply()

    def _check_parts(
        self, task: Task, view: View, writes: bool, spread: Spread | None = None
    ) -> None:
        """Judge an access that may be indexed or atomic."""
        values = self._runtime.values
        footprints = view.footprints(values) if isinstance(view, Partial) else [view.footprint()]
        if footprints is None and writes:  # Any of the elements may be written now.
            history_of(view.buffer).written.add(view.footprint())
        for footprint in footprints or ():
            access = _access(task, view, writes)
            access.footprint = footprint
            if type(view) is Atomic:
                access.name = f"atomic {view.operation}"
            self._check(view.buffer, access, task.vector_clock, spread=spread)

    def _check(
        self, buffer: Buffer, access: Access, vector_clock: VectorClock, keep: bool = True,
        spread: Spread | None = None,
    ) -> History:  # fmt: skip
        """Judge one access against the buffer's history, and with `keep` add it there."""
        history = buffer.slots.get(History)
        if not history or DeferredAccesses in buffer.slots or (history.segment or history).deferred:
            history = history_of(buffer)
        footprint = access.footprint
        if not footprint.run:
            return history
        if history.freed_by and not (Block in buffer.slots and access.id < history.freed_by.id):
            self._reporter.use_after_free(buffer, access, history.freed_by)
            return history
        if tenant := history.tenant:
            access.tenant = tenant
            access.footprint = footprint.shifted(tenant.offset)
        index = history.writes
        missing = None
        conflicts = index.unordered(access, vector_clock) if index.size else []
        if access.writes:
            if history.reads.size:
                conflicts += history.reads.unordered(access, vector_clock)
            if not history.written.whole:
                history.written.add(footprint)
            if buffer in self._snapshots.open:
                self._snapshots.written(buffer, footprint)
        else:
            index = history.reads
            missing = history.written.missing(footprint)
            if missing and self.finds_unwritten and is_surely_unwritten(buffer, history, missing):
                access.unwritten = (
                    spread.note_source(buffer, access)
                    if spread
                    else report_use(self._reporter, buffer, access, missing)
                )
        if tenant and (last_writes := buffer.slots.get(LastWrites)):
            if access.writes:
                last_writes.add(access)
            elif not missing and (write := last_writes.by_other_tenant(access)):
                self._reporter.overwritten(buffer, write, access)
        for conflict in conflicts and history.not_yet_awaited(conflicts):
            if is_ordered_by_bystander(conflict, vector_clock):
                self._reporter.hidden_race(buffer, conflict, access, vector_clock)
                continue
            self._reporter.race(buffer, conflict, access)
            self._withdraw_if_too_early(conflict, history)
        if keep:
            index.add(access)
            shared = history.segment or history
            if history.reads.size + history.writes.size > shared.prune_at:
                shared.prune(self._known_to_all(history.reads.size + history.writes.size))
        return history

    def _withdraw_if_too_early(self, read: Access, history: History) -> None:
        """A read that races with the write of its bytes is no `uninitialized` error as well."""
        if read.unwritten and read.tenant is history.tenant:
            offset = read.tenant.offset if read.tenant else 0
            if not history.written.missing(read.footprint.shifted(-offset)):
                read.unwritten.is_explained = True
                for finding in read.unwritten.findings.values():
                    self._findings.withdraw(finding)

    def _known_to_all(self, accesses: int) -> VectorClock:
        """Return which of a buffer's `accesses` no pending or future access can race with.

        A hidden race needs accesses that the process has waited for, so some of those stay.
        """
        runtime = self._runtime
        if len(runtime.processes) > 1 or (self._has_bystanders and accesses < _KEPT_FOR_BYSTANDERS):
            return {}
        heads = [worker.pending[0] for worker in runtime.workers if worker.pending]
        if not heads:
            return runtime.main_process.actor.vector_clock
        oldest = min(heads, key=lambda task: task.id)
        is_being_checked = oldest.actor.latest_id == oldest.id
        host_clock = oldest.actor.host_clock if is_being_checked else oldest.vector_clock
        return as_whole_process(host_clock or {}) | {HOST: oldest.id}


def _clock_after(task: Task) -> VectorClock:
    return task.vector_clock | {
        task.actor.index: task.id,
        HOST: max(task.vector_clock.get(HOST, 0), task.id),
    }


def _access(task: Task, view: View, writes: bool) -> Access:
    return Access(
        view.footprint(), writes, task.actor, task.id, task.name, task.site, task.end_ns,
        task.allowed,
    )  # fmt: skip
