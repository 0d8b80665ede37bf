"""What npuloop reads of the private state of asyncio's and anyio's tasks."""

import asyncio
import sys
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any

AnyTask = asyncio.Task[Any]


def stepped_by(handle: Any) -> AnyTask | None:
    """The task that a handle takes a step of, if it does. A timer may call `task.cancel`."""
    task = getattr(handle._callback, "__self__", None)
    is_step = (
        isinstance(task, asyncio.Task) and getattr(handle._callback, "__name__", "") != "cancel"
    )
    return task if is_step else None


run_handle = asyncio.Handle._run


def is_wake_up(handle: Any) -> bool:
    """Whether a handle resumes a task from a future, rather than from a bare yield or its start."""
    return bool(handle._args) and stepped_by(handle) is not None


def is_shielded(task: Any) -> bool:
    if any("shield." in getattr(call, "__qualname__", "") for call, _ in task._callbacks or ()):
        return True
    backend = sys.modules.get("anyio._backends._asyncio")
    scope = getattr(backend and backend._task_states.get(task), "cancel_scope", None)
    while scope is not None and not scope.shield:
        scope = scope._parent_scope
    return scope is not None


def owner_of(task: Any) -> AnyTask:
    """The task whose cancellation would reach `task`: a group's children have no handle outside."""
    backend = sys.modules.get("anyio._backends._asyncio")
    scope = getattr(backend and backend._task_states.get(task), "cancel_scope", None)
    while scope is not None and scope._host_task in (task, None):
        scope = scope._parent_scope
    groups = (getattr(call, "__self__", None) for call, _ in task._callbacks or ())
    parents = [group._parent_task for group in groups if isinstance(group, asyncio.TaskGroup)]  # type: ignore[attr-defined]
    if parent := scope._host_task if scope else next(iter(parents), None):
        return owner_of(parent)
    owner: AnyTask = task
    return owner


def _frames(task: AnyTask) -> Iterator[FrameType]:
    coroutine: Any = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def _is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("asyncio.", "anyio."))


def progress(task: AnyTask) -> object:
    """What changes while a task works towards an end: its own integers, and the sizes of what it
    holds. A bare heartbeat has neither."""
    frames = (frame for frame in _frames(task) if not _is_library(frame))
    values = [value for frame in frames for value in frame.f_locals.values()]
    sizes = [value.qsize() for value in values if isinstance(value, asyncio.Queue)]
    sizes += [len(value) for value in values if isinstance(value, list | dict | set | deque)]
    return hash(task), sizes, [value for value in values if type(value) is int]


def waiting_on(task: Any) -> tuple[str, list[AnyTask]]:
    """What a suspended task waits on, in words, and the tasks whose end it waits for."""
    waiter = task._fut_waiter
    if isinstance(waiter, asyncio.Task):
        return "", [waiter]
    others, what, names = list(getattr(waiter, "_children", ())), "", dict[int, str]()
    for frame in _frames(task):
        if not _is_library(frame):
            what, names = "", {id(value): name for name, value in frame.f_locals.items()}
            continue
        owner = frame.f_locals.get("self")
        label = f" ({names[id(owner)]})" if id(owner) in names and owner is not None else ""
        what = frame.f_code.co_qualname + label if label or not what else what
        others += [*getattr(owner, "_tasks", ()), getattr(owner, "_owner_task", None)]
        others += [*frame.f_locals.get("fs", ()), frame.f_locals.get("fut")]
    unfinished = (each for each in others if isinstance(each, asyncio.Task) and not each.done())
    return what or "a future", sorted({each for each in unfinished if each is not task}, key=hash)
