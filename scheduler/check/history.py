"""The accesses to one buffer that a later access could still race with."""

from msgspec import Struct

from ...device.dtypes import DataType
from ...device.footprint import Footprint
from ...device.layout import Layout
from ...device.memory import Buffer, View
from ..core.task import Task
from ..core.vector_clock import EMPTY, Actor, VectorClock
from .coverage import Coverage
from .findings import Kinds
from .index import Access, Index, Tenant, UnwrittenRead

_FIRST_PRUNING = 64
_NOWHERE = Footprint(0, 0, 0)


class History:
    """What the checker knows of one buffer. It is kept in `buffer.slots`."""

    __slots__ = (
        "deferred", "exposed_at", "freed_by", "last_actor", "pool_waited_for", "prune_at", "reads",
        "segment", "tenant", "unwritten_from", "writes", "written",
    )  # fmt: skip

    def __init__(self, size: int, segment: "History | None" = None) -> None:
        self.segment = segment
        """The history of the pool's segment that the buffer lives in. They share their accesses."""
        self.tenant: Tenant | None = None
        self.reads: Index = segment.reads if segment else Index()
        self.writes: Index = segment.writes if segment else Index()
        self.written = Coverage(size)
        self.unwritten_from: UnwrittenRead | None = None
        """The task that moved unwritten bytes here, if one did."""
        self.freed_by: Access | None = None
        self.exposed_at: int | None = None
        """The site at which the host first took a numpy view, through which it may act unseen."""
        self.last_actor: Actor | None = None
        self.deferred: DeferredAccesses | None = None
        """For a segment that one stream owns: that stream's accesses to all its tenants."""
        self.prune_at = _FIRST_PRUNING
        self.pool_waited_for = EMPTY
        """Covers the accesses that the pool had seen end before it made this tenant."""

    def not_yet_awaited(self, accesses: list[Access]) -> list[Access]:
        waited_for = self.pool_waited_for
        return [each for each in accesses if each.id > waited_for.get(each.actor.index, 0)]

    def conflicts(self, footprint: Footprint, writes: bool) -> list[Access]:
        """Return the accesses that an access to `footprint` needs an order with."""
        footprint = footprint.shifted(self.tenant.offset) if self.tenant else footprint
        reads = self.reads.overlapping(footprint) if writes else []
        return self.not_yet_awaited(self.writes.overlapping(footprint) + reads)

    def all_before(self, access: Access, vector_clock: VectorClock) -> bool:
        """Return whether every access in the history is ordered before `access`."""
        return self.writes.all_before(access, vector_clock) and self.reads.all_before(
            access, vector_clock
        )

    def prune(self, known_to_all: VectorClock) -> None:
        """Forget the accesses that every later access is known to come after."""
        self.reads.prune(known_to_all)
        self.writes.prune(known_to_all)
        self.prune_at = max(2 * (self.reads.size + self.writes.size), _FIRST_PRUNING)


class DeferredAccesses(Struct, gc=False):
    """Accesses of one actor that come after every other access, and so need no check.

    They stay in a cheap dict, and move to the history only when another access needs a search.
    """

    actor: Actor
    latest: dict[
        tuple[Layout, DataType, bool, int, Kinds, int], tuple[int, str, int, Tenant | None]
    ] = {}
    """Maps layout, dtype, is-a-write, site, allowed kinds and the offset in a segment to the latest
    id, name, end and tenant."""
    prune_at: int = _FIRST_PRUNING

    def prune(self, known_to_all: VectorClock) -> None:
        known_id = known_to_all.get(self.actor.index, 0)
        self.latest = {key: task for key, task in self.latest.items() if task[0] > known_id}
        self.prune_at = max(2 * len(self.latest), _FIRST_PRUNING)

    def move_to(self, history: History, buffer: Buffer) -> None:
        in_order = sorted(self.latest.items(), key=lambda entry: entry[1][0])
        for (layout, dtype, writes, site, allowed, offset), (id, name, ns, tenant) in in_order:
            if (footprint := View(buffer, dtype, layout).footprint()).run:
                footprint = footprint.shifted(offset) if offset else footprint
                access = Access(footprint, writes, self.actor, id, name, site, ns, allowed, tenant)
                (history.writes if writes else history.reads).add(access)


class FirstWrites:
    """Writes to different rows of a new buffer. They need no check either, whoever makes them.

    Here a row is any contiguous part that is like the first, and starts at a multiple of its size.
    """

    __slots__ = ("_by_offset", "_dtype", "_row", "_size")

    def __init__(self, first: View) -> None:
        self._row = Layout(first.layout.shape, first.layout.strides)
        self._dtype = first.dtype
        self._size = self._row.size if self._row.contiguous else 0
        self._by_offset: dict[int, Access] = {}
        """These get their footprints only when they move to the history."""

    def add(self, task: Task, view: View) -> bool:
        """Note a write, and return True, if it is to a row that is still unwritten."""
        layout, row, rows = view.layout, self._row, self._by_offset
        is_like = layout.shape == row.shape and layout.strides == row.strides and self._size
        offset = layout.offset
        if not is_like or view.dtype is not self._dtype or offset % self._size or offset in rows:
            return False
        rows[offset] = Access(
            _NOWHERE, True, task.actor, task.id, task.name, task.site, task.end_ns, task.allowed
        )
        return True

    def move_to(self, history: History) -> None:
        item = self._dtype.stored_bytes
        run = self._size * item
        for offset, access in self._by_offset.items():
            access.footprint = Footprint(offset * item, offset * item + run, run)
            history.writes.add(access)
            history.written.add(access.footprint)


def history_of(buffer: Buffer) -> History:
    """Return the buffer's complete history. If a stream owned the buffer, it no longer does."""
    slots = buffer.slots
    history = slots[History] = slots.get(History) or History(buffer.stored_bytes)
    if deferred := slots.pop(DeferredAccesses, None):
        history.written.whole = True  # Only a fully written buffer can have an owner.
        deferred.move_to(history, buffer)
    elif first_writes := slots.pop(FirstWrites, None):
        first_writes.move_to(history)
    if deferred := (segment := history.segment or history).deferred:
        segment.deferred = None
        deferred.move_to(history, buffer)
    return history
