"""What an engine provides, in the vendor's life cycle."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...device.stages import StagePlan
from ..operators.problem import Problem

if TYPE_CHECKING:
    from ..fusion.editing import GraphEditor


class _Part:
    def initialize(self, options: Mapping[str, Any]) -> None:
        """Called once for each simulation, with its `engine_options`."""

    def finalize(self) -> None:
        """Called when that simulation ends."""


class KernelStore(_Part):
    """A library of kernels. An operator's values always come from its own numpy function."""

    def refusal(self, problem: Problem) -> str | None:
        """Why it cannot run this, or None if it can."""
        raise NotImplementedError

    def plan(self, problem: Problem) -> StagePlan | float:
        """The work on the cores, or a duration in microseconds."""
        raise NotImplementedError


class GraphOptimizer(_Part):
    def optimize(self, graph: "GraphEditor") -> None:
        """Edit a captured graph in place."""
        raise NotImplementedError


class Engine(_Part):
    """An operator goes to the first store that takes it, of the engines in order of `cost`."""

    name = "custom"
    cost = 0

    def kernel_stores(self) -> Mapping[str, KernelStore]:
        return {}

    def graph_optimizers(self) -> Mapping[str, GraphOptimizer]:
        return {}
