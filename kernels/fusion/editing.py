"""A captured graph, as its optimizers see it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from ...device.dtypes import Format
from ...device.errors import ArgumentError, expect
from ...device.memory import View
from ...scheduler.api.tensor import Tensor
from ...scheduler.core.cycle_collector import collector
from ...scheduler.graph.capture import Node
from ...scheduler.graph.graph import Graph
from ..engines.manager import engines_of
from ..operators.executor import Call
from ..operators.problem import Problem
from ..tile.launch import Kernel


@dataclass(eq=False)
class GraphNode:
    name: str
    problem: Problem | None
    """For an operator that may be replaced: not in a task group, nor watched for overflow."""
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    duration_ns: int
    _node: Node


class GraphEditor:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._host, self.chip = graph, graph._host, graph._host.chip
        self._kernels: list[Kernel] = []

    def streams(self) -> list[list[GraphNode]]:
        """The tasks of each stream, in order."""
        streams: dict[object, list[GraphNode]] = {}
        for node in self._graph._capture.nodes:
            task, call = node.task, node.task.call_of
            if isinstance(call, Call) and not (node.updatable or node.watched):
                problem, views = call.problem, (call.inputs, call.outputs)
            else:
                problem, views = None, (task.reads, task.writes)
            inputs, outputs = (tuple(map(self._tensor, each)) for each in views)
            seen = GraphNode(task.name, problem, inputs, outputs, task.cost.ns, node)
            streams.setdefault(node.worker, []).append(seen)
        return list(streams.values())

    def is_private(self, tensor: Tensor, nodes: Sequence[GraphNode]) -> bool:
        """Whether only `nodes` can see it: the capture made it, and all others have let it go."""
        buffer, tasks = tensor._view.buffer, [each._node.task for each in nodes]
        uses = Counter(view.buffer for task in tasks for view in task.reads + task.writes)
        leases = (lease for lease in self._graph._leases if lease.buffer is buffer)
        return uses[buffer] == buffer.in_graph and any(not lease.sublease() for lease in leases)

    def duration_ns(self, kernel: Kernel, blocks: int, *args: Any) -> int:
        """How long a kernel would take. It touches no memory."""
        return kernel._dry_run(self._graph.device, blocks, args)

    def replace(self, nodes: Sequence[GraphNode], kernel: Kernel, blocks: int, *args: Any) -> None:
        """Put `kernel[blocks](*args)` in the place of operators that are neighbours on a stream."""
        old, everything = [each._node for each in nodes], self._graph._capture.nodes
        line = [node for node in everything if old and node.worker is old[0].worker]
        start = line.index(old[0]) if old and old[0] in line else 0
        if not old or line[start : start + len(old)] != old or not all(n.problem for n in nodes):
            found = [each.name for each in nodes]
            raise ArgumentError(f"replace: expected neighbouring operators in order, found {found}")
        task, execution = kernel._task(self._graph.device, blocks, args, {})
        execution.stands_for = [each.name for each in nodes]
        task.cost = structs.replace(task.cost, basis="uncalibrated")
        task.site = old[0].task.site
        task.allowed = frozenset().union(*(node.task.allowed for node in old))
        self._graph._replace(old, Node(task, old[0].worker))
        self._kernels.append(kernel)

    def _tensor(self, view: View) -> Tensor:
        return Tensor(self._host, self._graph.device, view, None, Format.ND)


def optimize(graph: Graph) -> list[Kernel]:
    """Run every engine's optimizers on a graph, in place. Gives the kernels that they put in."""
    expect(graph, Graph, "optimize")
    host = graph._host
    with host.lock:
        graph._check("optimize")
        host.call("optimize", 0)
        collector.collect()  # so that what the program can see does not depend on when it last ran
        editor = GraphEditor(graph)
        for optimizer in engines_of(host).optimizers:
            optimizer.optimize(editor)
    return editor._kernels
