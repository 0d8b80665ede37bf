"""The timing of a collective: its ranks wait for each other, and then for their links."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ..core.clock import Action, Clock, Steps
from ..core.task import COLLECTIVE, Dependency, Task
from ..core.vector_clock import HOST, VectorClock, join_all
from .links import Links


class Rendezvous(Dependency):
    """Holds the tasks of one collective until all have arrived. They then start and end together.

    A what-if gives this dependency to its tasks directly. With a `phase`, the collective asks for
    its links in that phase of the instant, and not as soon as its last rank arrives.
    """

    decides_duration = True

    def __init__(self, clock: Clock, ranks: int, links: Links, phase: int = 0) -> None:
        self._clock = clock
        self._ranks = ranks
        self._links = links
        self._phase = phase
        self.arrived: dict[Task, Action] = {}
        """The tasks that have reached the heads of their streams, and what resumes each."""
        self._vector_clock: VectorClock = {}

    def wait(self, task: Task) -> Steps[Sequence[Task]]:
        def arrive(resume: Action) -> None:
            self.arrived[task] = resume
            if len(self.arrived) != self._ranks:
                return
            if self._phase:
                self._clock.soon(self._start, self._phase)
            else:
                self._start()

        yield arrive
        # In the trace, the last rank to arrive names all the others, and they name only it.
        last = next(reversed(self.arrived))
        others = [each for each in self.arrived if each is not task] if task is last else [last]
        return predecessors([each.id for each in others], self._vector_clock)

    def _start(self) -> None:
        """Start all the tasks when the links are free, at the pace of the slowest rank."""
        tasks = self.arrived
        self._vector_clock = clock_of_arrivals(tasks)
        ns = max(task.cost.ns for task in tasks)
        for task in tasks:
            task.cost = replace(task.cost, ns=ns)
        claims = ((task.actor.device or 0, task.cost.links) for task in tasks)
        start = self._links.reserve(claims, self._clock.now, ns)
        for resume in tasks.values():
            self._clock.at(start, resume)


def clock_of_arrivals(tasks: Iterable[Task]) -> VectorClock:
    """Return all that came before the tasks arrived, which comes before every rank's end.

    A rank's own part of a collective does not. A send is the exception: it has read its tensor by
    the time that the receive ends.
    """
    clocks: list[VectorClock] = []
    for task in tasks:
        id = task.id if task.name == "send" else task.id - 1
        clocks += task.actor.vector_clock, task.vector_clock, {task.actor.index: id, HOST: id}
    return join_all(clocks)


def predecessors(ids: Sequence[int], vector_clock: VectorClock) -> list[Task]:
    """Stand for the other ranks' tasks, of which the trace needs the ids."""
    return [Task("arrival", COLLECTIVE, call_id=id, vector_clock=vector_clock) for id in ids]
