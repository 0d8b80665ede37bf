"""One page that works offline. The trace is data in it, which the script draws as text."""

import html
import itertools
import string
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import msgspec

from ....device.errors import TraceError
from ....scheduler.io.files import replacing
from ....scheduler.trace.model import Span
from ....scheduler.trace.selection import tracks
from ....scheduler.trace.trace import Trace
from ..analysis.causes import Causes
from ..analysis.critical import critical_path

_HERE = Path(__file__).parent
_ORDER = ("stream", "blocking", "host", "pipe")


def write(trace: Trace, path: Path) -> None:
    with replacing(path, TraceError) as file:
        file.write(page(trace).encode())


def page(trace: Trace) -> str:
    parts = {name: (_HERE / f"viewer.{name}").read_text("utf-8") for name in ("html", "css", "js")}
    data = msgspec.json.encode(_data(trace)).decode().replace("<", "\\u003c")
    return string.Template(parts["html"]).substitute(
        parts, title=html.escape(trace.title), data=data
    )


def frame(trace: Trace) -> str:
    """For a notebook, whose own page it then cannot touch."""
    style, inside = "width:100%;height:520px;border:0", html.escape(page(trace))
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{inside}"></iframe>'


def _data(trace: Trace) -> dict[str, Any]:
    """Spans go in columns, row after row, and texts are numbered."""
    causes, lanes = Causes(trace), defaultdict(list)
    for span in trace.spans:
        lanes[span.lane, span.kind == "range"].append(span)
    rows, spans = [], list[Span]()

    def order(key: tuple[int, bool]) -> tuple[Any, ...]:
        lane = trace.lanes[key[0]]
        return _ORDER.index(lane.kind), key[1] and causes.imported, lane.device or 0, key

    for key in sorted(lanes, key=order):
        lane = trace.lanes[key[0]]
        name = (
            lane.name if lane.device is None or trace.devices == 1 else f"{lane.device}:{lane.name}"
        )
        idle = all(span.kind == "await" for span in lanes[key]) and len(lanes[key]) == 1
        for track in [] if idle else tracks(lanes[key]):
            rows.append([name, lane.kind, len(spans), len(spans) + len(track)])
            spans += track
    index = {span.id: at for at, span in enumerate(spans)}
    text = defaultdict[str, int](itertools.count().__next__)
    used, memory = Counter[int](), defaultdict(list)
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
        "needs": [[index[id] for id in _needs(causes, span) if id in index] for span in spans],
    }
    return {
        "title": trace.title, "notes": trace.notes, "findings": trace.findings, "rows": rows,
        "window": [trace.start_ns, trace.start_ns + trace.duration_ns], "extent": trace._extent,
        "sites": [[str(at), at.brief, at.text] if at.line else None for at in trace.sites],
        "critical": [[s.start_ns, s.end_ns, index.get(s.span, -1), s.kind == "gap"] for s in path],
        "memory": list(memory.items()), "spans": columns, "texts": list(text),
    }  # fmt: skip


def _needs(causes: Causes, span: Span) -> list[int]:
    """What it depended on, on other lanes."""
    named = (causes.spans.get(id) for id in dict.fromkeys([*span.after, span.parent or 0]))
    return [each.id for each in named if each and each.lane != span.lane]
