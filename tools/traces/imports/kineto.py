"""Reads the traces of Kineto, PyTorch's profiler."""

import bisect
import functools
import re
import sys
from collections import defaultdict
from operator import itemgetter
from typing import Any

import msgspec
from msgspec import Struct, field

from ....device.cost import Resource
from ....scheduler.trace.model import Lane
from .capture import Capture, Slice, users_line
from .chrome import Event, EventFile, count_or_zero, timed_events
from .memory import changes_from_totals
from .times import nanoseconds
from .vendor import thread_lane

TASK_CATEGORIES = {
    "kernel": "kernel", "gpu_memcpy": "copy", "memcpy": "copy", "gpu_memset": "fill",
    "memset": "fill",
}  # fmt: skip
_CALL_CATEGORIES = ("cuda_runtime", "cuda_driver", "runtime")
_BLOCKING_CALL = re.compile(r"Synchronize$|^(cuda|hip)Memcpy(WithStream)?$")
_COLLECTIVE = re.compile(r"(?:void )?[nr]ccl(?:(?:Dev)?Kernel_([A-Za-z]+))?")
_ENGINES: dict[str, Resource] = {"HtoD": "h2d", "DtoH": "d2h", "DtoD": "d2d", "PtoP": "link"}
_ELEMENT_BYTES = {
    "Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2, "Byte": 1,
    "Char": 1, "Bool": 1,
}  # fmt: skip

_Streams = dict[Lane, list[tuple[int, Slice]]]
"""The tasks of each stream, each with the correlation id of the call that queued it."""


class _Args(Struct, gc=False):
    """The few arguments that are needed of most events. Decoding only these is much quicker."""

    correlation: Any = None
    device: Any = None
    stream: Any = None
    device_type: Any = field(default=None, name="Device Type")
    device_id: Any = field(default=None, name="Device Id")
    allocated: Any = field(default=None, name="Total Allocated")


_decode_args = msgspec.json.Decoder(_Args).decode


def _args(event: Event) -> _Args:
    try:
        return _decode_args(event.raw_args)
    except msgspec.DecodeError:
        return _Args()


def read_kineto(file: EventFile) -> Capture:
    slices: list[Slice] = []
    calls: dict[int, Slice] = {}
    syncs: list[dict[str, Any]] = []
    streams: _Streams = defaultdict(list)
    for event, start, end in timed_events(file.trace_events):
        name = sys.intern(str(event.name))
        category = str(event.cat).lower()
        if category in ("cpu_op", "operator"):
            lane = thread_lane(str(event.tid))
            slices.append(Slice(name, "range", lane, start, end, role="operator"))
        elif category in _CALL_CATEGORIES:
            call = Slice(name, _kind_of_call(name), thread_lane(str(event.tid)), start, end)
            slices.append(call)
            calls[count_or_zero(_args(event).correlation)] = call
        elif kind := TASK_CATEGORIES.get(category):
            args = _args(event)
            device = count_or_zero(event.pid if args.device is None else args.device)
            lane = _stream_lane(str(event.tid if args.stream is None else args.stream), device)
            slices.append(task := Slice(name, kind, lane, start, end))
            _add_details(task, event)
            streams[lane].append((count_or_zero(args.correlation), task))
        elif category in ("user_annotation", "python_function"):
            lane = thread_lane(str(event.tid))
            slices.append(Slice(name, "range", lane, start, end, line=users_line(name)))
        elif category == "cuda_sync":
            syncs.append(event.args)
    for tasks in streams.values():
        tasks.sort(key=itemgetter(0))
        for correlation, task in tasks:
            task.launch = calls.get(correlation) if correlation else None
    for sync in syncs:
        _add_event_dependency(sync, streams, calls)
    capture = Capture("a PyTorch Kineto trace", slices, _chip_name(file.device_properties))
    capture.memory = changes_from_totals(_memory_totals(file.trace_events))
    if isinstance(file.distributed_info, dict) and "rank" in file.distributed_info:
        capture.rank = count_or_zero(file.distributed_info["rank"])
    base_ns = file.base_time_nanoseconds
    if slices and isinstance(base_ns, int) and slices[0].start_ns < base_ns < 2**62:
        capture.base_ns = base_ns  # A newer file counts its times from there.
    return capture


@functools.lru_cache(256)
def _kind_of_call(name: str) -> str:
    return "blocked" if _BLOCKING_CALL.search(name) else "host"


@functools.lru_cache(256)
def _stream_lane(stream: str, device: int) -> Lane:
    return Lane(stream, "stream", device % 1024)


def _add_details(task: Slice, event: Event) -> None:
    if task.kind == "copy":
        task.resource = _ENGINES.get(task.name[7:11])  # as in "Memcpy HtoD"
        task.copied_bytes = count_or_zero(event.args.get("bytes"))
    elif found := _COLLECTIVE.match(task.name):
        args = event.args
        task.kind = "collective"
        task.type = found[1] or ""
        task.group = str(args.get("Process Group Name", ""))
        element_bytes = _ELEMENT_BYTES.get(str(args.get("dtype")), 0)
        task.copied_bytes = count_or_zero(args.get("In msg nelems")) * element_bytes


def _chip_name(devices: Any) -> str:
    if isinstance(devices, list) and devices and isinstance(devices[0], dict):
        return str(devices[0].get("name", ""))
    return ""


def _memory_totals(events: list[Event]) -> list[tuple[int, int, int, str]]:
    totals = []
    for event in events:
        if event.name == "[memory]" and (args := _args(event)).device_type:  # 0 is the CPU
            ns = nanoseconds(event.ts, "an allocation's time")
            device = count_or_zero(args.device_id) % 1024
            totals.append((ns, device, count_or_zero(args.allocated), ""))
    return totals


def _add_event_dependency(sync: dict[str, Any], streams: _Streams, calls: dict[int, Slice]) -> None:
    """Make the call or task that waits for an event depend on the last task before its record.

    A wait names the call that recorded its event, and calls are numbered in order.
    """
    device = count_or_zero(sync.get("device"))
    wait_id = count_or_zero(sync.get("correlation"))
    record_id = count_or_zero(sync.get("wait_on_cuda_event_record_corr_id"))
    recording = streams.get(_stream_lane(str(sync.get("wait_on_stream")), device), [])
    if not (at := bisect.bisect_left(recording, record_id, key=itemgetter(0))):
        return
    awaited = recording[at - 1][1]
    waiting = streams.get(_stream_lane(str(sync.get("stream")), device), [])
    if sync.get("cuda_sync_kind") == "Event Sync" and wait_id in calls:
        calls[wait_id].after += (awaited,)
    elif (at := bisect.bisect_right(waiting, wait_id, key=itemgetter(0))) < len(waiting):
        task = waiting[at][1]
        if awaited.end_ns <= task.start_ns and awaited.lane != task.lane:
            task.after += (awaited,)
