"""Chrome trace events that Perfetto takes whole: small times, small ids, and slices that nest."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec

from ....device.errors import TraceError
from ....scheduler.io.files import replacing
from ....scheduler.trace.model import Span
from ....scheduler.trace.selection import tracks
from ....scheduler.trace.trace import Trace
from ..analysis.causes import Causes
from ..analysis.delays import place

encode = msgspec.json.Encoder(decimal_format="number").encode


def microseconds(ns: int) -> Decimal:
    return Decimal(ns).scaleb(-3)


def named(what: str, name: str, pid: int, tid: int = 0, field: str = "name") -> dict[str, Any]:
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {field: name}}


def write(trace: Trace, path: Path) -> None:
    whole = {"npuloop": trace.title, "displayTimeUnit": "ns", "traceEvents": list(_events(trace))}
    with replacing(path, TraceError) as file:
        file.write(encode(whole))


def _events(trace: Trace) -> Iterator[dict[str, Any]]:
    origin, lanes, places = trace._extent[0], defaultdict(list), {}
    for span in trace.spans:
        # A slice of no length would catch the flows of the one that starts with it.
        lanes[span.lane, not span.duration_ns].append(span)
    yield named("process_name", f"host: {trace.title}", 1)
    for device in sorted({lane.device for lane in trace.lanes if lane.device is not None}):
        yield named("process_name", f"device {device} ({trace.times})", device + 2)
    tids = itertools.count(1000)  # clear of the pids, or a thread would stand for its process
    for number, instant in sorted(lanes):
        lane = trace.lanes[number]
        pid = 1 if lane.device is None else lane.device + 2
        for track in tracks(lanes[number, instant], nesting=True):
            yield named("thread_name", lane.name + " (instants)" * instant, pid, tid := next(tids))
            for span in track:
                at = places[span.id] = {
                    "pid": pid,
                    "tid": tid,
                    "ts": microseconds(span.start_ns - origin),
                }
                slice = {"ph": "X", "name": span.name, "cat": span.kind, **at}
                yield slice | {"dur": microseconds(span.duration_ns), "args": _details(trace, span)}
    for id, (name, source, target) in enumerate(_flows(Causes(trace)), 1):
        flow = {"name": name, "cat": name, "id": id}
        yield {"ph": "s", **flow, **places[source.id]}
        yield {"ph": "f", "bp": "e", **flow, **places[target.id]}
    used = Counter[int]()
    for change in trace.memory:
        used[change.device] += change.bytes
        at = {"pid": change.device + 2, "ts": microseconds(max(change.ns - origin, 0))}
        yield {"ph": "C", "name": "memory", **at, "args": {"bytes": used[change.device]}}


def _flows(causes: Causes) -> Iterator[tuple[str, Span, Span]]:
    """Perfetto loses a flow that goes back in time, as one to the start of a wait would. So it goes
    from the work before the record to the work after the wait."""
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
                    source = causes.before.get(source.id)
                if source and source.start_ns < task.start_ns:
                    yield "event (inferred)" if inferred else "event", source, task
            awaited = []


def _details(trace: Trace, span: Span) -> dict[str, Any]:
    details = {
        "id": span.id,
        "line": place(trace, span),
        "source": trace.sites[span.site].text,
        "shapes": span.detail,
        "waited for": span.cause,
        "time is": span.cost and span.cost.basis,
    }
    return {name: value for name, value in details.items() if value}
