"""The report of a job that cannot go on: where each rank is, and what it waits for."""

import itertools
from collections.abc import Iterable, Iterator

from ...device.text import printable_lines
from .meetings import Meeting, RankState
from .messages import JobFailure, Row


def failure_of(ranks: dict[int, RankState], open_meetings: Iterable[Meeting]) -> JobFailure:
    meetings = sorted(open_meetings, key=lambda each: (each.ready_ns, each.venue.key))
    has_exit = any(
        state.left or (state.stuck and state.stuck.is_ending) for state in ranks.values()
    )
    if wrong := next((each for each in meetings if each.disagreement), None):
        return JobFailure(printable_lines(_disagreement(wrong)), False, has_exit)
    needed = {rank for each in meetings if not each.venue.is_soft for rank in each.missing}
    gone = {rank: state.left for rank, state in ranks.items() if state.left and rank in needed}
    lines = ["deadlock: every rank is waiting, and nothing is left that could happen"]
    if gone:
        rank, reason = next(iter(gone.items()))
        lines = [f"deadlock: rank {rank} {reason}, but other ranks still wait for it"]
    alike: dict[tuple[str, tuple[Row, ...]], list[int]] = {}
    for rank, state in ranks.items():
        rows = () if state.left else tuple(_rows(rank, state, meetings))
        alike.setdefault((state.left, rows), []).append(rank)
    for (left, rows), numbers in alike.items():
        lines.append(f"  {name_ranks(numbers)}: {left}".rstrip())
        for text, site in rows:
            lines.append(f"    {text}")
            if site.line:
                lines.append(f"      {site.brief}  {site.text}".rstrip())
    return JobFailure(printable_lines(lines), True, has_exit)


def name_ranks(ranks: Iterable[int]) -> str:
    """Return a text such as "rank 3" or "ranks 0-2, 5"."""
    numbers = sorted(set(ranks))
    parts = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in pairs)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{'ranks' if len(numbers) > 1 else 'rank'} {', '.join(parts)}"


def _rows(rank: int, state: RankState, meetings: list[Meeting]) -> Iterator[Row]:
    for meeting in meetings:
        if meeting in state.meetings:
            arrival, missing = meeting.arrivals[rank], name_ranks(meeting.missing)
            what = f"{meeting.venue.title} ({arrival.call.signature})"
            yield f"{arrival.who} waits for {missing} in {what}", arrival.site
    yield from state.stuck.rows if state.stuck else ()


def _disagreement(meeting: Meeting) -> list[str]:
    alike: dict[Row, list[int]] = {}
    for rank, arrival in sorted(meeting.arrivals.items()):
        alike.setdefault((arrival.call.signature, arrival.site), []).append(rank)
    rows = [(name_ranks(ranks), call, at.brief, at.text) for (call, at), ranks in alike.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return [meeting.disagreement, *lines]
