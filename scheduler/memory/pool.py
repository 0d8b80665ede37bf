"""A stream's caching pool, as in PyTorch: that stream can reuse a released block at once."""

import bisect
import weakref
from collections import deque

from ...device.allocator import MallocPolicy
from ...device.dtypes import DataType
from ...device.memory import Buffer
from ...device.storage import Storage
from ...device.units import round_up
from ..core.worker import Worker
from .block import Block, ReleasedBlocks
from .heap import Heap
from .lease import Lease

_GRANULE = 512
_MAX_WASTE = 2**20
"""A reused block may exceed the request by this many bytes, or by the size of the request."""


class Pool:
    def __init__(self, heap: Heap, owner: Worker, keeps_values: bool) -> None:
        self.device = owner.actor.device
        self.reserved_bytes = 0
        self._heap = heap
        self._owner = owner
        self._keeps_values = keeps_values
        self._free: list[Block] = []
        """The blocks that can be reused, from the smallest to the largest."""
        self._released = ReleasedBlocks(deque)
        self._blocks = weakref.WeakSet[Block]()
        heap.pools.append(self)

    def take_cached(self, nbytes: int) -> Block | None:
        """Remove and return the free block that fits best, if one fits well enough."""
        self._gather_released()
        at = bisect.bisect_left(self._free, nbytes, key=_size)
        fits = at < len(self._free) and _size(self._free[at]) - nbytes <= max(nbytes, _MAX_WASTE)
        return self._free.pop(at) if fits else None

    def grow(self, tenant: Buffer) -> Block:
        """Reserve a new block that is large enough for `tenant`."""
        size = round_up(max(tenant.stored_bytes, 1), _GRANULE)
        memory = Buffer(tenant.name, self.device, (size,), DataType.UINT8)
        lease = self._heap.allocate(memory, MallocPolicy.HUGE_FIRST)
        block = Block(self._owner, lease, self._released)
        self._blocks.add(block)
        self.reserved_bytes += size
        return block

    def assign(self, block: Block, tenant: Buffer) -> Lease:
        """Put `tenant` in a block. The new tensor inherits the block's bytes and access history."""
        memory = block.memory
        if self._keeps_values:
            memory.storage = memory.storage or Storage(memory.stored_bytes, 0xFF)
        tenant.address = memory.address
        tenant.storage = memory.storage
        tenant.slots[Block] = block
        for hook in self._owner.scheduler.observers.block_assigned:
            hook(memory, tenant, block.waits_for)
        block.waits_for = []
        block.tenants.append(tenant)
        memory.tenant = tenant
        return Lease(tenant, self._heap.note_dropped)

    def empty(self) -> None:
        """Give the free blocks back to the device, unless a queued task still uses them."""
        self._gather_released()
        unused = [each for each in self._free if not any(tenant.users for tenant in each.tenants)]
        for block in unused:
            self._free.remove(block)
            self.reserved_bytes -= _size(block)
            block.memory.held = False
            self._heap.reclaim(block.memory, self._owner.scheduler.clock.now)
            for tenant in block.tenants:
                tenant.storage = None
            block.tenants.clear()
            block.memory.tenant = None

    def retire(self) -> None:
        """The pool's stream has been destroyed. The pool lives on only while it has tenants."""
        self.empty()
        if not any(block.memory.held for block in self._blocks):
            self._heap.pools.remove(self)

    def close(self) -> None:
        """Break the cycles that run through tasks and views, which the collector cannot see."""
        for block in list(self._blocks):
            vars(block).clear()

    def _gather_released(self) -> None:
        """Make free each released block whose recorded streams have all passed the release."""
        self._heap.process_dropped()
        for streams, blocks in list(self._released.items()):
            while blocks and all(task.done for task in blocks[0].waits_for):
                bisect.insort(self._free, blocks.popleft(), key=_size)
            if not blocks:
                del self._released[streams]


def _size(block: Block) -> int:
    return block.memory.nbytes
