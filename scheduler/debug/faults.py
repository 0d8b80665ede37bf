"""Faults that a test injects into a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from msgspec.structs import replace

from ...device.errors import ArgumentError, Code, OutOfMemoryError, expect, whole_number
from ...device.memory import Buffer
from ..core.clock import Steps, forever
from ..core.observers import Observer, Observers
from ..core.sites import Sites
from ..core.task import RECORD, WAIT, Dependency, Task
from ..core.worker import Worker


class InjectedFault(Exception):
    """The cause of a `TaskError` that `sim.faults.fail` asked for."""


class _Hang(Dependency):
    """Takes the place of the task's own dependency, and never ends."""

    def __init__(self, replaced: Dependency | None) -> None:
        self._replaced = replaced

    def wait(self, task: Task) -> Steps[Sequence[Task]]:
        return forever()

    def cancel(self, task: Task) -> None:
        if self._replaced:
            self._replaced.cancel(task)

    def describe(self, task: Task, sites: Sites) -> str:
        return "hangs, as sim.faults.hang asked"


@dataclass
class _Rule:
    fault: Literal["fail", "hang", "slow", "refuse"]
    pattern: str
    stream: str | None
    nth: int | None
    factor: float = 1
    matches: int = 0

    def hits(self, name: str, stream: str | None) -> bool:
        """Count a match, and return whether it is one that gets the fault."""
        if not fnmatchcase(name, self.pattern) or self.stream not in (None, stream):
            return False
        self.matches += 1
        return self.nth in (None, self.matches)


class FaultInjector(Observer):
    """Applies the rules of `sim.faults`. It starts to observe when it gets its first rule."""

    def __init__(self, observers: Observers) -> None:
        self._observers = observers
        self._rules: list[_Rule] = []

    def add(self, rule: _Rule) -> None:
        expect(rule.pattern, str, f"faults.{rule.fault} name")
        rule.stream = getattr(rule.stream, "name", rule.stream)
        if rule.nth is not None:
            whole_number(rule.nth, f"faults.{rule.fault} nth", 1)
        self._rules.append(rule)
        self._observers.add(self)

    def task_queued(self, task: Task, worker: Worker) -> None:
        if task.kind in (RECORD, WAIT):
            return
        for rule in self._rules:
            if rule.fault == "refuse" or not rule.hits(task.name, worker.name):
                continue
            if rule.fault == "fail":
                task.error = InjectedFault("sim.faults.fail asked for it")
            elif rule.fault == "hang":
                task.dependency = _Hang(task.dependency)
            else:
                task.cost = replace(task.cost, ns=round(task.cost.ns * rule.factor), basis="given")

    def buffer_requested(self, buffer: Buffer) -> None:
        if buffer.device is None:
            return
        # Every rule must count the match, so this is a list and not a lazy `any`.
        if [
            rule for rule in self._rules if rule.fault == "refuse" and rule.hits(buffer.name, None)
        ]:
            raise OutOfMemoryError(
                f"out of memory for {buffer.name!r}, as sim.faults.refuse_allocation asked",
                Code.OUT_OF_MEMORY,
            )

    def unused_rules(self) -> list[str]:
        unused = [rule for rule in self._rules if rule.matches < (rule.nth or 1)]
        return [f"{rule.fault} {rule.pattern!r}" for rule in unused]


class Faults:
    """`sim.faults` injects faults into the tasks and allocations that come after each call.

    A fault that never strikes raises `NpuError` when the run ends.
    """

    def __init__(self, injector: FaultInjector) -> None:
        self._injector = injector

    def fail(self, name: str, *, stream: str | None = None, nth: int | None = 1) -> None:
        """Make a task fail. It takes its time, writes nothing, and a wait raises `TaskError`.

        Args:
            name: The task's name, or a glob.
            stream: If given, only the tasks on the stream of this name can match.
            nth: Which match fails, counted from 1. None means every match.

        Raises:
            ArgumentError: `name` is not a string, or `nth` is less than 1.
        """
        self._injector.add(_Rule("fail", name, stream, nth))

    def hang(self, name: str, *, stream: str | None = None, nth: int | None = 1) -> None:
        """Make a task hang. It never starts, and holds its stream until the stream is aborted.

        Args:
            name: The task's name, or a glob.
            stream: If given, only the tasks on the stream of this name can match.
            nth: Which match hangs, counted from 1. None means every match.

        Raises:
            ArgumentError: `name` is not a string, or `nth` is less than 1.
        """
        self._injector.add(_Rule("hang", name, stream, nth))

    def slow(
        self, name: str, factor: float, *, stream: str | None = None, nth: int | None = 1
    ) -> None:
        """Multiply the duration of a task.

        Args:
            name: The task's name, or a glob.
            factor: The multiplier, which is 0 or more.
            stream: If given, only the tasks on the stream of this name can match.
            nth: Which match is slowed, counted from 1. None means every match.

        Raises:
            ArgumentError: `name` is not a string, `factor` is negative, or `nth` is less than 1.
        """
        if not isinstance(factor, int | float) or not 0 <= factor < math.inf:
            raise ArgumentError(f"faults.slow: expected a factor of 0 or more, found {factor!r}")
        self._injector.add(_Rule("slow", name, stream, nth, factor))

    def refuse_allocation(self, name: str = "*", *, nth: int | None = 1) -> None:
        """Make an allocation of device memory raise `OutOfMemoryError`.

        Args:
            name: The tensor's name, or a glob.
            nth: Which match is refused, counted from 1. None means every match.

        Raises:
            ArgumentError: `name` is not a string, or `nth` is less than 1.
        """
        self._injector.add(_Rule("refuse", name, None, nth))
