"""Brings the jobs of anyio's thread pool into the simulation.

Newer versions of anyio keep one pool for the whole process, so a thread may be older than the run.
Older versions start threads for each event loop, and those take part as any new thread does.
"""

import functools
from typing import Any

from ..host.thread import calling_thread
from .patching import Patch, wrapping
from .threads import Child, name_of_job, unmanaged


class _Call(functools.partial[Any]):
    """A job's function, which tells the pool's thread about its job."""

    job: Child


def _submit(original: Any, pool: Any, context: Any, function: Any, *rest: Any) -> Any:
    if not (parent := calling_thread(may_open=True)):
        return original(pool, context, function, *rest)
    call = _Call(function)
    call.job = Child(parent, name_of_job(function))
    call.job.thread.is_job = True
    with unmanaged(parent):
        future = original(pool, context, call, *rest)
        parent.runtime.baton.add(call.job.thread)
    return future


def _run_job(original: Any, worker: Any, item: tuple[Any, ...]) -> None:
    """The job keeps the baton until it has told the event loop of its result."""
    if not isinstance(call := item[1], _Call):
        original(worker, item)
        return
    with call.job.running():
        original(worker, item)


def patches() -> list[Patch]:
    from anyio._backends import _asyncio as backend  # This is slow to import.

    if not (pool := getattr(backend, "WorkerThreadPool", None)):
        return []
    return [
        (pool, "submit", wrapping(_submit)),
        (backend.WorkerThread, "_run_job", wrapping(_run_job)),
    ]
