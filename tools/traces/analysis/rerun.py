"""Schedules a trace's work again: tasks on the real workers, and the host step by step."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Any

import msgspec

from ....device.chip import Chip, load_chip
from ....device.cost import Cost
from ....device.errors import TraceError
from ....scheduler.comm.collectives import start_together
from ....scheduler.core.clock import Action, suspend
from ....scheduler.core.resources import Hardware
from ....scheduler.core.task import Gate, Task
from ....scheduler.core.worker import Worker
from ....scheduler.host.runtime import Host
from ....scheduler.trace.model import Span
from ....scheduler.trace.recorder import Recorder
from ....scheduler.trace.trace import extent_of
from .causes import Causes, HostStep
from .turns import RecordedTurns, Turns

_Process = Generator[int | Callable[[Action], object], None, None]
_AT_CALL_END, _AT_LAST = 1, 2
"""Within an instant: wake-ups come during a call, and the loop turns when all else is done."""


@dataclass
class Edits:
    """By the id of a span."""

    costs: dict[int, Cost] = field(default_factory=dict)
    host_ns: dict[int, int] = field(default_factory=dict)
    dropped: set[int] = field(default_factory=set)
    """Waits, on a stream or of the host, that no longer wait."""
    lead_scale: float = 1
    """For the host's time between the calls that a profiler saw."""


class _Follows(Gate):
    def __init__(self, after: Sequence[Task] = (), lag_ns: int = 0) -> None:
        self._after, self._lag_ns = after, lag_ns

    async def enter(self, task: Task) -> Sequence[Task]:
        for each in self._after:
            if not each.done:
                await suspend(each.when_done)
        if self._lag_ns:
            await suspend(self._lag_ns)
        return ()


class _Meets(Gate):
    def __init__(self, host: Host, ranks: int, links: list[Hardware]) -> None:
        self._clock, self._ranks, self._links = host.clock, ranks, links
        self._arrived: dict[Task, Action] = {}

    async def enter(self, task: Task) -> Sequence[Task]:
        def arrive(resume: Action) -> None:
            self._arrived[task] = resume
            if len(self._arrived) == self._ranks:
                start_together(self._clock, self._links, self._arrived, self._arrived.values())

        await suspend(arrive)
        return [Task("", "", call=other.id) for other in self._arrived if other is not task]


