"""Copies on a core: which pipe takes each path, what it costs, and what it writes."""

import functools

import numpy as np

from ...device import dma
from ...device.chip import Chip
from ...device.cores import Traffic, gm_traffic
from ...device.dtypes import DataType
from ...device.errors import ArgumentError, Code
from ...device.layout import Shape
from ...device.memory import View
from ...device.units import round_up
from .pipes import Instruction

# For each (source, target) pair of memories: its pipe, and the chip constant that gives its rate.
_PATHS = {
    ("gm", "ub"): ("mte2", "vector_load_gb_s"),
    ("ub", "gm"): ("mte3", "vector_store_gb_s"),
    ("gm", "l1"): ("mte2", "cube_load_gb_s"),
    ("l1", "l0a"): ("mte1", "l0a_bytes_a_cycle"),
    ("l1", "l0b"): ("mte1", "l0b_bytes_a_cycle"),
    ("l0c", "gm"): ("fix", "cube_store_gb_s"),
    ("l0c", "l1"): ("fix", "cube_store_gb_s"),
}
# The further paths of a chip with `cube_has_direct_paths`.
_DIRECT_PATHS = {
    ("gm", "l0a"): ("mte2", "cube_load_gb_s"),
    ("gm", "l0b"): ("mte2", "cube_load_gb_s"),
    ("l1", "gm"): ("mte3", "cube_store_gb_s"),
}
# For each dtype that the cube multiplies: the dtype of the result in L0C.
ACCUMULATORS = {
    **dict.fromkeys((DataType.FLOAT16, DataType.BF16, DataType.FLOAT), DataType.FLOAT),
    DataType.INT8: DataType.INT32,
}
_ATOMICS = {"add": np.add, "max": np.maximum, "min": np.minimum}
_ATOMIC_TYPES = {*ACCUMULATORS, DataType.INT16, DataType.INT32}


def _path(chip: Chip, source: str, target: str) -> tuple[str, float]:
    """The pipe that copies from `source` to `target`, and its rate in bytes per nanosecond."""
    paths = _PATHS | _DIRECT_PATHS if chip.cube_has_direct_paths else _PATHS
    if (source, target) not in paths:
        raise ArgumentError(
            f"{chip.name} has no path from {source} to {target}", Code.NOT_SUPPORTED
        )
    pipe, constant = paths[source, target]
    return pipe, getattr(chip, constant) * (chip.clock_mhz / 1000 if pipe == "mte1" else 1)


class Copier:
    """Turns copies into instructions, and caches what each shape of copy costs on one chip."""

    def __init__(self, chip: Chip) -> None:
        self._line_bytes = chip.line_bytes
        self._block_bytes = chip.dma_block_bytes
        self._price = functools.lru_cache(maxsize=4096)(functools.partial(_price, chip))

    def copy(
        self, dst: View, src: View, ends: tuple[str, str], ub_address: int, l2: bool,
        atomic: str | None, relu: bool,
    ) -> tuple[str, Instruction]:  # fmt: skip
        """The pipe and the instruction for a copy. `ends` names the source and target memories.

        Raises `MisalignedError` if no DMA instruction can make the layout in UB.
        """
        store = ends[1] == "gm"
        if atomic is not None or dst.dtype is not src.dtype:
            _check_types(dst.dtype, src.dtype, store, atomic)
        gm, local = (dst, src) if store else (src, dst)
        item = dst.dtype.stored_bytes
        layout = gm.layout
        # An aligned address does not change the cost, so all such copies share a cache entry.
        misaligned_address = ub_address if ub_address % self._block_bytes else 0
        pipe, ns, moved, requests = self._price(
            ends, layout.shape, layout.strides, local.layout.strides, item,
            layout.offset * item % self._line_bytes, misaligned_address, l2,
        )  # fmt: skip
        traffic = Traffic(gm, moved, requests, store, l2) if "gm" in ends else None
        compute = functools.partial(_move, dst, src, atomic, relu)
        return pipe, Instruction("copy", ns, (src,), (dst,), compute, traffic, atomic)


copier_of = functools.lru_cache(maxsize=8)(Copier)
"""The copier of a chip. Call it once per launch: comparing two chips costs more than a copy."""


def _check_types(dst: DataType, src: DataType, store: bool, atomic: str | None) -> None:
    if atomic is not None and (atomic not in _ATOMICS or not store):
        raise ArgumentError(f"atomic: expected add, max or min, on a store; found {atomic!r}")
    if dst is not src and not (src is ACCUMULATORS.get(dst) is DataType.FLOAT):
        raise ArgumentError(f"fixpipe cannot convert {src} to {dst}", Code.UNSUPPORTED_DATA_TYPE)
    if atomic and dst not in _ATOMIC_TYPES:
        raise ArgumentError(f"there is no atomic store of {dst}", Code.UNSUPPORTED_DATA_TYPE)


def _move(dst: View, src: View, atomic: str | None, relu: bool) -> None:
    values = np.maximum(src.array(), 0) if relu else src.array()
    if atomic:
        values = _ATOMICS[atomic](dst.array(), values.astype(dst.dtype.stored))
    dst.array(overwrite=True)[...] = values


def _price(
    chip: Chip, ends: tuple[str, str], shape: Shape, gm_strides: Shape, ub_strides: Shape,
    item: int, start: int, ub_address: int, l2: bool,
) -> tuple[str, float, int, int]:  # fmt: skip
    """A copy's pipe and duration, and the bytes and requests that it sends to device memory."""
    pipe, rate = _path(chip, *ends)
    if "gm" not in ends:
        padded = [*shape[:-2], *(round_up(size, chip.cube_block) for size in shape[-2:])]
        return pipe, int(np.prod(padded)) * item / rate, 0, 0
    if "ub" not in ends:  # the cube's paths rearrange rows into fractals, whatever their length
        order = sorted(range(len(shape)), key=lambda axis: abs(gm_strides[axis]))
        pitches = [0] * len(shape)
        pitch = 1
        for axis in order:
            pitches[axis] = pitch
            pitch = round_up(pitch * shape[axis], chip.dma_block_bytes)
        dense = not order or gm_strides[order[0]] == 1
        ub_strides = tuple(p if dense else p * chip.dma_block_bytes for p in pitches)
    axes = [
        dma.Axis(n, a * item, b * item)
        for n, a, b in zip(shape, gm_strides, ub_strides, strict=True)
    ]
    transfer = dma.lower(chip, axes, item, start, ub_address, ends[1] == "gm")
    issues = len(transfer) // max(len(transfer.body), 1)  # of each instruction of the body
    ns = 0.0
    moved = requests = 0
    for each in transfer.body:
        rows = each.rows * int(np.prod([axis.size for axis in each.loops]))
        pitch = each.row_bytes + each.gm_gap
        size, count = gm_traffic(chip, each.gm_offset, each.row_bytes, rows, pitch, l2)
        ns += issues * max(rows * each.row_bytes / rate, chip.dma_interval_ns)
        moved += issues * size
        requests += issues * count
    return pipe, ns, moved, requests
