"""What the checker reports, and which reports fail a run."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from ...device.errors import ArgumentError, NpuError
from ..trace.model import Site

ERRORS: tuple[str, ...] = ("race", "host-race", "use-after-free", "uninitialized")
ERRORS += ("out-of-bounds", "misaligned", "pipe-race", "core-race", "flag")
ADVICE = ("blocking-call", "pageable-copy", "unrecorded-wait", "broad-wait", "leak", "stream-scope")

Kinds = frozenset[str]
allowed: ContextVar[Kinds] = ContextVar("npuloop.allowed", default=frozenset())

Party = tuple[str, str, Site]
"""A role such as "write", what did it, and where."""


@dataclass
class Finding:
    kind: str
    _headline: str
    _parties: Sequence[Party]
    _fixes: list[str]
    count: int = 1
    """How often these lines made this fault."""
    _step: int = field(default=0, compare=False)

    def _again(self, step: int) -> None:
        """A task or a call counts once, however many of its operands are at fault."""
        self.count += not step or step != self._step
        self._step = step

    @property
    def severity(self) -> Literal["error", "advice"]:
        return "advice" if self.kind in ADVICE else "error"

    @property
    def sites(self) -> tuple[str, ...]:
        """A "file:line" for each party."""
        return tuple(str(site) for _, _, site in self._parties)

    @property
    def fix(self) -> str:
        return "; and ".join(self._fixes)

    def __str__(self) -> str:
        rows = [(role, what, site.brief, site.text) for role, what, site in self._parties]
        widths = [max(len(cell) for cell in (*column, "fix")) for column in zip(*rows, strict=True)]
        times = f" ({self.count} times)" if self.count > 1 else ""
        lines = [f"{self.kind}: {self._headline}{times}"]
        lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += [f"  {'fix':{widths[0]}}  {fix}" for fix in self._fixes]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Finding {self.kind} at {', '.join(site.brief for *_, site in self._parties)}>"


class CheckError(NpuError):
    """A run ended with errors, or with advice that `strict` forbids."""

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__(report(findings))
        self.findings = findings

    def __reduce__(self) -> tuple[object, ...]:
        return CheckError, (self.findings,), self.__dict__


def report(findings: Iterable[Finding]) -> str:
    return "\n\n".join(map(str, findings))


class Findings:
    """One finding for each kind and set of lines, however often a loop repeats the fault."""

    def __init__(self, strict: Kinds) -> None:
        self._strict = strict
        self._found: dict[Hashable, Finding] = {}

    def __iter__(self) -> Iterator[Finding]:
        return iter(self._found.values())

    def failing(self) -> list[Finding]:
        return [found for found in self if found.severity == "error" or found.kind in self._strict]

    def find(self, kind: str, sites: Iterable[Site]) -> Finding | None:
        return self._found.get((kind, frozenset(map(str, sites))))

    def add(
        self, kind: str, headline: str, parties: Sequence[Party], fix: str, step: int = 0
    ) -> Finding:
        new = Finding(kind, headline, parties, [fix], _step=step)
        found = self._found.setdefault((kind, frozenset(new.sites)), new)
        if found is not new:
            found._again(step)
        return found

    def withdraw(self, finding: Finding) -> None:
        self._found.pop((finding.kind, frozenset(finding.sites)), None)


def to_kinds(kinds: Iterable[str] | str, known: Sequence[str], what: str) -> Kinds:
    given = list(kinds) if isinstance(kinds, list | tuple | set | frozenset) else [kinds]
    for kind in given:
        if kind not in known:
            raise ArgumentError(f"{what}: expected one of {', '.join(known)}, found {kind!r}")
    return frozenset(map(str, given))


@contextlib.contextmanager
def allow(kind: str, *more: str) -> Iterator[None]:
    """Do not report these kinds of finding for calls that this task makes in the scope."""
    token = allowed.set(allowed.get() | to_kinds((kind, *more), ERRORS + ADVICE, "allow"))
    try:
        yield
    finally:
        allowed.reset(token)
