"""Finds a program's races by brute force: reachability in a graph, and sets of elements.

The rules are those of docs/checking.md and docs/runtime.md. This module imports nothing of npuloop,
and has no vector clocks, so that it cannot share a mistake with the checker.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

HOST = "host"
ONE_HOST = "one host"
"""The feature of the edges that exist only if all the callers of a rank count as one actor."""


class Access(NamedTuple):
    tensor: str
    elements: frozenset[int]
    writes: bool


class Race(NamedTuple):
    kind: str
    first_line: int
    second_line: int


@dataclass(eq=False)
class Step:
    """One thing that a stream or the host does: a node of the happens-before graph."""

    line: int
    accesses: tuple[Access, ...]
    on_host: bool
    feature: str | None
    """The feature of the runtime that made this step, if it is not a plain task."""
    edges: list[tuple["Step", str | None]] = field(default_factory=list)
    """The steps that come just before this one, each with the feature that gives that order."""

    def follow(self, earlier, feature=None):
        """Add an edge. The earlier step may be on a later line, as the record of a notify may."""
        if earlier:
            self.edges.append((earlier, feature))

    def past(self, *without):
        """This step and all that happen before it, leaving out the edges of some features."""
        found, unvisited = {self}, [self]
        while unvisited:
            for earlier, feature in unvisited.pop().edges:
                if earlier not in found and feature not in without:
                    found.add(earlier)
                    unvisited.append(earlier)
        return found


class Oracle:
    """The happens-before graph of one program.

    An actor is whatever does its steps in order: a stream, a fork of one replay, or a caller on the
    host. A program with one caller leaves `caller` as `HOST`. For several, see `CallersOracle`.
    """

    def __init__(self):
        self.steps = []
        self.latest = {}
        """Each actor's latest step."""
        self.pooled = {}
        """For each tensor of a pool, in the order of allocation: the steps that hold its block."""

    def on_host(self, line, accesses=(), caller=HOST):
        """Add a step that the caller does itself."""
        return self._add(caller, Step(line, tuple(accesses), True, None))

    def queue(self, stream, line, accesses=(), feature=None, caller=HOST):
        """Add a task. It follows its stream's earlier tasks, and all that the caller has done."""
        step = self._add(stream, Step(line, tuple(accesses), False, feature))
        step.follow(self.latest.get(caller))
        return step

    def _add(self, actor, step):
        step.follow(self.latest.get(actor))
        self.latest[actor] = step
        self.steps.append(step)
        return step

    def past_of(self, actor):
        """All that must be done before the actor's work so far is done."""
        return self.latest[actor].past() if actor in self.latest else set()

    def allocate(self, tensor):
        self.pooled[tensor] = []

    def release(self, tensor, recorded_streams):
        """A pool may reuse the block only once the recorded streams have done their work so far."""
        self.pooled[tensor] = [self.latest[s] for s in recorded_streams if s in self.latest]

    def unordered_pairs(self, addresses, without=""):
        """The pairs of steps that touch one element with no order, where at least one writes.

        Which block a pool hands out depends on timing, so `addresses` says where a run put each
        pooled tensor. `without` names a feature whose order is ignored, to see if it mattered.
        """
        steps = [step for step in self.steps if step.accesses]
        past = {step: step.past(without) for step in steps}
        return [
            (one, other)
            for one, other in itertools.combinations(steps, 2)
            if one not in past[other]
            and other not in past[one]
            and any(
                self._conflict(one, earlier, later, addresses, without)
                for earlier, later in itertools.product(one.accesses, other.accesses)
            )
        ]

    def _conflict(self, step, earlier, later, addresses, without):
        if not (earlier.writes or later.writes) or not earlier.elements & later.elements:
            return False
        if earlier.tensor == later.tensor:
            return True
        if not share_a_block(earlier.tensor, later.tensor, addresses):
            return False
        if without == "record_stream":
            return True
        finished_at_each_reuse = self._finished_at_reuses(earlier.tensor, addresses, without)
        return not any(
            step in finished
            for tensor, finished in finished_at_each_reuse
            if self._number(tensor) <= self._number(later.tensor)
        )

    def _number(self, tensor):
        return list(self.pooled).index(tensor)

    def _finished_at_reuses(self, tensor, addresses, without=""):
        """Each later tensor in the same block, with the steps that the pool waited for."""
        tensors = list(self.pooled)[self._number(tensor) :]
        in_block = [each for each in tensors if share_a_block(each, tensor, addresses)]
        for old, new in itertools.pairwise(in_block):
            yield new, set().union(*(holder.past(without) for holder in self.pooled[old]))

    def races(self, addresses):
        """The races that the checker must report: one for each kind and pair of lines."""
        return {race_between(*pair) for pair in self.unordered_pairs(addresses)}


