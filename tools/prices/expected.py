"""How long the model expects a profile's kernels to take."""

import contextlib
from collections.abc import Iterable

from ...device.chip import load_chip
from ...device.errors import ArgumentError
from ...kernels.engines.manager import Engines
from .profiled import Kernel, parse


def expected_ns(chip: str, kernels: Iterable[Kernel]) -> dict[Kernel, int]:
    """Price each kernel that matches an operator whose time was fitted to measurements."""
    times = {}
    with contextlib.ExitStack() as closing:
        engines = Engines(load_chip(chip), (), {}, closing)
        for kernel in kernels:
            with contextlib.suppress(ArgumentError):
                cost = parse(kernel).solve(engines)[0].cost
                if cost.basis in ("modelled", "extrapolated"):
                    times[kernel] = cost.ns
    return times
