"""Reads the timelines of msprof and torch_npu, and of the vendor's kernel simulator."""

import bisect
import re
from collections import Counter, defaultdict
from typing import Any

from msgspec.structs import replace

from ....device.cost import Resource
from ....scheduler.trace.model import Block, Header, Lane
from .assembly import Slice, assemble, nanoseconds
from .events import Event, count_or_zero, event_args, metadata, thread_of, timed_events

_KINDS = {
    "copy": "MEMCPY ?_?ASYNC|MEMCOPYASYNC|MEMCPY",
    "fill": "MEMSET(_ASYNC)?",
    "record": "(CAPTURE_|EVENT_)(RECORD|RESET)(_SQE)?",
    "wait": "(CAPTURE|EVENT|NOTIFY)[_ ]WAIT(_SQE)?",
    "step": r"NOTIFY[_ ]RECORD(_SQE)?|REDUCE_(ASYNC|INLINE)\w*|OTHER|[SR]DMA\w*"
            r"|WRITE[_ ]VALUE(_SQE)?|.*(AICPU|AIV)KERNEL|HCOM_.*",
    "other": r"PROFIL(ING|ER)_\w+|TASK_TIMEOUT_SET|PLACE_HOLDER_SQE|MODEL_(EXECUTE|MAINTAINCE)"
             r"|N/A|HOST_?FUNC\w*",
}  # fmt: skip
_KIND = re.compile("|".join(f"(?P<{kind}>{names})" for kind, names in _KINDS.items()), re.I)
_BLOCKING_CALL = re.compile(r"Synchronize|aclrtMemcpy(2d)?$|@MemCopySync")
_ENGINES: dict[str, Resource] = {
    "AI_CORE": "cube", "MIX_AIC": "cube", "AI_VECTOR_CORE": "vector", "MIX_AIV": "vector",
    "AI_CPU": "aicpu", "HOST TO DEVICE": "h2d", "DEVICE TO HOST": "d2h", "DEVICE TO DEVICE": "d2d",
}  # fmt: skip
_PIPES = {"SCALAR": "s", "VECTOR": "v", "CUBE": "m", "FIXP": "fix"}


def kind_of(name: str) -> str:
    """Return the kind of a task from its name. `Task Type` differs between profiler versions."""
    found = _KIND.fullmatch(name)
    return next(kind for kind in _KINDS if found[kind]) if found else "kernel"


def engine_of(label: Any) -> Resource | None:
    """Return the engine for the vendor's name of a core type or a copy direction."""
    return _ENGINES.get(str(label).upper().removesuffix(" EX"))


def read_timeline(events: list[Event]) -> tuple[Header, Block]:
    """Read msprof's timeline, or the trace_view.json of torch_npu."""
    process_names = metadata(events, "process_name", "name")
    process_labels = metadata(events, "process_labels", "labels")
    thread_names = metadata(events, "thread_name", "name")
    slices: list[Slice] = []
    totals = Counter[str]()
    calls_by_connection: dict[str, Slice] = {}
    task_connections: list[tuple[Slice, str]] = []
    calls_by_thread = defaultdict[tuple[str, str], list[Slice]](list)
    tasks_by_start: dict[tuple[str, str, int], Slice] = {}
    for event, start, end in timed_events(events):
        pid, tid = thread_of(event)
        name = str(event.get("name"))
        args = event_args(event)
        process = process_names.get(pid)
        device = count_or_zero(process_labels.get(pid, "").rpartition(" ")[2]) % 1024
        thread_name = thread_names.get((pid, tid), "")
        if process == "Ascend Hardware":
            lane = Lane(thread_name.removeprefix("Stream ") or tid, "stream", device)
            slice = _hardware_task(name, lane, start, end, args)
        elif process in ("HCCL", "Communication") and not thread_name.startswith("Plane"):
            if not thread_name and "notify_id" in args:
                continue
            lane = Lane(thread_name or "communication", "stream", device)
            slice = Slice(name, "collective", lane, start, end)
        elif process in ("CANN", "Python"):
            kind = "range" if process == "Python" else _kind_of_call(name)
            slice = Slice(name, kind, Lane(f"thread {tid}", "host"), start, end)
            calls_by_thread[pid, tid].append(slice)
        else:
            totals[name] += end - start if process == "Overlap Analysis" else 0
            continue
        slices.append(slice)
        connection = str(args.get("connection_id", -1))
        if slice.lane.kind == "stream":
            slice.basis = str(args.get("npuloop basis", "measured"))
            tasks_by_start[pid, tid, start] = slice
            task_connections.append((slice, connection))
        elif connection != "-1":
            calls_by_connection[connection] = slice
    for task, connection in task_connections:
        task.launch = calls_by_connection.get(connection)
    # A HostToDevice flow starts nearer to its task, so it overrides a launch that is already known.
    for category, override in (("async_npu", False), ("HostToDevice", True)):
        flows = [event for event in events if event.get("cat") == category]
        _follow_flows(flows, calls_by_thread, tasks_by_start, override)
    totals = +totals  # drops the names with no time
    return assemble("an Ascend timeline", slices, totals=dict(totals))


