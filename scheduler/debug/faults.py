"""Faults that a test asks for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from msgspec.structs import replace

from ...device.errors import ArgumentError, Code, OutOfMemoryError, expect, whole_number
from ..core.clock import forever
from ..core.task import Gate, Task


class InjectedFault(Exception):
    pass


class _Hang(Gate):
    async def enter(self, task: Task) -> Sequence[Task]:
        await forever()
        return ()

    def describe(self, task: Task) -> str:
        return "hangs, as sim.faults.hang asked"


@dataclass
class _Rule:
    fault: str
    pattern: str
    stream: str | None
    nth: int | None
    factor: float = 1
    seen: int = 0

    def hits(self, name: str, stream: str | None) -> bool:
        if not fnmatchcase(name, self.pattern) or self.stream not in (None, stream):
            return False
        self.seen += 1
        return self.nth in (None, self.seen)


class Faults:
    """Each rule picks by name, which may be a glob, among what is queued from then on.

    It hits the `nth` match, or with `nth=None` every one.
    """

    def __init__(self) -> None:
        self._rules: list[_Rule] = []

    def fail(self, name: str, *, stream: str | None = None, nth: int | None = 1) -> None:
        """The task takes its time, writes nothing, and surfaces as `TaskError`."""
        self._add(_Rule("fail", name, stream, nth))

    def hang(self, name: str, *, stream: str | None = None, nth: int | None = 1) -> None:
        """The task never starts, until its stream is aborted."""
        self._add(_Rule("hang", name, stream, nth))

    def slow(
        self, name: str, factor: float, *, stream: str | None = None, nth: int | None = 1
    ) -> None:
        if not isinstance(factor, int | float) or not 0 <= factor < math.inf:
            raise ArgumentError(f"faults.slow: expected a factor of 0 or more, found {factor!r}")
        self._add(_Rule("slow", name, stream, nth, factor))

    def refuse_allocation(self, name: str = "*", *, nth: int | None = 1) -> None:
        """Allocating the device tensor of that name raises `OutOfMemoryError`."""
        self._add(_Rule("refuse", name, None, nth))

    def _add(self, rule: _Rule) -> None:
        expect(rule.pattern, str, f"faults.{rule.fault} name")
        rule.stream = getattr(rule.stream, "name", rule.stream)
        if rule.nth is not None:
            whole_number(rule.nth, f"faults.{rule.fault} nth", 1)
        self._rules.append(rule)

    def _apply(self, task: Task, stream: str) -> None:
        for rule in self._rules:
            if rule.fault == "refuse" or task.kind in ("record", "wait"):
                continue
            if not rule.hits(task.name, stream):
                continue
            if rule.fault == "fail":
                task.run = fail
            elif rule.fault == "hang":
                task.gate = _Hang()
            else:
                task.cost = replace(task.cost, ns=round(task.cost.ns * rule.factor), basis="given")

    def _allow_allocation(self, name: str) -> None:
        if [rule for rule in self._rules if rule.fault == "refuse" and rule.hits(name, None)]:
            raise OutOfMemoryError(
                f"out of memory for {name!r}, as sim.faults.refuse_allocation asked",
                Code.OUT_OF_MEMORY,
            )

    def _unused(self) -> list[str]:
        return [
            f"{rule.fault} {rule.pattern!r}" for rule in self._rules if rule.seen < (rule.nth or 1)
        ]


def fail() -> None:
    raise InjectedFault("sim.faults.fail asked for it")
