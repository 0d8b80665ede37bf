"""The device side of a stream: a coroutine that runs its tasks in order."""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...device.cost import CORES
from ...device.errors import Code, NpuError, TaskError
from ..check.findings import allowed
from ..debug import overflow
from ..host.runtime import Host
from ..host.strand import Wake
from ..trace.model import Lane, Span
from .clock import Action, Steps, forever, suspend
from .resources import Hardware
from .task import Task
from .vector_clock import HOST, Actor, merged

if TYPE_CHECKING:
    from ..debug.dumps.watch import Watch
    from ..graph.capture import Recording

_IN_TASK = "a stream callback or a task's `run` function must not call the runtime"


class Worker:
    def __init__(self, host: Host, hardware: Hardware, lane: Lane) -> None:
        self._host, self.hardware = host, hardware
        self.name, self.priority = lane.name, lane.priority
        self._depth, self._faults = host.chip.queue_depth, host.faults._rules
        self._stream = lane.name if lane.kind == "stream" else None
        self._lane = host.recorder.lane(lane)
        self.actor = Actor(HOST, lane.kind, lane.name, lane.device)
        if host.checker:
            self.actor.slot = host.checker.new_slot()
        host.workers.append(self)
        self.number, host.workers_made = host.workers_made, host.workers_made + 1
        self._dumping = host.dumps._in_use
        self.pending: deque[Task] = deque()
        self.last: Task | None = None
        self.recording: Recording | None = None
        self.serves = self
        self.sides: dict[tuple[int, str], Worker] = {}
        """The workers that run the forks of the graphs that it replays, and so serve it."""
        self._replays: deque[tuple[Task, int]] = deque()
        self._replay_slack = 0
        self.detects_overflow, self.saturates = False, hardware.saturates
        self._failures: list[tuple[Task, TaskError]] = []
        """The first and the last that no wait has reported."""
        self._start()

    def rename(self, name: str) -> str:
        self.name = self.actor.name = self._stream = name
        self._host.recorder.rename(self._lane, name)
        return name

    def _start(self) -> None:
        self._wake: list[Action] = []
        self._stop = self._host.clock.start(self._work())

    @property
    def tail(self) -> list[Task]:
        """What must be done for all that has been queued to be."""
        return [self.last] if self.last else []

    def wait_for_room(self) -> None:
        while oldest := self._in_the_way():
            self._host.stall("a full queue", lambda: oldest.done, "queue full", (oldest,))

    def _in_the_way(self) -> Task | None:
        """If the queue is full, the task whose end frees a slot."""
        pending, replays = self.pending, self._replays
        while replays and replays[0][0].done:
            self._replay_slack -= replays.popleft()[1]
        slots, oldest = len(pending) - self._replay_slack, pending[0] if pending else None
        if oldest and replays and oldest.call == replays[0][0].call:  # which is under way
            oldest, slack = replays[0]
            slots += slack - pending.index(oldest)
        return oldest if slots >= self._depth else None

    def count_as_one(self, tasks: int) -> None:
        """The last `tasks` are one replay, which takes one slot of the queue."""
        if self.last and tasks:
            self._replays.append((self.last, tasks - 1))
            self._replay_slack += tasks - 1

    def side(self, number: int, like: "Worker") -> "Worker":
        if (key := (number, like.name)) not in self.sides:
            lane = Lane(like.name, "stream", self.actor.device, like.priority)
            side = self.sides[key] = Worker(self._host, self.hardware, lane)
            side.serves, side.actor.variable = self, self.actor.variable
        return self.sides[key]

    def submit(self, task: Task, replayed: bool = False) -> None:
        """Queue a task, or store it in a graph, as the last step of the host call that made it."""
        host = self._host
        if not replayed:
            task.site = host.site
            if self.detects_overflow or self.saturates:
                where = host.sites.table[task.site].brief
                overflow.watch(task, self.hardware, where, self.detects_overflow, self.saturates)
            if self.recording:
                self.recording.add(self, task)
                return
            if len(self.pending) >= self._depth:
                self.wait_for_room()
        if self.hardware.stopped_by:
            self.raise_failure()
        if task.gate:
            task.gate.queued(task)
        if self._faults:
            host.faults._apply(task, self.name)
        task.id, task.call = host.recorder.next_id(), host.call_id
        task.queued_ns, task.actor = host.clock.now, self.actor
        if self._dumping:
            host.dumps._queued(task, self)
        if checker := host.checker:
            task.known = checker.host_actor.known
            if kinds := allowed.get():
                task.allowed |= kinds
            if task.kind in ("copy", "callback"):
                checker.queued(task)
        for view in task.reads + task.writes:
            view.buffer.users += 1
        self.pending.append(task)
        self.last = task
        if self._wake:
            host.clock.soon(self._wake.pop())

    def rebind(self, task: Task, old: Task, new: Task) -> None:
        """Give a copy of `old` that has not run the work of `new`. An injected fault stays."""
        for view in new.reads + new.writes:
            view.buffer.users += 1
        self._host.heap.let_go(old.reads + old.writes, self._host.clock.now)
        task.name, task.call_of, task.detail = new.name, new.call_of, new.detail
        task.reads, task.writes = new.reads, new.writes
        task.run = new.run if task.run is old.run else task.run
        if task.cost is old.cost:
            task.cost, task.stages = new.cost, new.stages
        sites = self._host.sites
        task.site = sites.replayed(new.site, sites.table[task.site].replayed_at)

    def raise_failure(self, tasks: Sequence[Task] = ()) -> None:
        """Raise what a wait for `tasks`, or for all this stream's work, has to report."""
        if error := self.hardware.stopped_by:
            raise error._again()
        mine = [task for task in tasks if task.actor is self.actor]
        if any(task.discarded for task in mine):
            raise NpuError(f"{self.name!r} was aborted, and this work with it", Code.ABORTED)
        if self._failures and all(self._failures[0][0].id <= task.id for task in mine):
            (first, earliest), (last, error) = self._failures[0], self._failures[-1]
            self._failures = []
            if first is not last:
                error.add_note(f"It was not the first: {earliest}")
            raise error

    def has_failure(self) -> bool:
        stopped_by = self.hardware.stopped_by
        return bool(self._failures) and not (stopped_by and stopped_by._reported)

    def abort(self) -> int:
        """Discard the running task and the queued ones. Says how many."""
        self._stop()
        count = len(self.pending)
        while self.pending:
            task = self.pending.popleft()
            task.discarded, task.end_ns = True, self._host.clock.now
            task.known = merged(self.actor.known, task.known or {})
            self._retire(task)
        self._start()
        return count

    def close(self) -> None:
        self._stop()
        for task in self.pending:
            task.forget()
        self._host.workers.remove(self)
        if self._host.checker:
            self._host.checker.retire(self.actor)

    def describe(self) -> tuple[str, int]:
        """What holds a worker that cannot go on, and the line that queued it."""
        task = self.pending[0]
        if task.gate:
            return task.gate.describe(task), task.site
        if not (record := task.awaits):
            return f"has yet to finish {task.name!r}", task.site
        fate = ", which an abort discarded" * record.discarded
        at = self._host.sites.table[record.site].brief
        return f"waits for the record at {at} on {record.actor.name!r}{fate}", task.site

    def _work(self) -> Steps[None]:
        """A plain generator, since an `await` would make another for each suspension."""
        host, pending, hardware = self._host, self.pending, self.hardware
        clock, recorder, chance, checker = host.clock, host.recorder, host.chance, host.checker
        previous: tuple[int, ...] = ()
        while True:
            cause, after = "stream order", previous
            if not pending:
                yield self._wake.append
                cause, after = "host", (pending[0].call,)
            task, cores = pending[0], None
            start = ready = clock.now
            follows: Sequence[Task] = ()
            if task.awaits or task.gate or hardware.stopped_by:
                follows = yield from self._hold(task).__await__()
                after = tuple([each.id if each.done else each.call for each in follows]) or after
                cause = "event" if clock.now > ready else cause
            cost = task.cost
            if cost.resource:
                units, asked = hardware.units(cost), clock.now
                cores = units.take(cost.units) or (
                    yield from units.acquire(task, self.priority, cost.units)
                )
                if (start := clock.now) > asked:
                    cause = "cores" if cost.resource in CORES else "copy engine"
                    after = (units.released_by,)
            beside = None
            try:
                if task.gate:
                    if cost.vector_units:
                        beside = yield from hardware.vector.acquire(
                            task, self.priority, cost.vector_units
                        )
                        start = clock.now
                    if task.watch:
                        task.watch.before(task)
                    task.gate.start(task)
                    cost = task.cost
                if chance and task.kind != "collective":  # whose ranks must agree on a time
                    cost = replace(cost, ns=chance.latency(cost.ns))
                if cost.memory_bytes and cost.ns:
                    yield from hardware.bandwidth.use(cost)
                elif cost.ns:
                    yield cost.ns
            except GeneratorExit:  # so that the trace does not run it to its end in a what-if
                cost = replace(cost, ns=clock.now - start, memory_bytes=0, basis="given")
                raise
            finally:  # an abort too gives the cores back, and leaves the span so far
                if cores:
                    units.release(task, cores)
                    if beside:
                        hardware.vector.release(task, beside)
                task.end_ns = end = clock.now
                if recorder.on:
                    previous = (task.id,)
                    span = Span(
                        task.id, task.name, task.kind, self._lane, start, end, task.site,
                        self._stream, task.queued_ns, ready, cause, after, task.call, cost,
                        task.detail,
                    )  # fmt: skip
                    recorder.spans.append(span)
            if cores and recorder.on and (recorder.pipes or task.marks):
                recorder.add_pipes(span, task, {"cube": cores, "vector": beside or cores})
            if checker:
                checker.ran(task, ready, follows)
            if task.watch:
                self._run_watched(task, task.watch)
            elif task.run:
                self._run(task, task.run)
            if task.gate:
                task.gate.leave(task)
            self._retire(pending.popleft())

    async def _hold(self, task: Task) -> Sequence[Task]:
        """Wait for what the task must come after, and give that."""
        if (record := task.awaits) and not record.done:
            await suspend(record.when_done)
        if self.hardware.stopped_by or (record and record.discarded):
            await forever()
        return await task.gate.enter(task) if task.gate else [record] if record else ()

    def _retire(self, task: Task) -> None:
        task.done = True
        if views := task.reads + task.writes:
            self._host.heap.let_go(views, task.end_ns)
        if task.run or task.awaits or task.waiters or task.gate or task.call_of:
            for waiter in task.waiters or ():
                self._host.clock.soon(waiter)
            task.forget()

    def _run_watched(self, task: Task, watch: "Watch") -> None:
        watch.before(task)
        if task.run:
            self._run(task, task.run)
        watch.after(task)
        task.watch = None

    def _run(self, task: Task, run: Action) -> None:
        host = self._host
        outer, host.refusal, host.in_task = host.refusal, _IN_TASK, task
        try:
            host.waking(Wake("device", (task.id,), task.queued_ns, host.clock.now), run)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self._fail(task, error)
        finally:
            host.refusal, host.in_task = outer, None
        if host.checker and task.kind == "callback":
            host.checker.called(task)

    def _fail(self, task: Task, cause: BaseException) -> None:
        site, hardware = self._host.sites.table[task.site], self.hardware
        error = TaskError(
            f"{task.name!r} failed on {self.name!r}: {type(cause).__name__}: {cause}\n"
            f"  queued at {site.brief}  {site.text}",
            Code.CORE_FAULT,
        )
        error.__cause__ = cause
        # The task's own copy has no traceback, which would lead back to it unseen.
        task.failure = TaskError(str(error), error.code)
        self.serves._failures[1:] = [(task, error)]
        if hardware.stops_on_failure and not hardware.stopped_by:
            hardware.stopped_by = error
            self._host.clock.soon(lambda: self._halt(error))

    def _halt(self, error: TaskError) -> None:
        lost = sum(each.abort() for each in self._host.workers if each.hardware is self.hardware)
        error.args = (f"{error}\n  the device has stopped, and {lost} later tasks did not run",)
