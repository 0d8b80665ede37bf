"""A real profile as a graph of instants, for its critical path and its what-ifs.

A profile does not say which cores or bandwidth a task needs, so there is nothing for the scheduler
to deal out. Each start and end of a span is a node, which comes some delay after each of the nodes
that it depends on. The one that held it back in the recorded run gets the delay that was measured.
The others get their usual delay, which matters only once a what-if has made them the last.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import TYPE_CHECKING

from ....scheduler.trace.model import Span
from .edits import Edits

if TYPE_CHECKING:
    from .causes import Causes

ORIGIN = 0
"""The node at which the profile starts. A span's start is an even node, and its end is the next."""
SHORT_GAP_NS = 20_000
"""A gap up to this long is a stream's normal time between two tasks."""
SLOW_LAUNCH_NS = 200_000
"""A launch may take this much longer than usual, since the two clocks drift against each other."""
_NEVER = -(2**80)

_Needs = tuple[tuple[int, int], ...]
"""The nodes that a node depends on, each with the usual delay after it."""


class Timing:
    """The time of each node in a what-if."""

    def __init__(self, graph: "ProfileGraph", times: list[int]) -> None:
        self._starts = graph.starts
        self._times = times
        first, end = graph.task_nodes.start, graph.task_nodes.stop
        last_end = max(times[first + 1 : end : 2], default=0)
        self.duration_ns = last_end - min(times[first:end:2], default=0)

    def times_of(self, id: int) -> tuple[int, int]:
        node = self._starts[id]
        return self._times[node], self._times[node + 1]


