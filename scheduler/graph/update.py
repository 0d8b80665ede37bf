"""Updates of a task group, which reach even the replays that are already queued."""

from collections.abc import Sequence

from ...device.errors import Code
from ...device.memory import Buffer, View
from ..check.checker import Checker
from ..core.clock import Steps
from ..core.task import RECORD, Body, Dependency, Task
from ..host.runtime import Runtime
from ..memory.block import Block
from .capture import Recording, is_updatable
from .nodes import Node, NodeGroup


class LatestArguments(Dependency):
    """Gives a replayed task the latest version of its node at the moment when it starts.

    Until then, the task counts as a user of every buffer that it may turn out to need.
    """

    def __init__(self, runtime: Runtime, node: Node) -> None:
        self._runtime = runtime
        self._node = node
        self._queued_as = node.task
        self._dropped = dropped_buffers(node.task)
        """The buffers that were dropped before the replay or the update was queued."""
        self._retained: tuple[View, ...] = ()

    def queued(self, task: Task) -> None:
        self._node.listeners[self] = self._retain
        for update in self._node.updates:
            self._retain(update)

    def wait(self, task: Task) -> Steps[Sequence[Task]]:
        if self._node.task is not self._queued_as:
            self._rebind(task, self._queued_as, self._node.task)
        self._stop_listening()
        if checker := self._runtime.slots.get(Checker):
            checker.check_replay(task, self._dropped)
        return super().wait(task)

    def cancel(self, task: Task) -> None:
        self._stop_listening()

    def _retain(self, update: Task) -> None:
        self._dropped |= dropped_buffers(update)
        self._retained += update.reads + update.writes
        self._runtime.retain(update.reads + update.writes)

    def _stop_listening(self) -> None:
        self._node.listeners.pop(self, None)
        self._runtime.release(self._retained, self._runtime.clock.now)
        self._retained = ()

    def _rebind(self, task: Task, old: Task, new: Task) -> None:
        """Give `task`, which is a copy of `old`, the work of `new`. An injected fault stays."""
        runtime = self._runtime
        runtime.retain(new.reads + new.writes)
        runtime.release(old.reads + old.writes, runtime.clock.now)
        task.name = new.name
        task.reads, task.writes = new.reads, new.writes
        task.body = new.body
        task.move = new.move
        task.invocation = new.invocation
        task.detail = new.detail
        if task.cost is old.cost:
            task.cost = new.cost
            task.stages = new.stages
        task.site = runtime.sites.replayed(new.site, runtime.sites.table[task.site].replayed_at)


class _Update(Dependency, Body):
    """Announces new tasks for a group when it is queued, and swaps them in when it runs."""

    def __init__(self, group: NodeGroup, update: Recording) -> None:
        self._group = group
        self._leases = update.leases
        self._pairs = list(zip(group.nodes, [node.task for node in update.nodes], strict=True))

    def queued(self, task: Task) -> None:
        for node, new in self._pairs:
            node.updates.append(new)
            for listener in node.listeners.values():
                listener(new)

    def cancel(self, task: Task) -> None:
        for node, new in self._pairs:
            node.updates.remove(new)

    def compute(self, task: Task) -> None:
        for node, new in self._pairs:
            node.task = new
            node.updates.remove(new)
        self._group.leases = self._leases


def update_task(group: NodeGroup, update: Recording) -> Task:
    """Return the task that replaces the group's tasks with those that `update` has stored."""
    if len(update.nodes) != len(group.nodes):
        counts = f"expected {len(group.nodes)} tasks, as in the group, found {len(update.nodes)}"
        raise update.error(f"stream.update: {counts}", Code.INTERNAL, group.site)
    for node in update.nodes:
        if not is_updatable(node.task):
            why = f"stream.update: expected operators or opaque tasks, found {node.task.name!r}"
            raise update.error(why, Code.TASK_TYPE, node.task.site)
        node.task.fusable = False
    swap = _Update(group, update)
    return Task("update", RECORD, body=swap, dependency=swap)


def dropped_buffers(task: Task) -> set[Buffer]:
    """Return the buffers of a task that the program has dropped, and that no pool keeps for it."""
    buffers = (view.buffer for view in task.reads + task.writes if not view.buffer.held)
    return {buffer for buffer in buffers if not _is_kept_for_graphs(buffer)}


def _is_kept_for_graphs(buffer: Buffer) -> bool:
    block = buffer.slots.get(Block)
    return block is not None and block.segment.serves_graphs and block.segment.memory.held
