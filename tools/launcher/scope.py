"""The scope in which a program that knows nothing of npuloop finds a device."""

import asyncio
import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from ...scheduler.api.context import SPAWNED_VARIABLE, Launcher, current_runtime, launcher
from ...scheduler.api.handles import runtime_of
from ...scheduler.api.simulation import Simulation, opened
from ...scheduler.host.runtime import Runtime
from ...scheduler.host.thread import OnDemand, inheriting, on_demand
from ...scheduler.loops.virtual import VirtualLoop
from ...scheduler.stdlib.install import stand_ins
from ...scheduler.stdlib.patching import stand_in_class
from ...scheduler.stdlib.threads import join_threads
from ..pytorch.import_hook import torch_npu_import_hook


def new_launcher(
    flags: dict[str, Any], scope: contextlib.ExitStack, next_path: Callable[[], Path] | None = None
) -> Launcher:
    """`flags` are arguments of `Simulation`, and `paced`. Closing `scope` ends the simulation."""

    @functools.cache
    def provide() -> Simulation:
        # Any task may be the first to ask, so no task's context gets the simulation.
        simulation = scope.enter_context(opened(Simulation()))
        scope.push(functools.partial(_wait_for_threads, runtime_of(simulation)))
        return simulation

    options = {name: value for name, value in flags.items() if name != "paced"}
    ranks_here = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get(SPAWNED_VARIABLE, "")
    if ranks_here.isdecimal():
        options.setdefault("devices", int(ranks_here))
    return Launcher(options, provide, next_path, is_paced="paced" in flags)


@contextlib.contextmanager
def providing(command: Launcher) -> Iterator[None]:
    """Within this scope, threads, event loops and torch_npu use the launcher's simulation."""
    patch_time = command.defaults.get("patch_time", False)
    with (
        inheriting({launcher: command, on_demand: OnDemand(command.provide, patch_time)}),
        stand_ins(patch_time),
        mock.patch.object(asyncio.events, "new_event_loop", _new_loop),
        mock.patch.object(asyncio, "new_event_loop", _new_loop),
        _without_uvloop(),
        torch_npu_import_hook(),
    ):
        yield


def _wait_for_threads(runtime: Runtime, kind: object, error: object, traceback: object) -> None:
    """Python lets a script's threads finish after its last line. They still need the simulation."""
    if error is None and not runtime.baton.real_time.has_given_up:
        join_threads(runtime)


def _new_loop() -> VirtualLoop:
    return VirtualLoop(current_runtime())


def _without_uvloop() -> contextlib.AbstractContextManager[object]:
    """Servers such as uvicorn pick uvloop if it is installed. They must get our loop too."""
    if "uvloop" not in sys.modules and not importlib.util.find_spec("uvloop"):
        return contextlib.nullcontext()
    uvloop = importlib.import_module("uvloop")
    return mock.patch.object(uvloop, "Loop", stand_in_class(uvloop.Loop, _new_loop, VirtualLoop))
