"""A captured graph, and what replaying or updating it queues."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from ...device.errors import ArgumentError, Code
from ...device.memory import Buffer, View
from ..core.task import Gate, Task
from ..core.worker import Worker
from ..host.runtime import Host, exclusive
from .capture import Capture, Node, Recording, TaskGroup

if TYPE_CHECKING:
    from ..api.device import Device


class _Latest(Gate):
    """An updatable task takes its arguments when it starts, not when its replay is queued.

    Until then it counts as a user of every tensor that it may turn out to need.
    """

    def __init__(self, host: Host, node: Node, worker: Worker) -> None:
        self._host, self._node, self._worker, self._template = host, node, worker, node.task
        self._dropped = _dropped(node.task)
        self._held: tuple[View, ...] = ()
        node.replays[self] = self.hold
        for update in node.updates:
            self.hold(update)

    def hold(self, update: Task) -> None:
        self._dropped |= _dropped(update)
        self._held += update.reads + update.writes
        for view in update.reads + update.writes:
            view.buffer.users += 1

    async def enter(self, task: Task) -> Sequence[Task]:
        del self._node.replays[self]
        if (latest := self._node.task) is not self._template:
            self._worker.rebind(task, self._template, latest)
        self._host.heap.let_go(self._held, self._host.clock.now)
        if self._host.checker:
            self._host.checker.uses_dropped(task, self._dropped)
        return ()


def _dropped(task: Task) -> set[Buffer]:
    return {view.buffer for view in task.reads + task.writes if not view.buffer.held}


class Graph:
    """It keeps addresses, not tensors, except for those that were allocated during its capture."""

    def __init__(self, device: "Device", capture: Capture) -> None:
        self.device, self._host, self._capture = device, device._host, capture
        self._unusable: str | None = "its capture failed"
        self._leases = capture.leases
        host = self._host
        self._number, host.graphs_made, self._replays = host.graphs_made, host.graphs_made + 1, 0
        self._replayed: dict[Worker, list[Task]] = {}

    def _check(self, call: str) -> None:
        if self._capture.active:
            raise self._capture.error(f"{call}: the graph is still capturing", Code.GRAPH_CAPTURING)
        if self._unusable:
            raise ArgumentError(f"{call}: the graph is gone: {self._unusable}", Code.INVALID_HANDLE)

    def _replay(self, on: Worker) -> None:
        host, capture = self._host, self._capture
        on.wait_for_room()
        workers = {fork: on.side(number, fork) for number, fork in enumerate(capture.forks)}
        queued = len(on.pending)
        host.dumps._graph, self._replays = ("graph", self._number, self._replays), self._replays + 1
        try:
            self._queue_copies(on, workers)
        finally:
            host.dumps._graph = None
        on.count_as_one(len(on.pending) - queued)
        self._replayed[on] = on.tail

    def _queue_copies(self, on: Worker, workers: dict[Worker, Worker]) -> None:
        host, copies = self._host, dict[Task, Task]()
        for node in self._capture.nodes:
            worker, template = workers.get(node.worker, on), node.task
            site = host.sites.replayed(template.site, host.site)
            task = copies[template] = replace(template, site=site)
            task.awaits = template.awaits and copies[template.awaits]
            if node.updatable:
                task.gate = _Latest(host, node, worker)
            worker.submit(task, replayed=True)
            if host.checker and not node.updatable and (dropped := _dropped(task)):
                host.checker.uses_dropped(task, dropped)

    def _replace(self, old: list[Node], new: Node) -> None:
        """What no task names any more, the graph need not keep."""
        nodes = self._capture.nodes
        nodes[nodes.index(old[-1])] = new
        nodes[:] = [node for node in nodes if node not in old]
        for view in new.task.reads:
            view.buffer.in_graph += 1
        named = [view.buffer for node in old for view in node.task.reads + node.task.writes]
        for buffer in named:
            buffer.in_graph -= 1
        unused = {buffer for buffer in named if not (buffer.in_graph or buffer.block)}
        self._leases[:] = [lease for lease in self._leases if lease.buffer not in unused]

    @exclusive
    def destroy(self) -> None:
        """Block until its replays are done, then let go of its memory."""
        self._check("graph.destroy")
        self._host.call("graph.destroy", self._host.chip.destroy_call_ns)
        self._host.block("graph.destroy", [t for tail in self._replayed.values() for t in tail])
        self._unusable = "it has been destroyed"
        self._leases.clear()

    def to_json(self) -> str:
        """The nodes, each with the numbers of those that it comes `after`."""
        return msgspec.json.format(msgspec.json.encode({"nodes": self._nodes()})).decode()

    def to_dot(self) -> str:
        """The same, for Graphviz."""
        lines = ["digraph {", "  node [shape=box];"]
        for node in self._nodes():
            parts = node["name"], node["stream"], node["site"]
            label = "\\n".join(part.replace("\\", "\\\\").replace('"', '\\"') for part in parts)
            lines.append(f'  {node["id"]} [label="{label}"];')
            lines += [f"  {before} -> {node['id']};" for before in node["after"]]
        return "\n".join([*lines, "}\n"])

    def _nodes(self) -> list[dict[str, Any]]:
        self._check("graph")
        numbers, last, nodes = dict[Task, int](), dict[Worker, int](), []
        for number, node in enumerate(self._capture.nodes):
            task = node.task
            after = [last.get(node.worker), numbers[task.awaits] if task.awaits else None]
            numbers[task] = last[node.worker] = number
            nodes.append({
                "id": number, "name": task.name, "kind": task.kind, "stream": node.worker.name,
                "site": self._host.sites.table[task.site].brief,
                "duration_ns": None if task.gate and task.kind == "kernel" else task.cost.ns,
                "basis": task.cost.basis,
                "reads": [view.buffer.name for view in task.reads],
                "writes": [view.buffer.name for view in task.writes],
                "after": sorted({each for each in after if each is not None}),
            })  # fmt: skip
        return nodes

    def __repr__(self) -> str:
        return f"<Graph of {len(self._capture.nodes)} tasks on device {self.device.index}>"


def update_task(group: TaskGroup, update: Recording) -> Task:
    """The task that puts what `update` took in place of the group's tasks."""
    if len(update.nodes) != len(group._nodes):
        counts = f"expected {len(group._nodes)} tasks, as in the group, found {len(update.nodes)}"
        raise update.error(f"stream.update: {counts}", Code.INTERNAL, group._site)
    for node in update.nodes:
        if node.task.kind != "kernel" or node.task.gate:
            why = f"stream.update: expected operators or opaque tasks, found {node.task.name!r}"
            raise update.error(why, Code.TASK_TYPE, node.task.site)

    pairs = list(zip(group._nodes, update.nodes, strict=True))
    for old, new in pairs:
        old.updates.append(new.task)
        for hold in old.replays.values():
            hold(new.task)

    def swap() -> None:
        for old, new in pairs:
            old.task = new.task
            old.updates.remove(new.task)
        group._leases = update.leases

    return Task("update", "record", run=swap)
