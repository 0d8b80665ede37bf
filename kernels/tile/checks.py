"""Races and unwritten reads inside a kernel, by the vector clocks and histories of the streams."""

from collections import defaultdict
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...device.footprint import Footprint, common
from ...device.memory import Atomic, Buffer, View
from ...scheduler.check.coverage import Coverage
from ...scheduler.check.history import History, Uses
from ...scheduler.check.index import Access, Index
from ...scheduler.check.wording import region
from ...scheduler.core.vector_clock import Actor
from .pipes import Instruction, Pipe

if TYPE_CHECKING:
    from .run import Run

# A pipe's instructions only start in order, so each is judged as if it were no pipe's own.
_IN_FLIGHT = Actor(-1, "", "", None)
_NONE = frozenset[str]()


class _Notes(History):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.lines, self.read = Index(), Coverage(size)
        self.atomics = defaultdict[str, tuple[Index, Coverage]](lambda: (Index(), Coverage(size)))
        """By operation: only stores of one kind give the same result in any order."""
        self.unfiled: dict[Actor, Uses] = {}
        self.conflicting = (self.writes.latest,), (self.writes.latest, self.reads.latest)
        """The latest accesses that a read must follow, and that a write must. They stay the
        indexes' own, because a kernel's notes are never pruned."""


