"""When memory is taken and when it returns."""

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ...device.allocator import Allocator, MallocPolicy
from ...device.chip import Chip
from ...device.errors import OutOfMemoryError
from ...device.memory import Buffer, View
from ...device.units import show_bytes
from ..core.clock import Clock
from ..core.counters import Tally
from ..core.cycle_collector import collector
from ..core.sites import Sites
from ..trace.model import MemoryChange
from ..trace.recorder import Recorder

if TYPE_CHECKING:
    from .pool import Pool

# Pinned memory and each device get this much address space, so an address tells where it is.
_ADDRESS_BITS = 56
_PINNED_BYTES = 2**42  # more than any host has


class Lease:
    """The program's hold on a buffer, shared by every tensor over it."""

    __slots__ = ("_heap", "buffer", "sublease")
    sublease: "weakref.ref[Sublease]"

    def __init__(self, heap: "Heap", buffer: Buffer) -> None:
        self._heap, self.buffer = heap, buffer

    def __del__(self) -> None:
        self._heap.dropped(self.buffer)


class Sublease:
    """The program's part of a lease that a graph holds too, so that the graph can see it end."""

    __slots__ = ("__weakref__", "lease")

    def __init__(self, lease: Lease) -> None:
        self.lease, lease.sublease = lease, weakref.ref(self)


class Heap:
    """A dropped buffer returns once the tasks that use it are done.

    A finalizer can fire between any two bytecodes, so it only takes a note, which the next host
    call acts on. What the cycle collector finds is set aside until memory runs out, because the
    moment at which it runs must not show in the trace.
    """

    def __init__(
        self, chip: Chip, devices: int, clock: Clock, recorder: Recorder, tally: Tally, sites: Sites
    ) -> None:
        self._sites = sites
        self.pools: list[Pool] = []
        self._clock, self._recorder, self._tally = clock, recorder, tally
        self._allocators: dict[int | None, Allocator] = {
            None: Allocator(chip, 1 << _ADDRESS_BITS, _PINNED_BYTES)
        }
        for device in range(devices):
            base = (device + 2) << _ADDRESS_BITS
            self._allocators[device] = Allocator(chip, base, chip.memory_bytes)
        self.notes: list[tuple[Buffer, int]] = []
        self._collected: list[Buffer] = []
        self.used = self.peak = 0
        self._closed = False

    def open(self) -> None:
        collector.watch()

    def close(self) -> None:
        collector.unwatch()
        self.read_notes()
        self._closed = True
        for pool in self.pools:
            pool.close()

    def allocate(self, buffer: Buffer, policy: MallocPolicy, patient: bool) -> Lease:
        """A patient allocation waits for dropped buffers that queued tasks still use."""
        allocator = self._allocators[buffer.device]
        try:
            allocator.place(buffer, policy)
        except OutOfMemoryError:
            self.collect()
            self.empty_pools(buffer.device)
            self._place_or_wait(buffer, policy, patient)
        self._account(buffer, buffer.reserved, self._clock.now)
        return Lease(self, buffer)

    def _place_or_wait(self, buffer: Buffer, policy: MallocPolicy, patient: bool) -> None:
        allocator = self._allocators[buffer.device]
        while True:
            try:
                return allocator.place(buffer, policy)
            except OutOfMemoryError as error:
                returning = sum(b.reserved for b in allocator.live.values() if not b.held)
                if not returning:
                    raise error from None
                if not (patient and self._clock.step()):
                    raise OutOfMemoryError(
                        f"{error}; {show_bytes(returning)} more returns once queued work is done",
                        error.code,
                    ) from None

    def empty_pools(self, device: int | None) -> None:
        self.read_notes()
        for pool in self.pools:
            if pool.worker.actor.device == device:
                pool.empty()

    def free(self, buffer: Buffer, ns: int) -> None:
        if buffer.block:
            buffer.freed = True
            buffer.block.release()
            return
        self._allocators[buffer.device].release(buffer)
        self._account(buffer, -buffer.reserved, ns)

    def find(self, address: int) -> Buffer | None:
        region = address >> _ADDRESS_BITS
        allocator = self._allocators.get(None if region == 1 else region - 2)
        buffer = allocator.find(address) if allocator else None
        return (buffer.tenant or buffer) if buffer else None

    def held(self) -> list[Buffer]:
        live = (b.tenant or b for each in self._allocators.values() for b in each.live.values())
        return [buffer for buffer in live if buffer.held and not buffer.freed]

    def dropped(self, buffer: Buffer) -> None:
        if collector.runs_here():
            self._collected.append(buffer)
            if not buffer.users:
                buffer.storage = None  # the host's RAM need not wait
        else:
            if buffer.in_graph:
                buffer.dropped_at = self._sites.caller(2)
            self.notes.append((buffer, self._clock.now))

    def read_notes(self) -> None:
        while self.notes:
            buffer, dropped_ns = self.notes.pop()
            buffer.held = False
            if buffer.block:
                if not buffer.freed and not self._closed:
                    self.free(buffer, dropped_ns)
            elif not buffer.users:
                self.take_back(buffer, max(dropped_ns, buffer.used_ns))

    def collect(self) -> None:
        """Take back what only reference cycles hold."""
        collector.collect()
        self._collected.sort(key=lambda buffer: buffer.address)
        self.notes += [(buffer, self._clock.now) for buffer in self._collected]
        self._collected.clear()
        self.read_notes()

    def let_go(self, views: Iterable[View], ns: int) -> None:
        """A task no longer counts as a user of these."""
        for view in views:
            buffer = view.buffer
            buffer.users, buffer.used_ns = buffer.users - 1, ns
            if not buffer.held and not buffer.users:
                self.take_back(buffer, ns)

    def take_back(self, buffer: Buffer, ns: int) -> None:
        if not buffer.freed:
            counters = self._tally.memory(buffer.device)
            counters.release_total += 1
            counters.release_succ += 1
            self.free(buffer, ns)

    def _account(self, buffer: Buffer, change: int, ns: int) -> None:
        if buffer.device is not None:
            self.used += change
            if self.used > self.peak:
                self.peak = self.used
            if self._recorder.on:
                self._recorder.memory.append(MemoryChange(ns, buffer.device, change, buffer.name))