class ProfileGraph:
    def __init__(self, causes: "Causes") -> None:
        self._causes = causes
        calls = [step.span for step in causes.steps.values()]
        tasks = [task for own in causes.tasks.values() for task in own]
        self._spans = [*calls, *tasks]
        self.starts = {span.id: 2 * at for at, span in enumerate(self._spans, 1)}
        """The node at which each span starts, by the span's id."""
        self.task_nodes = range(2 * len(calls) + 2, 2 * len(self._spans) + 2)
        starts = (span.start_ns for span in causes.spans.values() if span.kind != "mark")
        self.times = [min(starts, default=0)] * 2
        """The recorded time of each node."""
        for span in self._spans:
            self.times += span.start_ns, span.end_ns
        self._needs: list[_Needs] = [()] * len(self.times)
        self._launches = defaultdict[int, list[tuple[int, int]]](list)
        """For the id of a call: the start node of each of its tasks, and when it sent that."""
        self.usual_launch_ns: dict[int | None, int] = {}
        """For each device, the usual time from a launch until its task starts."""
        self._connect_calls()
        self._connect_tasks(tasks)
        self._connect_ranks()
        self._edges: list[tuple[int, int]] = []
        """Each edge's source and target. A target's edges stand together, after its sources'."""
        self._delays: list[int] = []
        self._first_edge = [0] * len(self.times)
        self.held_by = [ORIGIN] * len(self.times)
        """For each node, the one that held it back in the recorded run."""
        self._add_edges()

    @property
    def has_launches(self) -> bool:
        return bool(self._launches)

    def span_at(self, node: int) -> Span | None:
        """Return the span that starts or ends at a node. The origin and a meeting have none."""
        return self._spans[node // 2 - 1] if 2 <= node < self.task_nodes.stop else None

    def gap_before(self, call: Span) -> int:
        """Return the time for which the host worked, and did not wait, before a call."""
        node = self.starts[call.id]
        return max(call.start_ns - self.times[self.held_by[node]], 0)

    def run(self, edits: Edits) -> Timing:
        """Work out each node's time in a what-if."""
        if edits == Edits():
            return Timing(self, self.times)
        times = [_NEVER] * len(self.times)
        times[ORIGIN] = self.times[ORIGIN]
        for (source, target), delay in zip(self._edges, self._edited_delays(edits), strict=True):
            if (ns := times[source] + delay) > times[target]:
                times[target] = ns
        return Timing(self, times)

    def _edited_delays(self, edits: Edits) -> list[int]:
        delays = self._delays.copy()
        spans, starts, first_edge = self._causes.spans, self.starts, self._first_edge
        for id, cost in edits.costs.items():
            if id in starts and (old := spans[id].cost):
                edge = first_edge[starts[id] + 1]
                delays[edge] = max(delays[edge] + cost.ns - old.ns, min(delays[edge], 0))
        for id, ns in edits.host_ns.items():
            factor = ns / (spans[id].duration_ns or 1)
            edge = first_edge[starts[id] + 1]
            delays[edge] = round(delays[edge] * factor)
            for node, sent_ns in self._launches.get(id, ()):
                if self._edges[first_edge[node]][0] == starts[id]:
                    delays[first_edge[node]] += round(sent_ns * (factor - 1))
        for id, factor in edits.gap_factors.items():
            first = first_edge[node := starts[id]]
            for edge in range(first, first + len(self._needs[node])):
                delays[edge] = round(delays[edge] * factor)
        for id in edits.dropped:
            first = first_edge[node := starts[id] + 1]
            for edge in range(first + 1, first + len(self._needs[node])):
                delays[edge] = _NEVER
        return delays

    def _connect_calls(self) -> None:
        """A call starts after other calls, and a blocking one ends after a task too.

        The first need of any end is the one that stands for the span's own work.
        """
        starts, needs = self.starts, self._needs
        for strand in self._causes.strands.values():
            previous_end = ORIGIN
            for step in strand:
                start = starts[step.span.id]
                needs[start] = ((previous_end, 0),)
                needs[start + 1] = ((start, 0),)
                for other in step.after:
                    if other.id in starts:
                        needs[start + 1 if other.cost else start] += ((starts[other.id] + 1, 0),)
                previous_end = start + 1

    def _connect_tasks(self, tasks: list[Span]) -> None:
        lanes = self._causes.trace.lanes
        devices = defaultdict[int | None, defaultdict[str, list[Span]]](lambda: defaultdict(list))
        for task in sorted(tasks, key=attrgetter("start_ns", "end_ns", "id")):
            devices[lanes[task.lane].device][lanes[task.lane].name].append(task)
        for device, streams in devices.items():
            rows = [row for own in streams.values() for row in self._with_causes(own)]
            launch_ns, between_ns = _usual_delays(rows)
            self.usual_launch_ns[device] = launch_ns
            for task, previous, call, sent_ns in rows:
                self._connect_task(task, previous, between_ns)
                if call:  # A launch is the first need of a task's start.
                    start = self.starts[task.id]
                    launch = self.starts[call.id], sent_ns + launch_ns
                    self._needs[start] = (launch, *self._needs[start])
                    self._launches[call.id].append((start, sent_ns))
                elif not self._needs[self.starts[task.id]]:
                    self._needs[self.starts[task.id]] = ((ORIGIN, 0),)

    def _with_causes(self, stream: list[Span]) -> Iterator["_Row"]:
        steps = self._causes.steps
        for previous, task in zip([None, *stream], stream, strict=False):
            if not (step := steps.get(task.parent or 0)):
                yield task, previous, None, 0
                continue
            call = step.span
            sent_ns = min(task.queued_ns or 0, call.end_ns) - call.start_ns
            yield task, previous, call, max(sent_ns, 0) if call.kind == "host" else 0

    def _connect_task(self, task: Span, previous: Span | None, between_ns: int) -> None:
        starts, needs = self.starts, self._needs
        start = starts[task.id]
        needs[start + 1] = ((start, 0),)
        if previous and previous.end_ns <= task.start_ns:
            needs[start] = ((starts[previous.id] + 1, between_ns),)
        elif previous:  # The two overlap, so the task can follow only the other's start.
            needs[start] = ((starts[previous.id], 0),)
        if (on_track := self._causes.previous_task.get(task.id)) and on_track is not previous:
            needs[start] += ((starts[on_track.id] + 1, 0),)
        if task.after:
            for other in self._causes.awaited_by(task):
                if other.id in starts:
                    # A wait holds its stream until it ends, or in older profiles until it starts.
                    node = start if other.end_ns <= task.start_ns else start + 1
                    needs[node] += ((starts[other.id] + 1, 0),)

    def _connect_ranks(self) -> None:
        """A collective's transfer starts at a node of its own, where its ranks have all arrived."""
        for members in self._causes.meetings:
            if len(members) > 1:
                meeting = len(self.times)
                self.times.append(max(each.start_ns for each in members))
                self._needs.append(tuple((self.starts[each.id], 0) for each in members))
                for each in members:
                    self._needs[self.starts[each.id] + 1] = ((meeting, 0),)

    def _add_edges(self) -> None:
        """Visit each node after those that it needs, and give its edges their delays.

        The order of time does not do, since the host's clock can differ from the device's. A need
        that would close a circle comes from a wrong guess, and is replaced by the origin.
        """
        times, needs = self.times, self._needs
        edges, delays, first_edge, held_by = (
            self._edges,
            self._delays,
            self._first_edge,
            self.held_by,
        )
        done = bytearray(len(times))
        done[ORIGIN] = done[ORIGIN + 1] = True
        for root in sorted(range(len(times)), key=times.__getitem__):
            if done[root]:
                continue
            if len(own := needs[root]) == 1 and done[source := own[0][0]]:  # the usual case
                first_edge[root] = len(edges)
                edges.append((source, root))
                delays.append(times[root] - times[source])
                held_by[root] = source
                done[root] = True
                continue
            if all(done[source] for source, _ in own):
                self._add_edges_to(root)
                done[root] = True
                continue
            waiting = {root: None}
            while waiting:
                node = next(reversed(waiting))
                source = next((source for source, _ in needs[node] if not done[source]), ORIGIN)
                if source == ORIGIN:
                    self._add_edges_to(node)
                    done[node] = True
                    del waiting[node]
                elif source in waiting:
                    self._break_circle(waiting, source)
                else:
                    waiting[source] = None

    def _break_circle(self, waiting: dict[int, None], first: int) -> None:
        """Cut a circle where it leads back in time, or else between two spans."""
        nodes = list(waiting)
        circle = nodes[nodes.index(first) :]
        links = list(zip(circle, [*circle[1:], first], strict=True))
        node, source = max(
            links, key=lambda link: (self.times[link[1]] - self.times[link[0]], link[0] % 2 == 0)
        )
        kept = tuple(need for need in self._needs[node] if need[0] != source)
        self._needs[node] = kept or ((ORIGIN, 0),)
        for later in nodes[nodes.index(node) + 1 :]:
            del waiting[later]

    def _add_edges_to(self, node: int) -> None:
        times, needs = self.times, self._needs[node]
        holder, latest_ns = ORIGIN, _NEVER
        for source, usual_ns in needs:
            if times[source] + usual_ns > latest_ns:
                holder, latest_ns = source, times[source] + usual_ns
        self.held_by[node] = holder
        self._first_edge[node] = len(self._edges)
        for source, usual_ns in needs:
            measured_ns = times[node] - times[source]
            self._edges.append((source, node))
            self._delays.append(measured_ns if source == holder else min(usual_ns, measured_ns))


_Row = tuple[Span, Span | None, Span | None, int]
"""A task, the one before it on its stream, its call, and how long into the call it was sent."""


def _usual_delays(rows: list[_Row]) -> tuple[int, int]:
    """Return a device's usual time from a launch to its task, and between two queued tasks.

    The first includes any difference between the clocks of the host and the device. Other causes
    only ever lengthen it, so the lower quartile is taken.
    """
    launches = sorted(
        task.start_ns - call.start_ns - sent_ns
        for task, previous, call, sent_ns in rows
        if call and previous and not task.after
        and previous.end_ns + SHORT_GAP_NS // 4 <= min(task.start_ns, call.start_ns + sent_ns)
    )  # fmt: skip
    launch_ns = launches[len(launches) // 4] if len(launches) > 3 else 0
    gaps = [
        task.start_ns - previous.end_ns
        for task, previous, call, sent_ns in rows
        if previous and 0 <= task.start_ns - previous.end_ns < SHORT_GAP_NS
        and not (call and call.end_ns + launch_ns > previous.end_ns)
    ]  # fmt: skip
    return launch_ns, statistics.median_low(gaps or [0])
