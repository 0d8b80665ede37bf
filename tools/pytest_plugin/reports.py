"""What the plugin adds to pytest's output."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterable, Sequence

import pytest

from ...device.errors import TraceError
from ...scheduler.api.simulation import Simulation
from ...scheduler.trace.trace import Trace
from .run import MarkedRun


def describe_failed_run(item: pytest.Item, run: MarkedRun) -> str:
    """Save the run's trace, and say what was cancelled and how to repeat the run."""
    test = shlex.quote(f"{os.path.relpath(item.path)}::{item.nodeid.partition('::')[2]}")
    command = f"pytest {test} --npu-seed {run.simulation.seed}"
    lines = []
    if run.cancel_at:
        command += f" --npu-cancel-at {run.cancel_at}"
    if run.cancelled_task:
        lines.append(f"Cancelled at await {run.cancel_at}: {run.cancelled_task}")
    return "\n".join([*lines, f"Repeat it: {command}", save_trace(item, run.simulation)])


def summarize_cancellations(reports: Iterable[object]) -> str | None:
    """Say how many runs `cancel=True` added, since a test that passes shows none of them."""
    counts = [each.npu_cancelled_runs for each in reports if hasattr(each, "npu_cancelled_runs")]
    if not counts:
        return None
    summary = f"npuloop: {_count(sum(counts), 'cancelled run')} of {_count(len(counts), 'test')}"
    if idle := counts.count(0):
        summary += f"; {_count(idle, 'test')} had no await to cancel"
    return summary


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def save_trace(item: pytest.Item, simulation: Simulation, jobs: Sequence[Trace] = ()) -> str:
    """Save the trace of a failed test, or of its last job. Return a line that says where it is."""
    digest = hashlib.sha256(item.nodeid.encode()).hexdigest()[:6]
    name = re.sub(r"[^A-Za-z0-9_]+", "-", item.name).strip("-")[:100]
    folder = item.config.invocation_params.dir / item.config.getoption("npu_traces")
    path = folder / f"{name}-{digest}.npt"
    try:
        trace = jobs[-1] if jobs else simulation.trace
        folder.mkdir(parents=True, exist_ok=True)
        trace.save(path)
    except (TraceError, OSError) as error:
        return f"No trace was saved: {error}"
    return f"Its timeline: npuloop replay {shlex.quote(str(path))}"
