"""What `npuloop run` does with a script, and prints of it. Each says whether it failed."""

import contextlib
import functools
import multiprocessing
import shlex
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from ..scheduler.check.findings import report
from ..scheduler.explore import Failure, sweep, verdict
from ..scheduler.trace.trace import Trace
from .runner import attempt, describe, run_script
from .terminal import console
from .timeline import Timeline


def once(program: Path, arguments: list[str], defaults: dict[str, Any]) -> tuple[bool, list[Trace]]:
    outcome = run_script(program, arguments, defaults)
    sys.stdout.flush()
    error, _ = verdict(outcome.simulations, outcome.error)
    traces = [each.trace for each in outcome.simulations if each._host.recorder.on]
    traces = [trace for trace in traces if trace.select(kind="host")] or traces[:1]
    if not error:
        for trace in traces:
            console(stderr=True).print(Timeline(trace))
        if not outcome.simulations:
            print(f"{program} never used a simulation", file=sys.stderr)
    advice = [f for each in outcome.simulations for f in each.findings if f not in each._failing()]
    for text in filter(None, (report(advice), error and describe(error))):
        print(text, file=sys.stderr)
    return error is not None, traces


def explore(
    program: Path,
    arguments: list[str],
    defaults: dict[str, Any],
    runs: int,
    cancel: bool,
    jobs: int,
) -> bool:
    def with_command(failure: Failure) -> str:
        command = ["npuloop", "run", str(program)]
        chosen = {"seed": failure.seed, "cancel_at": failure.cancel_at}
        for name, value in (defaults | chosen).items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                command.append(f"--{flag}" if value else f"--no-{flag}")
            elif value is not None:
                command += [f"--{flag}", str(value)]
        command += ["--", *arguments] * bool(arguments)
        return f"{describe(failure.error)}\nRepeat it: {shlex.join(command)}"

    with contextlib.ExitStack() as scope:
        spawn = multiprocessing.get_context("spawn")
        pool = scope.enter_context(ProcessPoolExecutor(jobs, spawn)) if jobs > 1 else None
        job = functools.partial(attempt, program, arguments, defaults)
        exploration = sweep(job, runs, cancel, pool)
    print(exploration._report(with_command))
    return bool(exploration.failures)
