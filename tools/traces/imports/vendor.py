"""The vendor's names for tasks, calls, cores and data types, which all of its files share."""

import functools
import re
from typing import Any

from ....device.cost import Resource
from ....scheduler.trace.model import Lane
from .capture import Slice

_KINDS = {
    "copy": "MEMCPY ?_?ASYNC|MEMCOPYASYNC|MEMCPY",
    "fill": "MEMSET_ASYNC|(?-i:MEMSET)",  # "MemSet" is a kernel
    "record": "(CAPTURE_|EVENT_)(RECORD|RESET)(_SQE)?",
    "wait": "(CAPTURE|EVENT|NOTIFY)[_ ]WAIT(_SQE)?",
    "step": r"NOTIFY[_ ]RECORD(_SQE)?|REDUCE_(ASYNC|INLINE)\w*|OTHER|[SR]DMA\w*"
            r"|WRITE[_ ]VALUE(_SQE)?|.*(AICPU|AIV)KERNEL|HCOM_.*",
    "mark": r"PROFIL(ING|ER)_\w+|TASK_TIMEOUT_SET",
    "other": r"PLACE_HOLDER_SQE|MODEL_(EXECUTE|MAINTAINCE)|N/A|HOST_?FUNC\w*",
}  # fmt: skip
_KIND = re.compile("|".join(f"(?P<{kind}>{names})" for kind, names in _KINDS.items()), re.I)
_BLOCKING_CALL = re.compile(r"Synchronize|aclrtMemcpy(2d)?$|@MemCopySync")
_ENGINES: dict[str, Resource] = {
    "AI_CORE": "cube", "MIX_AIC": "cube", "AI_VECTOR_CORE": "vector", "MIX_AIV": "vector",
    "AI_CPU": "aicpu", "HOST TO DEVICE": "h2d", "DEVICE TO HOST": "d2h", "DEVICE TO DEVICE": "d2d",
}  # fmt: skip


@functools.lru_cache(4096)
def kind_of(name: str) -> str:
    """Return the kind of a task from its name. `Task Type` differs between profiler versions."""
    found = _KIND.fullmatch(name)
    return next(kind for kind in _KINDS if found[kind]) if found else "kernel"


def kind_of_call(name: str) -> str:
    return "blocked" if _BLOCKING_CALL.search(name) else "host"


def engine_of(label: Any) -> Resource | None:
    """Return the engine for the vendor's name of a core type or a copy direction."""
    return _ENGINES.get(str(label).upper().removesuffix(" EX"))


def collective_bytes(count: int, dtype: str) -> int:
    """Return the size of a collective's elements, whose type is named as in "FP32" or "BFP16"."""
    bits = re.search(r"(?<![0-9])(8|16|32|64)(?![0-9])", dtype)
    return count * int(bits[1]) // 8 if bits else 0


@functools.lru_cache(4096)
def thread_lane(thread: str) -> Lane:
    return Lane(f"thread {thread}", "host")


def queue_end(name: str, lane: Lane, start: int, end: int, number: int) -> Slice:
    """Return an enqueue or a dequeue of torch_npu's task queue."""
    if name.startswith("Enqueue"):
        return Slice(name, "host", lane, start, end, role="enqueue", number=number)
    return Slice(name, "range", lane, start, end, role="dequeue", number=number)


def describe_kernel(task: Slice, type: str, core: str, tensors: list[str]) -> None:
    """Add a kernel's details. `tensors` has its input and output shapes, dtypes and formats."""
    task.type = "" if type == "N/A" else type
    task.resource = engine_of(core)
    cells = [each.strip('"') for each in tensors]
    if any(each not in ("", "N/A") for each in cells[:2]):
        task.detail, task.dtypes, task.formats = (
            " -> ".join(cells[at : at + 2]) for at in (0, 2, 4)
        )
