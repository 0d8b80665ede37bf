"""A captured graph, and what replaying or updating it queues."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from ...device.errors import ArgumentError, Code
from ..host import exclusive
from ..task import Gate, Task
from ..trace.model import Lane
from ..worker import Worker
from .capture import Capture, Node, Recording, TaskGroup

if TYPE_CHECKING:
    from ..device import Device


class _Latest(Gate):
    """An updatable task takes its arguments when it starts, not when its replay is queued."""

    def __init__(self, node: Node, worker: Worker) -> None:
        self._node, self._worker, self._template = node, worker, node.task

    async def enter(self, task: Task) -> Sequence[Task]:
        if (latest := self._node.task) is not self._template:
            self._worker.rebind(task, latest)
        return ()


class Graph:
    """It keeps addresses, not tensors, except for those that were allocated during its capture."""

    def __init__(self, device: "Device", capture: Capture) -> None:
        self.device, self._host, self._capture = device, device._host, capture
        self._unusable: str | None = "its capture failed"
        self._sides: dict[Worker, Worker] = {}
        self._leases = capture.leases
        self._replayed: list[Task] = []

    def _check(self, call: str) -> None:
        if self._capture.active:
            raise self._capture.error(f"{call}: the graph is still capturing", Code.GRAPH_CAPTURING)
        if self._unusable:
            raise ArgumentError(f"{call}: the graph is gone: {self._unusable}", Code.INVALID_HANDLE)

    def _replay(self, on: Worker) -> None:
        host, copies = self._host, dict[Task, Task]()
        on.wait_for_room()
        for node in self._capture.nodes:
            worker = on if node.worker is self._capture.origin else self._side(node.worker, on)
            template = node.task
            task = copies[template] = replace(
                template, site=host.sites.replayed(template.site, host.site)
            )
            task.awaits = template.awaits and copies[template.awaits]
            if node.updatable:
                task.gate = _Latest(node, worker)
            worker.submit(task, replayed=True)
            if host.checker:
                host.checker.replayed(task)
        self._replayed = [*(task for task in self._replayed if not task.done), *on.tail]

    def _side(self, captured: Worker, on: Worker) -> Worker:
        """A forked stream's part runs on a worker of the graph's own, under that stream's name."""
        if captured not in self._sides:
            lane = Lane(captured.name, "stream", self.device.index, captured.priority)
            self._sides[captured] = Worker(self._host, self.device._hardware, lane)
        side = self._sides[captured]
        side.serves, side.actor.variable = on, on.actor.variable
        return side

    @exclusive
    def destroy(self) -> None:
        """Block until its replays are done, then let go of its memory."""
        self._check("graph.destroy")
        self._host.call("graph.destroy", self._host.chip.destroy_call_ns)
        self._host.block("graph.destroy", self._replayed)
        self._unusable = "it has been destroyed"
        self._leases.clear()
        while self._sides:
            self._sides.popitem()[1].close()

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
                "site": self._host.sites.table[task.site].brief, "duration_ns": task.cost.ns,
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
        if node.task.kind != "kernel":
            why = f"stream.update: expected only kernels, found a {node.task.kind}"
            raise update.error(why, Code.TASK_TYPE, node.task.site)

    def swap() -> None:
        for old, new in zip(group._nodes, update.nodes, strict=True):
            old.task = new.task
        group._leases = update.leases

    return Task("update", "record", run=swap)
