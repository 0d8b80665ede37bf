"""The programs of `npuloop demo`.

Each `show` prints its result, and returns the trace to save. If there are several, each comes
under the ending that its file's name gets.
"""

from collections.abc import Callable
from typing import Any

from rich.console import Console

from ...scheduler.trace.trace import Trace
from . import kernel, llm, race, serve, server

DEMOS: dict[str, Callable[[Console, dict[str, Any]], Trace | dict[str, Trace]]] = {
    "serve": serve.show,
    "race": race.show,
    "kernel": kernel.show,
    "llm": llm.show,
    "server": server.show,
}
