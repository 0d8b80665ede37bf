"""A spatial index of the accesses to one buffer, which finds those that a new access overlaps."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ...device.footprint import Footprint
from ..core.vector_clock import HOST, Actor, VectorClock
from .findings import Finding, Kinds

_Cell = TypeVar("_Cell")
_RECENT = 64


class Tenant(Struct, frozen=True, gc=False):
    """A buffer of a pool. An access names it so, since a reference would make a cycle."""

    name: str
    site: int
    made_by: int
    offset: int
    """Where it lies in its segment, from whose start the footprints of its accesses count."""
    number: int
    """One host call can make several tenants."""


@dataclass(eq=False)
class UnwrittenRead:
    """A read of bytes that nothing had written. A race may still explain it as only too early."""

    name: str
    site: int
    findings: dict[int, Finding] = field(default_factory=dict)
    """The findings that it has led to, by their ids."""
    is_explained: bool = False


class Access(Struct, gc=False):
    """One read or write: its bytes, and the id, name, site and end of the step that made it."""

    footprint: Footprint
    writes: bool
    actor: Actor
    id: int
    name: str
    site: int
    ns: int
    allowed: Kinds
    tenant: Tenant | None = None
    unwritten: UnwrittenRead | None = None


_Grid = dict[int, tuple[Access, ...]]


class Index:
    """Finds accesses by the bytes that they touch, at a cost that does not grow with their number.

    Each access is kept in a grid whose cells are just larger than the access. A strided access is
    also placed by its offset within its period, so the columns of a matrix land in different cells.
    """

    __slots__ = (
        "_added", "_grids", "_recent", "_searches", "_tile", "_tile_bits", "_tiles",
        "latest", "size",
    )  # fmt: skip

    def __init__(self) -> None:
        self._grids: dict[tuple[int, int, int], _Grid] = {}
        self.latest: VectorClock = {}
        """The id of each actor's latest access."""
        self.size = 0
        # Often all accesses are aligned tiles of one size, such as whole tensors or rows. A search
        # then needs only one cell of one grid.
        self._tile = self._tile_bits = 0
        self._tiles: _Grid = {}
        self._searches: dict[object, tuple[Footprint, int]] = {}
        """For each actor and site: its last search, and the value of `_added` at that time."""
        self._added = 0

    def add(self, access: Access) -> None:
        footprint, actor = access.footprint, access.actor
        start, run = footprint.start, footprint.run
        if run == self._tile and not (start % run or footprint.period):
            grid, number = self._tiles, start >> self._tile_bits
        else:
            grid, number = self._find_cell(footprint)
        self.latest[actor.index] = access.id
        if self._searches:
            self._recent.append(access)
            self._added += 1
        if (cell := grid.get(number)) is None:
            grid[number] = (access,)
            self.size += 1
            return
        # An access replaces an earlier one that it covers, if both have the same actor and site.
        # Whatever races with the earlier access also races with the later one.
        for earlier in cell:
            if (
                earlier.site == access.site
                and earlier.actor.index == actor.index
                and earlier.allowed == access.allowed
            ):
                other = earlier.footprint
                if other.start == start and other.run <= run and other.repeats == footprint.repeats:
                    rest = [each for each in cell if each is not earlier] if cell[1:] else ()
                    grid[number] = (*rest, access)
                    return
        grid[number] = (*cell, access)
        self.size += 1

    def _find_cell(self, footprint: Footprint) -> tuple[_Grid, int]:
        """Return the grid for accesses of this shape, and the number of the cell in it."""
        start, period, run = footprint.start, footprint.period, footprint.run
        extent_bits, run_bits = (footprint.stop - start - 1).bit_length(), (run - 1).bit_length()
        grid = self._grids.setdefault((period, extent_bits, run_bits), {})
        self._tile = 0 if self.size or period or start % run else run
        self._tiles, self._tile_bits = grid, extent_bits
        number = start >> extent_bits
        return grid, number * period + (start % period >> run_bits) if period else number

    def overlapping(self, footprint: Footprint) -> list[Access]:
        start, stop, found = footprint.start, footprint.stop, []
        for (period, extent_bits, run_bits), grid in self._grids.items():
            numbers = range(
                start - (1 << extent_bits) + 1 >> extent_bits, (stop - 1 >> extent_bits) + 1
            )
            if period:
                cells = _cells_in_period(grid, numbers, footprint, period, run_bits)
            else:
                cells = map(grid.get, numbers) if len(numbers) < len(grid) else grid.values()
            for cell in cells:
                found += [access for access in cell or () if footprint.overlaps(access.footprint)]
        return found

    def unordered(self, access: Access, known: VectorClock) -> list[Access]:
        """Return the overlapping accesses that are not known to come before `access`."""
        footprint = access.footprint
        start = footprint.start
        if footprint.run == self._tile and not (start % self._tile or footprint.period):
            found = []
            for other in self._tiles.get(start >> self._tile_bits, ()):
                conflict = other.actor is not access.actor and other.footprint.start == start
                if conflict and not _before(other.actor.index, other.id, access, known):
                    found.append(other)
            return found
        if self.all_before(access, known):
            return []
        unseen = self._not_yet_judged(access)
        return [each for each in unseen if not _before(each.actor.index, each.id, access, known)]

    def all_before(self, access: Access, known: VectorClock) -> bool:
        for actor_index, id in self.latest.items():
            if not _before(actor_index, id, access, known):
                return False
        return True

    def _not_yet_judged(self, access: Access) -> list[Access]:
        """Return what overlaps `access`, except what its actor and site were judged against.

        Otherwise a loop that reads all that has been written so far would take quadratic time.
        """
        footprint, key = access.footprint, (access.actor.index, access.site, access.allowed)
        if self.size <= _RECENT:
            return self.overlapping(footprint)
        seen, added = self._searches.get(key, (None, 0))
        if not self._searches:
            self._recent: deque[Access] = deque(maxlen=_RECENT)
        self._searches[key] = footprint, self._added
        if seen is None or (new := self._added - added) > _RECENT:
            return self.overlapping(footprint)
        found = [a for a in islice(reversed(self._recent), new) if footprint.overlaps(a.footprint)]
        if seen.start != footprint.start or seen.repeats != footprint.repeats:
            return self.overlapping(footprint)
        if (more := footprint.run - seen.run) <= 0:
            return found
        return found + self.overlapping(replace(footprint, start=seen.start + seen.run, run=more))

    def prune(self, known: VectorClock) -> None:
        """Forget the accesses that `known` covers."""
        if not self.latest.keys() & known.keys():
            return
        accesses = [a for grid in self._grids.values() for c in grid.values() for a in c]
        Index.__init__(self)
        for access in sorted(accesses, key=lambda access: access.id):
            if access.id > known.get(access.actor.index, 0):
                self.add(access)


def _before(actor_index: int, id: int, access: Access, known: VectorClock) -> bool:
    """Return whether an actor's step `id` comes before `access`, whose clock is `known`."""
    if actor_index == access.actor.index or (actor_index == HOST and id < access.id):
        return True
    return id <= known.get(actor_index, 0)


def _cells_in_period(
    grid: dict[int, _Cell], numbers: range, footprint: Footprint, period: int, run_bits: int
) -> Iterable[_Cell | None]:
    """Return the cells among `numbers` that cover the offset of `footprint` within the period."""
    reach = footprint.run + sum(
        stride * (count - 1) for stride, count in footprint.repeats if stride % period
    )
    first = (footprint.start - (1 << run_bits) + 1) % period
    last = first + min(reach + (1 << run_bits) - 2, period - 1)
    places = [range(first >> run_bits, (min(last, period - 1) >> run_bits) + 1)]
    if last >= period:  # The footprint wraps round to the start of the period.
        places.append(range((last - period >> run_bits) + 1))
    if len(numbers) * sum(map(len, places)) >= len(grid):
        return grid.values()
    each = {place for stretch in places for place in stretch}
    return [grid.get(number * period + place) for number in numbers for place in sorted(each)]
