"""Finds the site of a call: the line of the user's program that made it."""

import ast
import itertools
import linecache
import re
import sys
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
UNKNOWN = 0


class Sites:
    """Numbers the sites in the order in which they are first seen. `table` maps numbers back."""

    def __init__(self) -> None:
        self.table = [Site("<unknown>", 0, "", "")]
        # The key is a code object's id and an offset in it. Hashing the code object itself would
        # cost more than the rest of a launch.
        self._numbers: dict[tuple[int, int], int] = {}
        self._keep_ids_unique: list[CodeType] = []

    def caller(self, depth: int) -> int:
        """Return the nearest line of user code that is at least `depth` frames up the stack."""
        frame: FrameType | None = sys._getframe(depth)
        while frame is not None:
            number = self._numbers.get((id(frame.f_code), frame.f_lasti))
            if number or (number is None and (number := self._number_of(frame))):
                return number
            frame = frame.f_back
        return UNKNOWN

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
        return self._numbers[key]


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
