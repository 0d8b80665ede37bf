"""Python's cycle collector, which all the simulations in a process share."""

import contextlib
import gc
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

# The retries are bounded, since a finalizer in another thread may need a lock that we hold.
_TRIES = 2000
_RETRY_S = 0.001


class _Collector:
    """Tells finalizers whether the cycle collector is what called them.

    All simulations share one `gc` callback. If each had its own, removing one during a collection
    would make Python skip the next.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._watchers = 0
        self.thread: int | None = None
        """The thread in which a collection is running."""
        self._asking: set[int] = set()
        """The threads that have asked for a full collection, and have not yet had one."""

    def watch(self) -> None:
        with self._lock:
            self._watchers += 1
            if self._watchers == 1:
                self.thread = None
                gc.callbacks.append(self._on_collection)

    def unwatch(self) -> None:
        with self._lock:
            self._watchers -= 1
            if not self._watchers:
                gc.callbacks.remove(self._on_collection)

    def runs_here(self) -> bool:
        """Return whether a collection is running in the calling thread."""
        return self.thread == threading.get_ident()

    def collect(self) -> None:
        """Run a full collection. `gc.collect()` does nothing while another thread collects."""
        self._asking.add(me := threading.get_ident())
        for _ in range(_TRIES):
            gc.collect()
            if me not in self._asking or self.runs_here() or not self._watchers:
                return
            time.sleep(_RETRY_S)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Prevent collections while code is parsed, or while another thread's frames are read.

        Python 3.11 may collect in the middle of either, and so run code that corrupts them.
        """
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
        self.thread = me if phase == "start" else None
        if info["generation"] == 2:
            self._asking.discard(me)


collector = _Collector()
