"""The heap decides when memory is reserved and when it returns."""

from typing import TYPE_CHECKING

from ...device.allocator import Allocator, MallocPolicy
from ...device.errors import OutOfMemoryError
from ...device.memory import Buffer
from ...device.units import show_bytes
from ..core.cycle_collector import collector
from ..core.scheduler import Scheduler
from ..trace.model import MemoryChange
from .block import Block, Segment
from .counters import ResourceCounters
from .lease import Lease

if TYPE_CHECKING:
    from .pool import Pool

# Pinned memory and each device get this much address space, so an address tells where it is.
_ADDRESS_BITS = 56
_PINNED_BYTES = 2**42  # This is more than any host has.


class Heap:
    """The memory of all devices, and pinned memory.

    A buffer that the program has dropped returns once the tasks that use it are done.

    A finalizer can run between any two bytecodes. So a lease's finalizer only adds its buffer to
    `dropped`, and the next host call processes that list. A buffer that the cycle collector finds
    is set aside until memory runs out, because the collector's timing must not show in the trace.
    """

    def __init__(self, scheduler: Scheduler, devices: int, counters: ResourceCounters) -> None:
        self._scheduler = scheduler
        self._clock = scheduler.clock
        self._recorder = scheduler.recorder
        self._counters = {each: counters.memory(each) for each in (None, *range(devices))}
        chip = scheduler.chip
        self._allocators: dict[int | None, Allocator] = {
            None: Allocator(chip, 1 << _ADDRESS_BITS, _PINNED_BYTES)
        }
        for device in range(devices):
            base = (device + 2) << _ADDRESS_BITS
            self._allocators[device] = Allocator(chip, base, chip.memory_bytes)
        self.pools: list[Pool] = []
        self.dropped: list[tuple[Buffer, int]] = []
        """The buffers that the program has dropped since the last host call, and when."""
        self._collected: list[Buffer] = []
        """The buffers that the cycle collector has found."""
        self.used_bytes = 0
        self.peak_bytes = 0
        self._closed = False

    def open(self) -> None:
        collector.watch()

    def close(self) -> None:
        collector.unwatch()
        self.process_dropped()
        self._closed = True
        for pool in self.pools:
            pool.close()

    def allocate(self, buffer: Buffer, policy: MallocPolicy, may_wait: bool = False) -> Lease:
        """Reserve memory for `buffer`.

        If memory is full and `may_wait` is set, wait for queued tasks to release dropped buffers.
        """
        counters = self._counters[buffer.device]
        counters.apply_total += 1
        for hook in self._scheduler.observers.buffer_requested:
            hook(buffer)
        try:
            self._allocators[buffer.device].place(buffer, policy)
        except OutOfMemoryError:
            self.collect_cycles()
            self.empty_pools(buffer.device)
            self._place_or_wait(buffer, policy, may_wait)
        if buffer.device is not None:
            self.used_bytes = used = self.used_bytes + buffer.reserved
            if used > self.peak_bytes:
                self.peak_bytes = used
            if (recorder := self._recorder).on:
                change = MemoryChange(self._clock.now, buffer.device, buffer.reserved, buffer.name)
                recorder.memory.append(change)
        counters.apply_succ += 1
        return Lease(buffer, self.note_dropped)

    def _place_or_wait(self, buffer: Buffer, policy: MallocPolicy, may_wait: bool) -> None:
        allocator = self._allocators[buffer.device]
        while True:
            try:
                return allocator.place(buffer, policy)
            except OutOfMemoryError as error:
                returning = sum(each.reserved for each in allocator.live.values() if not each.held)
                if not returning:
                    raise error from None
                if not (may_wait and self._clock.step()):
                    raise OutOfMemoryError(
                        f"{error}; {show_bytes(returning)} more returns once queued work is done",
                        error.code,
                    ) from None

    def free_bytes(self, device: int) -> int:
        return self._scheduler.chip.memory_bytes - self._allocators[device].used

    def empty_pools(self, device: int | None) -> None:
        self.process_dropped()
        for pool in list(self.pools):
            if pool.device == device:
                pool.empty()

    def free(self, buffer: Buffer, ns: int) -> None:
        """Give the buffer's memory back to its pool, or else to the device."""
        if block := buffer.slots.get(Block):
            buffer.freed = True
            block.segment.pool.release(buffer)
            return
        self._allocators[buffer.device].release(buffer)
        if buffer.device is not None:
            self.used_bytes -= buffer.reserved
            if (recorder := self._recorder).on:
                recorder.memory.append(
                    MemoryChange(ns, buffer.device, -buffer.reserved, buffer.name)
                )

    def reclaim(self, buffer: Buffer, ns: int) -> None:
        """Free a buffer that the program has dropped, unless it was freed already."""
        if not buffer.freed:
            counters = self._counters[buffer.device]
            counters.release_total += 1
            counters.release_succ += 1
            self.free(buffer, ns)

    def find(self, address: int) -> Buffer | None:
        """Return the live buffer that `address` points into."""
        region = address >> _ADDRESS_BITS
        allocator = self._allocators.get(None if region == 1 else region - 2)
        buffer = allocator.find(address) if allocator else None
        segment = buffer.slots.get(Segment) if buffer else None
        return segment.tenant_at(address) if segment else buffer

    def held_buffers(self) -> list[Buffer]:
        """Return the buffers that the program still has a tensor over, and has not freed."""
        live: list[Buffer] = []
        for allocator in self._allocators.values():
            for buffer in allocator.live.values():
                segment = buffer.slots.get(Segment)
                live += segment.tenants.values() if segment else [buffer]
        return [buffer for buffer in live if buffer.held and not buffer.freed]

    def note_dropped(self, buffer: Buffer) -> None:
        """The finalizer of the buffer's lease calls this."""
        if collector.thread and collector.runs_here():
            self._collected.append(buffer)
            if not buffer.users:
                buffer.storage = None  # Only the simulated memory has to wait, not the real RAM.
        else:
            if buffer.notes_drop:
                buffer.dropped_at = self._scheduler.sites.caller(2)
            self.dropped.append((buffer, self._clock.now))

    def process_dropped(self) -> None:
        while self.dropped:
            buffer, dropped_ns = self.dropped.pop()
            buffer.held = False
            if Block in buffer.slots:  # A pool takes its block back even while tasks use it.
                if not buffer.freed and not self._closed:
                    self.free(buffer, dropped_ns)
            elif not buffer.users:
                self.reclaim(buffer, dropped_ns if dropped_ns > buffer.used_ns else buffer.used_ns)

    def collect_cycles(self) -> None:
        """Take back the buffers that only reference cycles hold."""
        collector.collect()
        self.take_collected()

    def take_collected(self) -> None:
        """Take back the buffers that the cycle collector has found so far."""
        self._collected.sort(key=lambda buffer: buffer.address)
        self.dropped += [(buffer, self._clock.now) for buffer in self._collected]
        self._collected.clear()
        self.process_dropped()
