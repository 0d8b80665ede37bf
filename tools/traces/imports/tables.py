"""Reads the vendor's tables of tasks: kernel_details, op_summary and task_time."""

import re

from ....scheduler.io.csvs import Record, key, read_csv
from ....scheduler.trace.model import Lane
from .capture import Capture, Slice, step_number
from .chrome import count_or_zero
from .times import parse_times
from .totals import has_totals, read_totals
from .vendor import describe_kernel, kind_of

_COLUMNS = {
    "name": ("Name", "Op Name", "kernel_name"),
    "type": ("Type", "OP Type"),
    "core": ("Accelerator Core", "Task Type", "kernel_type"),
    "start": ("Start Time(us)", "Task Start Time(us)", "task_start(us)"),
    "duration": ("Duration(us)", "Task Duration(us)", "task_time(us)"),
}
_KEYS = {meaning: tuple(map(key, names)) for meaning, names in _COLUMNS.items()}
_TENSOR_KEYS = [
    side + what for what in ("shapes", "datatypes", "formats") for side in ("input", "output")
]
_ROUNDED = (
    "found {}: a spreadsheet keeps only 15 digits, and has rounded the start times; "
    "use the profiler's own file, or import that column as text"
)


def cell(record: Record, meaning: str) -> str | None:
    """Return a row's cell, under whichever name this version of the profiler gave its column."""
    return next((record.fields[name] for name in _KEYS[meaning] if name in record.fields), None)


def read_table(data: bytes) -> Capture:
    """Read a table that has a row for each task, or one that has only the totals of each step."""
    columns, records = read_csv(data)
    keys = set(map(key, columns))
    for meaning in () if has_totals(keys) else ("name", "start", "duration"):
        if keys.isdisjoint(_KEYS[meaning]):
            raise ValueError(
                "expected an npuloop trace, a profiler's JSON or database, or a table with a "
                f"column such as {_COLUMNS[meaning][0]!r}; its header is "
                f"{','.join(columns)[:100]!r}"
            )
    if not records:
        raise ValueError("expected rows below the header, found none")
    if has_totals(keys):
        return read_totals(records)
    tasks = []
    for record in records:
        try:
            tasks.append(_task(record))
        except ValueError as error:
            raise ValueError(f"line {record.line}: {error}") from None
    if len(tasks) > 1 and all(re.fullmatch(r"\d{15}0", cell(r, "start") or "") for r in records):
        raise ValueError(_ROUNDED.format("starts that all end in 0"))
    return Capture("an Ascend table of tasks", tasks)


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
    task = Slice(name, kind, lane, *parse_times(start, cell(record, "duration")))
    tensors = [fields.get(name, "") for name in _TENSOR_KEYS]
    describe_kernel(task, "" if is_collective else cell(record, "type") or "", core, tensors)
    task.basis = fields.get("npuloopbasis") or "measured"
    task.step = step_number(fields.get("stepid"))
    return task
