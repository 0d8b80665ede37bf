"""Runs a program once for each device, each time as a process of its own."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from ..host.process import Process
from ..host.runtime import Runtime
from ..loops.virtual import VirtualLoop
from ..stdlib.threads import RankThread

Program = Callable[[int], Coroutine[Any, Any, Any]]


def run_ranks(runtime: Runtime, count: int, program: Program) -> list[Any]:
    """Run `program(rank)` for each rank. If one raises, cancel the others and raise its error."""
    results: list[Any] = [None] * count
    errors: list[BaseException] = []
    tasks: list[asyncio.Task[Any]] = []

    def run_rank(rank: int) -> None:
        if errors:
            return
        loop = VirtualLoop(runtime)
        tasks.append(task := loop.create_task(program(rank)))
        try:
            try:
                results[rank] = loop.run_until_complete(task)
            except BaseException as error:
                fail(rank, error)
            loop.shut_down()
        except BaseException as error:
            fail(rank, error)

    def fail(rank: int, error: BaseException) -> None:
        if not errors:
            error.add_note(f"This was raised on rank {rank}")
            errors.append(error)
            for task in tasks:
                with contextlib.suppress(RuntimeError):  # That rank's loop has closed.
                    task.get_loop().call_soon_threadsafe(task.cancel)

    threads = [RankThread(target=run_rank, args=(rank,), daemon=True) for rank in range(count)]
    runtime.main_process.has_peers = True
    for rank, thread in enumerate(threads):
        thread.name = f"rank {rank}"
        thread.process = Process(rank)
        runtime.processes.append(thread.process)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        for thread in threads:
            runtime.processes.remove(thread.process)
    if errors:
        raise errors.pop()
    return results
