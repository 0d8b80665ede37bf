"""Fits the constants of chips to measured durations.

A constant is its starting value, times a factor that the chips of a family share, times one of the
chip's own. The fit makes the errors small, as ratios, and with them those factors: so one row
cannot drag a constant far, and a chip with no row for an operator takes its family's.
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ...device.chip import Chip, Factors
from ...device.dtypes import Array
from ...device.stages import Pipeline, StagePlan

# How far each may be expected to move, as a logarithm.
CONSTANTS = {
    "lead": 0.1, "ramp": 0.7, "setup_ns": 0.7, "l2_kept": 0.5, "missed": 0.5,
    "vector_memory_share": 0.2, "cube_memory_share": 0.2, "turnaround": 0.5,
    "vector_slowdown": 0.1, "cube_slowdown": 0.2, "cube_exposed": 0.5, "row_cycles": 0.7,
    "burst_ns": 0.7, "emulated_cycles": 0.7, "vector_unaligned": 0.2, "cube_unaligned": 0.5,
}  # fmt: skip
FACTORS = {"start": 0.7, "compute": 0.25, "row": 0.7, "missed": 0.25}
_SHARES = ("l2_kept", "vector_memory_share", "cube_memory_share")
_OWN = 0.7
"""How far a chip may differ from its family, against how far that may from the starting value."""
_OF_A_CORE = ("vector_slowdown", "row_cycles", "burst_ns", "emulated_cycles", "compute", "row")
"""The chips of a family have the same cores, so these are the family's alone."""
_FIXED, _ENOUGH_OPERATORS = 1e-4, 4
_NOISE, _ROUNDS, _STEP = 0.06, 16, 0.04
_NEGLIGIBLE = 0.08
"""An operator's factor that moves less than this is left as it was."""


class Sample(NamedTuple):
    chip: str
    """A key of the chips that are being fitted."""
    operator: str
    plan: StagePlan
    ns: float


_Key = tuple[str, str, str]
"""A chip or a family, an operator or nothing, and a constant or a factor."""


def fit(chips: dict[str, Chip], samples: Sequence[Sample]) -> dict[str, Chip]:
    """Damped Gauss-Newton steps on a loss that grows only slowly for a row that is far off."""
    model = _Model(chips, samples)
    moves, damping = np.zeros(len(model.spreads)), 1.0
    errors = model.errors(moves)
    for _ in range(_ROUNDS):
        slopes = model.slopes(moves)
        weights = 1 / (_NOISE * np.hypot(errors, _NOISE))
        pull = 1 / (model.spreads * np.hypot(moves, model.spreads))
        curvature = slopes.T * weights @ slopes + np.diag(pull)
        gradient = slopes.T @ (weights * errors) + pull * moves
        for _ in range(8):
            step = np.linalg.solve(curvature + damping * np.eye(len(moves)), gradient)
            if model.loss(tried := model.errors(moves - step), moves - step) < model.loss(
                errors, moves
            ):
                moves, errors, damping = moves - step, tried, damping / 3
                break
            damping *= 5
        else:
            break
    return model.chips(moves, tidy=True)


class _Model:
    def __init__(self, chips: dict[str, Chip], samples: Sequence[Sample]) -> None:
        self._chips, self._samples = chips, samples
        self._rows = Counter((sample.chip, sample.operator) for sample in samples)
        spreads: dict[_Key, float] = {}
        for chip, operator in self._rows:
            for scope, names in (("", CONSTANTS), (operator, FACTORS)):
                for name, spread in names.items():
                    shared, own = self._keys(chip, scope, name)
                    spread *= 1 if scope else self._freedom(chip)
                    spreads[shared], spreads[own] = (
                        spread,
                        spread * (_FIXED if name in _OF_A_CORE else _OWN),
                    )
        self._index = {key: at for at, key in enumerate(spreads)}
        self.spreads = np.array(list(spreads.values()))

    def _freedom(self, chip: str) -> float:
        """Constants that earlier rows stand behind yield only to many rows of many operators."""
        earlier = sum(factors.rows for factors in self._chips[chip].operators.values())
        operators = sum(key == chip for key, _ in self._rows)
        return _FIXED if earlier and operators < _ENOUGH_OPERATORS else 1 / (1 + earlier / 10)

    def _keys(self, chip: str, operator: str, name: str) -> tuple[_Key, _Key]:
        family = f"family {self._chips[chip].family or chip}"
        return (family, operator, name), (chip, operator, name)

    def chips(
        self, moves: Array, nudge: tuple[bool, str, float] | None = None, tidy: bool = False
    ) -> dict[str, Chip]:
        """A `nudge` moves one constant, or one factor of every operator, a little further."""
        moved = defaultdict(float, zip(self._index, moves.tolist(), strict=True))

        def value(start: float, chip: str, operator: str, name: str) -> float:
            move = sum(moved[key] for key in self._keys(chip, operator, name))
            move += nudge[2] if nudge and nudge[:2] == (bool(operator), name) else 0
            if tidy and operator and abs(move) < _NEGLIGIBLE:
                return start
            new = min(start * math.exp(move), 1 if name in _SHARES else 1e9)
            return float(f"{new:.3g}") if tidy else new

        fitted = {}
        for key, chip in self._chips.items():
            operators = dict(chip.operators)
            for name in sorted({name for _, name in self._rows}):
                if self._keys(key, name, "start")[0] in self._index:
                    old = operators.get(name, Factors())
                    new = {each: value(getattr(old, each), key, name, each) for each in FACTORS}
                    operators[name] = Factors(rows=old.rows + self._rows[key, name], **new)
            constants = {name: value(getattr(chip, name), key, "", name) for name in CONSTANTS}
            fitted[key] = replace(chip, operators=operators, **constants)
        return fitted

    def errors(self, moves: Array, nudge: tuple[bool, str, float] | None = None) -> Array:
        chips = self.chips(moves, nudge)
        return np.log([priced_ns(chips[each.chip], each) / each.ns for each in self._samples])

    def slopes(self, moves: Array) -> Array:
        """A row depends on one value of each name, so one nudge of a name serves every row."""
        slopes = np.zeros((len(self._samples), len(moves)))
        for is_factor, names in ((False, CONSTANTS), (True, FACTORS)):
            for name in names:
                up, down = (self.errors(moves, (is_factor, name, by)) for by in (_STEP, -_STEP))
                for at, sample in enumerate(self._samples):
                    for key in self._keys(sample.chip, sample.operator * is_factor, name):
                        slopes[at, self._index[key]] = (up[at] - down[at]) / (2 * _STEP)
        return slopes

    def loss(self, errors: Array, moves: Array) -> float:
        return float(np.hypot(errors / _NOISE, 1).sum() + np.hypot(moves / self.spreads, 1).sum())


def priced_ns(chip: Chip, sample: Sample) -> float:
    return Pipeline(chip, sample.plan, chip.operators.get(sample.operator, Factors())).ns


def cross_validate(chips: dict[str, Chip], samples: Sequence[Sample], folds: int) -> list[float]:
    """Each sample's duration, by a fit that has not seen it. The folds are the same each time."""
    predicted, order = [0.0] * len(samples), list(range(len(samples)))
    random.Random(0).shuffle(order)
    for fold in range(min(folds, len(samples))):
        held_out = set(order[fold::folds])
        kept = [sample for at, sample in enumerate(samples) if at not in held_out]
        fitted = fit(chips, kept) if kept else chips
        for at in held_out:
            predicted[at] = priced_ns(fitted[samples[at].chip], samples[at])
    return predicted
