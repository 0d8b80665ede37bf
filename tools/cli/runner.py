"""Runs a user's script or module as `__main__`, and gives it a simulation if it opens none."""

import asyncio
import contextlib
import contextvars
import dataclasses
import importlib.util
import io
import itertools
import linecache
import os
import runpy
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec

from ...device.errors import ArgumentError
from ...scheduler.api.context import Launcher
from ...scheduler.api.explore import verdict
from ...scheduler.api.simulation import Simulation
from ...scheduler.trace.trace import Trace
from ..launcher.children import inherited_by_children, torch_version
from ..launcher.ranks import run_ranks
from ..launcher.scope import new_launcher, providing
from ..pytorch.backend.versions import SUPPORTED

_MOST_PROCESSES = 128
_RANK_MAIN = f"from {__package__}.rank import main; main()"


@dataclass(frozen=True)
class Program:
    """A script or a module, and its arguments."""

    name: str
    arguments: list[str]
    is_module: bool = False
    nproc: int | None = None
    """If given, the program is a job of this many ranks."""
    ranks: tuple[int, ...] = ()
    """The ranks that run, if not all do."""

    @property
    def folder(self) -> Path:
        """What Python puts first on the program's import path."""
        return Path.cwd() if self.is_module else Path(self.name).resolve().parent

    @property
    def is_pytest(self) -> bool:
        return Path(self.name).name == "pytest"

    def __str__(self) -> str:
        return self.name


@dataclass
class Outcome:
    """How a program ended."""

    simulations: list[Simulation]
    error: BaseException | None
    overruled: set[str]
    """The flags for which the program gave a value of its own."""
    job_traces: list[Trace]


def find_program(name: str, arguments: list[str], is_module: bool) -> Program:
    """Raise unless the program is there. A module's package is not imported for that."""
    if not (is_module or Path(name).exists()) and (command := _python_command(name)):
        name = command
    if not is_module and (Path(name).is_dir() or not Path(name).exists()):
        what = "is a directory" if Path(name).is_dir() else "does not exist"
        raise ArgumentError(f"expected a Python script, but {name!r} {what}")
    package = name.partition(".")[0]
    with mock.patch.object(sys, "path", [str(Path.cwd()), *sys.path]):
        if is_module and not (package.isidentifier() and importlib.util.find_spec(package)):
            raise ArgumentError(f"-m: expected the name of a module, found {name!r}")
    program = Program(name, list(arguments), is_module)
    if program.is_pytest:
        # pytest warns that it cannot rewrite the plugins that we have imported, such as anyio.
        end = arguments.index("--") if "--" in arguments else len(arguments)
        program.arguments[end:end] = "-W", "ignore:Module already imported"
    return program


def _python_command(name: str) -> str | None:
    """Return the script behind a command of this environment, such as `torchrun`."""
    path = shutil.which(name, path=sysconfig.get_path("scripts"))
    with open(path or os.devnull, "rb") as file:
        return path if file.read(2) == b"#!" else None


def as_job(
    program: Program, nproc: int | None, ranks: str | None, defaults: dict[str, Any]
) -> Program:
    """Check `--nproc` and `--ranks`."""
    if nproc is None:
        raise ArgumentError("--ranks: expected --nproc too, which gives the size of the job")
    if not torch_version():
        raise ArgumentError(
            f"--nproc starts the ranks of torch.distributed, and needs torch {SUPPORTED}; "
            "without torch, use sim.run_ranks"
        )
    chosen = [] if ranks is None else [each.strip() for each in ranks.split(",")]
    if not all(each.isdecimal() and int(each) < nproc for each in chosen):
        raise ArgumentError(f"--ranks: expected numbers from 0 to {nproc - 1}, found {ranks!r}")
    numbers = tuple(sorted(set(map(int, chosen))))
    if 0 < len(numbers) < nproc and defaults.get("values", True):
        raise ArgumentError("--ranks needs --no-values: the other ranks compute nothing to send")
    if len(numbers or range(nproc)) > _MOST_PROCESSES:
        raise ArgumentError(
            f"--nproc: expected at most {_MOST_PROCESSES} processes, found {nproc}; "
            "add --no-values --ranks 0 to let one rank stand for all"
        )
    return dataclasses.replace(program, nproc=nproc, ranks=numbers)


def run_program(program: Program, defaults: dict[str, Any], output: Path | None = None) -> Outcome:
    """`defaults` are the flags: arguments of `Simulation`, and `paced`."""
    return contextvars.copy_context().run(_run_program, program, defaults, output)


def numbered(path: Path) -> Iterator[Path]:
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))


def _run_program(program: Program, defaults: dict[str, Any], output: Path | None) -> Outcome:
    provided = contextlib.ExitStack()
    next_path = numbered(output.absolute()).__next__ if output else None
    command = new_launcher(defaults, provided, next_path)
    linecache.checkcache(program.name)
    error = None
    with (
        mock.patch.object(sys, "argv", [program.name, *program.arguments]),
        mock.patch.object(sys, "path", [str(program.folder), *sys.path]),
        contextlib.chdir("."),
        providing(command),
        inherited_by_children(command),
    ):
        try:
            with provided:
                try:
                    variables = _start(program, command)  # noqa: F841 (they must outlive the run)
                finally:
                    command.collect_children(sys.exception())
        except (Exception, SystemExit, KeyboardInterrupt, asyncio.CancelledError) as raised:
            error = raised
    return Outcome(command.opened, error, command.overruled, command.job_traces)


def attempt(
    program: Program, defaults: dict[str, Any], seed: int, cancel_at: int | None
) -> tuple[BaseException | None, int]:
    """Make one run of an exploration, and discard what the program prints."""
    with contextlib.redirect_stdout(io.StringIO()):
        outcome = run_program(program, defaults | {"seed": seed, "cancel_at": cancel_at})
    if isinstance(outcome.error, KeyboardInterrupt):
        raise outcome.error
    if fixed := outcome.overruled & {"seed", "cancel_at"}:
        raise ArgumentError(f"cannot explore {program}: it sets `{min(fixed)}` itself")
    return verdict(outcome.simulations, outcome.error)


def _start(program: Program, command: Launcher) -> object:
    if program.nproc is None:
        return run_as_main(program)
    arguments = [sys.executable, "-P", "-c", _RANK_MAIN, msgspec.json.encode(program).decode()]
    run_ranks(command, arguments, program.nproc, program.ranks or range(program.nproc))
    return None


def run_as_main(program: Program) -> object:
    """Return something that keeps the program's global variables alive."""
    try:
        if program.is_module:
            return runpy.run_module(program.name, run_name="__main__", alter_sys=True)
        return runpy.run_path(program.name, run_name="__main__")
    except SystemExit as exit:
        if exit.code:
            raise
        return exit
