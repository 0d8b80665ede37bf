"""A spatial index of the accesses to one buffer, which finds those that a new access overlaps."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ...device.footprint import Footprint
from ..core.vector_clock import HOST, Actor, VectorClock
from .findings import Finding, Kinds

_Cell = TypeVar("_Cell")
_FEW_CELLS = 32
_CROWD = 4
_RECENT_SEARCHES = 16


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
        "_added", "_grids", "_searches", "_tile", "_tile_bits", "_tiles", "latest", "size",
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
        self._searches: dict[object, tuple[tuple[Footprint, int], ...]] = {}
        """Some wide searches, each with the length that `_added` had at that time."""
        self._added: list[Access] = []
        """The accesses since the first of those searches."""

    def add(self, access: Access) -> None:
        self.latest[access.actor.index] = access.id
        if self._searches:
            self._added.append(access)
            if len(self._added) > 2 * self.size + _FEW_CELLS:
                self._searches, self._added = {}, []
        footprint = access.footprint
        start, run = footprint.start, footprint.run
        if run == self._tile and not (start % run or footprint.period):
            grid, number = self._tiles, start >> self._tile_bits
        else:
            grid, number = self._find_cell(footprint)
        if (cell := grid.get(number)) is None:
            grid[number] = (access,)
            self.size += 1
        else:
            self._add_to_cell(access, grid, number, cell)

    def _add_to_cell(
        self, access: Access, grid: _Grid, number: int, cell: tuple[Access, ...]
    ) -> None:
        """An access takes its bytes from the earlier ones of the same actor and site.

        Whatever races with an earlier access there also races with the later one. An access is cut
        only in a crowded cell, so that a finding usually names all its bytes.
        """
        kept, cut = [], []
        for earlier in cell:
            parts = None
            if (
                earlier.site == access.site
                and earlier.actor.index == access.actor.index
                and earlier.allowed == access.allowed
            ):
                is_same = earlier.footprint == access.footprint
                parts = () if is_same else earlier.footprint.without(access.footprint)
            if parts is None or (parts and len(cell) < _CROWD):
                kept.append(earlier)
            elif parts:
                cut += [replace(earlier, footprint=part) for part in parts]
        grid[number] = (*kept, access)
        self.size += len(kept) + 1 - len(cell)
        for piece in cut:
            grid, number = self._find_cell(piece.footprint)
            grid[number] = (*grid.get(number, ()), piece)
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
        footprint = access.footprint
        if self.size <= _FEW_CELLS or (cells := self._cells_across(footprint)) <= _FEW_CELLS:
            return self.overlapping(footprint)
        if len(self._searches) > 4 * self.size:
            self._searches, self._added = {}, []
        # A loop's next access has the start or the end of an earlier one, or is near a recent one.
        line = access.actor.index, access.site, access.allowed
        keys = (line, footprint.start), (line, -footprint.stop), line
        earlier = [self._searches.get(key, ()) for key in keys]
        search = footprint, len(self._added)
        for key, searches in zip(keys, earlier, strict=True):
            self._searches[key] = search, *(searches[:_RECENT_SEARCHES] if key is line else ())
        for seen, length in itertools.chain(*earlier):
            if len(self._added) - length < cells and (parts := footprint.without(seen)) is not None:
                found = [new for new in self._added[length:] if footprint.overlaps(new.footprint)]
                return found + [each for part in parts for each in self.overlapping(part)]
        return self.overlapping(footprint)

    def _cells_across(self, footprint: Footprint) -> int:
        """Return about how many cells a search for `footprint` must look at."""
        extent = footprint.stop - footprint.start
        return sum([min(extent >> bits, len(grid)) for (_, bits, _), grid in self._grids.items()])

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
