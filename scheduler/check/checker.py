"""Judges each access to memory against the order that the program set up.

A task is checked when it runs, against what the host knew when it queued it.
"""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...device.dtypes import poison
from ...device.footprint import Footprint, Runs
from ...device.memory import Atomic, Buffer, Indexed, View
from ..core.task import Task
from ..core.vector_clock import HOST, Actor, Known, merged
from .findings import Findings, Kinds, allowed
from .history import History, Uses, history_of
from .index import Access
from .snapshots import Snapshots
from .waits import Waits
from .wording import Reporter

if TYPE_CHECKING:
    from ..host.runtime import Host


class Checker:
    def __init__(self, host: "Host", strict: Kinds) -> None:
        self._host, self._clock = host, host.clock
        self.findings = Findings(strict)
        self._reporter = Reporter(self.findings, host.sites.table)
        self._snapshots = Snapshots(self._reporter)
        self.host_actor = Actor(HOST, "host", "host", None)
        self._slots = itertools.count(HOST + 1)
        self._spare_slots: list[int] = []
        self._callbacks = 0
        """How many are pending, any of which may use a numpy view."""
        self.waits = Waits(host, self.findings, self.host_actor)

    def new_slot(self) -> int:
        return self._spare_slots.pop() if self._spare_slots else next(self._slots)

    def retire(self, actor: Actor) -> None:
        """The host has heard all that `actor` did, so whoever takes its slot comes after it."""
        self.waits.conclude(actor)
        self._spare_slots.append(actor.slot)

    def queued(self, task: Task) -> None:
        """Of a copy or a callback."""
        self._callbacks += task.kind == "callback"
        for view in task.reads:
            if view.buffer.device is None and self._host.values and view.layout.size:
                history_of(view.buffer)
                self._snapshots.queued(view, _access(task, view, False))

    def uses_dropped(self, task: Task, dropped: set[Buffer]) -> None:
        """A graph keeps addresses, so what it uses may have been dropped since its capture."""
        for views, writes in ((task.reads, False), (task.writes, True)):
            for view in views:
                if view.buffer in dropped and not history_of(view.buffer).freed_by:
                    self._reporter.stale_address(view.buffer, _access(task, view, writes))

    def ran(self, task: Task, ready_ns: int, follows: Sequence[Task]) -> None:
        actor = task.actor
        if task.known is not actor.from_host:
            actor.inherit(task.known)
        if task.awaits:
            self.waits.ended(actor, task.site, ready_ns, actor.known, task.allowed, task.awaits)
        elif self.waits.open:
            self.waits.task_ran(task, ready_ns)
        for earlier in follows:
            actor.follow(earlier.known, earlier.actor.slot, earlier.id)
        actor.latest, task.known = task.id, actor.known
        if task.reads:
            self._touched(task, task.reads, False)
        if task.writes:
            self._touched(task, task.writes, True)
        if task.cost.ns:
            self.waits.last_work[actor.slot] = task
        if task.kind == "callback":  # it runs on the host, and may tell any task there
            self._callbacks -= 1
            self._learn([task])

    def _touched(self, task: Task, views: tuple[View, ...], writes: bool) -> None:
        actor = task.actor
        for view in views:
            buffer, plain = view.buffer, type(view) is View
            owner = buffer.owner
            if writes and view.layout is buffer.whole and not (owner or buffer.history):
                owner = buffer.owner = None if buffer.device is None else Uses(actor)
            if owner and owner.actor is actor and plain:
                use = view.layout, view.dtype, writes, task.site, task.allowed
                owner.noted[use] = task.id, task.name, task.end_ns
                if len(owner.noted) > owner.prune_at:
                    owner.prune(self._known_to_all())
            elif plain:
                self._check(buffer, access := _access(task, view, writes), task.known)
                if buffer.history.last_actor is actor:
                    _claim(buffer, access, task.known)
                buffer.history.last_actor = actor
            else:
                self._check_parts(task, view, writes)
            if buffer.device is None and not writes and buffer in self._snapshots.open:
                self._snapshots.ran(buffer, task.id)

    def _check_parts(self, task: Task, view: View, writes: bool) -> None:
        for part in view.slices(self._host.values) if type(view) is Indexed else (view,):
            access = _access(task, part, writes)
            if type(view) is Atomic:
                access.name = f"atomic {view.operation}"
            self._check(view.buffer, access, task.known)

    def called(self, task: Task) -> None:
        """A task's Python function has run, and may have written through a view unseen."""
        if self._snapshots.open:
            self._snapshots.refresh(after=task.id)

    def heard(self, tasks: Sequence[Task]) -> None:
        """The host knows that `tasks` are done."""
        if self.waits.open and any(task.actor.kind == "stream" for task in tasks):
            self.waits.conclude(self.host_actor)
        self._learn(tasks)

    def _learn(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            self.host_actor.follow(task.known, task.actor.slot, task.id)
        if self._snapshots.open:
            self._snapshots.heard(self.host_actor.known)

    def abandoned(self, tasks: Sequence[Task], site: int) -> None:
        for task in tasks:
            self._reporter.abandoned[task.actor.slot] = task.id, site

    def host_access(self, buffer: Buffer, footprint: Footprint, writes: bool, name: str) -> None:
        host, now, known = self._host, self._clock.now, self.host_actor.known
        site = host.sites.caller(2)
        if task := host.in_task:
            access = Access(footprint, writes, task.actor, task.id, name, site, now, task.allowed)
            known = merged(known, task.known) | {HOST: task.known.get(HOST, 0)}
        else:
            id = host.recorder.next_id()
            access = Access(footprint, writes, self.host_actor, id, name, site, now, allowed.get())
            self.waits.host_accessed(buffer, access)
        # Every task that is queued from now on comes after it, so only those pending can race.
        self._check(buffer, access, known, keep=buffer.users > 0 or self._callbacks > 0)

    def written_at_birth(self, buffer: Buffer) -> None:
        history_of(buffer).written.whole = True

    def expose(self, buffer: Buffer) -> None:
        if (history := history_of(buffer)).exposed_at is None:
            history.exposed_at = self._host.sites.caller(2)
            self._snapshots.exposed(buffer)

    def free(self, buffer: Buffer) -> None:
        host, history, size = self._host, history_of(buffer), buffer.stored_bytes
        free = Access(
            Footprint(0, size, size), True, self.host_actor, host.call_id, "free", host.site,
            self._clock.now, allowed.get(),
        )  # fmt: skip
        if history.freed_by:
            return self._reporter.use_after_free(buffer, free, history.freed_by)
        if buffer.block:  # a pool's block may still be in use: the next tenant is judged instead
            history.freed_by = free
            return None
        for index in (history.writes, history.reads):
            for use in index.unordered(free, self.host_actor.known):
                self._reporter.use_after_free(buffer, use, free)
        buffer.history = History(size)
        buffer.history.freed_by = free
        return None

    def settle(self) -> None:
        """Report what was waiting for more evidence."""
        self._snapshots.heard(None)
        for actor in list(self.waits.open):
            self.waits.conclude(actor)

    def _check(self, buffer: Buffer, access: Access, known: Known, keep: bool = True) -> None:
        history, footprint = buffer.history, access.footprint
        if buffer.owner or not history:
            history = history_of(buffer)
        if not footprint.run:
            return
        if history.freed_by and not (buffer.block and access.id < history.freed_by.id):
            self._reporter.use_after_free(buffer, access, history.freed_by)
            return
        index = history.writes
        rivals = index.unordered(access, known) if index.size else []
        if access.writes:
            if history.reads.size:
                rivals += history.reads.unordered(access, known)
            if not history.written.whole:
                history.written.add(footprint)
            if buffer in self._snapshots.open:
                self._snapshots.written(buffer, footprint)
        else:
            index = history.reads
            if (missing := history.written.missing(footprint)) and _unwritten(buffer, missing):
                access.unwritten = self._reporter.uninitialized(buffer, access, missing)
        for rival in rivals:
            self._reporter.race(buffer, rival, access)
            if rival.unwritten and not history.written.missing(rival.footprint):
                self.findings.withdraw(rival.unwritten)  # the read was merely early
        if keep:
            index.add(access)
            if history.reads.size + history.writes.size > history.prune_at:
                history.prune(self._known_to_all())

    def _known_to_all(self) -> Known:
        """What every pending task, and so every future one, is known to come after."""
        heads = [worker.pending[0] for worker in self._host.workers if worker.pending]
        if not heads:
            return self.host_actor.known
        oldest = min(heads, key=lambda task: task.id)
        from_host = oldest.actor.from_host if oldest.actor.latest == oldest.id else oldest.known
        return (from_host or {}) | {HOST: oldest.id}


def _access(task: Task, view: View, writes: bool) -> Access:
    return Access(
        view.footprint(), writes, task.actor, task.id, task.name, task.site, task.end_ns,
        task.allowed,
    )  # fmt: skip


def _claim(buffer: Buffer, access: Access, known: Known) -> None:
    """Make a stream the owner of a buffer that is all written, if it follows every access there.

    The host shares pinned memory, and the tenants of a pool's block share their accesses.
    """
    history: History = buffer.history
    private = buffer.device is not None and not (buffer.block or history.freed_by)
    if private and history.written.whole and history.all_before(access, known):
        buffer.owner = Uses(access.actor)


def _unwritten(buffer: Buffer, missing: Runs) -> bool:
    """With a view out, the host may have written unseen. Only a NaN of poison disproves it."""
    if buffer.history.exposed_at is None:
        return True
    if buffer.storage is None or "float" not in str(buffer.dtype) or buffer.dtype.bits < 16:
        return False
    start, stop = int(missing[0][0]), int(missing[1][0])
    first_gap = buffer.bytes(start, stop - start)
    return bool(np.all(first_gap.array() == poison(buffer.dtype)))
