"""What a graph stores."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import astuple

from ..core.task import Task
from ..core.worker import Worker
from ..memory.lease import Lease


class Template(Task, eq=False, gc=True):
    """A stored task, which each replay copies.

    A template keeps its body for as long as its graph lives, and the body may lead back to the
    graph. So, unlike other tasks, a template is visible to the cycle collector.
    """


@dataclass(eq=False)
class Node:
    task: Template
    worker: Worker
    """The stream that the task was captured on."""
    updatable: bool = False
    """Whether the node is in a task group."""
    updates: list[Task] = field(default_factory=list)
    """The replacements of the task that have been queued, but have not yet taken effect."""
    listeners: dict[object, Callable[[Task], None]] = field(default_factory=dict)
    """For each queued copy of the task, the function to call with a new replacement."""

    @classmethod
    def of(cls, task: Task, worker: Worker) -> "Node":
        for view in task.reads + task.writes:
            view.buffer.graph_uses += 1
            view.buffer.notes_drop = True
        return cls(Template(*astuple(task)), worker)


@dataclass(eq=False)
class NodeGroup:
    """The nodes of one `stream.task_group()` scope."""

    site: int
    nodes: list[Node] = field(default_factory=list)
    leases: list[Lease] = field(default_factory=list)
    """What was allocated in the scope of the update that is in effect."""
    updating_at: int | None = None
    """The site of the `stream.update` scope that is open now."""
