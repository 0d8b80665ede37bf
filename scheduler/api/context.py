"""Which simulation the calling code is in. This is kept in context variables, never in globals."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...device.errors import NpuError
from ..host.runtime import Runtime
from ..host.thread import inherited_variable
from .handles import runtime_of

if TYPE_CHECKING:
    from .simulation import Simulation


@dataclass
class Launcher:
    """What `npuloop run` or `pytest --npu` provides to the program that it runs."""

    defaults: dict[str, Any]
    """The arguments of `Simulation` that were given as flags."""
    provide: Callable[[], "Simulation"]
    """Returns the simulation for code that has opened none."""
    next_path: Callable[[], Path] | None = None
    """Returns the path to which the next trace is to be written."""
    is_paced: bool = False
    """Whether simulated time follows the wall clock."""
    collect_children: Callable[[], None] = lambda: None
    """Takes over the findings of the child processes that have ended. Raises if one has failed."""
    opened: list["Simulation"] = field(default_factory=list)
    overruled: set[str] = field(default_factory=set)
    """The defaults for which the program gave a value of its own."""


running: ContextVar["Simulation | None"] = inherited_variable("npuloop.running", None)
launcher: ContextVar[Launcher | None] = inherited_variable("npuloop.launcher", None)
exploring: ContextVar[bool] = inherited_variable("npuloop.exploring", False)


def current() -> "Simulation":
    """Return the simulation that the calling code runs in.

    Under `npuloop run`, this opens a simulation if the program has not opened one.

    Raises:
        NpuError: No simulation is running.
    """
    if simulation := running.get():
        return simulation
    if command := launcher.get():
        return command.provide()
    raise NpuError(
        "no simulation is running: call this under npu.run(main) or `with npu.Simulation():`, "
        "or start the program with `npuloop run`"
    )


def current_runtime() -> Runtime:
    return runtime_of(current())
