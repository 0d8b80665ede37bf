"""The ranks that others wait for, why they are late, and how to bring them into line."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from ....device.units import show_time
from ....scheduler.trace.intervals import total_ns, union
from ....scheduler.trace.model import Span
from ....scheduler.trace.trace import body_of, header_of
from .causes import Causes
from .edits import Edits, Remedy, scaled_cost
from .meetings import Meeting, absent_wait_ns, transfer_ns
from .reported import totals_by_rank
from .spans import at_location, name_ranks
from .windows import Window

_LEAST_SHARE = 0.02
"""A rank is named only if others waited for it for this share of the time."""
_LEAST_EXCESS = 0.1
"""A cause is given only if it accounts for this share of the time that others waited."""
_NOTICEABLE = 1.05
_SEND_OR_RECEIVE = re.compile(r"(hcom_)?(send|recv|receive|batchSendRecv)")
_WHY = {
    "compute": "more compute: it computes for {}, and the others for {}",
    "host": "a late host: its device has nothing to run for {}, and the others' for {}",
    "link": "a slow link: its transfers take {}, and at the others' bandwidth would take {}",
}


class Straggler(Struct, frozen=True):
    """A rank that the others wait for.

    Attributes:
        rank: The rank.
        waited_for_ns: The time in which most other ranks of a collective had arrived, and it had
            not.
        cause: "compute", "host", "link" or "unknown".
        why: The cause in words, with its figures.
    """

    rank: int
    waited_for_ns: int
    cause: str
    why: str


class Ranks:
    """Compares the ranks of a job inside a window."""

    def __init__(self, causes: Causes, window: Window, meetings: list[Meeting]) -> None:
        self._causes = causes
        self._window = window
        self._meetings = meetings
        self._tasks = defaultdict[int, list[Span]](list)
        for span in body_of(window.trace).spans if meetings else ():
            if span.kind in ("kernel", "copy", "fill", "collective") and not causes.is_part(span):
                self._tasks[self._rank(span)].append(span)
        self._late_for_groups: set[int] = set()
        """The ranks that are late for anything but a send or a receive."""
        late = self._lateness()
        self._punctual = [rank for rank in self._tasks if rank not in late]
        self.stragglers = [*self._with_causes(late), *self._absent()]
        self.stragglers.sort(key=lambda each: (-each.waited_for_ns, each.rank))

    def _rank(self, span: Span) -> int:
        return self._causes.trace.lanes[span.lane].device or 0

    def _time_in(self, intervals: Iterable[tuple[Span, int, int]]) -> int:
        first, last = self._window.start_ns, self._window.end_ns
        cut = (replace(s, start_ns=max(a, first), end_ns=min(b, last)) for s, a, b in intervals)
        return total_ns(union(cut))

    def _is_long(self, ns: int) -> bool:
        return ns > _LEAST_SHARE * self._window.duration_ns

    def _lateness(self) -> dict[int, int]:
        """A rank that waits for others longer than they wait for it only passes a delay on.

        Nor does a late rank hold anything up if all then wait for one that is not in the profile.
        """
        late = defaultdict[int, list[tuple[Span, int, int]]](list)
        waiting = defaultdict[int, list[tuple[Span, int, int]]](list)
        for members in self._meetings:
            if len(members) > 1 and not any(map(absent_wait_ns, members)):
                arrivals = [each.start_ns for each in members]
                usual_ns, last_ns = statistics.median_low(arrivals), max(arrivals)
                for each in members:
                    late[self._rank(each)].append((each, usual_ns, each.start_ns))
                    if each.start_ns > usual_ns and not _SEND_OR_RECEIVE.match(each.name):
                        self._late_for_groups.add(self._rank(each))
                    waiting[self._rank(each)].append((each, each.start_ns, last_ns))
        times = {rank: self._time_in(own) for rank, own in late.items()}
        return {
            rank: ns
            for rank, ns in times.items()
            if rank in self._tasks and self._is_long(ns) and ns > self._time_in(waiting[rank])
        }

    def _with_causes(self, late: dict[int, int]) -> Iterator[Straggler]:
        if not late:
            return
        reported = totals_by_rank(header_of(self._window.trace).steps)
        times = {rank: self._times(rank, reported.get(rank)) for rank in self._tasks}
        for rank, ns in late.items():
            usual = {
                cause: statistics.median_low(others)
                for cause in times[rank]
                if (others := [times[r][cause] for r in self._punctual if cause in times[r]])
            }
            usual["link"] = self._usual_transfers_ns(rank)
            excess = {cause: times[rank][cause] - usual[cause] for cause in usual}
            cause = max(excess, key=excess.__getitem__, default="")
            if excess.get(cause, 0) > _LEAST_EXCESS * ns:
                why = _WHY[cause].format(show_time(times[rank][cause]), show_time(usual[cause]))
                yield Straggler(rank, ns, cause, why)
            elif rank in self._late_for_groups:  # In a pipeline, each stage waits for the last.
                yield Straggler(rank, ns, "unknown", "no cause stands out in the trace")

    def _usual_transfers_ns(self, rank: int) -> int:
        """Return how long a rank's transfers would take at the others' time for each byte."""

        def sums(rank: int) -> tuple[int, int]:
            own = [each for each in self._tasks[rank] if each.kind == "collective"]
            size = sum(each.cost.copied_bytes for each in own if each.cost)
            return sum(map(transfer_ns, own)), size or len(own)

        own_ns, own_size = sums(rank)
        rates = [ns / size for ns, size in map(sums, self._punctual) if size]
        return round(own_size * statistics.median_low(rates)) if rates else own_ns

    def _times(self, rank: int, reported: dict[str, int] | None) -> dict[str, int]:
        """Return the time that a rank spends on each cause, as far as the trace has it."""
        tasks = self._tasks[rank]
        times = {"link": sum(transfer_ns(each) for each in tasks if each.kind == "collective")}
        work = [each for each in tasks if each.kind != "collective"]
        if work or not self._causes.imported:
            times["compute"] = total_ns(union(work))
            ends = (each.end_ns for each in tasks if each.kind == "collective")
            last_ns = max(ends, default=self._window.end_ns)
            until_last = (each for each in tasks if each.start_ns < last_ns)
            times["host"] = max(last_ns - self._window.start_ns - total_ns(union(until_last)), 0)
        elif reported:
            times |= {"compute": reported["Computing"], "host": reported["Free"]}
        return times

    def _absent(self) -> Iterator[Straggler]:
        waits = defaultdict[int, list[tuple[Span, int, int]]](list)
        for span in (each for members in self._meetings for each in members):
            if span.vendor and span.vendor.absent_rank is not None:
                start_ns = self._causes.work_start_ns(span)
                wait = span, start_ns, start_ns + absent_wait_ns(span)
                waits[span.vendor.absent_rank].append(wait)
        for rank, own in waits.items():
            if rank not in self._tasks and self._is_long(ns := self._time_in(own)):
                yield Straggler(rank, ns, "unknown", "it is not in the profile, so add its files")

    def remedies(self) -> Iterator[Remedy]:
        """Ranks that are late for one cause are repaired together, or the others would hide it."""
        if ranks := [each.rank for each in self.stragglers if each.cause == "compute"]:
            yield self._even_compute(sorted(ranks))
        if ranks := [each.rank for each in self.stragglers if each.cause == "host"]:
            yield self._even_host(sorted(ranks))
        waited = [span for members in self._meetings for span in members if absent_wait_ns(span)]
        if waited:
            costs = {s.id: replace(s.cost, ns=transfer_ns(s)) for s in waited if s.cost}
            named = sorted(each.rank for each in self.stragglers if each.rank not in self._tasks)
            late = name_ranks(named) if named else "ranks that are not in the profile"
            yield Remedy(f"Stop the collectives from waiting for {late}", Edits(costs), True)

    def _even_compute(self, ranks: list[int]) -> Remedy:
        work = {
            rank: [each for each in tasks if each.kind != "collective"]
            for rank, tasks in self._tasks.items()
        }
        what = f"Bring the compute of {name_ranks(ranks)} down to that of the others"
        others = [work[rank] for rank in self._punctual if work[rank]]
        if not all(work[rank] for rank in ranks) or (self._causes.imported and not others):
            return Remedy(f"{what}, as by moving layers. The profile lacks the kernels", Edits())
        edits = Edits()
        for rank in ranks:
            factors = _factors(work[rank], others, lambda span: span.cost.ns if span.cost else 0)
            for span in work[rank]:
                if span.cost and span.name in factors:
                    edits.costs[span.id] = scaled_cost(span.cost, factors[span.name])
        # If a rank runs other kernels than the rest, its extra work has to go somewhere else.
        usual = [Counter(each.name for each in tasks) for tasks in others]
        has_extra = any(Counter(each.name for each in work[rank]) not in usual for rank in ranks)
        return Remedy(what, edits, at_most=has_extra)

    def _even_host(self, ranks: list[int]) -> Remedy:
        calls = self._calls_by_rank()
        what = f"Make the host of {name_ranks(ranks)} as fast as the others'"
        others = [calls[rank] for rank in self._punctual if calls[rank]]
        is_known = others and all(calls[rank] for rank in ranks)
        if not self._causes.imported and (
            not is_known or self._share_a_loop(calls[ranks[0]], others[0])
        ):
            return Remedy("One host launches for the ranks in turn: give each its own", Edits())
        if not is_known:
            return Remedy(f"{what}. The profile lacks the calls of each rank's host", Edits())
        edits = Edits()
        for rank in ranks:
            factors = _factors(calls[rank], others, lambda span: span.duration_ns)
            for span in calls[rank]:
                if span.kind == "host" and span.name in factors:
                    edits.host_ns[span.id] = round(span.duration_ns * factors[span.name])
            sleeps, *usual = (
                [s for s in own if s.cause == "timer"] for own in (calls[rank], *others)
            )
            if sleeps and _factors(sleeps, usual, lambda span: span.duration_ns):
                longest = max(sleeps, key=lambda span: span.duration_ns)
                what += f": it sleeps{at_location(self._causes.trace, longest)}"
                if any(usual):  # A what-if can leave a sleep out, but cannot shorten it.
                    return Remedy(what, Edits())
                edits.dropped |= {span.id for span in sleeps}
            if self._causes.imported:
                factors = _factors(calls[rank], others, self._causes.graph.gap_before)
                edits.gap_factors |= {
                    s.id: factors[s.name] for s in calls[rank] if s.name in factors
                }
        return Remedy(what, edits)

    def _share_a_loop(self, calls: list[Span], other_calls: list[Span]) -> bool:
        one, other = (self._causes.trace.lanes[own[-1].lane] for own in (calls, other_calls))
        return one.on_loop and other.on_loop and one.loop == other.loop

    def _calls_by_rank(self) -> defaultdict[int, list[Span]]:
        causes = self._causes
        calls = defaultdict[int, list[Span]](list)
        for lane, ranks in ranks_of_host_lanes(causes).items():
            if len(ranks) == 1:
                calls[min(ranks)] += (step.span for step in causes.strands[lane])
        return calls


def ranks_of_host_lanes(causes: Causes) -> dict[int, set[int]]:
    """Return the ranks that each lane of the host works for.

    A lane that launches nothing works for the same ranks as the others of its process or loop.
    """
    lanes = causes.trace.lanes
    launched = defaultdict[int, set[int]](set)
    for number, tasks in causes.tasks.items():
        for task in tasks:
            if step := causes.steps.get(task.parent or 0):
                launched[step.span.lane].add(lanes[number].device or 0)

    def process(lane: int) -> object:
        return lanes[lane].name.partition(" (rank ")[2] or lanes[lane].loop

    of_process = defaultdict[object, set[int]](set)
    for lane, ranks in launched.items():
        of_process[process(lane)] |= ranks
    return {lane: launched.get(lane) or of_process[process(lane)] for lane in causes.strands}


def _factors(
    own: list[Span], others: list[list[Span]], time_of: Callable[[Span], int]
) -> dict[str, float]:
    """Return the factor that brings each name's total down to what is usual on other ranks."""

    def totals(spans: list[Span]) -> Counter[str]:
        sums = Counter[str]()
        for span in spans:
            sums[span.name] += time_of(span)
        return sums

    usual = [totals(spans) for spans in others] or [Counter()]
    return {
        name: usual_ns / ns
        for name, ns in totals(own).items()
        if ns > _NOTICEABLE * (usual_ns := statistics.median_low(each[name] for each in usual))
    }
