"""The two tables of `profile_memory=True`."""

from typing import Any

from ....scheduler.io.csvs import encode_csv
from ....scheduler.trace.trace import extent_of
from ...traces.exports.chrome import microseconds
from .recording import MemoryTotals, Recording

_TOTALS = "Total Allocated(MB)", "Total Reserved(MB)", "Total Active(MB)"
_PLACE = "Stream Ptr", "Device Type"


def memory_record(recording: Recording) -> bytes:
    """Return the allocator's totals after each allocation and release."""
    origin = extent_of(recording.trace)[0]
    rows: list[list[Any]] = [
        ["PTA", _time(totals, origin), *_megabytes(totals), each.stream, f"NPU:{each.device}"]
        for each in recording.allocations.values()
        for totals in (each.start, each.end)
        if totals
    ]
    rows.sort(key=lambda row: row[1])
    return encode_csv([("Component", "Timestamp(us)", *_TOTALS, *_PLACE), *rows])


def operator_memory(recording: Recording) -> bytes:
    """Return a row for each tensor, under the name of the call that allocated it."""
    origin = extent_of(recording.trace)[0]
    names = {call.id: call.name for call in recording.trace.select(kind="host")}
    header = [
        "Name", "Size(KB)", "Allocation Time(us)", "Release Time(us)", "Duration(us)",
        *(f"{end} {total}" for end in ("Allocation", "Release") for total in _TOTALS), *_PLACE,
    ]  # fmt: skip
    rows = [
        [
            names.get(each.made_by, ""),
            each.nbytes / 1024,
            _time(each.start, origin),
            _time(each.end, origin),
            _time(each.end, each.start.ns) if each.start else "",
            *_megabytes(each.start),
            *_megabytes(each.end),
            each.stream,
            f"NPU:{each.device}",
        ]
        for each in recording.allocations.values()
    ]
    return encode_csv([header, *rows])


def _time(totals: MemoryTotals | None, origin_ns: int) -> Any:
    return microseconds(totals.ns - origin_ns) if totals else ""


def _megabytes(totals: MemoryTotals | None) -> list[Any]:
    return [nbytes / 2**20 for nbytes in totals[1:]] if totals else [""] * len(_TOTALS)
