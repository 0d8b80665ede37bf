"""Chooses the writer for an export."""

from pathlib import Path

from ....device.errors import ArgumentError
from ....scheduler.trace.trace import Trace, require_timeline
from . import ascend, perfetto
from .page import writing

_WRITERS = {"html": writing.write, "perfetto": perfetto.write, "ascend": ascend.write}


def default_format(path: Path) -> str:
    return "perfetto" if path.suffix.lower() == ".json" else "html"


def export(trace: Trace, path: Path, format: str | None) -> None:
    """Implement `Trace.export`."""
    chosen = format or default_format(path)
    if chosen not in _WRITERS:
        raise ArgumentError(f"export: expected {', '.join(_WRITERS)}, found {format!r}")
    require_timeline(trace, "export")
    _WRITERS[chosen](trace, path)