class Rerun:
    """With `in_order`, host tasks take their turns as recorded, whichever is ready first."""

    def __init__(self, causes: Causes, edits: Edits, in_order: bool) -> None:
        self._causes, self._edits, self._in_order = causes, edits, in_order
        self._host = host = Host(_chip(causes), 1, 0, False, Recorder(True, False))
        host.recorder.next_id = itertools.count(max(causes.spans, default=0) + 1).__next__
        self._clock, lanes = host.clock, causes.trace.lanes
        self._clock.now = extent_of(causes.trace)[0]
        self._hardware = defaultdict[int | None, Hardware](lambda: Hardware(host.clock, host.chip))
        self._workers = {
            lane: Worker(host, self._hardware[lanes[lane].device], lanes[lane])
            for lane in sorted(causes.tasks)
        }
        # A span of the host has a task too, which stands for its end.
        self._tasks = {id: Task("", "") for id in causes.steps}
        self._tasks |= {s.id: Task(s.name, s.kind) for lane in causes.tasks.values() for s in lane}
        self._launched = defaultdict[int | None, list[Span]](list)
        self._due: list[tuple[int, int, int, Action]] = []
        self._order = itertools.count().__next__
        turns = (id for id, step in causes.steps.items() if step.needs_loop)
        self._loop = RecordedTurns(turns) if in_order else Turns()
        self.times: dict[int, tuple[int, int, int]] = {}
        """For each span of the host: its start, when it was ready to go on, and its end."""
        self.stalls: list[tuple[Span, int, int, Task]] = []
        """For each wait for a full queue: the call, the start, the end, and the task in the way."""
        try:
            self._run()
        finally:
            for worker in self._workers.values():
                worker.close()
        self.ids = {task.id: id for id, task in self._tasks.items() if task.id}
        self.spans = {self.ids[span.id]: span for span in host.recorder.spans}
        """What the workers recorded, by the id that it had in the trace."""
        self.finished = len(self.spans) + len(self.times) == len(self._tasks)

    @property
    def duration_ns(self) -> int:
        if self._causes.imported:
            start = min((span.start_ns for span in self.spans.values()), default=0)
            return max((span.end_ns for span in self.spans.values()), default=0) - start
        ends = itertools.chain(
            (s.end_ns for s in self.spans.values()), (t[2] for t in self.times.values())
        )
        return max(ends, default=0) - self._causes.trace.start_ns

    def _run(self) -> None:
        """As in a real run, the devices finish each instant before the host acts in it."""
        clock, due, causes = self._clock, self._due, self._causes
        for span in itertools.chain(*causes.tasks.values()):
            self._prepare(span)
        self._submit(self._launched.pop(None, []))
        for strand in causes.strands.values():
            self._start(self._play(strand))
        while due or clock.next_ns is not None:
            if due and (clock.next_ns is None or due[0][0] < clock.next_ns):
                clock.now, _, _, action = heappop(due)
                action()
            else:
                clock.step()

    def _prepare(self, span: Span) -> None:
        causes, task = self._causes, self._tasks[span.id]
        assert span.cost
        task.cost = self._edits.costs.get(span.id, span.cost)
        awaited = causes.awaited_by(span)
        self._launched[
            None if causes.imported or span.parent not in causes.steps else span.parent
        ].append(span)
        if causes.imported:  # whatever delay its known causes leave over is kept
            launch, before = causes.launch_of(span), causes.previous_task.get(span.id)
            known = [each.end_ns for each in (*awaited, launch, before) if each]
            lag_ns = span.end_ns - span.cost.ns - max(known, default=extent_of(causes.trace)[0])
            needs = [launch] if span.id in self._edits.dropped else [launch, *awaited]
            task.gate = _Follows([self._tasks[each.id] for each in needs if each], max(lag_ns, 0))
        elif span.kind == "wait" and awaited and span.id not in self._edits.dropped:
            task.awaits = self._tasks[awaited[0].id]
        elif span.kind == "collective" and not task.gate:
            ranks = [span, *awaited]
            senders = [each for each in ranks if each.name != "recv"]
            links = [self._workers[each.lane].hardware for each in senders]
            meeting = _Meets(self._host, len(ranks), links)
            for each in ranks:
                self._tasks[each.id].gate = meeting
        elif task.cost.vector_units:
            task.gate = _Follows()

    def _submit(self, spans: Iterable[Span]) -> None:
        for span in spans:
            self._workers[span.lane].submit(self._tasks[span.id], replayed=True)

    def _play(self, strand: list[HostStep]) -> _Process:
        clock, edits, has_loop = self._clock, self._edits, False
        for step in strand:
            span, dropped = step.span, step.span.id in edits.dropped
            after = [] if dropped else [self._tasks[each.id] for each in step.after]
            yields = step.needs_loop
            if has_loop and step.is_a_join and not self._in_order:
                yields = not all(task.done for task in after)
            if yields and has_loop:
                self._release_loop()
                yield 0  # what it has made ready comes first
            if step.lead_ns:
                yield round(step.lead_ns * edits.lead_scale)
            start = clock.now
            if span.cause != "queue full" and not dropped:
                for task in after:
                    if not task.done:
                        yield task.when_done
                since = max(task.end_ns for task in after) if after else start
                if since + step.lag_ns > clock.now:
                    yield since + step.lag_ns - clock.now
            ready = clock.now
            if yields:
                yield functools.partial(self._ask_for_loop, step, ready > start)
                has_loop = True
                yield step.idle_ns
            if span.kind == "host":
                start = clock.now
                self._at(0, self._loop.deliver_completions)
                ns = edits.host_ns.get(span.id, span.duration_ns)
                yield functools.partial(self._at, ns, rank=_AT_CALL_END)
            self.times[span.id] = ready if span.name == "start" else start, ready, clock.now
            if span.id in self._launched:
                yield from self._launch(span)
            self._end(self._tasks[span.id], self.times[span.id][2])
        if has_loop:
            self._release_loop()

    def _launch(self, call: Span) -> _Process:
        spans = sorted(self._launched[call.id], key=lambda span: span.id)
        worker, clock = self._workers[spans[0].lane], self._clock
        while oldest := worker._in_the_way():
            start = clock.now
            yield oldest.when_done
            self.stalls += [(call, start, clock.now, oldest)] * (clock.now > start)
        self._host.call_id, queued = call.id, len(worker.pending)
        self._submit(spans)
        if len(spans) > 1:
            worker.count_as_one(len(worker.pending) - queued)

    def _end(self, task: Task, end_ns: int) -> None:
        task.done, task.end_ns = True, end_ns
        for waiter in task.waiters or ():
            waiter()
        task.forget()

    def _ask_for_loop(self, step: HostStep, waited: bool, resume: Action) -> None:
        self._loop.ask(step.span, resume, waited)
        self._at(0, self._loop.grant, _AT_LAST)

    def _release_loop(self) -> None:
        self._loop.is_free = True
        self._at(0, self._loop.grant, _AT_LAST)

    def _at(self, delay_ns: int, action: Action, rank: int = 0) -> None:
        heappush(self._due, (self._clock.now + delay_ns, rank, self._order(), action))

    def _start(self, process: _Process) -> None:
        def resume() -> None:
            if isinstance(until := next(process, None), int):
                self._at(until, resume)
            elif until:
                until(lambda: self._at(0, resume))

        self._at(0, resume)


def _chip(causes: Causes) -> Chip:
    """Only its resources matter, and a profiler's tasks ask for none."""
    fields: dict[str, Any] = msgspec.to_builtins(load_chip("base/910B2"))
    try:
        return msgspec.convert(fields | ({} if causes.imported else causes.trace.chip), Chip)
    except msgspec.ValidationError as error:
        raise TraceError(f"the trace's chip profile is damaged: {error}") from None
