"""Runs a user's script or module as `__main__`, and gives it a simulation if it opens none."""

import asyncio
import contextlib
import contextvars
import importlib.util
import io
import itertools
import linecache
import runpy
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from ...device.errors import ArgumentError, DeadlockError, NpuError
from ...scheduler.api.explore import verdict
from ...scheduler.api.simulation import Simulation
from ...scheduler.check.findings import CheckError
from ...scheduler.core.sites import is_library
from ..launcher.children import inherited_by_children
from ..launcher.scope import new_launcher, providing


@dataclass(frozen=True)
class Program:
    """A script or a module, and its arguments."""

    name: str
    arguments: list[str]
    is_module: bool = False

    def __str__(self) -> str:
        return self.name


@dataclass
class Outcome:
    """How a program ended."""

    simulations: list[Simulation]
    error: BaseException | None
    overruled: set[str]
    """The flags for which the program gave a value of its own."""


def find_program(name: str, arguments: list[str], is_module: bool) -> Program:
    """Raise unless the program is there. A module's package is not imported for that."""
    if not is_module and (Path(name).is_dir() or not Path(name).exists()):
        what = "is a directory" if Path(name).is_dir() else "does not exist"
        raise ArgumentError(f"expected a Python script, but {name!r} {what}")
    package = name.partition(".")[0]
    with mock.patch.object(sys, "path", [str(Path.cwd()), *sys.path]):
        if is_module and not (package.isidentifier() and importlib.util.find_spec(package)):
            raise ArgumentError(f"-m: expected the name of a module, found {name!r}")
    return Program(name, arguments, is_module)


def run_program(program: Program, defaults: dict[str, Any], output: Path | None = None) -> Outcome:
    """`defaults` are the flags: arguments of `Simulation`, and `paced`."""
    return contextvars.copy_context().run(_run_program, program, defaults, output)


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))


def _run_program(program: Program, defaults: dict[str, Any], output: Path | None) -> Outcome:
    provided = contextlib.ExitStack()
    next_path = _numbered(output.absolute()).__next__ if output else None
    command = new_launcher(defaults, provided, next_path)
    folder = Path.cwd() if program.is_module else Path(program.name).resolve().parent
    linecache.checkcache(program.name)
    error = None
    with (
        mock.patch.object(sys, "argv", [program.name, *program.arguments]),
        mock.patch.object(sys, "path", [str(folder), *sys.path]),
        contextlib.chdir("."),
        providing(command),
        inherited_by_children(command),
    ):
        try:
            with provided:
                try:
                    variables = _run_as_main(program)  # noqa: F841 (its tensors must outlive the run)
                finally:
                    command.collect_children()
        except (Exception, SystemExit, KeyboardInterrupt, asyncio.CancelledError) as raised:
            error = raised
    return Outcome(command.opened, error, command.overruled)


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


def _run_as_main(program: Program) -> object:
    """Return something that keeps the program's global variables alive."""
    try:
        if program.is_module:
            return runpy.run_module(program.name, run_name="__main__", alter_sys=True)
        return runpy.run_path(program.name, run_name="__main__")
    except SystemExit as exit:
        if exit.code:
            raise
        return exit


def _user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_library(frame)
    ]
    return traceback.StackSummary.extract(frames)


def describe(error: BaseException) -> str:
    """Describe an error. One that is not npuloop's gets the program's part of its traceback."""
    frames, notes = _user_frames(error), getattr(error, "__notes__", ())
    if isinstance(error, SystemExit):
        return (
            f"the program exited with {error.code}" if isinstance(error.code, int) else str(error)
        )
    if isinstance(error, BaseExceptionGroup):
        return "\n".join([*map(describe, error.exceptions), *notes])
    if isinstance(error, NpuError):
        placed = not frames or isinstance(error, CheckError | DeadlockError)
        at = "" if placed else f"{frames[-1].filename}:{frames[-1].lineno}: "
        return "\n".join([f"{at}{error}", *notes])
    report = traceback.TracebackException.from_exception(error)
    report.stack = traceback.StackSummary.from_list(frames)
    return "".join(report.format()).rstrip()
