"""The timing of a collective: its ranks wait for each other, and then for their links."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..core.clock import Action, Clock, Steps
from ..core.resources import Hardware
from ..core.task import COLLECTIVE, Dependency, Task
from ..core.vector_clock import join


@dataclass
class _Link:
    """A device's link to the next device of the ring. It carries one collective at a time."""

    free_ns: int = 0


class Rendezvous(Dependency):
    """Holds the tasks of one collective until all have arrived. They then start and end together.

    A what-if gives this dependency to its tasks directly.
    """

    decides_duration = True

    def __init__(self, clock: Clock, ranks: int, senders: Sequence[Hardware]) -> None:
        self._clock = clock
        self._ranks = ranks
        self._senders = senders
        self.arrived: dict[Task, tuple[Task, Action]] = {}
        """For each task that has reached the head of its stream: its arrival, what resumes it."""

    def wait(self, task: Task) -> Steps[Sequence[Task]]:
        # All that came before one rank's arrival comes before every rank's end. The rank's own
        # part of the collective does not. So a stand-in, just before the task, marks the arrival.
        arrival = Task("arrival", COLLECTIVE, id=task.id - 1, actor=task.actor, call_id=task.id)
        arrival.vector_clock = join(task.actor.vector_clock, task.vector_clock)

        def arrive(resume: Action) -> None:
            self.arrived[task] = arrival, resume
            if len(self.arrived) == self._ranks:
                self._start()

        yield arrive
        return [other for other, _ in self.arrived.values() if other is not arrival]

    def _start(self) -> None:
        """Start all the tasks when the links are free, at the pace of the slowest rank."""
        ns = max(task.cost.ns for task in self.arrived)
        for task in self.arrived:
            task.cost = replace(task.cost, ns=ns)
        links = [hardware.slots.setdefault(_Link, _Link()) for hardware in self._senders]
        start = max([self._clock.now, *(link.free_ns for link in links)])
        for link in links:
            link.free_ns = start + ns
        for _, resume in self.arrived.values():
            self._clock.at(start, resume)
