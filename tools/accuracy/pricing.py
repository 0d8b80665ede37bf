"""Prices the rows of a table, and compares predictions with measurements."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...device.chip import Chip, load_chip
from ...device.errors import ArgumentError
from ...device.l2 import COLD, L2State
from ...kernels.definitions.problem import definition_of
from ...kernels.engines.manager import Engines, Solution
from ..prices.sequence import KernelSequence
from .fit import Sample
from .table import Row

_STEP_WEIGHT = 40
"""A whole step counts for about this many rows of a table."""
_LEAST_WEIGHT, _MOST_WEIGHT = 0.15, 8
_LONG_KERNEL_NS = 1e6


class Priced(NamedTuple):
    """A row of a table with its predicted cost. `solution` is None if it could not be priced."""

    row: Row
    chip: str
    solution: Solution | None
    l2: L2State = COLD

    @property
    def name(self) -> str:
        """The operator, or the family of kernels, whose factors price the row."""
        assert self.solution
        definition = definition_of(self.solution.problem.operator)
        return definition.timed_as if definition.is_only_timed else definition.name

    @property
    def sample(self) -> Sample | None:
        """The row as an input of the fit, or None if it lacks a duration or a stage plan."""
        solution = self.solution
        us = self.row.duration_us
        if not (solution and us and solution.stages) or solution.cost.basis == "estimated":
            return None
        return Sample(self.chip, self.name, solution.problem.stages, us * 1000, self.l2)


class Pricing:
    """The rows of a table, each priced by the engines of the chip that `chip_of` names for it.

    Attributes:
        rows: The priced rows, in order.
        chips: The profiles that were loaded, by the names that `chip_of` gave.
        remarks: For each reason to skip a row or ignore an attribute, the rows that it applies to.
    """

    def __init__(self, rows: Sequence[Row], chip_of: Callable[[Row], str]) -> None:
        self.chips: dict[str, Chip] = {}
        self.remarks = defaultdict[str, list[str]](list)
        self._engines: dict[str, Engines] = {}
        self._sequences: dict[tuple[str, str], KernelSequence] = {}
        with contextlib.ExitStack() as self._closing:
            self.rows = [self._price(row, chip_of(row)) for row in rows]

    def measured(self) -> list[tuple[Row, Sample]]:
        """Return the rows that can be fitted. A step's kernels weigh by their share of its time."""
        step_ns = defaultdict[str, float](float)
        pairs = [(each.row, sample) for each in self.rows if (sample := each.sample)]
        for row, sample in pairs:
            step_ns[row.step] += row.count * sample.ns

        def weight(row: Row, sample: Sample) -> float:
            if not row.step:  # Long kernels decide the time of a step.
                return math.sqrt(max(sample.ns / _LONG_KERNEL_NS, 1))
            share = row.count * sample.ns / step_ns[row.step]
            return min(_LEAST_WEIGHT + _STEP_WEIGHT * share, _MOST_WEIGHT)

        return [(row, sample._replace(weight=weight(row, sample))) for row, sample in pairs]

    def _price(self, row: Row, chip: str) -> Priced:
        if chip not in self.chips:
            try:
                self.chips[chip] = load_chip(chip)
            except ArgumentError as error:
                raise ArgumentError(f"{row.where}: {error}; or give --chip") from None
            self._engines[chip] = Engines(self.chips[chip], (), {}, self._closing)
        try:
            if not row.call:
                raise ArgumentError(row.unreadable)
            solution, unused = row.call.solve(self._engines[chip])
        except ArgumentError as error:
            self.remarks[f"not priced: {error}"].append(row.where)
            return Priced(row, chip, None)
        for name in () if row.kernel else unused:
            self.remarks[f"ignored: {row.op} has no attribute {name!r}"].append(row.where)
        l2 = row.l2
        if row.kernel and not l2:
            if (chip, row.step) not in self._sequences:
                self._sequences[chip, row.step] = KernelSequence(self.chips[chip])
            l2 = self._sequences[chip, row.step].run(row.kernel)
        if l2 and solution.with_l2:
            return Priced(row, chip, solution.with_l2(l2), l2)
        return Priced(row, chip, solution)


class StepAccuracy(NamedTuple):
    """How well the kernels of a whole step are predicted. Each figure is a share of their time."""

    measured_us: float
    priced: float
    error: float
    """The error of the sum. A kernel that is not priced counts as 0."""
    absolute_error: float
    """The kernels' absolute errors added up, so that none makes up for another."""


def step_accuracy(rows: Iterable[tuple[Row, float | None]]) -> StepAccuracy:
    """Compare a profile's kernels with their predicted microseconds."""
    times = [
        (row.count * row.duration_us, None if us is None else row.count * us)
        for row, us in rows
        if row.duration_us and not row.is_collective
    ]
    whole = sum(measured for measured, _ in times)
    errors = [(us or 0) - measured for measured, us in times]
    priced = sum(measured for measured, us in times if us is not None)
    return StepAccuracy(
        whole, *(us / (whole or 1) for us in (priced, sum(errors), sum(map(abs, errors))))
    )


class Accuracy(NamedTuple):
    """The errors of a group of rows. An error is |predicted - measured| / measured."""

    chip: str
    op: str
    rows: int
    median: float
    p90: float
    bias: float
    """The median of the signed errors. Above 0, the predictions are too long."""


def accuracies(results: Sequence[tuple[str, str, float]]) -> Iterator[Accuracy]:
    """Yield the accuracy of each operator on each chip, then of each chip, then of all the chips.

    Each result is a chip, an operator, and the predicted duration divided by the measured one.
    """
    groups = defaultdict(list)
    for chip, op, ratio in sorted(results):
        groups[chip, op].append(ratio - 1)
    for chip, _, ratio in sorted(results):
        groups[chip, "all"].append(ratio - 1)
    if len({chip for chip, *_ in results}) > 1:
        groups["all", "all"] = [ratio - 1 for *_, ratio in results]
    for key, errors in groups.items():
        median, p90 = np.percentile(np.abs(errors), [50, 90])
        yield Accuracy(*key, len(errors), median, p90, float(np.median(errors)))
