"""How busy the pipes of the cores were, and which instructions decided a kernel's time."""

from collections import defaultdict
from operator import attrgetter

from msgspec import Struct

from ....device.units import show_time
from ....scheduler.trace.intervals import total_ns, union
from ....scheduler.trace.model import Span
from ....scheduler.trace.trace import Trace, body_of

WORK_OF_PIPE = {
    "s": "scalar instructions",
    "scalarldst": "scalar loads and stores",
    "flowctrl": "scalar flow control",
    "v": "vector arithmetic",
    "m": "matrix multiplication on the cube",
    "mte1": "loads from L1 into the cube's buffers",
    "mte2": "loads from global memory",
    "mte3": "stores to global memory",
    "fix": "stores of the cube's results",
}
_SCALAR_PIPES = ("s", "scalarldst", "flowctrl")
"""The pipes of the scalar unit, which issues the instructions of all the other pipes."""
_ALL_PIPES = "all"
"""The lane on which the vendor's simulator puts a barrier over all the pipes of a core."""
_ROUNDING_NS = 1
"""The vendor rounds starts and durations separately, so an end can be late by this much."""
_PROMPT_NS = 20
"""An instruction is taken to have waited for another if it starts this soon after the other ends.

In one of the vendor's traces, a store starts 13 ns after the end of its WAIT_FLAG.
"""


class PipeUse(Struct, frozen=True):
    """How one pipe of one core spent its time.

    Attributes:
        core: The core's name, such as "vector0", or "core0/veccore0" in a trace of the vendor's
            kernel simulator. If the trace has several devices, the device comes first: "1:vector0".
        pipe: The pipe's name, such as "s", "v", "m", "mte1", "mte2", "mte3" or "fix".
        instructions: The number of instructions that worked. Flags and barriers are not counted.
            For a built-in operator, each stage of a tile counts as one.
        busy_ns: The time in which at least one of those instructions ran.
        waiting_ns: The time in which the pipe was held by a flag or a barrier, and was not busy.
            The vendor records only the last cycle of a barrier, so this can be too low. It is 0
            in npuloop's own runs, which record only the work of a pipe.
    """

    core: str
    pipe: str
    instructions: int
    busy_ns: int
    waiting_ns: int


def pipe_uses(trace: Trace) -> list[PipeUse]:
    """Return the use of each pipe that ran an instruction, in the order of the trace's lanes."""
    uses = []
    for lane, spans in _spans_by_pipe(trace).items():
        if work := [span for span in spans if span.kind == "pipe"]:
            busy_ns = total_ns(union(work))
            waiting_ns = total_ns(union(spans)) - busy_ns
            uses.append(PipeUse(*_core_and_pipe(trace, lane), len(work), busy_ns, waiting_ns))
    return uses


def computing_ns(trace: Trace) -> int:
    """Return the time in which at least one pipe of any core works."""
    pipes = _spans_by_pipe(trace).values()
    return total_ns(union(span for spans in pipes for span in spans if span.kind == "pipe"))


def bound(uses: list[PipeUse]) -> str:
    """Return a sentence that names the busiest pipe, whose busy time the kernel cannot go below."""
    busiest = max(uses, key=attrgetter("busy_ns"), default=None)
    if busiest is None or not busiest.busy_ns:
        return "No pipe bounds the kernel, because none was busy."
    work = WORK_OF_PIPE.get(busiest.pipe, "its instructions")
    return (
        f"The {busiest.pipe} pipe of {busiest.core} bounds the kernel: "
        f"it is busy for {show_time(busiest.busy_ns)} with {work}."
    )


def instruction_path(trace: Trace) -> list[tuple[int, int, Span, bool]]:
    """Return the critical path through the instructions, or nothing if the trace has no pipes.

    The path goes back from the last instruction through flags, barriers and each pipe's order.
    Where instructions overlap on a pipe, the later one gets only the time after the earlier ends.

    Returns:
        Pieces of (start_ns, end_ns, span, is_gap) in order of time, which add up to
        `trace.duration_ns`. A gap is time that no instruction explains, and its span is the one
        that comes next.
    """
    pipes = _spans_by_pipe(trace)
    if not pipes:
        return []
    first_ns = trace.start_ns
    now_ns = first_ns + trace.duration_ns
    pieces = []

    def go_back_to(ns: int, span: Span, is_gap: bool) -> None:
        nonlocal now_ns
        ns = max(ns, first_ns)
        if ns < now_ns:
            pieces.append((ns, now_ns, span, is_gap))
            now_ns = ns

    span = max((each for spans in pipes.values() for each in spans), key=_end_order)
    if span.end_ns < now_ns:
        # In npuloop's own runs, a task or a host call can end after the last instruction.
        last = max(body_of(trace).spans, key=_end_order)
        go_back_to(max(last.start_ns, span.end_ns), last, is_gap=False)
        go_back_to(span.end_ns, last, is_gap=True)
    predecessors = _Predecessors(trace, pipes)
    while True:
        before = predecessors.find(span, now_ns)
        ready_ns = before.end_ns if before else first_ns
        go_back_to(max(span.start_ns, ready_ns), span, is_gap=False)
        go_back_to(ready_ns, span, is_gap=True)
        if before is None:
            return pieces[::-1]
        span = before


