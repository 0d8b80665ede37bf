"""Collectives whose ranks are all devices of one simulation."""

from collections.abc import Sequence

from ...device.dtypes import Array
from ...device.errors import ArgumentError, Code, NpuError
from ..core.sites import Sites
from ..core.task import Body, Task
from ..host.runtime import Runtime
from .communicator import Communicator, Pair, Participant
from .links import Links
from .rendezvous import Rendezvous
from .values import Call, can_take_part, combine, deliver, flat_copy


class Collective(Rendezvous, Body):
    """One collective, shared by the tasks of all its ranks."""

    marks_known = True

    def __init__(self, runtime: Runtime, title: str, ranks: Sequence[int]) -> None:
        super().__init__(runtime.clock, len(ranks), runtime.slots.setdefault(Links, Links()))
        self.title = title
        self.ranks = ranks
        self.calls: dict[int, Call] = {}
        self.tasks: dict[int, Task] = {}
        self._has_values = runtime.values
        self._results: dict[Task, Array | None] | None = None

    def describe(self, task: Task, sites: Sites) -> str:
        own_rank = next(rank for rank, each in self.tasks.items() if each is task)
        missing = [
            f"rank {rank}{_reason_for_absence(self.tasks.get(rank))}"
            for rank in self.ranks
            if self.tasks.get(rank) not in self.arrived
        ]
        return f"is rank {own_rank} in {self.title}, and needs {', '.join(missing)}"

    def compute(self, task: Task) -> None:
        """The first rank to end computes the values for all."""
        if self._results is None:
            self._results = self._combine()
        deliver(task, self._results.get(task), self._has_values)

    def _combine(self) -> dict[Task, Array | None]:
        for rank, each in self.tasks.items():
            if each.discarded or each.failure or each.error:
                raise NpuError(f"rank {rank} {'was aborted' if each.discarded else 'failed'}")
        calls = [self.calls[rank] for rank in self.ranks]
        tasks = [self.tasks[rank] for rank in self.ranks]
        if not (self._has_values or all(map(can_take_part, tasks))):
            return {}
        results = combine(calls, [flat_copy(task.reads) for task in tasks])
        return dict(zip(tasks, results, strict=True))


def _reason_for_absence(task: Task | None) -> str:
    if task is None:
        return " (which has not called it)"
    return " (which was aborted)" if task.discarded else ""


class LocalCommunicator(Communicator):
    """The inside of a `Group`."""

    def __init__(self, runtime: Runtime, devices: Sequence[int], name: str) -> None:
        super().__init__(runtime, devices, name)
        self._incomplete: dict[tuple[Pair | None, int], Collective] = {}
        """The collectives that some rank has not called yet, by pair and number."""

    def _match(self, participant: Participant, task: Task, number: int) -> None:
        pair, rank, call = participant.pair, participant.rank, participant.call
        if collective := self._incomplete.get((pair, number)):
            self._expect_agreement(collective, participant, task)
        else:
            title = f"{'transfer' if pair else 'collective'} {number} of {self.name!r}"
            collective = Collective(self.runtime, title, pair or range(self.size))
            self._incomplete[pair, number] = collective
        collective.calls[rank] = call
        collective.tasks[rank] = task
        if len(collective.tasks) == len(collective.ranks):
            del self._incomplete[pair, number]
        task.dependency = task.body = collective

    def _expect_agreement(self, collective: Collective, later: Participant, task: Task) -> None:
        rank, first = next(iter(collective.calls.items()))
        if first.signature != later.call.signature:
            theirs = self.runtime.sites.table[collective.tasks[rank].site]
            ours = self.runtime.sites.table[task.site]
            raise ArgumentError(
                f"the ranks disagree on {collective.title}\n"
                f"  rank {rank}  {first.signature}  {theirs.brief}  {theirs.text}\n"
                f"  rank {later.rank}  {later.call.signature}  {ours.brief}  {ours.text}",
                Code.INVALID_PARAM,
            )
