"""Tells a profiler's files apart by their content, and finds the best one in a folder."""

from pathlib import Path
from typing import Any

from ....device.errors import TraceError
from ....scheduler.io.files import read_unzipped
from ....scheduler.trace.model import Block, Header
from .ascend import read_instructions, read_timeline
from .events import Event, metadata, parse
from .kineto import TASKS, read_kineto
from .tables import read_table

TABLES = ("kernel_details*.csv*", "op_summary*.csv*")
_BEST_FIRST = (
    "trace_view.json*", "msprof_*.json*", "*.pt.trace.json*", *TABLES, "task_time*.csv*",
    "step_trace_time*.csv*", "trace.json*",
)  # fmt: skip


def open_profile(path: Path) -> tuple[Header, Block]:
    files = choose_files(path, _BEST_FIRST)
    try:
        first = read_unzipped(path := files[0], "a profile")
        if first.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] not in (b"[", b"{"):
            return read_table(first)
        about, events = parse(first)
        for path in files[1:]:
            events += parse(read_unzipped(path, "a profile"))[1]
        return _read_events(about, events)
    except ValueError as error:
        raise TraceError(f"cannot read {path}: {error}") from None


def choose_files(path: Path, patterns: tuple[str, ...]) -> list[Path]:
    """The file itself, or in a folder the best one, or all the slices that it was cut into."""
    if not path.is_dir():
        return [path]
    for pattern in patterns:
        found = sorted(
            each for each in path.rglob(pattern) if not each.name.startswith("msprof_tx")
        )
        sliced = all(
            e.name.startswith("msprof_slice_") and e.parent == found[0].parent for e in found
        )
        if len(found) > 1 and not sliced:
            listed = ", ".join(str(each.relative_to(path)) for each in found[:8])
            raise TraceError(f"{path} has {len(found)} profiles, so name one: {listed}")
        if found:
            return found
    expected = ", ".join(pattern.removesuffix("*") for pattern in patterns)
    raise TraceError(f"cannot read {path}: expected a profiler's folder, with one of {expected}")


def _read_events(about: dict[str, Any], events: list[Event]) -> tuple[Header, Block]:
    if "npuloop" in about:
        raise ValueError("this is an export for Perfetto; open the trace that it was made from")
    if {"Ascend Hardware", "CANN"} & set(metadata(events, "process_name", "name").values()):
        return read_timeline(events)
    if about.get("profilingType") == "op":
        return read_instructions(events)
    if any(str(event.get("cat")).lower() in (*TASKS, "cpu_op") for event in events):
        return read_kineto(about, events)
    raise ValueError("expected an Ascend timeline or a Kineto trace, found events of neither")
