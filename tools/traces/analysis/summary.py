"""Where the time of a trace went.

The sums are taken over numpy columns, since a trace can have millions of spans.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, replace

from ....device.dtypes import Array
from ....scheduler.trace.intervals import union_of_columns
from ....scheduler.trace.model import WAITS, LinkUse, Span
from ....scheduler.trace.trace import Trace, body_of, header_of
from .certainty import Certainty, certainty_of
from .meetings import CollectiveUse, collective_uses, common_name, find_meetings, link_uses
from .pipes import PipeUse, computing_ns, pipe_uses
from .reported import totals_by_rank
from .windows import Window

ENGINES = ("h2d", "cube", "vector", "aicpu", "d2d", "link", "d2h")


class StreamUse(Struct, frozen=True):
    """How one stream spent the trace's duration.

    Attributes:
        name: The name of the stream.
        device: The index of the stream's device.
        tasks: The number of tasks, without waits and event records.
        busy_ns: The time in which the stream worked.
        idle_ns: The rest of the trace's duration.
        waiting_ns: The part of the idle time in which a wait held the stream.
    """

    name: str
    device: int | None
    tasks: int
    busy_ns: int
    idle_ns: int
    waiting_ns: int


class EngineUse(Struct, frozen=True):
    """How one kind of core or copy engine of a device spent the trace's duration.

    Attributes:
        name: "cube", "vector", "aicpu", "h2d", "d2h", "d2d" or "link".
        device: The index of the device.
        tasks: The number of tasks that used the engine.
        busy_ns: The time in which at least one of those tasks ran.
        idle_ns: The rest of the trace's duration.
        copied_bytes: The bytes that the engine copied.
        gb_s: The engine's rate while it copied, in GB/s.
    """

    name: str
    device: int | None
    tasks: int
    busy_ns: int
    idle_ns: int
    copied_bytes: int
    gb_s: float


class TaskTotal(Struct, frozen=True):
    """The total of all tasks that have one name, kind and basis.

    Attributes:
        name: The name of the tasks.
        kind: The kind of the tasks, such as "kernel" or "copy".
        basis: Where their times come from, as in `Cost.basis`.
        count: The number of tasks.
        total_ns: The sum of their durations.
    """

    name: str
    kind: str
    basis: str
    count: int
    total_ns: int


class Overlap(Struct, frozen=True):
    """How computing, communication and copies overlap on one device.

    The first four figures are defined as in the vendor's profiler, which counts a copy that runs
    alone as free time.

    Attributes:
        computing_ns: The time in which a kernel runs.
        communication_ns: The time in which a collective runs.
        communication_exposed_ns: The time in which a collective runs and no kernel does.
        free_ns: The time in which neither runs, between the first kernel or collective and
            the last.
        copy_ns: The time in which a copy runs.
        copy_exposed_ns: The time in which a copy runs and no kernel does.
    """

    computing_ns: int
    communication_ns: int
    communication_exposed_ns: int
    free_ns: int
    copy_ns: int
    copy_exposed_ns: int


class Summary(Overlap, frozen=True):
    """The result of `Trace.summary`. The fields of `Overlap` describe the busiest device.

    Attributes:
        chip: The name of the chip.
        times: Where the times come from, as in `Trace.times`.
        duration_ns: The duration of the trace, step or window.
        host_ns: The time in which any thread or rank was in a call or in `host_work`.
        peak_memory_bytes: The most memory in use on the fullest device. It is None for an imported
            profile that has no memory records.
        devices: The overlap figures of each device or rank. For a rank whose kernels are not in a
            profile, they are those that the profiler reported.
        streams: The use of each stream that ran a task.
        engines: The use of each kind of core and copy engine that ran a task.
        tasks: The totals by name of task, the longest first.
        reported_ns: The totals that the profiler itself wrote, under its own names.
        notes: The trace's notes.
        collectives: Each rank's collectives by kind, split into waiting and transfer.
        links: What each group moved over each link.
        pipes: The use of each core's pipes, if the trace has them.
        certainty: What the duration rests on. It is None for a trace of more than 200,000 spans.
    """

    chip: str
    times: str
    duration_ns: int
    host_ns: int
    peak_memory_bytes: int | None
    devices: dict[int, Overlap]
    streams: list[StreamUse]
    engines: list[EngineUse]
    tasks: list[TaskTotal]
    reported_ns: dict[str, int]
    notes: list[str]
    collectives: list[CollectiveUse] = []
    links: list[LinkUse] = []
    pipes: list[PipeUse] = []
    certainty: Certainty | None = None


class _Columns:
    """The times of some spans as arrays, with one row for each span."""

    def __init__(self, spans: list[Span]) -> None:
        self.starts = np.array([span.start_ns for span in spans], np.int64)
        self.ends = np.array([span.end_ns for span in spans], np.int64)

    def busy_ns(self, rows: Array) -> int:
        """Return the time that the spans in these rows cover together."""
        starts, ends = union_of_columns(self.starts[rows], self.ends[rows])
        return int((ends - starts).sum())


class _Tasks(_Columns):
    """The device tasks of a trace as arrays, with one row for each task."""

    def __init__(self, trace: Trace) -> None:
        self.spans = [span for span in body_of(trace).spans if span.cost]
        super().__init__(self.spans)
        self.costs = [span.cost for span in self.spans if span.cost]
        self.lanes = np.array([span.lane for span in self.spans], np.int64)
        self.devices = np.array([lane.device or 0 for lane in trace.lanes], np.int64)[self.lanes]
        self._kind_names, self._kinds = _number_keys([span.kind for span in self.spans])
        self.is_wait = self.of_kind(*WAITS)
        self.is_work = ~self.of_kind(*WAITS, "record")

    def of_kind(self, *kinds: str) -> Array:
        """Return a mask of the rows that have one of these kinds."""
        numbers = [number for number, kind in enumerate(self._kind_names) if kind in kinds]
        return np.isin(self._kinds, numbers)


def summarize(
    trace: Trace, step: int | None = None, start_ns: int | None = None, end_ns: int | None = None
) -> Summary:
    """Implement `Trace.summary`."""
    return summarize_window(Window(trace, step, start_ns, end_ns))


def summarize_window(window: Window) -> Summary:
    trace, duration_ns = window.trace, window.duration_ns
    tasks = _Tasks(trace)
    header = header_of(trace)
    masks = [tasks.of_kind(kind) for kind in ("kernel", "collective", "copy")]
    overlaps = {
        device: _overlap(tasks, *(rows[mask[rows]] for mask in masks))
        for device, rows in _rows_by_value(tasks.devices)
    }
    reported = totals_by_rank(header.steps)
    if len(reported) == len(overlaps) == 1:  # The two files may number the one device differently.
        reported = dict(zip(overlaps, reported.values(), strict=True))
    for rank, totals in reported.items():
        if rank not in overlaps or not overlaps[rank].computing_ns:
            overlaps[rank] = _reported_overlap(totals)
    busiest = max(overlaps.values(), key=_in_use_ns, default=_reported_overlap(header.totals))
    pipes = pipe_uses(trace)
    if pipes and not overlaps:
        busiest = replace(busiest, computing_ns=computing_ns(trace))
    collectives = [tasks.spans[row] for row in np.flatnonzero(masks[1]).tolist()]
    calls = _Columns([span for span in body_of(trace).spans if span.kind == "host"])
    return Summary(
        **asdict(busiest),
        chip=str(trace.chip.get("name")),
        times=trace.times,
        duration_ns=duration_ns,
        host_ns=calls.busy_ns(np.arange(len(calls.starts))),
        peak_memory_bytes=None if header.source and not trace.memory else _peak_memory(trace),
        devices=dict(sorted(overlaps.items())),
        streams=list(_streams(trace, tasks, duration_ns)),
        engines=list(_engines(tasks, duration_ns)),
        tasks=sorted(_totals(tasks), key=lambda total: -total.total_ns),
        reported_ns=header.totals,
        notes=header.notes,
        collectives=list(collective_uses(trace, collectives)),
        links=link_uses(trace, find_meetings(trace, collectives)),
        pipes=pipes,
        certainty=certainty_of(window),
    )


def _in_use_ns(overlap: Overlap) -> int:
    return overlap.computing_ns + overlap.communication_exposed_ns


def _streams(trace: Trace, tasks: _Tasks, duration_ns: int) -> Iterator[StreamUse]:
    """Lanes of one name, such as a graph's forks, count as one stream."""
    names, streams = _number_keys([(lane.name, lane.device, lane.kind) for lane in trace.lanes])
    for number, rows in _rows_by_value(streams[tasks.lanes]):
        name, device, kind = names[number]
        if kind == "stream":
            is_wait = tasks.is_wait[rows]
            count = int(tasks.is_work[rows].sum())
            busy_ns = tasks.busy_ns(rows[~is_wait])
            idle_ns = duration_ns - busy_ns
            waiting_ns = tasks.busy_ns(rows) - busy_ns
            yield StreamUse(name, device, count, busy_ns, idle_ns, waiting_ns)


