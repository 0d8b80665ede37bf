"""Finds the site of a call: the line of the user's program that made it."""

import ast
import itertools
import linecache
import re
import sys
import sysconfig
import traceback
from enum import Enum
from types import CodeType, FrameType
from typing import Any

from msgspec.structs import replace

from ..trace.model import Site
from .cycle_collector import collector

_LIBRARIES = frozenset(
    {
        "npuloop",
        "asyncio",
        "anyio",
        "contextlib",
        "numpy",
        "queue",
        "runpy",
        "threading",
        "concurrent",
        "trio",
        "torch",
    }
)
_BUNDLED_PROGRAMS = ("npuloop.tools.demos", "npuloop.tools.bench", "npuloop.kernels.library")
_ASSIGNMENT = re.compile(r"\s*([\w.]+(?:\s*,\s*[\w.]+)*)\s*(?::[^=]*)?=(.*)")
_TORCH_PLUMBING = frozenset(
    {"torch._ops", "torch._tensor", "torch.overrides", "torch.utils._device", "torch.autograd",
     "torch.autograd.graph", "torch.autograd.function", "torch.distributed.c10d_logger",
     "torch.distributed.distributed_c10d"}
)  # fmt: skip
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
UNKNOWN = 0


class _Origin(Enum):
    """Whose code a frame runs."""

    USER = 0
    PACKAGE = 1
    SKIPPED = 2


class Sites:
    """Numbers the sites in the order in which they are first seen. `table` maps numbers back."""

    def __init__(self) -> None:
        self.table = [Site("<unknown>", 0, "", "")]
        # The key is a code object's id and an offset in it. Hashing the code object itself would
        # cost more than the rest of a launch.
        self._numbers: dict[tuple[int, int], int] = {}
        self._keep_ids_unique: list[CodeType] = []
        self._outer_lines: dict[int, frozenset[tuple[str, int]]] = {}
        """For a site: the file and line of each caller, when the site was first seen."""
        self.pairs: dict[int, tuple[int, int]] = {}
        """For a site from `with_library`: the sites of the user's line and of the library's."""
        self._inner_numbers: dict[tuple[int, int], tuple[int, _Origin]] = {}
        self._paired: dict[tuple[int, int, int], int] = {}

    def caller(self, depth: int) -> int:
        """Return the nearest line of user code that is at least `depth` frames up the stack."""
        frame: FrameType | None = sys._getframe(depth)
        while frame is not None:
            number = self._numbers.get((id(frame.f_code), frame.f_lasti))
            if number or (number is None and (number := self._number_of(frame))):
                return number
            frame = frame.f_back
        return UNKNOWN

    def with_library(self, depth: int) -> int:
        """Like `caller`. But if the call came through a library, remember a line on each side.

        The libraries are torch, whose lines are never sites, and the installed packages.
        """
        site = library = UNKNOWN
        frame: FrameType | None = sys._getframe(depth)
        while frame is not None:
            known = self._inner_numbers.get((id(frame.f_code), frame.f_lasti))
            number, origin = known or self._classify(frame)
            if origin is _Origin.USER:
                return self._pair(site or number, number, library) if library else number
            library = library or number
            if origin is _Origin.PACKAGE:
                site = site or number
            frame = frame.f_back
        return site

    def library_line(self, number: int) -> Site:
        """Return the innermost line of a library behind a site from `with_library`, if any."""
        return self.table[self.pairs.get(number, (UNKNOWN, UNKNOWN))[1]]

    def are_in_libraries(self, first: int, second: int) -> bool:
        """Return whether two sites lie in libraries, so that a site alone tells too little."""
        if first not in self.pairs or second not in self.pairs:
            return False
        one, other = (self.table[self.pairs[number][0]] for number in (first, second))
        return str(one) == str(other) or (one, other) != (self.table[first], self.table[second])

    def was_called_from(self, number: int, outer: Site) -> bool:
        return (outer.file, outer.line) in self._outer_lines.get(number, ())

    def awaiting(self, coroutine: Any) -> int:
        """Return the innermost line of user code at which a coroutine is suspended."""
        number = UNKNOWN
        while frame := getattr(coroutine, "cr_frame", None):
            number = self._number_of(frame) or number
            coroutine = coroutine.cr_await
        return number

    def replayed(self, captured: int, at: int) -> int:
        """Return the site of a task that was captured at one site and replayed at another."""
        if (key := (-captured, at)) not in self._numbers:
            self._numbers[key] = len(self.table)
            self.table.append(replace(self.table[captured], replayed_at=at))
        return self._numbers[key]

    def _number_of(self, frame: FrameType) -> int:
        key = id(frame.f_code), frame.f_lasti
        if key not in self._numbers:
            self._keep_ids_unique.append(frame.f_code)
            if is_library(frame):
                self._numbers[key] = UNKNOWN
            else:
                # Describe the site before numbering it, since Ctrl-C may interrupt the reading.
                self.table.append(_describe(frame))
                self._numbers[key] = len(self.table) - 1
                self._outer_lines[self._numbers[key]] = _outer_lines(frame)
        return self._numbers[key]

    def _classify(self, frame: FrameType) -> tuple[int, _Origin]:
        number = self._number_of(frame)
        module = str(frame.f_globals.get("__name__"))
        if number:
            is_installed = frame.f_code.co_filename.startswith(_INSTALLED)
            origin = _Origin.PACKAGE if is_installed else _Origin.USER
        else:
            origin = _Origin.SKIPPED
            if module.startswith("torch.") and module not in _TORCH_PLUMBING:
                self.table.append(_describe(frame))
                number = len(self.table) - 1
        self._inner_numbers[id(frame.f_code), frame.f_lasti] = number, origin
        return number, origin

    def _pair(self, site: int, user: int, library: int) -> int:
        if (key := (site, user, library)) not in self._paired:
            self.table.append(self.table[site])
            number = self._paired[key] = len(self.table) - 1
            self.pairs[number] = user, library
            self._outer_lines[number] = self._outer_lines[site]
        return self._paired[key]


def _outer_lines(frame: FrameType) -> frozenset[tuple[str, int]]:
    callers = traceback.walk_stack(frame.f_back) if frame.f_back else ()
    return frozenset((each.f_code.co_filename, line) for each, line in callers)


def is_library(frame: FrameType) -> bool:
    """Return whether a frame is in library code, which reports do not point to."""
    module = str(frame.f_globals.get("__name__"))
    return module.partition(".")[0] in _LIBRARIES and not module.startswith(_BUNDLED_PROGRAMS)


def _describe(frame: FrameType) -> Site:
    code, line = frame.f_code, frame.f_lineno or 0
    text = linecache.getline(code.co_filename, line)
    _, _, column, _ = next(itertools.islice(code.co_positions(), max(frame.f_lasti, 0) // 2, None))
    return Site(code.co_filename, line, text.strip(), _assigned(text.encode()[: column or 0]))


@collector.paused()
def _assigned(before: bytes) -> str:
    """Return the variable that a call is assigned to, given its line up to the call."""
    if not (statement := _ASSIGNMENT.fullmatch(before.decode(errors="replace"))):
        return ""
    targets = [target.strip() for target in statement[1].split(",")]
    try:
        values = ast.parse(f"[{statement[2]} 0]", mode="eval").body
    except SyntaxError:  # the call is inside another expression
        return ""
    earlier = values.elts[:-1] if isinstance(values, ast.List) else []
    if statement[2].rstrip()[-1:] not in ("", ",") or any(
        isinstance(e, ast.Starred) for e in earlier
    ):
        return ""
    return targets[len(earlier)] if len(earlier) < len(targets) else ""
