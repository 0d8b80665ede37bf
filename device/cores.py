"""Times the instructions of a kernel: pipes run side by side, and cores share L2 and memory."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from heapq import heappop, heappush

from msgspec import Struct

from .chip import Chip
from .units import ceil_div

PIPES = ("s", "v", "m", "mte1", "mte2", "mte3", "fix")


Stage = tuple[str, int, str, float, float, int]
"""A busy period of a pipe: the core's kind and number, the pipe, the start and the end within the
task, and the site."""


class Traffic(Struct, frozen=True, gc=False):
    """What an instruction moves to or from device memory."""

    key: Hashable
    """Copies of the same bytes have equal keys, which is how L2 recognises them."""
    bytes: int
    requests: int
    writes: bool
    cached: bool


class Step(Struct, eq=False):
    """One instruction on one pipe."""

    name: str
    site: int
    ns: float
    """How long the step occupies its pipe, if no other step competes for the memory."""
    after: tuple["Step", ...]
    """The steps that must end before this one starts."""
    issued_by: "Step | None"
    """The scalar unit's last step before it issued this one."""
    issue_ns: float
    """The time that the scalar unit spent on issuing, from the end of `issued_by` to this step."""
    traffic: Traffic | None = None
    start: float = 0
    end: float = -1
    """When this step and all before it on its pipe are complete. Negative until it is timed."""
    waiting: list[int] | None = None
    """The numbers of the tracks that cannot be timed further until this step is."""


Track = tuple[Hashable, list[Step]]
"""A core, and the steps of one of its pipes. The pipes of a core share its port to the memory."""


def gm_traffic(
    chip: Chip, start: int, row: int, rows: int, pitch: int, cached: bool
) -> tuple[int, int]:
    """The bytes and the requests of `rows` rows. A row that straddles lines fetches one more."""
    line = chip.line_bytes
    straddles = any(n % line and n % row for n in (start, pitch if rows > 1 else 0))
    moved = row + line if straddles else row
    if not cached:  # no cache holds the rest of a line for the neighbouring rows
        moved = max(moved, chip.uncached_burst_bytes)
    return rows * moved, rows * ceil_div(moved, chip.request_bytes)


