"""The vendor's resource counters, and memory use."""

import contextlib
import copy
from collections.abc import Iterator

from msgspec import Struct


class Counters(Struct):
    """The vendor's four counters for one kind of resource. They count calls, not bytes.

    Attributes:
        apply_total: The calls that asked for the resource, including those that were refused.
        apply_succ: The calls that got the resource.
        release_total: The calls that gave the resource back, including those that were refused.
        release_succ: The releases that succeeded.
    """

    apply_total: int = 0
    apply_succ: int = 0
    release_total: int = 0
    release_succ: int = 0


class Stats(Struct, frozen=True):
    """A snapshot of a simulation's use of resources, as `sim.stats` returns it.

    Attributes:
        device_memory: The counters for allocations on all devices.
        host_memory: The counters for pinned allocations.
        streams: The counters for streams.
        events: The counters for events.
        records: The counters for `stream.record` (apply) and `stream.reset` (release).
        data_buffers: The counters for `DataBuffer` objects.
        memory_bytes: The bytes that are reserved now, summed over the devices.
        peak_memory_bytes: The highest value that `memory_bytes` has had.
    """

    device_memory: Counters
    host_memory: Counters
    streams: Counters
    events: Counters
    records: Counters
    data_buffers: Counters
    memory_bytes: int
    peak_memory_bytes: int


@contextlib.contextmanager
def applying(counters: Counters) -> Iterator[None]:
    """Count a request, and count its success unless the scope raises."""
    counters.apply_total += 1
    yield
    counters.apply_succ += 1


@contextlib.contextmanager
def releasing(counters: Counters) -> Iterator[None]:
    """Count a release, and count its success unless the scope raises."""
    counters.release_total += 1
    yield
    counters.release_succ += 1


class ResourceCounters:
    """The live counters of a simulation."""

    def __init__(self) -> None:
        self.device_memory = Counters()
        self.host_memory = Counters()
        self.streams = Counters()
        self.events = Counters()
        self.records = Counters()
        self.data_buffers = Counters()

    def memory(self, device: int | None) -> Counters:
        return self.host_memory if device is None else self.device_memory

    def snapshot(self, memory_bytes: int, peak_memory_bytes: int) -> Stats:
        counters = {name: copy.copy(counters) for name, counters in vars(self).items()}
        return Stats(**counters, memory_bytes=memory_bytes, peak_memory_bytes=peak_memory_bytes)
