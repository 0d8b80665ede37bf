"""What each span of a trace had to wait for, as a graph that the other analyses walk."""

import bisect
from collections import defaultdict
from operator import attrgetter

from msgspec import Struct

from ....scheduler.trace.model import Span
from ....scheduler.trace.trace import Trace

_ON_HOST = ("host", "blocked", "await")


class Step(Struct, gc=False):
    """A span of the host, and the rule by which it came when it did."""

    span: Span
    previous: Span | None
    """On its lane."""
    lead_ns: int = 0
    """Time before it that no span accounts for."""
    after: tuple[Span, ...] = ()
    lag_ns: int = 0
    """From the end of those, or from its own start if there are none, until it could go on."""
    yields: bool = False
    """Whether it then needs the event loop."""
    holder: Span | None = None
    """What had the loop before it."""
    idle_ns: int = 0
    hold: Span | None = None
    """The latest wait on its lane."""

    @property
    def is_a_join(self) -> bool:
        """An await of another task's signal or end suspends only if that has not yet come."""
        span = self.span
        direct = span.cause == "task" and span.name != "start" and not span.turns
        return direct and any(each.lane != span.lane for each in self.after)


class Causes:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.imported = trace, bool(trace._header.source)
        self.spans = {span.id: span for span in trace._body.spans}
        self.tasks = defaultdict[int, list[Span]](list)
        """By lane, in the order they ran."""
        self.before: dict[int, Span] = {}
        """For a task, the one before it on its lane."""
        for span in sorted(trace._body.spans, key=attrgetter("start_ns", "end_ns", "id")):
            if span.cost:
                if lane := self.tasks[span.lane]:
                    self.before[span.id] = lane[-1]
                lane.append(span)
        self.steps: dict[int, Step] = {}
        self.strands = defaultdict[int, list[Step]](list)
        self.stalled: dict[int, Span] = {}
        """For a call, its last wait for room in a full queue."""
        self.stalling: dict[int, int] = {}
        """For each such wait, the id of the call."""
        self._wake_ns = ns if isinstance(ns := trace.chip.get("wake_ns"), int) else 0
        self._find_steps()

    def launch_of(self, task: Span) -> Span | None:
        """The host's span whose end let the task start. A profiler's two clocks can disagree."""
        step = self.steps.get(task.parent or 0)
        if step and step.span.end_ns > task.start_ns:
            strand = self.strands[step.span.lane]
            at = bisect.bisect_right(strand, task.start_ns, key=lambda each: each.span.end_ns)
            step = strand[at - 1] if at else None
        return step.span if step else None

    def awaited_by(self, task: Span) -> list[Span]:
        """What a task needed from other streams: a wait's record, or a collective's other ranks."""
        named = [self.spans[id] for id in task.after if id in self.spans]
        if self.imported:
            return [each for each in named if each.cost and each.lane != task.lane]
        if task.kind == "wait":
            return [each for each in named if each.kind == "record"]
        return [e for e in named if e.kind == task.kind == "collective" and e.lane != task.lane]

    def works_from(self, span: Span) -> int:
        """A collective's span includes its wait for the other ranks, as the vendor's does."""
        meets = span.kind == "collective" and not self.imported
        return (
            max(span.end_ns - span.cost.ns, span.start_ns) if meets and span.cost else span.start_ns
        )

    def _find_steps(self) -> None:
        spans = [s for s in self.trace._body.spans if s.kind in _ON_HOST or s.kind == "range"]
        stand_ins: dict[int, Span | None] = {}
        done: list[Span] = []
        holder = None
        for span in sorted(spans, key=attrgetter("end_ns", "id")):
            strand = self.strands[span.lane]
            step = Step(span, strand[-1].span if strand else None)
            if span.kind == "range":  # it can be what woke another task, but takes no time itself
                stand_ins[span.id] = step.previous
                continue
            named = (stand_ins.get(id, self.spans.get(id)) for id in span.after)
            step.after = tuple([each for each in named if each])
            step.hold = span if span.kind != "host" else strand[-1].hold if strand else None
            if self.trace.lanes[span.lane].on_loop:
                suspends = span.kind == "await" and span.name != "join"
                step.yields = suspends or not holder or holder.lane != span.lane
                step.holder, holder = holder if step.yields else None, span
            if span.cause == "queue full":
                call = next(
                    (each.span for each in reversed(strand) if each.span.kind == "host"), span
                )
                self.stalled[call.id], self.stalling[span.id] = span, call.id
            self._time(step, done)
            self.steps[span.id] = step
            strand.append(step)
            done.append(span)

    def _time(self, step: Step, done: list[Span]) -> None:
        """Find the delays with which the step's rule gives the times that were recorded."""
        span, waits = step.span, step.span.kind != "host"
        free_ns = step.previous.end_ns if step.previous else self.trace._extent[0]
        goes_on_ns = span.end_ns if waits else span.start_ns
        ready_ns = span.ready_ns if waits and span.ready_ns is not None else goes_on_ns
        if any(each.end_ns > ready_ns for each in step.after):  # it timed out
            step.after = ()
        sudden = not (waits or self.trace.lanes[span.lane].on_loop or ready_ns == free_ns)
        if span.cause == "task":
            sudden = ready_ns > max([free_ns, *(each.end_ns for each in step.after)])
        if (sudden or span.cause == "outside") and not self.imported:
            # Nothing says what woke it, as with a thread, so take it to follow what it came after.
            at = bisect.bisect_right(done, ready_ns, key=attrgetter("end_ns"))
            step.after = tuple(done[max(at - 1, 0) : at])
        if step.yields and (not waits or span.name == "join"):  # after polls that left no span
            ready_ns = free_ns
        elif (waits and step.previous) or not step.after:
            step.lead_ns = max(span.start_ns - free_ns, 0)
        if step.after:
            step.lag_ns = max(ready_ns - max(each.end_ns for each in step.after), 0)
            if waits and ready_ns <= span.start_ns and span.name != "start":  # they had ended
                step.lag_ns = min(step.lag_ns, self._wake_ns * (span.cause == "device"))
        elif waits:
            step.lag_ns = max(ready_ns - span.start_ns, 0)
        if step.yields:
            freed_ns = step.holder.end_ns if step.holder else 0
            step.idle_ns = max(goes_on_ns - max(ready_ns, free_ns + step.lead_ns, freed_ns), 0)
