"""Brings the threads and the pool jobs that a run starts into its simulation."""

import contextlib
import functools
import inspect
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures.thread import _WorkItem
from contextvars import ContextVar
from typing import Any

from ..core.sites import UNKNOWN
from ..host.handovers import give, stamp_of, take
from ..host.process import Process
from ..host.runtime import Runtime
from ..host.strand import Wake
from ..host.thread import HostThread, bind, calling_thread, inherited_values, inheriting
from ..loops.idle import own_futures
from .locks import Lock
from .patching import Patch, wrapping

_HELPER_MODULES = ("multiprocessing", "concurrent.futures.process", "asyncio.unix_events")
"""The threads of these modules only wait for other processes, so they are left alone."""


class Child:
    """A thread or a job, from the moment when another thread asks for it."""

    def __init__(self, parent: HostThread, name: str, process: Process | None = None) -> None:
        self.thread = parent.runtime.baton.new_thread(name, process or parent.strand.process)
        self.has_begun = False
        self._start = stamp_of(parent)
        self.follows: tuple[int, ...] = ()
        """For a job, the last span of the job whose place in the pool it takes."""
        self._variables = inherited_values()
        self._alive = Lock()
        self._alive.acquire()

    @contextlib.contextmanager
    def running(self, on_end: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Wait for the baton in the real thread, and keep the thread in the simulation."""
        thread, runtime = self.thread, self.thread.runtime
        bind(thread)
        thread.gate.acquire()
        self.has_begun = True
        thread.strand.synchronize_with(self._start.vector_clock)
        thread.strand.last_span = self._start.after
        if not (thread.is_background or thread.has_left):
            self._record_start()
        try:
            with inheriting(self._variables):
                yield
        finally:
            self._variables = {}
            self.end()
            on_end()
            runtime.baton.remove(thread)
            calling_thread()  # This drops the record, which would keep the simulation alive.

    def end(self) -> None:
        if self._alive.locked():
            self._alive.release()

    def join(self, timeout: float | None = None) -> bool:
        """Wait for the child's end, and return whether it came."""
        if has_ended := self._alive.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
            self._alive.release()
        return has_ended

    def _record_start(self) -> None:
        runtime, start = self.thread.runtime, self._start
        with runtime.lock:
            if start.after or runtime.clock.now:
                wake = Wake("task", start.after + self.follows, start.ns, runtime.clock.now)
                runtime.record_span("start", "await", UNKNOWN, runtime.clock.now, wake)


class _Children(weakref.WeakKeyDictionary[threading.Thread, Child]):
    """The threads that a run has started. They are kept in `runtime.slots`."""


def _children(runtime: Runtime) -> _Children:
    return runtime.slots.setdefault(_Children, _Children())


@contextlib.contextmanager
def unmanaged(thread: HostThread) -> Iterator[None]:
    """Keep the baton through a short real wait, such as that for a new thread to come up."""
    with thread.runtime.lock:
        thread.is_unmanaged = True
        try:
            yield
        finally:
            thread.is_unmanaged = False


class RankThread(threading.Thread):
    """The main thread of one rank."""

    process: Process


def _start(original: Any, real: threading.Thread) -> None:
    if not (parent := calling_thread(may_open=True)) or real.ident is not None:
        original(real)
        return
    runtime = parent.runtime
    target = getattr(real, "_target", None)
    module = str(getattr(target or type(real), "__module__", ""))
    if module.startswith(_HELPER_MODULES):
        with unmanaged(parent):
            original(real)
        runtime.baton.real_time.helpers.add(real)
        return
    if isinstance(real, RankThread):
        child = Child(parent, "host", real.process)
    else:
        child = Child(parent, getattr(target, "__name__", "thread"))
        child.thread.is_background = not module.startswith(("anyio.", "asyncio."))
        child.thread.is_timer = isinstance(real, threading.Timer)
    own_attributes = vars(real)
    own_run, run = own_attributes.get("run"), real.run

    def restore_run() -> None:
        own_attributes.pop("run")
        if own_run:
            own_attributes["run"] = own_run

    def run_in_simulation() -> None:
        restore_run()
        with child.running():
            try:
                run()
            except BaseException:  # Report it now, so that the output keeps its order.
                real._invoke_excepthook(real)  # type: ignore[attr-defined]

    own_attributes["run"] = run_in_simulation
    try:
        with unmanaged(parent):
            original(real)
    except BaseException:
        if real.ident is None:  # No thread was made.
            restore_run()
        raise
    finally:
        if real.ident is not None:
            _children(runtime)[real] = child
            runtime.baton.add(child.thread)


def _join(original: Any, real: threading.Thread, timeout: float | None = None) -> None:
    thread = calling_thread()
    child = thread and _children(thread.runtime).get(real)
    if not (thread and child) or child.thread is thread:
        if thread and thread.runtime.baton.is_contended and not thread.runtime.lock._is_owned():
            thread.runtime.baton.step_away(thread, is_asleep=True)
        original(real, timeout)
    elif child.join(timeout):
        original(real)


def _is_alive(original: Any, real: threading.Thread) -> Any:
    """A thread that has left the simulation is about to end. Let it, so that the answer repeats."""
    thread = calling_thread()
    child = thread and _children(thread.runtime).get(real)
    if child and child.has_begun and child.thread.has_left and not child.thread.runtime.finished:
        real.join()
    return original(real)


def join_threads(runtime: Runtime) -> None:
    """Wait for the run's jobs and for its threads that are no daemons, as Python does at exit."""
    while True:
        children = [child for real, child in _children(runtime).items() if not real.daemon]
        children += [job for pool in list(_pools(runtime).values()) for job in pool.jobs]
        if not (unfinished := [child for child in children if not child.thread.has_left]):
            return
        for child in unfinished:
            child.join()
            runtime.baton.yield_turn(runtime.baton.current())


class _Job(Child):
    future: Future[Any] | None = None
    pool: "_Pool"


class _Pool:
    """The jobs of one executor. Only as many as it has threads are in the simulation at once."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.running: list[_Job] = []
        self._backlog: deque[_Job] = deque()
        self._ended: deque[tuple[int, ...]] = deque()
        """For each free place that has been used, the last span of the job that had it."""

    @property
    def jobs(self) -> list[_Job]:
        return [*self.running, *self._backlog]

    def add(self, job: _Job) -> None:
        self._backlog.append(job)
        self._admit()

    def remove(self, job: _Job) -> None:
        with job.thread.runtime.lock:
            if job in self.running:
                self.running.remove(job)
                self._ended.append(job.thread.strand.last_span)
            self._admit()

    def drop(self, job: _Job) -> None:
        """Forget a job that was cancelled before it began. Its thread may never come."""
        if job in self._backlog:
            self._backlog.remove(job)
            job.thread.is_parked = True
        job.thread.runtime.baton.remove(job.thread)
        job.end()
        self.remove(job)

    def _admit(self) -> None:
        while self._backlog and len(self.running) < self.width:
            self.running.append(job := self._backlog.popleft())
            if len(self.running) + len(self._ended) > self.width:
                job.follows = self._ended.popleft()
            job.thread.runtime.baton.add(job.thread)


class _Pools(weakref.WeakKeyDictionary[ThreadPoolExecutor, _Pool]):
    """The executors that a run has given jobs. They are kept in `runtime.slots`."""


def _pools(runtime: Runtime) -> _Pools:
    return runtime.slots.setdefault(_Pools, _Pools())


_submitting: ContextVar[_Job | None] = ContextVar("npuloop.submitting", default=None)


def _submit(original: Any, executor: Any, function: Any, /, *args: Any, **named: Any) -> Any:
    """The job takes part, and not the pool's thread, since a pool may be older than the run."""
    if not (parent := calling_thread(may_open=True)):
        return original(executor, function, *args, **named)
    runtime = parent.runtime
    job = _Job(parent, name_of_job(function))
    job.thread.is_job = True
    job.pool = _pools(runtime).setdefault(executor, _Pool(executor._max_workers))
    with unmanaged(parent), inheriting({_submitting: job}):
        job.future = future = original(executor, function, *args, **named)
        own_futures(runtime).add(future)
        job.pool.add(job)
        future.add_done_callback(functools.partial(_drop_if_pool_broke, job))
        while len(executor._threads) < len(job.pool.running):  # A pool can miscount idle threads.
            executor._adjust_thread_count()
    return future


def _drop_if_pool_broke(job: _Job, future: Future[Any]) -> None:
    """If a pool's initializer raises, the pool fails its jobs and never runs them."""
    if not (job.has_begun or future.cancelled()):
        job.pool.drop(job)


def name_of_job(function: Any) -> str:
    """Look through the partials of `run_in_executor` and `asyncio.to_thread`."""
    while isinstance(function, functools.partial):
        runs_in_context = inspect.isbuiltin(function.func) and function.args
        function = function.args[0] if runs_in_context else function.func
    return str(getattr(function, "__name__", "thread"))


def _new_work_item(original: Any, item: Any, *args: Any, **named: Any) -> None:
    original(item, *args, **named)
    item.npuloop_job = _submitting.get()


def _run_work_item(original: Any, item: Any, *args: Any) -> None:
    """The job keeps the baton until its future's callbacks have run."""
    job: _Job | None = vars(item).pop("npuloop_job", None)
    if job is None:
        original(item, *args)
        return
    with job.running(on_end=lambda: job.pool.remove(job)):
        if job.pool.width == 1:  # One thread runs all the jobs, in turn.
            take(job.thread, job.pool, is_wait=False)
        original(item, *args)
        give(job.thread, job.pool)


def _shut_down(
    original: Any, executor: Any, wait: bool = True, *, cancel_futures: bool = False
) -> None:
    thread = calling_thread()
    if thread and (pool := _pools(thread.runtime).get(executor)):
        original(executor, False, cancel_futures=cancel_futures)
        for job in reversed(pool.jobs) if cancel_futures else ():
            if not job.has_begun and job.future and job.future.cancel():
                pool.drop(job)
        for job in pool.jobs if wait else ():
            if job.thread is not thread:
                job.join()
        if wait:  # Jobs that have ended are no longer in the list.
            take(thread, pool, is_wait=False)
        with _plain_joins(thread):
            original(executor, wait)
    else:
        original(executor, wait, cancel_futures=cancel_futures)


@contextlib.contextmanager
def _plain_joins(thread: HostThread) -> Iterator[None]:
    thread.is_unmanaged = True
    try:
        yield
    finally:
        thread.is_unmanaged = False


def patches() -> list[Patch]:
    return [
        (threading.Thread, "start", wrapping(_start)),
        (threading.Thread, "join", wrapping(_join)),
        (threading.Thread, "is_alive", wrapping(_is_alive)),
        (ThreadPoolExecutor, "submit", wrapping(_submit)),
        (ThreadPoolExecutor, "shutdown", wrapping(_shut_down)),
        (_WorkItem, "__init__", wrapping(_new_work_item)),
        (_WorkItem, "run", wrapping(_run_work_item)),
    ]
