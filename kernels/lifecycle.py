"""The life cycle that engines, kernel stores and graph optimizers share."""

from collections.abc import Mapping
from typing import Any


class LifeCycle:
    """A part of a plugin, which each simulation initializes once and finalizes once."""

    def initialize(self, options: Mapping[str, Any]) -> None:
        """Prepare for a simulation. Its first operator, or `optimize`, calls this method.

        An exception from this method reaches the program as an `NpuError`.

        Args:
            options: The simulation's `engine_options`.
        """

    def finalize(self) -> None:
        """Clean up when the simulation ends. This is called only if `initialize` succeeded."""
