"""torch_npu's caching allocator for one device: small and large pools, for each stream."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator

import torch

from ....device import errors
from ....device.memory import Buffer
from ....device.units import round_up, show_bytes
from ....scheduler.api.device import Device
from ....scheduler.api.handles import runtime_of
from ....scheduler.core.worker import Worker
from ....scheduler.graph.capture import Recording, recordings_of
from ....scheduler.memory.block import Block
from ....scheduler.memory.pool import GRANULE_BYTES, Pool, Quantity
from .statistics import DeviceStats

_MIB = 2**20
_LARGEST_SMALL_BLOCK = _MIB
_SMALL_SEGMENT = 2 * _MIB
_LARGE_SEGMENT = 20 * _MIB
_OWN_SEGMENT_FROM = 10 * _MIB
_OWN_SEGMENT_UNIT = 2 * _MIB
_EXABYTE = 2**60

PoolId = Hashable
"""Names a private pool: one for graphs, or a `MemPool`. None is the default pool."""
_pool_numbers = itertools.count(1)


def new_pool_id() -> PoolId:
    return 0, next(_pool_numbers)


class OutOfMemoryError(torch.OutOfMemoryError, errors.OutOfMemoryError):
    """Frameworks catch torch's error, and programs that were written for npuloop catch ours."""

    code = errors.Code.OUT_OF_MEMORY.value


class SplittingPool(Pool):
    """The small or the large blocks of one stream."""

    def __init__(self, allocator: "Allocator", owner: Worker, is_small: bool) -> None:
        runtime = allocator.runtime
        super().__init__(runtime.heap, owner, runtime.values)
        self.is_small = is_small
        self._allocator = allocator
        self._padding = runtime.chip.malloc_padding_bytes
        self._counters = allocator.stats.counters_of("small_pool" if is_small else "large_pool")
        self._held_by_captures: list[Block] = []

    def block_size(self, nbytes: int) -> int:
        return round_up(nbytes + self._padding, GRANULE_BYTES)

    def segment_size(self, block_size: int) -> int:
        if block_size < _OWN_SEGMENT_FROM:
            return _SMALL_SEGMENT if self.is_small else _LARGE_SEGMENT
        return round_up(block_size, _OWN_SEGMENT_UNIT)

    def gather_released(self) -> None:
        if held := self._held_by_captures:
            self._held_by_captures = []
            for block in held:
                self._wait_for_streams(block)
        super().gather_released()

    def waiting_blocks(self) -> list[Block]:
        return super().waiting_blocks() + self._held_by_captures

    def close(self) -> None:
        super().close()
        for block in self._held_by_captures:
            block.recorded_streams = {}

    def _segment_sizes(self, block_size: int) -> tuple[int, int]:
        """torch_npu reserves with a call that adds no padding of its own."""
        size = self.segment_size(block_size)
        return size, size - self._padding

    def _may_reuse(self, block: Block, nbytes: int) -> bool:
        if block.size < (limit := self._allocator.max_split_bytes):
            return True
        size = self.block_size(nbytes)
        return size >= limit and block.size < size + _LARGE_SEGMENT

    def _must_split(self, block: Block, size: int) -> bool:
        rest = block.size - size
        if self.is_small:
            return rest >= GRANULE_BYTES
        return size < self._allocator.max_split_bytes and rest > _LARGEST_SMALL_BLOCK

    def _turn(self, block: Block) -> int:
        return block.address

    def _count(self, quantity: Quantity, nbytes: int, sign: int) -> None:
        # This is `Stat.add` for each counter, inlined because every operator comes here ten times.
        if sign < 0:
            for count, size in self._counters[quantity]:
                count.current -= 1
                size.current -= nbytes
        else:
            for count, size in self._counters[quantity]:
                count.current += 1
                count.allocated += 1
                size.current += nbytes
                size.allocated += nbytes
                if count.current > count.peak:
                    count.peak = count.current
                if size.current > size.peak:
                    size.peak = size.current
        if nbytes >= self._allocator.max_split_bytes and quantity in ("allocation", "segment"):
            self._allocator.stats[f"oversize_{quantity}s"].add(sign)

    def _wait_for_streams(self, block: Block) -> None:
        """Nothing can tell how far a capturing stream has got, so its blocks wait for the end."""
        if any(Recording in worker.slots for worker in block.recorded_streams):
            self._held_by_captures.append(block)
        else:
            super()._wait_for_streams(block)


