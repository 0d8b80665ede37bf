"""Measures how time and memory grow with ten times as many tasks, tensors, streams and so on."""

import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

from ...scheduler.api.simulation import Simulation
from . import programs
from .measure import Figure, medians, timed
from .traces import trace_of

Work = Callable[[], object]


def _running(program: Callable[[int], Any], **options: Any) -> Callable[[int], Work]:
    return lambda count: lambda: Simulation(**options).run(program, count)


# For each case: a function that prepares the work for a given count, and the smaller count.
_CASES: dict[str, tuple[Callable[[int], Work], int]] = {
    "tasks": (_running(programs.tasks_that_write), 4000),
    "live tensors": (_running(programs.live_tensors), 2000),
    "streams": (_running(programs.forked_streams), 150),
    "devices in all-reduces": (lambda count: lambda: programs.all_reduces(count), 12),
    "steps of growing sequences": (_running(programs.growing_sequences, values=False), 400),
    "scattered pages": (_running(programs.scattered_pages, values=False), 2000),
    "racing steps": (_running(programs.racing_steps, values=False, check="collect"), 400),
    "tiles": (_running(programs.tiles), 200),
    "spans, explained": (lambda count: trace_of(count).explain, 5000),
}


def _peak_bytes(work: Work) -> int:
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def figures(rounds: int) -> Iterator[Figure]:
    for name, (prepare, count) in _CASES.items():
        works = prepare(count), prepare(10 * count)
        small, large = medians(rounds, *map(timed, works))
        yield Figure(f"{10 * count:,} {name} / a tenth", small, large, 13)
        small, large = map(_peak_bytes, works)
        yield Figure("  their peak memory", small, large, 13, in_bytes=True)
