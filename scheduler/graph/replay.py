"""A captured graph, and the tasks that its replay queues."""

from msgspec.structs import replace

from ...device.errors import ArgumentError, Code
from ..check.checker import Checker
from ..core.task import AfterRecord, Task, awaited_record
from ..core.worker import Worker
from ..host.runtime import Runtime
from ..host.strand import HostCall
from ..host.waits import block_on_tasks, block_while_queue_is_full
from ..memory.block import Block
from ..memory.lease import Lease
from ..trace.model import Lane
from .capture import Capture, recordings_of
from .nodes import Node
from .update import LatestArguments, dropped_buffers


class _ForkWorkers(dict[tuple[int, str], Worker]):
    """The workers that run the forks of the graphs that one stream replays."""


class CapturedGraph:
    """The inside of a `Graph`."""

    def __init__(self, runtime: Runtime, capture: Capture) -> None:
        self.capture = capture
        self.nodes = capture.nodes
        self.leases: list[Lease] = capture.leases
        self._groups = capture.groups
        self._runtime = runtime
        self._why_unusable: str | None = "its capture failed"
        self._number = next(recordings_of(capture.process).graph_numbers)
        self._replays = 0
        self._last_tasks: dict[Worker, list[Task]] = {}
        """For each stream that has replayed the graph, the end of its latest replay."""

    def complete(self) -> None:
        """Make the graph usable, or raise if its capture is not valid."""
        self.capture.validate()
        self._why_unusable = None

    def expect_usable(self, call: str) -> None:
        if self.capture.active:
            raise self.capture.error(f"{call}: the graph is still capturing", Code.GRAPH_CAPTURING)
        if self._why_unusable:
            why = f"{call}: the graph is gone: {self._why_unusable}"
            raise ArgumentError(why, Code.INVALID_HANDLE)

    def replay(self, stream: Worker, call: HostCall) -> None:
        """Queue a copy of every task. The whole replay takes one entry of the stream's queue."""
        runtime = self._runtime
        block_while_queue_is_full(runtime, call, stream)
        forks = {
            captured: _fork_worker(stream, number, captured)
            for number, captured in enumerate(self.capture.forks)
        }
        replay = self._number, self._replays
        self._replays += 1
        checker = runtime.slots.get(Checker)
        queued_before = len(stream.pending)
        copies: dict[Task, Task] = {}
        for node in self.nodes:
            site = runtime.sites.replayed(node.task.site, call.site)
            task = copies[node.task] = replace(node.task, site=site, replay=replay)
            if node.updatable:
                task.dependency = LatestArguments(runtime, node)
            elif task.dependency and (record := awaited_record(task)):
                task.dependency = AfterRecord(copies[record])
            forks.get(node.worker, stream).enqueue(task, call.id)
            if checker and not node.updatable and (dropped := dropped_buffers(task)):
                checker.check_replay(task, dropped)
        stream.count_as_one_entry(len(stream.pending) - queued_before)
        self._last_tasks[stream] = stream.tail

    def replace_nodes(self, old: list[Node], task: Task) -> None:
        """Put one task in the place of `old`, and release the buffers that only those named."""
        self.nodes[self.nodes.index(old[-1])] = Node.of(task, old[0].worker)
        self.nodes[:] = [node for node in self.nodes if node not in old]
        named = [view.buffer for node in old for view in node.task.reads + node.task.writes]
        for buffer in named:
            buffer.graph_uses -= 1
        unused = {buffer for buffer in named if not (buffer.graph_uses or Block in buffer.slots)}
        self.leases[:] = [lease for lease in self.leases if lease.buffer not in unused]

    def destroy(self, call: HostCall) -> None:
        """Wait for the replays, then release all that the graph and its updates have kept."""
        last_tasks = [task for tail in self._last_tasks.values() for task in tail]
        block_on_tasks(self._runtime, call, last_tasks)
        self._why_unusable = "it has been destroyed"
        self.leases.clear()
        for group in self._groups:
            group.leases = []
        for node in self.nodes:
            node.task.forget()


def _fork_worker(stream: Worker, number: int, captured: Worker) -> Worker:
    """Return the worker on which `stream` replays the fork that was captured on `captured`."""
    workers = stream.slots[_ForkWorkers] = stream.slots.get(_ForkWorkers) or _ForkWorkers()
    if (key := (number, captured.name)) not in workers:
        lane = Lane(captured.name, "stream", stream.actor.device, captured.priority)
        workers[key] = Worker(stream.scheduler, lane, parent=stream)
        workers[key].actor.variable = stream.actor.variable
    return workers[key]
