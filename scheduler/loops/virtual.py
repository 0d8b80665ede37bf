"""An asyncio event loop whose time is the simulation's clock."""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import math
import sys
import weakref
from asyncio import Future
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import Context, copy_context
from heapq import heapify, heappop, heappush
from time import monotonic
from typing import Any

from msgspec.structs import replace

from ...device.errors import DeadlockError, NpuError
from ..core.clock import Action, Clock
from ..core.fuzzer import ScheduleFuzzer
from ..core.task import Task
from ..core.vector_clock import EMPTY, join
from ..host.driver import Driver, Waiter
from ..host.handovers import Stamp, channel_of, stamp_of
from ..host.runtime import Runtime
from ..host.strand import Strand, Wake, task_name
from ..host.thread import Wait, calling_thread
from .asyncio_internals import (
    AnyTask,
    always_suspends,
    is_ctrl_c,
    is_wake_up,
    run_handle,
    stepped_by,
    waiting_on,
)
from .futures import TrackedFuture, TrackedTask
from .idle import IdleVirtualLoop, WatchingSelector
from .peers import Peer
from .task_spans import record_resumption

# A `sleep(0)` poll would freeze the clock, so time moves on after this many turns at one instant.
# It moves by about what those turns would really take. A jump to the next timer would fire the
# timeouts of tasks that are only busy. The step grows for as long as nothing but polls run.
_TURNS_AT_ONE_INSTANT = 1000
_FIRST_POLL_STEP_NS = 1_000_000
_POLL_STEP_GROWTH = 1.25
_LONGEST_POLL_STEP_NS = 1e12
_POLL_PATIENCE_S = 0.01
"""If a thread holds the clock, a poll waits this long in real time before it goes on."""
_THREADS = 32
"""The size of the default executor. It is fixed, so that a run repeats on another machine."""
_NEVER_S = 2**62 / 1e9
_REAL_SELECT_S = 0.05


class _Handle(asyncio.Handle):
    __slots__ = ("wake",)
    wake: Wake


class _Timer(asyncio.TimerHandle):
    __slots__ = ("strand", "wake")
    wake: Wake
    strand: Strand


