"""PyTorch's Kineto traces."""

import bisect
import re
from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from ....device.cost import Resource
from ....scheduler.trace.model import Block, Header, Lane
from .assembly import Seen, assemble
from .events import Event, arguments, slices, whole

TASKS = {
    "kernel": "kernel", "gpu_memcpy": "copy", "memcpy": "copy", "gpu_memset": "fill",
    "memset": "fill",
}  # fmt: skip
_CALLS = ("cuda_runtime", "cuda_driver", "runtime")
_RANGES = ("cpu_op", "user_annotation", "python_function", "operator")
_BLOCKS = re.compile(r"Synchronize$|^(cuda|hip)Memcpy$")
_ENGINES: dict[str, Resource] = {"HtoD": "h2d", "DtoH": "d2h", "DtoD": "d2d", "PtoP": "link"}


def read_kineto(about: dict[str, Any], events: list[Event]) -> tuple[Header, Block]:
    seen, calls, syncs = list[Seen](), dict[int, Seen](), list[dict[str, Any]]()
    streams = defaultdict[tuple[int, str], list[tuple[int, Seen]]](list)
    for event, start, end in slices(events):
        name, category, args = (
            str(event.get("name")),
            str(event.get("cat")).lower(),
            arguments(event),
        )
        thread, number = Lane(f"thread {event.get('tid')}", "host"), whole(args.get("correlation"))
        if kind := TASKS.get(category):
            device = whole(args.get("device", event.get("pid"))) % 1024
            lane = Lane(str(args.get("stream", event.get("tid"))), "stream", device)
            kind = "collective" if re.match("(void )?nccl", name) else kind
            seen.append(task := Seen(name, kind, lane, start, end))
            if kind == "copy":
                task.resource, task.copied_bytes = (
                    _ENGINES.get(name[7:11]),
                    whole(args.get("bytes")),
                )
            streams[device, lane.name].append((number, task))
        elif category in _CALLS:
            seen.append(
                call := Seen(
                    name, "blocked" if _BLOCKS.search(name) else "host", thread, start, end
                )
            )
            calls[number] = call
        elif category in _RANGES:
            seen.append(Seen(name, "range", thread, start, end))
        elif category == "cuda_sync":
            syncs.append(args)
    for tasks in streams.values():
        tasks.sort(key=lambda each: each[0])
        for number, task in tasks:
            task.launch = calls.get(number) if number else None
    for args in syncs:
        _link(args, streams, calls)
    devices = about.get("deviceProperties")
    chip = (
        devices[0].get("name", "")
        if isinstance(devices, list) and devices and isinstance(devices[0], dict)
        else ""
    )
    header, block = assemble("a PyTorch Kineto trace", seen, str(chip))
    return replace(header, origin_ns=header.origin_ns + _base(about, header.origin_ns)), block


def _base(about: dict[str, Any], origin_ns: int) -> int:
    """Newer files count from this."""
    base = about.get("baseTimeNanoseconds")
    return base if isinstance(base, int) and origin_ns < base < 2**62 else 0


def _link(
    sync: dict[str, Any],
    streams: dict[tuple[int, str], list[tuple[int, Seen]]],
    calls: dict[int, Seen],
) -> None:
    """A wait names the call that recorded its event, and calls are numbered in order."""
    device, number = whole(sync.get("device")) % 1024, whole(sync.get("correlation"))
    recorded = whole(sync.get("wait_on_cuda_event_record_corr_id"))
    source = streams.get((device, str(sync.get("wait_on_stream"))), [])
    if not (at := bisect.bisect_left(source, recorded, key=lambda each: each[0])):
        return
    awaited, waiting = source[at - 1][1], streams.get((device, str(sync.get("stream"))), [])
    if sync.get("cuda_sync_kind") == "Event Sync" and number in calls:
        calls[number].after.append(awaited)
    elif (at := bisect.bisect_right(waiting, number, key=lambda each: each[0])) < len(waiting):
        task = waiting[at][1]
        task.after += [awaited] * (awaited.end_ns <= task.start_ns and awaited.lane != task.lane)
