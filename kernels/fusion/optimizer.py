"""Finds runs of operators that one kernel can do, and replaces a run if that kernel is faster."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from ...device.dtypes import DataType
from ...scheduler.api.tensor import view_of
from ..definitions.spec import FLOATS
from .chain import Chain, result_of
from .editing import GraphEditor, GraphNode, GraphOptimizer, allow_same_findings, has_stage_plan
from .generator import generate

_LONGEST_RUN = 32


class Fusion(GraphOptimizer):
    """The vector engine's optimizer. It fuses element-wise operators, and a matmul before them."""

    def optimize(self, graph: GraphEditor) -> None:
        for stream in graph.streams():
            for before, run in _elementwise_runs(stream):
                if not (before and _is_fusable_matmul(before, run) and _fuse(graph, before, run)):
                    _fuse(graph, None, run)


def _fuse(graph: GraphEditor, head: GraphNode | None, run: list[GraphNode]) -> bool:
    """Replace `run`, and the matmul `head` if there is one. Return whether that was done."""
    nodes = [head, *run] if head else run
    if len(nodes) < 2:
        return False
    chain = Chain(run, lambda tensor: graph.is_private(tensor, nodes))
    launch = generate(graph.chip, "_".join(node.name for node in nodes), chain, head)
    if not launch or graph.duration_ns(*launch) >= sum(node.duration_ns for node in nodes):
        return False
    graph.replace(nodes, *launch)
    return True


def _elementwise_runs(
    stream: list[GraphNode],
) -> Iterator[tuple[GraphNode | None, list[GraphNode]]]:
    """Yield each run of element-wise operators that can share a loop, after the task before it."""
    at = 0
    while at < len(stream):
        run: list[GraphNode] = []
        for node in stream[at : at + _LONGEST_RUN]:
            if not (_is_traceable(node) and _can_follow(node, run)):
                break
            run.append(node)
        if run:
            yield stream[at - 1] if at else None, run
        at += max(len(run), 1)


def _is_traceable(node: GraphNode) -> bool:
    dtypes = {view_of(tensor).dtype for tensor in (*node.inputs, *node.outputs)}
    return dtypes <= {*FLOATS, DataType.BOOL} and _on_cores(node) and result_of(node) is not None


def _on_cores(node: GraphNode) -> bool:
    """Exclude operators that a stub, a plugin or the AI CPU has taken. They stay with it."""
    return bool(node.problem and has_stage_plan(node) and node.outputs[0].size)


def _can_follow(node: GraphNode, run: Sequence[GraphNode]) -> bool:
    """Return whether `node` can join the loop of `run`.

    The loop works tile by tile, so an element may depend only on elements at its own position.
    """
    nodes = [*run, node]
    first = nodes[0]
    if node.outputs[0].shape != first.outputs[0].shape:
        return False
    written = {view_of(tensor) for each in nodes for tensor in each.outputs}
    touched = written | {view_of(tensor) for each in nodes for tensor in each.inputs}
    pairs = itertools.product(written, touched)
    alike = allow_same_findings(node, first)
    return alike and all(one == other or not one.overlaps(other) for one, other in pairs)


def _is_fusable_matmul(head: GraphNode, run: list[GraphNode]) -> bool:
    """Return whether `head` is a plain `ops.matmul` by one matrix, whose product `run` reads."""
    if not (_on_cores(head) and head.problem):
        return False
    if not (head.problem.operator.built_in and head.problem.operator.name == "matmul"):
        return False
    if len(head.inputs) != 2 or head.inputs[1].ndim != 2 or not head.inputs[1].size:
        return False
    written = [view_of(tensor) for node in (head, *run) for tensor in node.outputs]
    return (
        any(view_of(tensor) == written[0] for node in run for tensor in node.inputs)
        and not any(view_of(tensor).overlaps(view) for tensor in head.inputs for view in written)
        and all(tensor.format.name == "ND" for tensor in head.problem.inputs)
        and _can_follow(run[-1], [dataclasses.replace(head, inputs=()), *run[:-1]])
    )
