"""The core model for stage plans: load, compute and store run side by side on every core."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from .chip import Chip, Factors
from .cores import Stage

_PIPES = {"vector": ("mte2", "v", "mte3"), "cube": ("mte2", "m", "fix")}


class StagePlan(Struct, frozen=True, kw_only=True):
    """Each core makes `tiles` tiles: it loads and computes `steps` times, then stores once.

    Inputs and outputs each have `buffers` buffers. A load needs a free input buffer, which the
    compute that reads it gives back. A tile needs a free output buffer, which its store gives back.
    A plan states causes. The chip's profile says what each of them costs.
    """

    unit: Literal["cube", "vector"]
    cores: int
    tiles: int
    steps: int = 1
    buffers: int = 2
    load_bytes: float
    cycles: float
    store_bytes: float
    read_bytes: int
    """What all the cores read, if L2 starts empty and serves what it can."""
    written_bytes: int
    workspace_bytes: int = 0
    setups: float = 0
    """Steps of preparation beyond reading the tiling, such as a barrier between cores."""
    rows: float = 0
    """In a step: rows that are handled one at a time."""
    bursts: float = 0
    """In a step: short rows of a strided copy."""
    scattered: float = 0
    """In a step: elements that have no neighbour, so that each is a request of its own."""
    emulated: float = 0
    """In a step: scalar steps, on elements for which the 910B has no vector instruction."""
    unaligned: bool = False


class _Prices(NamedTuple):
    start_ns: float
    cycles: float
    """Of a step, and likewise the next."""
    moving_ns: float
    memory_bytes: int
    memory_ns: float


def _as_plain_kernel(chip: Chip, plan: StagePlan) -> _Prices:
    """Inputs are cold, and writes stay in L2 if everything that is touched fits there."""
    touched, cube = plan.read_bytes + plan.written_bytes, plan.unit == "cube"
    traffic = plan.read_bytes if touched <= chip.l2_bytes else touched
    short = not cube and plan.store_bytes < chip.full_rate_bytes
    return _Prices(
        chip.kernel_start_ns + chip.core_start_ns * (plan.cores - 1),
        plan.cycles + plan.rows * chip.row_cycles + plan.emulated * chip.emulated_cycles,
        plan.load_bytes / (chip.cube_load_gb_s if cube else chip.vector_load_gb_s)
        + plan.bursts * chip.request_ns,
        traffic,
        traffic / chip.memory_gb_s * (chip.short_copy_factor if short else 1),
    )


def _as_measured(chip: Chip, plan: StagePlan, factors: Factors) -> _Prices:
    """With the constants that `npuloop calibrate` fits to the vendor's own kernels."""
    touched, cube = plan.read_bytes + plan.written_bytes, plan.unit == "cube"
    least = min(plan.read_bytes * chip.missed * factors.missed, touched)
    traffic = max(least, touched - chip.l2_kept * chip.l2_bytes)
    mixed = 2 * min(plan.read_bytes, plan.written_bytes) / max(touched, 1)
    rate = chip.memory_gb_s * (chip.cube_memory_share if cube else chip.vector_memory_share)
    memory_ns = traffic / rate * (1 + chip.turnaround * mixed)

    slowdown = (chip.cube_slowdown if cube else chip.vector_slowdown) * factors.compute
    cycles = plan.cycles * max(slowdown, cube)  # the cube's cycles are exact, so none is faster
    cycles += plan.rows * chip.row_cycles * factors.row + plan.emulated * chip.emulated_cycles
    moving_ns = plan.load_bytes / (chip.cube_load_gb_s if cube else chip.vector_load_gb_s)
    if plan.unaligned and cube:
        moving_ns *= chip.cube_unaligned
    elif plan.unaligned:
        cycles *= chip.vector_unaligned
    moving_ns += plan.bursts * chip.burst_ns * factors.row

    ramp_ns = chip.core_start_ns * chip.ramp * (plan.cores - 1)
    start_ns = chip.kernel_start_ns * chip.lead
    start_ns += (ramp_ns + chip.setup_ns * plan.setups) * factors.start
    if cube:  # a matmul's misses come in its first wave, not evenly
        compute_ns = cycles * plan.steps * plan.tiles * 1000 / chip.clock_mhz
        start_ns += chip.cube_exposed * min(memory_ns, compute_ns)
    return _Prices(start_ns, cycles, moving_ns, round(traffic), memory_ns)


class Pipeline:
    """A stage plan on a chip: the instruction model of cores.py, in its steady state."""

    def __init__(self, chip: Chip, plan: StagePlan, factors: Factors | None) -> None:
        """With no `factors`, it is a plain tile kernel."""
        prices = _as_measured(chip, plan, factors) if factors else _as_plain_kernel(chip, plan)
        self.plan, self.memory_bytes, self._start = plan, prices.memory_bytes, prices.start_ns
        self._compute = prices.cycles * 1000 / chip.clock_mhz
        steps, l2_share = max(plan.tiles * plan.steps, 1), chip.l2_gb_s / plan.cores
        # Stores drain through L2 behind the core's back, so a busy memory shows as slow loads.
        memory_ns = prices.memory_ns / steps
        missed = min(plan.load_bytes, prices.memory_bytes / steps / plan.cores)
        port_ns = (missed + plan.store_bytes / plan.steps) / chip.request_bytes * chip.request_ns
        moving = max(prices.moving_ns, port_ns) + plan.scattered * chip.request_ns
        latency = chip.memory_latency_ns
        if plan.buffers == 1:
            moving += latency
            memory_ns -= self._compute  # while one core computes, the memory serves the others
        else:  # the latency shows once, and then only if the buffers are too few to cover it
            self._start += latency * bool(plan.tiles)
            moving = max(moving, (moving + latency + self._compute) / plan.buffers)
        self._load = max(moving, plan.load_bytes / l2_share, memory_ns)
        store_rate = chip.cube_store_gb_s if plan.unit == "cube" else chip.vector_store_gb_s
        self._store = max(
            chip.dma_start_ns + plan.store_bytes / store_rate, plan.store_bytes / l2_share
        )
        self.ns = self._start + self._core_ns()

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
