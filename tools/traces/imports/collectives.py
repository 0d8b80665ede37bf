"""Joins a collective with its parts on one rank, and with the same collective on other ranks."""

import bisect
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any, NamedTuple, cast

from ....scheduler.trace.intervals import total_ns, union
from .capture import Capture, Slice

_NAME = re.compile(r"hcom_([A-Za-z]\w*?)_+(\d+)_(\d+)(?:_\d+)?$")
"""The vendor names a collective by its kind, the end of its group's id, and its number there."""
_ROUNDING_NS = 1000
_MAX_AT_ONCE = 16
"""How many earlier collectives are searched for the one that a part belongs to."""
_NO_RANK = 2**32 - 1
_LEAST_CLOCK_ERROR_NS = 100_000


class PlaneStep(NamedTuple):
    """One step of a collective on one of its planes. The ranks are numbered by the group."""

    name: str
    start_ns: int
    end_ns: int
    rank: int
    peer: int
    is_rdma: bool


def group_of(collective: Slice) -> str:
    """Return the collective's group, as well as its files tell."""
    found = _NAME.match(collective.name)
    return collective.group or (found[2] if found else "")


def _enclosing(collectives: list[Slice], start_ns: int, end_ns: int) -> list[Slice]:
    """Return the collectives that cover an interval, the latest first. The list is sorted."""
    at = bisect.bisect_right(collectives, start_ns + _ROUNDING_NS, key=attrgetter("start_ns"))
    recent = reversed(collectives[max(at - _MAX_AT_ONCE, 0) : at])
    return [each for each in recent if end_ns <= each.end_ns + _ROUNDING_NS]


def describe_from_planes(capture: Capture, steps: Iterable[PlaneStep]) -> None:
    """Find how long each collective moved data, and for which rank it waited longest.

    Nothing is said of one that overlaps another, since their steps cannot be told apart, or of one
    that uses RDMA, whose transfers show as waits.
    """
    collectives = sorted(capture.collectives, key=attrgetter("start_ns"))
    steps_of = defaultdict[Slice, list[PlaneStep]](list)
    unclear: set[Slice] = set()
    for step in steps:
        around = _enclosing(collectives, step.start_ns, step.end_ns)
        if around:
            steps_of[around[0]].append(step)
        if step.is_rdma or (len(around) > 1 and step.end_ns - step.start_ns > 2 * _ROUNDING_NS):
            unclear.update(around)
    for collective, own in steps_of.items():
        waits = [step for step in own if "wait" in step.name.lower()]
        moves = [step for step in own if re.match("memcpy|reduce", step.name, re.I)]
        if (
            waits
            and collective not in unclear
            and any(s.peer not in (s.rank, _NO_RANK) for s in moves)
        ):
            longest = max(waits, key=lambda step: step.end_ns - step.start_ns)
            collective.transfer_ns = total_ns(union(cast(Any, moves)))
            collective.awaited_rank = longest.peer if 0 <= longest.peer < 2**20 else None
            capture.rank_in_group[group_of(collective)] = longest.rank


def attach_parts(tasks: list[Slice]) -> None:
    """Give each collective of one device the tasks on streams that carry it out.

    The collective has a lane of its own, but it takes its parts' place in their stream's order.
    """
    collectives = [each for each in tasks if each.kind == "collective"]
    if not collectives:
        return
    for task in tasks:
        if task.kind == "step" or (task.kind == "wait" and task.name.upper().startswith("NOTIFY")):
            around = _enclosing(collectives, task.start_ns, task.end_ns)
            connected = (each for each in around if each.connection == task.connection)
            task.collective = next(connected, around[0] if around else None)
    carried = {(task.lane, task.collective) for task in tasks if task.collective}
    previous: dict[object, Slice] = {}
    for task in tasks:
        if task.kind == "copy":  # An older profile shows some parts as plain copies.
            around = _enclosing(collectives, task.start_ns, task.end_ns)
            task.collective = next((each for each in around if (task.lane, each) in carried), None)
        before = previous.get(task.lane)
        if (whole := task.collective) and before is not whole:
            if before and before.end_ns <= whole.start_ns and before not in whole.after:
                whole.after += (before,)
        elif not whole and before and before.lane != task.lane and before.end_ns <= task.start_ns:
            task.after += (before,)
        previous[task.lane] = whole or task


