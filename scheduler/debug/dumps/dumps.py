"""A simulation's dumps: which are on, and which queued tasks they watch."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ....device.errors import DumpError, NpuError
from ...check.findings import to_kinds
from ...core.task import Task
from .config import FAULTS, KINDS, Dump, to_dump
from .ring import Ring
from .schema import header_type
from .sinks import Folder, Sink
from .watch import Chosen, Launched, Watch

if TYPE_CHECKING:
    from ...core.worker import Worker
    from ...host.runtime import Host

DumpLike = Dump | str | os.PathLike[str] | Sink | None
_scopes: ContextVar[tuple[tuple["Dumps", Dump | None], ...]] = ContextVar(
    "npuloop.dump", default=()
)
_OPERATOR_RECORDS, _SIZE_WORDS = 209_715, 60_000  # as the vendor's runtime keeps


class Dumps:
    """`sim.dump`. What is on when a task is queued decides whether it is dumped."""

    def __init__(self, host: "Host") -> None:
        self.step = 0
        """What `Dump(steps=)` filters by, for the program to set. A graph counts its replays."""
        self._host, self._default = host, None
        self._in_use: list[Dump] = []
        """Empty until a dump is configured, which workers check before all else."""
        self._numbers, self._sinks = Counter[tuple[int | None, str]](), dict[Any, Sink]()
        self._operators: Ring[Launched] = Ring(_OPERATOR_RECORDS)
        self._sizes: Ring[tuple[int, ...]] = Ring(_SIZE_WORDS)
        self._graph: tuple[str, int, int] | None = None
        """The name and the number of the graph that is being replayed, and which replay it is."""
        self._failure: NpuError | None = None

    _default: Dump | None

    @property
    def config(self) -> Dump | None:
        """What holds for the calling task."""
        return next((dump for owner, dump in _scopes.get()[::-1] if owner is self), self._default)

    def is_on(self, kind: str = "operator") -> bool:
        """As the vendor has it, "detail" turns "args_exception" on too."""
        to_kinds([kind], KINDS, "dump.is_on")
        kinds = self.config.kinds if self.config else ()
        return kind in kinds or (kind == "args_exception" and "detail" in kinds)

    @contextlib.contextmanager
    def scope(self, dump: DumpLike) -> Iterator[None]:
        """Use another configuration, or None, for what this task queues in the scope."""
        token = _scopes.set((*_scopes.get(), (self, self._accept(dump))))
        try:
            yield
        finally:
            _scopes.reset(token)

    def _accept(self, given: DumpLike) -> Dump | None:
        if dump := to_dump(given):
            if not self._host.values and {"operator", "overflow"} & set(dump.kinds):
                raise DumpError("with values=False there are no tensors to dump")
            if (dump.data == "tensor" and dump.kinds) or set(FAULTS) & set(dump.kinds):
                header_type()  # so that a missing extra is named now
            self._in_use[:] = [dump]
        return dump

    def _queued(self, task: Task, worker: "Worker") -> None:
        """Tasks are numbered whether they are dumped or not, so that a filter renames none."""
        if task.kind in ("kernel", "collective") or isinstance(task.call_of, Chosen):
            key = worker.actor.device, task.name
            self._numbers[key] += 1
            self._numbers.update((key[0], name) for name in getattr(task.call_of, "stands_for", ()))
            if dump := self.config:
                self._send(dump, id, "the first task")
                task.watch = Watch(self, dump, task, worker, self._numbers[key] - 1)

    def _write(self, dump: Dump, name: str, data: bytes) -> None:
        self._send(dump, lambda sink: sink.write(name, data), name)

    def _print(self, dump: Dump | None, text: str) -> None:
        self._send(dump, lambda sink: sink.print(text), "a kernel's print") if dump else print(text)

    def _send(self, dump: Dump, use: Callable[[Sink], object], what: str) -> None:
        """A dump that fails must not change the run, so that is raised at its end."""
        key = id(dump.to) if isinstance(dump.to, Sink) else os.path.abspath(dump.to)
        try:
            if key not in self._sinks:
                self._sinks[key] = dump.to if isinstance(dump.to, Sink) else Folder(dump.to)
                self._sinks[key].begin()
            if not self._failure:
                use(self._sinks[key])
        except Exception as error:
            why = error if isinstance(error, DumpError) else f"the sink raised {error!r}"
            self._failure = DumpError(f"{why}; nothing was dumped from {what} on")
            self._failure.__cause__ = None if isinstance(error, DumpError) else error
