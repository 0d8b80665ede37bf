"""Finds the first operator whose outputs went wrong."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...device.dtypes import Array, DataType, poison
from ...device.errors import ArgumentError, DumpError
from ...device.text import printable_lines
from ...scheduler.debug.dumps.config import STATISTICS
from ...scheduler.debug.dumps.format import DumpedTensor
from ...scheduler.debug.dumps.statistics import numbers, shown, statistics
from .reading import Dumped, Source, read_dumps

# The default relative tolerances.
_RTOL_BY_DTYPE = {DataType.FLOAT16: 5e-3, DataType.BF16: 4e-2, DataType.DOUBLE: 1e-9}
_RTOL_OF_OTHER_DTYPES = 1e-4
_RTOL_OF_STATISTICS = 5e-3
_MASK_MAGNITUDE = 1e4
"""Values this large are taken for a mask's, which say nothing about the scale of the others."""
_MEASURES = ("Max", "Min", "Avg", "L2norm")
_INFINITY_COUNTS = ("Negative Inf", "Positive Inf")
_COUNTS = ("Nan", *_INFINITY_COUNTS)
_MAX_LISTED = 5

_Row = dict[str, Any]
"""The shape and the statistics of one tensor, as `Dumped.statistics` gives them."""


@dataclass(frozen=True)
class Comparison:
    """The result of `compare_dumps`. Print it for a short report.

    Attributes:
        first: The dump of the first operator that went wrong, or None if all are fine.
        why: What is wrong with that operator, or "".
        site: The location and the text of the line that launched it, or "" if they are unknown.
        compared: How many operators were checked, up to and including that one.
        unmatched: The names of the operators that only one of the two runs has.
    """

    first: Dumped | None
    why: str
    site: str
    compared: int
    unmatched: list[str]

    def __str__(self) -> str:
        if self.first:
            lines = [f"{self.first.name}, after {self.compared - 1} that are fine: {self.why}"]
            if self.site:
                lines.append(f"  {self.site}")
            lines.append(f"  {self.first.path}")
        else:
            lines = [f"All {self.compared} operators are fine."]
        if self.unmatched:
            names = ", ".join(self.unmatched[:_MAX_LISTED])
            more = ", ..." if len(self.unmatched) > _MAX_LISTED else ""
            lines.append(f"{len(self.unmatched)} are on one side only: {names}{more}")
        return printable_lines(lines)


