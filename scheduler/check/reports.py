"""Writes the findings on memory: what happened to which bytes, and what would fix it."""

import numpy as np

from ...device.dtypes import packed_bytes
from ...device.footprint import Runs, common
from ...device.memory import Buffer
from ..core.vector_clock import Actor, VectorClock
from ..host.runtime import Runtime
from ..memory.block import Block
from .findings import Accesses, Finding, Findings, Party
from .hidden_races import find_bystander
from .index import Access, UnwrittenRead
from .wording import wording_of

_ATOMICS = ("atomic add", "atomic max", "atomic min")


def region(buffer: Buffer, runs: Runs) -> str:
    """Name the smallest slice of the tensor that holds `runs`, and their range of bytes."""
    item = buffer.dtype.stored_bytes
    shape = buffer.whole.shape or (1,)
    firsts, lasts = runs[0] // item, (runs[1] - 1) // item
    slices = []
    wrapped = False  # Once a run crosses a row, it covers all of every later axis.
    for size, low, high in zip(
        shape, np.unravel_index(firsts, shape), np.unravel_index(lasts, shape), strict=True
    ):
        slices.append(f"0:{size}" if wrapped else f"{low.min()}:{high.max() + 1}")
        wrapped = wrapped or bool((low != high).any())
    start, stop = int(runs[0].min()), int(runs[1].max())
    if buffer.dtype.bits < 8:
        start, stop = start * buffer.dtype.bits // 8, packed_bytes(stop, buffer.dtype)
    within = "within " if len(firsts) > 1 else ""
    return f"{buffer.name}[{', '.join(slices)}] ({within}bytes {start}-{stop})"


def _shared_region(buffer: Buffer, first: Access, second: Access) -> str:
    offset = first.tenant.offset if first.tenant else 0
    starts, stops = common(first.footprint, second.footprint)
    return region(buffer, (starts - offset, stops - offset))


def _fix_release(name: str, owner: Actor, user: Actor, use: str, at: str) -> str:
    if own_wait := wording_of(user).own_wait(use, at):
        return (
            f"before {name} is released, add {own_wait}, while {owner.name!r} is the current stream"
        )
    wait = wording_of(user).stream_wait(owner.variable, user.variable)
    return (
        f"before {name} is released, call {name}.record_stream({user.variable}); "
        f"or else add {wait if user.device == owner.device else _host_wait(user)} there"
    )


def _host_wait(actor: Actor) -> str:
    return wording_of(actor).host_wait(actor.variable)


