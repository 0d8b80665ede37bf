"""Waits between the cores of one kernel: barriers, and the signals of a mixed kernel."""

import types
from collections import defaultdict, deque
from collections.abc import Callable, Generator
from typing import NoReturn

from ...device.errors import ArgumentError, whole_number
from .block import BlockState
from .context import RunContext
from .pipes import SyncPoint


class CrossCoreSync:
    """The barriers and signals of one run. A block that must wait suspends, so others can run."""

    def __init__(self, context: RunContext, blocks: list[BlockState], mixed: bool) -> None:
        chip = context.chip
        self._context = context
        self._blocks = blocks
        self._mixed = mixed
        self._vectors_per_cube = max(chip.vector_cores // chip.cube_cores, 1)
        self._latency_cycles = chip.barrier_ns * chip.clock_mhz / 1000
        self._arrived = defaultdict[int, dict[BlockState, list[SyncPoint]]](dict)
        """The blocks that wait at each barrier, by the number of blocks that it expects."""
        self._released: dict[BlockState, list[SyncPoint]] = {}
        """The blocks whose barrier is complete, and that have not resumed yet."""
        self._signals = defaultdict[tuple[BlockState, BlockState, int], deque[SyncPoint]](deque)
        """The signals that no wait has taken yet, by sender, receiver and id."""
        self._waits: dict[BlockState, tuple[str, int]] = {}
        """For each waiting block: what a deadlock report would say, and the site of the wait."""
        self.progress = 0
        """Rises with each arrival, signal and resumption."""

    async def sync_all(self, block: BlockState, count: int | None) -> None:
        total = len(self._blocks)
        expected = total if count is None else whole_number(count, "sync_all count", 1)
        arrived = self._arrived[expected]
        arrived[block] = block.pipes.drain()
        self.progress += 1
        if len(arrived) == expected:
            block.pipes.resume_after([point for points in arrived.values() for point in points])
            passed = block.pipes.by_name["s"].sync_point()
            self._released |= {each: [passed] for each in self._arrived.pop(expected)}
        why = f"the barrier expects {expected} blocks, and this launch has {total}"
        await self._wait_until(block, lambda: block in self._released, why)
        block.pipes.resume_after(self._released.pop(block))
        block.scalar_work(self._latency_cycles)

    def signal(self, block: BlockState, pipe: str, id: int) -> None:
        if pipe == "s":
            raise ArgumentError("a signal follows the work of a pipe other than the scalar one")
        for partner in self._partners(block):
            block.pipes.when_reached(pipe, self._signals[block, partner, id].append)
        self.progress += 1

    async def wait_signal(self, block: BlockState, id: int) -> None:
        queues = [self._signals[partner, block, id] for partner in self._partners(block)]
        await self._wait_until(block, lambda: all(queues), f"signal {id} never comes")
        block.pipes.resume_after([queue.popleft() for queue in queues])
        block.scalar_work(self._latency_cycles)

    def report_unused_signals(self) -> None:
        for (sender, _, id), unused in self._signals.items():
            if unused:
                what = f"{sender.label}: signal {id} is never waited for"
                parties = [("signal", unused[0].site)]
                self._context.fault("flag", what, parties, "wait for each signal")

    def report_deadlock(self, unstarted: int) -> NoReturn:
        """Stop the kernel, since no block can go on. `unstarted` blocks still have no core."""
        waits = list(self._waits.values())
        why = waits[0][0] if waits else "a block awaits something other than its core"
        if unstarted:
            why += f", of which {unstarted} have no core until others end"
        sites = list(dict.fromkeys(site for _, site in waits)) or [self._context.task.site]
        self._context.stop(
            "flag",
            f"deadlock: {len(waits)} blocks wait for other cores; {why}",
            [("wait", site) for site in sites],
            "have every block reach each wait, with no more blocks than cores",
        )

    def _partners(self, block: BlockState) -> list[BlockState]:
        """The cube core of a vector core, or the vector cores of a cube core."""
        if not self._mixed:
            raise ArgumentError('signals pass between the cores of a kernel with unit="mix"')
        if block.unit == "vector":
            return [self._blocks[block.index // self._vectors_per_cube]]
        first = block.count + block.index * self._vectors_per_cube  # the cube cores come first
        return self._blocks[first : first + self._vectors_per_cube]

    async def _wait_until(self, block: BlockState, is_done: Callable[[], bool], why: str) -> None:
        self._waits[block] = why, self._context.caller(1)
        while not is_done():
            await _yield_to_other_blocks()
        del self._waits[block]
        self.progress += 1


@types.coroutine
def _yield_to_other_blocks() -> Generator[None, None, None]:
    yield
