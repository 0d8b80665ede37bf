"""Reads the traces of Kineto, PyTorch's profiler."""

import bisect
import re
from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from ....device.cost import Resource
from ....scheduler.trace.model import Block, Header, Lane
from .assembly import Slice, assemble
from .events import Event, count_or_zero, event_args, timed_events

TASK_CATEGORIES = {
    "kernel": "kernel", "gpu_memcpy": "copy", "memcpy": "copy", "gpu_memset": "fill",
    "memset": "fill",
}  # fmt: skip
_CALL_CATEGORIES = ("cuda_runtime", "cuda_driver", "runtime")
_RANGE_CATEGORIES = ("cpu_op", "user_annotation", "python_function", "operator")
_BLOCKING_CALL = re.compile(r"Synchronize$|^(cuda|hip)Memcpy$")
_ENGINES: dict[str, Resource] = {"HtoD": "h2d", "DtoH": "d2h", "DtoD": "d2d", "PtoP": "link"}

_Streams = dict[tuple[int, str], list[tuple[int, Slice]]]
"""The tasks of each device and stream, each with the correlation id of the call that queued it."""


def read_kineto(about: dict[str, Any], events: list[Event]) -> tuple[Header, Block]:
    """Read a trace from its top-level fields and its events."""
    slices: list[Slice] = []
    calls: dict[int, Slice] = {}
    syncs: list[dict[str, Any]] = []
    streams: _Streams = defaultdict(list)
    for event, start, end in timed_events(events):
        name = str(event.get("name"))
        category = str(event.get("cat")).lower()
        args = event_args(event)
        thread = Lane(f"thread {event.get('tid')}", "host")
        correlation = count_or_zero(args.get("correlation"))
        if kind := TASK_CATEGORIES.get(category):
            device = count_or_zero(args.get("device", event.get("pid"))) % 1024
            lane = Lane(str(args.get("stream", event.get("tid"))), "stream", device)
            if re.match("(void )?nccl", name):
                kind = "collective"
            task = Slice(name, kind, lane, start, end)
            if kind == "copy":
                task.resource = _ENGINES.get(name[7:11])  # as in "Memcpy HtoD"
                task.copied_bytes = count_or_zero(args.get("bytes"))
            slices.append(task)
            streams[device, lane.name].append((correlation, task))
        elif category in _CALL_CATEGORIES:
            kind = "blocked" if _BLOCKING_CALL.search(name) else "host"
            call = Slice(name, kind, thread, start, end)
            slices.append(call)
            calls[correlation] = call
        elif category in _RANGE_CATEGORIES:
            slices.append(Slice(name, "range", thread, start, end))
        elif category == "cuda_sync":
            syncs.append(args)
    for tasks in streams.values():
        tasks.sort(key=lambda each: each[0])
        for correlation, task in tasks:
            task.launch = calls.get(correlation) if correlation else None
    for args in syncs:
        _add_event_dependency(args, streams, calls)
    header, block = assemble("a PyTorch Kineto trace", slices, _chip_name(about))
    origin_ns = header.origin_ns + _base_time_ns(about, header.origin_ns)
    return replace(header, origin_ns=origin_ns), block


def _chip_name(about: dict[str, Any]) -> str:
    devices = about.get("deviceProperties")
    if isinstance(devices, list) and devices and isinstance(devices[0], dict):
        return str(devices[0].get("name", ""))
    return ""


def _base_time_ns(about: dict[str, Any], origin_ns: int) -> int:
    """Return the time from which a newer file counts its times, or 0 for an older file."""
    base = about.get("baseTimeNanoseconds")
    return base if isinstance(base, int) and origin_ns < base < 2**62 else 0


def _add_event_dependency(sync: dict[str, Any], streams: _Streams, calls: dict[int, Slice]) -> None:
    """Make the call or task that waits for an event depend on the last task before its record.

    A wait names the call that recorded its event, and calls are numbered in order.
    """
    device = count_or_zero(sync.get("device")) % 1024
    wait_id = count_or_zero(sync.get("correlation"))
    record_id = count_or_zero(sync.get("wait_on_cuda_event_record_corr_id"))
    recording = streams.get((device, str(sync.get("wait_on_stream"))), [])
    if not (at := bisect.bisect_left(recording, record_id, key=lambda each: each[0])):
        return
    awaited = recording[at - 1][1]
    waiting = streams.get((device, str(sync.get("stream"))), [])
    if sync.get("cuda_sync_kind") == "Event Sync" and wait_id in calls:
        calls[wait_id].after.append(awaited)
    elif (at := bisect.bisect_right(waiting, wait_id, key=lambda each: each[0])) < len(waiting):
        task = waiting[at][1]
        if awaited.end_ns <= task.start_ns and awaited.lane != task.lane:
            task.after.append(awaited)
