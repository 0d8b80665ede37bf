"""The state of one block of a running kernel."""

from collections.abc import Iterable

from ...device.memory import View
from ...scheduler.api.tensor import Tensor, view_on
from .context import RunContext
from .local import Local, Memories, view_of
from .pipes import AccessCheck, Instruction, Pipes
from .printing import PrintArea

Operand = Tensor | Local
Fault = tuple[str, str, str]
"""The kind of a finding, its text, and its fix."""


class BlockState:
    """The pipes, local memories and print area of one block. `Core` is its public face.

    In a mixed kernel, the cube core and each vector core have a `BlockState` of their own.
    """

    def __init__(
        self, context: RunContext, check: AccessCheck | None, unit: str, index: int, count: int,
        number: int,
    ) -> None:  # fmt: skip
        """`index` and `count` go by the blocks of this `unit`, and `number` by all the blocks."""
        chip = context.chip
        cores = chip.cube_cores if unit == "cube" else chip.vector_cores
        self.context = context
        self.unit = unit
        self.index = index
        self.count = count
        self.label = f"{unit} block {index}"
        self.physical_core = unit, index % cores
        self.in_first_round = index < cores
        """Whether the block can start at once, with no earlier block on its physical core."""
        self.cycle_ns = 1000 / chip.clock_mhz
        self.pipes = Pipes(context, check, unit, number, self.label)
        self.memories = Memories(context, unit)
        self.print_area = PrintArea(context)

    def scalar_work(self, cycles: float) -> None:
        self.pipes.issue_scalar(Instruction("scalar", cycles * self.cycle_ns))

    def fault(self, kind: str, what: str, fix: str, site: int = 0) -> None:
        """Report a finding at `site`, or else at the kernel's current line."""
        parties = [("call", site or self.context.site())]
        self.context.fault(kind, f"{self.label}: {what}", parties, fix)

    def report(self, faults: Iterable[Fault]) -> None:
        for each in faults:
            self.fault(*each)

    def operand(self, operand: Operand) -> tuple[View, str]:
        """The view behind an operand, and its memory. Device memory is "gm"."""
        if isinstance(operand, Local):
            return view_of(operand), operand.memory
        return view_on(self.context.device, operand, "a kernel's operand", False), "gm"
