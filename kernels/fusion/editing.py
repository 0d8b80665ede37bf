"""The interface of a graph optimizer, and the editor through which it changes a captured graph."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from ...device.errors import ArgumentError
from ...device.memory import View
from ...scheduler.api.graph import Graph, captured_graph_of
from ...scheduler.api.handles import runtime_of
from ...scheduler.api.tensor import Tensor, unowned, view_of
from ...scheduler.graph.nodes import Node
from ..definitions.call import Call
from ..definitions.problem import Problem
from ..lifecycle import LifeCycle
from ..tile.launch import Kernel, dry_run_ns, replacement_task


@dataclass(eq=False)
class GraphNode:
    """One task of a captured graph.

    Attributes:
        name: The name of the task.
        problem: The call, if the task is an operator that may be replaced. None for other tasks,
            and for an operator that is in a task group or is watched for overflow.
        inputs: The tensors that the task reads.
        outputs: The tensors that the task writes.
        duration_ns: How long the task takes when it runs alone.
    """

    name: str
    problem: Problem | None
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    duration_ns: int
    _node: Node


def has_stage_plan(node: GraphNode) -> bool:
    """Return whether the node's engine planned it on the cube or vector cores."""
    return bool(node._node.task.stages)


def allow_same_findings(one: GraphNode, other: GraphNode) -> bool:
    """Return whether `allow` silences the same kinds of finding for both nodes."""
    return one._node.task.allowed == other._node.task.allowed


class GraphEditor:
    """A captured graph, as `GraphOptimizer.optimize` reads and changes it.

    Attributes:
        chip: The profile of the chip that the graph runs on.
    """

    def __init__(self, graph: Graph) -> None:
        self._device = graph.device
        self._graph = captured_graph_of(graph)
        self.chip = runtime_of(graph).chip
        self._kernels: list[Kernel] = []

    def streams(self) -> list[list[GraphNode]]:
        """List the graph's tasks as they are at this moment.

        Returns:
            One list for each captured stream, with its tasks in order.
        """
        streams: dict[object, list[GraphNode]] = {}
        for node in self._graph.nodes:
            task = node.task
            call = task.invocation
            if isinstance(call, Call) and task.fusable:
                problem = call.problem
                views = call.inputs, call.outputs
            else:
                problem = None
                views = task.reads, task.writes
            inputs, outputs = (tuple(map(self._tensor, each)) for each in views)
            graph_node = GraphNode(task.name, problem, inputs, outputs, task.cost.ns, node)
            streams.setdefault(node.worker, []).append(graph_node)
        return list(streams.values())

    def is_private(self, tensor: Tensor, nodes: Sequence[GraphNode]) -> bool:
        """Say whether a tensor is an intermediate that a replacement of `nodes` need not write.

        Args:
            tensor: An input or output of one of the nodes.
            nodes: The tasks that are to be replaced.

        Returns:
            True if the capture allocated the tensor, the program no longer holds it, and no other
            task of a graph uses it.
        """
        buffer = view_of(tensor).buffer
        tasks = [each._node.task for each in nodes]
        uses = Counter(view.buffer for task in tasks for view in task.reads + task.writes)
        leases = (lease for lease in self._graph.leases if lease.buffer is buffer)
        return uses[buffer] == buffer.graph_uses and any(not lease.sublease() for lease in leases)

    def duration_ns(self, kernel: Kernel, blocks: int, *args: Any) -> int:
        """Time `kernel[blocks](*args)` without running it on the graph's memory.

        Args:
            kernel: A tile kernel.
            blocks: The number of blocks to launch.
            *args: The kernel's arguments, after `core`.

        Returns:
            The duration in nanoseconds.

        Raises:
            ArgumentError: `blocks` or the arguments do not suit the kernel.
        """
        return dry_run_ns(kernel, self._device, blocks, args)

    def replace(self, nodes: Sequence[GraphNode], kernel: Kernel, blocks: int, *args: Any) -> None:
        """Put `kernel[blocks](*args)` in the place of some operators.

        Args:
            nodes: Operators that are neighbours on one stream, in order.
            kernel: A tile kernel that does their work.
            blocks: The number of blocks to launch.
            *args: The kernel's arguments, after `core`.

        Raises:
            ArgumentError: `nodes` is empty or not such neighbours, one has no `problem`, or
                `blocks` or the arguments do not suit the kernel.
        """
        old = [each._node for each in nodes]
        everything = self._graph.nodes
        on_stream = [node for node in everything if old and node.worker is old[0].worker]
        start = on_stream.index(old[0]) if old and old[0] in on_stream else 0
        if (
            not old
            or on_stream[start : start + len(old)] != old
            or not all(n.problem for n in nodes)
        ):
            found = [each.name for each in nodes]
            raise ArgumentError(f"replace: expected neighbouring operators in order, found {found}")
        task = replacement_task(kernel, self._device, blocks, args, [each.name for each in nodes])
        task.cost = structs.replace(task.cost, basis="uncalibrated")
        task.site = old[0].task.site
        task.allowed = frozenset().union(*(node.task.allowed for node in old))
        self._graph.replace_nodes(old, task)
        self._kernels.append(kernel)

    def _tensor(self, view: View) -> Tensor:
        return unowned(self._device, view)


def inserted_kernels(editor: GraphEditor) -> list[Kernel]:
    """Return the kernels that `replace` has put into the graph, in order."""
    return editor._kernels


class GraphOptimizer(LifeCycle):
    """A pass over captured graphs, which an `Engine` provides and `optimize` runs."""

    def optimize(self, graph: GraphEditor) -> None:
        """Edit a captured graph in place. A subclass must define this method.

        Args:
            graph: The editor of the graph.
        """
        raise NotImplementedError
