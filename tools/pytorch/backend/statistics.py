"""The counters behind `torch.npu.memory_stats`."""

from collections import defaultdict
from dataclasses import dataclass

from ....scheduler.memory.pool import Quantity

_KEYS: dict[Quantity, tuple[str | None, str]] = {
    "allocation": ("allocation", "allocated_bytes"),
    "segment": ("segment", "reserved_bytes"),
    "active": ("active", "active_bytes"),
    "inactive_split": ("inactive_split", "inactive_split_bytes"),
    "requested": (None, "requested_bytes"),
}
"""For each quantity, torch's keys for its count and for its bytes."""
_POOLS = "all", "small_pool", "large_pool"


@dataclass(slots=True)
class Stat:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    at_reset: int = 0
    """What `current` was when the totals were last reset."""

    @property
    def freed(self) -> int:
        return self.at_reset + self.allocated - self.current

    def add(self, change: int) -> None:
        self.current += change
        self.allocated += max(change, 0)
        self.peak = max(self.peak, self.current)

    def figures(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("current", "peak", "allocated", "freed")}


class Stats(defaultdict[object, Stat]):
    def __init__(self) -> None:
        super().__init__(Stat)

    def reset_peaks(self) -> None:
        for stat in self.values():
            stat.peak = stat.current

    def reset_totals(self) -> None:
        for stat in self.values():
            stat.allocated, stat.at_reset = 0, stat.current


class DeviceStats(Stats):
    """The keys are pairs, such as ("allocated_bytes", "small_pool")."""

    def __init__(self) -> None:
        super().__init__()
        self.retries = 0
        self.failures = 0

    def counters_of(self, pool: str) -> dict[Quantity, list[tuple[Stat, Stat]]]:
        """Return what a pool must update: for each quantity, its counts and sums of bytes."""
        return {
            quantity: [(self[count, each], self[size, each]) for each in ("all", pool)]
            for quantity, (count, size) in _KEYS.items()
        }

    def reset_totals(self) -> None:
        super().reset_totals()
        self.retries = self.failures = 0

    def nested(self) -> dict[str, object]:
        keys = [key for pair in _KEYS.values() for key in pair if key]
        return {
            "num_alloc_retries": self.retries,
            "num_ooms": self.failures,
            "num_sync_all_streams": self.retries,
            "num_device_alloc": self["segment", "all"].allocated,
            "num_device_free": self["segment", "all"].freed,
            **{key: {pool: self[key, pool].figures() for pool in _POOLS} for key in keys},
            **{key: self[key].figures() for key in ("oversize_allocations", "oversize_segments")},
        }
