"""A set of spans, and the time that they cover."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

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
    merged: Intervals = []
    for start, end in sorted((span.start_ns, span.end_ns) for span in spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        elif start < end:
            merged.append((start, end))
    return merged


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
