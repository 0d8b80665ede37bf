"""Perturbs the schedule under a seed other than 0. All of a run's randomness comes from here."""

import random
from typing import TypeVar

_Item = TypeVar("_Item")
_SHARE_SLOW = 0.25
_SHARE_FAST = 0.15


class ScheduleFuzzer:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._ties = 0

    def make_distinct(self, rank: int) -> None:
        """Draw other numbers than the other ranks of a job, which have the same seed."""
        self._random.seed(f"{self._random.random()} on {rank}")

    def latency(self, ns: int) -> int:
        """Return a random duration in place of `ns`.

        Most results are close to `ns`. Many are orders of magnitude away, so that a program
        cannot hide a missing wait behind a sleep.
        """
        draw = self._random.random()
        uniform = self._random.uniform
        if draw < _SHARE_SLOW:
            return round(ns * 10 ** uniform(1, 3))
        if draw < _SHARE_SLOW + _SHARE_FAST:
            return round(ns * 10 ** uniform(-2, 0))
        return round(ns * uniform(0.8, 1.25))

    def break_tie(self) -> int:
        """Return a random rank among the actions of one instant. No two ranks are equal."""
        self._ties += 1
        return self._random.getrandbits(32) << 48 | self._ties

    def shuffled(self, items: list[_Item]) -> list[_Item]:
        return self._random.sample(items, len(items))
