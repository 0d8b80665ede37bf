"""A set of spans, and the time that they cover."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from ...device.dtypes import Array
from .model import WAITS, Span

if TYPE_CHECKING:
    from .trace import Trace

Intervals = list[tuple[int, int]]


class Selection(tuple[Span, ...]):
    """Spans, in the order they start."""

    trace: "Trace | None" = None

    @property
    def busy_ns(self) -> int:
        """The time during which at least one of them works. A wait never counts as work."""
        return length(working(self))

    def overlap(self, other: Iterable[Span]) -> float:
        """The share of `busy_ns` during which `other` is busy too."""
        mine = working(self)
        return length(intersection(mine, working(other))) / length(mine) if mine else 0.0


def working(spans: Iterable[Span]) -> Intervals:
    return union(span for span in spans if span.kind not in WAITS and span.kind != "range")


def union(spans: Iterable[Span]) -> Intervals:
    times = np.array([(span.start_ns, span.end_ns) for span in spans], np.int64).reshape(-1, 2)
    starts, ends = merged(times[:, 0], times[:, 1])
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def merged(starts: Array, ends: Array) -> tuple[Array, Array]:
    """Sorted apart, the ends before a start that none reaches close an interval."""
    lasting = starts < ends
    starts, ends = np.sort(starts[lasting]), np.sort(ends[lasting])
    breaks = np.flatnonzero(starts[1:] > ends[:-1])
    return np.append(starts[:1], starts[breaks + 1]), np.append(ends[breaks], ends[-1:])


def tracks(spans: Iterable[Span], nesting: bool = False) -> list[list[Span]]:
    """Deals spans out so that none in a track overlap, unless by `nesting` wholly in another."""
    dealt: list[tuple[list[Span], list[int]]] = []
    for span in sorted(
        spans, key=lambda span: (span.start_ns, -span.end_ns * nesting, span.end_ns)
    ):
        for track, open_ends in dealt:
            while open_ends and open_ends[-1] <= span.start_ns:
                open_ends.pop()
            if not open_ends or (nesting and span.end_ns <= open_ends[-1]):
                track.append(span)
                open_ends.append(span.end_ns)
                break
        else:
            dealt.append(([span], [span.end_ns]))
    return [track for track, _ in dealt]


def intersection(first: Intervals, second: Intervals) -> Intervals:
    both: Intervals = []
    i = j = 0
    while i < len(first) and j < len(second):
        start, end = max(first[i][0], second[j][0]), min(first[i][1], second[j][1])
        if start < end:
            both.append((start, end))
        if first[i][1] < second[j][1]:
            i += 1
        else:
            j += 1
    return both


def length(intervals: Intervals) -> int:
    return sum(end - start for start, end in intervals)
