"""The coordinator's record of a meeting, and of a rank."""

import math
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..comm.values import combine
from ..core.vector_clock import join_all
from .messages import Arrival, Ask, End, Stuck, Values, Venue


@dataclass(eq=False)
class Meeting:
    venue: Venue
    arrivals: dict[int, Arrival] = field(default_factory=dict)
    ready_ns: int = 0
    """When the latest rank so far arrived."""
    duration_ns: int = 1
    holds_links: bool = False
    disagreement: str = ""
    """Once all ranks are here: how their calls differ, if they do. It then never ends."""

    def add(self, rank: int, arrival: Arrival) -> None:
        self.arrivals[rank] = arrival
        self.ready_ns = max(self.ready_ns, arrival.ns)
        self.duration_ns = max(self.duration_ns, arrival.duration_ns)
        self.holds_links |= bool(arrival.links)
        if len({each.call.signature for each in self.arrivals.values()}) > 1:
            self.disagreement = f"the ranks disagree on {self.venue.title}"
        elif self.is_complete:
            self.disagreement = self._uneven_sizes_differ()

    @property
    def is_complete(self) -> bool:
        return len(self.arrivals) == len(self.venue.ranks)

    @property
    def missing(self) -> list[int]:
        return [rank for rank in self.venue.ranks if rank not in self.arrivals]

    def earliest_start(self, floors: dict[int, float]) -> float:
        """`floors` has the earliest time at which each rank could still arrive anywhere."""
        if self.disagreement:
            return math.inf
        return max([self.ready_ns, *(floors[rank] for rank in self.missing)])

    def ends(self, start_ns: int) -> dict[int, End]:
        """Work out each rank's result."""
        ranks = self.venue.ranks
        arrivals = [self.arrivals[rank] for rank in ranks]
        vector_clock = join_all(each.vector_clock for each in arrivals)
        last = max(arrivals, key=lambda each: each.ns)
        ends = {}
        for rank, own, values in zip(ranks, arrivals, _results(arrivals), strict=True):
            others = [each for each in arrivals if each is not own] if own is last else [last]
            after = tuple([each.span for each in others])
            end_ns = start_ns + self.duration_ns
            ends[rank] = End(self.venue.key, end_ns, self.duration_ns, after, vector_clock, values)
        return ends

    def _uneven_sizes_differ(self) -> str:
        ranks = self.venue.ranks
        calls = [self.arrivals[rank].call for rank in ranks]
        if any(len(call.receives) != len(ranks) for call in calls):
            return ""
        for source, sender in enumerate(calls):
            for target, receiver in enumerate(calls):
                if (sent := sender.sends[target]) != (expected := receiver.receives[source]):
                    return (
                        f"the ranks disagree on {self.venue.title}: rank {ranks[source]} sends "
                        f"{sent} elements to rank {ranks[target]}, which expects {expected}"
                    )
        return ""


def _results(arrivals: list[Arrival]) -> list[Values | None]:
    dtype = next((each.values.dtype for each in arrivals if each.values), None)
    first = arrivals[0]
    size = first.place[1]
    is_guess = len(arrivals) < size and (first.call.sends or first.call.kind == "send")
    if dtype is None or is_guess or not all(each.is_known for each in arrivals):
        return [None] * len(arrivals)
    # A rank that does not run sends what the first one does, unless only a root sends.
    stand_in = replace(first, values=None) if first.call.kind in ("broadcast", "scatter") else first
    by_place = {each.place[0]: each for each in arrivals}
    everyone = (
        arrivals if len(arrivals) == size else [by_place.get(n, stand_in) for n in range(size)]
    )
    inputs = [each.values.array() if each.values else None for each in everyone]
    results = combine([each.call for each in everyone], inputs)
    return [
        None if each.call.kind == "send" else Values.of(results[each.place[0]], dtype)
        for each in arrivals
    ]


@dataclass
class RankState:
    ns: int = 0
    """The latest time that the rank has reported."""
    ask: Ask | None = None
    """Its latest question, until it moves on."""
    stuck: Stuck | None = None
    meetings: dict[Meeting, None] = field(default_factory=dict)
    """The meetings that it has arrived at, and whose ends are not known yet."""
    ends: list[End] = field(default_factory=list)
    """The ends that it has not been told of yet."""
    is_waiting: bool = False
    """Whether it needs an answer."""
    left: str = ""
    """How it left the job, if it has."""

    @property
    def is_idle(self) -> bool:
        return bool(self.ask and self.ask.is_idle)

    @property
    def next_ns(self) -> float:
        """When the rank next does something, going by the ends that are known."""
        if self.left:
            return math.inf
        if self.ask is None:
            return self.ns
        own_ns = math.inf if self.ask.next_ns is None else self.ask.next_ns
        return min([own_ns, *(end.ns for end in self.ends)])

    def go_on(self, horizon_ns: int) -> None:
        """The rank has got its answer. It does nothing before its next event or its horizon."""
        if not self.is_idle:
            self.ns = max(self.ns, int(min(self.next_ns, horizon_ns)))
            self.ask = None
        self.ends = []
