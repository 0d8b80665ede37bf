"""The classes that a plugin subclasses to provide an engine. They follow the vendor's design."""

from collections.abc import Mapping

from ...device.stages import StagePlan
from ..definitions.problem import Problem
from ..fusion.editing import GraphOptimizer
from ..lifecycle import LifeCycle


class KernelStore(LifeCycle):
    """A library of kernels, which says which operators it runs and how long they take.

    An operator's values always come from its own numpy function. The answers of a store are
    cached, so they must depend on the problem alone.
    """

    def refusal(self, problem: Problem) -> str | None:
        """Say whether this store can run an operator. A subclass must define this method.

        Args:
            problem: The call, with a `Spec` for each tensor.

        Returns:
            None if the store can run it. Otherwise the reason, which follows the engine's name in
            an error message, such as "has no kernel for int4".
        """
        raise NotImplementedError

    def plan(self, problem: Problem) -> StagePlan | float:
        """Describe the kernel for a problem. A subclass must define this method.

        Args:
            problem: A call that `refusal` has accepted.

        Returns:
            The work on the cores, or a duration in microseconds.
        """
        raise NotImplementedError


class Engine(LifeCycle):
    """A plugin that provides kernel stores and graph optimizers.

    The engines are tried in order of `cost`, and an operator goes to the first store that takes it.

    Attributes:
        name: The name in errors and in `exclude_engines`. An engine replaces a built-in or
            installed engine of the same name.
        cost: The engine's place in the order, lowest first. The built-in engines have 1 to 3.
    """

    name = "custom"
    cost = 0

    def kernel_stores(self) -> Mapping[str, KernelStore]:
        """List the engine's kernel stores. This is called once, after `initialize`.

        Returns:
            The stores by name, in the order in which to try them. By default there are none.
        """
        return {}

    def graph_optimizers(self) -> Mapping[str, GraphOptimizer]:
        """List the engine's graph optimizers. This is called once, after `kernel_stores`.

        Returns:
            The optimizers by name, in the order in which to run them. By default there are none.
        """
        return {}
