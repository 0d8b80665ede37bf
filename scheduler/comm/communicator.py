"""A communicator makes the tasks of its ranks, and says which of them belong together."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ...device.memory import View
from ...device.network import Network
from ..core.task import COLLECTIVE, Dependency, Task
from ..host.runtime import Runtime
from .values import Call

Pair = tuple[int, int]
"""The sending and the receiving rank of a point-to-point transfer."""


@dataclass(eq=False)
class Participant(Dependency):
    """One rank's call. A graph may replay it, so it joins a collective each time it is queued."""

    communicator: "Communicator"
    rank: int
    pair: Pair | None
    call: Call

    def queued(self, task: Task) -> None:
        self.communicator.add(self, task)


class Communicator:
    """The n-th call of each rank belongs to the n-th collective.

    Point-to-point transfers are counted apart from those, for each pair of ranks. A subclass knows
    where the other ranks are: in this simulation, or in other processes.
    """

    def __init__(self, runtime: Runtime, cards: Sequence[int], name: str) -> None:
        self.runtime = runtime
        self.name = name
        self.size = len(cards)
        self._network = Network(runtime.chip, cards)
        self._calls = Counter[tuple[Pair | None, int]]()

    def task(
        self, rank: int, call: Call, sources: Sequence[View], targets: Sequence[View], peer: int = 0
    ) -> Task:
        """Make one rank's task. `peer` is the other end of a send or a receive."""
        network, kind = self._network, call.kind
        nbytes = max(sum(view.nbytes for view in views) for views in (sources, targets))
        pair = None
        if kind in ("send", "recv"):
            pair = (rank, peer) if kind == "send" else (peer, rank)
            cost = network.transfer(kind, rank, peer, nbytes)
        elif call.receives:
            item_bytes = sources[0].dtype.stored_bytes
            sizes = [max(both) * item_bytes for both in zip(call.sends, call.receives, strict=True)]
            cost = network.uneven_exchange(rank, sizes)
        elif kind in ("gather", "scatter") and rank != call.root:
            cost = network.collective(kind, rank, nbytes * self.size)
        else:
            cost = network.collective(kind, rank, nbytes)
        participant = Participant(self, rank, pair, call)
        return Task(kind, COLLECTIVE, cost, tuple(sources), tuple(targets), dependency=participant)

    def add(self, participant: Participant, task: Task) -> None:
        """A rank's task is joining a queue. Make it part of the rank's next collective."""
        counter = participant.pair, participant.rank
        self._match(participant, task, self._calls[counter] + 1)
        self._calls[counter] += 1
        if fuzzer := self.runtime.fuzzer:
            task.cost = replace(task.cost, ns=fuzzer.latency(task.cost.ns))

    def _match(self, participant: Participant, task: Task, number: int) -> None:
        """Give the task the dependency and the body of its collective, or raise."""
        raise NotImplementedError
