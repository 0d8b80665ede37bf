"""What all the blocks of one kernel run share: its settings, and the reporting of its faults."""

import functools
import itertools
from collections.abc import Sequence
from typing import NoReturn

from ...device.errors import NpuError
from ...device.memory import View
from ...scheduler.api.device import Device
from ...scheduler.api.handles import runtime_of
from ...scheduler.check.findings import Finding, Findings
from ...scheduler.check.known_values import are_known, forget
from ...scheduler.core.task import Task
from ...scheduler.debug.dumps.config import KERNEL_DATA
from ...scheduler.debug.dumps.dumps import Dumper
from .known_values import KnownValues

_Parties = Sequence[tuple[str, int]]
"""The lines that a finding names: the role of each, such as "read", and its site."""


class KernelStopped(BaseException):
    """Ends a kernel after a fatal fault, which has already been reported as a finding."""


class RunContext:
    """The settings and the findings of one run of a kernel."""

    def __init__(self, device: Device, task: Task, dry: bool) -> None:
        """A `dry` run only issues instructions: it computes no values and checks no accesses."""
        runtime = runtime_of(device)
        self._all_findings = runtime.slots.get(Findings)
        """The findings of the whole simulation, or None if checks are off."""
        self.device = device
        self.task = task
        self.chip = runtime.chip
        self.values = runtime.values and not dry
        """Whether all instructions compute their results."""
        self.known_values = None if runtime.values or dry else KnownValues(runtime, task)
        self.checks_accesses = self._all_findings is not None and not dry
        self.ids = itertools.count(1)
        """Instruction ids, which rise in the order of issue."""
        self.sites = runtime.sites.table
        self.caller = runtime.sites.caller
        """Finds the kernel's current line, skipping a given number of frames."""
        self.site = functools.partial(runtime.sites.caller, 2)
        """Finds the kernel's current line, from any function of this package."""
        self.watch = runtime.slots[Dumper].watches.get(task)
        dump = self.watch.dump if self.watch else None
        printed_kinds = dump.kernel_data if dump else KERNEL_DATA
        self.kernel_data = () if dry else printed_kinds
        """The kinds of debug output to keep, such as "printf"."""
        self.is_watched = dump is not None
        """Whether a dump or the overflow detection watches the task. Only then are `read` and
        `written` filled."""
        self.read: set[View] = set()
        self.written: set[View] = set()
        self.stopped = ""
        """Why the kernel ended early, if it did."""
        self._findings: dict[tuple[str, int, int], Finding] = {}
        """The findings so far, by their kind and their first and last sites."""

    @property
    def has_guessed(self) -> bool:
        """Whether the kernel has taken zero for an unknown number that may steer it."""
        return self.known_values is not None and self.known_values.has_guessed

    def knows(self, views: Sequence[View]) -> bool:
        """Whether these views hold true values now."""
        if self.known_values is None:
            return self.values
        is_known = not self.has_guessed and are_known(views)
        self.known_values.has_used_values |= is_known
        return is_known

    @property
    def would_repeat(self) -> bool:
        """Whether the run depended on no value and left only its time and its accesses."""
        known = self.known_values
        if not known or known.has_used_values or known.has_guessed:
            return False
        return not (self._findings or self.stopped or self.watch)

    def guess(self, call: str, unknown: View, written: View) -> None:
        """`call` returns a count that depends on `unknown`, and writes some part of `written`."""
        if self.known_values is None:
            raise NpuError(f"core.{call}: a kernel that is only being timed has no values to count")
        self.known_values.guess(unknown.buffer, self.site())
        forget([written])

    def count_if_repeated(self, kind: str, first: int, second: int, instruction_id: int) -> bool:
        """If these two sites already have this finding, count it once more and return True."""
        found = self._findings.get((kind, first, second))
        if found and self._all_findings:
            self._all_findings.repeat(found, instruction_id)
        return found is not None

    def fault(self, kind: str, headline: str, parties: _Parties, fix: str) -> None:
        """Report a finding, unless checks are off or the program allows it. The kernel goes on."""
        if self._all_findings and kind not in self.task.allowed and not self.has_guessed:
            named = [(role, self.task.name, self.sites[site]) for role, site in parties]
            found = self._all_findings.add(kind, headline, named, fix)
            self._findings[kind, parties[0][1], parties[-1][1]] = found

    def stop(self, kind: str, headline: str, parties: _Parties, fix: str) -> NoReturn:
        """Report a finding and end the kernel. If it cannot be reported, fail the task."""
        if not self._all_findings or kind in self.task.allowed:
            raise NpuError(f"{headline}, at {self.sites[parties[0][1]].brief}; {fix}")
        self.fault(kind, headline, parties, fix)
        self.stopped = f"{kind}: {headline}"
        raise KernelStopped
