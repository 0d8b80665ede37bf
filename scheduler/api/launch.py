"""Puts a task on a stream, or into the graph that the stream is capturing."""

from ...device.errors import ArgumentError, Code
from ..check import advice
from ..core.task import Task
from ..core.worker import Worker
from ..graph.capture import Recording
from ..host.runtime import Runtime
from ..host.strand import HostCall
from ..host.waits import block_on_tasks, block_while_queue_is_full


def launch(
    runtime: Runtime,
    call: HostCall,
    worker: Worker,
    task: Task,
    blocking: bool = False,
    pageable: bool = False,
) -> None:
    """Queue `task` as the last step of `call`. If the stream is capturing, store it instead.

    With `blocking`, the host then waits for the task, and raises its failure. `pageable` says that
    it blocks only because the memory is pageable, which earns advice. The caller holds the lock.
    """
    task.site = call.site
    if runtime.observers.task_launched:
        for hook in runtime.observers.task_launched:
            hook(task, worker)
    if Recording in worker.slots:
        worker.slots[Recording].add(task, worker)
        return
    if len(worker.pending) >= runtime.chip.queue_depth:
        block_while_queue_is_full(runtime, call, worker)
    worker.enqueue(task, call.id)
    if blocking:
        block_on_tasks(runtime, call, [task])
        if pageable:
            advice.pageable_copy(runtime, call, task, runtime.clock.now - call.start_ns)
        worker.raise_failure([task])


def expect_alive(worker: Worker, call: str) -> None:
    if worker.destroyed:
        raise ArgumentError(f"{call}: {worker.name!r} has been destroyed", Code.INVALID_HANDLE)


def expect_running(worker: Worker, call: str, code: Code = Code.STREAM_CAPTURING) -> None:
    """Raise unless the stream runs its tasks: it is neither destroyed nor storing them."""
    expect_alive(worker, call)
    if recording := worker.slots.get(Recording):
        why = f"{call} cannot be used on {worker.name!r} now: its tasks are being stored, not run"
        raise recording.error(why, code)