class Allocator:
    def __init__(self, device: Device) -> None:
        self.runtime = runtime_of(device)
        self.device = device
        self.stats = DeviceStats()
        self.fraction: float | None = None
        """The share of the device's memory that the process may reserve."""
        self.max_split_bytes = math.inf
        self.pools: dict[tuple[PoolId, Worker, bool], SplittingPool] = {}
        self.users = Counter[PoolId]()
        """How many graphs and `MemPool` objects keep each private pool."""
        self.graph_pools: set[PoolId] = set()
        self._abandoned: list[PoolId] = []
        self.configure(os.environ.get("PYTORCH_NPU_ALLOC_CONF", ""))

    def configure(self, settings: str) -> None:
        """Apply settings such as "max_split_size_mb:128". The others change nothing here."""
        pairs = (setting.replace(" ", "").partition(":") for setting in settings.split(","))
        for name, _, value in pairs:
            if name == "max_split_size_mb":
                self.max_split_bytes = int(value) * _MIB
            elif name == "per_process_memory_fraction":
                if not 0 <= float(value) <= 1:
                    raise errors.ArgumentError(f"{name}: expected 0 to 1, found {value}")
                self.fraction = float(value)

    def pool_for(self, pool_id: PoolId, stream: Worker, nbytes: int) -> SplittingPool:
        is_small = nbytes + self.runtime.chip.malloc_padding_bytes <= _LARGEST_SMALL_BLOCK
        if (pool := self.pools.get(key := (pool_id, stream, is_small))) is None:
            pool = self.pools[key] = SplittingPool(self, stream, is_small)
            pool.is_kept = self.users[pool_id] > 0
            pool.serves_graphs = pool_id in self.graph_pools
        return pool

    def grow(self, pool: SplittingPool, tenant: Buffer, synchronize: Callable[[], None]) -> Block:
        """Reserve a segment. If memory is short, wait for the device, free the cache and retry."""
        if tenant.nbytes >= _EXABYTE:
            raise OutOfMemoryError("NPU out of memory. Tried to allocate more than 1EB memory.")
        if block := self._try_to_grow(pool, tenant):
            return block
        self.stats.retries += 1
        if not recordings_of(self.runtime.running_process()).open:
            synchronize()
        self.runtime.heap.collect_cycles()
        self.runtime.heap.empty_pools(self.device.index)
        if block := pool.take_cached(tenant.nbytes) or self._try_to_grow(pool, tenant):
            return block
        self.stats.failures += 1
        raise OutOfMemoryError(self._describe_shortage(pool.block_size(tenant.nbytes)))

    def keep(self, pool_id: PoolId) -> None:
        self.users[pool_id] += 1
        for pool in self._pools_of(pool_id):
            pool.is_kept = True

    def let_go(self, pool_id: PoolId, frees_cache: bool = False) -> None:
        """Undo `keep`. A finalizer may call this, so `refresh` does the freeing."""
        self.users[pool_id] -= 1
        if not self.users[pool_id]:
            for pool in self._pools_of(pool_id):
                pool.is_kept = False
            if frees_cache:
                self._abandoned.append(pool_id)

    def refresh(self) -> None:
        """Take back all that the program has dropped, so that the statistics are up to date."""
        self.runtime.heap.take_collected()
        while self._abandoned:
            for pool in self._pools_of(self._abandoned.pop()):
                pool.empty()

    def _pools_of(self, pool_id: PoolId) -> Iterator[SplittingPool]:
        return (pool for key, pool in list(self.pools.items()) if key[0] == pool_id)

    def _try_to_grow(self, pool: SplittingPool, tenant: Buffer) -> Block | None:
        size = pool.segment_size(pool.block_size(tenant.nbytes))
        reserved = self.stats["reserved_bytes", "all"].current
        total = self.runtime.chip.memory_bytes
        if self.fraction is not None and reserved + size > self.fraction * total:
            return None
        if size > self.runtime.heap.free_bytes(self.device.index):
            return None
        try:
            return pool.grow(tenant)
        except errors.OutOfMemoryError as refusal:  # This is an injected fault.
            raise OutOfMemoryError(f"NPU out of memory. {refusal}") from None

    def _describe_shortage(self, nbytes: int) -> str:
        total = self.runtime.chip.memory_bytes
        figures = {
            "in all": total,
            "allocated": self.stats["allocated_bytes", "all"].current,
            "reserved by torch": self.stats["reserved_bytes", "all"].current,
            "free": self.runtime.heap.free_bytes(self.device.index),
        }
        if self.fraction is not None:
            figures["allowed"] = int(self.fraction * total)
        listed = ", ".join(f"{show_bytes(size)} {what}" for what, size in figures.items())
        return (
            f"NPU out of memory. Tried to allocate {show_bytes(nbytes)} on NPU "
            f"{self.device.index}, which has {listed}."
        )
