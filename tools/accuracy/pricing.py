"""Prices the rows of a table, and compares predictions with measurements."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...device.chip import Chip, load_chip
from ...device.errors import ArgumentError
from ...kernels.engines.manager import Engines, Solution
from ...kernels.operators.problem import plain
from .fit import Sample
from .table import Row


class Priced(NamedTuple):
    row: Row
    chip: str
    solution: Solution | None

    @property
    def sample(self) -> Sample | None:
        """If it has a duration, and a plan that can be fitted to it."""
        solution, us = self.solution, self.row.duration_us
        if not (solution and us and solution.stages):
            return None
        return Sample(self.chip, solution.problem.operator.name, solution.problem.stages, us * 1000)


class Pricing:
    def __init__(self, rows: Sequence[Row], chip_of: Callable[[Row], str]) -> None:
        self.chips: dict[str, Chip] = {}
        self.remarks = defaultdict[str, list[str]](list)
        """What was left out or ignored, and where."""
        self._engines: dict[str, Engines] = {}
        with contextlib.ExitStack() as self._closing:
            self.rows = [self._price(row, chip_of(row)) for row in rows]

    def _price(self, row: Row, chip: str) -> Priced:
        if chip not in self.chips:
            try:
                self.chips[chip] = load_chip(chip)
            except ArgumentError as error:
                raise ArgumentError(f"{row.where}: {error}; or give --chip") from None
            self._engines[chip] = Engines(self.chips[chip], (), {}, self._closing)
        try:
            operator, inputs, named, unused = row.call()
            values = plain((*inputs, *named.values()))
            solution = self._engines[chip].solve(operator, values, tuple(named))
        except ArgumentError as error:
            self.remarks[f"not priced: {error}"].append(row.where)
            return Priced(row, chip, None)
        for name in unused:
            self.remarks[f"ignored: {row.op} has no attribute {name!r}"].append(row.where)
        return Priced(row, chip, solution)


class Accuracy(NamedTuple):
    """Errors are |predicted - measured| / measured."""

    chip: str
    op: str
    rows: int
    median: float
    p90: float
    bias: float
    """The median of the signed errors: above 0 is too slow."""


def accuracies(results: Sequence[tuple[str, str, float]]) -> Iterator[Accuracy]:
    """From a chip, an operator and predicted over measured: for each pair, each chip, and all."""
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
