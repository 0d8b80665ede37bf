"""The three ways to learn that device work is done: await it, block on it, or poll it."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

from .host import Host
from .task import Task
from .worker import Worker


class Waitable:
    _host: Host
    _noun: str

    def _outstanding(self, call: str) -> tuple[list[Task], list[Worker]]:
        """The tasks to wait for as things stand, and the workers whose failures then surface."""
        raise NotImplementedError

    def __await__(self) -> Generator[Any, None, None]:
        """Wait while other host tasks run. Cancelling the wait never cancels device work."""
        return self._wait().__await__()

    async def _wait(self) -> None:
        call = f"await {self._noun}"
        tasks, workers = self._outstanding(call)
        self._host.call(call, self._host.chip.sync_call_ns)
        with self._waiting(call, tasks, workers):
            await self._host.wait(call, tasks)

    def synchronize(self) -> None:
        """Block the host, and with it the event loop, until the work queued so far is done."""
        call = f"{self._noun}.synchronize"
        tasks, workers = self._outstanding(call)
        self._host.call(call, self._host.chip.sync_call_ns)
        with self._waiting(call, tasks, workers):
            self._host.block(call, tasks)

    def query(self) -> bool:
        """Whether the work queued so far is done."""
        call = f"{self._noun}.query"
        tasks, _ = self._outstanding(call)
        self._host.call(call, self._host.chip.query_call_ns)
        if done := all(task.done for task in tasks):
            self._host.hear(tasks)
        return done

    @contextlib.contextmanager
    def _waiting(self, call: str, tasks: list[Task], workers: list[Worker]) -> Iterator[None]:
        yield
        for worker in workers:
            worker.raise_failure()