def _engines(tasks: _Tasks, duration_ns: int) -> Iterator[EngineUse]:
    numbers = {name: number for number, name in enumerate((*ENGINES, None))}
    engines = np.array([numbers[cost.resource] for cost in tasks.costs], np.int64)
    copied = np.array([cost.copied_bytes for cost in tasks.costs], np.int64)
    for number, rows in _rows_by_value(tasks.devices * len(numbers) + engines):
        device, engine = divmod(number, len(numbers))
        if engine < len(ENGINES):
            busy = tasks.busy_ns(rows)
            size = int(copied[rows].sum())
            rate = size / max(tasks.busy_ns(rows[copied[rows] > 0]), 1)
            yield EngineUse(
                ENGINES[engine], device, len(rows), busy, duration_ns - busy, size, rate
            )


def _totals(tasks: _Tasks) -> Iterator[TaskTotal]:
    labels = zip(tasks.spans, tasks.costs, strict=True)
    keys, groups = _number_keys((common_name(span), span.kind, cost.basis) for span, cost in labels)
    counted = tasks.is_work
    if tasks.of_kind("collective").any():  # A collective's time covers that of its parts.
        counted = counted & ~tasks.of_kind("step")
    counts = np.bincount(groups[counted], minlength=len(keys)).tolist()
    sums = np.zeros(len(keys), np.int64)
    np.add.at(sums, groups, tasks.ends - tasks.starts)
    for (name, kind, basis), count, ns in zip(keys, counts, sums.tolist(), strict=True):
        if count:
            yield TaskTotal(name, kind, basis, count, ns)


