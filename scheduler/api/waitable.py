"""The three ways to learn that device work is done: await it, block on it, or poll it."""

import contextlib
import math
from collections.abc import Generator, Iterator
from typing import Any

from ...device.errors import ArgumentError, Code, WaitTimeoutError
from ..core.task import Task
from ..core.worker import Worker
from ..host.runtime import Host, exclusive


class Waitable:
    _host: Host
    _noun: str
    _timeout_code = Code.SYNC_TIMEOUT

    def _outstanding(self, call: str) -> tuple[list[Task], list[Worker]]:
        """The tasks to wait for as things stand, and the workers whose failures then surface."""
        raise NotImplementedError

    def __await__(self) -> Generator[Any, None, None]:
        """Wait while other host tasks run. Cancelling the wait never cancels device work."""
        return self._wait().__await__()

    async def _wait(self) -> None:
        call = f"await {self._noun}"
        with self._host.lock:
            tasks, workers = self._outstanding(call)
            self._host.call(call, self._host.chip.sync_call_ns)
        with self._waiting(call, tasks, workers):
            await self._host.wait(call, tasks)

    @exclusive
    def synchronize(self, timeout_ms: float | None = None) -> None:
        """Block this thread, and any loop on it, until the work queued so far is done.

        A timeout raises `TimeoutError` and cancels nothing. None or -1 waits for ever.
        """
        call, timeout_ns = f"{self._noun}.synchronize", None
        if timeout_ms not in (None, -1):
            if not isinstance(timeout_ms, int | float) or not 0 < timeout_ms < math.inf:
                why = f"{call}: expected a timeout above 0 ms, or None, found {timeout_ms!r}"
                raise ArgumentError(why, Code.RT_PARAM_INVALID)
            timeout_ns = round(timeout_ms * 1e6)
        tasks, workers = self._outstanding(call)
        self._host.call(call, self._host.chip.sync_call_ns)
        with self._waiting(call, tasks, workers):
            if not self._host.block(call, tasks, timeout_ns):
                why = f"{call}: the work was not done after {timeout_ms:g} ms, and runs on"
                raise WaitTimeoutError(why, self._timeout_code)

    @exclusive
    def query(self) -> bool:
        """Whether the work queued so far is done. It reports a failure only in stop mode."""
        call = f"{self._noun}.query"
        tasks, workers = self._outstanding(call)
        self._host.call(call, self._host.chip.query_call_ns)
        if workers and workers[0].hardware.stopped_by:
            workers[0].raise_failure()
        if done := all(task.done for task in tasks):
            self._host.hear(tasks)
        return done

    @contextlib.contextmanager
    def _waiting(self, call: str, tasks: list[Task], workers: list[Worker]) -> Iterator[None]:
        yield
        with self._host.lock:
            for worker in workers:
                worker.raise_failure(tasks)
