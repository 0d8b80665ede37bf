"""Which simulation the calling code is in. It travels in context variables, never in globals."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...device.errors import NpuError

if TYPE_CHECKING:
    from .simulation import Simulation


@dataclass
class Launcher:
    """What `npuloop run` offers the program that it runs."""

    defaults: dict[str, Any]
    provide: Callable[[], "Simulation"]
    """The simulation for code that opened none."""
    next_path: Callable[[], Path] | None = None
    """Where the next trace is to be written."""
    opened: list["Simulation"] = field(default_factory=list)
    overruled: set[str] = field(default_factory=set)
    """The defaults for which the program gave a value of its own."""


running: ContextVar["Simulation | None"] = ContextVar("npuloop.running", default=None)
launcher: ContextVar[Launcher | None] = ContextVar("npuloop.launcher", default=None)
exploring: ContextVar[bool] = ContextVar("npuloop.exploring", default=False)


def current() -> "Simulation":
    """The running simulation."""
    if simulation := running.get():
        return simulation
    if offer := launcher.get():
        return offer.provide()
    raise NpuError(
        "no simulation is running: call this under npu.run(main) or `with npu.Simulation():`, "
        "or start the program with `npuloop run`"
    )
