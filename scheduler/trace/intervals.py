"""Arithmetic on the intervals of time that spans cover."""

from collections.abc import Iterable

import numpy as np

from ...device.dtypes import Array
from .model import WAITS, Span

Intervals = list[tuple[int, int]]
"""Pairs of a start and an end in nanoseconds. They are sorted, and do not overlap."""


def busy_intervals(spans: Iterable[Span]) -> Intervals:
    """Return the time in which at least one span works. Waits and ranges are not work."""
    return union(span for span in spans if span.kind not in WAITS and span.kind != "range")


def union(spans: Iterable[Span]) -> Intervals:
    """Return the time that at least one span covers."""
    times = np.array([(span.start_ns, span.end_ns) for span in spans], np.int64).reshape(-1, 2)
    starts, ends = union_of_columns(times[:, 0], times[:, 1])
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def union_of_columns(starts: Array, ends: Array) -> tuple[Array, Array]:
    """Merge intervals that overlap or touch, and return the starts and ends of the result.

    The starts and the ends are sorted separately. A merged interval then closes wherever the
    next start is later than the end before it.
    """
    not_empty = starts < ends
    starts = np.sort(starts[not_empty])
    ends = np.sort(ends[not_empty])
    breaks = np.flatnonzero(starts[1:] > ends[:-1])
    return np.append(starts[:1], starts[breaks + 1]), np.append(ends[breaks], ends[-1:])


def split_into_tracks(spans: Iterable[Span], nesting: bool = False) -> list[list[Span]]:
    """Put each span in the first track where it overlaps no other.

    With `nesting`, a span may also lie wholly inside another span of its track.
    """

    def order(span: Span) -> tuple[int, int]:
        return span.start_ns, -span.end_ns if nesting else span.end_ns

    tracks: list[tuple[list[Span], list[int]]] = []
    for span in sorted(spans, key=order):
        for track, open_ends in tracks:
            while open_ends and open_ends[-1] <= span.start_ns:
                open_ends.pop()
            if not open_ends or (nesting and span.end_ns <= open_ends[-1]):
                track.append(span)
                open_ends.append(span.end_ns)
                break
        else:
            tracks.append(([span], [span.end_ns]))
    return [track for track, _ in tracks]


def intersection(first: Intervals, second: Intervals) -> Intervals:
    """Return the time that both lists cover."""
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


def total_ns(intervals: Intervals) -> int:
    return sum(end - start for start, end in intervals)
