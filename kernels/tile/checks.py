"""Finds races and uninitialized reads inside a kernel.

It uses the same vector clocks and access histories as the checker of streams, with a pipe in the
place of a stream. A buffer with an address is in device memory, and one without is local.
"""

from collections import defaultdict

from msgspec.structs import replace

from ...device.footprint import Footprint, common
from ...device.memory import Atomic, Buffer, View
from ...scheduler.check.coverage import Coverage
from ...scheduler.check.history import DeferredAccesses, History
from ...scheduler.check.index import Access, Index
from ...scheduler.check.reports import region
from ...scheduler.core.vector_clock import Actor
from .context import RunContext
from .picked import Picked
from .pipes import Instruction, Pipe

# Instructions such as copies start in order, but may overlap on their pipe. Each is checked as an
# access by this actor, so that it can race with the earlier work of its own pipe.
_IN_FLIGHT = Actor(-1, "", "", None)
_NOTHING_ALLOWED = frozenset[str]()


class _KernelHistory(History):
    """The accesses of one kernel to one buffer."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.scalar_lines = Index()
        """The cache lines that scalar stores have written back."""
        self.read = Coverage(size)
        """The bytes of device memory that the kernel read before it wrote them."""
        self.atomics = defaultdict[str, tuple[Index, Coverage]](lambda: (Index(), Coverage(size)))
        """Atomic stores by operation. Only stores of one operation may run in any order."""
        self.unindexed: dict[Actor, DeferredAccesses] = {}
        """Safe accesses, which enter the indexes only when another access needs a search."""
        self.conflicting = (self.writes.latest,), (self.writes.latest, self.reads.latest)
        """The latest accesses that a read must follow, and those that a write must follow. The
        indexes never replace these dictionaries, because a kernel's history is never pruned."""


