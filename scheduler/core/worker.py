"""The device side of a stream: a queue of tasks, and the coroutine that runs them in order."""

from collections import deque
from collections.abc import Sequence
from typing import NoReturn

from msgspec.structs import replace

from ...device.cost import CORES
from ...device.errors import Code, NpuError, TaskError
from ...device.slots import Slots
from ..trace.model import Lane, Span
from .clock import Action, Steps, forever
from .resources import numbers_of
from .scheduler import Scheduler
from .task import Dependency, Task
from .vector_clock import HOST, Actor, join

_IN_TASK = "a stream callback or a task's `run` function must not call the runtime"


class Worker:
    """Runs the tasks of one stream, or the blocking copies of one device.

    A worker with a `parent` runs part of the parent's work, such as a branch of a graph. The
    parent reports its failures, and is aborted and destroyed together with it.
    """

    def __init__(self, scheduler: Scheduler, lane: Lane, parent: "Worker | None" = None) -> None:
        self.scheduler = scheduler
        self.hardware = scheduler.hardware(lane.device)
        self.name = lane.name
        self.priority = lane.priority
        self.actor = Actor(HOST, lane.kind, lane.name, lane.device)
        self.number = scheduler.workers_made
        """The stream's id in dumps."""
        self.pending: deque[Task] = deque()
        """The running task, then the queued ones."""
        self.last: Task | None = None
        """The task that was queued last, even if it has ended."""
        self.children: list[Worker] = []
        self.destroyed = False
        """Whether the program has destroyed the stream."""
        self.slots = Slots()
        self.parent = parent
        self._stream_name = lane.name if lane.kind == "stream" else None
        self.lane = scheduler.recorder.lane(lane)
        self._batches: deque[tuple[Task, int]] = deque()
        """For each queued batch: its last task, and how many other tasks it has."""
        self._batched_tasks = 0
        """The sum of those counts."""
        self._failures: list[tuple[Task, TaskError]] = []
        """The first and the latest task failures that no synchronize has raised yet."""
        scheduler.workers.append(self)
        scheduler.workers_made += 1
        if parent:
            parent.children.append(self)
        for hook in scheduler.observers.worker_opened:
            hook(self)
        self._start()

    def rename(self, name: str) -> None:
        self.name = self.actor.name = self._stream_name = name
        self.scheduler.recorder.rename(self.lane, name)

    @property
    def tail(self) -> list[Task]:
        """The tasks to wait for in order to wait for all the work that has been queued."""
        return [self.last] if self.last else []

    def enqueue(self, task: Task, call_id: int) -> None:
        """Put `task` in the queue, on behalf of the host call `call_id`."""
        scheduler, hardware = self.scheduler, self.hardware
        if hardware.stopped_by:
            self.raise_failure()
        if task.dependency:
            task.dependency.queued(task)
        task.id = scheduler.recorder.next_id()
        task.call_id = call_id
        task.queued_ns = now = scheduler.clock.now
        if task.launch_ns or hardware.launching_until > now:
            launched_ns = max(hardware.launching_until, now) + task.launch_ns
            task.queued_ns = hardware.launching_until = launched_ns
        task.actor = self.actor
        for hook in scheduler.observers.task_queued:
            hook(task, self)
        if task.reads or task.writes:
            for view in task.reads + task.writes:  # This is `scheduler.retain`, inlined for speed.
                view.buffer.users += 1
        self.pending.append(task)
        self.last = task
        if self._wake_up:
            scheduler.clock.soon(self._wake_up.pop())

    def count_as_one_entry(self, tasks: int) -> None:
        """Make the last `tasks` tasks one batch, which takes a single entry of the queue."""
        if self.last and tasks:
            self._batches.append((self.last, tasks - 1))
            self._batched_tasks += tasks - 1

    def blocker_if_full(self) -> Task | None:
        """If the queue is full, return the task whose end will free an entry."""
        pending, batches = self.pending, self._batches
        while batches and batches[0][0].done:
            self._batched_tasks -= batches.popleft()[1]
        entries = len(pending) - self._batched_tasks
        blocker = pending[0] if pending else None
        if blocker and batches and blocker.call_id == batches[0][0].call_id:
            # The first batch is running, so some of its tasks have left the queue already.
            blocker, others = batches[0]
            entries += others - pending.index(blocker)
        return blocker if entries >= self.scheduler.chip.queue_depth else None

    def raise_failure(self, tasks: Sequence[Task] = ()) -> None:
        """Raise the error that a wait for `tasks` must report. With none, it is for all tasks."""
        if error := self.hardware.stopped_by:
            self.hardware.stop_was_reported = True
            raise copy_of(error)
        own_tasks = [task for task in tasks if task.actor is self.actor]
        if any(task.discarded for task in own_tasks):
            raise NpuError(f"{self.name!r} was aborted, and this work with it", Code.ABORTED)
        if self._failures and all(self._failures[0][0].id <= task.id for task in own_tasks):
            first_task, first_error = self._failures[0]
            last_task, last_error = self._failures[-1]
            self._failures = []
            if first_task is not last_task:
                last_error.add_note(f"It was not the first: {first_error}")
            raise last_error

    def has_unreported_failure(self) -> bool:
        return bool(self._failures) and not self.hardware.stop_was_reported

    def abort(self) -> int:
        """Discard the running task and the queued ones, and return how many there were."""
        self._stop()
        count = len(self.pending)
        while self.pending:
            task = self.pending.popleft()
            task.discarded = True
            task.end_ns = self.scheduler.clock.now
            task.vector_clock = join(self.actor.vector_clock, task.vector_clock)
            if task.dependency:
                task.dependency.cancel(task)
            self._retire(task)
        # The host's task queue does not launch what has been discarded.
        neighbours = (each for each in self.scheduler.workers if each.hardware is self.hardware)
        launches = (each.pending[-1].queued_ns for each in neighbours if each.pending)
        self.hardware.launching_until = max(launches, default=0)
        self._start()
        return count

    def close(self) -> None:
        self._stop()
        for task in self.pending:
            task.forget()
        self.scheduler.workers.remove(self)
        for hook in self.scheduler.observers.worker_closed:
            hook(self)

    def describe_wait(self) -> tuple[str, int]:
        """Say what the task at the head of the queue waits for, and give that task's site."""
        task = self.pending[0]
        dependency = task.dependency or Dependency()
        return dependency.describe(task, self.scheduler.sites), task.site

    def _start(self) -> None:
        self._wake_up: list[Action] = []
        """Holds the action that resumes the coroutine, while the queue is empty."""
        self._stop = self.scheduler.clock.start(self._run_tasks())

    def _run_tasks(self) -> Steps[NoReturn]:
        """For each task: wait for its dependency, take its cores, spend its time, and compute.

        This is the hottest loop of a simulation, which is why it is one function. `cause` and
        `after` tell the trace what the task waited for last.
        """
        scheduler, pending, hardware = self.scheduler, self.pending, self.hardware
        clock, recorder, fuzzer = scheduler.clock, scheduler.recorder, scheduler.fuzzer
        started_hooks = scheduler.observers.task_started
        ended_hooks = scheduler.observers.task_ended
        previous: tuple[int, ...] = ()
        while True:
            cause, after = "stream order", previous
            if not pending:
                yield self._wake_up.append
                cause, after = "host", (pending[0].call_id,)
            task = pending[0]
            if task.queued_ns > clock.now:  # The task is still in the host's task queue.
                yield task.queued_ns - clock.now
                cause, after = "host", (task.call_id,)
            start = ready = clock.now

            predecessors: Sequence[Task] = ()
            spent_ns = 0
            if task.dependency and not hardware.stopped_by:
                predecessors = yield from task.dependency.wait(task)
                if predecessors:
                    after = tuple([each.id if each.done else each.call_id for each in predecessors])
                spent_ns = task.dependency.spent_ns
                if clock.now - spent_ns > ready:
                    cause = "event"
            if hardware.stopped_by:
                yield from forever()

            cost = task.cost
            cores = vector_cores = 0
            flow = None
            if cost.resource:
                units = hardware.units(cost)
                asked = clock.now
                cores = units.take(cost.units) or (
                    yield from units.acquire(task, self.priority, cost.units)
                )
                if (start := clock.now) > asked:
                    cause = "cores" if cost.resource in CORES else "copy engine"
                    after = (units.released_by,)
            try:
                if cost.vector_units:
                    vector_cores = yield from hardware.vector_cores.acquire(
                        task, self.priority, cost.vector_units
                    )
                    start = clock.now
                if started_hooks:
                    for started in started_hooks:
                        started(task)
                if task.body and task.body.runs_at_start:
                    task.body.prepare(task)
                    cost = task.cost
                if fuzzer and not (task.dependency and task.dependency.decides_duration):
                    cost = replace(cost, ns=fuzzer.latency(cost.ns))
                if cost.memory_bytes and cost.ns:
                    flow = hardware.bandwidth.add(cost)
                    yield cost.ns
                    if flow.due_ns > clock.now:  # Other tasks have needed the memory too.
                        yield flow.wait
                elif cost.ns > spent_ns:
                    yield cost.ns - spent_ns
            except GeneratorExit:
                # The task was aborted. A what-if must not run it for its whole duration.
                cost = replace(cost, ns=clock.now - start, memory_bytes=0, basis="given")
                raise
            finally:  # An aborted task also gives its cores back, and leaves a span.
                if flow:
                    hardware.bandwidth.remove(flow)
                if cores:
                    units.release(task, cores)
                    if vector_cores:
                        hardware.vector_cores.release(task, vector_cores)
                task.end_ns = end = clock.now
                if recorder.on:
                    previous = (task.id,)
                    span = Span(
                        task.id, task.name, task.kind._value_, self.lane, start, end, task.site,
                        self._stream_name, task.queued_ns, ready, cause, after, task.call_id, cost,
                        task.detail, False, 0, "", None, task.launch_ns,
                    )  # fmt: skip
                    recorder.spans.append(span)

            if cores and recorder.on and (recorder.pipes or task.marks):
                self._record_pipes(span, task, cores, vector_cores or cores)
            for ended in ended_hooks:
                ended(task, ready, predecessors)
            if task.body or task.error:
                self._compute(task)
            self._retire(pending.popleft())

    def _record_pipes(self, span: Span, task: Task, cube_cores: int, vector_cores: int) -> None:
        cores = {"cube": numbers_of(cube_cores), "vector": numbers_of(vector_cores)}
        recorder = self.scheduler.recorder
        stages = task.stages() if recorder.pipes and task.stages else ()
        recorder.add_pipes(span, task.cost.ns, self.actor.device, cores, stages, task.marks)

    def _compute(self, task: Task) -> None:
        scheduler = self.scheduler
        outer_refusal = scheduler.refusal
        scheduler.refusal = _IN_TASK
        scheduler.computing_task = task
        try:
            if task.error:
                raise task.error
            if task.body:
                task.body.compute(task)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self._fail(task, error)
        finally:
            scheduler.refusal = outer_refusal
            scheduler.computing_task = None
        for hook in scheduler.observers.task_computed:
            hook(task)

    def _retire(self, task: Task) -> None:
        scheduler = self.scheduler
        if scheduler.observers.task_retired:
            for hook in scheduler.observers.task_retired:
                hook(task)
        task.done = True
        if task.reads or task.writes:
            scheduler.release(task.reads + task.writes, task.end_ns)
        if task.body or task.dependency or task.waiters or task.invocation or task.error:
            for waiter in task.waiters or ():
                scheduler.clock.soon(waiter)
            task.forget()

    def _fail(self, task: Task, cause: BaseException) -> None:
        site = self.scheduler.sites.table[task.site]
        error = TaskError(
            f"{task.name!r} failed on {self.name!r}: {type(cause).__name__}: {cause}\n"
            f"  queued at {site.brief}  {site.text}",
            Code.CORE_FAULT,
        )
        error.__cause__ = cause
        # The task keeps a copy with no traceback. A traceback would form a cycle through the
        # task, which the cycle collector cannot see.
        task.failure = TaskError(str(error), error.code)
        (self.parent or self)._failures[1:] = [(task, error)]
        if self.hardware.stops_on_failure and not self.hardware.stopped_by:
            self.hardware.stopped_by = error
            self.scheduler.clock.soon(lambda: self._stop_device(error))

    def _stop_device(self, error: TaskError) -> None:
        workers = [each for each in self.scheduler.workers if each.hardware is self.hardware]
        lost = sum(worker.abort() for worker in workers)
        error.args = (f"{error}\n  the device has stopped, and {lost} later tasks did not run",)


def copy_of(error: TaskError) -> TaskError:
    """Return a copy to raise, so that tracebacks do not pile up on an error that many report."""
    copy = TaskError(str(error), error.code)
    copy.__cause__ = error.__cause__
    return copy
