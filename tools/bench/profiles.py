"""Measures opening and explaining a folder of Kineto ranks, against HolisticTraceAnalysis."""

import importlib
import os
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

from ...device.errors import NpuError
from ...scheduler.trace.trace import Trace
from .measure import Figure


def _seconds(work: Callable[[], object]) -> tuple[float, float]:
    """Return the wall time and the CPU time, since the baseline starts a process for each core."""
    before = os.times()
    work()
    after = os.times()
    return after.elapsed - before.elapsed, sum(after[:4]) - sum(before[:4])


def figures(folder: Path, rounds: int) -> Iterator[Figure]:
    try:
        analysis = importlib.import_module("hta.trace_analysis").TraceAnalysis
    except ImportError:
        raise NpuError("the baseline is HolisticTraceAnalysis: install it, with pandas<3") from None
    samples = [
        (
            _seconds(lambda: analysis(trace_dir=str(folder), include_last_profiler_step=True)),
            _seconds(lambda: Trace.load(folder).explain()),
        )
        for _ in range(rounds)
    ]
    for at, clock in enumerate(("wall", "CPU")):
        baseline, own = (statistics.median(each[side][at] for each in samples) for side in (0, 1))
        yield Figure(f"Opening and explaining / loading in HTA, {clock} time", baseline, own, 0.5)