def _number_keys(keys: Iterable[Hashable]) -> tuple[list[Any], Array]:
    """Return the distinct keys, and a column with the index of each given key among them."""
    numbers = defaultdict[Hashable, int](itertools.count().__next__)
    column = np.fromiter(map(numbers.__getitem__, keys), np.int64)
    return list(numbers), column


def _rows_by_value(column: Array) -> Iterator[tuple[int, Array]]:
    """Yield each distinct value of a column, and the rows that have it."""
    if not column.size:
        return
    order = np.argsort(column, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(column[order])) + 1):
        yield int(column[rows[0]]), rows


def _overlap(columns: _Columns, kernels: Array, collectives: Array, copies: Array) -> Overlap:
    both = np.concatenate([kernels, collectives])
    computing = columns.busy_ns(kernels)
    window = int(columns.ends[both].max() - columns.starts[both].min()) if both.size else 0
    either = columns.busy_ns(both) if collectives.size else computing
    with_copies = columns.busy_ns(np.concatenate([kernels, copies])) if copies.size else computing
    return Overlap(
        computing_ns=computing,
        communication_ns=columns.busy_ns(collectives),
        communication_exposed_ns=either - computing,
        free_ns=window - either,
        copy_ns=columns.busy_ns(copies),
        copy_exposed_ns=with_copies - computing,
    )


def _reported_overlap(totals: dict[str, int]) -> Overlap:
    """Return the profiler's own figures, for a trace that has no tasks to add up."""
    return Overlap(
        computing_ns=totals.get("Computing", 0),
        communication_ns=totals.get("Communication", 0),
        communication_exposed_ns=totals.get("Communication(Not Overlapped)", 0),
        free_ns=totals.get("Free", 0),
        copy_ns=0,
        copy_exposed_ns=0,
    )


def _peak_memory(trace: Trace) -> int:
    changes = defaultdict(list)
    for change in trace.memory:
        changes[change.device].append(change.bytes)
    return max((max(itertools.accumulate(steps)) for steps in changes.values()), default=0)
