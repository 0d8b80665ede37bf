"""The vendor's resource counters, and memory use."""

import contextlib
import copy
from collections.abc import Iterator

from msgspec import Struct


class Counters(Struct):
    """Calls, not bytes. A total rises on entry, before any check; a success when the call ends."""

    apply_total: int = 0
    apply_succ: int = 0
    release_total: int = 0
    release_succ: int = 0


class Stats(Struct, frozen=True):
    """A snapshot. The memory figures are reserved bytes, summed over the devices."""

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
    counters.apply_total += 1
    yield
    counters.apply_succ += 1


@contextlib.contextmanager
def releasing(counters: Counters) -> Iterator[None]:
    counters.release_total += 1
    yield
    counters.release_succ += 1


class Tally:
    def __init__(self) -> None:
        self.device_memory, self.host_memory = Counters(), Counters()
        self.streams, self.events, self.records = Counters(), Counters(), Counters()
        self.data_buffers = Counters()

    def memory(self, device: int | None) -> Counters:
        return self.host_memory if device is None else self.device_memory

    def snapshot(self, memory_bytes: int, peak_memory_bytes: int) -> Stats:
        counters = {name: copy.copy(counters) for name, counters in vars(self).items()}
        return Stats(**counters, memory_bytes=memory_bytes, peak_memory_bytes=peak_memory_bytes)
