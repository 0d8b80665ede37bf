"""The `npuloop` command. docs/traces.md lists its exit statuses."""

import atexit
import fnmatch
import importlib.util
import io
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ...device.chip import built_in_chips, load_chip
from ...device.errors import ArgumentError, NpuError
from ...scheduler.api.simulation import Simulation
from ...scheduler.io.files import is_special
from .. import demos
from ..views.chip_reports import chip_report, chips_report
from ..views.terminal import console, print_json
from . import dump_commands, failures, runs, trace_commands
from .runner import as_job, find_program
from .trace_commands import Json, Output, save

app = typer.Typer(
    help="An Ascend NPU that runs on a Python event loop.",
    add_completion=False,
    pretty_exceptions_enable=False,
)

_INTERRUPTED = 128 + signal.SIGINT

TablePath = Annotated[Path, Argument(metavar="TABLE", help="A CSV file of operators.")]
ChipName = Annotated[str | None, Option("--chip", help="A built-in chip, or a TOML profile.")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version  # It is slow to import.

        print(f"npuloop {version('npuloop')}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    name: Annotated[str, Argument(help=f"One of: {', '.join(demos.DEMOS)}.")] = "serve",
    chip: ChipName = None,
    output: Output = None,
) -> None:
    """Run a bundled program, show its timeline and save its trace."""
    if name not in demos.DEMOS:
        raise ArgumentError(f"unknown demo {name!r}: expected {' or '.join(demos.DEMOS)}")
    traces = demos.DEMOS[name](console(), _given_options(chip=chip))
    path = output or Path(f"{name}.npt")
    for ending, trace in traces.items() if isinstance(traces, dict) else [("", traces)]:
        if not (ending and is_special(path)):
            save(trace, path.parent / f"{path.stem}{ending}{path.suffix}")


@app.command()
def run(
    program: Annotated[str, Argument(help="A Python script, or with -m a module.")],
    arguments: Annotated[list[str] | None, Argument(help="For the program, after --.")] = None,
    is_module: Annotated[bool, Option("-m", help="Run a module, as python -m does.")] = False,
    output: Output = None,
    chip: ChipName = None,
    devices: Annotated[int | None, Option(help="How many devices.")] = None,
    nproc: Annotated[
        int | None, Option(min=1, max=2**20, help="Start this many ranks, as torchrun does.")
    ] = None,
    ranks: Annotated[
        str | None, Option(metavar="0,512", help="Run only these ranks, which stand for the rest.")
    ] = None,
    seed: Annotated[int | None, Option(help="0 is the nominal schedule.")] = None,
    values: Annotated[bool | None, Option(help="Compute values, or only time and order.")] = None,
    pipes: Annotated[bool | None, Option(help="Trace the pipes of every core.")] = None,
    check: Annotated[str | None, Option(help="raise, collect or off.")] = None,
    dump: Annotated[str | None, Option(help="A folder, or the vendor's JSON file.")] = None,
    strict: Annotated[bool | None, Option("--strict", help="Fail on advice too.")] = None,
    cancel_at: Annotated[int | None, Option(help="Cancel the task at this await.")] = None,
    patch_time: Annotated[
        bool | None, Option("--patch-time", help="Make time.sleep and stopwatches simulated.")
    ] = None,
    paced: Annotated[
        bool, Option("--paced", help="Follow the wall clock, to serve clients from outside.")
    ] = False,
    explore: Annotated[int | None, Option(min=1, help="Run under this many seeds.")] = None,
    cancel: Annotated[bool, Option("--cancel", help="Explore cancelling each await.")] = False,
    jobs: Annotated[int, Option(min=1, help="Processes to explore with.")] = 1,
) -> None:
    """Run a script. The options are the defaults of any Simulation that it opens."""
    found = find_program(program, arguments or [], is_module)
    defaults = _given_options(chip=chip, devices=devices, seed=seed, values=values, pipes=pipes)
    defaults |= _given_options(check=check, strict=strict, cancel_at=cancel_at, dump=dump)
    defaults |= _given_options(patch_time=patch_time)
    Simulation(**defaults)  # so that a bad option is bad usage, not the program's failure
    if nproc or ranks is not None:
        found = as_job(found, nproc, ranks, defaults)
        if dump or cancel or cancel_at is not None:
            raise ArgumentError("--dump, --cancel and --cancel-at cannot be used with --nproc")
    if paced:
        if explore or cancel:
            raise ArgumentError("--paced is for one run, not for exploring")
        defaults["paced"] = True
    if explore or cancel:
        if output or dump or seed is not None or cancel_at is not None:
            raise ArgumentError(
                "-o, --dump, --seed and --cancel-at are for one run, not for exploring"
            )
        failed = runs.explore(found, defaults, explore or 1, cancel, jobs)
    else:
        if output and (output.is_dir() or os.path.realpath(output) == os.path.realpath(program)):
            raise ArgumentError(f"cannot write {output}: it is a folder, or the program itself")
        if output and not output.parent.is_dir():
            raise ArgumentError(f"cannot write {output}: there is no folder {output.parent}")
        failed = runs.once(found, defaults, output)
    raise typer.Exit(int(failed))


app.add_typer(trace_commands.app)
app.add_typer(dump_commands.app, name="dump")


@app.command()
def chips(
    name: Annotated[str | None, Argument(help="A built-in chip, or a TOML profile.")] = None,
    json: Json = False,
) -> None:
    """List the built-in chips, or one chip's constants."""
    found = [load_chip(each) for each in ([name] if name else built_in_chips())]
    if json:
        print_json(found[0] if name else found)
    else:
        console().print(chip_report(found[0]) if name else chips_report(found))


@app.command()
def predict(table: TablePath, chip: ChipName = None) -> None:
    """Print a table of operators back with predicted_us, and any errors against duration_us."""
    from . import accuracy_commands as commands

    raise typer.Exit(int(commands.predict(table, chip)))


@app.command()
def calibrate(
    table: Annotated[
        list[Path], Argument(metavar="TABLE", help="One or more CSV files of operators.")
    ],
    output: Annotated[
        Path | None, Option("-o", "--output", help="A TOML file, or a folder for several chips.")
    ] = None,
    chip: Annotated[str | None, Option(help="The chip or profile to start from.")] = None,
    fresh: Annotated[bool, Option("--fresh", help="Ignore the built-in calibration.")] = False,
    folds: Annotated[int | None, Option(min=2, help="Also cross-validate, in this many.")] = None,
) -> None:
    """Fit a chip profile to a table of measured operators."""
    from . import accuracy_commands as commands

    raise typer.Exit(int(commands.calibrate(table, output, chip, fresh, folds)))


@app.command()
def bench(
    rounds: Annotated[int, Option(min=1, help="Runs behind each median.")] = 7,
    kernels: Annotated[
        str | None, Option(metavar="GLOB", help="Compare kernels with published times instead.")
    ] = None,
    job: Annotated[
        Path | None, Option(exists=True, help="Measure the ranks of this torch script instead.")
    ] = None,
    profile: Annotated[
        Path | None,
        Option(exists=True, help="Measure opening this folder of Kineto ranks instead."),
    ] = None,
) -> None:
    """Measure npuloop's own speed beside its baselines. Needs npuloop\\[bench]."""
    if job:
        from ..bench import jobs, measure

        return console().print(measure.report(list(jobs.figures(job, rounds))))
    if profile:
        from ..bench import measure, profiles

        return console().print(measure.report(list(profiles.figures(profile, rounds))))
    if kernels:
        from ..bench import pipelines

        if not (cases := fnmatch.filter(pipelines.CASES, kernels)):
            raise ArgumentError(f"--kernels: no case matches {kernels!r}; try 'add*' or '*'")
        return console().print(pipelines.report(cases))
    if not importlib.util.find_spec("simpy"):
        raise NpuError("the baseline is SimPy: install the `bench` extra, or run `make bench`")
    from ..bench import measure, scaling, speed, traces
    from ..pytorch.import_hook import torch_npu_import_hook

    figures = [each for part in (speed, traces, scaling) for each in part.figures(rounds)]
    if importlib.util.find_spec("torch"):
        with torch_npu_import_hook():
            importlib.import_module("torch_npu")
            from ..bench import llama

            figures += llama.figures(rounds)
    return console().print(measure.report(figures))


def _given_options(**options: Any) -> dict[str, Any]:
    """Return the options that the user gave, so that the others keep their defaults."""
    return {name: value for name, value in options.items() if value is not None}


def main(arguments: list[str] | None = None) -> int:
    """Run the command with these arguments, or with the process's own, and return its status."""
    failures.replace_closed_output()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    owns_process = arguments is None
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        status: int = app(arguments or ["--help"], prog_name="npuloop", standalone_mode=False) or 0
        sys.stdout.flush()
    except failures.EXPECTED as error:
        status = failures.report_failure(error)
        failures.drop_unwritable_output()
    if status == _INTERRUPTED and owns_process and threading.active_count() > 1:
        _exit_without_joining_threads(status)
    return status


def _exit_without_joining_threads(status: int) -> None:
    """Python joins threads at exit, so one that is stuck would need a second Ctrl-C."""
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
