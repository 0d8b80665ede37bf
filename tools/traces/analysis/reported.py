"""The totals that a profiler reported itself, by step and rank."""

from collections import defaultdict
from collections.abc import Iterable

from ....scheduler.trace.model import StepTotals
from ....scheduler.trace.trace import reported_duration_ns


def totals_by_rank(steps: Iterable[StepTotals]) -> dict[int, dict[str, int]]:
    """Add up each rank's steps. A total that some step lacks is left out."""
    rows = defaultdict(list)
    for step in steps:
        rows[step.rank].append(step.totals)
    return {
        rank: {
            name: sum(row[name] for row in own)
            for name in own[0]
            if all(name in row for row in own)
        }
        for rank, own in sorted(rows.items())
    }


def longest_ranks_totals(steps: Iterable[StepTotals]) -> dict[str, int]:
    """Ranks run side by side, so a job takes as long as its longest rank."""
    return max(totals_by_rank(steps).values(), key=reported_duration_ns, default={})
