"""The calls of `torch.npu` that report on memory."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from ....device.units import show_bytes
from ....scheduler.memory.block import Block, Segment
from ..backend.allocator import Allocator, PoolId, SplittingPool
from ..backend.state import current_state
from . import devices
from .devices import DeviceLike

_SUMMARY_ROWS = {
    "allocated_bytes": "Allocated memory",
    "active_bytes": "Active memory",
    "reserved_bytes": "NPU reserved memory",
    "inactive_split_bytes": "Non-releasable memory",
    "allocation": "Allocations",
    "active": "Active allocs",
    "segment": "NPU reserved segments",
    "inactive_split": "Non-releasable allocs",
}
_SUMMARY_WIDTH = 75


def _refreshed(device: DeviceLike) -> Allocator:
    state = current_state()
    allocator = state.allocators[devices.device_index(device)]
    with state.runtime.lock:
        allocator.refresh()
    return allocator


def _flattened(nested: dict[str, Any], prefix: str = "") -> OrderedDict[str, int]:
    flat = OrderedDict[str, int]()
    for key, value in sorted(nested.items()):
        name = prefix + key
        flat |= _flattened(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def memory_stats_as_nested_dict(device: DeviceLike = None) -> dict[str, Any]:
    return _refreshed(device).stats.nested() if devices.is_initialized() else {}


def memory_stats(device: DeviceLike = None) -> OrderedDict[str, int]:
    return _flattened(memory_stats_as_nested_dict(device))


def memory_allocated(device: DeviceLike = None) -> int:
    return _refreshed(device).stats["allocated_bytes", "all"].current


def max_memory_allocated(device: DeviceLike = None) -> int:
    return _refreshed(device).stats["allocated_bytes", "all"].peak


def memory_reserved(device: DeviceLike = None) -> int:
    return _refreshed(device).stats["reserved_bytes", "all"].current


def max_memory_reserved(device: DeviceLike = None) -> int:
    return _refreshed(device).stats["reserved_bytes", "all"].peak


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    _refreshed(device).stats.reset_peaks()


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    _refreshed(device).stats.reset_totals()


memory_cached = memory_reserved
max_memory_cached = max_memory_reserved
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """Return the free bytes and the total bytes of a device's memory."""
    allocator = _refreshed(device)
    runtime = allocator.runtime
    return runtime.heap.free_bytes(allocator.device.index), runtime.chip.memory_bytes


def host_memory_stats_as_nested_dict() -> dict[str, Any]:
    return current_state().host_allocator.nested_stats()


def host_memory_stats() -> OrderedDict[str, int]:
    return _flattened(host_memory_stats_as_nested_dict())


def reset_peak_host_memory_stats() -> None:
    current_state().host_allocator.stats.reset_peaks()


def reset_accumulated_host_memory_stats() -> None:
    current_state().host_allocator.stats.reset_totals()


def memory_snapshot(mempool_id: PoolId = None) -> list[dict[str, Any]]:
    """Describe each segment and its blocks, in the order of their addresses."""
    segments = [
        _describe_segment(pool_id, pool, segment)
        for index in range(len(current_state().allocators))
        for (pool_id, _, _), pool in _refreshed(index).pools.items()
        if mempool_id in (None, pool_id)
        for segment in pool.segments
    ]
    return sorted(segments, key=lambda segment: segment["address"])


def _describe_segment(pool_id: PoolId, pool: SplittingPool, segment: Segment) -> dict[str, Any]:
    blocks = list(_describe_blocks(pool, segment))

    def total(key: str, state: str) -> int:
        return sum(block[key] for block in blocks if block["state"].startswith(state))

    return {
        "device": pool.device,
        "address": segment.memory.address,
        "total_size": segment.size,
        "allocated_size": total("size", "active_allocated"),
        "active_size": total("size", "active"),
        "requested_size": total("requested_size", "active"),
        "stream": pool.owner.number,
        "segment_type": "small" if pool.is_small else "large",
        "segment_pool_id": pool_id or (0, 0),
        "is_expandable": False,
        "frames": [],
        "blocks": blocks,
    }


def _describe_blocks(pool: SplittingPool, segment: Segment) -> Iterator[dict[str, Any]]:
    waiting = {block.address: block for block in pool.waiting_blocks()}
    offset = 0
    while offset < segment.size:
        address = segment.memory.address + offset
        requested, state = 0, "inactive"
        if tenant := segment.tenants.get(offset):
            block = tenant.slots[Block]
            requested, state = tenant.nbytes, "active_allocated"
        elif free := pool.free_block_at(address):
            block = free
        else:
            block, state = waiting[address], "active_pending_free"
        sizes = {"size": block.size, "requested_size": requested}
        yield {"address": address, **sizes, "state": state, "frames": []}
        offset += block.size


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    """Return the statistics as a table, in torch's layout."""
    allocator = _refreshed(device)
    stats, double, single = allocator.stats, "=" * _SUMMARY_WIDTH, "-" * _SUMMARY_WIDTH
    lines = [
        double,
        f"{'':18}PyTorch NPU memory summary, device ID {allocator.device.index}",
        single,
        f"{'':12}NPU OOMs: {stats.failures:<13} |{'':8}npuMalloc retries: {stats.retries}",
        double,
        f"{'Metric':^22} | Cur Usage  | Peak Usage | Tot Alloc  | Tot Freed",
    ]
    for key, title in _SUMMARY_ROWS.items():
        lines.append(single)
        rows = {"all": title, "large_pool": "  from large pool", "small_pool": "  from small pool"}
        for pool, label in list(rows.items())[: 1 if abbreviated else None]:
            stat, show = stats[key, pool], show_bytes if key.endswith("bytes") else str
            figures = stat.current, stat.peak, stat.allocated, stat.freed
            lines.append(f" {label:21} | " + " | ".join(f"{show(each):>10}" for each in figures))
    return "".join(f"|{line:{_SUMMARY_WIDTH}}|\n" for line in (*lines, double))
