"""The three ways to learn that device work is done: await it, block on it, or poll it."""

import contextlib
import math
from collections.abc import Generator, Iterator
from typing import Any

from ...device.errors import ArgumentError, Code, WaitTimeoutError
from ..core.task import Task
from ..core.worker import Worker
from ..host.strand import HostCall
from ..host.waits import await_tasks, block_on_tasks, synchronize_host
from .handles import Handle, exclusive


class Waitable(Handle):
    """The base of streams, events and devices."""

    _noun: str
    _timeout_code = Code.SYNC_TIMEOUT

    def _outstanding(self, call: str) -> tuple[list[Task], list[Worker]]:
        """Return the tasks to wait for now, and the workers whose failures the wait reports."""
        raise NotImplementedError

    def __await__(self) -> Generator[Any, None, None]:
        """Wait for the work queued so far, while other host tasks run.

        Cancelling the wait never cancels the device's work.

        Raises:
            TaskError: A task has failed, and no other wait has reported it.
        """
        return self._wait().__await__()

    async def _wait(self) -> None:
        runtime, name = self._runtime, f"await {self._noun}"
        with runtime.lock:
            tasks, workers = self._outstanding(name)
            call = runtime.call(name, runtime.chip.sync_call_ns)
        with self._waiting(call, tasks, workers):
            await await_tasks(runtime, call, tasks)

    @exclusive
    def synchronize(self, timeout_ms: float | None = None) -> None:
        """Block this thread, and any event loop on it, until the work queued so far is done.

        Args:
            timeout_ms: The longest wait, in simulated milliseconds. None or -1 waits for ever.

        Raises:
            TimeoutError: The timeout expired. The work is not cancelled.
            TaskError: A task has failed, and no other wait has reported it.
            CaptureError: The work is being captured, so it will not run.
            DeadlockError: The work can never end.
        """
        runtime, name = self._runtime, f"{self._noun}.synchronize"
        timeout_ns = None
        if timeout_ms not in (None, -1):
            if not isinstance(timeout_ms, int | float) or not 0 < timeout_ms < math.inf:
                why = f"{name}: expected a timeout above 0 ms, or None, found {timeout_ms!r}"
                raise ArgumentError(why, Code.RT_PARAM_INVALID)
            timeout_ns = round(timeout_ms * 1e6)
        tasks, workers = self._outstanding(name)
        call = runtime.call(name, runtime.chip.sync_call_ns)
        with self._waiting(call, tasks, workers):
            if not block_on_tasks(runtime, call, tasks, timeout_ns):
                why = f"{name}: the work was not done after {timeout_ms:g} ms, and runs on"
                raise WaitTimeoutError(why, self._timeout_code)

    @exclusive
    def query(self) -> bool:
        """Return whether the work queued so far is done. A true result counts as a wait for it.

        Raises:
            TaskError: A failure has stopped the device. Outside stop mode, a query reports none.
            CaptureError: The work is being captured, so it will not run.
        """
        runtime, name = self._runtime, f"{self._noun}.query"
        tasks, workers = self._outstanding(name)
        call = runtime.call(name, runtime.chip.query_call_ns)
        if workers and workers[0].hardware.stopped_by:
            workers[0].raise_failure()
        if done := all(task.done for task in tasks):
            synchronize_host(runtime, call, tasks)
        return done

    @contextlib.contextmanager
    def _waiting(self, call: HostCall, tasks: list[Task], workers: list[Worker]) -> Iterator[None]:
        """Surround a wait. If the wait ends normally, raise the failure that it must report."""
        yield
        with self._runtime.lock:
            for worker in workers:
                worker.raise_failure(tasks)
