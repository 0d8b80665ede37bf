"""Assertions on timing. A failed one shows the timeline, and why the work waited."""

import io
from collections import Counter
from typing import cast

from rich.console import Console

from ...device.errors import ArgumentError, expect
from ...device.units import show_time, to_ns
from ...scheduler.api.context import exploring, running
from ...scheduler.trace.selection import Selection, intersection, length, working
from ...scheduler.trace.trace import Trace
from ..traces.analysis.causes import Causes
from ..traces.analysis.delays import delays, describe, stalls, why, work
from ..views.timeline import Timeline

_MOST_REASONS = 4


def assert_overlap(spans: Selection, other: Selection, at_least: float = 0.5) -> None:
    """`other` is busy for at least this share of the time that `spans` is."""
    __tracebackhide__ = True
    trace = _trace_of(spans, other)
    if not 0 < at_least <= 1:
        raise ArgumentError(f"at_least: expected a share above 0 and up to 1, found {at_least!r}")
    if (share := spans.overlap(other)) < at_least and not _perturbed():
        message = f"expected an overlap of at least {at_least:.0%}, found {share:.1%}"
        raise _failure(message, trace, spans, other)


def assert_no_overlap(spans: Selection, other: Selection) -> None:
    """The two are never busy at once."""
    __tracebackhide__ = True
    trace = _trace_of(spans, other)
    if both := intersection(working(spans), working(other)):
        message = (
            f"expected no overlap, found {show_time(length(both))}, from {show_time(both[0][0])}"
        )
        raise _failure(message, trace, spans, other)


def assert_order(earlier: Selection, later: Selection) -> None:
    """All the work of `earlier` ends before any of `later` starts."""
    __tracebackhide__ = True
    trace = _trace_of(earlier, later)
    last = max(work(earlier), key=lambda span: span.end_ns)
    first = work(later)[0]
    if last.end_ns > first.start_ns:
        message = (
            f"expected {describe(trace, last)} to end before {describe(trace, first)} starts, "
            f"but it ends {show_time(last.end_ns - first.start_ns)} after"
        )
        raise _failure(message, trace, earlier, later)


def assert_duration(of: Trace | Selection, at_most_us: float, at_least_us: float = 0) -> None:
    """The time from the first span's start to the last one's end is within these bounds."""
    __tracebackhide__ = True
    spans = of.select() if isinstance(of, Trace) else of
    trace = _trace_of(spans)
    least, most = to_ns(at_least_us, "at_least_us"), to_ns(at_most_us, "at_most_us")
    ns = max(span.end_ns for span in spans) - spans[0].start_ns
    if not least <= ns <= most and not _perturbed():
        bound = f"at most {show_time(most)}" if ns > most else f"at least {show_time(least)}"
        raise _failure(f"expected a duration of {bound}, found {show_time(ns)}", trace, spans)


def assert_loop_stall(trace: Trace, at_most_us: float) -> None:
    """No task holds the event loop for longer than this without an await."""
    __tracebackhide__ = True
    expect(trace, Trace, "assert_loop_stall")
    most = to_ns(at_most_us, "at_most_us")
    run = max(stalls(trace), key=lambda run: run[-1].end_ns - run[0].start_ns, default=None)
    if run and (ns := run[-1].end_ns - run[0].start_ns) > most and not _perturbed():
        worst = max(run, key=lambda span: span.duration_ns)
        message = (
            f"expected the loop to stall for at most {show_time(most)}, but "
            f"{trace.lanes[worst.lane].name!r} held it for {show_time(ns)}, "
            f"{show_time(worst.duration_ns)} of that in {describe(trace, worst)}"
        )
        raise _failure(message, trace)


def _perturbed() -> bool:
    """Exploration bends latencies on purpose, so it judges figures on seed 0 alone."""
    simulation = running.get()
    return bool(exploring.get() and simulation and simulation.seed)


def _trace_of(*selections: Selection) -> Trace:
    __tracebackhide__ = True
    for selection in selections:
        if not isinstance(selection, Selection) or selection.trace is None:
            raise ArgumentError(
                f"expected spans from trace.select, found {type(selection).__name__}"
            )
        if not work(selection):
            message = "a selection holds no work: check its names, and that the work was awaited"
            raise _failure(message, selection.trace)
    return cast(Trace, selections[0].trace)


def _failure(message: str, trace: Trace, *selections: Selection) -> AssertionError:
    ids = {span.id for selection in selections for span in selection}
    totals, counts = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    reasons: dict[tuple[str, str], str] = {}
    for delay in delays(causes := Causes(trace)):
        if delay.task.id in ids:
            key = describe(trace, delay.task), delay.cause
            reasons.setdefault(key, why(causes, delay))
            totals[key] += delay.ns
            counts[key] += 1
    console = Console(file=(page := io.StringIO()), width=96, color_system=None)
    console.print(Timeline(trace))
    lines = [message, "", page.getvalue()]
    for key, ns in totals.most_common(_MOST_REASONS):
        times = f" over {counts[key]} launches" if counts[key] > 1 else ""
        lines.append(f"{key[0]} was held {show_time(ns)}{times} {reasons[key]}")
    return AssertionError("\n".join(lines).rstrip())
