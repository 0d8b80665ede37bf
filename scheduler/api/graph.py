"""Graphs and task groups, as the program holds them."""

from typing import TYPE_CHECKING, Any

import msgspec

from ..core.task import Task, awaited_record
from ..core.worker import Worker
from ..graph.capture import Capture
from ..graph.nodes import NodeGroup
from ..graph.replay import CapturedGraph
from .handles import Handle, exclusive, runtime_of

if TYPE_CHECKING:
    from .device import Device


class Graph(Handle):
    """Tasks that `stream.capture()` has stored, and that `stream.replay` queues with one call.

    A graph keeps addresses, not tensors, except for the tensors that its capture allocated.

    Attributes:
        device: The device on which the graph was captured, and on which it can be replayed.
    """

    def __init__(self, device: "Device", captured: CapturedGraph) -> None:
        self.device = device
        self._runtime = runtime_of(device)
        self._captured = captured

    @exclusive
    def destroy(self) -> None:
        """Block until the graph's replays are done, then release the memory that it kept.

        Raises:
            CaptureError: The graph is still being captured.
            ArgumentError: The graph has been destroyed already, or its capture failed.
        """
        self._captured.expect_usable("graph.destroy")
        call = self._runtime.call("graph.destroy", self._runtime.chip.destroy_call_ns)
        self._captured.destroy(call)

    def to_json(self) -> str:
        """Return the graph's nodes as JSON. Each lists the ids of the nodes that it comes `after`.

        Raises:
            CaptureError: The graph is still being captured.
            ArgumentError: The graph has been destroyed, or its capture failed.
        """
        return msgspec.json.format(msgspec.json.encode({"nodes": self._nodes()})).decode()

    def to_dot(self) -> str:
        """Return the graph in the DOT language of Graphviz.

        Raises:
            CaptureError: The graph is still being captured.
            ArgumentError: The graph has been destroyed, or its capture failed.
        """
        lines = ["digraph {", "  node [shape=box];"]
        for node in self._nodes():
            parts = node["name"], node["stream"], node["site"]
            label = "\\n".join(part.replace("\\", "\\\\").replace('"', '\\"') for part in parts)
            lines.append(f'  {node["id"]} [label="{label}"];')
            lines += [f"  {before} -> {node['id']};" for before in node["after"]]
        return "\n".join([*lines, "}\n"])

    def _nodes(self) -> list[dict[str, Any]]:
        self._captured.expect_usable("graph")
        ids: dict[Task | None, int] = {}
        last_on_stream: dict[Worker, int] = {}
        described = []
        for id, node in enumerate(self._captured.nodes):
            task = node.task
            after = [last_on_stream.get(node.worker), ids.get(awaited_record(task))]
            ids[task] = last_on_stream[node.worker] = id
            described.append({
                "id": id,
                "name": task.name,
                "kind": task.kind.value,
                "stream": node.worker.name,
                "site": self._runtime.sites.table[task.site].brief,
                "duration_ns": None if task.runs_at_start else task.cost.ns,
                "basis": task.cost.basis,
                "reads": [view.buffer.name for view in task.reads],
                "writes": [view.buffer.name for view in task.writes],
                "after": sorted({each for each in after if each is not None}),
            })  # fmt: skip
        return described

    def __repr__(self) -> str:
        return f"<Graph of {len(self._captured.nodes)} tasks on device {self.device.index}>"


class TaskGroup:
    """Captured tasks that `stream.update` can replace. `stream.task_group()` makes one."""

    def __init__(self, capture: Capture, nodes: NodeGroup) -> None:
        self._capture = capture
        self._nodes = nodes


def captured_graph_of(graph: Graph) -> CapturedGraph:
    return graph._captured


def parts_of(group: TaskGroup) -> tuple[Capture, NodeGroup]:
    return group._capture, group._nodes