class _Predecessors:
    """Finds what each instruction waited for, during one walk back in time.

    The lists of spans are sorted by their ends, and lose the spans that the walk has passed.
    """

    def __init__(self, trace: Trace, pipes: dict[int, list[Span]]) -> None:
        self._names = {lane: _core_and_pipe(trace, lane) for lane in pipes}
        spans = sorted((span for spans in pipes.values() for span in spans), key=_end_order)
        self._by_id = {span.id: span for span in spans}
        self._of_lane = defaultdict[int, list[Span]](list)
        self._of_core = defaultdict[str, list[Span]](list)
        self._scalar_of_core = defaultdict[str, list[Span]](list)
        self._barriers_of_core = defaultdict[str, list[Span]](list)
        for span in spans:
            core, pipe = self._names[span.lane]
            self._of_lane[span.lane].append(span)
            self._of_core[core].append(span)
            if pipe in _SCALAR_PIPES:
                self._scalar_of_core[core].append(span)
            elif pipe == _ALL_PIPES:
                self._barriers_of_core[core].append(span)

    def find(self, span: Span, now_ns: int) -> Span | None:
        """Return the instruction that `span` last waited for. The walk has come to `now_ns`."""
        core, pipe = self._names[span.lane]
        # Each flag is followed only once, so that a damaged trace cannot make the walk circle.
        sets = [self._by_id.pop(id) for id in span.after if id in self._by_id]
        same_order = self._of_core[core] if pipe == _ALL_PIPES else self._of_lane[span.lane]
        found = _last_to_end(
            *(each for each in sets if each.end_ns <= now_ns + _ROUNDING_NS),
            _last_before(same_order, span, now_ns),
            _last_before(self._barriers_of_core[core], span, span.start_ns),
        )
        # If these do not explain the start, guess from the times. The scalar unit probably issued
        # the instruction late. If not, the core was held until another of its pipes had finished.
        for others in (self._scalar_of_core[core], self._of_core[core]):
            if found and span.start_ns - found.end_ns <= _PROMPT_NS:
                break
            found = _last_to_end(found, _last_before(others, span, span.start_ns))
        return found


def _last_before(by_end: list[Span], span: Span, ns: int) -> Span | None:
    """Return the last of the spans that started before `span` and ended by `ns`.

    The spans after that one are removed from the list, which keeps a whole walk linear.
    """
    while by_end:
        last = by_end[-1]
        started_before = (last.start_ns, last.id) < (span.start_ns, span.id)
        if started_before and last.end_ns <= ns + _ROUNDING_NS:
            return last
        by_end.pop()
    return None


def _last_to_end(*spans: Span | None) -> Span | None:
    return max(filter(None, spans), key=attrgetter("end_ns"), default=None)


def _end_order(span: Span) -> tuple[int, int, int]:
    return span.end_ns, span.start_ns, span.id


def _spans_by_pipe(trace: Trace) -> dict[int, list[Span]]:
    """Return the instructions and the waits on each lane of a pipe that has any."""
    pipes: dict[int, list[Span]] = {
        index: [] for index, lane in enumerate(trace.lanes) if lane.kind == "pipe"
    }
    if not pipes:
        return {}
    for span in body_of(trace).spans:
        if span.lane in pipes and span.kind in ("pipe", "wait"):
            pipes[span.lane].append(span)
    return {lane: spans for lane, spans in pipes.items() if spans}


def _core_and_pipe(trace: Trace, index: int) -> tuple[str, str]:
    lane = trace.lanes[index]
    core, _, pipe = lane.name.partition(".")
    return core if trace.devices == 1 else f"{lane.device}:{core}", pipe
