"""The vendor's CSV files: kernel_details, op_summary, task_time and step_trace_time."""

import re
from collections import Counter

from ....scheduler.io.csvs import Record, key, read_csv
from ....scheduler.trace.model import Block, Header, Lane
from .ascend import engine_of, kind_of
from .assembly import Seen, assemble, nanoseconds, timed
from .events import whole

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


def cell(record: Record, meaning: str) -> str | None:
    """Under whichever name this version of the profiler gave its column."""
    found = (record.fields.get(key(name)) for name in _COLUMNS[meaning])
    return next((text for text in found if text is not None), None)


def read_table(data: bytes) -> tuple[Header, Block]:
    columns, records = read_csv(data)
    keys = set(map(key, columns))
    totals = {key("Computing"), key("Free")} <= keys
    for meaning in () if totals else ("name", "start", "duration"):
        if not keys & set(map(key, _COLUMNS[meaning])):
            raise ValueError(
                "expected an npuloop trace, a profiler's JSON, or a table with a column such as "
                f"{_COLUMNS[meaning][0]!r}; its first line is {','.join(columns)[:100]!r}"
            )
    if not records:
        raise ValueError("expected rows below the header, found none")
    seen, sums = [], Counter[str]()
    for record in records:
        try:
            if totals:
                given = (name for name in _TOTALS if record.fields.get(key(name)))
                sums.update({name: nanoseconds(record.fields[key(name)], name) for name in given})
                if any(abs(ns) >= 2**62 for ns in sums.values()):
                    raise ValueError("expected totals of less than 146 years, found more")
            else:
                seen.append(_task(record))
        except ValueError as error:
            raise ValueError(f"line {record.line}: {error}") from None
    if totals:
        return _only_totals(dict(sums), records), Block()
    if len(seen) > 1 and all(re.fullmatch(r"\d{15}0", cell(r, "start") or "") for r in records):
        raise ValueError(_ROUNDED.format("starts that all end in 0"))
    return assemble("an Ascend table of tasks", seen)


_ROUNDED = (
    "found {}: a spreadsheet keeps only 15 digits, and has rounded the start times; "
    "use the profiler's own file, or import that column as text"
)


def _task(record: Record) -> Seen:
    fields, start, core = (
        record.fields,
        cell(record, "start") or "",
        (cell(record, "core") or "").upper(),
    )
    if "e+" in start.lower() and len(start.lower().partition("e")[0]) < 18:
        raise ValueError(_ROUNDED.format(repr(start)))
    name, stream = cell(record, "name") or "", fields.get("streamid", "").removesuffix(".0")
    name = core if name.upper() in ("", "N/A") and core else name
    talks = core in ("HCCL", "COMMUNICATION") or (core in ("", "N/A") and name.startswith("hcom_"))
    kind = "collective" if talks else "kernel"
    if "kernelname" in fields or name.endswith(("AicpuKernel", "AivKernel")):
        kind = kind_of(name)
    if stream.upper() in ("", "N/A"):
        stream = "communication" if kind == "collective" else "unknown"
    lane = Lane(stream, "stream", whole(fields.get("deviceid")) % 1024)
    task = Seen(name, kind, lane, *timed(start, cell(record, "duration")), engine_of(core))
    shapes = [fields.get(f"{end}shapes", "").strip('"') for end in ("input", "output")]
    task.detail = " -> ".join(shapes) if any(each not in ("", "N/A") for each in shapes) else ""
    task.basis = fields.get("npuloopbasis") or "measured"
    return task


def _only_totals(totals: dict[str, int], records: list[Record]) -> Header:
    notes = [f"The file has only totals. These are the sums of its {len(records)} rows."]
    times = "simulated" if "npuloopbasis" in records[0].fields else "measured"
    source = "an Ascend step_trace_time table"
    return Header({"name": "an unnamed chip"}, 1, 0, source, times, 0, totals, [], notes)
