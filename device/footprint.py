"""The exact bytes that a strided view covers, and arithmetic on runs of bytes."""

import functools
import math
import zlib
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

Offsets = NDArray[np.int64]
Runs = tuple[Offsets, Offsets]
"""The starts and the stops of ranges of bytes, which ascend and do not touch."""
Repeats = tuple[tuple[int, int], ...]

MAX_RUNS = 2**20
_ORIGIN = np.empty(1, np.uint8)


class Footprint(Struct, frozen=True, gc=False):
    """Runs of `run` bytes, the first at `start` and the last ending at `stop`."""

    start: int
    stop: int
    run: int
    repeats: Repeats = ()
    """A (stride, count) pair for each axis that steps from run to run, finest first."""
    period: int = 0
    """The greatest common divisor of those strides."""

    @staticmethod
    def of(offset: int, shape: Sequence[int], strides: Sequence[int], item: int) -> "Footprint":
        """The footprint of a view. `offset`, `strides` and the element size `item` count bytes."""
        start, stop, run, repeats, period = pattern(shape, strides, item, 1)
        return Footprint(offset + start, offset + stop, run, repeats, period)

    @property
    def count(self) -> int:
        """The number of runs."""
        return math.prod(count for _, count in self.repeats)

    def shifted(self, offset: int) -> "Footprint":
        return replace(self, start=self.start + offset, stop=self.stop + offset)

    def runs(self, bridge: int = 0) -> tuple[Offsets, int]:
        """Where each run starts, and their length. Gaps under `bridge` bytes count as covered."""
        starts = np.array([self.start], np.int64)
        run = self.run
        for stride, count in self.repeats:
            if len(starts) == 1 and stride - run < bridge:
                run += stride * (count - 1)
            else:
                starts = np.add.outer(np.arange(count) * stride, starts).ravel()
        return starts, run

    def intervals(self) -> Runs:
        """The runs, or one range that covers them all if there are more than `MAX_RUNS`."""
        if not self.repeats or self.count > MAX_RUNS:
            return np.array([self.start]), np.array([self.stop])
        starts, run = self.runs()
        return merge([(starts, starts + run)])

    def without(self, other: "Footprint") -> "list[Footprint] | None":
        """Return parts that cover what `other` leaves of this footprint.

        That is easy if the two differ only within their runs, or only along their coarsest axis.
        Otherwise, or if `other` takes nothing away, return None.
        """
        shift = other.start - self.start
        if self.repeats == other.repeats:
            if not -other.run < shift < self.run:
                return None
            parts = (0, shift), (shift + other.run, self.run)
            reach = self.stop - self.run
            return [
                replace(self, start=self.start + first, stop=reach + end, run=end - first)
                for first, end in parts
                if first < end
            ]
        if not (self.repeats and other.repeats and self.run == other.run):
            return None
        (*inner, (stride, count)), (*others, (other_stride, other_count)) = (
            self.repeats,
            other.repeats,
        )
        steps, rest = divmod(shift, stride or 1)
        if rest or (inner, stride) != (others, other_stride) or not -other_count < steps < count:
            return None
        parts = (0, steps), (steps + other_count, count)
        return [self._steps(first, end) for first, end in parts if first < end]

    def _steps(self, first: int, end: int) -> "Footprint":
        """Return the part from one step of the coarsest axis to another."""
        *inner, (stride, _) = self.repeats
        strides, shape = zip(*inner, (stride, end - first), strict=True)
        return Footprint.of(self.start + first * stride, shape, strides, self.run)

    def overlaps(self, other: "Footprint") -> bool:
        if self.start >= other.stop or other.start >= self.stop:
            return False
        if not (self.repeats or other.repeats):
            return bool(self.run and other.run)
        if type(other) is Scattered:
            return other.overlaps(self)
        return _patterns_overlap(
            other.start - self.start, self.run, self.repeats, other.run, other.repeats
        )


