"""Schedules a simulated trace's work again, on the scheduler that runs simulations.

The tasks run on real workers. Each lane of the host is a coroutine of the same clock, which
replays that lane's spans one by one.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from ....device.chip import Chip, load_chip
from ....device.errors import TraceError
from ....scheduler.comm.links import Links
from ....scheduler.comm.rendezvous import Rendezvous
from ....scheduler.core.clock import END_OF_INSTANT, PHASE, Action, Steps, forever
from ....scheduler.core.scheduler import Scheduler
from ....scheduler.core.task import KERNEL, AfterRecord, Task
from ....scheduler.core.worker import Worker
from ....scheduler.trace.model import Span
from ....scheduler.trace.recorder import Recorder
from ....scheduler.trace.trace import extent_of
from .causes import Causes, HostStep
from .edits import Edits
from .turns import RecordedTurns, Turns

# As in a real run, the devices finish each instant before the host acts in it. Then host tasks
# are woken, then a call that ends in this instant returns, and last the event loop takes a turn.
_HOST = END_OF_INSTANT + PHASE
_CALL_RETURNS = _HOST + PHASE
_LOOP_TURNS = _CALL_RETURNS + PHASE
_PLACE = 1 << 40
"""Calls of several threads that end in one instant return in the order of their ids. Each id
gets this much room in the phase."""


class Rerun:
    """One run of a what-if.

    With `in_order`, the host's tasks take their turns in the recorded order, and not in the order
    in which they become ready.
    """

    def __init__(self, causes: Causes, edits: Edits, in_order: bool) -> None:
        self._causes = causes
        self._edits = edits
        self._in_order = in_order
        scheduler = Scheduler(_chip(causes), Recorder(on=True, pipes=False))
        scheduler.recorder.next_id = itertools.count(max(causes.spans, default=0) + 1).__next__
        self._clock = scheduler.clock
        self._clock.now = extent_of(causes.trace)[0]
        self._links = Links()
        self._has_rings = "server_cards" not in causes.trace.chip
        """In a trace of the first release, each device sends over a single link."""
        self._workers = {
            lane: Worker(scheduler, causes.trace.lanes[lane]) for lane in sorted(causes.tasks)
        }
        # Every span gets a task. For a span of the host, the task only marks the span's end.
        device_spans = list(itertools.chain(*causes.tasks.values()))
        self._tasks = {id: Task("", KERNEL) for id in causes.steps}
        self._tasks |= {span.id: Task(span.name, KERNEL) for span in device_spans}
        self._launched_by = defaultdict[int | None, list[Span]](list)
        turns = defaultdict[int, list[int]](list)
        for id, step in causes.steps.items():
            if step.needs_loop:
                turns[causes.trace.lanes[step.span.lane].loop].append(id)
        loops = {
            loop: RecordedTurns(iter(ids)) if in_order else Turns() for loop, ids in turns.items()
        }
        self.times: dict[int, tuple[int, int, int]] = {}
        """For each span of the host: its start, when it was ready to go on, and its end."""
        self.given_ns: dict[int, int] = {}
        """For each wait of the host: when the thing that it waits for was there."""
        self.stalls: list[tuple[Span, int, int, Task]] = []
        """For each wait for a full queue: the call, the start, the end, and the blocking task."""
        try:
            for span in device_spans:
                self._prepare(span)
            self._enqueue(self._launched_by.pop(None, []), call_id=0)
            for number, strand in causes.strands.items():
                lane = causes.trace.lanes[number]
                loop = loops.get(lane.loop) if lane.on_loop else None
                self._clock.start(self._replay(strand, loop or Turns()), _HOST)
            self._clock.run_while(lambda: True)
        finally:
            for worker in self._workers.values():
                worker.close()
        self.ids = {task.id: id for id, task in self._tasks.items() if task.id}
        """Maps the id of each task in this run to its id in the trace."""
        self.spans = {self.ids[span.id]: span for span in scheduler.recorder.spans}
        """The spans that the workers recorded, by their ids in the trace. Their kinds are unset."""
        self.finished = len(self.spans) + len(self.times) == len(self._tasks)

    @property
    def duration_ns(self) -> int:
        device_ends = (span.end_ns for span in self.spans.values())
        host_ends = (end for _, _, end in self.times.values())
        return max((*device_ends, *host_ends), default=0) - self._causes.trace.start_ns

    def times_of(self, id: int) -> tuple[int, int]:
        start, _, end = self.times[id]
        return start, end

    def _prepare(self, span: Span) -> None:
        """Give a span's task its cost and its dependency, and note which call launches it."""
        causes, task = self._causes, self._tasks[span.id]
        assert span.cost
        task.cost = self._edits.costs.get(span.id, span.cost)
        task.launch_ns = round(span.launch_ns * self._edits.launch_factor)
        self._launched_by[span.parent if span.parent in causes.steps else None].append(span)
        if span.kind == "wait" and span.id not in self._edits.dropped:
            for record in causes.awaited_by(span)[:1]:
                task.dependency = AfterRecord(self._tasks[record.id])
        elif span.kind == "collective" and not task.dependency:
            members = [span, *causes.peers_of(span)]
            rendezvous = Rendezvous(self._clock, len(members), self._links, self._phase_of(span))
            for each in members:
                self._tasks[each.id].dependency = rendezvous
        if span.kind == "collective" and span.name != "recv" and self._has_rings:
            task.cost = msgspec.structs.replace(task.cost, links=1)

    def _phase_of(self, collective: Span) -> int:
        """Return the phase of the instant in which a collective asks for its links.

        If several ask in one instant, a seed decides which is first. A what-if has no seed, so it
        keeps the order in which they got their links in the trace.
        """
        if not self._causes.trace.seed:
            return 0
        return (self._causes.work_start_ns(collective) + 1) * _PLACE

    def _enqueue(self, spans: Iterable[Span], call_id: int) -> None:
        for span in spans:
            self._workers[span.lane].enqueue(self._tasks[span.id], call_id)

    def _replay(self, strand: list[HostStep], loop: Turns) -> Steps[None]:
        """Replay the spans of one lane of the host. A thread's lane never asks for its `loop`."""
        clock, edits = self._clock, self._edits
        holds_loop = False
        yield 0
        for step in strand:
            span = step.span
            is_dropped = span.id in edits.dropped
            after = [] if is_dropped else [self._tasks[each.id] for each in step.after]
            suspends = step.needs_loop
            if holds_loop and step.is_a_join and not self._in_order:
                suspends = not all(task.done for task in after) or (
                    not is_dropped and _given_ns(step, after, clock.now) > clock.now
                )
            if suspends and holds_loop:
                self._release(loop)
                yield 0  # The tasks that this one has made ready ask for the loop first.
            for each in step.unseen_wait:
                if not self._tasks[each.id].done:
                    yield from _woken_by(self._tasks[each.id].when_done)
            if step.lead_ns:
                yield step.lead_ns
            start = clock.now
            if span.cause != "queue full" and not is_dropped:
                for task in after:
                    if not task.done:
                        yield from _woken_by(task.when_done)
                self.given_ns[span.id] = given_ns = _given_ns(step, after, start)
                if given_ns > clock.now:
                    yield given_ns - clock.now
            ready = clock.now
            if suspends:
                yield from _woken_by(functools.partial(self._ask_for, loop, span, ready > start))
                holds_loop = True
                yield step.idle_ns
            if span.kind == "host":
                start = clock.now
                clock.soon(loop.deliver_completions, _HOST)
                end = start + edits.host_ns.get(span.id, span.duration_ns)
                phase = _CALL_RETURNS + span.id % _PLACE * _PLACE
                yield from _woken_by(functools.partial(clock.at, end, phase=phase))
            self.times[span.id] = ready if span.name == "start" else start, ready, clock.now
            if span.id in self._launched_by:
                yield from self._launch(span)
            self._end(self._tasks[span.id], self.times[span.id][2])
        if holds_loop:
            self._release(loop)
        yield from forever()

    def _launch(self, call: Span) -> Steps[None]:
        """Queue the tasks of a host call. Those of a graph's replay take one entry together."""
        spans = sorted(self._launched_by[call.id], key=lambda span: span.id)
        is_replay = any(self._causes.trace.sites[span.site].replayed_at for span in spans)
        for entry in [spans] if is_replay else [[span] for span in spans]:
            yield from self._add_entry(call, entry)

    def _add_entry(self, call: Span, spans: list[Span]) -> Steps[None]:
        worker, clock = self._workers[spans[0].lane], self._clock
        while blocker := worker.blocker_if_full():
            start = clock.now
            yield from _woken_by(blocker.when_done)
            if clock.now > start:
                self.stalls.append((call, start, clock.now, blocker))
        queued_before = len(worker.pending)
        self._enqueue(spans, call.id)
        if len(spans) > 1:
            worker.count_as_one_entry(len(worker.pending) - queued_before)

    def _end(self, task: Task, end_ns: int) -> None:
        task.done = True
        task.end_ns = end_ns
        for waiter in task.waiters or ():
            waiter()
        task.forget()

    def _ask_for(self, loop: Turns, span: Span, waited: bool, resume: Action) -> None:
        loop.ask(span, resume, waited)
        self._clock.soon(loop.grant, _LOOP_TURNS)

    def _release(self, loop: Turns) -> None:
        loop.is_free = True
        self._clock.soon(loop.grant, _LOOP_TURNS)


def _given_ns(step: HostStep, after: list[Task], start_ns: int) -> int:
    """Return when a step that starts at `start_ns` can go on, once all of `after` have ended."""
    if step.due_ns is not None:
        return step.due_ns
    return (max(task.end_ns for task in after) if after else start_ns) + step.lag_ns


def _woken_by(subscribe: Callable[[Action], object]) -> Steps[None]:
    """Suspend a lane of the host. Once it is woken, it goes on in the host's phase."""
    yield subscribe
    yield 0


def _chip(causes: Causes) -> Chip:
    """Return the trace's chip. A constant that an older trace lacks takes the 910B2's value."""
    fields: dict[str, Any] = msgspec.to_builtins(load_chip("base/910B2"))
    try:
        return msgspec.convert(fields | causes.trace.chip, Chip)
    except msgspec.ValidationError as error:
        raise TraceError(f"the trace's chip profile is damaged: {error}") from None
