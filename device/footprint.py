"""The exact bytes that a strided view covers."""

import functools
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Offsets = NDArray[np.int64]


class Footprint(Struct, frozen=True, gc=False):
    """Runs of `run` bytes, the first at `start` and the last ending at `stop`.

    `repeats` holds a (stride, count) pair for each axis that steps from run to run, finest first.
    """

    start: int
    stop: int
    run: int
    repeats: tuple[tuple[int, int], ...] = ()

    @staticmethod
    def of(offset: int, shape: Sequence[int], strides: Sequence[int], item: int) -> "Footprint":
        """`offset` and `strides` count bytes."""
        shift, extent, run, repeats = _pattern(shape, strides, item)
        return Footprint(offset + shift, offset + shift + extent, run, repeats)

    def runs(self, bridge: int = 0) -> tuple[Offsets, int]:
        """Where each run starts, and their length. Gaps under `bridge` bytes count as covered."""
        starts, run = np.array([self.start], np.int64), self.run
        for stride, count in self.repeats:
            if len(starts) == 1 and stride - run < bridge:
                run += stride * (count - 1)
            else:
                starts = np.add.outer(np.arange(count) * stride, starts).ravel()
        return starts, run


@functools.lru_cache(maxsize=4096)
def _pattern(
    shape: Sequence[int], strides: Sequence[int], item: int
) -> tuple[int, int, int, tuple[tuple[int, int], ...]]:
    if 0 in shape:
        return 0, 0, 0, ()
    axes = [(stride, size) for stride, size in zip(strides, shape, strict=True) if size > 1]
    shift = sum(stride * (size - 1) for stride, size in axes if stride < 0)
    run, repeats = item, list[tuple[int, int]]()
    for stride, size in sorted((abs(stride), size) for stride, size in axes):
        if not repeats and stride <= run:
            run += stride * (size - 1)
        elif repeats and stride == repeats[-1][0] * repeats[-1][1]:
            repeats[-1] = (repeats[-1][0], repeats[-1][1] * size)
        else:
            repeats.append((stride, size))
    extent = run + sum(stride * (count - 1) for stride, count in repeats)
    return shift, extent, run, tuple(repeats)
