"""Runs a user's script as `__main__`, and gives it a simulation if it opens none."""

import asyncio
import contextlib
import contextvars
import functools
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
from ...scheduler.api.context import Launcher, current_runtime, launcher
from ...scheduler.api.explore import verdict
from ...scheduler.api.handles import runtime_of
from ...scheduler.api.simulation import Simulation, opened
from ...scheduler.check.findings import CheckError
from ...scheduler.core.sites import is_library
from ...scheduler.host.runtime import Runtime
from ...scheduler.host.thread import OnDemand, on_demand
from ...scheduler.loops.virtual import VirtualLoop
from ...scheduler.stdlib.install import stand_ins
from ...scheduler.stdlib.threads import join_threads
from ..pytorch.import_hook import torch_npu_import_hook


@dataclass
class Outcome:
    """How a script ended."""

    simulations: list[Simulation]
    error: BaseException | None
    overruled: set[str]
    """The flags for which the script gave a value of its own."""


def run_script(
    path: Path, arguments: list[str], defaults: dict[str, Any], output: Path | None = None
) -> Outcome:
    """`defaults` are the flags: arguments of `Simulation`, and `paced`."""
    return contextvars.copy_context().run(_run_script, path, arguments, defaults, output)


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))


def _run_script(
    path: Path, arguments: list[str], defaults: dict[str, Any], output: Path | None
) -> Outcome:
    provided = contextlib.ExitStack()

    @functools.cache
    def provide() -> Simulation:
        # Any task may be the first to ask, so no task's context gets the simulation.
        simulation = provided.enter_context(opened(Simulation()))
        provided.push(functools.partial(_wait_for_threads, runtime_of(simulation)))
        return simulation

    options = {name: value for name, value in defaults.items() if name != "paced"}
    next_path = _numbered(output.absolute()).__next__ if output else None
    command = Launcher(options, provide, next_path, is_paced="paced" in defaults)
    launcher.set(command)
    patch_time = options.get("patch_time", False)
    on_demand.set(OnDemand(provide, patch_time))
    linecache.checkcache(str(path))
    error = None
    with (
        stand_ins(patch_time),
        mock.patch.object(sys, "argv", [str(path), *arguments]),
        mock.patch.object(sys, "path", [str(path.resolve().parent), *sys.path]),
        mock.patch.object(asyncio.events, "new_event_loop", _new_loop),
        mock.patch.object(asyncio, "new_event_loop", _new_loop),
        contextlib.chdir("."),
        torch_npu_import_hook(),
    ):
        try:
            with provided:
                _run_as_main(path)
        except (Exception, SystemExit, KeyboardInterrupt, asyncio.CancelledError) as raised:
            error = raised
    return Outcome(command.opened, error, command.overruled)


def _wait_for_threads(runtime: Runtime, kind: object, error: object, traceback: object) -> None:
    """Python lets a script's threads finish after its last line. They still need the simulation."""
    if error is None and not runtime.baton.real_time.has_given_up:
        join_threads(runtime)


def _new_loop() -> VirtualLoop:
    return VirtualLoop(current_runtime())


def attempt(
    path: Path, arguments: list[str], defaults: dict[str, Any], seed: int, cancel_at: int | None
) -> tuple[BaseException | None, int]:
    """Make one run of an exploration, and discard what the program prints."""
    with contextlib.redirect_stdout(io.StringIO()):
        outcome = run_script(path, arguments, defaults | {"seed": seed, "cancel_at": cancel_at})
    if isinstance(outcome.error, KeyboardInterrupt):
        raise outcome.error
    if fixed := outcome.overruled & {"seed", "cancel_at"}:
        raise ArgumentError(f"cannot explore {path}: it sets `{min(fixed)}` itself")
    return verdict(outcome.simulations, outcome.error)


def _run_as_main(path: Path) -> None:
    try:
        runpy.run_path(str(path), run_name="__main__")
    except SystemExit as exit:
        if exit.code:
            raise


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
