"""Tells an idle thread from a busy one, by its stack.

Neither the standard library nor anyio has a signal for it, so all that npuloop reads of their
threads is here. A thread on a bare lock, in a sleep or in I/O looks busy.
"""

import concurrent.futures.thread
import sys
import threading
from concurrent.futures import Executor
from types import FrameType

from ..core.cycle_collector import collector


@collector.paused()
def is_parked(thread: threading.Thread, timed: bool = True) -> bool:
    """Whether it waits for another thread: on a queue, an event, a future or a join.

    Without `timed`, a wait that has a timeout does not count, since it will end by itself.
    """
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None:
        return True
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
    if module == "concurrent.futures.thread" and function == "_worker":
        return "work_item" not in frame.f_locals and frame.f_locals["work_queue"].empty()
    if module != "threading" or _is_starting_a_thread(frame):
        return False
    variables = frame.f_locals
    if not timed and variables.get("timeout") not in (None, -1):
        return False
    if frame.f_code.co_qualname == "Condition.wait":
        return variables.get("waiter") in variables["self"]._waiters  # notifying removes it
    joins = function in ("join", "_wait_for_tstate_lock")
    return joins and variables["self"] in threading.enumerate()


def _is_starting_a_thread(frame: FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__") == "threading":
        if frame.f_code.co_qualname == "Thread.start":
            return True
        frame = frame.f_back
    return False


def is_pooled(thread: threading.Thread) -> bool:
    """Whether it is a worker of a `ThreadPoolExecutor`."""
    return thread in concurrent.futures.thread._threads_queues


def anyio_workers(loop: object) -> list[threading.Thread]:
    """anyio starts its own threads, and goes round `run_in_executor`."""
    backend = sys.modules.get("anyio._backends._asyncio")
    if backend is None or threading.active_count() == 1:
        return []
    workers = (each for each in threading.enumerate() if isinstance(each, backend.WorkerThread))
    return [worker for worker in workers if getattr(worker, "loop", None) is loop]


def width(executor: Executor) -> int:
    """How many jobs it runs at once."""
    return int(getattr(executor, "_max_workers", sys.maxsize))
