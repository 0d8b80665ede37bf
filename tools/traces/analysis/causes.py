"""What each span of a trace had to wait for, as a graph that the other analyses walk."""

import bisect
import functools
from collections import defaultdict
from operator import attrgetter

from msgspec import Struct

from ....scheduler.trace.model import Span
from ....scheduler.trace.trace import Trace, body_of, extent_of, header_of
from .graph import ProfileGraph
from .meetings import Meeting, find_meetings
from .spans import HAND_OVER, THREAD_WAITS, suspends

_HOST_KINDS = ("host", "blocked", "await", "range")


class HostStep(Struct, gc=False):
    """A call or a wait of the host, with the dependencies and delays that explain its times."""

    span: Span
    previous: Span | None
    """The span before this one on the same lane."""
    unseen_wait: tuple[Span, ...] = ()
    """The spans that a thread seems to have waited for before this span, as when it ran a loop."""
    lead_ns: int = 0
    """The time before the span that no span accounts for."""
    after: tuple[Span, ...] = ()
    """The spans that had to end before the step could go on."""
    lag_ns: int = 0
    """The time from the end of `after` until the step could go on.

    If `after` is empty, this time counts from the step's own start.
    """
    due_ns: int | None = None
    """The time at which the step could go on, if that time depends on no span."""
    needs_loop: bool = False
    """Whether the step must then wait for its turn on its event loop."""
    loop_holder: Span | None = None
    """The span that had that event loop just before this step got it."""
    idle_ns: int = 0
    """The time for which the step still waited, although it was ready and the loop was free."""
    last_wait: Span | None = None
    """The latest wait on the same lane, which may be this span itself."""

    @property
    def is_a_join(self) -> bool:
        """Whether the step directly awaits another host task's signal or end.

        Such an await suspends only if the signal or end has not come yet.
        """
        span = self.span
        if span.kind != "await" or span.cause != "task" or span.name == "start" or span.turns:
            return False
        return span.name == HAND_OVER or any(each.lane != span.lane for each in self.after)


