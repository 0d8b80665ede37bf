"""Running the engines' graph optimizers on a captured graph."""

from ...device.errors import expect
from ...scheduler.api.graph import Graph, captured_graph_of
from ...scheduler.api.handles import runtime_of
from ...scheduler.core.cycle_collector import collector
from ..fusion.editing import GraphEditor, inserted_kernels
from ..tile.launch import Kernel
from .manager import engines_of


def optimize(graph: Graph) -> list[Kernel]:
    """Run every engine's optimizers on a graph, in place. This takes no simulated time.

    The built-in optimizer fuses element-wise operators, and a matmul just before them.

    Args:
        graph: A graph whose capture has ended.

    Returns:
        The kernels that the optimizers put into the graph.

    Raises:
        ArgumentError: `graph` is not a `Graph`, or can no longer be used.
        CaptureError: The graph is still being captured.
    """
    expect(graph, Graph, "optimize")
    runtime = runtime_of(graph)
    with runtime.lock:
        captured_graph_of(graph).expect_usable("optimize")
        runtime.call("optimize", 0)
        # Which tensors the program still holds must not depend on when the collector last ran.
        collector.collect()
        editor = GraphEditor(graph)
        for optimizer in engines_of(runtime).optimizers:
            optimizer.optimize(editor)
    return inserted_kernels(editor)