class Checks:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._notes: dict[Buffer, _Notes] = {}
        self._local: dict[str, list[Buffer]] = defaultdict(list)

    def access(self, pipe: Pipe, instruction: Instruction, id: int, site: int) -> None:
        actor = pipe.actor
        own = actor.slot if instruction.in_order else _IN_FLIGHT.slot
        for view in instruction.reads:
            if not self._only_note(view, False, actor, own, id, site):
                self._check(view, False, actor, instruction, id, site)
        for view in instruction.writes:
            if view.buffer.address or not self._only_note(view, True, actor, own, id, site):
                self._check(view, True, actor, instruction, id, site)
        actor.latest = id

    def _only_note(
        self, view: View, writes: bool, actor: Actor, own: int, id: int, site: int
    ) -> bool:
        """Note an access that can neither race nor read what is unwritten. Says whether it did."""
        buffer, known = view.buffer, actor.known
        if (notes := self._notes.get(buffer)) is None:
            return False
        if not buffer.address:
            if not notes.written.whole:
                return False
            for latest in notes.conflicting[writes]:
                for slot in latest:
                    if latest[slot] > known.get(slot, 0) and slot != own:
                        return False
        elif notes.writes.latest or notes.atomics or not (footprint := view.footprint()).run:
            return False
        else:
            notes.read.add(footprint)
        (notes.writes if writes else notes.reads).latest[actor.slot] = id
        uses = notes.unfiled.get(actor) or notes.unfiled.setdefault(actor, Uses(actor))
        uses.noted[view.layout, view.dtype, writes, site, _NONE] = id, "", 0
        return True

    def _check(
        self, view: View, writes: bool, actor: Actor, instruction: Instruction, id: int, site: int
    ) -> None:
        buffer, footprint, is_local = view.buffer, view.footprint(), not view.buffer.address
        if not footprint.run:
            return
        if (notes := self._notes.get(buffer)) is None:
            notes = self._notes[buffer] = _Notes(buffer.stored_bytes)
            self._local[actor.name] += [buffer] * is_local
        if notes.unfiled:
            for uses in notes.unfiled.values():
                uses.file(buffer, notes)
            notes.unfiled.clear()
        judged_as = actor if instruction.in_order else _IN_FLIGHT
        access = Access(footprint, writes, judged_as, id, "", site, 0, _NONE)
        atomic = instruction.atomic if writes else None
        known, written = actor.known, notes.written
        rivals = notes.writes.unordered(access, known) if notes.writes.size else []
        if writes and notes.reads.size:
            rivals += notes.reads.unordered(access, known)
        for operation in notes.atomics:
            if operation != atomic:
                rivals += notes.atomics[operation][0].unordered(access, known)
        access.actor = actor
        for rival in rivals:
            if rival.id != access.id:
                self._race(buffer, *sorted((rival, access), key=lambda each: each.id))
        if atomic:
            notes.atomics[atomic][0].add(access)
            notes.atomics[atomic][1].add(footprint)
        elif writes:
            if not written.whole:
                written.add(footprint)
            if not is_local and not rivals and (actor.kind == "s" or notes.lines.size):
                self._check_line(buffer, notes, access)
            notes.writes.add(access)
        else:
            if not written.whole and not (is_local and rivals):
                self._check_read(buffer, notes, access)
            notes.reads.add(access)

    def _check_read(self, buffer: Buffer, notes: _Notes, read: Access) -> None:
        """Device memory that the kernel has not written is for the streams' checker to judge."""
        if buffer.address and notes.written.is_empty:
            notes.read.add(read.footprint)
        elif missing := notes.written.missing(read.footprint):
            if buffer.address:
                for start, stop in zip(missing[0].tolist(), missing[1].tolist(), strict=True):
                    notes.read.add(Footprint(start, stop, stop - start))
            else:
                what = f"{read.actor.name} reads {region(buffer, missing)}, never written"
                fix = "load or fill those elements, or use a shorter view"
                self._run.fault("uninitialized", what, [("read", read.site)], fix)

    def _check_line(self, buffer: Buffer, notes: _Notes, store: Access) -> None:
        """A scalar store writes back its whole line, over whatever another core has put there."""
        size, known, line = self._run.chip.scalar_line_bytes, store.actor.known, store
        rivals = []
        if store.actor.kind == "s":
            start = store.footprint.start // size * size
            line = replace(store, footprint=Footprint(start, start + size, size))
            rivals = notes.writes.unordered(line, known)
            notes.lines.add(line)
        for rival in rivals + notes.lines.unordered(line, known):
            if rival.actor.name != store.actor.name:
                self._run.fault(
                    "core-race",
                    f"{rival.actor.name} and {store.actor.name} store to the same {size}-byte line "
                    f"of {buffer.name}, and a scalar store writes back all of it",
                    [("write", rival.site), ("write", store.site)],
                    f"give each core its own {size} bytes, or store from UB with core.copy",
                )

    def _race(self, buffer: Buffer, first: Access, second: Access) -> None:
        earlier, later = first.actor, second.actor
        at = self._run.sites[second.site].brief
        kind = "pipe-race" if earlier.name == later.name else "core-race"
        if self._run.repeats(kind, first.site, second.site, second.id):
            return
        if kind == "core-race":
            fix = "give each block its own part, store atomically, or await core.sync_all() between"
        elif earlier is later:
            fix = f'before {at}, add core.barrier("{later.kind}")'
        else:
            flag = f'("{earlier.kind}", "{later.kind}", id)'
            fix = f"before {at}, add core.set_flag{flag} and core.wait_flag{flag}, or use a queue"
        roles = ["write" if access.writes else "read" for access in (first, second)]
        self._run.fault(
            kind,
            f"{region(buffer, common(first.footprint, second.footprint))} is "
            f"{'written' if second.writes else 'read'} by {later.kind} of {later.name} with no "
            f"order after its {roles[0]} by {earlier.kind} of {earlier.name}",
            [(roles[0], first.site), (roles[1], second.site)],
            fix,
        )

    def forget(self, core: str) -> None:
        for buffer in self._local.pop(core, ()):
            del self._notes[buffer]

    def footprint(self) -> tuple[tuple[View, ...], tuple[View, ...]]:
        """What the kernel really read and wrote of device memory."""
        reads, writes = list[View](), list[View]()
        for buffer, notes in self._notes.items():
            if buffer.address:
                reads += _views(buffer, notes.read)
                writes += _views(buffer, notes.written)
                for operation, (_, stored) in notes.atomics.items():
                    atomics = [
                        Atomic(buffer, v.dtype, v.layout, operation) for v in _views(buffer, stored)
                    ]
                    writes += atomics
                    reads += (view for view in atomics if notes.written.missing(view.footprint()))
        return tuple(reads), tuple(writes)


def _views(buffer: Buffer, coverage: Coverage) -> list[View]:
    return [buffer.bytes(start, stop - start) for start, stop in coverage.intervals()]
