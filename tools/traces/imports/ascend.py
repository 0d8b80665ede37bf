"""The timelines of msprof and torch_npu, and of the vendor's kernel simulator."""

import bisect
import re
from collections import Counter, defaultdict
from typing import Any

from msgspec.structs import replace

from ....device.cost import Resource
from ....scheduler.trace.model import Block, Header, Lane
from .assembly import Seen, assemble, nanoseconds
from .events import Event, arguments, metadata, slices, thread, whole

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
_BLOCKS = re.compile(r"Synchronize|aclrtMemcpy(2d)?$|@MemCopySync")
_ENGINES: dict[str, Resource] = {
    "AI_CORE": "cube", "MIX_AIC": "cube", "AI_VECTOR_CORE": "vector", "MIX_AIV": "vector",
    "AI_CPU": "aicpu", "HOST TO DEVICE": "h2d", "DEVICE TO HOST": "d2h", "DEVICE TO DEVICE": "d2d",
}  # fmt: skip
_PIPES = {"SCALAR": "s", "VECTOR": "v", "CUBE": "m", "FIXP": "fix"}


def kind_of(name: str) -> str:
    """By name, since what `Task Type` says has changed from version to version."""
    found = _KIND.fullmatch(name)
    return next(kind for kind in _KINDS if found[kind]) if found else "kernel"


def engine_of(label: Any) -> Resource | None:
    return _ENGINES.get(str(label).upper().removesuffix(" EX"))


def read_timeline(events: list[Event]) -> tuple[Header, Block]:
    processes, threads = (
        metadata(events, "process_name", "name"),
        metadata(events, "thread_name", "name"),
    )
    labels = metadata(events, "process_labels", "labels")
    seen, totals = list[Seen](), Counter[str]()
    calls: dict[str, Seen] = {}
    by_thread, by_start = defaultdict[tuple[str, str], list[Seen]](list), dict[Any, Seen]()
    connected: list[tuple[Seen, str]] = []
    for event, start, end in slices(events):
        (pid, tid), name, args = thread(event), str(event.get("name")), arguments(event)
        process, device = processes.get(pid), whole(labels.get(pid, "").rpartition(" ")[2]) % 1024
        title = threads.get((pid, tid), "")
        if process == "Ascend Hardware":
            each = Seen(
                name,
                kind_of(name),
                Lane(title.removeprefix("Stream ") or tid, "stream", device),
                start,
                end,
            )
            each.kind = (
                str(args.get("npuloop kind", each.kind))
                if args.get("npuloop kind") in ("kernel", "other")
                else each.kind
            )
            label = args.get("operation") or args.get("memcpy direction")
            # One version calls every kernel AI_CORE, so a timeline's types name no engine.
            each.resource = engine_of(label) if each.kind == "copy" else None
            each.copied_bytes = whole(args.get("size(B)", args.get("data size(Byte)"))) * (
                each.kind == "copy"
            )
        elif process in ("HCCL", "Communication") and not title.startswith("Plane"):
            if not title and "notify_id" in args:
                continue
            each = Seen(
                name, "collective", Lane(title or "communication", "stream", device), start, end
            )
        elif process in ("CANN", "Python"):
            kind = "range" if process == "Python" else "blocked" if _BLOCKS.search(name) else "host"
            each = Seen(name, kind, Lane(f"thread {tid}", "host"), start, end)
            by_thread[pid, tid].append(each)
        else:
            totals[name] += (end - start) * (process == "Overlap Analysis")
            continue
        seen.append(each)
        connection = str(args.get("connection_id", -1))
        if each.lane.kind == "stream":
            each.basis, by_start[pid, tid, start] = str(args.get("npuloop basis", "measured")), each
            connected.append((each, connection))
        elif connection != "-1":
            calls[connection] = each
    for task, connection in connected:
        task.launch = calls.get(connection)
    for flow in ("async_npu", "HostToDevice"):  # the second is nearer to the task, so it wins
        _follow_flows(
            [e for e in events if e.get("cat") == flow], by_thread, by_start, flow == "HostToDevice"
        )
    return assemble("an Ascend timeline", seen, totals=dict(+totals))


def _follow_flows(
    flows: list[Event],
    by_thread: dict[tuple[str, str], list[Seen]],
    tasks: dict[Any, Seen],
    wins: bool,
) -> None:
    for spans in by_thread.values():
        spans.sort(key=lambda each: each.start_ns)
    starts = {str(event.get("id")): event for event in flows if event.get("ph") == "s"}
    for event in flows:
        if event.get("ph") != "f" or not (start := starts.get(str(event.get("id")))):
            continue
        task = tasks.get((*thread(event), nanoseconds(event.get("ts"), "a flow's time")))
        spans, ns = by_thread.get(thread(start), []), nanoseconds(start.get("ts"), "a flow's time")
        at = bisect.bisect_right(spans, ns, key=lambda each: each.start_ns)
        around = (each for each in reversed(spans[max(at - 64, 0) : at]) if each.end_ns >= ns)
        if task and (wins or not task.launch) and (call := next(around, None)):
            task.launch, call.kind = call, "host" if call.kind == "range" else call.kind


def read_instructions(events: list[Event]) -> tuple[Header, Block]:
    seen = []
    for event, start, end in slices(events):
        core, pipe = thread(event)
        name = f"{core.replace('.', '/')}.{_PIPES.get(pipe, pipe.lower())}"
        label = str(event.get("name"))
        kind = "wait" if label.startswith("WAIT_FLAG") else "pipe"
        seen.append(
            Seen(
                label,
                kind,
                Lane(name, "pipe", 0),
                start,
                end,
                detail=str(arguments(event).get("detail", "")),
            )
        )
    header, block = assemble("the vendor's kernel simulator", seen)
    return replace(header, times="simulated"), block
