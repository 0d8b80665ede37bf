"""Sweeps a kernel's parameters."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..device.errors import ArgumentError, TaskError
from ..scheduler.api.simulation import Simulation
from ..scheduler.check.findings import CheckError
from .tile.execution import Launch
from .tile.profile import Profile

Setting = dict[str, Any]


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`. `str()` of it has a line for each setting."""

    ranked: list[tuple[Setting, Profile]]
    """Each setting that ran without a fault, and its profile. The fastest comes first."""
    dropped: list[tuple[Setting, str]]
    """Each setting that had a finding or a failed task, and the first line of that error."""

    def __str__(self) -> str:
        lines = [f"{setting}: {profile}" for setting, profile in self.ranked]
        return "\n".join(lines + [f"{setting}: dropped, {why}" for setting, why in self.dropped])


def tune(
    launch: Callable[..., Launch], space: Mapping[str, Iterable[Any]], **options: Any
) -> Tuning:
    """Time a kernel with every combination of some parameters, each in a new simulation.

    Args:
        launch: Called as `launch(**setting)` inside the simulation. It makes its tensors,
            launches the kernel, and returns the `Launch`.
        space: The values to try for each parameter, such as `{"tile": [512, 1024]}`.
        **options: Passed to each `Simulation`. `trace` is off by default.

    Returns:
        The settings ranked by time, and those dropped for a finding or a `TaskError`.

    Raises:
        ArgumentError: `launch` did not return the `Launch` of a kernel that ran.
    """
    ranked = []
    dropped = []
    for values in itertools.product(*space.values()):
        setting = dict(zip(space, values, strict=True))
        try:
            with Simulation(**{"trace": False} | options):  # type: ignore[arg-type]
                launched = launch(**setting)
        except Exception as error:
            # A faulty kernel may make `launch` itself fail, as when that checks the values.
            errors = [each for each in getattr(error, "findings", ()) if each.severity == "error"]
            if not (errors or isinstance(error, CheckError | TaskError)):
                raise
            why = error if isinstance(error, CheckError | TaskError) else errors[0]
            dropped.append((setting, str(why).splitlines()[0]))
            continue
        if not isinstance(launched, Launch) or not launched.profile:
            raise ArgumentError(f"tune: expected `launch` to return a launch, found {launched!r}")
        ranked.append((setting, launched.profile))
    return Tuning(sorted(ranked, key=lambda each: each[1].task_ns), dropped)
