"""Copies on a core: which pipe takes each path, what it costs, and what it writes."""

import functools

import numpy as np

from ...device import dma
from ...device.chip import Chip
from ...device.cores import Traffic, gm_traffic
from ...device.dtypes import DataType
from ...device.errors import ArgumentError, Code
from ...device.layout import Layout, Shape
from ...device.memory import View
from ...device.units import round_up
from . import bits
from .conversions import Conversion
from .pipes import Instruction

# For each (source, target) pair of memories: its pipe, and the chip constant that gives its rate.
_PATHS = {
    ("gm", "ub"): ("mte2", "vector_load_gb_s"),
    ("ub", "gm"): ("mte3", "vector_store_gb_s"),
    ("gm", "l1"): ("mte2", "cube_load_gb_s"),
    ("l1", "l0a"): ("mte1", "l0a_bytes_a_cycle"),
    ("l1", "l0b"): ("mte1", "l0b_bytes_a_cycle"),
    ("l1", "bt"): ("mte1", "table_bytes_a_cycle"),
    ("l0c", "gm"): ("fix", "cube_store_gb_s"),
    ("l0c", "l1"): ("fix", "cube_store_gb_s"),
}
# The further paths of a chip with `cube_has_direct_paths`.
_DIRECT_PATHS = {
    ("gm", "l0a"): ("mte2", "cube_load_gb_s"),
    ("gm", "l0b"): ("mte2", "cube_load_gb_s"),
    ("l1", "gm"): ("mte3", "cube_store_gb_s"),
}
_ATOMICS = {"add": np.add, "max": np.maximum, "min": np.minimum}
_ATOMIC_TYPES = set(map(DataType, ("float16", "bfloat16", "float32", "int8", "int16", "int32")))

Price = tuple[str, float, int, int]
"""A copy's pipe and duration, and the bytes and requests that it sends to device memory."""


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
        self.line_bytes = chip.line_bytes
        self._block_bytes = chip.dma_block_bytes
        self._price = functools.lru_cache(maxsize=4096)(functools.partial(_price, chip))

    def copy(
        self, dst: View, src: View, ends: tuple[str, str], ub_address: int, l2: bool,
        atomic: str | None, conversion: Conversion | None,
    ) -> tuple[Price, Instruction]:  # fmt: skip
        """The price and the instruction for a copy. `ends` names the source and target memories.

        Raises `MisalignedError` if no DMA instruction can make the layout in UB.
        """
        store = ends[1] == "gm"
        if atomic is not None:
            _check_atomic(dst.dtype, store, atomic)
        gm, local = (dst, src) if store else (src, dst)
        item = dst.dtype.stored_bytes
        layout, local_layout = gm.layout, local.layout
        compute = functools.partial(_move, dst, src, atomic, conversion)
        if dst.dtype is bits.INT4:
            layout, local_layout = _byte_layouts(layout, local_layout, "ub" in ends)
            dst, src = bits.stored(dst), bits.stored(src)
        # An aligned address does not change the cost, so all such copies share a cache entry.
        misaligned_address = ub_address if ub_address % self._block_bytes else 0
        _, ns, moved, requests = price = self._price(
            ends, layout.shape, layout.strides, local_layout.strides, item,
            layout.offset * item % self.line_bytes, misaligned_address, l2,
        )  # fmt: skip
        traffic = Traffic(gm, moved, requests, store, l2) if "gm" in ends else None
        work = Instruction("copy", ns, (src,), (dst,), compute, traffic, atomic)
        if conversion:
            work.ns += conversion.ns
            work.reads += conversion.reads
        return price, work


def plain_copy(local: View, gm: View, store: bool, l2: bool, price: Price) -> Instruction:
    """Return what `Copier.copy` would, for a copy of known price that converts nothing."""
    _, ns, moved, requests = price
    dst, src = (gm, local) if store else (local, gm)
    compute = functools.partial(_move_plainly, dst, src)
    return Instruction("copy", ns, (src,), (dst,), compute, Traffic(gm, moved, requests, store, l2))


def _move_plainly(dst: View, src: View) -> None:
    values = src.array()
    dst.array(True)[...] = values


copier_of = functools.lru_cache(maxsize=8)(Copier)
"""The copier of a chip. Call it once per launch: comparing two chips costs more than a copy."""


def _check_atomic(dtype: DataType, store: bool, atomic: str) -> None:
    if atomic not in _ATOMICS or not store:
        raise ArgumentError(f"atomic: expected add, max or min, on a store; found {atomic!r}")
    if dtype not in _ATOMIC_TYPES:
        raise ArgumentError(f"there is no atomic store of {dtype}", Code.UNSUPPORTED_DATA_TYPE)


def _byte_layouts(one: Layout, other: Layout, is_with_ub: bool) -> tuple[Layout, Layout]:
    """The bytes at both ends of a copy of int4. Only the cube's paths can pair elements anew."""
    (one_bytes, one_axis), (other_bytes, other_axis) = map(bits.byte_layout, (one, other))
    if is_with_ub and one_axis != other_axis:
        raise ArgumentError(
            "copy: DMA moves whole bytes, so it expects int4 to have a stride of 1 on the same "
            f"axis at both ends; found the strides {one.strides} and {other.strides}",
            Code.MISALIGNED,
        )
    return one_bytes, other_bytes


def _move(dst: View, src: View, atomic: str | None, conversion: Conversion | None) -> None:
    values = bits.read(src)
    if conversion:
        values = conversion.function(values)
    if atomic:
        values = _ATOMICS[atomic](dst.array(), values.astype(dst.dtype.stored))
    bits.write(dst, values)


def _price(
    chip: Chip, ends: tuple[str, str], shape: Shape, gm_strides: Shape, ub_strides: Shape,
    item: int, start: int, ub_address: int, l2: bool,
) -> Price:  # fmt: skip
    pipe, rate = _path(chip, *ends)
    if "bt" in ends:
        return pipe, round_up(int(np.prod(shape)) * item, chip.bt_block_bytes) / rate, 0, 0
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
