"""A stream's caching pool, as in PyTorch: that stream can reuse a released block at once."""

import bisect
import itertools
from collections import defaultdict, deque
from typing import Literal

from ...device.allocator import MallocPolicy
from ...device.dtypes import DataType
from ...device.memory import Buffer
from ...device.storage import Storage
from ...device.units import round_up
from ..core.worker import Worker
from .block import Block, Segment
from .heap import Heap
from .lease import Lease

GRANULE_BYTES = 512
_MAX_WASTE = 2**20
"""A reused block may exceed the request by this many bytes, or by the size of the request."""

Quantity = Literal["segment", "allocation", "requested", "active", "inactive_split"]
"""What a pool counts, in PyTorch's words. A block is active until it can be reused, and an
inactive split is a free block whose segment is partly in use."""


class Pool:
    """This class makes a segment for each block. A subclass may size and split them otherwise."""

    def __init__(self, heap: Heap, owner: Worker, keeps_values: bool) -> None:
        self.owner = owner
        self.device = owner.actor.device
        self.segments: dict[Segment, None] = {}
        self.is_kept = False
        """Whether the pool keeps its free segments even when memory runs out."""
        self.serves_graphs = False
        """Whether captures allocate here. Their replays then use blocks that have no tenant."""
        self._heap = heap
        self._keeps_values = keeps_values
        self._free: list[tuple[int, int, Block]] = []
        """The blocks that can be reused, each after its `rank`, in that order."""
        self._turns = itertools.count()
        self._free_by_start: dict[int, Block] = {}
        self._free_by_end: dict[int, Block] = {}
        self._released = defaultdict[frozenset[Worker], deque[Block]](deque)
        """The blocks that wait for other streams, by the set of those streams. Streams run in
        order, so the blocks of one set become free in the order of their release."""
        heap.pools.append(self)

    def block_size(self, nbytes: int) -> int:
        return round_up(max(nbytes, 1), GRANULE_BYTES)

    def take_cached(self, nbytes: int) -> Block | None:
        """Remove and return the free block that fits best, if one fits well enough."""
        self.gather_released()
        size = self.block_size(nbytes)
        at = bisect.bisect_left(self._free, (size,))
        if at == len(self._free) or not self._may_reuse(block := self._free[at][2], nbytes):
            return None
        return self._cut(self._remove_free(block), size)

    def grow(self, tenant: Buffer) -> Block:
        """Reserve a new segment, and return a block of it that is large enough for `tenant`."""
        size = self.block_size(tenant.stored_bytes)
        segment_size, asked_bytes = self._segment_sizes(size)
        memory = Buffer(tenant.name, self.device, (asked_bytes,), DataType.UINT8)
        lease = self._heap.allocate(memory, MallocPolicy.HUGE_FIRST)
        segment = memory.slots[Segment] = Segment(self, lease, segment_size)
        self.segments[segment] = None
        self._count("segment", segment_size, 1)
        return self._cut(Block(segment, 0, segment_size), size)

    def assign(self, block: Block, tenant: Buffer) -> Lease:
        """Put `tenant` in a block. The new tensor inherits the block's bytes and access history."""
        segment = block.segment
        memory = segment.memory
        if self._keeps_values:
            memory.storage = memory.storage or Storage(segment.size, 0xFF)
            tenant.storage = memory.storage.part(block.offset, tenant.stored_bytes)
        tenant.address = block.address
        tenant.slots[Block] = block
        segment.tenants[block.offset] = tenant
        for hook in self.owner.scheduler.observers.block_assigned:
            hook(memory, tenant, segment.waited_for)
        segment.waited_for = []
        self._count("allocation", block.size, 1)
        self._count("active", block.size, 1)
        self._count("requested", tenant.nbytes, 1)
        return Lease(tenant, self._heap.note_dropped)

    def release(self, tenant: Buffer) -> None:
        """Take back the block of a tenant that was freed or dropped."""
        block = tenant.slots[Block]
        for hook in self.owner.scheduler.observers.block_released:
            hook(tenant)
        block.segment.evict(block.offset)
        self._count("allocation", block.size, -1)
        self._count("requested", tenant.nbytes, -1)
        if block.recorded_streams:
            self._wait_for_streams(block)
        else:
            self._make_free(block)

    def gather_released(self) -> None:
        """Make free each released block whose recorded streams have all passed the release."""
        if self._heap.dropped:
            self._heap.process_dropped()
        for streams, blocks in list(self._released.items()) if self._released else ():
            while blocks and all(task.done for task in blocks[0].waits_for):
                block = blocks.popleft()
                block.segment.waited_for += block.waits_for
                block.waits_for = []
                self._make_free(block)
            if not blocks:
                del self._released[streams]

    def free_block_at(self, address: int) -> Block | None:
        return self._free_by_start.get(address)

    def waiting_blocks(self) -> list[Block]:
        """Return the blocks that have been released, but that other streams may still use."""
        return [block for blocks in self._released.values() for block in blocks]

    def empty(self) -> None:
        """Give the free segments back to the device, unless a queued task still uses them."""
        self.gather_released()
        for segment in [] if self.is_kept else list(self.segments):
            block = self.free_block_at(segment.memory.address)
            if not block or block.size < segment.size:
                continue
            if any(tenant.users for tenant in segment.former_tenants):
                continue
            self._remove_free(block)
            del self.segments[segment]
            self._count("segment", segment.size, -1)
            segment.memory.held = False
            self._heap.reclaim(segment.memory, self.owner.scheduler.clock.now)
            for tenant in segment.former_tenants:
                tenant.storage = None
            segment.close()

    def retire(self) -> None:
        """Nothing will be allocated here again. The pool lives on only while it has segments."""
        self.is_kept = False
        self.empty()
        if not self.segments:
            self._heap.pools.remove(self)

    def close(self) -> None:
        for segment in self.segments:
            segment.close()
        self.segments = {}
        for blocks in self._released.values():
            for block in blocks:
                block.waits_for = []

    def _segment_sizes(self, block_size: int) -> tuple[int, int]:
        """Return the size of a new segment for a block, and the bytes to ask the device for."""
        return block_size, block_size

    def _may_reuse(self, block: Block, nbytes: int) -> bool:
        return block.size - nbytes <= max(nbytes, _MAX_WASTE)

    def _must_split(self, block: Block, size: int) -> bool:
        return False

    def _turn(self, block: Block) -> int:
        """The smallest block is reused first, and among equals the one that has waited longest."""
        return next(self._turns)

    def _count(self, quantity: Quantity, nbytes: int, sign: int) -> None:
        """The pool has one more, or one less, of something. This class keeps no statistics."""

    def _wait_for_streams(self, block: Block) -> None:
        block.waits_for = [task for worker in block.recorded_streams for task in worker.tail]
        self._released[frozenset(block.recorded_streams)].append(block)
        block.recorded_streams = {}

    def _cut(self, block: Block, size: int) -> Block:
        if not self._must_split(block, size):
            return block
        self._add_free(Block(block.segment, block.offset + size, block.size - size))
        return Block(block.segment, block.offset, size)

    def _make_free(self, block: Block) -> None:
        """Merge a block with its free neighbours. The addresses of two segments never touch."""
        self._count("active", block.size, -1)
        offset, size = block.offset, block.size
        if before := self._free_by_end.get(block.address):
            offset = before.offset
            size += self._remove_free(before).size
        if after := self._free_by_start.get(block.address + block.size):
            size += self._remove_free(after).size
        self._add_free(Block(block.segment, offset, size))

    def _add_free(self, block: Block) -> None:
        block.rank = block.size, self._turn(block)
        bisect.insort(self._free, (*block.rank, block))
        self._free_by_start[block.address] = self._free_by_end[block.address + block.size] = block
        if block.size < block.segment.size:
            self._count("inactive_split", block.size, 1)

    def _remove_free(self, block: Block) -> Block:
        del self._free[bisect.bisect_left(self._free, block.rank)]
        del self._free_by_start[block.address], self._free_by_end[block.address + block.size]
        if block.size < block.segment.size:
            self._count("inactive_split", block.size, -1)
        return block
