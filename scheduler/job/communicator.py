"""A communicator whose other ranks are in other processes."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..comm.communicator import Communicator, Participant
from ..comm.rendezvous import clock_of_arrivals, predecessors
from ..comm.values import Call, can_take_part, deliver, flat_copy
from ..core.clock import Action, Steps
from ..core.sites import Sites
from ..core.task import Body, Dependency, Task
from ..core.vector_clock import join
from .messages import Arrival, End, Values, Venue
from .rank import Rank


class JobCommunicator(Communicator):
    """`members` are ranks of the job. `key` names the communicator in every process."""

    def __init__(self, rank: Rank, members: Sequence[int], key: str, name: str) -> None:
        job, server_cards = rank.job, rank.runtime.chip.server_cards
        super().__init__(rank.runtime, [job.card_of(each, server_cards) for each in members], name)
        self.members = members
        self._rank = rank
        self.key = key
        self._running = frozenset(job.ranks)
        self._running_members = tuple([each for each in members if each in self._running])

    def venue(self, kind: str, number: int, pair: Sequence[int] | None = None) -> Venue:
        """Name the meeting of all members, or of a pair of them."""
        ranks, title = self._running_members, f"{kind} {number}"
        if pair:
            source, target = (self.members[each] for each in pair)
            ranks = tuple([each for each in (source, target) if each in self._running])
            title += f" from rank {source} to rank {target}"
        return Venue(f"{title} of {self.key}", f"{title} of {self.name}", ranks)

    def _match(self, participant: Participant, task: Task, number: int) -> None:
        self._rank.expect_member(task.name)
        kind = "transfer" if participant.pair else "collective"
        venue = self.venue(kind, number, participant.pair)
        if pair := participant.pair:
            place = pair.index(participant.rank) if pair[0] != pair[1] else 0, 2
        else:
            place = participant.rank, self.size
        task.dependency = task.body = _Part(self._rank, venue, participant.call, place)


class _Part(Dependency, Body):
    """One rank's part of a collective. Its input is read when it arrives."""

    decides_duration = marks_known = True

    def __init__(self, rank: Rank, venue: Venue, call: Call, place: tuple[int, int]) -> None:
        self._rank = rank
        self._venue = venue
        self._call = call
        self._place = place
        self._end: End

    def wait(self, task: Task) -> Steps[Sequence[Task]]:
        rank, runtime = self._rank, self._rank.runtime
        own_clock = clock_of_arrivals([task])
        values, is_known = None, runtime.values or can_take_part(task)
        if is_known and task.reads:
            values = Values.of(flat_copy(task.reads), task.reads[0].dtype)
        arrival = Arrival(
            self._venue, self._call, runtime.clock.now, max(task.cost.ns, 1),
            rank.span_number(task.id), f"stream {task.actor.name!r}",
            runtime.sites.table[task.site], task.cost.links, rank.exported(own_clock), values,
            is_known, self._place,
        )  # fmt: skip

        def arrive(resume: Action) -> None:
            def on_end(end: End) -> None:
                self._end = end
                resume()

            rank.arrive(arrival, on_end)

        yield arrive
        self.spent_ns = self._end.duration_ns
        task.cost = replace(task.cost, ns=self.spent_ns)
        return predecessors(self._end.after, join(own_clock, rank.imported(self._end.vector_clock)))

    def describe(self, task: Task, sites: Sites) -> str:
        return f"is in {self._venue.title}"

    def compute(self, task: Task) -> None:
        values = self._end.values
        deliver(task, values.array() if values else None, self._rank.runtime.values)
