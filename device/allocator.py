"""The vendor's `aclrtMalloc`: padding, page sizes and capacity."""

import bisect
import functools
from enum import IntEnum

from .chip import Chip
from .errors import Code, OutOfMemoryError
from .memory import Buffer
from .units import round_up, show_bytes


class MallocPolicy(IntEnum):
    """An `aclrtMemMallocPolicy`: the page size for an allocation, and so how much it reserves.

    HUGE_FIRST takes huge pages for a large allocation if they fit, and otherwise normal pages.
    HUGE_ONLY, NORMAL_ONLY and HUGE1G_ONLY always take huge, normal or 1 GiB pages. The P2P forms
    place memory as their plain forms do.
    """

    HUGE_FIRST = 0
    HUGE_ONLY = 1
    NORMAL_ONLY = 2
    HUGE_FIRST_P2P = 3
    HUGE_ONLY_P2P = 4
    NORMAL_ONLY_P2P = 5
    HUGE1G_ONLY = 6
    HUGE1G_ONLY_P2P = 7


class Allocator:
    """Gives addresses to the buffers of one device, or of the host, and counts the bytes in use.

    No address is used twice, so a stale one cannot name a newer allocation. Addresses are virtual
    on the chip as well, which is why free memory does not fragment.
    """

    def __init__(self, chip: Chip, base: int, capacity: int) -> None:
        self._alignment = chip.address_alignment
        self._next_address = base
        self._capacity = capacity
        self._reserved_sizes = functools.lru_cache(maxsize=1024)(
            functools.partial(_reserved_sizes, chip)
        )
        self.live: dict[int, Buffer] = {}
        self.used = 0

    def place(self, buffer: Buffer, policy: MallocPolicy) -> None:
        """Give `buffer` an address and reserve its pages, or raise `OutOfMemoryError`."""
        unpadded = buffer.device is None or not buffer.nbytes
        for size in [buffer.nbytes] if unpadded else self._reserved_sizes(buffer.nbytes, policy):
            if self.used + size <= self._capacity:
                break
        else:
            raise self._out_of_memory(buffer, size)
        buffer.address = self._next_address
        buffer.reserved = size
        self._next_address += size + self._alignment - size % self._alignment
        self.live[buffer.address] = buffer
        self.used += size

    def release(self, buffer: Buffer) -> None:
        del self.live[buffer.address]
        self.used -= buffer.reserved
        buffer.freed = True
        buffer.storage = None

    def find(self, address: int) -> Buffer | None:
        """The live buffer that contains `address`, if there is one."""
        if address in self.live:
            return self.live[address]
        starts = list(self.live)  # ascending, since addresses only rise
        if not (after := bisect.bisect(starts, address)):
            return None
        buffer = self.live[starts[after - 1]]
        return buffer if address < buffer.address + buffer.nbytes else None

    def _out_of_memory(self, buffer: Buffer, size: int) -> OutOfMemoryError:
        where = "the host" if buffer.device is None else f"device {buffer.device}"
        free = self._capacity - self.used
        return OutOfMemoryError(
            f"out of memory on {where}: {buffer.name!r} needs "
            f"{show_bytes(size)} ({size} bytes), but {show_bytes(free)} "
            f"of {show_bytes(self._capacity)} is free",
            Code.OUT_OF_MEMORY,
        )


def _reserved_sizes(chip: Chip, nbytes: int, policy: MallocPolicy) -> list[int]:
    """The numbers of bytes that the policy could reserve, in order of preference."""
    normal = round_up(nbytes, chip.malloc_granule_bytes) + chip.malloc_padding_bytes
    huge = round_up(normal, chip.huge_page_bytes)
    match policy:
        case MallocPolicy.HUGE1G_ONLY | MallocPolicy.HUGE1G_ONLY_P2P:
            return [round_up(nbytes, chip.giant_page_bytes)]
        case MallocPolicy.HUGE_ONLY | MallocPolicy.HUGE_ONLY_P2P:
            return [huge]
        case MallocPolicy.NORMAL_ONLY | MallocPolicy.NORMAL_ONLY_P2P:
            return [normal]
    return [huge, normal] if nbytes > chip.huge_above_bytes else [normal]
