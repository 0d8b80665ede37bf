"""Where the time of a trace went. It works on columns, since a trace can have millions of spans."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from ....device.dtypes import Array
from ....scheduler.trace.model import WAITS, Span
from ....scheduler.trace.selection import merged
from ....scheduler.trace.trace import Trace

ENGINES = ("h2d", "cube", "vector", "aicpu", "d2d", "link", "d2h")


class StreamUse(Struct, frozen=True):
    name: str
    device: int | None
    tasks: int
    busy_ns: int
    idle_ns: int
    waiting_ns: int
    """The part of the idle time in which a wait held it."""


class EngineUse(Struct, frozen=True):
    name: str
    device: int | None
    tasks: int
    busy_ns: int
    idle_ns: int
    copied_bytes: int
    gb_s: float
    """While it copied."""


class TaskTotal(Struct, frozen=True):
    name: str
    kind: str
    basis: str
    count: int
    total_ns: int


class Overlap(Struct, frozen=True):
    """The first four are the vendor's, to whom a copy that runs alone is free time."""

    computing_ns: int
    communication_ns: int
    communication_exposed_ns: int
    free_ns: int
    """Between the first kernel or collective and the last."""
    copy_ns: int
    copy_exposed_ns: int
    """Copying while no kernel runs."""


class Summary(Overlap, frozen=True):
    """The overlap figures are those of the busiest device."""

    chip: str
    times: str
    duration_ns: int
    host_ns: int
    peak_memory_bytes: int | None
    """On the fullest device. A profiler's file does not have it."""
    devices: dict[int, Overlap]
    streams: list[StreamUse]
    engines: list[EngineUse]
    tasks: list[TaskTotal]
    """The longest in total first."""
    reported_ns: dict[str, int]
    """The totals that the profiler itself wrote, under its own names."""
    notes: list[str]


class _Columns:
    def __init__(self, spans: list[Span]) -> None:
        self.starts = np.array([span.start_ns for span in spans], np.int64)
        self.ends = np.array([span.end_ns for span in spans], np.int64)

    def busy(self, rows: Array) -> int:
        starts, ends = merged(self.starts[rows], self.ends[rows])
        return int((ends - starts).sum())


class _Tasks(_Columns):
    def __init__(self, trace: Trace) -> None:
        self.spans = [span for span in trace._body.spans if span.cost]
        super().__init__(self.spans)
        self.costs = [span.cost for span in self.spans if span.cost]
        self.lanes = np.array([span.lane for span in self.spans], np.int64)
        self.devices = np.array([lane.device or 0 for lane in trace.lanes], np.int64)[self.lanes]
        self._kind_names, self._kinds = _numbered([span.kind for span in self.spans])
        self.waits, self.works = self.of(*WAITS), ~self.of(*WAITS, "record")

    def of(self, *kinds: str) -> Array:
        return np.isin(self._kinds, [at for at, k in enumerate(self._kind_names) if k in kinds])


def summarize(trace: Trace) -> Summary:
    tasks, header = _Tasks(trace), trace._header
    masks = [tasks.of(kind) for kind in ("kernel", "collective", "copy")]
    overlaps = {
        device: _overlap(tasks, *(rows[mask[rows]] for mask in masks))
        for device, rows in _groups(tasks.devices)
    }
    busiest = max(overlaps.values(), key=_in_use_ns, default=_reported(header.totals))
    calls = _Columns([span for span in trace._body.spans if span.kind == "host"])
    return Summary(
        **asdict(busiest),
        chip=str(trace.chip.get("name")),
        times=trace.times,
        duration_ns=trace.duration_ns,
        host_ns=calls.busy(np.arange(len(calls.starts))),
        peak_memory_bytes=None if header.source else _peak_memory(trace),
        devices=overlaps,
        streams=list(_streams(trace, tasks)),
        engines=list(_engines(tasks, trace.duration_ns)),
        tasks=sorted(_totals(tasks), key=lambda total: -total.total_ns),
        reported_ns=header.totals,
        notes=header.notes,
    )


def _in_use_ns(overlap: Overlap) -> int:
    return overlap.computing_ns + overlap.communication_exposed_ns


def _streams(trace: Trace, tasks: _Tasks) -> Iterator[StreamUse]:
    """Lanes of one name, such as a graph's forks, count as one stream."""
    names, streams = _numbered([(lane.name, lane.device, lane.kind) for lane in trace.lanes])
    for number, rows in _groups(streams[tasks.lanes]):
        (name, device, kind), waits = names[number], tasks.waits[rows]
        if kind == "stream":
            count, busy = int(tasks.works[rows].sum()), tasks.busy(rows[~waits])
            idle = trace.duration_ns - busy
            yield StreamUse(name, device, count, busy, idle, tasks.busy(rows[waits]))


def _engines(tasks: _Tasks, duration_ns: int) -> Iterator[EngineUse]:
    ranks = {name: at for at, name in enumerate((*ENGINES, None))}
    engines = np.array([ranks[cost.resource] for cost in tasks.costs], np.int64)
    copied = np.array([cost.copied_bytes for cost in tasks.costs], np.int64)
    for number, rows in _groups(tasks.devices * len(ranks) + engines):
        device, engine = divmod(number, len(ranks))
        if engine < len(ENGINES):
            busy, size = tasks.busy(rows), int(copied[rows].sum())
            rate = size / max(tasks.busy(rows[copied[rows] > 0]), 1)
            yield EngineUse(
                ENGINES[engine], device, len(rows), busy, duration_ns - busy, size, rate
            )


def _totals(tasks: _Tasks) -> Iterator[TaskTotal]:
    labels = zip(tasks.spans, tasks.costs, strict=True)
    keys, groups = _numbered((span.name, span.kind, cost.basis) for span, cost in labels)
    counts = np.bincount(groups[tasks.works], minlength=len(keys)).tolist()
    np.add.at(sums := np.zeros(len(keys), np.int64), groups, tasks.ends - tasks.starts)
    for (name, kind, basis), count, ns in zip(keys, counts, sums.tolist(), strict=True):
        if count:
            yield TaskTotal(name, kind, basis, count, ns)


def _numbered(keys: Iterable[Hashable]) -> tuple[list[Any], Array]:
    numbers = defaultdict[Hashable, int](itertools.count().__next__)
    column = np.fromiter(map(numbers.__getitem__, keys), np.int64)
    return list(numbers), column


def _groups(column: Array) -> Iterator[tuple[int, Array]]:
    """Each value, and the rows that have it."""
    order = np.argsort(column, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(column[order])) + 1) if order.size else ():
        yield int(column[rows[0]]), rows


def _overlap(columns: _Columns, kernels: Array, collectives: Array, copies: Array) -> Overlap:
    both, computing = np.concatenate([kernels, collectives]), columns.busy(kernels)
    window = int(columns.ends[both].max() - columns.starts[both].min()) if both.size else 0
    either = columns.busy(both) if collectives.size else computing
    with_copies = columns.busy(np.concatenate([kernels, copies])) if copies.size else computing
    return Overlap(
        computing, columns.busy(collectives), either - computing, window - either,
        columns.busy(copies), with_copies - computing,
    )  # fmt: skip


def _reported(totals: dict[str, int]) -> Overlap:
    names = "Computing", "Communication", "Communication(Not Overlapped)", "Free", "", ""
    return Overlap(*(totals.get(name, 0) for name in names))


def _peak_memory(trace: Trace) -> int:
    changes = defaultdict(list)
    for change in trace.memory:
        changes[change.device].append(change.bytes)
    return max((max(itertools.accumulate(steps)) for steps in changes.values()), default=0)