class Reporter:
    def __init__(self, findings: Findings, runtime: Runtime) -> None:
        self._findings = findings
        self._runtime = runtime
        self._sites = runtime.sites.table
        self._known_races = findings.by_shortcut
        self._unrecorded: dict[tuple[str, int], Finding | None] = {}
        """For a tenant's name and the site of its use: the `missing-record-stream` advice, or None
        once a race has made that advice needless."""
        self.cancelled_awaits: dict[int, tuple[int, int]] = {}
        """For each stream's index: the task id and the site of its latest cancelled await."""

    def race(self, buffer: Buffer, one: Access, other: Access) -> None:
        first, second = sorted((one, other), key=lambda access: access.id)
        kind = _kind_of_race(first, second)
        commute = first.name == second.name and first.name in _ATOMICS
        if commute or kind in first.allowed or kind in second.allowed:
            return
        # Two lines can race both on a tensor and on a reused block, and each needs its own fix.
        is_reuse = first.tenant != second.tenant
        if found := self._known_races.get(key := (kind, first.site, second.site, is_reuse)):
            self._findings.repeat(found, other.id)
            return
        parties = [self._party(first), self._party(second)]
        if is_reuse:
            headline, fix = self._reuse(buffer, first, second)
        else:
            headline = (
                f"{_shared_region(buffer, first, second)} is {_verb(second)} "
                f"{self._place(second.actor)} with no order after its {parties[0][0]} "
                f"{self._place(first.actor)}"
            )
            fix = self._fix_order(first, second)
        parties = self._with_library_lines(parties, first, second)
        found = self._findings.add(
            kind, headline, parties, fix, other.id, self._roles(first, second)
        )
        self._findings.add_fix(found, fix)  # A loop can race both ways, and each way needs a wait.
        self._known_races[key] = found

    def hidden_race(
        self, buffer: Buffer, first: Access, second: Access, clock: VectorClock
    ) -> None:
        """`second` comes after `first` only because some other strand waited for `first`."""
        kind = "hidden-race"
        commute = first.name == second.name and first.name in _ATOMICS
        allowed = first.allowed | second.allowed
        if commute or not allowed.isdisjoint((kind, _kind_of_race(first, second))):
            return
        # A blocking copy is over when its call returns, and a pool orders the tenants of a block.
        if first.actor.kind != "stream" or first.tenant != second.tenant:
            return
        if found := self._known_races.get((kind, first.site, second.site)):
            self._findings.repeat(found, second.id)
        elif wait := find_bystander(self._runtime, first, second, clock):
            _, site, bystander = wait
            parties = [self._party(first), ("wait", bystander, self._sites[site])]
            parties.append(self._party(second))
            done = "freed" if second.name == "free" else _verb(second)
            headline = (
                f"{_shared_region(buffer, first, second)} is {done} "
                f"{self._place(second.actor)} after its {parties[0][0]} {self._place(first.actor)} "
                f"only because {bystander!r} happened to wait, with no hand-over from it"
            )
            fix = self._fix_order(first, second)
            found = self._findings.add(
                kind, headline, parties, fix, second.id, self._roles(first, second)
            )
            self._known_races[kind, first.site, second.site] = found

    def _roles(self, *accesses: Access) -> Accesses:
        return tuple((self._party(each)[0], each.id) for each in accesses)

    def _place(self, actor: Actor) -> str:
        if actor.kind == "host":
            return "by the host"
        device = f" of device {actor.device}" if self._runtime.device_count > 1 else ""
        return (
            f"on {actor.name!r}{device}"
            if actor.kind == "stream"
            else f"by a blocking copy{device}"
        )

    def _reuse(self, buffer: Buffer, first: Access, second: Access) -> tuple[str, str]:
        """Return the headline and the fix of a race between two tenants of a pool's segment."""
        assert first.tenant and second.tenant
        name, new = first.tenant.name, second.tenant
        user = first.actor
        block = buffer.slots[Block]
        owner = block.segment.owner
        if advice := self._unrecorded.get((name, first.site)):
            self._findings.withdraw(advice)
        self._unrecorded[name, first.site] = None
        headline = (
            f"{new.name} (made at {self._sites[new.site].brief}) reuses the pool block of {name}, "
            f"and is {_verb(second)} {self._place(second.actor)} while that may still be "
            f"{_verb(first)} {self._place(user)}"
        )
        if user is owner or block.segment.serves_graphs:
            return headline, self._fix_order(first, second)
        return headline, _fix_release(name, owner, user, first.name, self._sites[first.site].brief)

    def missing_record_stream(
        self, name: str, site: int, owner: Actor, user: Actor, use: str, use_site: int
    ) -> None:
        if self._unrecorded.get((name, use_site), True):
            self._unrecorded[name, use_site] = self._findings.add(
                "missing-record-stream",
                f"{name} returns to the pool of {owner.name!r} while it may still be used "
                f"{self._place(user)}, so the next tensor there could overwrite it",
                [("use", use, self._sites[use_site]), ("free", "dropped", self._sites[site])],
                _fix_release(name, owner, user, use, self._sites[use_site].brief),
            )

    def overwritten(self, buffer: Buffer, write: Access, read: Access) -> None:
        """A replay has written to a block of its pool in which another tensor lives."""
        if "use-after-free" not in read.allowed | write.allowed:
            assert write.tenant
            self._findings.add(
                "use-after-free",
                f"{buffer.name} is read after a replay has overwritten it: it shares a block of "
                f"their pool with {write.tenant.name} (made at "
                f"{self._sites[write.tenant.site].brief})",
                [self._party(write), self._party(read)],
                f"replay graphs that share a pool in the order of their capture, or clone "
                f"{buffer.name} before another is replayed, or give each graph its own pool",
                read.id,
            )

    def _with_library_lines(self, parties: list[Party], *accesses: Access) -> list[Party]:
        """If both accesses lie in a library, add the lines that their sites do not show."""
        sites = self._runtime.sites
        if not sites.are_in_libraries(*(access.site for access in accesses)):
            return parties
        rows: list[Party] = []
        for party, access in zip(parties, accesses, strict=True):
            user_site, library_site = sites.pairs[access.site]
            rows += [(*party[:2], self._sites[user_site]), ("in", "", self._sites[library_site])]
        return rows

    def _fix_order(self, first: Access, second: Access) -> str:
        """Say which wait would order `second` after `first`."""
        earlier, later = first.actor, second.actor
        sites = self._runtime.sites
        numbers = [first.site, second.site]
        if sites.are_in_libraries(*numbers):
            numbers = [sites.pairs[number][1] for number in numbers]
        first_site, site = (self._sites[number] for number in numbers)
        within_a_graph = site.replayed_at and site.replayed_at == first_site.replayed_at
        if site.replayed_at and not (within_a_graph and later.variable == earlier.variable):
            site = self._sites[site.replayed_at]
        before = f"before {site.brief}, add"
        if sites.was_called_from(numbers[0], site):  # A wait before that line would come too early.
            before = f"after {first_site.brief}, add"
        if wait := wording_of(earlier).own_wait(first.name, first_site.brief):
            is_side_stream = later.kind == "stream" and later.name != "default"
            if is_side_stream and not wording_of(later).own_wait("", ""):
                wait += f", while {later.name!r} is the current stream"
            return f"{before} {wait}"
        if later.kind == "stream" and earlier.device == later.device:
            # Two streams share a variable if one line made both, or if both are in one graph.
            alike = later.variable == earlier.variable
            waiter, waited = (each.name if alike else each.variable for each in (later, earlier))
            if waiter == waited:
                return (
                    f"two streams are named {waiter!r}: share one, give each its own "
                    f"tensor, or before {site.brief} make the later wait for the earlier"
                )
            return f"{before} {wording_of(later).stream_wait(waiter, waited)}"
        awaited, cancelled_at = self.cancelled_awaits.get(earlier.index, (0, 0))
        if first.id <= awaited:
            return (
                f"{before} {_host_wait(earlier)}. The await at {self._sites[cancelled_at].brief} "
                "was cancelled, but the work ran on: wait again, shielded, before letting go"
            )
        return f"{before} {_host_wait(earlier)}"

    def use_after_free(self, buffer: Buffer, use: Access, free: Access) -> None:
        if "use-after-free" in use.allowed | free.allowed:
            return
        bytes_used, at = region(buffer, use.footprint.intervals()), self._sites[free.site].brief
        parties = [self._party(free), self._party(use)]
        if use.name == free.name == "free":
            headline = f"{buffer.name} is freed twice"
            fix = "remove one of the two calls"
        elif use.id > free.id:
            headline = f"{bytes_used} is {_verb(use)} {self._place(use.actor)} after it was freed"
            fix = f"remove the free at {at}: a dropped tensor returns once its work is done"
        else:
            parties.reverse()
            earlier = f"{parties[0][0]} {self._place(use.actor)}"
            headline = f"{bytes_used} is freed with no order after its {earlier}"
            fix = f"{self._fix_order(use, free)}, or drop the tensor instead of freeing it"
        self._findings.add(
            "use-after-free", headline, parties, fix, max(use.id, free.id), self._roles(use, free)
        )

    def stale_address(self, buffer: Buffer, use: Access) -> None:
        if "use-after-free" not in use.allowed:
            self._findings.add(
                "use-after-free",
                f"{buffer.name} is {_verb(use)} by a graph, but was released after the capture: "
                "a graph keeps addresses, not tensors",
                [self._party(use), ("free", "dropped", self._sites[buffer.dropped_at])],
                f"keep {buffer.name} for as long as the graph, and copy new values into it",
                use.id,
            )

    def uninitialized(
        self, buffer: Buffer, read: Access, missing: Runs, origin: UnwrittenRead | None
    ) -> Finding | None:
        """`origin` is the task that moved the bytes here from where they were never written."""
        if "uninitialized" in read.allowed:
            return None
        moved = [("move", origin.name, self._sites[origin.site])] if origin else []
        return self._findings.add(
            "uninitialized",
            f"{region(buffer, missing)} is read {self._place(read.actor)}, but was never written",
            [*moved, self._party(read)],
            f"before {self._sites[read.site].brief}, write those elements, or read only the rest"
            + wording_of(read.actor).declare_writes,
            read.id,
        )

    def unseen_write(self, buffer: Buffer, copy: Access, exposed_at: int) -> None:
        if "host-race" not in copy.allowed:
            self._findings.add(
                "host-race",
                f"{region(buffer, copy.footprint.intervals())} was changed through a numpy view "
                f"with no order after its read {self._place(copy.actor)}",
                [self._party(copy), ("write", "view", self._sites[exposed_at])],
                f"before writing to {buffer.name} again, add {_host_wait(copy.actor)}",
            )

    def _party(self, access: Access) -> Party:
        role = "free" if access.name == "free" else "write" if access.writes else "read"
        site = self._sites[access.site]
        if site.replayed_at:
            return role, f"{access.name} (replayed at {self._sites[site.replayed_at].brief})", site
        return role, access.name, site


def _kind_of_race(first: Access, second: Access) -> str:
    return "race" if first.actor.kind == second.actor.kind == "stream" else "host-race"


def _verb(access: Access) -> str:
    return "written" if access.writes else "read"
