"""A simulation's dumps: which configuration applies, and which tasks are being watched."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from ....device.errors import DumpError, known_words
from ...core.observers import Observer
from ...core.task import COLLECTIVE, KERNEL, Task
from ...core.worker import Worker
from ...host.runtime import Runtime
from .config import FAULTS, KINDS, Dump, to_dump
from .output import Output
from .schema import header_type
from .sinks import Sink
from .watch import ChosenTensors, LaunchRecords, Watch

DumpLike = Dump | str | os.PathLike[str] | Sink | None
_scopes: ContextVar[tuple[tuple["Dumper", Dump | None], ...]] = ContextVar(
    "npuloop.dump", default=()
)


class Dumper(Observer):
    """Watches the tasks that may be dumped. It observes only once a dump has been configured.

    It is kept in `runtime.slots`.
    """

    def __init__(self, runtime: Runtime, default: DumpLike) -> None:
        self.step = 0
        self.output = Output()
        self.watches: dict[Task, Watch] = {}
        self._runtime = runtime
        self._launch_counts = Counter[tuple[int | None, str]]()
        self._launch_records = LaunchRecords()
        self._default = self.accept(default)

    @property
    def config(self) -> Dump | None:
        """The configuration that applies to the calling code."""
        return next((dump for owner, dump in _scopes.get()[::-1] if owner is self), self._default)

    def accept(self, given: DumpLike) -> Dump | None:
        """Turn what the program gave into a `Dump`, or raise if this run cannot write it."""
        if dump := to_dump(given):
            if not self._runtime.values and {"operator", "overflow"} & set(dump.kinds):
                raise DumpError("with values=False there are no tensors to dump")
            if (dump.data == "tensor" and dump.kinds) or set(FAULTS) & set(dump.kinds):
                header_type()  # If protobuf is missing, this raises now and not in the run.
            self._runtime.observers.add(self)
        return dump

    def task_queued(self, task: Task, worker: Worker) -> None:
        if task.kind not in (KERNEL, COLLECTIVE) and not isinstance(task.invocation, ChosenTensors):
            return
        # Every task gets its number, dumped or not, so that a filter does not rename any.
        device = worker.actor.device
        number = self._launch_counts[device, task.name]
        self._launch_counts.update((device, name) for name in (task.name, *task.replaces))
        if dump := self.config:
            self.output.begin(dump)
            step = task.replay[1] if task.replay else self.step
            self.watches[task] = Watch(
                self._runtime, self.output, self._launch_records, dump, task, worker, number, step
            )

    def task_started(self, task: Task) -> None:
        """A tile kernel writes as it starts."""
        if task.runs_at_start and (watch := self.watches.get(task)):
            watch.save_inputs(task)

    def task_ended(self, task: Task, ready_ns: int, predecessors: Sequence[Task]) -> None:
        if watch := self.watches.get(task):
            watch.save_inputs(task)

    def task_retired(self, task: Task) -> None:
        if (watch := self.watches.pop(task, None)) and not task.discarded:
            watch.write(task)


class Dumps:
    """`sim.dump` controls the dumps of a run.

    The configuration that applies when a task is queued decides whether the task is dumped.
    """

    def __init__(self, dumper: Dumper) -> None:
        self._dumper = dumper

    @property
    def step(self) -> int:
        """The number that `Dump(steps=)` filters by. The program sets it.

        For the tasks of a graph, the number of the replay is used instead.
        """
        return self._dumper.step

    @step.setter
    def step(self, step: int) -> None:
        self._dumper.step = step

    @property
    def config(self) -> Dump | None:
        """The configuration that applies to the calling task, or None if dumps are off."""
        return self._dumper.config

    def is_on(self, kind: str = "operator") -> bool:
        """Return whether a kind of dump is on for the calling task.

        Args:
            kind: One of the kinds of `Dump`. As in the vendor's runtime, "detail" turns
                "args_exception" on too.

        Raises:
            ArgumentError: The kind is unknown.
        """
        known_words([kind], KINDS, "dump.is_on")
        kinds = self.config.kinds if self.config else ()
        return kind in kinds or (kind == "args_exception" and "detail" in kinds)

    @contextlib.contextmanager
    def scope(self, dump: DumpLike) -> Iterator[None]:
        """Use another configuration for the tasks that this task queues in a `with` scope.

        Args:
            dump: A `Dump`, a folder, a sink, the vendor's JSON file, or None to dump nothing.

        Raises:
            DumpError: The configuration cannot be read, or needs values that the run lacks.
        """
        token = _scopes.set((*_scopes.get(), (self._dumper, self._dumper.accept(dump))))
        try:
            yield
        finally:
            _scopes.reset(token)
