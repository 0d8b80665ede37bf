"""Sends a run's dumps to their sinks."""

import os
from collections.abc import Callable

from ....device.errors import DumpError
from .config import Dump
from .sinks import Folder, Sink


class Output:
    """A dump that fails must not change the run. So the failure is kept, and raised at the end."""

    def __init__(self) -> None:
        self.failure: DumpError | None = None
        self._sinks: dict[int | str, Sink] = {}

    def begin(self, dump: Dump) -> None:
        """Open the dump's sink, even if nothing is ever written to it."""
        self._send(dump, lambda sink: None, "the first task")

    def write(self, dump: Dump, name: str, data: bytes) -> None:
        self._send(dump, lambda sink: sink.write(name, data), name)

    def print(self, dump: Dump, text: str) -> None:
        self._send(dump, lambda sink: sink.print(text), "a kernel's print")

    def _send(self, dump: Dump, use: Callable[[Sink], object], what: str) -> None:
        key = id(dump.to) if isinstance(dump.to, Sink) else os.path.abspath(dump.to)
        try:
            if key not in self._sinks:
                self._sinks[key] = dump.to if isinstance(dump.to, Sink) else Folder(dump.to)
                self._sinks[key].begin()
            if not self.failure:
                use(self._sinks[key])
        except Exception as error:
            why = error if isinstance(error, DumpError) else f"the sink raised {error!r}"
            self.failure = DumpError(f"{why}; nothing was dumped from {what} on")
            self.failure.__cause__ = None if isinstance(error, DumpError) else error