class Checks:
    """Checks every access of one run of a kernel, in the order that its pipes execute them."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._histories: dict[Buffer, _KernelHistory] = {}
        self._local_buffers: dict[str, list[Buffer]] = defaultdict(list)
        """The local buffers that have a history, by the label of their block."""

    def access(self, pipe: Pipe, instruction: Instruction, id: int, site: int) -> None:
        """Check and record the reads and writes of one instruction."""
        actor = pipe.actor
        own_slot = actor.index if instruction.in_order else _IN_FLIGHT.index
        for view in instruction.reads:
            if type(view) is Picked:
                if view.picked:
                    self._check(view.buffer, view.picked, False, actor, instruction, id, site)
            elif not self._record_if_safe(view, False, actor, own_slot, id, site):
                self._check(view.buffer, view.footprint(), False, actor, instruction, id, site)
        for view in instruction.writes:
            if view.buffer.address or not self._record_if_safe(
                view, True, actor, own_slot, id, site
            ):
                self._check(view.buffer, view.footprint(), True, actor, instruction, id, site)
        actor.latest_id = id

    def _record_if_safe(
        self, view: View, writes: bool, actor: Actor, own_slot: int, id: int, site: int
    ) -> bool:
        """The fast path: record an access that can neither race nor read uninitialized bytes.

        Returns whether it did so. If not, the access needs the full check.
        """
        buffer = view.buffer
        known = actor.vector_clock
        if (history := self._histories.get(buffer)) is None:
            return False
        if not buffer.address:
            if not history.written.whole:
                return False
            for latest in history.conflicting[writes]:
                for slot in latest:
                    if latest[slot] > known.get(slot, 0) and slot != own_slot:
                        return False
        elif history.writes.latest or history.atomics or not (footprint := view.footprint()).run:
            return False
        else:
            history.read.add(footprint)
        (history.writes if writes else history.reads).latest[actor.index] = id
        uses = history.unindexed.get(actor) or history.unindexed.setdefault(
            actor, DeferredAccesses(actor)
        )
        uses.latest[view.layout, view.dtype, writes, site, _NOTHING_ALLOWED, 0] = id, "", 0, None
        return True

    def _check(
        self, buffer: Buffer, footprint: Footprint, writes: bool, actor: Actor,
        instruction: Instruction, id: int, site: int,
    ) -> None:  # fmt: skip
        """The full check: search the buffer's history for unordered accesses, then record."""
        is_local = not buffer.address
        if not footprint.run:
            return
        if (history := self._histories.get(buffer)) is None:
            history = self._histories[buffer] = _KernelHistory(buffer.stored_bytes)
            if is_local:
                self._local_buffers[actor.name].append(buffer)
        if history.unindexed:
            for uses in history.unindexed.values():
                uses.move_to(history, buffer)
            history.unindexed.clear()
        checked_as = actor if instruction.in_order else _IN_FLIGHT
        access = Access(footprint, writes, checked_as, id, "", site, 0, _NOTHING_ALLOWED)
        atomic = instruction.atomic if writes else None
        known = actor.vector_clock
        written = history.written
        unordered = history.writes.unordered(access, known) if history.writes.size else []
        if writes and history.reads.size:
            unordered += history.reads.unordered(access, known)
        for operation in history.atomics:
            if operation != atomic:
                unordered += history.atomics[operation][0].unordered(access, known)
        access.actor = actor
        for other in unordered:
            if other.id != access.id:
                self._report_race(buffer, *sorted((other, access), key=lambda each: each.id))
        if atomic:
            history.atomics[atomic][0].add(access)
            history.atomics[atomic][1].add(footprint)
        elif writes:
            if not written.whole:
                written.add(footprint)
            if not is_local and not unordered and (actor.kind == "s" or history.scalar_lines.size):
                self._check_cache_line(buffer, history, access)
            history.writes.add(access)
        else:
            if not written.whole and not (is_local and unordered):
                self._check_read(buffer, history, access)
            history.reads.add(access)

    def _check_read(self, buffer: Buffer, history: _KernelHistory, read: Access) -> None:
        """Report a read of uninitialized local memory.

        A read of device memory that the kernel has not written is left to the checker of streams.
        """
        if buffer.address and history.written.is_empty:
            history.read.add(read.footprint)
        elif missing := history.written.missing(read.footprint):
            if buffer.address:
                for start, stop in zip(missing[0].tolist(), missing[1].tolist(), strict=True):
                    history.read.add(Footprint(start, stop, stop - start))
            else:
                what = f"{read.actor.name} reads {region(buffer, missing)}, never written"
                fix = "load or fill those elements, or use a shorter view"
                self._context.fault("uninitialized", what, [("read", read.site)], fix)

    def _check_cache_line(self, buffer: Buffer, history: _KernelHistory, store: Access) -> None:
        """Report stores to one cache line by two cores, if a scalar store writes all of it back."""
        size = self._context.chip.scalar_line_bytes
        known = store.actor.vector_clock
        line = store
        unordered = []
        if store.actor.kind == "s":
            start = store.footprint.start // size * size
            line = replace(store, footprint=Footprint(start, start + size, size))
            unordered = history.writes.unordered(line, known)
            history.scalar_lines.add(line)
        for other in unordered + history.scalar_lines.unordered(line, known):
            if other.actor.name != store.actor.name:
                self._context.fault(
                    "core-race",
                    f"{other.actor.name} and {store.actor.name} store to the same {size}-byte line "
                    f"of {buffer.name}, and a scalar store writes back all of it",
                    [("write", other.site), ("write", store.site)],
                    f"give each core its own {size} bytes, or store from UB with core.copy",
                )

    def _report_race(self, buffer: Buffer, first: Access, second: Access) -> None:
        earlier, later = first.actor, second.actor
        at = self._context.sites[second.site].brief
        kind = "pipe-race" if earlier.name == later.name else "core-race"
        if self._context.count_if_repeated(kind, first.site, second.site, second.id):
            return
        if kind == "core-race":
            fix = "give each block its own part, store atomically, or await core.sync_all() between"
        elif earlier is later:
            fix = f'before {at}, add core.barrier("{later.kind}")'
        else:
            flag = f'("{earlier.kind}", "{later.kind}", id)'
            fix = f"before {at}, add core.set_flag{flag} and core.wait_flag{flag}, or use a queue"
        roles = ["write" if access.writes else "read" for access in (first, second)]
        self._context.fault(
            kind,
            f"{region(buffer, common(first.footprint, second.footprint))} is "
            f"{'written' if second.writes else 'read'} by {later.kind} of {later.name} with no "
            f"order after its {roles[0]} by {earlier.kind} of {earlier.name}",
            [(roles[0], first.site), (roles[1], second.site)],
            fix,
        )

    def forget(self, block_label: str) -> None:
        """Drop the histories of the local buffers of a block that has ended."""
        for buffer in self._local_buffers.pop(block_label, ()):
            del self._histories[buffer]

    def footprint(self) -> tuple[tuple[View, ...], tuple[View, ...]]:
        """The views of device memory that the kernel really read, and those that it wrote."""
        reads, writes = list[View](), list[View]()
        for buffer, history in self._histories.items():
            if buffer.address:
                reads += _views(buffer, history.read)
                writes += _views(buffer, history.written)
                for operation, (_, stored) in history.atomics.items():
                    atomics = [
                        Atomic(buffer, v.dtype, v.layout, operation) for v in _views(buffer, stored)
                    ]
                    writes += atomics
                    reads += (view for view in atomics if history.written.missing(view.footprint()))
        return tuple(reads), tuple(writes)


def _views(buffer: Buffer, coverage: Coverage) -> list[View]:
    return [buffer.bytes(start, stop - start) for start, stop in coverage.intervals()]
