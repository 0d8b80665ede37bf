"""Sweeps a kernel's parameters."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..device.errors import ArgumentError, TaskError
from ..scheduler.api.simulation import Simulation
from ..scheduler.check.findings import CheckError
from .tile.launch import Launch
from .tile.profile import Profile

Setting = dict[str, Any]


@dataclass(frozen=True)
class Tuning:
    ranked: list[tuple[Setting, Profile]]
    """The fastest first."""
    dropped: list[tuple[Setting, str]]
    """Each with the first line of its report."""

    def __str__(self) -> str:
        lines = [f"{setting}: {profile}" for setting, profile in self.ranked]
        return "\n".join(lines + [f"{setting}: dropped, {why}" for setting, why in self.dropped])


def tune(
    launch: Callable[..., Launch], space: Mapping[str, Iterable[Any]], **options: Any
) -> Tuning:
    """Call `launch(**setting)` in a new simulation for each combination of `space`.

    It makes its tensors, and returns the kernel's launch. `options` go to each `Simulation`.
    """
    ranked, dropped = [], []
    for values in itertools.product(*space.values()):
        setting = dict(zip(space, values, strict=True))
        try:
            with Simulation(**{"trace": False} | options):  # type: ignore[arg-type]
                launched = launch(**setting)
        except (CheckError, TaskError) as error:
            dropped.append((setting, str(error).splitlines()[0]))
            continue
        if not isinstance(launched, Launch) or not launched.profile:
            raise ArgumentError(f"tune: expected `launch` to return a launch, found {launched!r}")
        ranked.append((setting, launched.profile))
    return Tuning(sorted(ranked, key=lambda each: each[1].task_ns), dropped)
