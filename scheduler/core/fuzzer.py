"""How a seed other than 0 perturbs the schedule. All randomness comes from here."""

import random
from typing import Any

_SLOW, _FAST = 0.25, 0.15


class Chance:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._ties = 0

    def latency(self, ns: int) -> int:
        """Mostly a jitter, but often orders of magnitude, so that no sleep is long enough."""
        draw, uniform = self._random.random(), self._random.uniform
        if draw < _SLOW:
            return round(ns * 10 ** uniform(1, 3))
        if draw < _SLOW + _FAST:
            return round(ns * 10 ** uniform(-2, 0))
        return round(ns * uniform(0.8, 1.25))

    def tie(self) -> int:
        """A rank among things that are due at one instant. No two are equal."""
        self._ties += 1
        return self._random.getrandbits(32) << 48 | self._ties

    def shuffled(self, items: list[Any]) -> list[Any]:
        return self._random.sample(items, len(items))
