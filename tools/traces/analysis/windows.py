"""One step of a trace, or the time between two instants."""

import bisect
import re
from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter

from msgspec.structs import replace

from ....device.errors import ArgumentError
from ....device.units import show_time
from ....scheduler.trace.model import MemoryChange, Span
from ....scheduler.trace.trace import (
    Trace,
    body_of,
    header_of,
    reported_duration_ns,
    require_timeline,
)
from .edits import Edits
from .reported import longest_ranks_totals

_STEP_NAME = re.compile(r"ProfilerStep#(\d{1,9})|step[ _#]?(\d{1,9})?", re.I)

StepFinder = Callable[[Span], int | None]


class Window:
    """The part of a trace that a report is about.

    Attributes:
        whole: The trace that it is a part of.
        trace: A trace that has only the spans of that part, cut at its edges.
        title: The line that the report starts with.
    """

    def __init__(
        self,
        whole: Trace,
        step: int | None = None,
        start_ns: int | None = None,
        end_ns: int | None = None,
    ) -> None:
        for name, value in (("step", step), ("start_ns", start_ns), ("end_ns", end_ns)):
            if value is not None and type(value) is not int:
                raise ArgumentError(f"{name}: expected a whole number, found {value!r}")
        self.trace = self.whole = whole
        self.title = whole.title
        self.start_ns = whole.start_ns
        self.end_ns = whole.start_ns + whole.duration_ns
        if step is not None:
            if start_ns is not None or end_ns is not None:
                raise ArgumentError("expected a step or a window of time, found both")
            self._choose_step(step)
        elif start_ns is not None or end_ns is not None:
            self._choose_times(start_ns, end_ns)

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns

    @property
    def is_whole(self) -> bool:
        return self.trace is self.whole

    def restrict(self, edits: Edits, spans: dict[int, Span]) -> Edits:
        """Keep only the edits inside the window. A span on its edge changes only in part."""
        if self.is_whole:
            return edits
        inside = {
            span.id: span.duration_ns / (spans[span.id].duration_ns or 1)
            for span in body_of(self.trace).spans
        }

        def partly(id: int, old_ns: int, new_ns: int) -> int:
            return round(old_ns + (new_ns - old_ns) * inside[id])

        kept = Edits(dropped=edits.dropped & inside.keys())
        for id in edits.costs.keys() & inside.keys():
            if old := spans[id].cost:
                new = edits.costs[id]
                kept.costs[id] = replace(new, ns=partly(id, old.ns, new.ns))
        for id in edits.host_ns.keys() & inside.keys():
            kept.host_ns[id] = partly(id, spans[id].duration_ns, edits.host_ns[id])
        kept.gap_factors = {id: by for id, by in edits.gap_factors.items() if id in inside}
        return kept

    def _choose_step(self, step: int) -> None:
        whole, header = self.whole, header_of(self.whole)
        step_of = step_finder(whole)
        spans = [span for span in body_of(whole).spans if step_of(span) == step]
        steps = [each for each in header.steps if each.step == step]
        if not spans and not steps:
            known = {*map(step_of, body_of(whole).spans), *(each.step for each in header.steps)}
            raise _no_such_step(step, sorted(each for each in known if each is not None))
        is_job = len({each.rank for each in steps}) > 1
        header = replace(
            header,
            steps=steps,
            totals={} if is_job and spans else longest_ranks_totals(steps),
            links=[link for link in header.links if link.step == step],
        )
        # The host runs ahead of the device, so a step's time is that of its tasks.
        timed = [span for span in spans if span.cost] or spans
        self.start_ns = min((span.start_ns for span in timed), default=0)
        self.end_ns = max(
            (span.end_ns for span in timed), default=reported_duration_ns(header.totals)
        )
        self.trace = Trace(header, replace(body_of(whole), spans=spans, memory=self._memory()))
        self.title = f"Step {step} takes {show_time(self.duration_ns)}, in {whole.title}"

    def _choose_times(self, start_ns: int | None, end_ns: int | None) -> None:
        whole = self.whole
        require_timeline(whole, "a window of time")
        edges = f"{show_time(self.start_ns)} to {show_time(self.end_ns)}"
        self.start_ns = self.start_ns if start_ns is None else max(start_ns, self.start_ns)
        self.end_ns = self.end_ns if end_ns is None else min(end_ns, self.end_ns)
        if self.start_ns >= self.end_ns:
            raise ArgumentError(f"expected a window that holds some of the trace, from {edges}")
        spans = [
            self._cut(span)
            for span in body_of(whole).spans
            if span.start_ns < self.end_ns and max(span.end_ns - 1, span.start_ns) >= self.start_ns
        ]
        header = replace(header_of(whole), totals={}, steps=[], links=[])
        self.trace = Trace(header, replace(body_of(whole), spans=spans, memory=self._memory()))
        window = f"From {show_time(self.start_ns)} to {show_time(self.end_ns)}"
        self.title = f"{window}, in {whole.title}"

    def _cut(self, span: Span) -> Span:
        start, end = max(span.start_ns, self.start_ns), min(span.end_ns, self.end_ns)
        if (start, end) == (span.start_ns, span.end_ns):
            return span
        if cost := span.cost:  # A span's own work comes last, after any waiting.
            ns = max(end - max(start, span.end_ns - cost.ns), 0)
            cost = replace(cost, ns=ns, copied_bytes=cost.copied_bytes * ns // max(cost.ns, 1))
        return replace(span, start_ns=start, end_ns=end, cost=cost)

    def _memory(self) -> list[MemoryChange]:
        """Return the changes inside the window, after one for all that was in use at its start."""
        before = defaultdict[int, int](int)
        inside = []
        for change in self.whole.memory:
            if change.ns < self.start_ns:
                before[change.device] += change.bytes
            elif change.ns <= self.end_ns:
                inside.append(change)
        return [*(MemoryChange(self.start_ns, *each, "") for each in before.items()), *inside]


def _no_such_step(step: int, known: list[int]) -> ArgumentError:
    if not known:
        return ArgumentError(
            "expected a trace with steps, found none: call the profiler's step(), or put each "
            'step in npu.annotate("step")'
        )
    listed = ", ".join(map(str, known)) if len(known) < 8 else f"{known[0]} to {known[-1]}"
    expected = f"a step among {listed}" if len(known) > 1 else f"step {listed} (there is no other)"
    return ArgumentError(f"expected {expected}, found {step}")


def step_ranges(trace: Trace) -> dict[int, list[tuple[Span, int]]]:
    """Return the ranges that mark steps on each lane, with their numbers, in order of time.

    Ranges that are named just "step" are counted from 0.
    """
    ranges = (span for span in body_of(trace).spans if span.kind == "range")
    marks = (span for span in ranges if _STEP_NAME.fullmatch(span.name))
    steps = sorted(marks, key=attrgetter("start_ns"))
    of_profiler = [span for span in steps if span.name.startswith("ProfilerStep#")]
    lanes = defaultdict[int, list[tuple[Span, int]]](list)
    for span in of_profiler or steps:
        digits = re.search(r"\d+", span.name)
        lanes[span.lane].append((span, int(digits[0]) if digits else len(lanes[span.lane])))
    return lanes


def step_finder(trace: Trace) -> StepFinder:
    """Return a function that gives a span's step. For a task, that is the step of its launch."""
    ranges = step_ranges(trace)
    spans = {span.id: span for span in body_of(trace).spans}
    # A thread with no ranges of its own, such as the one for backward, takes its rank's.
    ranks = [_rank_of_lane(trace, number) for number in range(len(trace.lanes))]
    of_rank = {ranks[lane]: own for lane, own in ranges.items()}
    any_ranges = next(iter(ranges.values())) if len(of_rank) == 1 else []

    def step_of(span: Span) -> int | None:
        if span.vendor and span.vendor.step is not None:
            return span.vendor.step
        for _ in ("a pipe's or a part's task", "a task's call"):
            span = spans.get(span.parent or 0, span)
        if span.vendor and span.vendor.step is not None:
            return span.vendor.step
        own = ranges.get(span.lane) or of_rank.get(ranks[span.lane], any_ranges)
        ns = span.start_ns
        if span.after and span.kind == "host":  # A dequeue belongs with its enqueue.
            ns = min(ns, spans.get(span.after[0], span).start_ns)
        at = bisect.bisect_right(own, ns, key=lambda step: step[0].start_ns)
        return own[at - 1][1] if at and ns < own[at - 1][0].end_ns else None

    return step_of


def _rank_of_lane(trace: Trace, number: int) -> int | None:
    lane = trace.lanes[number]
    found = re.search(r"\(rank (\d{1,9})\)$", lane.name)
    return int(found[1]) if found and lane.device is None else lane.device
