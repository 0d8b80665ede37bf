"""Python's cycle collector, which all the simulations in a process share."""

import contextlib
import gc
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

# Bounded, since a finalizer in the other thread may need a lock that ours holds.
_TRIES, _RETRY_S = 2000, 0.001


class _Collector:
    """One callback serves all: removing one during a collection makes Python skip the next."""

    def __init__(self) -> None:
        self._lock, self._watchers = threading.RLock(), 0
        self._thread: int | None = None
        self._asking: set[int] = set()

    def watch(self) -> None:
        with self._lock:
            self._watchers += 1
            if self._watchers == 1:
                self._thread = None
                gc.callbacks.append(self._on_collection)

    def unwatch(self) -> None:
        with self._lock:
            self._watchers -= 1
            if not self._watchers:
                gc.callbacks.remove(self._on_collection)

    def runs_here(self) -> bool:
        return self._thread == threading.get_ident()

    def collect(self) -> None:
        """`gc.collect()` does nothing while another thread is collecting, so try until it has."""
        self._asking.add(me := threading.get_ident())
        for _ in range(_TRIES):
            gc.collect()
            if me not in self._asking or self.runs_here() or not self._watchers:
                return
            time.sleep(_RETRY_S)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For parsing, and for reading another thread's frames. Python 3.11 may collect in the
        middle of either, and so run other code that corrupts them."""
        with self._lock:
            pauses = sys.version_info < (3, 12) and gc.isenabled()
            try:
                if pauses:
                    gc.disable()
                yield
            finally:
                if pauses:
                    gc.enable()

    def _on_collection(self, phase: str, info: dict[str, Any]) -> None:
        me = threading.get_ident()
        self._thread = me if phase == "start" else None
        if info["generation"] == 2:
            self._asking.discard(me)


collector = _Collector()