class VirtualLoop(asyncio.SelectorEventLoop, Driver):
    """Any thread of a simulation can run one. It hands the baton on whenever it is idle."""

    has_loop = True

    _ready: deque[asyncio.Handle]
    _selector: WatchingSelector
    _stopping: bool
    _default_executor: ThreadPoolExecutor | None
    _check_closed: Callable[[], None]
    _check_default_executor: Callable[[], None]
    _process_events: Callable[[object], None]
    _write_to_self: Callable[[], None]

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._baton = runtime.baton
        self._clock = runtime.clock
        self._thread = runtime.baton.current()
        self._is_idle = self._is_notified = False
        selector = WatchingSelector()
        super().__init__(selector)
        selector.peers = dict.fromkeys(selector.peers, Peer.INSIDE)  # This is the wake-up pipe.
        self.idle = IdleVirtualLoop(self, selector)
        self.is_shutting_down = False
        self._number: int | None = None
        self._device_wake: Wake | None = None
        """While the end of device work is waking a task: the cause to give that task."""
        # asyncio's own heap is not stable, and in simulated time equal deadlines are common.
        self._timers: list[tuple[int, int, _Timer]] = []
        self._cancelled_timers = 0
        self._counter = itertools.count()
        self._strands = weakref.WeakKeyDictionary[AnyTask, Strand]()
        self._jobs: set[concurrent.futures.Future[Any]] = set()
        self._turns = self._turns_ns = 0
        self._poll_step_ns: float = _FIRST_POLL_STEP_NS
        self.set_task_factory(self._new_task)

    def _new_task(self, loop: object, coroutine: Any, **options: Any) -> AnyTask:
        inherited = self._thread.strand.vector_clock
        task = TrackedTask(next(self._counter), inherited, coroutine, loop=self, **options)
        for hook in self.runtime.observers.coroutine_created:
            hook(task)
        return task

    def create_future(self) -> Future[Any]:
        kind = Future if always_suspends(sys._getframe(1)) else TrackedFuture
        return kind(loop=self)

    def run_forever(self) -> None:
        if self.is_running() or asyncio._get_running_loop():
            super().run_forever()  # This raises asyncio's own error.
        thread = self._thread = self._baton.take()
        thread.is_background = False
        if self._number is None:
            is_main = thread is self._baton.main
            self._number = 0 if is_main else next(self.runtime.loop_numbers) + 1
        outer = thread.driver
        thread.driver = self
        try:
            super().run_forever()
        finally:
            thread.driver = outer

    def time(self) -> float:
        return self._clock.now / 1e9

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        self._check_closed()
        handle = _Handle(callback, args, self, context)
        now, strand = self._clock.now, self._thread.strand
        if strand.may_know_anything:
            self.runtime.assume_all_known(strand)
        if task := self.runtime.computing_task:
            handle.wake = Wake("device", (task.id,), task.queued_ns, now)
        elif self._device_wake:
            handle.wake = self._device_wake
        elif not (cause := self.cause):
            handle.wake = Wake("task", strand.last_span, now, now, 0, strand.vector_clock)
        elif cause.vector_clock is strand.vector_clock:
            handle.wake = cause
        else:
            handle.wake = replace(cause, vector_clock=strand.vector_clock)
        self._ready.append(handle)
        if self._is_idle:
            self.notify()
        return handle

    def call_soon_threadsafe(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        self._check_closed()
        handle = _Handle(callback, args, self, context)
        caller = calling_thread()
        if is_ctrl_c(sys._getframe(1)):
            self._baton.real_time.has_given_up = self._baton.real_time.is_urgent = True
        elif caller and caller.runtime is self.runtime:
            stamp = stamp_of(caller)
            cause = "task" if stamp.giver else "device"
            handle.wake = Wake(cause, stamp.after, stamp.ns, stamp.ns, 0, stamp.vector_clock)
        self._ready.append(handle)
        self.notify()
        if self.runtime.finished:
            self._write_to_self()
        return handle

    def notify(self) -> None:
        """End the loop's idle wait."""
        self._is_notified = True
        if self._is_idle:
            self._baton.wake(self._thread)

    def stop(self) -> None:
        super().stop()
        self.notify()

    def call_later(  # type: ignore[override]
        self,
        delay: float,
        callback: Callable[..., object],
        *args: Any,
        context: Context | None = None,
    ) -> asyncio.TimerHandle:
        if delay is None:
            raise TypeError("delay must not be None")
        when = self.time() + delay
        if 0 < delay < _NEVER_S:  # Add in nanoseconds, since a sum of floats is not exact.
            when = (self._clock.now + max(round(delay * 1e9), 1)) / 1e9
        return self.call_at(when, callback, *args, context=context)

    def call_at(  # type: ignore[override]
        self,
        when: float,
        callback: Callable[..., object],
        *args: Any,
        context: Context | None = None,
    ) -> asyncio.TimerHandle:
        self._check_closed()
        if math.isnan(when):
            raise ValueError("expected a time to wait for, found NaN")
        timer = _Timer(when, callback, args, self, context)
        if when < _NEVER_S:
            now = self._clock.now
            due = max(round(max(when, 0) * 1e9), now)
            while due / 1e9 < when:  # Otherwise a caller that compares time() with it would spin.
                due += 1
            timer.strand = strand = self._thread.strand
            timer.wake = Wake("timer", strand.last_span, now, due, 0, strand.vector_clock)
            heappush(self._timers, (due, next(self._counter), timer))
            if self._is_idle:
                self.notify()
        return timer

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        self._cancelled_timers += 1
        if self._cancelled_timers > 100 + len(self._timers) // 2:
            self._timers = [entry for entry in self._timers if not entry[2].cancelled()]
            heapify(self._timers)
            self._cancelled_timers = 0
        if self._is_idle:
            self.notify()

    def pending_timers(self) -> list[_Timer]:
        return [timer for _, _, timer in self._timers if not timer.cancelled()]

    def run_in_executor(  # type: ignore[override]
        self, executor: Executor | None, function: Callable[..., Any], *args: Any
    ) -> Future[Any]:
        """A job in a thread takes part in simulated time. A job in a process takes no time."""
        self._check_closed()
        if executor is None:
            self._check_default_executor()
            self._default_executor = self._default_executor or ThreadPoolExecutor(
                _THREADS, "asyncio"
            )
            executor = self._default_executor
        real_time = self._baton.real_time
        if isinstance(executor, ThreadPoolExecutor):
            job = executor.submit(functools.partial(copy_context().run, function), *args)
            future = asyncio.wrap_future(job, loop=self)
        else:
            job = executor.submit(function, *args)
            future = asyncio.wrap_future(job, loop=self)
            real_time.process_jobs.add(job)
            job.add_done_callback(real_time.process_jobs.discard)
        self._jobs.add(job)
        job.add_done_callback(self._job_ended)
        return future

    async def _make_subprocess_transport(self, *args: Any, **named: Any) -> Any:
        transport = await super()._make_subprocess_transport(*args, **named)  # type: ignore[misc]
        self.idle.subprocesses.add(transport)
        return transport

    def _job_ended(self, job: concurrent.futures.Future[Any]) -> None:
        self._jobs.discard(job)
        if self.is_shutting_down:
            self._baton.wake(self._thread)

    async def shutdown_default_executor(self, *timeout: Any, **named: Any) -> None:
        """Wait for its jobs without asyncio's timeout, which would be in simulated time."""
        if self._baton.real_time.has_given_up and self._default_executor:
            self._default_executor.shutdown(wait=False, cancel_futures=True)
        else:
            await super().shutdown_default_executor()

    def _run_once(self) -> None:
        runtime, baton = self.runtime, self._baton
        if runtime.finished:
            self._wait_in_real_time()
        else:
            try:
                with runtime.lock:
                    self._wait_in_simulated_time()
            except NpuError:
                if not runtime.finished:
                    raise
        ready = self._ready
        count = len(ready)
        if runtime.fuzzer and count > 1:
            batch = [ready.popleft() for _ in range(count)]
            ready.extendleft(reversed(_shuffle_wake_ups(batch, runtime.fuzzer)))
        for _ in range(count):
            if baton.is_contended and not (runtime.finished or ready[0].cancelled()):
                self._let_other_threads_run()  # The handle stays queued, in case of Ctrl-C.
            if not (handle := ready.popleft()).cancelled():
                self._run_handle(handle)

    def _let_other_threads_run(self) -> None:
        baton = self._baton
        baton.turns += 1
        if baton.ready or baton.holder is not self._thread:
            baton.yield_turn(self._thread)

    def _wait_in_simulated_time(self) -> None:
        """Return when a handle is ready. Until then, let the clock and other threads go on."""
        baton, clock = self._baton, self._clock
        if baton.holder is not self._thread:
            baton.take()
        if baton.real_time.is_paced:
            baton.real_time.catch_up()
        self._turns = self._turns + 1 if clock.now == self._turns_ns else 0
        self._turns_ns = clock.now
        if self._turns > _TURNS_AT_ONE_INSTANT:
            self._let_time_pass_in_a_poll()
        self._gather_ready()
        while not (self._ready or self._stopping):
            self._be_idle(self._next_timer_ns())
            self._gather_ready()

    def _let_time_pass_in_a_poll(self) -> None:
        clock = self._clock
        limits = clock.now + round(self._poll_step_ns), self._next_timer_ns(), clock.next_ns
        self._baton.heartbeats.add(_TURNS_AT_ONE_INSTANT)
        self._be_idle(min(ns for ns in limits if ns is not None), monotonic() + _POLL_PATIENCE_S)
        self._turns = 0
        if clock.now > self._turns_ns:
            self._poll_step_ns = min(self._poll_step_ns * _POLL_STEP_GROWTH, _LONGEST_POLL_STEP_NS)

    def _be_idle(self, until_ns: int | None, until_s: float | None = None) -> None:
        """Hand the baton on until `until_ns`, or until something gives the loop work."""
        baton, idle = self._baton, self.idle
        is_listener = self._has_real_input() or idle.awaits_outside_work()
        wait = Wait("the event loop", 0, until_ns, until_ns is not None, idle)
        handles = len(self._ready) if until_s else 0
        self._is_notified = False
        self._is_idle = True
        if is_listener:
            idle.look_up_peers()
            baton.real_time.listeners.append(idle)
        try:
            baton.block(
                self._thread, lambda: self._is_notified or len(self._ready) > handles, wait, until_s
            )
        finally:
            self._is_idle = False
            if is_listener:
                baton.real_time.listeners.remove(idle)

    def _wait_in_real_time(self) -> None:
        """A loop may outlive its simulation in a daemon thread. It then goes on in real time."""
        if self._clock is self.runtime.clock:
            self._clock = Clock()
            self._clock.now = self.runtime.clock.now
        timeout_s = 0 if self._ready or self._stopping else _REAL_SELECT_S
        if (timer_ns := self._next_timer_ns()) is not None:
            timeout_s = min(timeout_s, max(timer_ns - self._clock.now, 0) / 1e9)
        began_s = monotonic()
        self._process_events(self._selector.select(timeout_s))
        self._clock.now += round((monotonic() - began_s) * 1e9)
        self._gather_timers()

    def _has_real_input(self) -> bool:
        """Return whether the loop watches a file other than its wake-up pipe, or a signal."""
        return len(self._selector.peers) > 1 or bool(getattr(self, "_signal_handlers", None))

    def _gather_ready(self) -> None:
        self._clock.advance(self._clock.now)
        if self._has_real_input():
            self._process_events(self._selector.select(0))
        if self._timers:
            self._gather_timers()

    def _gather_timers(self) -> None:
        timers, now = self._timers, self._clock.now
        while timers and timers[0][0] <= now:
            self._ready.append(heappop(timers)[2])

    def _next_timer_ns(self) -> int | None:
        timers = self._timers
        while timers and timers[0][2].cancelled():
            heappop(timers)
        return timers[0][0] if timers else None

    def _run_handle(self, handle: Any) -> None:
        runtime, thread = self.runtime, self._thread
        if runtime.finished:
            run_handle(handle)
            return
        outer = thread.strand
        wake: Wake = getattr(handle, "wake", None) or self._wake_from_outside()
        if (task := stepped_by(handle)) is None:
            self._run_callback(handle, wake)
            return
        if is_wake_up(handle):
            self._poll_step_ns = _FIRST_POLL_STEP_NS
        thread.strand = strand = self.strand(task)
        if wake.vector_clock is not strand.vector_clock:
            strand.synchronize_with(wake.vector_clock)
        try:
            if runtime.recorder.on:
                with runtime.lock:
                    record_resumption(runtime, task, strand, wake)
            run_handle(handle)
            for hook in runtime.observers.coroutine_stepped:
                hook(task)
        finally:
            if Future.done(task):
                self._task_ended(task, strand)
            strand.paused_ns = self._clock.now
            thread.strand = outer

    def _wake_from_outside(self) -> Wake:
        """Real input may carry news of any wait in the simulation."""
        now = self._clock.now
        clocks = [process.actor.vector_clock for process in self.runtime.processes]
        return Wake("outside", (), now, now, 0, functools.reduce(join, clocks))

    def _run_callback(self, handle: asyncio.Handle, wake: Wake) -> None:
        """Run a handle that belongs to no task. It passes its own cause on to what it wakes."""
        strand = self._thread.strand
        own_clock = strand.vector_clock
        strand.vector_clock = EMPTY
        strand.synchronize_with(wake.vector_clock)
        self.cause = replace(wake, turns=wake.turns + 1)
        try:
            run_handle(handle)
        finally:
            self.cause = None
            strand.vector_clock = own_clock

    def _task_ended(self, task: AnyTask, strand: Strand) -> None:
        if not isinstance(task, TrackedTask):  # Whoever awaits another kind of task goes unseen.
            strand.process.announced = join(strand.process.announced, strand.vector_clock)
            return
        task.stamp = Stamp(strand.vector_clock, strand.last_span, self._clock.now, strand)
        if task.group:
            channel_of(self._thread, task.group).add(task.stamp)
        for listener in task.listeners:
            listener.joined_spans += strand.last_span

    def strand(self, task: AnyTask) -> Strand:
        if (strand := self._strands.get(task)) is None:
            name = task_name(task.get_name(), task.get_coro())
            strand = self._strands[task] = Strand(name, self._thread.strand.process)
            strand.add_lane(self.runtime.recorder, self._number or 0)
            strand.synchronize_with(getattr(task, "inherited", EMPTY))
        return strand

    def bind_callback(self, function: Action) -> Action:
        """Let the callback find this loop, even if another thread is moving the clock."""

        def on_this_loop() -> object:
            outer = asyncio._get_running_loop()
            asyncio._set_running_loop(self if self.is_running() else outer)
            try:
                return function()
            finally:
                asyncio._set_running_loop(outer)

        return on_this_loop

    async def wait(
        self, call: str, tasks: Sequence[Task], when_done: Callable[[Action], None]
    ) -> None:
        clock, strand = self._clock, self._thread.strand
        start = clock.now
        done: Future[None] = Future(loop=self)

        def wake() -> None:
            if done.cancelled() or self.is_closed():
                return
            self._device_wake = Wake("device", tuple([task.id for task in tasks]), start, clock.now)
            done.set_result(None)
            self._device_wake = None

        with self.runtime.lock:
            when_done(wake)
        strand.awaiting = tasks
        try:
            await done
        finally:
            strand.awaiting = ()

    def waiting_tasks(self) -> Iterator[Waiter]:
        for task in self.unfinished():
            strand = self.strand(task)
            what, others = waiting_on(task)
            if others:
                what = "for " + " and ".join(repr(self.strand(other).name) for other in others)
            elif strand.awaiting:
                streams = (each.actor.name for each in strand.awaiting if not each.done)
                what = "for " + " and ".join(f"stream {name!r}" for name in streams)
            else:
                what = f"on {what}"
            site = self.runtime.sites.awaiting(task.get_coro())
            yield f"task {strand.name!r}", f"waits {what}", site

    def most_delayed(self, since_ns: int) -> tuple[str, int]:
        if not self._timers and not self._ready:
            return "", 0
        now = self._clock.now
        ready = [(due, t.strand) for due, _, t in self._timers if due < now and not t.cancelled()]
        for handle in list(self._ready):
            if isinstance(handle, _Timer) and not handle.cancelled():
                ready.append((handle.wake.ready_ns, handle.strand))
            elif (wake := getattr(handle, "wake", None)) and (task := stepped_by(handle)):
                ready.append((wake.ready_ns, self.strand(task)))
        others = [(ns, strand.name) for ns, strand in ready if strand is not self._thread.strand]
        ns, name = min(others, default=(now, ""))
        return name, now - max(ns, since_ns)

    def unfinished(self) -> list[AnyTask]:
        return sorted(asyncio.all_tasks(self), key=hash)

    def run_main(self, main: Coroutine[Any, Any, Any] | AnyTask) -> Any:
        try:
            return self.run_until_complete(main)
        except BaseException as error:
            self._baton.real_time.has_given_up |= isinstance(error, KeyboardInterrupt)
            with contextlib.suppress(DeadlockError):  # The first error says more.
                self.shut_down()
            raise
        finally:
            self.shut_down()

    def shut_down(self) -> None:
        """Do what `asyncio.run` does at its end, but in an order that repeats."""
        if self.is_closed():
            return
        self.is_shutting_down = True
        with contextlib.closing(self):
            if tasks := self.unfinished():
                for task in tasks:
                    task.cancel()
                    task._log_destroy_pending = False  # type: ignore[attr-defined]
                self.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
            self.run_until_complete(self.shutdown_asyncgens())
            if self._jobs and not (self._baton.real_time.has_given_up or self.runtime.finished):
                with self.runtime.lock:
                    wait = Wait("the end of the run")
                    self._baton.block(self._baton.take(), lambda: not self._jobs, wait)

    def close(self) -> None:
        """Stream callbacks may still need the loop, so the devices get to them first."""
        runtime = self.runtime
        if not (self.is_closed() or self.is_running() or runtime.finished):
            with runtime.lock, contextlib.suppress(DeadlockError):
                if not self._baton.is_contended:
                    runtime.drain()
                elif self._baton.callbacks and not self._baton.real_time.has_given_up:
                    self._wait_for_callbacks()
        super().close()

    def _wait_for_callbacks(self) -> None:
        self._baton.take()
        for task, driver in list(self._baton.callbacks):
            if driver is self and not task.done:
                wait = Wait("closing the event loop", task.site)
                self.runtime.block_until(lambda: task.done, wait, task.when_done)  # noqa: B023


def _shuffle_wake_ups(batch: list[asyncio.Handle], fuzzer: ScheduleFuzzer) -> list[asyncio.Handle]:
    """Callbacks, first steps and bare yields keep their order: correct programs rely on it."""
    runs = itertools.groupby(batch, is_wake_up)
    return [h for wakes, run in runs for h in (fuzzer.shuffled(list(run)) if wakes else run)]
