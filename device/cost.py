"""The time and the resources that a task needs, and those of copies and fills."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from .chip import Chip
from .units import ceil_div

Direction = Literal["h2d", "d2h", "d2d", "link"]
Resource = Literal["cube", "vector", "aicpu", "h2d", "d2h", "d2d", "link"]
CORES = ("cube", "vector", "aicpu")
Basis = Literal["given", "modelled", "extrapolated", "uncalibrated", "estimated", "measured"]
UNMEASURED = ("extrapolated", "uncalibrated", "estimated")


class Cost(Struct, frozen=True, array_like=True, gc=False):
    """The time and the resources that one task needs. `Span.cost` has it."""

    ns: int
    """The duration, if the task has the chip to itself."""
    basis: Basis
    """Where the duration comes from: "given" by the program, or "modelled". An operator is
    "extrapolated" if it was measured only on related chips, and "uncalibrated" if on none.
    A torch operator that matches none of ours is "estimated" from its bytes and flops.
    Only a task of an imported profile is "measured"."""
    resource: Resource | None = None
    """The kind of core or copy engine that the task occupies, if any."""
    units: int = 0
    """How many of that resource's cores or engines the task holds."""
    memory_bytes: int = 0
    """Traffic that reaches device memory, whose bandwidth running tasks share."""
    copied_bytes: int = 0
    """The bytes that a copy or a collective moves."""
    peer: int | None = None
    """The device at the other end of a link. Each pair of devices has its own link."""
    vector_units: int = 0
    """The vector cores that a mixed kernel holds beside its cube cores."""
    links: int = 0
    """The links of its card that a collective holds, one for each bit. Bits 0 and 1 are the two
    directions of the RoCE port, and bit 2 + n is the HCCS link to card n of the server. On a
    switched fabric, bits 2 and 3 are the two directions of the link to the switch."""


def resources(chip: Chip) -> dict[Resource, int]:
    """How many cores or engines of each kind a device has."""
    return {
        "cube": chip.cube_cores,
        "vector": chip.vector_cores,
        "aicpu": chip.aicpu_cores,
        "h2d": chip.h2d_engines,
        "d2h": chip.d2h_engines,
        "d2d": chip.d2d_engines,
        "link": 1,
    }


def copy_cost(
    chip: Chip, direction: Direction, nbytes: int, row_bytes: int, peer: int | None = None
) -> Cost:
    """The cost of a copy of `nbytes`, in contiguous rows of `row_bytes`."""
    start_ns, rate = {
        "h2d": (chip.h2d_start_ns, chip.h2d_gb_s),
        "d2h": (chip.d2h_start_ns, chip.d2h_gb_s),
        "d2d": (chip.d2d_start_ns, chip.d2d_gb_s),
        "link": (chip.link_start_ns, chip.link_gb_s),
    }[direction]
    moved = _in_bursts(chip, nbytes, row_bytes)
    traffic = 2 * moved if direction == "d2d" else moved
    ns = start_ns + round(max(moved / rate, traffic / chip.memory_gb_s))
    return Cost(ns, "modelled", direction, 1, traffic, nbytes, peer)


def fill_cost(chip: Chip, nbytes: int, row_bytes: int, pinned: bool) -> Cost:
    """A fill reads nothing, so only the memory limits it, or the host link for pinned memory."""
    if pinned:
        return replace(copy_cost(chip, "d2h", nbytes, row_bytes), memory_bytes=0, copied_bytes=0)
    moved = _in_bursts(chip, nbytes, row_bytes)
    return Cost(chip.d2d_start_ns + round(moved / chip.memory_gb_s), "modelled", "d2d", 1, moved)


def _in_bursts(chip: Chip, nbytes: int, row_bytes: int) -> int:
    """The bytes that a strided copy is charged for: each short row costs a whole burst."""
    if row_bytes >= min(nbytes, chip.copy_burst_bytes):
        return nbytes
    return ceil_div(nbytes, row_bytes) * chip.copy_burst_bytes
