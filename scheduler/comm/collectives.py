"""Matches the collective calls of different ranks with each other, and computes their values."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from ...device.dtypes import Array
from ...device.errors import ArgumentError, Code, NpuError
from ...device.memory import View
from ..core.sites import Sites
from ..core.task import Body, Dependency, Task
from ..host.runtime import Runtime
from .rendezvous import Rendezvous

Combine = Callable[[list[Array]], Sequence[Array]]
"""Maps the inputs of the ranks that have one to the outputs of the ranks that have one."""
Pair = tuple[int, int]
"""The sending and the receiving rank of a point-to-point transfer."""


@dataclass(eq=False)
class Participant(Dependency):
    """One rank's call. A graph may replay it, so it joins a collective each time it is queued."""

    communicator: "Communicator"
    rank: int
    pair: Pair | None
    signature: str
    """What all ranks must agree on: the kind of call, the dtype and the shape."""
    source: View | None
    target: View | None
    combine: Combine

    def queued(self, task: Task) -> None:
        task.dependency = task.body = self.communicator.match(self, task)
        if fuzzer := self.communicator.runtime.fuzzer:
            task.cost = replace(task.cost, ns=fuzzer.latency(task.cost.ns))


class Collective(Rendezvous, Body):
    """One collective, shared by the tasks of all its ranks."""

    def __init__(self, title: str, first: Participant, first_site: int) -> None:
        runtime, devices = first.communicator.runtime, first.communicator.devices
        self.ranks = first.pair or tuple(range(len(devices)))
        senders = self.ranks[:1] if first.pair else self.ranks
        super().__init__(
            runtime.clock, len(self.ranks), [runtime.hardware(devices[rank]) for rank in senders]
        )
        self.title = title
        self.first = first
        self.first_site = first_site
        self.participants: dict[int, Participant] = {}
        self.tasks: dict[int, Task] = {}
        self._needs_values = runtime.values
        self._computed = False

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
        if self._computed:
            return
        for rank, each in self.tasks.items():
            if each.discarded or each.failure or each.error:
                raise NpuError(f"rank {rank} {'was aborted' if each.discarded else 'failed'}")
        if not self._needs_values:
            return
        self._computed = True
        participants = [self.participants[rank] for rank in self.ranks]
        inputs = [each.source.array().copy() for each in participants if each.source]
        targets = [each.target for each in participants if each.target]
        with np.errstate(all="ignore"):
            results = self.first.combine(inputs)
            for target, result in zip(targets, results, strict=False):
                target.array(overwrite=True)[...] = result.reshape(target.layout.shape)


def _reason_for_absence(task: Task | None) -> str:
    if task is None:
        return " (which has not called it)"
    return " (which was aborted)" if task.discarded else ""


class Communicator:
    """The inside of a `Group`. The n-th call of each rank belongs to the n-th collective.

    Point-to-point transfers are counted apart from those, for each pair of ranks.
    """

    def __init__(self, runtime: Runtime, devices: Sequence[int], name: str) -> None:
        self.runtime = runtime
        self.devices = devices
        self._name = name
        self._calls = Counter[tuple[Pair | None, int]]()
        self._incomplete: dict[tuple[Pair | None, int], Collective] = {}
        """The collectives that some rank has not called yet, by pair and number."""

    def match(self, participant: Participant, task: Task) -> Collective:
        """Add a rank's task to its next collective, or raise if the ranks disagree on it."""
        pair, rank = participant.pair, participant.rank
        number = self._calls[pair, rank] + 1
        if not (collective := self._incomplete.get((pair, number))):
            title = f"{'transfer' if pair else 'collective'} {number} of {self._name!r}"
            collective = self._incomplete[pair, number] = Collective(title, participant, task.site)
        if (first := collective.first).signature != participant.signature:
            theirs = self.runtime.sites.table[collective.first_site]
            ours = self.runtime.sites.table[task.site]
            raise ArgumentError(
                f"the ranks disagree on {collective.title}\n"
                f"  rank {first.rank}  {first.signature}  {theirs.brief}  {theirs.text}\n"
                f"  rank {rank}  {participant.signature}  {ours.brief}  {ours.text}",
                Code.INVALID_PARAM,
            )
        self._calls[pair, rank] = number
        collective.participants[rank] = participant
        collective.tasks[rank] = task
        if len(collective.tasks) == len(collective.ranks):
            del self._incomplete[pair, number]
        return collective
