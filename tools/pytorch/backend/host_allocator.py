"""What torch's cache of pinned memory would hold. It decides on times and statistics only."""

from collections import defaultdict, deque

from ....device.memory import Buffer
from .statistics import Stats


class HostAllocator:
    def __init__(self) -> None:
        self.stats = Stats()
        self._cached = defaultdict[int, deque[Buffer]](deque)
        """The buffers that have been dropped, by the size of their blocks."""

    def take(self, nbytes: int) -> bool:
        """Count a new tensor, and return whether a cached block serves it."""
        size = _block_size(nbytes)
        self._count("active_requests", "active_bytes", size, 1)
        cached = self._cached[size]
        if cached and _is_free(cached[0]):
            cached.popleft()
            return True
        self._count("allocations", "allocated_bytes", size, 1)
        return False

    def give_back(self, buffer: Buffer) -> None:
        """A finalizer calls this."""
        size = _block_size(buffer.nbytes)
        self._count("active_requests", "active_bytes", size, -1)
        self._cached[size].append(buffer)

    def empty(self) -> None:
        for size, cached in list(self._cached.items()):
            for buffer in [each for each in list(cached) if _is_free(each)]:
                cached.remove(buffer)
                self._count("allocations", "allocated_bytes", size, -1)

    def nested_stats(self) -> dict[str, object]:
        keys = "allocations", "allocated_bytes", "active_requests", "active_bytes"
        blocks = self.stats["allocations"]
        return {key: self.stats[key].figures() for key in keys} | {
            "num_host_alloc": blocks.allocated,
            "num_host_free": blocks.freed,
        }

    def _count(self, count_key: str, bytes_key: str, size: int, sign: int) -> None:
        self.stats[count_key].add(sign)
        self.stats[bytes_key].add(sign * size)


def _block_size(nbytes: int) -> int:
    return 1 << max(nbytes - 1, 0).bit_length()


def _is_free(buffer: Buffer) -> bool:
    """A block is reused only after its copies have ended, and never while a graph keeps it."""
    return not (buffer.users or buffer.held)
