"""Reads the vendor's CSV files: kernel_details, op_summary, task_time and step_trace_time."""

import re
from collections import Counter

from ....scheduler.io.csvs import Record, key, read_csv
from ....scheduler.trace.model import Block, Header, Lane
from .ascend import engine_of, kind_of
from .assembly import Slice, assemble, nanoseconds, parse_times
from .events import count_or_zero

_COLUMNS = {
    "name": ("Name", "Op Name", "kernel_name"),
    "type": ("Type", "OP Type"),
    "core": ("Accelerator Core", "Task Type", "kernel_type"),
    "start": ("Start Time(us)", "Task Start Time(us)", "task_start(us)"),
    "duration": ("Duration(us)", "Task Duration(us)", "task_time(us)"),
}
_TOTALS = (
    "Computing", "Communication(Not Overlapped)", "Overlapped", "Communication", "Free", "Stage",
    "Bubble", "Communication(Not Overlapped and Exclude Receive)", "Preparing",
)  # fmt: skip
_ROUNDED = (
    "found {}: a spreadsheet keeps only 15 digits, and has rounded the start times; "
    "use the profiler's own file, or import that column as text"
)


def cell(record: Record, meaning: str) -> str | None:
    """Return a row's cell, under whichever name this version of the profiler gave its column."""
    found = (record.fields.get(key(name)) for name in _COLUMNS[meaning])
    return next((text for text in found if text is not None), None)


def read_table(data: bytes) -> tuple[Header, Block]:
    """Read a table that has a row for each task, or one that has only the totals of each step."""
    columns, records = read_csv(data)
    keys = set(map(key, columns))
    has_only_totals = {key("Computing"), key("Free")} <= keys
    required = () if has_only_totals else ("name", "start", "duration")
    for meaning in required:
        if not keys & set(map(key, _COLUMNS[meaning])):
            raise ValueError(
                "expected an npuloop trace, a profiler's JSON, or a table with a column such as "
                f"{_COLUMNS[meaning][0]!r}; its first line is {','.join(columns)[:100]!r}"
            )
    if not records:
        raise ValueError("expected rows below the header, found none")
    tasks = []
    sums = Counter[str]()
    for record in records:
        try:
            if has_only_totals:
                given = (name for name in _TOTALS if record.fields.get(key(name)))
                sums.update({name: nanoseconds(record.fields[key(name)], name) for name in given})
                if any(abs(ns) >= 2**62 for ns in sums.values()):
                    raise ValueError("expected totals of less than 146 years, found more")
            else:
                tasks.append(_task(record))
        except ValueError as error:
            raise ValueError(f"line {record.line}: {error}") from None
    if has_only_totals:
        return _header_for_totals(dict(sums), records), Block()
    if len(tasks) > 1 and all(re.fullmatch(r"\d{15}0", cell(r, "start") or "") for r in records):
        raise ValueError(_ROUNDED.format("starts that all end in 0"))
    return assemble("an Ascend table of tasks", tasks)


def _task(record: Record) -> Slice:
    fields = record.fields
    start = cell(record, "start") or ""
    core = (cell(record, "core") or "").upper()
    if "e+" in start.lower() and len(start.lower().partition("e")[0]) < 18:
        raise ValueError(_ROUNDED.format(repr(start)))
    stream = fields.get("streamid", "").removesuffix(".0")
    name = cell(record, "name") or ""
    if name.upper() in ("", "N/A") and core:
        name = core
    is_collective = core in ("HCCL", "COMMUNICATION") or (
        core in ("", "N/A") and name.startswith("hcom_")
    )
    kind = "collective" if is_collective else "kernel"
    if "kernelname" in fields or name.endswith(("AicpuKernel", "AivKernel")):
        kind = kind_of(name)
    if stream.upper() in ("", "N/A"):
        stream = "communication" if kind == "collective" else "unknown"
    lane = Lane(stream, "stream", count_or_zero(fields.get("deviceid")) % 1024)
    task = Slice(name, kind, lane, *parse_times(start, cell(record, "duration")), engine_of(core))
    shapes = [fields.get(f"{end}shapes", "").strip('"') for end in ("input", "output")]
    task.detail = " -> ".join(shapes) if any(each not in ("", "N/A") for each in shapes) else ""
    task.basis = fields.get("npuloopbasis") or "measured"
    return task


def _header_for_totals(totals: dict[str, int], records: list[Record]) -> Header:
    notes = [f"The file has only totals. These are the sums of its {len(records)} rows."]
    times = "simulated" if "npuloopbasis" in records[0].fields else "measured"
    return Header(
        chip={"name": "an unnamed chip"},
        devices=1,
        seed=0,
        source="an Ascend step_trace_time table",
        times=times,
        totals=totals,
        notes=notes,
    )
