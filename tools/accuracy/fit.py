"""Fits the constants of chips to measured durations.

A constant is its starting value, times a factor that the chips of a family share, times a factor of
the chip's own. The fit minimizes the errors, taken as ratios, and also keeps those factors near 1.
So one row cannot move a constant far. An operator's factors belong to the whole family.
A "move" is the logarithm of such a factor, and its "spread" is how large it may well be.
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ...device.chip import Chip, Factors
from ...device.dtypes import Array
from ...device.l2 import COLD, L2State
from ...device.stages import Pipeline, StagePlan

# The spread of each constant of a chip, and below, of each factor of an operator.
CONSTANTS = {
    "lead": 0.1, "ramp": 0.7, "setup_ns": 0.7, "l2_kept": 0.5, "write_back": 0.3,
    "vector_memory_share": 0.2, "cube_memory_share": 0.2, "turnaround": 0.2,
    "vector_slowdown": 0.1, "cube_slowdown": 0.2, "cube_exposed": 0.5, "row_cycles": 0.7,
    "burst_ns": 0.7, "emulated_cycles": 0.7, "vector_unaligned": 0.2, "cube_unaligned": 0.5,
}  # fmt: skip
FACTORS = {"start": 0.7, "compute": 0.25, "row": 0.7, "memory": 0.1}
_FRACTIONS = ("l2_kept", "vector_memory_share", "cube_memory_share")
"""The constants that cannot be above 1."""
_CHIP_SPREAD = 0.7
"""The spread of a chip's own move, as a fraction of the spread of its family's move."""
_SHARED = ("vector_slowdown", "row_cycles", "burst_ns", "emulated_cycles", *FACTORS)
"""A family's chips have the same cores and kernels, so only the family's move applies to these."""
_FIXED = 1e-4
"""A scale of a spread that is so small that the value stays as it is."""
_ENOUGH_OPERATORS = 4
_NOISE = 0.08
"""The loss is quadratic for errors below this, and linear above."""
_ROUNDS = 16
_STEP = 0.04
"""The step of the finite differences."""
_NEGLIGIBLE = 0.05
"""An operator's factor that moves less than this is left as it was."""


class Sample(NamedTuple):
    """One measured duration, with the stage plan that should predict it."""

    chip: str
    """A key of the chips that are being fitted."""
    operator: str
    plan: StagePlan
    ns: float
    l2: L2State = COLD
    weight: float = 1


_Key = tuple[str, str, str]
"""The key of a move: a chip or family, an operator or "", and a factor or constant."""


def fit(chips: dict[str, Chip], samples: Sequence[Sample]) -> dict[str, Chip]:
    """Return the chips with their constants fitted to the samples.

    The method is damped Gauss-Newton, on a loss that grows only slowly for a row that is far off.
    """
    model = _Model(chips, samples)
    moves = np.zeros(len(model.spreads))
    damping = 1.0
    errors = model.errors(moves)
    for _ in range(_ROUNDS):
        jacobian = model.jacobian(moves)
        weights = model.weights / (_NOISE * np.hypot(errors, _NOISE))
        prior_weights = 1 / (model.spreads * np.hypot(moves, model.spreads))
        curvature = jacobian.T * weights @ jacobian + np.diag(prior_weights)
        gradient = jacobian.T @ (weights * errors) + prior_weights * moves
        for _ in range(8):
            step = np.linalg.solve(curvature + damping * np.eye(len(moves)), gradient)
            new_moves = moves - step
            new_errors = model.errors(new_moves)
            if model.loss(new_errors, new_moves) < model.loss(errors, moves):
                moves, errors = new_moves, new_errors
                damping /= 3
                break
            damping *= 5
        else:
            break
    return model.chips(moves, rounded=True)


