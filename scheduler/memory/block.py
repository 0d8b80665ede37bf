"""A block of a stream's caching pool."""

from collections import defaultdict, deque

from ...device.memory import Buffer
from ..core.task import Task
from ..core.worker import Worker
from .lease import Lease

_TENANTS_REMEMBERED = 16

ReleasedBlocks = defaultdict[frozenset[Worker], deque["Block"]]
"""Blocks that wait for other streams, by the set of those streams.

Streams run in order, so the blocks of one set become free in the order of their release.
"""


class Block:
    """Device memory that a pool keeps. One tensor after another lives in it, as its tenant.

    A tenant finds its block in `tenant.slots[Block]`.
    """

    def __init__(self, owner: Worker, lease: Lease, released: ReleasedBlocks) -> None:
        self.owner = owner
        """The stream whose pool the block belongs to."""
        self.lease = lease
        self.memory = lease.buffer
        self.tenants: deque[Buffer] = deque(maxlen=_TENANTS_REMEMBERED)
        self.recorded_streams: list[Worker] = []
        """The other streams that `record_stream` has named for the present tenant."""
        self.waits_for: list[Task] = []
        """The tasks of those streams that must end before the block is reused."""
        self._released = released

    def release(self) -> None:
        """Hand the block back to its pool, because its tenant was freed or dropped."""
        self.waits_for = [task for worker in self.recorded_streams for task in worker.tail]
        self._released[frozenset(self.recorded_streams)].append(self)
        self.recorded_streams = []
