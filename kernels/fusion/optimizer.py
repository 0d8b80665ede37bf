"""Finds the runs of operators that one kernel can do, and replaces those that it does faster."""

import itertools
from collections.abc import Iterator, Sequence

from ...device.dtypes import DataType
from ..catalogue.matmul import matmul
from ..engines.contract import GraphOptimizer
from ..operators.problem import FLOATS
from .chain import Chain, result_of
from .editing import GraphEditor, GraphNode
from .generator import generate

_LONGEST = 32


class Fusion(GraphOptimizer):
    def optimize(self, graph: GraphEditor) -> None:
        for stream in graph.streams():
            for before, run in _runs(stream):
                if not (before and _leads(before, run) and _fuse(graph, before, run)):
                    _fuse(graph, None, run)


def _fuse(graph: GraphEditor, head: GraphNode | None, run: list[GraphNode]) -> bool:
    nodes = [head, *run] if head else run
    if len(nodes) < 2:
        return False
    chain = Chain(run, lambda tensor: graph.is_private(tensor, nodes))
    launch = generate(graph.chip, "_".join(node.name for node in nodes), chain, head)
    if not launch or graph.duration_ns(*launch) >= sum(node.duration_ns for node in nodes):
        return False
    graph.replace(nodes, *launch)
    return True


def _runs(stream: list[GraphNode]) -> Iterator[tuple[GraphNode | None, list[GraphNode]]]:
    """Each run of element-wise operators that can share a loop, and the task before it."""
    at = 0
    while at < len(stream):
        run: list[GraphNode] = []
        for node in stream[at : at + _LONGEST]:
            if not (_is_traceable(node) and _can_follow(node, run)):
                break
            run.append(node)
        if run:
            yield stream[at - 1] if at else None, run
        at += max(len(run), 1)


def _is_traceable(node: GraphNode) -> bool:
    dtypes = {tensor._view.dtype for tensor in (*node.inputs, *node.outputs)}
    return dtypes <= {*FLOATS, DataType.BOOL} and _on_cores(node) and result_of(node) is not None


def _on_cores(node: GraphNode) -> bool:
    """What a stub, a plugin or the AI CPU has taken stays with it."""
    return bool(node.problem and node._node.task.stages and node.outputs[0].size)


def _can_follow(node: GraphNode, run: Sequence[GraphNode]) -> bool:
    """Tile by tile, an element may depend only on elements at its own place."""
    first, nodes = (run or [node])[0], [*run, node]
    if node.outputs[0].shape != first.outputs[0].shape:
        return False
    written = {tensor._view for each in nodes for tensor in each.outputs}
    touched = written | {tensor._view for each in nodes for tensor in each.inputs}
    pairs = itertools.product(written, touched)
    alike = node._node.task.allowed == first._node.task.allowed
    return alike and all(one == other or not one.overlaps(other) for one, other in pairs)


def _leads(head: GraphNode, run: list[GraphNode]) -> bool:
    """Whether it is a plain matmul by one matrix, whose product the run takes."""
    if not (_on_cores(head) and head.problem and head.problem.operator is matmul):
        return False
    if len(head.inputs) != 2 or head.inputs[1].ndim != 2 or not head.inputs[1].size:
        return False
    written = [tensor._view for node in (head, *run) for tensor in node.outputs]
    return (
        any(tensor._view == written[0] for node in run for tensor in node.inputs)
        and not any(tensor._view.overlaps(view) for tensor in head.inputs for view in written)
        and all(tensor.format.name == "ND" for tensor in head.problem.inputs)
        and _can_follow(run[-1], [_output_only(head), *run[:-1]])
    )


def _output_only(node: GraphNode) -> GraphNode:
    return GraphNode(node.name, node.problem, (), node.outputs, node.duration_ns, node._node)