def _by_key(ranks: Mapping[int, Capture]) -> Iterable[list[tuple[int, Slice]]]:
    """Sort the ranks' collectives into lists. Two can be the same only if they share a list."""
    all_name_groups = all(each.group for capture in ranks.values() for each in capture.collectives)
    lists = defaultdict(list)
    for rank, capture in ranks.items():
        for each in capture.collectives:
            key: tuple[str, ...] = (each.group, each.type or each.name)
            if found := _NAME.match(each.name):
                kind = "send" if found[1] == "receive" else found[1]
                key = (each.group if all_name_groups else found[2], kind, found[3])
            lists[key].append((rank, each))
    return lists.values()


def clock_errors(ranks: Mapping[int, Capture]) -> dict[int, int]:
    """Return how far ahead each rank's clock is, where that is clear from the collectives.

    A collective ends on all its ranks at nearly one time. Servers' clocks can differ by far more.
    """
    differences = defaultdict[int, defaultdict[int, list[int]]](lambda: defaultdict(list))
    for found in _by_key(ranks):
        ends = defaultdict(list)
        for rank, each in found:
            ends[rank].append(each.end_ns)
        first, *others = ends
        for rank in others:
            if len(ends[rank]) == len(ends[first]):
                apart = [
                    b - a for a, b in zip(sorted(ends[first]), sorted(ends[rank]), strict=True)
                ]
                differences[first][rank] += apart
                differences[rank][first] += (-ns for ns in apart)
    errors: dict[int, int] = {}
    for start in ranks:
        reached = [] if start in errors else [start]
        errors.setdefault(start, 0)
        for known in reached:
            for rank, apart in differences[known].items():
                if rank not in errors:
                    errors[rank] = errors[known] + _clear_offset(apart)
                    reached.append(rank)
    return {rank: ns for rank, ns in errors.items() if ns}


def _clear_offset(differences: list[int]) -> int:
    median = statistics.median_low(differences)
    spread = statistics.median(abs(ns - median) for ns in differences)
    is_clear = len(differences) > 2 and abs(median) > max(_LEAST_CLOCK_ERROR_NS, 10 * spread)
    return median if is_clear else 0


def match_ranks(ranks: Mapping[int, Capture]) -> dict[str, set[int]]:
    """Link the slices that are one collective. Return the ranks that each group was seen to have.

    As in a simulated trace, the last rank to arrive names all the others, and they name only it.
    """
    members = defaultdict[str, set[int]](set)
    for found in _by_key(ranks):
        for together in _running_together(found):
            last = max(together.values(), key=attrgetter("start_ns"))
            others = [each for each in together.values() if each is not last]
            last.peer_ids = tuple(each.id for each in others)
            for each in others:
                each.peer_ids = (last.id,)
            for rank, each in together.items():
                members[group_of(each)].add(rank)
                each.arrived_ns = min(last.start_ns, each.end_ns)
                each.inferred |= bool(others) and not group_of(each)
            _share_what_is_known(list(together.values()))
    return members


def _running_together(found: list[tuple[int, Slice]]) -> Iterator[dict[int, Slice]]:
    """Yield each set of slices, one of a rank, that had all started before any of them ended."""
    together: dict[int, Slice] = {}
    first_end_ns = 0
    # Where the name says which collective it is, a small error of a clock can be allowed for.
    is_unique = len(found) == len({rank for rank, _ in found})
    allowed_ns = _LEAST_CLOCK_ERROR_NS if is_unique else 0
    for rank, each in sorted(found, key=lambda pair: pair[1].end_ns):
        if together and (rank in together or each.start_ns > first_end_ns):
            yield together
            together = {}
        if not together:
            first_end_ns = each.end_ns + allowed_ns
        together[rank] = each
    yield together


def _share_what_is_known(together: list[Slice]) -> None:
    """A rank pulls what it receives, so a sender's files show no transfer. Take the longest."""
    known = [each.transfer_ns for each in together if each.transfer_ns is not None]
    size = max(each.copied_bytes for each in together)
    awaited = Counter(each.awaited_rank for each in together if each.awaited_rank is not None)
    for each in together:
        each.transfer_ns = max(known, default=None)
        each.copied_bytes = each.copied_bytes or size
        each.awaited_rank = max(awaited, key=awaited.__getitem__, default=None)
