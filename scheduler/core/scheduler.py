"""The device side of a simulation: what all its workers share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ...device.chip import Chip
from ...device.memory import Buffer, View
from ..trace.recorder import Recorder
from .clock import Clock
from .fuzzer import ScheduleFuzzer
from .observers import Observers
from .resources import Hardware
from .sites import Sites
from .task import Task

if TYPE_CHECKING:
    from .worker import Worker


class Scheduler:
    """Runs tasks on devices. A what-if uses it alone. `Runtime` adds memory and the host."""

    def __init__(self, chip: Chip, recorder: Recorder, seed: int = 0) -> None:
        self.chip = chip
        self.recorder = recorder
        self.fuzzer = ScheduleFuzzer(seed) if seed else None
        self.clock = Clock(self.fuzzer.break_tie if self.fuzzer else None)
        self.sites = Sites()
        self.observers = Observers()
        self.workers: list[Worker] = []
        self.workers_made = 0
        self.computing_task: Task | None = None
        """The task whose body is computing its values at this moment."""
        self.refusal: str | None = None
        """The reason why the program may not call the runtime at this moment."""
        self._hardware: dict[int | None, Hardware] = {}

    def hardware(self, device: int | None) -> Hardware:
        if device not in self._hardware:
            self._hardware[device] = Hardware(self.clock, self.chip)
        return self._hardware[device]

    def drain(self) -> bool:
        """Run the devices until their queues are empty, and return whether they all are.

        This is no wait of the program, so it does not order the host after any task.
        """
        for worker in list(self.workers):
            self.clock.run_while(worker.pending.__len__)
        return not any(worker.pending for worker in self.workers)

    def retain(self, views: Iterable[View]) -> None:
        """Count a task as a user of these views, so that their memory is not taken back."""
        for view in views:
            view.buffer.users += 1

    def release(self, views: Iterable[View], ns: int) -> None:
        """Undo `retain` at the time `ns`."""
        for view in views:
            buffer = view.buffer
            buffer.users -= 1
            buffer.used_ns = ns
            if not buffer.held and not buffer.users:
                self.reclaim(buffer, ns)

    def reclaim(self, buffer: Buffer, ns: int) -> None:
        """Take back a buffer that neither the program nor any task still uses."""
