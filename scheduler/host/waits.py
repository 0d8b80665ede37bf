"""How the host waits for device tasks: by blocking its thread, or by awaiting."""

import functools
from collections.abc import Callable, Sequence

from ..core.clock import Action
from ..core.task import Task
from ..core.worker import Worker
from .baton import Condition
from .runtime import Runtime
from .strand import HostCall, Wake
from .thread import Wait


def block_on_tasks(
    runtime: Runtime, call: HostCall, tasks: Sequence[Task], timeout_ns: int | None = None
) -> bool:
    """Block the calling thread until it learns that `tasks` are done. Return False on a timeout."""
    outcomes: list[bool] = []
    listeners: list[Action] = []

    def end(is_done: bool) -> None:
        outcomes.append(is_done)
        while listeners:
            listeners.pop()()

    _when_host_learns(runtime, tasks, lambda: end(True))
    if timeout_ns is not None:
        runtime.clock.at(runtime.clock.now + timeout_ns, lambda: end(False))
    _block(runtime, Wait(call.name, call.site), outcomes.__len__, listeners.append, "device", tasks)
    if outcomes[0]:
        synchronize_host(runtime, call, tasks)
    return outcomes[0]


def block_while_queue_is_full(runtime: Runtime, call: HostCall, worker: Worker) -> None:
    while blocker := worker.blocker_if_full():
        wait = Wait("a full queue", call.site)
        _block(runtime, wait, lambda: blocker.done, blocker.when_done, "queue full", (blocker,))


async def await_tasks(runtime: Runtime, call: HostCall, tasks: Sequence[Task]) -> None:
    """Let other host tasks run until the host learns that `tasks` are done."""
    driver = runtime.driver
    try:
        await driver.wait(call.name, tasks, functools.partial(_when_host_learns, runtime, tasks))
    except BaseException:
        if driver.has_loop:
            for hook in runtime.observers.host_wait_cancelled:
                hook(tasks, runtime.sites.caller(1))
        raise
    with runtime.lock:
        synchronize_host(runtime, call, tasks)


def synchronize_host(runtime: Runtime, call: HostCall, tasks: Sequence[Task]) -> None:
    """Order all that the calling strand does from now on after `tasks`."""
    for hook in runtime.observers.host_synchronized:
        hook(tasks, call.site)


def _block(
    runtime: Runtime, wait: Wait, condition: Condition, subscribe: Callable[[Action], None],
    cause: str, tasks: Sequence[Task],
) -> None:  # fmt: skip
    name, site = wait.call, wait.site
    clock = runtime.clock
    start = clock.now
    runtime.block_until(condition, wait, subscribe)
    for hook in runtime.observers.host_blocked:
        hook(name, site, start, tasks)
    # A call that did not have to wait gets a span too, because in a what-if it may have to.
    if (after := tuple([task.id for task in tasks])) or clock.now > start:
        runtime.record_span(name, "blocked", site, start, Wake(cause, after, start, clock.now))


def _when_host_learns(runtime: Runtime, tasks: Sequence[Task], action: Action) -> None:
    """Run `action` once all `tasks` have ended, and the news has had time to reach the host."""
    pending = [task for task in tasks if not task.done]

    def check() -> None:
        while pending:
            if not (task := pending.pop()).done:
                task.when_done(check)
                return
        wake_ns = runtime.chip.wake_ns
        if runtime.fuzzer:
            wake_ns = runtime.fuzzer.latency(wake_ns)
        learns_ns = max((task.end_ns + wake_ns for task in tasks), default=0)
        runtime.clock.at(max(learns_ns, runtime.clock.now), action)

    check()
