"""The parts of a caching pool: segments, which it reserves, and blocks, which it cuts from them."""

from typing import TYPE_CHECKING

from ...device.memory import Buffer
from ..core.task import Task
from ..core.worker import Worker
from .lease import Lease

if TYPE_CHECKING:
    from .pool import Pool

_FORMER_TENANTS = 16


class Segment:
    """Device memory that a pool has reserved. Its buffer finds it in `slots[Segment]`."""

    def __init__(self, pool: "Pool", lease: Lease, size: int) -> None:
        self.pool = pool
        self.owner = pool.owner.actor
        """The stream whose pool this is."""
        self.serves_graphs = pool.serves_graphs
        self.lease = lease
        self.memory = lease.buffer
        self.size = size
        self.tenants: dict[int, Buffer] = {}
        """The buffers that live in the segment, by their offsets."""
        self.former_tenants: list[Buffer] = []
        """The latest buffers that have left, and all those that queued tasks still use."""
        self.waited_for: list[Task] = []
        """The tasks that the pool has seen end since it last gave out a block of this segment."""
        self._prune_at = 2 * _FORMER_TENANTS

    def tenant_at(self, address: int) -> Buffer:
        """Return the buffer that lives at an address, or that lived there last."""
        for tenant in (*self.tenants.values(), *reversed(self.former_tenants)):
            if 0 <= address - tenant.address < max(tenant.nbytes, 1):
                return tenant
        return self.memory

    def evict(self, offset: int) -> None:
        former = self.former_tenants
        former.append(self.tenants.pop(offset))
        if len(former) > self._prune_at:
            former[:-_FORMER_TENANTS] = [each for each in former[:-_FORMER_TENANTS] if each.users]
            self._prune_at = 2 * len(former)

    def close(self) -> None:
        """Break the cycles that run through tasks and views, which the collector cannot see."""
        self.memory.slots.pop(Segment, None)
        for tenant in self.tenants.values():
            tenant.slots[Block].recorded_streams = {}
        self.tenants = {}
        self.former_tenants = []
        self.waited_for = []
        del self.pool, self.lease


class Block:
    """A range of a segment. The tensor that lives in it is its tenant.

    A tenant finds its block in `slots[Block]`, even after it has left. So a block never moves or
    changes its size: splitting and merging make new blocks.
    """

    __slots__ = ("address", "offset", "rank", "recorded_streams", "segment", "size", "waits_for")

    def __init__(self, segment: Segment, offset: int, size: int) -> None:
        self.segment = segment
        self.offset = offset
        self.size = size
        self.address = segment.memory.address + offset
        self.rank = size, 0
        """While the block is free: its place in the order of reuse."""
        self.recorded_streams: dict[Worker, None] = {}
        """The other streams that `record_stream` has named."""
        self.waits_for: list[Task] = []
        """Once the tenant has left: the tasks of those streams that must end before reuse."""

    def record_stream(self, worker: Worker) -> None:
        if worker.actor is not self.segment.owner:
            self.recorded_streams[worker] = None