class _Model:
    """The errors of the samples as a function of a vector of moves."""

    def __init__(self, chips: dict[str, Chip], samples: Sequence[Sample]) -> None:
        self._chips = chips
        self._samples = samples
        self.weights = np.array([sample.weight for sample in samples])
        self._rows = Counter((sample.chip, sample.operator) for sample in samples)
        spreads: dict[_Key, float] = {}
        for chip, operator in self._rows:
            for scope, names in (("", CONSTANTS), (operator, FACTORS)):
                for name, spread in names.items():
                    shared, own = self._keys(chip, scope, name)
                    spread *= 1 if scope else self._spread_scale(chip)
                    spreads[shared] = spread
                    spreads[own] = spread * (_FIXED if name in _SHARED else _CHIP_SPREAD)
        self._index = {key: at for at, key in enumerate(spreads)}
        self.spreads = np.array(list(spreads.values()))

    def _spread_scale(self, chip: str) -> float:
        """Constants that were fitted before should move only for many rows of many operators."""
        earlier = sum(factors.rows for factors in self._chips[chip].operators.values())
        operators = sum(key == chip for key, _ in self._rows)
        return _FIXED if earlier and operators < _ENOUGH_OPERATORS else 1 / (1 + earlier / 10)

    def _keys(self, chip: str, operator: str, name: str) -> tuple[_Key, _Key]:
        """Return the keys of the family's move and of the chip's own move."""
        family = f"family {self._chips[chip].family or chip}"
        return (family, operator, name), (chip, operator, name)

    def chips(
        self, moves: Array, nudge: tuple[bool, str, float] | None = None, rounded: bool = False
    ) -> dict[str, Chip]:
        """Apply the moves to the chips.

        A `nudge` is (is_factor, name, amount). It moves one constant, or one factor of every
        operator, a little further. `rounded` gives the values as a profile stores them.
        """
        moved = defaultdict(float, zip(self._index, moves.tolist(), strict=True))

        def value(start: float, chip: str, operator: str, name: str) -> float:
            move = sum(moved[key] for key in self._keys(chip, operator, name))
            move += nudge[2] if nudge and nudge[:2] == (bool(operator), name) else 0
            if rounded and operator and abs(move) < _NEGLIGIBLE:
                return start
            new = min(start * math.exp(move), 1 if name in _FRACTIONS else 1e9)
            return float(f"{new:.3g}") if rounded else new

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
        """Return the logarithm of predicted over measured, for each sample."""
        chips = self.chips(moves, nudge)
        return np.log([priced_ns(chips[each.chip], each) / each.ns for each in self._samples])

    def jacobian(self, moves: Array) -> Array:
        """Return the derivative of each error by each move.

        A row depends on only one value of each name, so one nudge of a name serves every row.
        """
        jacobian = np.zeros((len(self._samples), len(moves)))
        for is_factor, names in ((False, CONSTANTS), (True, FACTORS)):
            for name in names:
                up, down = (self.errors(moves, (is_factor, name, by)) for by in (_STEP, -_STEP))
                for at, sample in enumerate(self._samples):
                    operator = sample.operator if is_factor else ""
                    for key in self._keys(sample.chip, operator, name):
                        jacobian[at, self._index[key]] = (up[at] - down[at]) / (2 * _STEP)
        return jacobian

    def loss(self, errors: Array, moves: Array) -> float:
        return float(
            self.weights @ np.hypot(errors / _NOISE, 1) + np.hypot(moves / self.spreads, 1).sum()
        )


def priced_ns(chip: Chip, sample: Sample) -> float:
    """Return the duration that `chip` predicts for a sample."""
    return Pipeline(chip, sample.plan, chip.operators.get(sample.operator, Factors()), sample.l2).ns


def cross_validate(
    chips: dict[str, Chip], samples: Sequence[Sample], folds: int,
    group_of: Callable[[Sample], Hashable] = lambda sample: (sample.chip, sample.plan),
) -> list[float]:  # fmt: skip
    """Predict each sample by a fit that has seen none of its group, which is the same call.

    The folds are the same each time.
    """
    groups = list(dict.fromkeys(map(group_of, samples)))
    random.Random(0).shuffle(groups)
    predicted = [0.0] * len(samples)
    for fold in range(min(folds, len(groups))):
        held_out = set(groups[fold::folds])
        kept = [sample for sample in samples if group_of(sample) not in held_out]
        fitted = fit(chips, kept) if kept else chips
        for at, sample in enumerate(samples):
            if group_of(sample) in held_out:
                predicted[at] = priced_ns(fitted[sample.chip], sample)
    return predicted
