"""Which runs of a test its `npu` markers and the command line ask for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from ...device.errors import ArgumentError, expect, whole_number

SEED_PARAMETER = "npu_seed"
COUNT_ONLY = 0
"""The `cancel_at` of a run that counts its awaits and cancels none."""


@dataclass(frozen=True)
class Plan:
    """The runs that make up one pytest item.

    Attributes:
        options: The arguments of `Simulation`, other than `seed` and `cancel_at`.
        seeds: The test runs once with each of these.
        cancel_at: The await at which each of those runs is cancelled, or None.
        cancels_each_await: Whether the first seed also gets a run for each of its awaits.
        explores: Whether exploration chose the seeds. Timing assertions ask this.
    """

    options: dict[str, Any]
    seeds: Sequence[int]
    cancel_at: int | None
    cancels_each_await: bool
    explores: bool

    @property
    def has_many_runs(self) -> bool:
        return self.cancels_each_await or len(self.seeds) > 1


def marker_options(item: pytest.Item) -> dict[str, Any] | None:
    """Merge the test's `npu` markers, of which the closest wins. Return None if it has none."""
    if not (markers := list(item.iter_markers("npu"))):
        return None
    if any(marker.args for marker in markers):
        raise ArgumentError('mark.npu: expected keywords, as in npu(chip="910B2")')
    return {key: value for marker in reversed(markers) for key, value in marker.kwargs.items()}


def explored_seeds(explore: Any, config: pytest.Config) -> Sequence[int]:
    """Return the seeds of `explore=N`, or the one that `--npu-seed` puts in their place."""
    seeds = range(whole_number(explore, "mark.npu explore", 1))
    chosen = config.getoption("npu_seed")
    return seeds if chosen is None else [chosen]


def plan_of(item: pytest.Item) -> Plan | None:
    """Return the runs of a marked test, or None for an unmarked one."""
    if (options := marker_options(item)) is None:
        return None
    explore = options.pop("explore", None)
    cancel = options.pop("cancel", False)
    expect(cancel, bool, "mark.npu cancel")

    chosen_seed = item.config.getoption("npu_seed")
    marked_seed = options.pop("seed", 0)
    seeds: Sequence[int] = [marked_seed if chosen_seed is None else chosen_seed]
    if explore is not None:
        seeds = explored_seeds(explore, item.config)
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if SEED_PARAMETER in parameters:  # Each seed is an item of its own.
        seed = parameters[SEED_PARAMETER]
        cancel = cancel and seed == seeds[0]
        seeds = [seed]

    cancel_at = options.pop("cancel_at", None)
    if (chosen_await := item.config.getoption("npu_cancel_at")) is not None:
        cancel_at = chosen_await
    return Plan(
        options,
        seeds,
        cancel_at,
        cancels_each_await=cancel and cancel_at is None,
        explores=explore is not None or chosen_seed is not None,
    )
