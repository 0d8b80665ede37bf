"""Where the time of a trace went."""

import itertools
from collections import defaultdict

from msgspec import Struct

from ...device.cost import Resource
from .model import Span
from .selection import Selection, intersection, length, union, working
from .trace import Trace


class StreamUse(Struct, frozen=True):
    name: str
    device: int | None
    tasks: int
    busy_ns: int
    waiting_ns: int
    """Held by a wait for another stream."""


class EngineUse(Struct, frozen=True):
    name: str
    device: int | None
    tasks: int
    busy_ns: int
    copied_bytes: int


class TaskTotal(Struct, frozen=True):
    name: str
    kind: str
    basis: str
    count: int
    total_ns: int


class Summary(Struct, frozen=True):
    chip: str
    duration_ns: int
    computing_ns: int
    communication_ns: int
    communication_exposed_ns: int
    copy_ns: int
    copy_exposed_ns: int
    """Copying while no kernel runs."""
    host_ns: int
    peak_memory_bytes: int
    """On the fullest device."""
    streams: list[StreamUse]
    engines: list[EngineUse]
    tasks: list[TaskTotal]
    """The longest in total first."""


def by_stream(trace: Trace) -> dict[int, Selection]:
    """The spans of each stream that was used, by lane."""
    lanes = defaultdict(list)
    for span in trace.spans:
        if span.stream is not None:
            lanes[span.lane].append(span)
    return {lane: Selection(lanes[lane]) for lane in sorted(lanes)}


def by_engine(trace: Trace) -> dict[tuple[int, Resource], Selection]:
    """The spans that held each kind of core or copy engine, by device and kind."""
    engines = defaultdict(list)
    for span in trace.spans:
        if span.cost and span.cost.resource:
            engines[trace.lanes[span.lane].device or 0, span.cost.resource].append(span)
    flow = ["h2d", "cube", "vector", "aicpu", "d2d", "link", "d2h"]
    keys = sorted(engines, key=lambda key: (key[0], flow.index(key[1])))
    return {key: Selection(engines[key]) for key in keys}


def summarize(trace: Trace) -> Summary:
    computing, communication, copying = (
        working(trace.select(kind=kind)) for kind in ("kernel", "collective", "copy")
    )
    return Summary(
        chip=str(trace.chip.get("name")),
        duration_ns=trace.duration_ns,
        computing_ns=length(computing),
        communication_ns=length(communication),
        communication_exposed_ns=length(communication)
        - length(intersection(communication, computing)),
        copy_ns=length(copying),
        copy_exposed_ns=length(copying) - length(intersection(copying, computing)),
        host_ns=trace.select(kind="host").busy_ns,
        peak_memory_bytes=_peak_memory(trace),
        streams=[
            StreamUse(
                trace.lanes[lane].name,
                trace.lanes[lane].device,
                sum(map(_is_work, spans)),
                spans.busy_ns,
                length(union(span for span in spans if span.kind == "wait")),
            )
            for lane, spans in by_stream(trace).items()
        ],
        engines=[
            EngineUse(
                name,
                device,
                len(spans),
                spans.busy_ns,
                sum(span.cost.copied_bytes for span in spans if span.cost),
            )
            for (device, name), spans in by_engine(trace).items()
        ],
        tasks=_totals(trace),
    )


def _is_work(span: Span) -> bool:
    return span.cost is not None and span.kind not in ("record", "wait")


def _totals(trace: Trace) -> list[TaskTotal]:
    groups = defaultdict(list)
    for span in trace.spans:
        if span.cost and _is_work(span):
            groups[span.name, span.kind, span.cost.basis].append(span.duration_ns)
    totals = [TaskTotal(*key, len(times), sum(times)) for key, times in groups.items()]
    return sorted(totals, key=lambda total: -total.total_ns)


def _peak_memory(trace: Trace) -> int:
    changes = defaultdict(list)
    for change in trace.memory:
        changes[change.device].append(change.bytes)
    return max((max(itertools.accumulate(steps)) for steps in changes.values()), default=0)
