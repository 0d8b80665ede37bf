"""Every figure is a ratio to a baseline that is measured in the same run."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from rich.table import Table

from ...device.units import show_bytes, show_time
from ..views.terminal import table

Timed = Callable[[], float]
"""Does some work, and gives the seconds that count."""


class Figure(NamedTuple):
    work: str
    baseline: float
    measured: float
    limit: float
    """The highest ratio that is acceptable."""
    in_bytes: bool = False


def timed(work: Callable[[], object]) -> Timed:
    def cpu_seconds() -> float:
        gc.collect()
        start = time.process_time()
        work()
        return time.process_time() - start

    return cpu_seconds


def medians(rounds: int, *works: Timed) -> list[float]:
    """Interleaved, so that a machine that speeds up or slows down affects all alike."""
    samples = [[work() for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def report(figures: list[Figure]) -> Table:
    grid = table("work / its baseline", ">baseline", ">npuloop", ">ratio", ">limit", "")
    for work, baseline, measured, limit, in_bytes in figures:
        sizes = (
            show_bytes(int(x)) if in_bytes else show_time(x * 1e9) for x in (baseline, measured)
        )
        ratio = measured / baseline
        grid.add_row(work, *sizes, f"{ratio:.2f}", f"{limit:g}", "missed" * (ratio > limit))
    return grid
