"""One period of profiling: a window of the trace, and what the allocator did during it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ....device.memory import Buffer
from ....scheduler.api.context import current
from ....scheduler.core.observers import Observer
from ....scheduler.core.task import Task
from ....scheduler.graph.capture import recordings_of
from ....scheduler.memory.block import Block
from ....scheduler.stdlib.patching import Patches, wrapping
from ....scheduler.trace.trace import Trace, with_spans
from ..backend.ranges import close_range, open_range
from ..backend.state import State, current_state
from ..npu import devices


class MemoryTotals(NamedTuple):
    """The bytes of one device's allocator at one moment."""

    ns: int
    allocated: int
    reserved: int
    active: int


@dataclass
class Allocation:
    """The life of one tensor. Either end may lie outside the period."""

    device: int
    nbytes: int
    stream: int
    made_by: int
    """The id of the host call that allocated it."""
    start: MemoryTotals | None = None
    end: MemoryTotals | None = None


class Recording(Observer):
    def __init__(self, follows_memory: bool) -> None:
        self._simulation = current()
        self._state: State = current_state()
        runtime = self._state.runtime
        self._first_id = runtime.last_call_id
        self._start_ns = runtime.clock.now
        self.allocations: dict[Buffer, Allocation] = {}
        self.trace: Trace
        """The spans of the period, once it has ended."""
        self._scope = contextlib.ExitStack()
        self._scope.enter_context(runtime.recorder.keeping_all())
        self._scope.enter_context(_RECORD_FUNCTION.installed())
        if follows_memory:
            runtime.observers.add(self)
            self._scope.callback(runtime.observers.remove, self)

    def stop(self) -> None:
        """Wait for the devices, as torch_npu does."""
        with self._scope:
            if not recordings_of(self._state.runtime.running_process()).open:
                for allocator in self._state.allocators:
                    if allocator.pools:
                        allocator.device.synchronize()
            whole = self._simulation.trace
        spans = [
            s
            for s in whole.spans
            if (s.parent or s.id) > self._first_id and s.start_ns >= self._start_ns
        ]
        self.trace = with_spans(whole, spans)

    def block_assigned(self, memory: Buffer, tenant: Buffer, waited_for: Sequence[Task]) -> None:
        self._allocation_of(tenant).start = self._totals_after(tenant, 1)

    def block_released(self, tenant: Buffer) -> None:
        self._allocation_of(tenant).end = self._totals_after(tenant, -1)

    def _allocation_of(self, tenant: Buffer) -> Allocation:
        block = tenant.slots[Block]
        stream = block.segment.pool.owner.lane
        new = Allocation(tenant.device or 0, block.size, stream, tenant.made_by)
        return self.allocations.setdefault(tenant, new)

    def _totals_after(self, tenant: Buffer, sign: int) -> MemoryTotals:
        """A pool tells its observers before it updates its statistics."""
        block, stats = tenant.slots[Block], self._state.allocators[tenant.device or 0].stats
        allocated, reserved, active = (
            stats[f"{kind}_bytes", "all"].current for kind in ("allocated", "reserved", "active")
        )
        change = sign * block.size
        active += 0 if block.recorded_streams else change
        return MemoryTotals(self._state.runtime.clock.now, allocated + change, reserved, active)


def _enter(original: Any, scope: Any) -> Any:
    if devices.is_initialized():
        scope.npuloop_range = open_range(current_state(), scope.name)
    return original(scope)


def _exit(original: Any, scope: Any, *raised: Any) -> Any:
    if range_id := getattr(scope, "npuloop_range", 0):
        close_range(current_state(), range_id)
    return original(scope, *raised)


_RECORD_FUNCTION = Patches(
    lambda: [
        (torch.profiler.record_function, "__enter__", wrapping(_enter)),
        (torch.profiler.record_function, "__exit__", wrapping(_exit)),
    ]
)
