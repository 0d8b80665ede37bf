"""The accesses to one allocation that a later access could still race with."""

from collections.abc import Iterator

from msgspec import Struct

from ...device.dtypes import DataType
from ...device.footprint import Footprint
from ...device.layout import Layout
from ...device.memory import Buffer, View
from ..core.vector_clock import Actor, Known
from .coverage import Coverage
from .findings import Kinds
from .index import Access, Index

_FIRST_PRUNING = 64


class History:
    __slots__ = ("exposed_at", "freed_by", "last_actor", "prune_at", "reads", "writes", "written")

    def __init__(self, size: int) -> None:
        self.reads, self.writes = Index(), Index()
        self.written = Coverage(size)
        self.freed_by: Access | None = None
        self.exposed_at: int | None = None
        """Where the host first took a numpy view, through which it may act unseen."""
        self.last_actor: Actor | None = None
        self.prune_at = _FIRST_PRUNING

    def conflicts(self, footprint: Footprint, writes: bool) -> Iterator[Access]:
        """The accesses that one of `footprint` must be ordered with, whether it is or not."""
        yield from self.writes.overlapping(footprint)
        if writes:
            yield from self.reads.overlapping(footprint)

    def all_before(self, access: Access, known: Known) -> bool:
        return self.writes.all_before(access, known) and self.reads.all_before(access, known)

    def prune(self, known_to_all: Known) -> None:
        self.reads.prune(known_to_all)
        self.writes.prune(known_to_all)
        self.prune_at = max(2 * (self.reads.size + self.writes.size), _FIRST_PRUNING)


class Uses(Struct, gc=False):
    """One actor's accesses that cannot be wrong, as they follow all that they could race with.

    They are only noted, and not filed in a history until some other access needs a search.
    """

    actor: Actor
    noted: dict[tuple[Layout, DataType, bool, int, Kinds], tuple[int, str, int]] = {}
    """By view, direction, site and allowance: the id, name and end of the latest."""
    prune_at: int = _FIRST_PRUNING

    def prune(self, known_to_all: Known) -> None:
        heard = known_to_all.get(self.actor.slot, 0)
        self.noted = {use: task for use, task in self.noted.items() if task[0] > heard}
        self.prune_at = max(2 * len(self.noted), _FIRST_PRUNING)

    def file(self, buffer: Buffer, history: History) -> None:
        in_order = sorted(self.noted.items(), key=lambda use: use[1])
        for (layout, dtype, writes, site, allowed), (id, name, ns) in in_order:
            if (footprint := View(buffer, dtype, layout).footprint()).run:
                index = history.writes if writes else history.reads
                index.add(Access(footprint, writes, self.actor, id, name, site, ns, allowed))


def history_of(buffer: Buffer) -> History:
    """File what the buffer's owner has noted, end its ownership, and give the history."""
    history: History = buffer.history or History(buffer.stored_bytes)
    if buffer.owner:
        history.written.whole = True  # or it would have had no owner
        buffer.owner.file(buffer, history)
    buffer.history, buffer.owner = history, None
    return history
