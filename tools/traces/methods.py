"""The functions behind the methods of `Trace`, and the types that they return.

`scheduler.trace.trace` imports this module, and no other module of `tools`. Each name loads its
module on first use, so that a summary does not pay for the scheduler that a what-if needs.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .analysis.diff import Diff, diff
    from .analysis.explain import Explanation, explain
    from .analysis.moment import Moment, moment_at
    from .analysis.summary import Summary, summarize
    from .analysis.whatif import what_if
    from .exports.formats import export
    from .exports.page.writing import notebook_frame
    from .imports.opening import open_profile

__all__ = [
    "Diff",
    "Explanation",
    "Moment",
    "Summary",
    "diff",
    "explain",
    "export",
    "moment_at",
    "notebook_frame",
    "open_profile",
    "summarize",
    "what_if",
]

_NAMES_BY_MODULE = {
    ".analysis.diff": ("Diff", "diff"),
    ".analysis.explain": ("Explanation", "explain"),
    ".analysis.moment": ("Moment", "moment_at"),
    ".analysis.summary": ("Summary", "summarize"),
    ".analysis.whatif": ("what_if",),
    ".exports.formats": ("export",),
    ".exports.page.writing": ("notebook_frame",),
    ".imports.opening": ("open_profile",),
}

if not TYPE_CHECKING:  # a type checker would accept every misspelt name if it saw this

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                found = getattr(importlib.import_module(module, __package__), name)
                return globals().setdefault(name, found)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
