"""Writes one HTML page that works offline.

The page holds the trace as JSON. Its script draws the trace's names as text, never as markup.
"""

import html
import itertools
import string
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import msgspec

from ....device.errors import TraceError
from ....scheduler.io.files import replacing
from ....scheduler.trace.intervals import split_into_tracks
from ....scheduler.trace.model import Span
from ....scheduler.trace.trace import Trace, extent_of
from ..analysis.causes import Causes
from ..analysis.critical import critical_path

_HERE = Path(__file__).parent
_LANE_ORDER = ("stream", "blocking", "host", "pipe")


def write(trace: Trace, path: Path) -> None:
    with replacing(path, TraceError) as file:
        file.write(_page(trace).encode())


def _page(trace: Trace) -> str:
    parts = {name: (_HERE / f"viewer.{name}").read_text("utf-8") for name in ("html", "css", "js")}
    data = msgspec.json.encode(_viewer_data(trace)).decode().replace("<", "\\u003c")
    return string.Template(parts["html"]).substitute(
        parts, title=html.escape(trace.title), data=data
    )


def notebook_frame(trace: Trace) -> str:
    """Return the page in a sandboxed frame, from which it cannot touch a notebook's own page."""
    style = "width:100%;height:520px;border:0"
    inside = html.escape(_page(trace))
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{inside}"></iframe>'


def _rows(causes: Causes) -> tuple[list[list[Any]], list[Span]]:
    """Return the viewer's rows, and the spans of all rows in one list.

    A row is its name, its kind of lane, and the start and end of its part of that list.
    """
    trace = causes.trace
    lanes = defaultdict(list)
    for span in trace.spans:
        lanes[span.lane, span.kind == "range"].append(span)

    def order(key: tuple[int, bool]) -> tuple[Any, ...]:
        number, is_range = key
        lane = trace.lanes[number]
        return _LANE_ORDER.index(lane.kind), is_range and causes.imported, lane.device or 0, key

    rows = []
    spans: list[Span] = []
    for key in sorted(lanes, key=order):
        if len(lanes[key]) == 1 and lanes[key][0].kind == "await":
            continue  # a host task that did nothing but wait once
        lane = trace.lanes[key[0]]
        name = lane.name
        if lane.device is not None and trace.devices != 1:
            name = f"{lane.device}:{name}"
        for track in split_into_tracks(lanes[key]):
            rows.append([name, lane.kind, len(spans), len(spans) + len(track)])
            spans += track
    return rows, spans


def _viewer_data(trace: Trace) -> dict[str, Any]:
    """Return what viewer.js reads. The spans are stored as columns, with a number for each text."""
    causes = Causes(trace)
    rows, spans = _rows(causes)
    index = {span.id: at for at, span in enumerate(spans)}
    text = defaultdict[str, int](itertools.count().__next__)
    used = Counter[int]()
    memory = defaultdict(list)
    for change in trace.memory:
        used[change.device] += change.bytes
        memory[change.device].append([change.ns, used[change.device]])
    path = critical_path(causes)
    columns = {
        "start": [span.start_ns for span in spans],
        "duration": [span.duration_ns for span in spans],
        "name": [text[span.name] for span in spans],
        "kind": [text[span.kind] for span in spans],
        "basis": [text[span.cost.basis if span.cost else ""] for span in spans],
        "cause": [text[span.cause or ""] for span in spans],
        "detail": [text[span.detail] for span in spans],
        "site": [span.site for span in spans],
        "queued": [
            s.start_ns - s.queued_ns if s.cost and s.queued_ns is not None else 0 for s in spans
        ],
        "inferred": [int(span.inferred) for span in spans],
        "needs": [
            [index[id] for id in _dependencies(causes, span) if id in index] for span in spans
        ],
    }
    return {
        "title": trace.title,
        "notes": trace.notes,
        "findings": trace.findings,
        "rows": rows,
        "window": [trace.start_ns, trace.start_ns + trace.duration_ns],
        "extent": extent_of(trace),
        "sites": [[str(at), at.brief, at.text] if at.line else None for at in trace.sites],
        "critical": [[s.start_ns, s.end_ns, index.get(s.span, -1), s.kind == "gap"] for s in path],
        "memory": list(memory.items()),
        "spans": columns,
        "texts": list(text),
    }


def _dependencies(causes: Causes, span: Span) -> list[int]:
    """Return the ids of the spans on other lanes that this span depended on."""
    related = (causes.spans.get(id) for id in dict.fromkeys([*span.after, span.parent or 0]))
    return [each.id for each in related if each and each.lane != span.lane]
