"""One run of a kernel: calls its function for each block, and collects what the blocks issued."""

import inspect
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Literal

from ...device.cores import Step
from ...scheduler.api.device import Device
from ...scheduler.core.task import Task
from .block import BlockState
from .checks import Checks
from .context import KernelStopped, RunContext
from .copies import copier_of
from .core import Core
from .pipes import SyncPoint
from .sync import CrossCoreSync

Unit = Literal["vector", "cube", "mix"]


class Run:
    """Runs the blocks of a kernel in turns. Each runs until it ends or waits for another."""

    def __init__(
        self, device: Device, task: Task, unit: Unit, blocks: int, dry: bool = False
    ) -> None:
        """A `dry` run only issues instructions: it computes no values and checks no accesses."""
        context = self.context = RunContext(device, task, dry)
        chip = context.chip
        self.checks = Checks(context) if context.checks_accesses else None
        check = self.checks.access if self.checks else None
        counts: dict[str, int] = {unit: blocks}
        if unit == "mix":
            counts = {"cube": blocks, "vector": chip.vector_cores // chip.cube_cores * blocks}
        places = [(kind, index, count) for kind, count in counts.items() for index in range(count)]
        self.blocks = [
            BlockState(context, check, *place, number) for number, place in enumerate(places)
        ]
        self.running: BlockState | None = None
        """The block that has the turn. After a fault, this is the block that ran last."""
        self._sync = CrossCoreSync(context, self.blocks, mixed=unit == "mix")
        self._copier = copier_of(chip)

    def execute(
        self, function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        """Run every block. Blocks that share a physical core run one after another."""
        unstarted = deque(self.blocks)
        active: dict[BlockState, Coroutine[Any, Any, None]] = {}
        # For each physical core that has become free: where the pipes of its last block ended.
        freed: dict[tuple[str, int], list[SyncPoint]] = {}
        try:
            while unstarted or active:
                progress = self._sync.progress
                while unstarted and (
                    unstarted[0].in_first_round or unstarted[0].physical_core in freed
                ):
                    block = unstarted.popleft()
                    # Keep only the times: sharing a core does not make two blocks free of races.
                    ends = freed.pop(block.physical_core, [])
                    block.pipes.resume_after([SyncPoint(end.steps) for end in ends])
                    core = Core(block, self._sync, self._copier)
                    active[block] = _call(function, core, args, options)
                any_ended = False
                for block, body in list(active.items()):
                    try:
                        self.running = block
                        body.send(None)
                    except StopIteration:
                        freed[block.physical_core] = block.pipes.finish()
                        block.memories.release()
                        del active[block]
                        any_ended = True
                        if self.checks:
                            self.checks.forget(block.label)
                if not any_ended and self._sync.progress == progress:
                    self._sync.report_deadlock(len(unstarted))
            self._sync.report_unused_signals()
        except KernelStopped:
            pass
        finally:
            for body in active.values():
                body.close()

    def tracks(self) -> Iterator[tuple[tuple[str, int], str, list[Step]]]:
        """For each pipe of each block: the physical core, the pipe's name, and its steps."""
        for block in self.blocks:
            for pipe in block.pipes.by_name.values():
                yield block.physical_core, pipe.name, pipe.steps


async def _call(function: Callable[..., Any], core: Core, args: Any, options: Any) -> None:
    """Call a kernel's function, which may be a plain one or an `async` one."""
    if inspect.isawaitable(result := function(core, *args, **options)):
        await result
