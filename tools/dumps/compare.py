"""Finds the first operator whose outputs went wrong."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...device.dtypes import Array, DataType, poison
from ...device.errors import ArgumentError, DumpError
from ...scheduler.debug.dumps.config import STATISTICS
from ...scheduler.debug.dumps.format import DumpedTensor
from ...scheduler.debug.dumps.statistics import numbers, shown, statistics
from .reading import Dumped, Source, read_dumps

_TOLERANCES = {DataType.FLOAT16: 5e-3, DataType.BF16: 4e-2, DataType.DOUBLE: 1e-9}
_USUAL_TOLERANCE, _OF_STATISTICS = 1e-4, 5e-3
_MASKS = 1e4
"""Larger magnitudes are taken for a mask's, which say nothing of the scale of the rest."""
_COUNTS = ("Nan", "Negative Inf", "Positive Inf")


@dataclass(frozen=True)
class Comparison:
    first: Dumped | None
    """The operator at fault, if there is one."""
    why: str
    site: str
    compared: int
    """How many operators were looked at, up to that one."""
    unmatched: list[str]
    """Those that only one side has."""

    def __str__(self) -> str:
        lone = ", ".join(self.unmatched[:5]) + ", ..." * (len(self.unmatched) > 5)
        rest = f"\n{len(self.unmatched)} are on one side only: {lone}" * bool(self.unmatched)
        if not self.first:
            return f"All {self.compared} operators are fine.{rest}"
        lines = [f"{self.first.name}, after {self.compared - 1} that are fine: {self.why}"]
        return "\n  ".join(lines + [self.site] * bool(self.site) + [self.first.path]) + rest


def compare_dumps(
    reference: Source,
    other: Source | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Comparison:
    """The first operator whose outputs differ or are NaN. With one side, the first to overflow.

    By default `rtol` suits the narrower dtype, and `atol` is `rtol` of the mean magnitude.
    """
    for tolerance in (rtol, atol):
        if not (
            tolerance is None or (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf)
        ):
            raise ArgumentError(f"expected a tolerance of 0 or more, found {tolerance!r}")
    left, right = (_by_name(side) for side in (reference, reference if other is None else other))
    if len(left) == len(right) == 1 and not (next(iter(left))[1] and next(iter(right))[1]):
        right = dict(zip(left, right.values(), strict=True))
    unmatched = [
        each.name for key, each in (left | right).items() if key not in left or key not in right
    ]
    compared, faults = 0, [each for each in read_dumps(other or reference) if each.is_fault]
    fault = min(faults, key=lambda each: each.task_id, default=None)
    for key, found in right.items():
        if key not in left or (fault and found.task_id > fault.task_id):
            continue
        if (why := _fault(None if other is None else left[key], found, rtol, atol)) is not None:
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


def _site(dumped: Dumped) -> str:
    about = dumped.read().attributes if dumped.has_tensors else {}
    return f"{about.get('site', '')}  {about.get('source', '')}".strip()


def _by_name(source: Source) -> dict[tuple[Any, ...], Dumped]:
    seen, named = Counter[tuple[Any, ...]](), {}
    for each in read_dumps(source):
        if not each.is_fault:
            seen[key := (each.device, each.type, each.name)] += 1
            named[*key, seen[key]] = each
    return named


def _fault(
    expected: Dumped | None, found: Dumped, rtol: float | None, atol: float | None
) -> str | None:
    """Empty if it is fine, and None if it has nothing to be judged by."""
    exact = found.has_tensors and (not expected or expected.has_tensors)
    sides = [_outputs(side, exact) for side in (expected, found) if side]
    rows = (
        [statistics(each) | {"shape": each.array.shape} for each in sides[-1]]
        if exact
        else sides[-1]
    )
    if not all(sides) or not (
        exact or any(row.keys() & set(STATISTICS) for side in sides for row in side)
    ):
        return None
    if len(sides[0]) != len(sides[-1]):
        return f"it has {len(sides[1])} outputs, not {len(sides[0])}"
    for at, row in enumerate(rows):
        share = f"of {math.prod(row['shape'])} elements"
        if count := row.get("Nan"):
            return f"output {at} has NaN in {count:.0f} {share}"
        if not expected and (count := _infinities(row)):
            if not (inputs := [each for each in found.statistics() if each["role"] == "input"]):
                return f"output {at} is infinite in {count:.0f} {share}; its inputs were not dumped"
            if not any(map(_infinities, inputs)):
                return f"output {at} overflows in {count:.0f} {share}"
        if expected and (
            why := (_differs if exact else _drifts)(sides[0][at], sides[1][at], rtol, atol)
        ):
            return f"output {at} {why}"
    return ""


def _infinities(row: dict[str, Any]) -> float:
    return float(sum(row.get(name, 0) for name in _COUNTS[1:]))


def _outputs(dumped: Dumped, exact: bool) -> list[Any]:
    """A kernel may write only part of an argument, and the poison in the rest is not its doing."""
    if not exact:
        return [row for row in dumped.statistics() if row["role"] == "output"]
    file = dumped.read()
    for each in file.outputs if file.attributes.get("outputs") == "whole arguments" else ():
        each.array = each.array.copy()
        raw = each.array.reshape(-1).view(np.uint8).reshape(-1, each.array.itemsize)
        raw[(raw == poison(each.dtype)).all(1) & ("float" in str(each.dtype))] = 0
    return file.outputs


def _differs(
    expected: DumpedTensor, found: DumpedTensor, rtol: float | None, atol: float | None
) -> str:
    if expected.array.shape != found.array.shape:
        return f"has shape {found.array.shape}, not {expected.array.shape}"
    right, got = (
        each.array if (values := numbers(each)) is None else values for each in (expected, found)
    )
    if {right.dtype.kind, got.dtype.kind} <= set("iub") and not (rtol or atol):
        wrong: Array = right != got
    else:
        usual = max(_TOLERANCES.get(each.dtype, _USUAL_TOLERANCE) for each in (expected, found))
        rtol, finite = usual if rtol is None else rtol, np.abs(right[np.isfinite(right)])
        finite = finite[finite < _MASKS] if np.any(finite < _MASKS) else finite
        typical = float(finite.mean()) if finite.size else 0
        with np.errstate(all="ignore"):
            wrong = ~np.isclose(got, right, rtol, rtol * typical if atol is None else atol)
    if not wrong.any():
        return ""
    at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    pair = f"{shown(got[at].item())}, not {shown(right[at].item())}"
    return f"differs in {wrong.sum()} of {wrong.size} elements: at {list(at)} it is {pair}"


def _drifts(
    expected: dict[str, Any], found: dict[str, Any], rtol: float | None, atol: float | None
) -> str:
    if expected["shape"] != found["shape"]:
        return f"has shape {found['shape']}, not {expected['shape']}"
    rtol = _OF_STATISTICS if rtol is None else rtol
    scale = max(abs(expected.get(name, 0)) for name in ("Max", "Min"))
    for name in ("Max", "Min", "Avg", "L2norm", *_COUNTS):
        if (
            name in ("Max", "Min")
            and name in expected
            and not found.keys() & {"Max", "Min", "Avg", "L2norm"}
        ):
            return "has no finite element"
        if name in expected and name in found:
            slack = (
                0
                if name in _COUNTS
                else rtol * abs(expected[name]) + (rtol * scale if atol is None else atol)
            )
            if abs(found[name] - expected[name]) > slack:
                return f"has {name} {shown(found[name])}, not {shown(expected[name])}"
    return ""
