"""Findings: what the checks report, and which of those reports fail a run."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from ...device.errors import NpuError, known_words
from ...device.text import printable, printable_lines
from ..trace.model import Report, Site

ERRORS = (
    "race", "host-race", "use-after-free", "uninitialized",
    "out-of-bounds", "misaligned", "pipe-race", "core-race", "flag",
)  # fmt: skip
STRICT_BY_DEFAULT = (
    "blocking-call", "pageable-copy", "unrecorded-wait", "broad-wait", "leak", "stream-scope",
)  # fmt: skip
"""The advice that `strict=True` forbids. It never grows, so that a new kind fails no old test."""
ADVICE = (
    *STRICT_BY_DEFAULT, "hidden-race", "missing-record-stream", "lost-overlap", "chip-refuses",
    "unknown-value",
)  # fmt: skip

Kinds = frozenset[str]
allowed: ContextVar[Kinds] = ContextVar("npuloop.allowed", default=frozenset())
"""The kinds that `allow` has switched off for the running code."""

Party = tuple[str, str, Site]
"""One line of a finding: a role such as "write", the task or call that had it, and its site."""
Accesses = tuple[tuple[str, int], ...]
"""The role and the span's id of each access that a finding was first made for."""


class StoredFinding(Struct, frozen=True):
    """A finding on its way from one process to another."""

    kind: str
    headline: str
    parties: list[Party]
    fixes: list[str]
    count: int
    accesses: Accesses = ()


@dataclass
class Finding:
    """An error or a piece of advice. `str(finding)` gives the whole report.

    Attributes:
        kind: What was found, such as "race" or "blocking-call".
        count: How many times the same lines caused it.
    """

    kind: str
    _headline: str
    _parties: Sequence[Party]
    _fixes: list[str]
    count: int = 1
    _last_step: int = field(default=0, compare=False)
    _accesses: Accesses = field(default=(), compare=False)

    @property
    def severity(self) -> Literal["error", "advice"]:
        """An "error" always fails the run. "advice" fails it only under `strict`."""
        return "advice" if self.kind in ADVICE else "error"

    @property
    def sites(self) -> tuple[str, ...]:
        """The "file:line" of each line of the program that the finding involves."""
        return tuple(str(site) for _, _, site in self._parties)

    @property
    def fix(self) -> str:
        """The suggested change to the program."""
        return "; and ".join(self._fixes)

    def __str__(self) -> str:
        rows = [
            [printable(cell) for cell in (role, what, site.brief, site.text)]
            for role, what, site in self._parties
        ]
        widths = [max(len(cell) for cell in (*column, "fix")) for column in zip(*rows, strict=True)]
        times = f" ({self.count} times)" if self.count > 1 else ""
        lines = [f"{self.kind}: {self._headline}{times}"]
        lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += [f"  {'fix':{widths[0]}}  {fix}" for fix in self._fixes]
        return printable_lines(lines)

    def __repr__(self) -> str:
        return f"<Finding {self.kind} at {', '.join(site.brief for *_, site in self._parties)}>"


def to_stored(finding: Finding) -> StoredFinding:
    parts = finding._headline, list(finding._parties), finding._fixes
    return StoredFinding(finding.kind, *parts, finding.count, finding._accesses)


class CheckError(NpuError):
    """A run ended with errors, or with advice that `strict` forbids.

    Attributes:
        findings: The findings that failed the run.
    """

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__(report(findings))
        self.findings = findings

    def __reduce__(self) -> tuple[object, ...]:
        return CheckError, (self.findings,), self.__dict__


def report(findings: Iterable[Finding]) -> str:
    return "\n\n".join(map(str, findings))


class Findings:
    """The findings of a run. They are in `runtime.slots`, unless checks are off.

    There is one finding for each kind and set of lines, however often a loop repeats the fault.
    """

    def __init__(self, strict: Kinds) -> None:
        self._strict = strict
        self._found: dict[Hashable, Finding] = {}
        self.by_shortcut: dict[Hashable, Finding] = {}
        """Some findings, under keys that are quicker to make than a whole report."""

    def __iter__(self) -> Iterator[Finding]:
        return iter(self._found.values())

    def failing(self) -> list[Finding]:
        return [found for found in self if found.severity == "error" or found.kind in self._strict]

    def take(self) -> list[Finding]:
        """Remove and return the findings so far. The same lines can then cause a new one."""
        taken = list(self)
        self._found.clear()
        self.by_shortcut.clear()
        return taken

    def add(
        self,
        kind: str,
        headline: str,
        parties: Sequence[Party],
        fix: str,
        step: int = 0,
        accesses: Accesses = (),
    ) -> Finding:
        new = Finding(kind, headline, parties, [fix], _last_step=step, _accesses=accesses)
        found = self._found.setdefault((kind, frozenset(new.sites)), new)
        if found is not new:
            self.repeat(found, step)
        return found

    def restore(self, findings: Iterable[StoredFinding]) -> None:
        """Add the findings of other processes. One that several processes share appears once."""
        for stored in findings:
            found = self.add(
                stored.kind, stored.headline, stored.parties, stored.fixes[0], 0, stored.accesses
            )
            found.count += stored.count - 1
            for fix in stored.fixes:
                self.add_fix(found, fix)

    def reports(self) -> list[Report]:
        return [
            Report(each.kind, each.severity, each.sites, each.fix, str(each), each._accesses)
            for each in self
        ]

    def repeat(self, finding: Finding, step: int) -> None:
        """Count the fault again. One task or call, whose id is `step`, counts only once."""
        if not step or step != finding._last_step:
            finding.count += 1
        finding._last_step = step

    def add_fix(self, finding: Finding, fix: str) -> None:
        if fix not in finding._fixes:
            finding._fixes.append(fix)

    def withdraw(self, finding: Finding) -> None:
        self._found.pop((finding.kind, frozenset(finding.sites)), None)


@contextlib.contextmanager
def allow(kind: str, *more: str) -> Iterator[None]:
    """Switch off some kinds of finding for the calls that this task makes in a `with` scope.

    Args:
        kind: A kind of error or advice, such as "race".
        *more: Further kinds.

    Raises:
        ArgumentError: A kind is unknown.
    """
    token = allowed.set(allowed.get() | known_words((kind, *more), ERRORS + ADVICE, "allow"))
    try:
        yield
    finally:
        allowed.reset(token)
