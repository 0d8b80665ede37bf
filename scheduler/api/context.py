"""Which simulation the calling code is in. This is kept in context variables, never in globals."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...device.errors import NpuError
from ..host.runtime import Runtime
from ..host.thread import inherited_variable
from ..trace.trace import Trace
from .handles import runtime_of

if TYPE_CHECKING:
    from ..job.rank import Rank
    from .simulation import Simulation

SPAWNED_VARIABLE = "NPULOOP_SPAWNED"
"""In the environment of a child process: how many children were started together with it."""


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
    collect_children: Callable[[BaseException | None], None] = lambda error: None
    """Takes over the findings of the child processes that have ended. Raises if one has failed.
    It gets the error of the program that started them."""
    folder: Path | None = None
    """Where the processes of the run leave their reports."""
    running_ranks: tuple[int, ...] = ()
    """The ranks that stand for all those of a job, if only some run."""
    job_name: str = ""
    """The name of the first job that this process was a rank of."""
    rank_joined: Callable[["Rank"], None] = lambda rank: None
    job_traces: list[Trace] = field(default_factory=list)
    """The trace of each job that child processes have run."""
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
