"""Writes Chrome trace events for Perfetto.

Perfetto keeps every event only if times and ids are small, and the slices of a thread nest.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....device.errors import TraceError
from ....scheduler.io.files import replacing
from ....scheduler.trace.intervals import split_into_tracks
from ....scheduler.trace.model import Span
from ....scheduler.trace.trace import Trace, extent_of
from ..analysis.causes import Causes
from ..analysis.spans import location
from .chrome import Event, encode_json, metadata_event, microseconds

_HOST_PID = 1
_FIRST_DEVICE_PID = 2
_FIRST_TID = 1000
"""Thread ids stay clear of the process ids, or a thread would stand for its process."""


def write(trace: Trace, path: Path) -> None:
    whole = {"npuloop": trace.title, "displayTimeUnit": "ns", "traceEvents": list(_events(trace))}
    with replacing(path, TraceError) as file:
        file.write(encode_json(whole))


def _events(trace: Trace) -> Iterator[Event]:
    origin = extent_of(trace)[0]
    lanes = defaultdict(list)
    positions = {}
    for span in trace.spans:
        # A slice of no length gets a separate thread, or it would catch the flow arrows of the
        # slice that starts at the same time.
        lanes[span.lane, not span.duration_ns].append(span)
    yield metadata_event("process_name", f"host: {trace.title}", _HOST_PID)
    if trace.notes:
        labels = {"labels": " ".join(trace.notes)}
        yield {"ph": "M", "name": "process_labels", "pid": _HOST_PID, "args": labels}
    for device in sorted({lane.device for lane in trace.lanes if lane.device is not None}):
        pid = _FIRST_DEVICE_PID + device
        yield metadata_event("process_name", f"device {device} ({trace.times})", pid)
    tids = itertools.count(_FIRST_TID)
    for number, is_instant in sorted(lanes):
        lane = trace.lanes[number]
        pid = _HOST_PID if lane.device is None else _FIRST_DEVICE_PID + lane.device
        thread_name = f"{lane.name} (instants)" if is_instant else lane.name
        for track in split_into_tracks(lanes[number, is_instant], nesting=True):
            tid = next(tids)
            yield metadata_event("thread_name", thread_name, pid, tid)
            for span in track:
                at = {"pid": pid, "tid": tid, "ts": microseconds(span.start_ns - origin)}
                positions[span.id] = at
                slice = {"ph": "X", "name": span.name, "cat": span.kind, **at}
                yield slice | {"dur": microseconds(span.duration_ns), "args": _details(trace, span)}
    for id, (name, source, target) in enumerate(_flows(Causes(trace)), 1):
        flow = {"name": name, "cat": name, "id": id}
        yield {"ph": "s", **flow, **positions[source.id]}
        yield {"ph": "f", "bp": "e", **flow, **positions[target.id]}
    used = Counter[int]()
    for change in trace.memory:
        used[change.device] += change.bytes
        pid = _FIRST_DEVICE_PID + change.device
        at = {"pid": pid, "ts": microseconds(max(change.ns - origin, 0))}
        yield {"ph": "C", "name": "memory", **at, "args": {"bytes": used[change.device]}}


def _flows(causes: Causes) -> Iterator[tuple[str, Span, Span]]:
    """Yield the name, the source and the target of each flow arrow.

    Perfetto drops a flow that goes back in time, as one to the start of a wait would. So an event's
    flow goes from the work before the record to the work after the wait.
    """
    for spans in causes.tasks.values():
        awaited: list[tuple[Span, bool]] = []
        for task in spans:
            if task.kind == "wait" or causes.imported:
                awaited += ((each, task.inferred) for each in causes.awaited_by(task))
            if task.kind == "wait" or not task.duration_ns:
                continue
            call = causes.spans.get(task.parent or 0)
            if call and call.duration_ns and call.start_ns < task.start_ns:
                yield "launch", call, task
            for record, inferred in awaited:
                source: Span | None = record
                while source and (source.kind == "wait" or not source.duration_ns):
                    source = causes.previous_task.get(source.id)
                if source and source.start_ns < task.start_ns:
                    yield "event (inferred)" if inferred else "event", source, task
            awaited = []


def _details(trace: Trace, span: Span) -> dict[str, Any]:
    details = {
        "id": span.id,
        "line": location(trace, span),
        "source": trace.sites[span.site].text,
        "shapes": span.detail,
        "waited for": span.cause,
        "time is": span.cost and span.cost.basis,
    }
    return {name: value for name, value in details.items() if value}
