"""Reads the timelines of msprof and torch_npu."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from ....scheduler.trace.model import Lane
from . import vendor
from .capture import Capture, Slice, users_line
from .chrome import Event, Thread, count_or_zero, metadata, timed_events
from .collectives import PlaneStep, describe_from_planes
from .times import nanoseconds

_DEEPEST_CALL = 64
"""How many earlier slices of a thread are searched for the one in which a flow starts."""


def read_timeline(events: list[Event]) -> Capture:
    """Read msprof's timeline, or the trace_view.json of torch_npu."""
    return _TimelineReader(events).capture


class _TimelineReader:
    def __init__(self, events: list[Event]) -> None:
        self.capture = Capture("an Ascend timeline")
        self._processes = metadata(events, "process_name", "name")
        self._labels = metadata(events, "process_labels", "labels")
        self._thread_names = metadata(events, "thread_name", "name")
        self._host_slices = defaultdict[Thread, list[Slice]](list)
        self._calls_by_connection: dict[int, Slice] = {}
        self._tasks: dict[tuple[Thread, int], Slice] = {}
        """The tasks by their thread and start, which is how a flow points at one."""
        self._plane_steps: list[PlaneStep] = []
        self._totals = Counter[str]()
        for event, start, end in timed_events(events):
            self._read(event, start, end)
        self.capture.totals = dict(+self._totals)
        for task in self.capture.slices:
            if task.lane.kind == "stream":
                task.launch = self._calls_by_connection.get(task.connection)
        for slices in self._host_slices.values():
            slices.sort(key=lambda each: (each.start_ns, -each.end_ns))
        for task, call in self._flows(events, "HostToDevice"):
            task.launch = call
        for task, operator in self._flows(events, "async_npu"):
            task.caller = operator
        describe_from_planes(self.capture, self._plane_steps)

    def _read(self, event: Event, start: int, end: int) -> None:
        name = str(event.name)
        pid, tid = thread = event.thread
        process = self._processes.get(pid)
        if process == "Overlap Analysis":
            self._totals[name] += end - start
        elif process in ("CANN", "Python"):
            read = self._call if process == "CANN" else _python_slice
            slice = read(event, vendor.thread_lane(tid), start, end)
            self._host_slices[thread].append(slice)
            self.capture.slices.append(slice)
        elif process in ("Ascend Hardware", "HCCL", "Communication"):
            args = event.args
            thread_name = self._thread_names.get(thread, "")
            device = count_or_zero(self._labels.get(pid, "").rpartition(" ")[2]) % 1024
            if process == "Ascend Hardware":
                lane = Lane(thread_name.removeprefix("Stream ") or tid, "stream", device)
                task = _hardware_task(name, lane, start, end, args)
            elif thread_name.startswith("Plane") or (not thread_name and "notify_id" in args):
                self._plane_steps.append(_plane_step(name, start, end, args))
                return
            else:
                lane = Lane(thread_name or "communication", "stream", device)
                count = count_or_zero(args.get("count"))
                size = vendor.collective_bytes(count, str(args.get("data_type")))
                task = Slice(name, "collective", lane, start, end, copied_bytes=size)
                if (transfer := args.get("npuloop transfer(us)")) is not None:
                    task.transfer_ns = max(nanoseconds(transfer, "a transfer"), 0)
            task.basis = str(args.get("npuloop basis", "measured"))
            task.connection = _id(args.get("connection_id"))
            self._tasks[thread, start] = task
            self.capture.slices.append(task)

    def _call(self, event: Event, lane: Lane, start: int, end: int) -> Slice:
        name = str(event.name)
        args = event.args
        kind = "blocked" if args.get("npuloop kind") == "blocked" else vendor.kind_of_call(name)
        call = Slice(name, kind, lane, start, end)
        if (connection := _id(args.get("connection_id"))) >= 0:
            self._calls_by_connection[connection] = call
        return call

    def _flows(self, events: list[Event], category: str) -> Iterator[tuple[Slice, Slice]]:
        """Yield the task at the end of each flow, and the innermost slice in which it starts."""
        flows = [event for event in events if event.cat == category]
        starts = {str(event.id): event for event in flows if event.ph == "s"}
        for event in flows:
            if event.ph != "f" or not (start := starts.get(str(event.id))):
                continue
            task = self._tasks.get((event.thread, nanoseconds(event.ts, "a flow's time")))
            from_ns = nanoseconds(start.ts, "a flow's time")
            slices = self._host_slices.get(start.thread, [])
            at = bisect.bisect_right(slices, from_ns, key=attrgetter("start_ns"))
            earlier = reversed(slices[max(at - _DEEPEST_CALL, 0) : at])
            if task and (around := next((s for s in earlier if s.end_ns >= from_ns), None)):
                yield task, around


def _id(value: Any) -> int:
    """Read an id or a rank. The result is -1 if there is none."""
    return int(value) if str(value).isdecimal() and len(str(value)) < 30 else -1


def _python_slice(event: Event, lane: Lane, start: int, end: int) -> Slice:
    name = str(event.name)
    if event.cat in ("enqueue", "dequeue"):
        return vendor.queue_end(name, lane, start, end, _id(event.args.get("correlation_id")))
    if event.cat == "python_function":
        return Slice(name, "range", lane, start, end, line=users_line(name))
    args = event.args
    line = users_line(str(args.get("Call stack", "")))
    number = _id(args.get("Sequence number"))
    return Slice(name, "range", lane, start, end, line=line, role="operator", number=number)


def _hardware_task(name: str, lane: Lane, start: int, end: int, args: dict[str, Any]) -> Slice:
    exported_kind = args.get("npuloop kind")
    kind = str(exported_kind) if exported_kind in ("kernel", "other") else vendor.kind_of(name)
    task = Slice(name, kind, lane, start, end)
    # No other kind of core is taken from here, since one version calls every kernel AI_CORE.
    if kind == "kernel" and (args.get("Task Type") == "AI_CPU" or "AiCpu_" in name):
        task.resource = "aicpu"
    elif kind == "copy":
        task.resource = vendor.engine_of(args.get("operation") or args.get("memcpy direction"))
        task.copied_bytes = count_or_zero(args.get("size(B)", args.get("data size(Byte)")))
    return task


def _plane_step(name: str, start: int, end: int, args: dict[str, Any]) -> PlaneStep:
    ranks = _id(args.get("src rank")), _id(args.get("dst rank"))
    return PlaneStep(name, start, end, *ranks, args.get("transport type") == "RDMA")
