"""An asyncio event loop whose time is the simulation's clock."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import math
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import Context, copy_context
from heapq import heapify, heappop, heappush
from selectors import BaseSelector
from typing import Any, cast

from msgspec.structs import replace

from ...device.errors import DeadlockError
from ..core.clock import Action
from ..core.fuzzer import ScheduleFuzzer
from ..core.sites import UNKNOWN
from ..core.task import Task
from .asyncio_internals import AnyTask, is_wake_up, run_handle, stepped_by, waiting_on
from .deadlock import deadlock
from .driver import NO_LOOP, Driver, Waiter
from .heartbeats import Heartbeats
from .parking import anyio_workers
from .runtime import Runtime
from .strand import Strand, Wake, task_name

# After this many turns at one instant time moves on, or a `sleep(0)` poll would freeze it. It
# moves by about what the turns would really take, since a jump to the next timer would fire the
# timeouts of tasks that are merely busy, and further each time while nothing but polls run.
_TURNS_AT_ONE_INSTANT, _FIRST_NUDGE_NS, _NUDGE_GROWTH = 1000, 1_000_000, 1.25
_THREADS = 32  # whatever the machine, so that a run repeats on another
_RECORDED_POLLS = 3
_SOCKET_WAIT_S = 0.002
_NEVER_S = 2**62 / 1e9


class _Handle(asyncio.Handle):
    __slots__ = ("wake",)
    wake: Wake


class _Timer(asyncio.TimerHandle):
    __slots__ = ("strand", "wake")
    wake: Wake
    strand: Strand


class _Task(asyncio.Task[Any]):
    """Task groups and `asyncio.wait` walk sets of tasks, so addresses must not be hashed."""

    def __init__(self, number: int, coroutine: Any, **options: Any) -> None:
        self._number = number
        self.listeners: list[Strand] = []
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._number

    # The trace needs all that a task waited for, not only what woke it: see `VirtualLoop.join`.
    def __await__(self) -> Any:
        if self.done():
            cast(VirtualLoop, self.get_loop()).join(self)
        return super().__await__()

    def add_done_callback(self, callback: Any, /, **options: Any) -> None:
        loop = cast(VirtualLoop, self.get_loop())
        if self.done():
            loop.join(self)
        self.listeners.append(loop.process.strand)
        super().add_done_callback(callback, **options)


class VirtualLoop(asyncio.SelectorEventLoop, Driver):
    has_loop = True

    _ready: deque[asyncio.Handle]
    _selector: BaseSelector
    _stopping: bool
    _default_executor: ThreadPoolExecutor | None
    _check_closed: Callable[[], None]
    _process_events: Callable[[object], None]

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.process = runtime.process
        self._clock = runtime.clock
        self._wake: Wake | None = None
        """The cause of whatever is being made ready, when that is not the running strand."""
        super().__init__()
        # asyncio's own heap is not stable, and in virtual time equal deadlines are the rule.
        self._timers: list[tuple[int, int, _Timer]] = []
        self._cancelled_timers = 0
        self._numbers = itertools.count()
        self._strands = weakref.WeakKeyDictionary[AnyTask, Strand]()
        self._turns = self._turns_ns = 0
        self._nudge_ns: float = _FIRST_NUDGE_NS
        self._heartbeats = Heartbeats(self)
        self.is_shutting_down = False
        self.set_task_factory(self._new_task)

    def _new_task(self, loop: object, coroutine: Any, **options: Any) -> AnyTask:
        task = _Task(next(self._numbers), coroutine, loop=self, **options)
        for hook in self.runtime.observers.coroutine_created:
            hook(task)
        return task

    def run_forever(self) -> None:
        self.process.driver = self
        try:
            super().run_forever()
        finally:
            self.process.driver = NO_LOOP

    def time(self) -> float:
        return self._clock.now / 1e9

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        self._check_closed()
        handle = _Handle(callback, args, self, context)
        now = self._clock.now
        if task := self.runtime.computing_task:
            handle.wake = Wake("device", (task.id,), task.queued_ns, now)
        else:
            handle.wake = self._wake or Wake("task", self.process.strand.last_span, now, now)
        self._ready.append(handle)
        return handle

    def call_later(  # type: ignore[override]
        self,
        delay: float,
        callback: Callable[..., object],
        *args: Any,
        context: Context | None = None,
    ) -> asyncio.TimerHandle:
        when = self.time() + delay
        if 0 < delay < _NEVER_S:  # to the nanosecond, which a sum of floats is not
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
        timer, now = _Timer(when, callback, args, self, context), self._clock.now
        if when < _NEVER_S:
            due = max(round(max(when, 0) * 1e9), now)
            while due / 1e9 < when:  # or a caller that compares time() with it would spin for ever
                due += 1
            timer.strand = self.process.strand
            timer.wake = Wake("timer", timer.strand.last_span, now, due)
            heappush(self._timers, (due, next(self._numbers), timer))
        return timer

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        self._cancelled_timers += 1
        if self._cancelled_timers > 100 + len(self._timers) // 2:
            self._timers = [entry for entry in self._timers if not entry[2].cancelled()]
            heapify(self._timers)
            self._cancelled_timers = 0

    def call_soon_threadsafe(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        handle = super().call_soon_threadsafe(callback, *args, context=context)
        if self.runtime.lock.acquire(
            blocking=False
        ):  # never blocks, as signal handlers call it too
            self.runtime.threads.notify()
            self.runtime.lock.release()
        return handle

    def run_in_executor(  # type: ignore[override]
        self, executor: Executor | None, function: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        """A job in a thread takes part in virtual time. One in a process takes none."""
        self._check_closed()
        threads, job = self.runtime.threads, functools.partial(function, *args)
        if executor is None:
            executor = self._default_executor = self._default_executor or ThreadPoolExecutor(
                _THREADS
            )
        with self.runtime.lock:
            turn, in_thread = threads.submitted(executor), isinstance(executor, ThreadPoolExecutor)
        if in_thread:
            named = function
            if isinstance(named, functools.partial):  # as `asyncio.to_thread` wraps it
                named = (
                    named.args[0] if inspect.isbuiltin(named.func) and named.args else named.func
                )
            name = getattr(named, "__name__", "thread")
            job = functools.partial(copy_context().run, threads.run_job, executor, turn, name, job)
        try:
            running = executor.submit(job)
        except BaseException:
            threads.withdraw(executor)
            raise
        future = asyncio.wrap_future(running, loop=self)
        running.add_done_callback(
            lambda done: threads.withdraw(executor) if done.cancelled() or not in_thread else None
        )
        return future

    def _run_once(self) -> None:
        runtime, clock = self.runtime, self._clock
        with runtime.lock:
            self._turns = self._turns + 1 if clock.now == self._turns_ns else 0
            self._turns_ns = clock.now
            if self._turns > _TURNS_AT_ONE_INSTANT and not runtime.threads.has_busy():
                nudged = clock.now + round(self._nudge_ns)
                self._heartbeats.count(_TURNS_AT_ONE_INSTANT)
                clock.advance(min(self._next_ns() or nudged, nudged))
                self._turns, self._nudge_ns = 0, min(self._nudge_ns * _NUDGE_GROWTH, 1e12)
            self._gather_ready()
            while not self._has_work():
                if runtime.is_concurrent:
                    runtime.threads.block(self._has_work, step=self._step)
                elif not self._step():
                    if not runtime.threads.has_other_threads():
                        raise deadlock(runtime)
                    runtime.is_concurrent = True
        count = len(self._ready)
        if runtime.fuzzer and count > 1:
            batch = [self._ready.popleft() for _ in range(count)]
            self._ready.extendleft(reversed(_shuffle_wake_ups(batch, runtime.fuzzer)))
        for _ in range(count):
            if not (handle := self._ready.popleft()).cancelled():
                if runtime.is_concurrent:
                    runtime.threads.take_turn()
                self._run_handle(handle)
                # At once, or the workers of two callbacks would race for the earlier turn.
                for thread in anyio_workers(self):
                    with runtime.lock:
                        runtime.threads.join(thread)

    def _has_work(self) -> bool:
        return bool(self._ready) or self._stopping

    def _gather_ready(self) -> None:
        self._clock.advance(self._clock.now)
        if self._watches_files() or self._turns == _TURNS_AT_ONE_INSTANT:
            self._process_events(self._selector.select(0))
        while self._timers and self._timers[0][0] <= self._clock.now:
            self._ready.append(heappop(self._timers)[2])

    def _next_ns(self) -> int | None:
        """When the next timer or device event is due."""
        while self._timers and self._timers[0][2].cancelled():
            heappop(self._timers)
        device_ns = self._clock.next_ns
        if self._timers and (device_ns is None or self._timers[0][0] < device_ns):
            return max(self._timers[0][0], self._clock.now)
        return device_ns

    def _step(self) -> bool:
        """Move to whatever happens next, if anything can."""
        if (ns := self._next_ns()) is not None:
            self._heartbeats.count(1)
            self._clock.advance(ns)
            if not (self._timers or self.runtime.is_concurrent or self._watches_files()):
                self._clock.run_while(lambda: not self._ready and not self._timers)
        elif self._watches_files() and not self.runtime.is_concurrent:
            self._process_events(self._selector.select(_SOCKET_WAIT_S))
        elif self._watches_files():
            self.runtime.threads.pause(_SOCKET_WAIT_S)
        else:
            return False
        self._gather_ready()
        return True

    def _watches_files(self) -> bool:
        return len(self._selector.get_map()) > 1  # the first is the loop's own wake-up pipe

    def expects_more(self, since_ns: int) -> bool:
        """Whether a socket, or a timer that is older than `since_ns`, may yet wake a task."""
        timers = (timer for *_, timer in self._timers if not timer.cancelled())
        return self._watches_files() or any(timer.wake.queued_ns <= since_ns for timer in timers)

    def _run_handle(self, handle: Any) -> None:
        runtime, now = self.runtime, self._clock.now
        wake = getattr(handle, "wake", None) or Wake("outside", (), now, now)
        if (task := stepped_by(handle)) is None:
            self._run_with_cause(replace(wake, turns=wake.turns + 1), lambda: run_handle(handle))
            return
        if is_wake_up(handle):
            self._nudge_ns = _FIRST_NUDGE_NS
        outer = self.process.strand
        self.process.strand = strand = self.strand(task)
        if runtime.recorder.on:
            self._record_resumption(task, strand, wake)
        try:
            run_handle(handle)
            for hook in runtime.observers.coroutine_stepped:
                hook(task)
        finally:
            for listener in (
                getattr(task, "listeners", ()) if task.done() and runtime.recorder.on else ()
            ):
                listener.joined_spans += strand.last_span
            strand.paused_ns, self.process.strand = self._clock.now, outer

    def _run_with_cause(self, wake: Wake, action: Action) -> None:
        """Run `action`, and give `wake` as the cause of whatever it makes ready."""
        outer = self._wake
        self._wake = wake
        try:
            action()
        finally:
            self._wake = outer

    async def wait(
        self, call: str, tasks: Sequence[Task], when_done: Callable[[Action], None]
    ) -> None:
        clock, strand = self._clock, self.process.strand
        start = clock.now
        after = tuple([task.id for task in tasks])
        done = asyncio.Event()
        with self.runtime.lock:
            when_done(
                lambda: self._run_with_cause(Wake("device", after, start, clock.now), done.set)
            )
        strand.awaiting = tasks
        try:
            await done.wait()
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

    def _record_resumption(self, task: AnyTask, strand: Strand, wake: Wake) -> None:
        polled = wake.cause == "task" and wake.after == strand.last_span == strand.span_at_resume
        strand.polls = strand.polls + 1 if polled else 0
        if strand.paused_ns is None:
            if wake.after or self._clock.now:
                self.runtime.record_span("start", "await", UNKNOWN, wake.ready_ns, wake)
        # A poll yields by the thousand, with nothing in between that is worth a span.
        elif strand.polls <= _RECORDED_POLLS:
            site = self.runtime.sites.awaiting(task.get_coro())
            name = "await"
            if (
                wake.cause == "task"
                and strand.joined_spans
                and strand.joined_spans[-1] in wake.after
            ):
                wake = replace(wake, after=tuple(dict.fromkeys(strand.joined_spans)))
                name = "await task"
                strand.joined_spans.clear()
            self.runtime.record_span(name, "await", site, strand.paused_ns, wake)
        strand.span_at_resume = strand.last_span

    def join(self, task: AnyTask) -> None:
        """An await of a task that has ended does not suspend, but in a what-if it may have to."""
        runtime, now = self.runtime, self._clock.now
        if (
            runtime.recorder.on
            and asyncio.current_task(self)
            and (last := self.strand(task).last_span)
        ):
            runtime.record_span(
                "join", "await", runtime.sites.caller(2), now, Wake("task", last, now, now)
            )

    def strand(self, task: AnyTask) -> Strand:
        if (strand := self._strands.get(task)) is None:
            name = task_name(task.get_name(), task.get_coro())
            strand = self._strands[task] = Strand(name, self.process, self.runtime.recorder, True)
        return strand

    def most_delayed(self, since_ns: int) -> tuple[str, int]:
        """Which other task has been ready for longest since `since_ns`, and for how long."""
        if not self._timers and not self._ready:
            return "", 0
        now = self._clock.now
        ready = [(due, t.strand) for due, _, t in self._timers if due < now and not t.cancelled()]
        for handle in list(self._ready):
            if isinstance(handle, _Timer) and not handle.cancelled():
                ready.append((handle.wake.ready_ns, handle.strand))
            elif isinstance(handle, _Handle) and (task := stepped_by(handle)):
                ready.append((handle.wake.ready_ns, self.strand(task)))
        others = [(ns, strand.name) for ns, strand in ready if strand is not self.process.strand]
        ns, name = min(others, default=(now, ""))
        return name, now - max(ns, since_ns)

    def unfinished(self) -> list[AnyTask]:
        return sorted(asyncio.all_tasks(self), key=hash)

    def run_main(self, main: Coroutine[Any, Any, Any]) -> Any:
        try:
            return self.run_until_complete(main)
        except BaseException:
            with contextlib.suppress(DeadlockError):  # the first error says more
                self.shut_down()
            raise
        finally:
            self.shut_down()

    def shut_down(self) -> None:
        """What `asyncio.run` does at its end, but in a repeatable order."""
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
            if self.runtime.threads.jobs and not self.runtime.threads.gave_up:
                with self.runtime.lock:
                    self.runtime.threads.block(
                        lambda: not self.runtime.threads.jobs, ("the end of the run", UNKNOWN)
                    )

    def close(self) -> None:
        if not self.is_closed() and not self.is_running() and not self.runtime.finished:
            with self.runtime.lock:
                self.runtime.drain()  # while stream callbacks can still reach the loop
        super().close()


def _shuffle_wake_ups(batch: list[asyncio.Handle], fuzzer: ScheduleFuzzer) -> list[asyncio.Handle]:
    """Callbacks, first steps and bare yields keep their order: correct programs rely on it."""
    runs = itertools.groupby(batch, is_wake_up)
    return [h for wakes, run in runs for h in (fuzzer.shuffled(list(run)) if wakes else run)]
