"""Times benchmarks and reports them. Every figure is a ratio to a baseline from the same run."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from rich.table import Table

from ...device.units import show_bytes, show_time
from ..views.terminal import table

Timed = Callable[[], float]
"""A function that does some work, and returns the seconds that the measured part took."""


class Figure(NamedTuple):
    """One row of the report. Its two values are in seconds, unless `in_bytes` is set."""

    work: str
    baseline: float
    measured: float
    limit: float
    """The highest ratio that is acceptable."""
    in_bytes: bool = False


def timed(work: Callable[[], object]) -> Timed:
    """Wrap `work` in a function that runs it and returns the CPU time that it took."""

    def cpu_seconds() -> float:
        gc.collect()
        start = time.process_time()
        work()
        return time.process_time() - start

    return cpu_seconds


def medians(rounds: int, *works: Timed) -> list[float]:
    """Return the median time of each work.

    The works take turns, so that a machine that speeds up or slows down affects them all alike.
    """
    samples = [[work() for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def report(figures: list[Figure]) -> Table:
    """Tabulate the figures, and mark each ratio that is over its limit."""
    grid = table("work / its baseline", ">baseline", ">npuloop", ">ratio", ">limit", "")
    for work, baseline, measured, limit, in_bytes in figures:
        sizes = (
            show_bytes(int(x)) if in_bytes else show_time(x * 1e9) for x in (baseline, measured)
        )
        ratio = measured / baseline
        verdict = "missed" if ratio > limit else ""
        grid.add_row(
            work, *sizes, f"{ratio:.2f}" if ratio >= 0.01 else f"{ratio:.1g}", f"{limit:g}", verdict
        )
    return grid
