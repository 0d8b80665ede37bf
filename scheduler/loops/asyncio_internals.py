"""What npuloop reads of the private state of asyncio's and anyio's tasks."""

import asyncio
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

AnyTask = asyncio.Task[Any]
_SLEEP = asyncio.sleep.__code__


def stepped_by(handle: Any) -> AnyTask | None:
    """Return the task that a handle runs a step of. A timer's `task.cancel` is no step."""
    task = getattr(handle._callback, "__self__", None)
    is_step = (
        isinstance(task, asyncio.Task) and getattr(handle._callback, "__name__", "") != "cancel"
    )
    return task if is_step else None


run_handle = asyncio.Handle._run


def is_wake_up(handle: Any) -> bool:
    """Return whether a handle resumes a task from a future, and not from a yield or its start."""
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
    """Return the task whose cancellation reaches `task`. For a group's child, it is the owner."""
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
        if not _module_of(frame).startswith("npuloop.scheduler.stdlib"):  # These are wrappers.
            yield frame
        coroutine = coroutine.cr_await


def _is_library(frame: FrameType) -> bool:
    return _module_of(frame).startswith(("asyncio.", "anyio."))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def task_group_of(frame: FrameType) -> object:
    """Return the task group whose method is running in `frame`, if one is."""
    if frame.f_code.co_qualname.startswith("TaskGroup.") and _is_library(frame):
        return frame.f_locals.get("self")
    return None


def always_suspends(frame: FrameType) -> bool:
    """Return whether the code in `frame` awaits its new future at once, as a sleep or lock does."""
    return frame.f_code is _SLEEP or _module_of(frame) in ("asyncio.locks", "asyncio.queues")


def is_sleep(timer: Any) -> bool:
    return bool(timer._callback is asyncio.futures._set_result_unless_cancelled)  # type: ignore[attr-defined]


def is_ctrl_c(frame: FrameType) -> bool:
    """Return whether `frame` is the handler by which `asyncio.run` reacts to Ctrl-C."""
    return frame.f_code.co_qualname == "Runner._on_sigint"


def waiting_on(task: Any) -> tuple[str, list[AnyTask]]:
    """Say what a suspended task waits on, and return the tasks whose end it waits for."""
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