def compare_dumps(
    reference: Source,
    other: Source | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Comparison:
    """Find the first operator whose outputs differ between two runs, or that overflows in one run.

    Operators are paired by device, type and name. An output with a NaN always counts as wrong, and
    so does a task that faulted. If either run dumped only statistics, those are compared.

    Args:
        reference: The dumps of the good run: a file, a folder or a `MemorySink`. With no `other`,
            this is the run to search for an overflow.
        other: The dumps of the run to check against `reference`.
        rtol: The relative tolerance. The default suits the less precise of the two dtypes, and
            integers must be equal.
        atol: The absolute tolerance. The default is `rtol` times the reference's mean magnitude,
            or for statistics its largest magnitude.

    Returns:
        The first operator that went wrong, if any, and why.

    Raises:
        ArgumentError: A tolerance is not a finite number of 0 or more, or a source is neither a
            path nor a `MemorySink`.
        DumpError: A dump cannot be read, or there are no outputs to compare.
    """
    _check_tolerance(rtol)
    _check_tolerance(atol)
    expected = _operator_dumps(reference)
    actual = _operator_dumps(reference if other is None else other)
    both_are_single = len(expected) == len(actual) == 1
    if both_are_single and not all(each.type for each in (*expected.values(), *actual.values())):
        # A renamed file has no type or name to be paired by.
        actual = dict(zip(expected, actual.values(), strict=True))
    unmatched = [
        each.name
        for key, each in (expected | actual).items()
        if key not in expected or key not in actual
    ]
    faults = [each for each in read_dumps(other or reference) if each.is_fault]
    fault = min(faults, key=lambda each: each.task_id, default=None)
    compared = 0
    for key, found in actual.items():
        if key not in expected or (fault and found.task_id > fault.task_id):
            continue
        why = _check_outputs(None if other is None else expected[key], found, rtol, atol)
        if why is not None:
            compared += 1
        if why:
            return Comparison(found, why, _site(found), compared, unmatched)
    if fault:
        why = "it faulted: " + fault.read().message.partition("\n")[0]
        return Comparison(fault, why, _site(fault), compared + 1, unmatched)
    if not compared:
        raise DumpError(
            "there is nothing to compare: the latest runs dumped no outputs, or none in common"
        )
    return Comparison(None, "", "", compared, unmatched)


def _check_tolerance(tolerance: object) -> None:
    if tolerance is None:
        return
    if not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
        raise ArgumentError(f"expected a tolerance of 0 or more, found {tolerance!r}")


def _site(dumped: Dumped) -> str:
    attributes = dumped.read().attributes if dumped.has_tensors else {}
    return f"{attributes.get('site', '')}  {attributes.get('source', '')}".strip()


def _operator_dumps(source: Source) -> dict[tuple[Any, ...], Dumped]:
    """Key the dumps that are not of faults by device, type, name and occurrence of that name."""
    occurrences = Counter[tuple[Any, ...]]()
    dumps = {}
    for each in read_dumps(source):
        if not each.is_fault:
            key = each.device, each.type, each.name
            occurrences[key] += 1
            dumps[*key, occurrences[key]] = each
    return dumps


def _check_outputs(
    expected: Dumped | None, found: Dumped, rtol: float | None, atol: float | None
) -> str | None:
    """Say what is wrong with an operator's outputs. With no `expected`, look for an overflow.

    Return "" if the outputs are fine, and None if the dumps hold nothing to judge them by.
    """
    dumps = [expected, found] if expected else [found]
    has_values = all(each.has_tensors for each in dumps)
    sides: list[list[Any]]
    if has_values:
        sides = [_output_tensors(each) for each in dumps]
        rows = [statistics(each) | {"shape": each.array.shape} for each in sides[-1]]
    else:
        sides = [_rows(each, "output") for each in dumps]
        rows = sides[-1]
        if not any(row.keys() & set(STATISTICS) for side in sides for row in side):
            return None
    if not all(sides):
        return None
    expected_outputs, found_outputs = sides[0], sides[-1]
    if len(expected_outputs) != len(found_outputs):
        return f"it has {len(found_outputs)} outputs, not {len(expected_outputs)}"
    for index, row in enumerate(rows):
        if count := row.get("Nan"):
            why = f"has NaN in {_share(count, row)}"
        elif not expected:
            why = _overflow(found, row)
        elif has_values:
            why = _value_difference(expected_outputs[index], found_outputs[index], rtol, atol)
        else:
            why = _statistic_difference(expected_outputs[index], row, rtol, atol)
        if why:
            return f"output {index} {why}"
    return ""


def _rows(dumped: Dumped, role: str) -> list[_Row]:
    return [row for row in dumped.statistics() if row["role"] == role]


def _share(count: float, row: _Row) -> str:
    return f"{count:.0f} of {math.prod(row['shape'])} elements"


def _infinities(row: _Row) -> float:
    return float(sum(row.get(name, 0) for name in _INFINITY_COUNTS))


def _overflow(dumped: Dumped, output: _Row) -> str:
    """Describe an output's infinities, or return "" if it has none or an input had some too."""
    if not (count := _infinities(output)):
        return ""
    if not (inputs := _rows(dumped, "input")):
        return f"is infinite in {_share(count, output)}; its inputs were not dumped"
    return "" if any(map(_infinities, inputs)) else f"overflows in {_share(count, output)}"


def _output_tensors(dumped: Dumped) -> list[DumpedTensor]:
    """Return the outputs, with zeros in place of the floats that a kernel left unwritten.

    A kernel may write only part of an argument. The rest keeps the poison value of fresh memory,
    for which the kernel is not to blame.
    """
    file = dumped.read()
    if file.attributes.get("outputs") == "whole arguments":
        for each in file.outputs:
            each.array = each.array.copy()
            raw = each.array.reshape(-1).view(np.uint8).reshape(-1, each.array.itemsize)
            is_poison = (raw == poison(each.dtype)).all(1)
            if "float" in str(each.dtype):
                raw[is_poison] = 0
    return file.outputs


def _value_difference(
    expected: DumpedTensor, found: DumpedTensor, rtol: float | None, atol: float | None
) -> str:
    """Describe how two tensors differ, or return "" if they agree within the tolerances."""
    if expected.array.shape != found.array.shape:
        return f"has shape {found.array.shape}, not {expected.array.shape}"
    wanted, got = (
        each.array if (values := numbers(each)) is None else values for each in (expected, found)
    )
    if {wanted.dtype.kind, got.dtype.kind} <= set("iub") and not (rtol or atol):
        wrong: Array = wanted != got
    else:
        if rtol is None:
            dtypes = expected.dtype, found.dtype
            rtol = max(_RTOL_BY_DTYPE.get(dtype, _RTOL_OF_OTHER_DTYPES) for dtype in dtypes)
        if atol is None:
            atol = rtol * _typical_magnitude(wanted)
        with np.errstate(all="ignore"):
            wrong = ~np.isclose(got, wanted, rtol, atol)
    if not wrong.any():
        return ""
    first = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    pair = f"{shown(got[first].item())}, not {shown(wanted[first].item())}"
    return f"differs in {wrong.sum()} of {wrong.size} elements: at {list(first)} it is {pair}"


def _typical_magnitude(values: Array) -> float:
    """Return the mean magnitude of the finite values, without a mask's if there are others."""
    magnitudes = np.abs(values[np.isfinite(values)])
    if np.any(magnitudes < _MASK_MAGNITUDE):
        magnitudes = magnitudes[magnitudes < _MASK_MAGNITUDE]
    return float(magnitudes.mean()) if magnitudes.size else 0


def _statistic_difference(
    expected: _Row, found: _Row, rtol: float | None, atol: float | None
) -> str:
    """Describe the first statistic that differs, or return "". Counts must be exactly equal."""
    if expected["shape"] != found["shape"]:
        return f"has shape {found['shape']}, not {expected['shape']}"
    if expected.keys() & {"Max", "Min"} and not found.keys() & set(_MEASURES):
        return "has no finite element"
    if rtol is None:
        rtol = _RTOL_OF_STATISTICS
    if atol is None:
        atol = rtol * max(abs(expected.get(name, 0)) for name in ("Max", "Min"))
    for name in (*_MEASURES, *_COUNTS):
        if name in expected and name in found:
            tolerance = 0 if name in _COUNTS else rtol * abs(expected[name]) + atol
            if abs(found[name] - expected[name]) > tolerance:
                return f"has {name} {shown(found[name])}, not {shown(expected[name])}"
    return ""
