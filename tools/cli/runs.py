"""What `npuloop run` does with a script, and what it prints."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import shlex
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from ...scheduler.api.explore import Failure, summarize, sweep, verdict
from ...scheduler.api.handles import runtime_of
from ...scheduler.api.simulation import Simulation, lifecycle_of
from ...scheduler.check.findings import report
from ...scheduler.trace.trace import body_of
from ..launcher.errors import describe
from ..views.terminal import console
from ..views.timeline import Timeline
from .runner import Program, attempt, numbered, run_program
from .trace_commands import announce, save

_LARGEST_DRAWN = 2**24
"""The size in bytes of the largest trace file that is drawn. Drawing reads the whole file."""
_MOST_SPANS_DRAWN = 250_000


def once(program: Program, defaults: dict[str, Any], output: Path | None) -> bool:
    """Run the script once and print its report. Return whether it failed."""
    outcome = run_program(program, defaults, output)
    sys.stdout.flush()
    traced = [each for each in outcome.simulations if runtime_of(each).recorder.on]
    jobs = outcome.job_traces
    used = [each for each in traced if runtime_of(each).last_call_id]
    if not (used or jobs):
        used = traced[:1]
    if isinstance(outcome.error, KeyboardInterrupt):
        _name_files(used, None, outcome.error)
        raise outcome.error
    error, _ = verdict(outcome.simulations, outcome.error)
    if not error:
        for each in used:
            spool = runtime_of(each).recorder.spool
            if not spool or spool.path.stat().st_size <= _LARGEST_DRAWN:
                console(stderr=True).print(Timeline(each.trace))
        for trace in jobs:
            if len(body_of(trace).spans) <= _MOST_SPANS_DRAWN:
                console(stderr=True).print(Timeline(trace))
        if not (outcome.simulations or jobs):
            print(f"{program} never used a simulation", file=sys.stderr)
    lifecycles = [lifecycle_of(each) for each in outcome.simulations]
    advice = [f for each in lifecycles for f in each.findings if f not in each.failing_findings()]
    for text in filter(None, (report(advice), error and describe(error))):
        print(text, file=sys.stderr)
    for name in sorted(outcome.overruled):
        print(f"The program sets `{name}` itself, which overrules the flag", file=sys.stderr)
    _name_files(used, output, error)
    if output:
        for trace, path in zip(
            jobs, itertools.islice(numbered(output), len(used), None), strict=False
        ):
            save(trace, path)
    if output and lifecycles and all(each.store.is_chosen_by_program for each in lifecycles):
        print(f"{output} was not written: the program sets `trace` itself", file=sys.stderr)
    return error is not None


def _name_files(simulations: list[Simulation], output: Path | None, shown: object) -> None:
    for each in simulations:
        if spool := runtime_of(each).recorder.spool:
            if spool.failure and spool.failure is not shown:
                print(spool.failure, file=sys.stderr)
            announce(Path(os.path.relpath(spool.path)))
        elif output:
            save(each.trace, output)


def explore(program: Program, defaults: dict[str, Any], runs: int, cancel: bool, jobs: int) -> bool:
    """Run the script under many schedules. Return whether any run failed."""

    def with_command(failure: Failure) -> str:
        command = ["npuloop", "run", *(["-m"] if program.is_module else []), program.name]
        chosen = {
            "nproc": program.nproc, "ranks": ",".join(map(str, program.ranks)) or None,
            "seed": failure.seed, "cancel_at": failure.cancel_at,
        }  # fmt: skip
        for name, value in (defaults | chosen).items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                command.append(f"--{flag}" if value else f"--no-{flag}")
            elif value is not None:
                command += [f"--{flag}", str(value)]
        if program.arguments:
            command += ["--", *program.arguments]
        return f"{describe(failure.error)}\nRepeat it: {shlex.join(command)}"

    with contextlib.ExitStack() as scope:
        spawn = multiprocessing.get_context("spawn")
        pool = scope.enter_context(ProcessPoolExecutor(jobs, spawn)) if jobs > 1 else None
        job = functools.partial(attempt, program, defaults)
        exploration = sweep(job, runs, cancel, pool)
    print(summarize(exploration, with_command))
    return bool(exploration.failures)