def vector_cycles(
    chip: Chip, repeats: float, each: float, dst: int, sources: Iterable[int]
) -> float:
    """The cycles of an instruction of `repeats` vectors, which take `each` cycles each.

    `dst` and `sources` are addresses in UB. A bank group serves one block in a cycle, so operands
    that need the same group take turns: a bank conflict.
    """
    block = chip.dma_block_bytes
    groups = chip.ub_bank_groups
    reach = chip.vector_bytes // block  # how many groups one vector covers
    addresses = set(sources)
    apart = [(a // block - b // block) % groups for a, b in itertools.combinations(addresses, 2)]
    conflict = any(min(gap, groups - gap) < reach for gap in apart) or any(
        dst // chip.ub_bank_bytes == source // chip.ub_bank_bytes
        and 0 < (dst // block - source // block) % groups < reach
        for source in addresses
    )
    return repeats * (max(each, 2) if conflict else each) + chip.vector_start_cycles


class _Memory:
    """An L2 cache with LRU eviction, and the memory behind it. They serve one copy at a time."""

    def __init__(self, chip: Chip, tracks: list[Track]) -> None:
        self._chip = chip
        self._resident: OrderedDict[Hashable, tuple[int, float]] = OrderedDict()
        """The size of each entry of L2, and when it is filled. The oldest use comes first."""
        self._uncached_until: dict[Hashable, float] = {}
        """When the latest copy of each key that bypasses L2 ends."""
        self._ports: dict[Hashable, float] = {}
        """When each core's port is free again."""
        self._l2_used = 0
        self._free_at = 0.0
        self.bytes = 0
        """The traffic that has reached device memory."""
        all_traffic = (step.traffic for _, steps in tracks for step in steps if step.traffic)
        touched = {traffic.key: traffic.bytes for traffic in all_traffic if traffic.cached}
        self._absorbs_writes = sum(touched.values()) <= chip.l2_bytes

    def serve(
        self, core: Hashable, traffic: Traffic, start: float, ns: float
    ) -> tuple[float, float]:
        """Serve one copy. Returns when its pipe is free again, and when the bytes have arrived."""
        chip = self._chip
        size = traffic.bytes
        filled = self._look_up(traffic) if traffic.cached else None
        if filled is not None and not traffic.writes:
            self._free_at = max(self._free_at, start) + size / chip.l2_gb_s
            free = max(start + ns, self._free_at, filled)
            return free, free + chip.dma_start_ns
        # A core can have only so many read misses and writes in flight, counted together.
        port = self._ports.get(core, 0)  # Conditions are used here because max() is slow.
        port = (port if port > start else start) + traffic.requests * chip.request_ns
        self._ports[core] = port
        free = port if port > start + ns else start + ns
        if not (traffic.writes and traffic.cached and self._absorbs_writes):
            crowded = not traffic.cached and self._uncached_until.get(traffic.key, 0) > start
            slowdown = chip.same_address_factor if crowded else 1
            slowdown *= chip.short_copy_factor if size < chip.full_rate_bytes else 1
            self.bytes += size
            begins = self._free_at if self._free_at > start else start
            self._free_at = begins + size / chip.memory_gb_s * slowdown
            # A write drains in the background, for as long as L2 has room for it.
            slack = chip.l2_bytes / chip.memory_gb_s if traffic.writes and traffic.cached else 0
            free = free if free > self._free_at - slack else self._free_at - slack
        if traffic.cached:
            self._resident[traffic.key] = size, free
        else:
            self._uncached_until[traffic.key] = free
        return free, free + (chip.dma_start_ns if traffic.writes else chip.memory_latency_ns)

    def _look_up(self, traffic: Traffic) -> float | None:
        """On a hit, the time from which L2 has these bytes. On a miss, make room and give None."""
        if found := self._resident.get(traffic.key):
            self._resident.move_to_end(traffic.key)
            return found[1]
        self._l2_used += traffic.bytes
        while self._l2_used > self._chip.l2_bytes and self._resident:
            self._l2_used -= self._resident.popitem(last=False)[1][0]
        return None


def schedule(chip: Chip, tracks: list[Track]) -> int:
    """Give every step its start and end. Returns the bytes that reached device memory."""
    memory = _Memory(chip, tracks)
    # For each track: its first step that is not timed yet, and the end of the steps before that.
    positions = [0] * len(tracks)
    complete = [0.0] * len(tracks)
    due = [(0.0, number) for number, (_, steps) in enumerate(tracks) if steps]
    while due:
        now, number = heappop(due)
        core, steps = tracks[number]
        at = positions[number]
        last_end = complete[number]
        while at < len(steps):
            step = steps[at]
            issuer = step.issued_by
            untimed = None
            start = step.issue_ns + (issuer.end if issuer else 0)
            for other in step.after:
                if other.end < 0:
                    untimed = other
                    break
                start = other.end if other.end > start else start  # max() costs five times more
            step.start = now if now > step.start else step.start
            if untimed := untimed or (issuer if issuer and issuer.end < 0 else None):
                untimed.waiting = [*(untimed.waiting or ()), number]
                break
            start = step.start if step.start > start else start
            if step.traffic and due and due[0][0] < start:  # another track may use the memory first
                heappush(due, (start, number))
                break
            now = end = start + step.ns
            if step.traffic:
                now, end = memory.serve(core, step.traffic, start, step.ns)
            at += 1
            step.start = start
            step.end = last_end = end if end > last_end else last_end
            for waiter in step.waiting or ():
                heappush(due, (start, waiter))
        positions[number] = at
        complete[number] = last_end
    return memory.bytes
