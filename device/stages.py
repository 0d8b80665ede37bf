"""Times an operator from its stage plan: each core loads, computes and stores side by side."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from .chip import Chip, Factors
from .cores import Stage
from .l2 import COLD, L2State

_PIPES = {"vector": ("mte2", "v", "mte3"), "cube": ("mte2", "m", "fix")}


class StagePlan(Struct, frozen=True, kw_only=True):
    """The work of an operator on each core, from which the model finds its duration.

    Each core makes `tiles` tiles. For a tile, it loads and computes `steps` times, then stores
    once. A load needs a free input buffer, which the compute that reads it gives back. A tile needs
    a free output buffer, which its store gives back.

    A plan gives only amounts of work, as keyword arguments. The chip's profile says what they cost.
    """

    unit: Literal["cube", "vector"]
    """The kind of core that does the work."""
    cores: int
    """How many cores share the work."""
    tiles: int
    """The output tiles that each core makes."""
    steps: int = 1
    """How many times a core loads and computes for one tile."""
    buffers: int = 2
    """The number of input buffers, and also of output buffers."""
    load_bytes: float
    """The bytes that one step loads."""
    cycles: float
    """The cycles that one step computes for."""
    store_bytes: float
    """The bytes that one tile stores."""
    read_bytes: int
    """The bytes that all cores read from memory, if L2 starts empty and serves what it can."""
    written_bytes: int
    """The bytes that all cores write."""
    workspace_bytes: int = 0
    """The temporary device memory that the operator needs."""
    setups: float = 0
    """The steps of preparation beyond reading the tiling, such as a barrier between cores."""
    rows: float = 0
    """The rows in one step that are handled one at a time."""
    bursts: float = 0
    """The short rows of a strided copy in one step."""
    scattered: float = 0
    """The elements in one step that have no neighbour, so that each is a request of its own."""
    emulated: float = 0
    """The scalar operations in one step, for which the 910B has no vector instruction."""
    unaligned: bool = False
    """Whether rows are not aligned, which slows a vector core's compute or a cube core's loads."""


class _Prices(NamedTuple):
    """What the work of a plan costs on a chip."""

    start_ns: float
    cycles: float
    """The compute of one step."""
    moving_ns: float
    """The load of one step, if the memory keeps up."""
    memory_bytes: int
    """The traffic of the whole operator that reaches device memory."""
    memory_ns: float
    """How long the memory needs for that traffic."""


def _as_plain_kernel(chip: Chip, plan: StagePlan) -> _Prices:
    """Price a plan as a tile kernel: inputs miss L2, and writes stay in L2 if all data fits."""
    touched = plan.read_bytes + plan.written_bytes
    cube = plan.unit == "cube"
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


def _traffic(chip: Chip, plan: StagePlan, factors: Factors, l2: L2State) -> tuple[float, float]:
    """Return the bytes that memory must read, and those that it must write."""
    touched = max(plan.read_bytes + plan.written_bytes, 1)
    kept_bytes = chip.l2_kept * chip.l2_bytes
    if chip.version == 1:  # The inputs miss L2 by a typical share.
        least = min(plan.read_bytes * chip.missed * factors.missed, touched)
        share = max(least, touched - kept_bytes) / touched
        return plan.read_bytes * share, plan.written_bytes * share
    # Results share L2 with the inputs that pass through it. `l2_kept` is for as much of each.
    spilled = plan.written_bytes * max(1 - 2 * kept_bytes / touched, 0)
    return plan.read_bytes * (1 - l2.cached), spilled + chip.write_back * l2.written_back * touched


def _as_measured(chip: Chip, plan: StagePlan, factors: Factors, l2: L2State) -> _Prices:
    """Price a plan with the constants that `npuloop calibrate` fits to the vendor's kernels."""
    cube = plan.unit == "cube"
    read, written = _traffic(chip, plan, factors, l2)
    traffic = read + written
    mixed = 2 * min(read, written) / max(traffic, 1)
    share = chip.cube_memory_share if cube else chip.vector_memory_share
    slowdown = max(factors.memory * (1 + chip.turnaround * mixed) / share, 1)
    memory_ns = traffic / chip.memory_gb_s * slowdown

    slowdown = (chip.cube_slowdown if cube else chip.vector_slowdown) * factors.compute
    if cube:  # the cube's cycles are exact, so no kernel is faster
        slowdown = max(slowdown, 1)
    cycles = plan.cycles * slowdown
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

    def __init__(
        self, chip: Chip, plan: StagePlan, factors: Factors | None, l2: L2State = COLD
    ) -> None:
        """With no `factors`, the plan is priced as a plain tile kernel."""
        prices = _as_measured(chip, plan, factors, l2) if factors else _as_plain_kernel(chip, plan)
        self.plan = plan
        self.memory_bytes = prices.memory_bytes
        self._start = prices.start_ns
        self._compute = prices.cycles * 1000 / chip.clock_mhz
        steps = max(plan.tiles * plan.steps, 1)
        l2_share = chip.l2_gb_s / plan.cores
        # Stores drain through L2 in the background, so a busy memory shows as slow loads.
        memory_ns = prices.memory_ns / steps
        missed = min(plan.load_bytes, prices.memory_bytes / steps / plan.cores)
        port_ns = (missed + plan.store_bytes / plan.steps) / chip.request_bytes * chip.request_ns
        moving = max(prices.moving_ns, port_ns) + plan.scattered * chip.request_ns
        latency = chip.memory_latency_ns
        if plan.buffers == 1:
            moving += latency
            memory_ns -= self._compute  # while one core computes, the memory serves the others
        else:  # the latency shows once, and then only if the buffers are too few to cover it
            if plan.tiles:
                self._start += latency
            moving = max(moving, (moving + latency + self._compute) / plan.buffers)
        self._load = max(moving, plan.load_bytes / l2_share, memory_ns)
        store_rate = chip.cube_store_gb_s if plan.unit == "cube" else chip.vector_store_gb_s
        self._store = max(
            chip.dma_start_ns + plan.store_bytes / store_rate, plan.store_bytes / l2_share
        )
        self.ns = self._start + self._core_ns()

    def _core_ns(self) -> float:
        """The time from the first load to the last store of `stages`, in closed form."""
        plan = self.plan
        load, compute, store = self._load, self._compute, self._store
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
        """The busy periods of every core's pipes, for the trace."""
        stages = list(self.stages())
        return (
            (self.plan.unit, core, *each, 0) for core in range(self.plan.cores) for each in stages
        )

    def stages(self) -> Iterator[tuple[str, float, float]]:
        """The work of one core, piece by piece: a pipe, a start and an end."""
        plan = self.plan
        loader, computer, storer = _PIPES[plan.unit]
        loaded = float(self._start)
        computed = [loaded] * plan.buffers
        stored = [loaded] * plan.buffers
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
