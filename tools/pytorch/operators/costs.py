"""The kernels that an ATen operator launches on the chip, and what each costs."""

from typing import NamedTuple

from .... import ops
from ....device.dtypes import DataType
from ....device.errors import ArgumentError
from ....kernels.definitions.arguments import plain
from ....kernels.definitions.problem import Problem
from ....kernels.definitions.spec import Spec
from ....kernels.engines.manager import Engines, Solution
from ...prices.call import Call
from .records import Arguments, NativeCall, Record
from .vendor_kernels import MAIN, Step


class Kernel(NamedTuple):
    name: str
    solution: Solution


class Kernels(NamedTuple):
    """The kernels of one call. Only the main one reads and writes, and the others take time."""

    before: list[Kernel]
    main: Kernel
    after: list[Kernel]


def price(
    engines: Engines, name: str, record: Record, arguments: Arguments, inputs: list[Spec],
    outputs: list[Spec],
) -> Kernels:  # fmt: skip
    """Return the kernels of a call of the ATen operator `name`.

    `arguments` has a `Spec` for each tensor on the device, and a number for each on the host.
    """
    outputs = outputs or [Spec((), DataType.FLOAT)]
    if record.steps and (steps := record.steps(arguments, outputs)):
        kernels = price_steps(engines, steps)
        at = [step.name for step in steps].index(MAIN)
        return Kernels(kernels[:at], kernels[at]._replace(name=name), kernels[at + 1 :])
    return Kernels([], Kernel(name, _solve(engines, name, record, arguments, inputs, outputs)), [])


def price_steps(engines: Engines, steps: list[Step]) -> list[Kernel]:
    return [Kernel(step.name, step.call.solve(engines)[0]) for step in steps]


def _solve(
    engines: Engines, name: str, record: Record, arguments: Arguments, inputs: list[Spec],
    outputs: list[Spec],
) -> Solution:  # fmt: skip
    """Price a call as the matching npuloop operator, or else as one of the vendor's kernels."""
    call = record.native(arguments, outputs[0]) if record.native else None
    solution = _solve_natively(engines, call) if call else None
    if solution and (
        record.is_always_native or solution.problem.outputs[0].size == outputs[0].size
    ):
        return solution
    if record.us:
        operator = ops.named(name.removesuffix("_"))
        problem = Problem(operator, engines.chip, {"inputs": tuple(inputs)}, None, tuple(outputs))
        return engines.priced(problem, record.us(arguments))
    multiplications = record.multiplications(arguments, outputs[0]) if record.multiplications else 0
    kind = record.timed_as if inputs else "estimate"
    return Call(kind, inputs, {"multiplications": multiplications}, (*outputs,)).solve(engines)[0]


def _solve_natively(engines: Engines, call: NativeCall) -> Solution | None:
    """Return None if our operator refuses these types or shapes, which torch's accepts."""
    operator, *args = call
    try:
        return engines.solve(operator, plain(args))
    except ArgumentError:
        return None