class Causes:
    """The dependencies between the spans of a trace. A "task" here is a task of a device."""

    def __init__(self, trace: Trace) -> None:
        spans = body_of(trace).spans
        self.trace = trace
        self.imported = bool(header_of(trace).source)
        """Whether the trace comes from a real profiler."""
        self.spans = {span.id: span for span in spans}
        self.tasks = defaultdict[int, list[Span]](list)
        """The tasks of each lane, in the order they ran."""
        self.previous_task: dict[int, Span] = {}
        """For the id of a task, the task before it on its lane."""
        tasks = [span for span in spans if span.cost]
        for span in sorted(tasks, key=attrgetter("start_ns", "end_ns", "id")):
            if not self.is_part(span):
                if earlier := self.tasks[span.lane]:
                    self.previous_task[span.id] = earlier[-1]
                earlier.append(span)
        self.steps: dict[int, HostStep] = {}
        """The host's calls and waits by id, in the order they ended."""
        self.strands = defaultdict[int, list[HostStep]](list)
        """The steps of each lane of the host."""
        self.queue_wait_of_call: dict[int, Span] = {}
        """For the id of a call, its last wait for room in a full queue."""
        self.call_of_queue_wait: dict[int, int] = {}
        """For the id of each wait for room in a full queue, the id of the call."""
        wake_ns = trace.chip.get("wake_ns")
        self._wake_ns = wake_ns if isinstance(wake_ns, int) else 0
        self._first_ns = extent_of(trace)[0]
        self._loop_ends: list[Span] = []
        """The last span of each event loop, in the order they ended."""
        if self.imported:
            self._find_profiled_steps([span for span in spans if span.kind in ("host", "blocked")])
        else:
            self._find_steps([span for span in spans if span.kind in _HOST_KINDS])

    @functools.cached_property
    def graph(self) -> ProfileGraph:
        """The dependencies of an imported profile, with their delays."""
        return ProfileGraph(self)

    @functools.cached_property
    def meetings(self) -> list[Meeting]:
        tasks = (task for own in self.tasks.values() for task in own)
        return find_meetings(self.trace, (task for task in tasks if task.kind == "collective"))

    @functools.cached_property
    def is_torch(self) -> bool:
        """Whether the program was written in torch, so that fixes should use torch's terms."""
        return any(span.name.startswith("aten::") for span in self.spans.values())

    def launch_of(self, task: Span) -> Span | None:
        """Return the host's call that queued a task."""
        step = self.steps.get(task.parent or 0)
        return step.span if step else None

    @functools.cached_property
    def from_task_queues(self) -> dict[tuple[int | None, int | None], Span]:
        """The tasks that a host's task queue launched, by their device and the launch's end."""
        return {
            (self.trace.lanes[lane].device, task.queued_ns): task
            for lane, tasks in self.tasks.items()
            for task in tasks
            if task.launch_ns
        }

    def call_before_task_queue(self, task: Span, start_ns: int) -> Span | None:
        """If a task's work began as it left a task queue, return the call that made that busy."""
        if not (task.cost and self.from_task_queues):
            return None
        released = (each for each in (task, *self.peers_of(task)) if each.queued_ns == start_ns)
        return next(filter(None, map(self._first_call_in_task_queue, released)), None)

    def _first_call_in_task_queue(self, task: Span) -> Span | None:
        """Go back from launch to launch, to the one that began as soon as its call had ended."""
        device, at = self.trace.lanes[task.lane].device, task.queued_ns
        call = None
        while at and (launched := self.from_task_queues.get((device, at))):
            call, at = self.launch_of(launched), at - launched.launch_ns
            if call and call.end_ns >= at:
                break
        return call

    def awaited_by(self, task: Span) -> list[Span]:
        """Return the work of its own rank's other streams that a task needed."""
        after = [self.spans[id] for id in task.after if id in self.spans]
        if not self.imported:
            return [each for each in after if each.kind == "record" and task.kind == "wait"]
        lanes = self.trace.lanes
        return [
            each
            for each in after
            if each.cost and each.lane != task.lane
            and lanes[each.lane].device == lanes[task.lane].device
        ]  # fmt: skip

    def peers_of(self, collective: Span) -> list[Span]:
        """Return the spans of the same collective on the other ranks."""
        return [each for each in self._meeting_of.get(collective.id, ()) if each is not collective]

    @functools.cached_property
    def _meeting_of(self) -> dict[int, Meeting]:
        return {span.id: members for members in self.meetings for span in members}

    def work_start_ns(self, span: Span) -> int:
        """Return when a span began to work.

        A collective's span begins earlier: like the vendor's, it includes the wait for other ranks.
        """
        if span.kind == "collective" and span.cost:
            return max(span.end_ns - span.cost.ns, span.start_ns)
        return span.start_ns

    def is_part(self, task: Span) -> bool:
        """Tell whether a task is a part of a profiled collective, which stands for it."""
        whole = self.spans.get(task.parent or 0) if task.kind in ("step", "wait", "copy") else None
        return bool(whole and whole.kind == "collective")

    def _find_profiled_steps(self, calls: list[Span]) -> None:
        for span in sorted(calls, key=attrgetter("end_ns", "id")):
            strand = self.strands[span.lane]
            self.steps[span.id] = step = HostStep(span, strand[-1].span if strand else None)
            if span.after:
                step.after = tuple([self.spans[id] for id in span.after if id in self.spans])
            strand.append(step)

    def _find_steps(self, host_spans: list[Span]) -> None:
        span_before_range: dict[int, Span | None] = {}
        ended: list[Span] = []
        lanes = self.trace.lanes
        host_spans.sort(key=attrgetter("end_ns", "id"))
        on_loops = (
            span for span in host_spans if span.kind != "range" and lanes[span.lane].on_loop
        )
        last_spans = {lanes[span.lane].loop: span for span in on_loops}
        self._loop_ends = sorted(last_spans.values(), key=attrgetter("end_ns"))
        loop_holders: dict[int, Span] = {}
        for span in host_spans:
            strand = self.strands[span.lane]
            step = HostStep(span, strand[-1].span if strand else None)
            if span.kind == "range":
                # A range can be what woke another host task, but it takes no time itself.
                span_before_range[span.id] = step.previous
                continue
            after = (span_before_range.get(id, self.spans.get(id)) for id in span.after)
            step.after = tuple([each for each in after if each])
            if span.kind != "host" and (span.name != HAND_OVER or span.duration_ns):
                step.last_wait = span
            elif strand:
                step.last_wait = strand[-1].last_wait
            if (lane := lanes[span.lane]).on_loop:
                loop_holder = loop_holders.get(lane.loop)
                if suspends(span) or not loop_holder or loop_holder.lane != span.lane:
                    step.needs_loop = True
                    step.loop_holder = loop_holder
                loop_holders[lane.loop] = span
            if span.cause == "queue full":
                calls = (each.span for each in reversed(strand) if each.span.kind == "host")
                call = next(calls, span)
                self.queue_wait_of_call[call.id] = span
                self.call_of_queue_wait[span.id] = call.id
            self._fit_delays(step, ended)
            self.steps[span.id] = step
            strand.append(step)
            ended.append(span)

    def _fit_delays(self, step: HostStep, ended: list[Span]) -> None:
        """Set the step's delays so that scheduling it again gives the times that were recorded."""
        span = step.span
        is_wait = span.kind != "host"
        free_ns = step.previous.end_ns if step.previous else self._first_ns
        resumed_ns = span.end_ns if is_wait else span.start_ns
        ready_ns = span.ready_ns if is_wait and span.ready_ns is not None else resumed_ns
        if any(each.end_ns > ready_ns for each in step.after):  # the wait timed out
            step.after = ()
        self._find_unrecorded_causes(step, ended, free_ns, ready_ns)
        if step.unseen_wait:
            free_ns = step.unseen_wait[-1].end_ns
        if step.needs_loop and (not is_wait or span.name == "join"):
            # The host task lost the loop in polls that left no span.
            ready_ns = free_ns
        elif step.needs_loop and span.name == HAND_OVER:
            pass  # Any time before the span went to such polls too.
        elif (is_wait and step.previous) or step.unseen_wait or not step.after:
            step.lead_ns = max(span.start_ns - free_ns, 0)
        if step.after:
            step.lag_ns = max(ready_ns - max(each.end_ns for each in step.after), 0)
            keeps_lag = span.name in ("start", HAND_OVER) or span.cause == "timer"
            if is_wait and ready_ns <= span.start_ns and not keeps_lag:
                # The awaited spans had already ended when the wait began.
                step.lag_ns = min(step.lag_ns, self._wake_ns if span.cause == "device" else 0)
        elif _ends_at_a_fixed_time(span):
            step.due_ns = ready_ns
        elif is_wait:
            step.lag_ns = max(ready_ns - span.start_ns, 0)
        if step.needs_loop:
            loop_free_ns = step.loop_holder.end_ns if step.loop_holder else 0
            step.idle_ns = max(resumed_ns - max(ready_ns, free_ns + step.lead_ns, loop_free_ns), 0)

    def _find_unrecorded_causes(
        self, step: HostStep, ended: list[Span], free_ns: int, ready_ns: int
    ) -> None:
        """Guess from the times what the step waited for, where the trace does not say."""
        span = step.span
        on_loop = self.trace.lanes[span.lane].on_loop

        def latest_before(ns: int) -> tuple[Span, ...]:
            at = bisect.bisect_right(ended, ns, key=attrgetter("end_ns"))
            return self._ended_loops(span, ns, ns) or tuple(ended[max(at - 1, 0) : at])

        is_hand_over = span.name == HAND_OVER
        if (is_hand_over or span.name in THREAD_WAITS) and not on_loop and span.start_ns > free_ns:
            step.unseen_wait = latest_before(span.start_ns)
        if span.cause == "outside" or (span.kind == "host" and not on_loop and ready_ns != free_ns):
            step.after = latest_before(ready_ns)
        elif span.cause == "task":
            known_ns = [each.end_ns for each in step.after]
            if ready_ns <= max(known_ns if is_hand_over else [free_ns, *known_ns], default=0):
                return
            if self._ended_loops(span, ready_ns, ready_ns):
                # The giver is a thread that had been running a loop. A join of one rank also
                # stands for the joins of those that ended sooner, which leave no span.
                step.after = self._ended_loops(span, min(span.start_ns, ready_ns), ready_ns)
            elif span.name == "start" and not on_loop:
                if (span.queued_ns or 0) < ready_ns:  # The job waited for a thread of its pool.
                    step.after += latest_before(ready_ns)
            elif span.name == "start" or (
                on_loop and not is_hand_over and any(map(self._is_on_a_loop, step.after))
            ):
                step.after = latest_before(ready_ns)

    def _is_on_a_loop(self, span: Span) -> bool:
        return self.trace.lanes[span.lane].on_loop

    def _ended_loops(self, waiter: Span, from_ns: int, to_ns: int) -> tuple[Span, ...]:
        """Return the last span of each other event loop that ended in an interval."""
        lanes = self.trace.lanes
        own_loop = lanes[waiter.lane].loop if self._is_on_a_loop(waiter) else None
        first = bisect.bisect_left(self._loop_ends, from_ns, key=attrgetter("end_ns"))
        end = bisect.bisect_right(self._loop_ends, to_ns, key=attrgetter("end_ns"))
        last_spans = self._loop_ends[first:end]
        return tuple(
            each
            for each in last_spans
            if each.id in self.steps and lanes[each.lane].loop != own_loop
        )


def _ends_at_a_fixed_time(span: Span) -> bool:
    """Tell whether a wait that names no span was ended by something which began without it.

    That is a timer which was set earlier, or a thread which has made no call.
    """
    if span.cause == "timer":
        return span.queued_ns is not None and span.queued_ns < span.start_ns
    return span.cause == "task" and span.name != "start"
