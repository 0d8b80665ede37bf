"""Reads the records of device memory that a profiler keeps."""

from collections import Counter
from collections.abc import Iterable
from operator import itemgetter

from ....scheduler.io.csvs import key, read_csv
from ....scheduler.trace.model import MemoryChange
from .chrome import count_or_zero
from .times import nanoseconds

ALLOCATORS = ("PTA+GE", "PTA")
"""The vendor's names for the records of all tensors, and for those of torch's tensors alone."""

Total = tuple[int, int, int, str]
"""A time, a device, the bytes allocated on it from then on, and the operator that changed them."""


def changes_from_totals(totals: Iterable[Total]) -> list[MemoryChange]:
    changes = []
    in_use = Counter[int]()
    for ns, device, size, name in sorted(totals, key=itemgetter(0)):
        if device not in in_use:
            name = "allocated before the profile"
        if change := size - in_use[device]:
            changes.append(MemoryChange(ns, device, change, name or "unnamed"))
        in_use[device] = size
    return changes


def read_memory_table(data: bytes, operators: bytes | None) -> list[MemoryChange]:
    """Read memory_record.csv, with the operators' names from operator_memory.csv."""
    names = {}
    for record in read_csv(operators)[1] if operators else ():
        for column in ("Allocation Time(us)", "Release Time(us)"):
            names[record.fields.get(key(column))] = record.fields.get("name", "")
    rows = [record.fields for record in read_csv(data)[1]]
    components = {row.get("component") for row in rows}
    allocator = next((name for name in ALLOCATORS if name in components), None)
    totals = []
    for row in rows:
        if allocator and row.get("component") == allocator:
            time = row.get(key("Timestamp(us)"))
            device = count_or_zero(row.get("devicetype", "").rpartition(":")[2]) % 1024
            size = megabytes(row.get(key("Total Allocated(MB)")), 2**20)
            totals.append((nanoseconds(time, "a time"), device, size, names.get(time, "")))
    return changes_from_totals(totals)


def megabytes(value: object, unit: int) -> int:
    """Convert a size to bytes. The vendor's MB is 2**20 bytes of memory, but 10**6 on a link."""
    try:
        if 0 <= (size := float(str(value)) * unit) < 2**60:
            return round(size)
    except ValueError:
        pass
    raise ValueError(f"expected a size in MB, found {value!r}")
