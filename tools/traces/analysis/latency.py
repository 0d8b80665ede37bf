"""The ranges of a trace in a what-if, and the latency of those that share a name."""

import bisect
import math
from collections import Counter

from msgspec import Struct

from ....device.errors import ArgumentError, expect
from ....scheduler.trace.model import Span
from .causes import Causes, HostStep
from .edits import Schedule


class Latency(Struct, frozen=True):
    """How long the ranges of one name take.

    Attributes:
        name: The name of the ranges.
        count: How many there are.
        median_ns: The duration that half of them stay within.
        p99_ns: The duration that 99% of them stay within.
    """

    name: str
    count: int
    median_ns: int
    p99_ns: int


def ranges_named(causes: Causes, name: str) -> list[Span]:
    expect(name, str, "explain range")
    ranges = [span for span in causes.spans.values() if span.kind == "range"]
    if found := [span for span in ranges if name in (span.name, span.name.partition("#")[0])]:
        return found
    if not ranges:
        raise ArgumentError(f"expected ranges named {name!r}, but the trace has no range")
    names = ", ".join(name for name, _ in Counter(span.name for span in ranges).most_common(12))
    raise ArgumentError(f"expected the name of a range, such as {names}; found {name!r}")


def latency(name: str, durations: list[int]) -> Latency:
    ordered = sorted(durations)
    median, p99 = (ordered[math.ceil(len(ordered) * share) - 1] for share in (0.5, 0.99))
    return Latency(name, len(ordered), median, p99)


def steps_around(causes: Causes, span: Span) -> tuple[int, int]:
    """Return how many steps of a range's lane come before its start, and before its end.

    Several things can happen in one instant. A range is recorded as it ends, so ids give the order
    there. At its start, a step with no length is inside the range if its line comes later.
    """
    strand = causes.strands.get(span.lane, [])
    last_id = math.inf if causes.imported else span.id
    by_end = bisect.bisect_right(
        strand, (span.end_ns, last_id), key=lambda step: (step.span.end_ns, step.span.id)
    )
    by_start = bisect.bisect_right(
        strand, span.start_ns, hi=by_end, key=lambda step: step.span.end_ns
    )
    sites = causes.trace.sites
    while by_start and (step := strand[by_start - 1].span).start_ns == span.start_ns:
        site, own = sites[step.site], sites[span.site]
        if step.name == "start" or site.file != own.file or site.line <= own.line:
            break
        by_start -= 1
    return by_start, by_end


def moved_range(causes: Causes, span: Span, schedule: Schedule) -> tuple[int, int]:
    """Return a range's start and end in a what-if. They move with the steps of its lane."""
    strand = causes.strands.get(span.lane, [])
    by_start, by_end = steps_around(causes, span)
    start = _moved(span.start_ns, strand, by_start, schedule)
    return start, max(_moved(span.end_ns, strand, by_end, schedule), start)


def _moved(ns: int, strand: list[HostStep], at: int, schedule: Schedule) -> int:
    """Move an instant that lies after `at` steps, in proportion between the known ones."""
    known = []
    if at:
        known.append((strand[at - 1].span.end_ns, schedule.times_of(strand[at - 1].span.id)[1]))
    if at < len(strand):
        after = strand[at].span
        known += zip((after.start_ns, after.end_ns), schedule.times_of(after.id), strict=True)
    for number, (old, new) in enumerate(known):
        if ns <= old:
            if ns == old or not number:
                return new + ns - old
            earlier_old, earlier_new = known[number - 1]
            return earlier_new + (ns - earlier_old) * (new - earlier_new) // (old - earlier_old)
    return ns + (known[-1][1] - known[-1][0] if known else 0)
