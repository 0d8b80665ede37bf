"""What a kernel computes and reads in a run with `values=False`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...device.known import is_known_at, is_small, mark
from ...device.memory import Buffer, View
from ...scheduler.check.known_values import advise_on_unknown, are_known, forget
from ...scheduler.core.task import Task
from ...scheduler.host.runtime import Runtime
from .picked import Picked


class KnownValues:
    """The state of one run of a kernel."""

    def __init__(self, runtime: Runtime, task: Task) -> None:
        self._runtime = runtime
        self._task = task
        self._has_read_unknown = False
        """The kernel's own code may carry such a number into any later instruction."""
        self.has_guessed = False
        """Whether an unknown number may have chosen an address, a length or a branch."""
        self.has_used_values = False
        """Whether the kernel's code has read a known value, or the kernel has stored one."""

    def execute(
        self, reads: Sequence[View], writes: Sequence[View], compute: Callable[[], object]
    ) -> None:
        if not self._has_read_unknown and all(map(_is_known, reads)) and all(map(is_small, writes)):
            compute()
            for view in writes:
                mark(view, True)
                self.has_used_values |= bool(view.buffer.address)
        else:
            forget(writes)

    def read(self, element: View) -> Any:
        """An integer is taken to steer the kernel. A float does so only if it is tested."""
        if are_known([element]):
            self.has_used_values = True
            return element.array()[()]
        self._has_read_unknown = True
        site = self._runtime.sites.caller(2)
        if "float" not in str(element.dtype):
            self.guess(element.buffer, site)
            return element.dtype.stored.type(0)
        zero = _UnknownFloat(0)
        zero.on_test = lambda: self.guess(element.buffer, site)
        return zero

    def guess(self, buffer: Buffer, site: int) -> None:
        """Note that zeros stand for unknown values of `buffer`, and may steer the kernel."""
        if not self.has_guessed and "unknown-value" not in self._task.allowed:
            advise_on_unknown(self._runtime, buffer, self._task.name, site)
        self._has_read_unknown = self.has_guessed = True


def _is_known(read: View) -> bool:
    if type(read) is Picked:
        return read.picked is not None and is_known_at(read.buffer, read.picked)
    return are_known([read])


class _UnknownFloat(np.float32):
    """A zero that stays unknown through arithmetic, and tells when it decides something."""

    on_test: Callable[[], None]


def _tested(name: str) -> Callable[..., Any]:
    def method(self: _UnknownFloat, *others: Any) -> Any:
        self.on_test()
        return getattr(np.float32(0), name)(*others)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(_UnknownFloat, f"__{_name}__", lambda self, other: self)
    setattr(_UnknownFloat, f"__r{_name}__", lambda self, other: self)
for _name in ("neg", "abs"):
    setattr(_UnknownFloat, f"__{_name}__", lambda self: self)
for _name in ("bool", "int", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(_UnknownFloat, f"__{_name}__", _tested(f"__{_name}__"))
