"""What npuloop reads of the private state of asyncio's and anyio's tasks."""

import asyncio
import sys
from typing import Any

AnyTask = asyncio.Task[Any]


def stepped_by(handle: Any) -> AnyTask | None:
    """The task that a handle takes a step of, if it does. A timer may call `task.cancel`."""
    task = getattr(handle._callback, "__self__", None)
    is_step = (
        isinstance(task, asyncio.Task) and getattr(handle._callback, "__name__", "") != "cancel"
    )
    return task if is_step else None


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


def waiting_on(task: Any) -> tuple[str, list[AnyTask]]:
    """What a suspended task waits on, in words, and the tasks whose end it waits for."""
    waiter = task._fut_waiter
    if isinstance(waiter, asyncio.Task):
        return "", [waiter]
    others = list(getattr(waiter, "_children", ()))
    what, coroutine = "a future", task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        if frame.f_globals.get("__name__", "").startswith(("asyncio.", "anyio.")):
            what = frame.f_code.co_qualname if what == "a future" else what
            owner = frame.f_locals.get("self")
            others += [*getattr(owner, "_tasks", ()), getattr(owner, "_owner_task", None)]
            others += [*frame.f_locals.get("fs", ()), frame.f_locals.get("fut")]
        coroutine = coroutine.cr_await
    unfinished = (each for each in others if isinstance(each, asyncio.Task) and not each.done())
    return what, sorted({each for each in unfinished if each is not task}, key=hash)
