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
from ...scheduler.io.files import is_special
from ...scheduler.trace.trace import Trace, body_of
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
    is_regular = output and not is_special(output)
    outcome = run_program(program, defaults, output if is_regular else None)
    sys.stdout.flush()
    traced = [each for each in outcome.simulations if runtime_of(each).recorder.on]
    jobs = outcome.job_traces
    used = [each for each in traced if runtime_of(each).last_call_id]
    if not (used or jobs):
        used = traced[:1]
    if isinstance(outcome.error, KeyboardInterrupt):
        _name_files(used, outcome.error)
        raise outcome.error
    error, _ = verdict(outcome.simulations, outcome.error)
    if not (error or program.is_pytest):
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
    _name_files(used, error)
    if output:
        _save_the_rest(used, jobs, output)
    if output and lifecycles and all(each.store.is_chosen_by_program for each in lifecycles):
        print(f"{output} was not written: the program sets `trace` itself", file=sys.stderr)
    return error is not None


def _name_files(simulations: list[Simulation], shown: object) -> None:
    for each in simulations:
        if spool := runtime_of(each).recorder.spool:
            if spool.failure and spool.failure is not shown:
                print(spool.failure, file=sys.stderr)
            announce(Path(os.path.relpath(spool.path)))


def _save_the_rest(simulations: list[Simulation], jobs: list[Trace], output: Path) -> None:
    """Save the traces that were not written during the run."""
    traces = [
        each.trace
        for each in simulations
        if not (runtime_of(each).recorder.spool or lifecycle_of(each).store.is_chosen_by_program)
    ]
    if is_special(output):
        for trace in [*traces, *jobs][:1]:
            save(trace, output)
        if len(traces) + len(jobs) > 1:
            print(f"Only the first trace was saved: {output} is no regular file", file=sys.stderr)
        return
    for trace in traces:
        save(trace, output)
    paths = itertools.islice(numbered(output), len(simulations), None)
    for trace, path in zip(jobs, paths, strict=False):
        save(trace, path)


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
