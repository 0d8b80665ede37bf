"""The core model for stage plans: load, compute and store run side by side on every core."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from .chip import Chip
from .cores import Stage
from .cost import Cost

_PIPES = {"vector": ("mte2", "v", "mte3"), "cube": ("mte2", "m", "fix")}


class StagePlan(Struct, frozen=True, kw_only=True):
    """Each core makes `tiles` tiles: it loads and computes `steps` times, then stores once.

    Inputs and outputs each have `buffers` buffers. A load needs a free input buffer, which the
    compute that reads it gives back. A tile needs a free output buffer, which its store gives back.
    """

    unit: Literal["cube", "vector"]
    cores: int
    tiles: int
    steps: int = 1
    load_bytes: float
    cycles: float
    store_bytes: float
    buffers: int
    memory_bytes: int
    """The part of all cores' traffic that L2 does not absorb."""


class Pipeline:
    """A stage plan on a chip: the instruction model of cores.py, in its steady state."""

    def __init__(self, chip: Chip, plan: StagePlan) -> None:
        self.plan = plan
        load_rate, store_rate = {
            "vector": (chip.vector_load_gb_s, chip.vector_store_gb_s),
            "cube": (chip.cube_load_gb_s, chip.cube_store_gb_s),
        }[plan.unit]
        l2_share = chip.l2_gb_s / plan.cores
        # Stores drain through L2 behind the core's back, so a busy memory shows as slow loads.
        memory_ns = plan.memory_bytes / chip.memory_gb_s / max(plan.tiles * plan.steps, 1)
        missed = min(plan.load_bytes, memory_ns * chip.memory_gb_s / plan.cores)
        if plan.unit == "vector" and plan.store_bytes < chip.full_rate_bytes:
            memory_ns *= chip.short_copy_factor
        port_ns = (missed + plan.store_bytes / plan.steps) / chip.request_bytes * chip.request_ns
        moving, latency = max(plan.load_bytes / load_rate, port_ns), chip.memory_latency_ns
        self._start = chip.kernel_start_ns + chip.core_start_ns * (plan.cores - 1)
        self._compute = plan.cycles * 1000 / chip.clock_mhz
        if plan.buffers == 1:
            moving += latency
            memory_ns -= self._compute  # while one core computes, the memory serves the others
        else:  # the latency shows once, and then only if the buffers are too few to cover it
            self._start += latency * bool(plan.tiles)
            moving = max(moving, (moving + latency + self._compute) / plan.buffers)
        self._load = max(moving, plan.load_bytes / l2_share, memory_ns)
        self._store = max(
            chip.dma_start_ns + plan.store_bytes / store_rate, plan.store_bytes / l2_share
        )
        ns = round(self._start + self._core_ns())
        self.cost = Cost(ns, "modelled", plan.unit, plan.cores, plan.memory_bytes)

    def _core_ns(self) -> float:
        """Where `stages` ends, in closed form."""
        plan, load, compute, store = self.plan, self._load, self._compute, self._store
        if not plan.tiles:
            return 0
        if plan.buffers == 1:
            first = plan.steps * (load + compute)
            period = first + max(store - load, 0)
        else:
            first = load + compute + (plan.steps - 1) * max(load, compute)
            period = max(plan.steps * max(load, compute), store)
        return first + (plan.tiles - 1) * period + store

    def on_all_cores(self) -> Iterator[Stage]:
        stages = list(self.stages())
        return (
            (self.plan.unit, core, *each, 0) for core in range(self.plan.cores) for each in stages
        )

    def stages(self) -> Iterator[tuple[str, float, float]]:
        """The work of one core, piece by piece: a pipe, a start and an end."""
        plan = self.plan
        loader, computer, storer = _PIPES[plan.unit]
        loaded = float(self._start)
        computed, stored = [loaded] * plan.buffers, [loaded] * plan.buffers
        for _ in range(plan.tiles):
            for _ in range(plan.steps):
                start = max(loaded, computed[-plan.buffers])
                loaded = start + self._load
                yield loader, start, loaded
                start = max(loaded, computed[-1], stored[-plan.buffers])
                computed.append(start + self._compute)
                yield computer, start, computed[-1]
            start = max(computed[-1], stored[-1])
            stored.append(start + self._store)
            yield storer, start, stored[-1]


def memory_traffic(chip: Chip, read_bytes: int, written_bytes: int) -> int:
    """Inputs are taken to be cold. Writes stay in L2 if everything that is touched fits there."""
    fits = read_bytes + written_bytes <= chip.l2_bytes
    return read_bytes if fits else read_bytes + written_bytes
