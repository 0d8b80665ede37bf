"""Assertions on timing. A failed assertion shows the timeline, and why the work waited."""

import io
from collections import Counter
from typing import cast

from rich.console import Console

from ...device.errors import ArgumentError, expect
from ...device.text import printable_lines
from ...device.units import show_time, to_ns
from ...scheduler.api.context import exploring, running
from ...scheduler.trace.intervals import busy_intervals, intersection, total_ns
from ...scheduler.trace.model import Span
from ...scheduler.trace.trace import Selection, Trace
from ..traces.analysis.causes import Causes
from ..traces.analysis.delays import delays, describe_cause
from ..traces.analysis.spans import describe, loop_stalls, only_work
from ..views.timeline import Timeline

_MAX_REASONS = 4


def assert_overlap(spans: Selection, other: Selection, at_least: float = 0.5) -> None:
    """Assert that `other` is busy for at least a share of the time in which `spans` is busy.

    During exploration, the share is checked only on seed 0, since other seeds perturb the times.

    Args:
        spans: The work that should be hidden, from `Trace.select`.
        other: The work that should run beside it, from `Trace.select`.
        at_least: The smallest share that passes: above 0, and at most 1.

    Raises:
        AssertionError: The overlap is smaller, or a selection holds no work.
        ArgumentError: A selection does not come from `Trace.select`, or `at_least` is out of range.
    """
    __tracebackhide__ = True
    trace = _trace_of(spans, other)
    if not 0 < at_least <= 1:
        raise ArgumentError(f"at_least: expected a share above 0 and up to 1, found {at_least!r}")
    if (share := spans.overlap(other)) < at_least and not _exploration_perturbs_times():
        message = f"expected an overlap of at least {at_least:.0%}, found {share:.1%}"
        raise _failure(message, trace, spans, other)


def assert_no_overlap(spans: Selection, other: Selection) -> None:
    """Assert that two selections are never busy at the same time.

    Args:
        spans: A selection from `Trace.select`.
        other: Another selection from the same trace.

    Raises:
        AssertionError: The selections overlap, or one of them holds no work.
        ArgumentError: A selection does not come from `Trace.select`.
    """
    __tracebackhide__ = True
    trace = _trace_of(spans, other)
    if both := intersection(busy_intervals(spans), busy_intervals(other)):
        message = (
            f"expected no overlap, found {show_time(total_ns(both))}, from {show_time(both[0][0])}"
        )
        raise _failure(message, trace, spans, other)


def assert_order(earlier: Selection, later: Selection) -> None:
    """Assert that all the work of `earlier` ends before any work of `later` starts.

    Waits and event records are not work.

    Args:
        earlier: A selection from `Trace.select`.
        later: Another selection from the same trace.

    Raises:
        AssertionError: The work is not in that order, or a selection holds no work.
        ArgumentError: A selection does not come from `Trace.select`.
    """
    __tracebackhide__ = True
    trace = _trace_of(earlier, later)
    last = max(only_work(earlier), key=lambda span: span.end_ns)
    first = only_work(later)[0]
    if last.end_ns > first.start_ns:
        message = (
            f"expected {describe(trace, last)} to end before {describe(trace, first)} starts, "
            f"but it ends {show_time(last.end_ns - first.start_ns)} after"
        )
        raise _failure(message, trace, earlier, later)


def assert_duration(of: Trace | Selection, at_most_us: float, at_least_us: float = 0) -> None:
    """Assert that the time from the first span's start to the last span's end is within bounds.

    During exploration, the time is checked only on seed 0, since other seeds perturb it.

    Args:
        of: A whole trace, or a selection from `Trace.select`.
        at_most_us: The upper bound, in microseconds.
        at_least_us: The lower bound, in microseconds.

    Raises:
        AssertionError: The time is outside the bounds, or `of` holds no work.
        ArgumentError: `of` is neither a trace nor a selection from `Trace.select`, or a bound is
            not a valid duration.
    """
    __tracebackhide__ = True
    spans = of.select() if isinstance(of, Trace) else of
    trace = _trace_of(spans)
    least = to_ns(at_least_us, "at_least_us")
    most = to_ns(at_most_us, "at_most_us")
    ns = max(span.end_ns for span in spans) - spans[0].start_ns
    if not least <= ns <= most and not _exploration_perturbs_times():
        bound = f"at most {show_time(most)}" if ns > most else f"at least {show_time(least)}"
        raise _failure(f"expected a duration of {bound}, found {show_time(ns)}", trace, spans)


def assert_loop_stall(trace: Trace, at_most_us: float) -> None:
    """Assert that no host task holds the event loop for too long without an await.

    During exploration, the time is checked only on seed 0, since other seeds perturb it.

    Args:
        trace: The trace of the run.
        at_most_us: The longest stall that passes, in microseconds.

    Raises:
        AssertionError: A host task held the loop for longer.
        ArgumentError: `trace` is not a trace, or `at_most_us` is not a valid duration.
    """
    __tracebackhide__ = True
    expect(trace, Trace, "assert_loop_stall")
    most = to_ns(at_most_us, "at_most_us")
    stall = max(loop_stalls(trace), key=_elapsed_ns, default=None)
    if stall and (ns := _elapsed_ns(stall)) > most and not _exploration_perturbs_times():
        worst = max(stall, key=lambda span: span.duration_ns)
        message = (
            f"expected the loop to stall for at most {show_time(most)}, but "
            f"{trace.lanes[worst.lane].name!r} held it for {show_time(ns)}, "
            f"{show_time(worst.duration_ns)} of that in {describe(trace, worst)}"
        )
        raise _failure(message, trace)


def _elapsed_ns(calls: list[Span]) -> int:
    return calls[-1].end_ns - calls[0].start_ns


def _exploration_perturbs_times() -> bool:
    """Exploration changes latencies on purpose, so it checks times on seed 0 alone."""
    simulation = running.get()
    return bool(exploring.get() and simulation and simulation.seed)


def _trace_of(*selections: Selection) -> Trace:
    """Check that each selection is valid and holds work, and return the first one's trace."""
    __tracebackhide__ = True
    for selection in selections:
        if not isinstance(selection, Selection) or selection.trace is None:
            raise ArgumentError(
                f"expected spans from trace.select, found {type(selection).__name__}"
            )
        if not only_work(selection):
            message = "a selection holds no work: check its names, and that the work was awaited"
            raise _failure(message, selection.trace)
    return cast(Trace, selections[0].trace)


def _failure(message: str, trace: Trace, *selections: Selection) -> AssertionError:
    """Return an error with the message, the timeline, and the selected tasks' longest delays."""
    ids = {span.id for selection in selections for span in selection}
    totals = Counter[tuple[str, str]]()
    counts = Counter[tuple[str, str]]()
    reasons: dict[tuple[str, str], str] = {}
    causes = Causes(trace)
    for delay in delays(causes):
        if delay.task.id in ids:
            key = describe(trace, delay.task), delay.cause
            reasons.setdefault(key, describe_cause(causes, delay))
            totals[key] += delay.ns
            counts[key] += 1
    page = io.StringIO()
    console = Console(file=page, width=96, color_system=None)
    console.print(Timeline(trace))
    lines = [message, "", *page.getvalue().split("\n")]
    for key, ns in totals.most_common(_MAX_REASONS):
        times = f" over {counts[key]} launches" if counts[key] > 1 else ""
        lines.append(f"{key[0]} was held {show_time(ns)}{times} {reasons[key]}")
    return AssertionError(printable_lines(lines).rstrip())
