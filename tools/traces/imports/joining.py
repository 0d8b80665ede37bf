"""Adds to a rank's tasks what its other files say about them."""

import bisect
from collections import defaultdict
from operator import attrgetter

from .capture import Capture, Slice

_ROUNDING_NS = 1000
"""Some files hold times that a float has rounded."""
_ANALYSIS_ERROR_NS = 1_000_000
"""The vendor's analysis converts its clock by itself. A collective's name has its number anyway."""


def join(capture: Capture, other: Capture) -> None:
    """Add the details in `other` to `capture`. If that has no tasks, it takes those of `other`."""
    capture.steps = capture.steps or other.steps
    capture.traffic = capture.traffic or other.traffic
    capture.rank_in_group |= other.rank_in_group
    capture.is_simulated |= other.is_simulated
    if not capture.slices:
        capture.slices = other.slices
        capture.source = other.source if other.slices else capture.source or other.source
        return
    tasks_by_name = defaultdict(list)
    for task in sorted(capture.slices, key=attrgetter("start_ns")):
        if task.lane.kind == "stream":
            tasks_by_name[task.name].append(task)
    unmatched = 0
    for row in other.slices:
        tasks = tasks_by_name[row.name]
        at = bisect.bisect_left(tasks, row.start_ns, key=attrgetter("start_ns"))
        distances = {abs(t.start_ns - row.start_ns): t for t in tasks[max(at - 1, 0) : at + 1]}
        allowed_ns = _ANALYSIS_ERROR_NS if row.kind == "collective" else _ROUNDING_NS
        if distances and min(distances) <= allowed_ns:
            _add_details(distances[min(distances)], row)
        else:
            unmatched += 1
    if unmatched:
        capture.notes.append(
            f"{unmatched} of the {len(other.slices)} rows of {other.source} match no task, "
            "and are left out."
        )


def _add_details(task: Slice, row: Slice) -> None:
    if task.kind == "kernel" and row.kind == "kernel":
        task.resource = row.resource or task.resource
        task.type = row.type
        task.detail = row.detail
        task.dtypes = row.dtypes
        task.formats = row.formats
    task.group = task.group or row.group
    task.copied_bytes = task.copied_bytes or row.copied_bytes
    if task.step is None:
        task.step = row.step
    if task.transfer_ns is None:
        task.transfer_ns = row.transfer_ns