class Scattered(Footprint, frozen=True, gc=False):
    """Runs that follow no pattern, such as the rows that an index names.

    The inherited fields describe single bytes anywhere from `start` to `stop`, which lets an index
    of footprints place this one. A last axis of one step holds a checksum of the runs, so that
    footprints with equal `repeats` are alike, as they are for patterns.
    """

    packed: bytes = b""
    """The starts and then the stops of the runs, counted from `start`."""

    @staticmethod
    def of_runs(runs: Runs) -> Footprint:
        start, stop = int(runs[0][0]), int(runs[1][-1])
        if len(runs[0]) == 1:
            return Footprint(start, stop, stop - start)
        packed = (np.array(runs, np.int64) - start).tobytes()
        return Scattered(start, stop, 1, ((1, stop - start), (zlib.crc32(packed), 1)), 1, packed)

    @property
    def count(self) -> int:
        return len(self.packed) // 16

    def intervals(self) -> Runs:
        starts, stops = np.frombuffer(self.packed, np.int64).reshape(2, -1) + self.start
        return starts, stops

    def overlaps(self, other: Footprint) -> bool:
        """A pattern of too many runs to list is taken not to overlap."""
        if self.start >= other.stop or other.start >= self.stop or not other.run:
            return False
        is_listed = type(other) is Scattered or other.count <= MAX_RUNS
        return is_listed and len(common(self, other)[0]) > 0


@functools.lru_cache(maxsize=4096)
def pattern(
    shape: Sequence[int], strides: Sequence[int], item: int, unit: int
) -> tuple[int, int, int, Repeats, int]:
    """The fields of a footprint at offset 0, for strides that count `unit` bytes."""
    if 0 in shape:
        return 0, 0, 0, (), 0
    axes = [(stride * unit, size) for stride, size in zip(strides, shape, strict=True) if size > 1]
    shift = sum(stride * (size - 1) for stride, size in axes if stride < 0)
    run = item
    repeats: list[tuple[int, int]] = []
    for stride, size in sorted((abs(stride), size) for stride, size in axes):
        if not repeats and stride <= run:
            run += stride * (size - 1)
        elif repeats and stride == repeats[-1][0] * repeats[-1][1]:
            repeats[-1] = (repeats[-1][0], repeats[-1][1] * size)
        else:
            repeats.append((stride, size))
    extent = run + sum(stride * (count - 1) for stride, count in repeats)
    return shift, shift + extent, run, tuple(repeats), math.gcd(*(stride for stride, _ in repeats))


@functools.lru_cache(maxsize=4096)
def _patterns_overlap(
    shift: int, run: int, repeats: Repeats, other_run: int, others: Repeats
) -> bool:
    """Whether two strided patterns share a byte, if the second starts `shift` after the first.

    numpy solves this exactly, from the strides alone: the dummy arrays are never read.
    """

    def dummy(start: int, run: int, repeats: Repeats) -> NDArray[np.uint8]:
        strides, shape = zip((start, 2), *repeats, (1, run), strict=True)
        return as_strided(_ORIGIN, shape, strides)[1:]

    return np.shares_memory(dummy(0, run, repeats), dummy(shift, other_run, others))


def merge(parts: Sequence[Runs]) -> Runs:
    """The union of runs that may be in any order, and may overlap."""
    starts, stops = (
        np.sort(np.concatenate(ends), kind="stable") for ends in zip(*parts, strict=True)
    )
    apart = starts[1:] > stops[:-1]
    return starts[np.append(True, apart)], stops[np.append(apart, True)]


def intersect(first: Runs, second: Runs) -> Runs:
    """The bytes that are in both."""
    low = np.searchsorted(second[1], first[0], "right")
    counts = np.searchsorted(second[0], first[1], "left") - low
    mine = np.repeat(np.arange(len(low)), counts)
    theirs = np.arange(len(mine)) + np.repeat(low - (np.cumsum(counts) - counts), counts)
    starts = np.maximum(first[0][mine], second[0][theirs])
    stops = np.minimum(first[1][mine], second[1][theirs])
    return starts, stops


def gaps(wanted: Runs, covered: Runs) -> Runs:
    """The parts of `wanted` that `covered` leaves out."""
    return intersect(wanted, (np.append(-1, covered[1]), np.append(covered[0], 2**62)))


def common(first: Footprint, second: Footprint) -> Runs:
    """The bytes that both footprints cover."""
    return intersect(first.intervals(), second.intervals())