class CallersOracle(Oracle):
    """The graph of one run of a program with several callers, which are host tasks or threads.

    Timing decides the order of the callers' lines, so the run adds each step as it happens.
    """

    def __init__(self, ranks):
        super().__init__()
        self._ranks = ranks
        """The rank of each caller."""
        self.named = {}
        """The steps that a later line will follow, such as the records of events."""
        self._latest_of_rank = {}
        self._given = defaultdict(list)
        """For each queue, lock and so on: the steps that gave through it, each with its item."""
        self._given_at_start = {}
        """For each caller: how many steps had given through the object when it began to take."""

    def on_host(self, line, accesses=(), caller=HOST):
        step, rank = super().on_host(line, accesses, caller), self._ranks[caller]
        step.follow(self._latest_of_rank.get(rank), ONE_HOST)
        self._latest_of_rank[rank] = step
        return step

    def queue(self, stream, line, accesses=(), feature=None, caller=HOST):
        self.on_host(line, caller=caller)
        return super().queue(stream, line, accesses, feature, caller)

    def give(self, line, caller, through, item=None):
        self._given[through].append((self.on_host(line, caller=caller), item))

    def begin_to_take(self, caller, through):
        self._given_at_start[caller] = len(self._given[through])

    def take(self, line, caller, through, kind, item=None):
        """Order the caller after the put of its item. With no item, all who gave so far count."""
        step = self.on_host(line, caller=caller)
        for number, (giver, its_item) in enumerate(self._given[through]):
            if its_item == item:
                suspended = number >= self._given_at_start[caller]
                step.follow(giver, (kind, suspended))

    def handovers(self):
        """The kind of each hand-over that was made, and whether its taker had to suspend."""
        features = {feature for step in self.steps for _, feature in step.edges}
        return {feature for feature in features if isinstance(feature, tuple)}

    def verdicts(self, *without):
        """The findings that the checker must make, if the order of some features is ignored.

        The lines of an error are sorted. Those of a hidden race are in the order of the accesses.
        """
        steps = [step for step in self.steps if step.accesses]
        as_one_host = {step: step.past(*without) for step in steps}
        as_callers = {step: step.past(ONE_HOST, *without) for step in steps}
        found = set()
        for one, other in itertools.combinations(steps, 2):
            pairs = itertools.product(one.accesses, other.accesses)
            # An access by the host is over when its line is, so all later lines come after it.
            if one.on_host or not any(self._conflict(one, *pair, {}, "") for pair in pairs):
                continue
            first, second = (other, one) if other in as_one_host[one] else (one, other)
            if first not in as_one_host[second]:
                race = race_between(first, second)
                is_free = second.feature == "free"
                found.add(race._replace(kind="use-after-free") if is_free else race)
            elif first not in as_callers[second]:
                found.add(Race("hidden-race", first.line, second.line))
        return found

    def bystanders(self, race):
        """The lines of the host's waits that lie between the two accesses of a hidden race."""
        accesses = {step.line: step for step in self.steps if step.accesses}
        first, second = accesses[race.first_line], accesses[race.second_line]
        waits = (step for step in second.past() if step.feature == "wait")
        return {wait.line for wait in waits if first in wait.past()}


def share_a_block(tensor, other, addresses):
    return tensor in addresses and addresses[tensor] == addresses.get(other)


def race_between(one, other):
    kind = "host-race" if one.on_host or other.on_host else "race"
    return Race(kind, *sorted((one.line, other.line)))