def _kind_of_call(name: str) -> str:
    return "blocked" if _BLOCKING_CALL.search(name) else "host"


def _hardware_task(name: str, lane: Lane, start: int, end: int, args: dict[str, Any]) -> Slice:
    exported_kind = args.get("npuloop kind")
    kind = str(exported_kind) if exported_kind in ("kernel", "other") else kind_of(name)
    task = Slice(name, kind, lane, start, end)
    # Only a copy gets an engine, because one version of the profiler calls every kernel AI_CORE.
    if kind == "copy":
        task.resource = engine_of(args.get("operation") or args.get("memcpy direction"))
        task.copied_bytes = count_or_zero(args.get("size(B)", args.get("data size(Byte)")))
    return task


def _follow_flows(
    flows: list[Event],
    calls_by_thread: dict[tuple[str, str], list[Slice]],
    tasks_by_start: dict[tuple[str, str, int], Slice],
    override: bool,
) -> None:
    """Set each task's launch to the innermost host call in which the flow to the task starts."""
    for calls in calls_by_thread.values():
        calls.sort(key=lambda each: each.start_ns)
    starts = {str(event.get("id")): event for event in flows if event.get("ph") == "s"}
    for event in flows:
        if event.get("ph") != "f" or not (start := starts.get(str(event.get("id")))):
            continue
        to_ns = nanoseconds(event.get("ts"), "a flow's time")
        from_ns = nanoseconds(start.get("ts"), "a flow's time")
        task = tasks_by_start.get((*thread_of(event), to_ns))
        calls = calls_by_thread.get(thread_of(start), [])
        at = bisect.bisect_right(calls, from_ns, key=lambda each: each.start_ns)
        around = (each for each in reversed(calls[max(at - 64, 0) : at]) if each.end_ns >= from_ns)
        if task and (override or not task.launch) and (call := next(around, None)):
            task.launch = call
            if call.kind == "range":
                call.kind = "host"


def read_instructions(events: list[Event]) -> tuple[Header, Block]:
    """Read the timeline of the vendor's kernel simulator, which has a row for each core's pipe."""
    slices = []
    for event, start, end in timed_events(events):
        core, pipe = thread_of(event)
        lane = Lane(f"{core.replace('.', '/')}.{_PIPES.get(pipe, pipe.lower())}", "pipe", 0)
        name = str(event.get("name"))
        kind = "wait" if name.startswith("WAIT_FLAG") else "pipe"
        detail = str(event_args(event).get("detail", ""))
        slices.append(Slice(name, kind, lane, start, end, detail=detail))
    header, block = assemble("the vendor's kernel simulator", slices)
    return replace(header, times="simulated"), block
