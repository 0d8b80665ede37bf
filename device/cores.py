"""The core model for instructions: pipes run side by side, and cores share L2 and memory."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from heapq import heappop, heappush

from msgspec import Struct

from .chip import Chip
from .units import ceil_div

PIPES = ("s", "v", "m", "mte1", "mte2", "mte3", "fix")


Stage = tuple[str, int, str, float, float, int]
"""A core's kind and number, a pipe, the start and end of some work in a task, and its site."""


class Traffic(Struct, frozen=True, gc=False):
    """What an instruction moves to or from device memory."""

    key: Hashable
    """Equal for copies of the same bytes, by which L2 recognises them."""
    bytes: int
    requests: int
    writes: bool
    cached: bool


class Step(Struct, eq=False):
    """One instruction on one pipe."""

    name: str
    site: int
    ns: float
    """How long it holds its pipe, with the memory to itself."""
    after: tuple["Step", ...]
    issued_by: "Step | None"
    """The scalar unit's last step before it, and then how long the issuing in between took."""
    issue_ns: float
    traffic: Traffic | None = None
    start: float = 0
    end: float = -1
    """When it and all before it on its pipe are complete. Negative until it has been timed."""
    waiting: list[int] | None = None


Track = tuple[Hashable, list[Step]]
"""The steps of one pipe, and the core whose port to the memory they use."""


def gm_traffic(
    chip: Chip, start: int, row: int, rows: int, pitch: int, cached: bool
) -> tuple[int, int]:
    """The bytes and the requests of `rows` rows. A row that straddles lines fetches one more."""
    line = chip.line_bytes
    straddles = any(n % line and n % row for n in (start, pitch if rows > 1 else 0))
    moved = row + line * straddles
    if not cached:  # no cache holds the rest of a line for the neighbouring rows
        moved = max(moved, chip.uncached_burst_bytes)
    return rows * moved, rows * ceil_div(moved, chip.request_bytes)


def vector_cycles(chip: Chip, repeats: int, each: float, dst: int, sources: Iterable[int]) -> float:
    """A bank group serves one block a cycle, so operands that meet in one take turns."""
    block, groups = chip.dma_block_bytes, chip.ub_bank_groups
    reach, addresses = chip.vector_bytes // block, set(sources)
    apart = [(a // block - b // block) % groups for a, b in itertools.combinations(addresses, 2)]
    conflict = any(min(gap, groups - gap) < reach for gap in apart) or any(
        dst // chip.ub_bank_bytes == source // chip.ub_bank_bytes
        and 0 < (dst // block - source // block) % groups < reach
        for source in addresses
    )
    return repeats * max(each, 2 * conflict) + chip.vector_start_cycles


class _Memory:
    """L2, kept in order of use, and the memory behind it. They serve one copy at a time."""

    def __init__(self, chip: Chip, tracks: list[Track]) -> None:
        self._chip = chip
        self._resident: OrderedDict[Hashable, tuple[int, float]] = OrderedDict()
        self._reading: dict[Hashable, float] = {}
        self._ports: dict[Hashable, float] = {}
        self._used = self.bytes = 0
        self._free = 0.0
        all_traffic = (step.traffic for _, steps in tracks for step in steps if step.traffic)
        touched = {traffic.key: traffic.bytes for traffic in all_traffic if traffic.cached}
        self._absorbs_writes = sum(touched.values()) <= chip.l2_bytes

    def serve(
        self, core: Hashable, traffic: Traffic, start: float, ns: float
    ) -> tuple[float, float]:
        """When the pipe is free again, and when the bytes have arrived."""
        chip, size = self._chip, traffic.bytes
        filled = self._look_up(traffic) if traffic.cached else None
        if filled is not None and not traffic.writes:
            self._free = max(self._free, start) + size / chip.l2_gb_s
            free = max(start + ns, self._free, filled)
            return free, free + chip.dma_start_ns
        # A core has only so many requests in flight beyond L2's reach, reads and writes together.
        port = max(self._ports.get(core, 0), start) + traffic.requests * chip.request_ns
        self._ports[core], free = port, max(start + ns, port)
        if not (traffic.writes and traffic.cached and self._absorbs_writes):
            crowded = not traffic.cached and self._reading.get(traffic.key, 0) > start
            slowdown = chip.same_address_factor if crowded else 1
            slowdown *= chip.short_copy_factor if size < chip.full_rate_bytes else 1
            self.bytes += size
            self._free = max(self._free, start) + size / chip.memory_gb_s * slowdown
            # A write drains behind the core's back, for as long as L2 has room for it.
            slack = chip.l2_bytes / chip.memory_gb_s if traffic.writes and traffic.cached else 0
            free = max(free, self._free - slack)
        if traffic.cached:
            self._resident[traffic.key] = size, free
        else:
            self._reading[traffic.key] = free
        return free, free + (chip.dma_start_ns if traffic.writes else chip.memory_latency_ns)

    def _look_up(self, traffic: Traffic) -> float | None:
        """When L2 has these bytes, if it has them. If not, it makes room for them."""
        if found := self._resident.get(traffic.key):
            self._resident.move_to_end(traffic.key)
            return found[1]
        self._used += traffic.bytes
        while self._used > self._chip.l2_bytes and self._resident:
            self._used -= self._resident.popitem(last=False)[1][0]
        return None


def schedule(chip: Chip, tracks: list[Track]) -> int:
    """Give every step its start and end. Returns the bytes that reached device memory."""
    memory = _Memory(chip, tracks)
    positions, complete = [0] * len(tracks), [0.0] * len(tracks)
    due = [(0.0, number) for number, (_, steps) in enumerate(tracks) if steps]
    while due:
        now, number = heappop(due)
        core, steps = tracks[number]
        at, last_end = positions[number], complete[number]
        while at < len(steps):
            step = steps[at]
            issuer, untimed = step.issued_by, None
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
            if step.traffic and due and due[0][0] < start:  # someone else reaches the memory first
                heappush(due, (start, number))
                break
            now = end = start + step.ns
            if step.traffic:
                now, end = memory.serve(core, step.traffic, start, step.ns)
            step.start, at = start, at + 1
            step.end = last_end = end if end > last_end else last_end
            for waiter in step.waiting or ():
                heappush(due, (start, waiter))
        positions[number], complete[number] = at, last_end
    return memory.bytes
