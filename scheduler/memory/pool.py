"""A stream's caching pool, as PyTorch has it: a block is reusable on that stream at once."""

import bisect
import weakref
from collections import defaultdict, deque
from typing import TYPE_CHECKING

from ...device.allocator import MallocPolicy
from ...device.dtypes import DataType
from ...device.memory import Buffer
from ...device.storage import Storage
from ...device.units import round_up
from ..check.history import history_of
from ..core.task import Task
from .heap import Lease

if TYPE_CHECKING:
    from ..core.worker import Worker
    from ..host.runtime import Host

_GRANULE = 512
_MOST_WASTE = 2**20  # or as much again as was asked for, if that is more
_TENANTS_REMEMBERED = 16


def reserve(host: "Host", buffer: Buffer, policy: MallocPolicy, patient: bool) -> Lease:
    """Memory straight from the device, or pinned."""
    counters = host.tally.memory(buffer.device)
    counters.apply_total += 1
    if host.faults._rules and buffer.device is not None:
        host.faults._allow_allocation(buffer.name)
    lease = host.heap.allocate(buffer, policy, patient)
    counters.apply_succ += 1
    return lease


class Block:
    """Device memory that a pool keeps, and that one tensor after another lives in."""

    def __init__(self, pool: "Pool", lease: Lease) -> None:
        self.pool, self.lease, self.buffer = pool, lease, lease.buffer
        self.tenants: deque[Buffer] = deque(maxlen=_TENANTS_REMEMBERED)
        self.also_used_by: list[Worker] = []
        self.held_for: list[Task] = []

    def release(self) -> None:
        self.held_for = [task for worker in self.also_used_by for task in worker.tail]
        self.pool.held[frozenset(self.also_used_by)].append(self)
        self.also_used_by = []


def _size(block: Block) -> int:
    return block.buffer.nbytes


class Pool:
    def __init__(self, host: "Host", worker: "Worker", device: int) -> None:
        self._host, self.worker, self._device = host, worker, device
        self.free: list[Block] = []
        self.held = defaultdict[frozenset["Worker"], deque[Block]](deque)
        """Released blocks, by the streams that they wait for, which pass them in order."""
        self.reserved = 0
        self._blocks = weakref.WeakSet[Block]()
        host.heap.pools.append(self)

    def find(self, nbytes: int) -> Block | None:
        """The best fit that no recorded stream still holds."""
        self._gather()
        at = bisect.bisect_left(self.free, nbytes, key=_size)
        fits = at < len(self.free) and _size(self.free[at]) - nbytes <= max(nbytes, _MOST_WASTE)
        return self.free.pop(at) if fits else None

    def _gather(self) -> None:
        self._host.heap.read_notes()
        for streams, blocks in list(self.held.items()):
            while blocks and all(task.done for task in blocks[0].held_for):
                bisect.insort(self.free, blocks.popleft(), key=_size)
            if not blocks:
                del self.held[streams]

    def retire(self) -> None:
        """Its stream has been destroyed."""
        self.empty()
        if not any(block.buffer.held for block in self._blocks):
            self._host.heap.pools.remove(self)

    def grow(self, tenant: Buffer) -> Block:
        host, size = self._host, round_up(max(tenant.stored_bytes, 1), _GRANULE)
        buffer = Buffer(tenant.name, self._device, (size,), DataType.UINT8)
        block = Block(self, reserve(host, buffer, MallocPolicy.HUGE_FIRST, False))
        self._blocks.add(block)
        self.reserved += size
        return block

    def settle(self, tenant: Buffer, block: Block) -> Lease:
        """The tenant finds what the last one left, values and accesses alike."""
        memory = block.buffer
        if self._host.values:
            memory.storage = memory.storage or Storage(memory.stored_bytes, 0xFF)
        tenant.address, tenant.storage, tenant.block = memory.address, memory.storage, block
        if self._host.checker:
            shared, own = history_of(memory), history_of(tenant)
            for task in block.held_for:
                shared.prune(task.known | {task.actor.slot: task.id})
            own.reads, own.writes = shared.reads, shared.writes
        block.held_for, memory.tenant = [], tenant
        block.tenants.append(tenant)
        return Lease(self._host.heap, tenant)

    def close(self) -> None:
        """Tasks and views are hidden from the cycle collector, so no cycle may run through them."""
        for block in list(self._blocks):
            vars(block).clear()

    def empty(self) -> None:
        """Give back the blocks that nothing uses."""
        self._gather()
        for block in [b for b in self.free if not any(tenant.users for tenant in b.tenants)]:
            self.free.remove(block)
            self.reserved -= _size(block)
            block.buffer.held = False
            self._host.heap.take_back(block.buffer, self._host.clock.now)
            for tenant in block.tenants:
                tenant.storage = None
            block.tenants.clear()
            block.buffer.tenant = None
