"""Tells a profiler's files apart by their content, and finds the best one in a folder."""

from pathlib import Path
from typing import Any

from ....device.errors import TraceError
from ....scheduler.io.files import read_unzipped
from ....scheduler.trace.model import Block, Header
from .ascend import read_instructions, read_timeline
from .events import Event, metadata, parse
from .kineto import TASK_CATEGORIES, read_kineto
from .tables import read_table

TABLES = ("kernel_details*.csv*", "op_summary*.csv*")
_BEST_FIRST = (
    "trace_view.json*", "msprof_*.json*", "*.pt.trace.json*", *TABLES, "task_time*.csv*",
    "step_trace_time*.csv*", "trace.json*",
)  # fmt: skip


def open_profile(path: Path) -> tuple[Header, Block]:
    """Import a profiler's file or folder, or raise `TraceError`."""
    files = choose_files(path, _BEST_FIRST)
    path = files[0]  # an error names the file that was read last
    try:
        first = read_unzipped(path, "a profile")
        if first.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] not in (b"[", b"{"):
            return read_table(first)
        about, events = parse(first)
        for path in files[1:]:
            events += parse(read_unzipped(path, "a profile"))[1]
        return _read_events(about, events)
    except ValueError as error:
        raise TraceError(f"cannot read {path}: {error}") from None


def choose_files(path: Path, patterns: tuple[str, ...]) -> list[Path]:
    """Return the files to read for a path.

    For a folder, that is the file that matches the earliest pattern, or all the slices into which
    msprof cut that file.
    """
    if not path.is_dir():
        return [path]
    for pattern in patterns:
        found = sorted(
            each for each in path.rglob(pattern) if not each.name.startswith("msprof_tx")
        )
        sliced = all(
            each.name.startswith("msprof_slice_") and each.parent == found[0].parent
            for each in found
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
    if any(str(event.get("cat")).lower() in (*TASK_CATEGORIES, "cpu_op") for event in events):
        return read_kineto(about, events)
    raise ValueError("expected an Ascend timeline or a Kineto trace, found events of neither")
