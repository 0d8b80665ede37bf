"""The device side of a stream: a coroutine that runs its tasks in order."""

from collections import deque

from ..device.cost import CORES, Resource, resources
from ..device.errors import Code, TaskError
from .check.findings import allowed
from .check.order import HOST, Actor
from .clock import Action, suspend
from .host import Host, Wake
from .resources import Bandwidth, Units
from .task import Task
from .trace.model import Lane, Span

_IN_TASK = "a stream callback or a task's `run` function must not call the runtime"


class Hardware:
    """What the workers of one device compete for."""

    def __init__(self, host: Host) -> None:
        counts = resources(host.chip).items()
        self.units: dict[Resource, Units] = {name: Units(host.clock, n) for name, n in counts}
        self.bandwidth = Bandwidth(host.clock, host.chip.memory_gb_s)


class Worker:
    def __init__(self, host: Host, hardware: Hardware, lane: Lane) -> None:
        self._host, self._hardware = host, hardware
        self.name, self._priority = lane.name, lane.priority
        self._depth = host.chip.queue_depth
        self._stream = lane.name if lane.kind == "stream" else None
        self._lane = host.recorder.lane(lane)
        checker = host.checker
        self.actor = checker.new_actor(lane) if checker else Actor(HOST, lane.kind, lane.name, None)
        host.workers.append(self)
        self.pending: deque[Task] = deque()
        self.last: Task | None = None
        self._failure: TaskError | None = None
        self._wake: list[Action] = []
        self._coroutine = self._work()
        host.clock.start(self._coroutine)

    @property
    def tail(self) -> list[Task]:
        """What must be done for all that has been queued to be."""
        return [self.last] if self.last else []

    def submit(self, task: Task) -> None:
        """Queue a task, as the last step of the host call that made it."""
        host, pending = self._host, self.pending
        if len(pending) >= self._depth:
            oldest = pending[0]
            host.stall("a full queue", lambda: oldest.done, "queue full", (oldest,))
        task.id, task.call, task.site = host.recorder.next_id(), host.call_id, host.site
        task.queued_ns, task.actor = host.clock.now, self.actor
        if checker := host.checker:
            task.known, task.allowed = checker.host_actor.known, allowed.get()
            if task.kind == "copy":
                checker.queued_copy(task)
        for view in task.reads + task.writes:
            view.buffer.users += 1
        pending.append(task)
        self.last = task
        if self._wake:
            host.clock.soon(self._wake.pop())

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def close(self) -> None:
        self._coroutine.close()
        for task in self.pending:
            task.forget()
        self._host.workers.remove(self)
        if self._host.checker:
            self._host.checker.retire(self.actor)

    async def _work(self) -> None:
        host, pending = self._host, self.pending
        clock, recorder, chance, checker = host.clock, host.recorder, host.chance, host.checker
        previous: tuple[int, ...] = ()
        while True:
            cause, after = "stream order", previous
            if not pending:
                await suspend(self._wake.append)
                cause, after = "host", (pending[0].call,)
            task = pending[0]
            cost, cores = task.cost, None
            start = ready = clock.now
            if awaited := task.awaits:
                after = (awaited.id,)
                if not awaited.done:
                    await suspend(awaited.when_done)
                    cause = "event"
            if cost.resource:
                units = self._hardware.units[cost.resource]
                cores = await units.acquire(task, self._priority)
                if (start := clock.now) > ready:
                    cause = "cores" if cost.resource in CORES else "copy engine"
                    after = (units.released_by,)
            ns = chance.latency(cost.ns) if chance else cost.ns
            if cost.memory_bytes and ns:
                await self._hardware.bandwidth.use(cost, ns)
            elif ns:
                await suspend(ns)
            if cores:
                units.release(task, cores)
            task.end_ns = end = clock.now
            if recorder.on:
                previous = (task.id,)
                span = Span(
                    task.id, task.name, task.kind, self._lane, start, end, task.site,
                    self._stream, task.queued_ns, ready, cause, after, task.call, cost,
                )  # fmt: skip
                recorder.spans.append(span)
                if recorder.pipes and task.pipeline and cores:
                    recorder.add_pipes(span, task.pipeline, cores)
            if checker:
                checker.ran(task, ready)
            self._finish(task)

    def _finish(self, task: Task) -> None:
        host = self._host
        if task.run:
            self._run(task, task.run)
        self.pending.popleft()
        task.done = True
        for view in task.reads + task.writes:
            buffer = view.buffer
            buffer.users, buffer.used_ns = buffer.users - 1, task.end_ns
            if not buffer.held and not buffer.users:
                host.heap.take_back(buffer, task.end_ns)
        if task.waiters:
            for waiter in task.waiters:
                host.clock.soon(waiter)
        if task.run or task.awaits or task.waiters:
            task.forget()

    def _run(self, task: Task, run: Action) -> None:
        host = self._host
        outer, host.refusal, host.in_task = host.refusal, _IN_TASK, task
        try:
            host.waking(Wake("device", (task.id,), task.queued_ns, host.clock.now), run)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            site = host.sites.table[task.site]
            self._failure = TaskError(
                f"{task.name!r} failed on {self.name!r}: {type(error).__name__}: {error}\n"
                f"  queued at {site.brief}  {site.text}",
                Code.CORE_FAULT,
            )
            self._failure.__cause__ = error
        finally:
            host.refusal, host.in_task = outer, None
