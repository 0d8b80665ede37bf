"""Takes one task's tensors as it runs. It costs no simulated time, and orders nothing."""

import datetime
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ....device.memory import View
from ...core.task import Task
from .config import FAULTS, Dump, passes_filters
from .format import DumpedTensor, DumpFile
from .statistics import numbers, to_csv

if TYPE_CHECKING:
    from ...core.worker import Worker
    from .dumps import Dumps

_LONGEST_NAME_BYTES = 96


@runtime_checkable
class Call(Protocol):
    """What an operator or a kernel was called with."""

    @property
    def inputs(self) -> Sequence[View]: ...
    @property
    def outputs(self) -> Sequence[View]: ...
    def recipe(self) -> dict[str, str]:
        """Its other arguments and its tiling, from which it can be called again."""


class Chosen(NamedTuple):
    """The tensors of a `stream.dump`."""

    inputs: Sequence[View]
    outputs: Sequence[View]

    def recipe(self) -> dict[str, str]:
        return {}


class Launched(NamedTuple):
    name: str
    attributes: dict[str, str]


class Watch:
    def __init__(
        self, dumps: "Dumps", dump: Dump, task: Task, worker: "Worker", number: int
    ) -> None:
        host, self._dumps, self.dump = dumps._host, dumps, dump
        self._device, self._stream_id = worker.actor.device, worker.number
        self._name = f"{task.name}{'_' * task.name[-1:].isdigit()}{number}"
        self._stream, self._graph = worker.name, dumps._graph
        self._step = self._graph[2] if self._graph else dumps.step
        self._before: dict[View, DumpedTensor] | None = None
        self.memories: dict[str, bytes] = {}
        """Those of a core that has faulted."""
        self.fault = ""
        self.operands: tuple[Sequence[View], ...] = ()
        """What a kernel turned out to read and to write, of its arguments."""
        if set(FAULTS) & set(dump.kinds):
            sizes = tuple([view.nbytes for view in task.reads + task.writes])
            launched = Launched(self._name, self._attributes(task))
            self._slots = dumps._operators.add(launched), dumps._sizes.add(sizes, 2 + len(sizes))
        self._values = host.values

    def before(self, task: Task) -> None:
        """Keep the inputs that the task may overwrite. Until a kernel has run, that is all."""
        if self._before is None and self._values:
            inputs, outputs = _operands(task)
            at_risk = (v for v in inputs if task.gate or any(map(v.overlaps, outputs)))
            opaque = task.call_of is None and set(FAULTS) & set(self.dump.kinds)
            kept = (*at_risk, *(outputs if opaque else ()))  # whose `run` may add to its outputs
            self._before = {view: _taken(view, copy=True) for view in kept}

    def after(self, task: Task) -> None:
        kinds = set(self.dump.kinds)
        if fault := str(task.failure or self.fault):
            if kinds & set(FAULTS):
                self._write_fault(task, fault)
        elif kinds & {"operator", "overflow"} and self._is_wanted(task):
            inputs, outputs = self._tensors(task)
            overflows = "overflow" in kinds and not all(map(_is_finite, outputs))
            if overflows or isinstance(task.call_of, Chosen):
                self._write(task, inputs, outputs)
            elif "operator" in kinds:
                mode = self.dump.mode
                self._write(task, inputs * (mode != "output"), outputs * (mode != "input"))

    def _is_wanted(self, task: Task) -> bool:
        names = [
            task.name,
            self._name,
            *(view.buffer.name for view in (self.operands or _operands(task))[1]),
        ]
        is_tile_kernel = task.gate is not None and task.gate is task.call_of
        passes = passes_filters(self.dump, names, self._step, isinstance(task.call_of, Chosen))
        return passes and not (is_tile_kernel and self.dump.level == "op")

    def _tensors(
        self, task: Task, views: Sequence[View] | None = None
    ) -> tuple[list[DumpedTensor], ...]:
        if not self._values:
            return [], []
        (inputs, outputs), before = self.operands or _operands(task), self._before or {}
        kept = [before.get(view) or _taken(view) for view in (inputs if views is None else views)]
        earlier = before if task.failure and task.call_of is None else {}
        return kept, [earlier.get(view) or _taken(view) for view in outputs]

    def _attributes(self, task: Task) -> dict[str, str]:
        host = self._dumps._host
        site = host.sites.table[task.site]
        return {
            "type": task.name, "site": str(site), "source": site.text, "stream": self._stream,
            "step": str(self._step), "chip": host.chip.name, "device_id": str(self._device),
            "stream_id": str(self._stream_id), "task_id": str(task.id),
        }  # fmt: skip

    def _write(self, task: Task, inputs: list[DumpedTensor], outputs: list[DumpedTensor]) -> None:
        us = task.end_ns // 1000
        file = DumpFile(self._name, us, inputs, outputs, self._attributes(task))
        file.attributes |= {"outputs": "whole arguments"} if self.operands else {}
        model = "".join(f"{_safe(str(part))}/" for part in self._graph or ())
        name = f"{_safe(task.name)}.{_safe(self._name)}.{task.id}.{self._stream_id}.{us:016}"
        if self.dump.data == "stats":
            name, data = f"{name}.csv", to_csv(file, self.dump.stats)
        else:
            data = file.encode()
        self._dumps._write(self.dump, f"{self._device}/{model}{name}", data)

    def _write_fault(self, task: Task, fault: str) -> None:
        """As the vendor's, it has only what the rings still hold of the launch."""
        dumps, kinds = self._dumps, self.dump.kinds
        launched, sizes = dumps._operators.find(self._slots[0]), dumps._sizes.find(self._slots[1])
        now = datetime.datetime.now()
        names = (
            {f"{_safe(task.name)}.{_safe(self._name)}.{task.id}": launched}
            if "exception" in kinds
            else {}
        )
        if "args_exception" in kinds or "detail" in kinds:
            names[f"exception_info.{self._stream_id}.{task.id}"] = (
                None if sizes is None else launched
            )
        for name, found in names.items():
            lost = "\nLater launches have overwritten its record, so its tensors are unknown."
            file = DumpFile("", task.end_ns // 1000, [], [], message=fault + lost * (not found))
            if found:
                call = task.call_of
                file.name, file.attributes = found.name, found.attributes | self._attributes(task)
                file.attributes |= call.recipe() if isinstance(call, Call) else {}
                file.attributes["argument_bytes"] = ",".join(map(str, sizes or ()))
                file.inputs, file.outputs = self._tensors(task, _operands(task)[0])
                if "detail" in kinds and self.memories:
                    file.attributes["buffers"] = "\n".join(self.memories)
                    file.buffers = list(self.memories.values())
            path = f"extra-info/data-dump/{self._device}/{name}.{now:%Y%m%d%H%M%S%f}"[:-3]
            dumps._write(self.dump, path, file.encode())


def _operands(task: Task) -> tuple[Sequence[View], Sequence[View]]:
    call = task.call_of
    return (call.inputs, call.outputs) if isinstance(call, Call) else (task.reads, task.writes)


def _taken(view: View, copy: bool = False) -> DumpedTensor:
    array = view.array()
    return DumpedTensor(array.copy() if copy else array, view.dtype, view.buffer.format)


def _is_finite(tensor: DumpedTensor) -> bool:
    return (values := numbers(tensor)) is None or bool(np.isfinite(values).all())


def _safe(name: str) -> str:
    """The vendor replaces spaces, dots and slashes. So that no name can leave the folder, or be
    one that a file system refuses, we replace all but letters, digits and hyphens."""
    plain = re.sub(r"[^\w-]", "_", name).encode()
    half = _LONGEST_NAME_BYTES // 2
    short = plain if len(plain) <= 2 * half else plain[:half] + plain[-half:]
    return short.decode(errors="ignore") or "_"
