"""Dumps one task's tensors as it runs. This costs no simulated time, and orders nothing."""

import datetime
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....device.memory import View
from ...core.task import Task
from ...core.worker import Worker
from ...host.runtime import Runtime
from .config import FAULTS, Dump, passes_filters
from .format import DumpedTensor, DumpFile
from .output import Output
from .ring import Ring
from .statistics import numbers, to_csv

_LONGEST_NAME_BYTES = 96
# These are the capacities of the vendor's two rings.
_OPERATOR_RECORDS = 209_715
_SIZE_WORDS = 60_000
_RECORD_LOST = "\nLater launches have overwritten its record, so its tensors are unknown."


class ChosenTensors(NamedTuple):
    """The invocation of a `stream.dump` task."""

    inputs: Sequence[View]
    outputs: Sequence[View]

    def recipe(self) -> dict[str, str]:
        return {}


class _Launched(NamedTuple):
    name: str
    attributes: dict[str, str]


class LaunchRecords:
    """What the vendor's runtime remembers of recent launches, in case one of them faults."""

    def __init__(self) -> None:
        self.operators = Ring[_Launched](_OPERATOR_RECORDS)
        self.sizes = Ring[tuple[int, ...]](_SIZE_WORDS)


class Watch:
    """Follows one task from its launch to its end."""

    def __init__(
        self, runtime: Runtime, output: Output, records: LaunchRecords, dump: Dump, task: Task,
        worker: Worker, number: int, step: int,
    ) -> None:  # fmt: skip
        """`number` counts the earlier tasks of the same name on the device."""
        self.dump = dump
        self.operands: tuple[Sequence[View], ...] = ()
        """Which of its arguments a tile kernel really read, and which it wrote."""
        self.fault = ""
        """Why a tile kernel stopped, if it did."""
        self.memories: dict[str, bytes] = {}
        """The local buffers of the core on which it stopped."""
        self._runtime = runtime
        self._output = output
        self._records = records
        self._device = worker.actor.device
        self._stream = worker.name
        self._stream_id = worker.number
        self._step = step
        separator = "_" if task.name[-1:].isdigit() else ""
        self._name = f"{task.name}{separator}{number}"
        self._saved: dict[View, DumpedTensor] | None = None
        self._dumps_faults = bool(set(FAULTS) & set(dump.kinds))
        if self._dumps_faults:
            sizes = tuple([view.nbytes for view in task.reads + task.writes])
            launched = _Launched(self._name, self._attributes(task))
            self._operator_index = records.operators.add(launched)
            self._sizes_index = records.sizes.add(sizes, 2 + len(sizes))

    def print(self, text: str) -> None:
        """Send what a kernel printed to the dump's sink."""
        self._output.print(self.dump, text)

    def save_inputs(self, task: Task) -> None:
        """Copy the inputs that the task may overwrite. Only the first call has an effect."""
        if self._saved is not None or not self._runtime.values:
            return
        inputs, outputs = _operands(task)
        if task.runs_at_start or task.dependency:  # It is not yet known what will be written.
            views = list(inputs)
        else:
            views = [view for view in inputs if any(map(view.overlaps, outputs))]
        if task.invocation is None and self._dumps_faults:
            views += outputs  # The `run` function of an opaque task may read its outputs too.
        self._saved = {view: _to_tensor(view, copy=True) for view in views}

    def write(self, task: Task) -> None:
        """Write the files that the configuration asks for, now that the task has ended."""
        kinds, mode = set(self.dump.kinds), self.dump.mode
        if fault := str(task.failure or self.fault):
            if self._dumps_faults:
                self._write_fault(task, fault)
        elif kinds & {"operator", "overflow"} and self._is_wanted(task):
            inputs, outputs = self._tensors(task)
            overflows = "overflow" in kinds and not all(map(_is_finite, outputs))
            if overflows or isinstance(task.invocation, ChosenTensors):
                self._write_tensors(task, inputs, outputs)
            elif "operator" in kinds:
                self._write_tensors(
                    task, [] if mode == "output" else inputs, [] if mode == "input" else outputs
                )

    def _is_wanted(self, task: Task) -> bool:
        if task.runs_at_start and self.dump.level == "op":
            return False
        _, outputs = self.operands or _operands(task)
        names = [task.name, self._name, *(view.buffer.name for view in outputs)]
        is_explicit = isinstance(task.invocation, ChosenTensors)
        return passes_filters(self.dump, names, self._step, is_explicit)

    def _tensors(
        self, task: Task, inputs: Sequence[View] | None = None
    ) -> tuple[list[DumpedTensor], list[DumpedTensor]]:
        """Return the inputs as they were before the task, and the outputs as they are now."""
        if not self._runtime.values:
            return [], []
        read, written = self.operands or _operands(task)
        saved = self._saved or {}
        # An opaque task that failed is run again from its outputs as they were before it.
        saved_outputs = saved if task.failure and task.invocation is None else {}
        return (
            [saved.get(view) or _to_tensor(view) for view in (read if inputs is None else inputs)],
            [saved_outputs.get(view) or _to_tensor(view) for view in written],
        )

    def _attributes(self, task: Task) -> dict[str, str]:
        site = self._runtime.sites.table[task.site]
        return {
            "type": task.name,
            "site": str(site),
            "source": site.text,
            "stream": self._stream,
            "step": str(self._step),
            "chip": self._runtime.chip.name,
            "device_id": str(self._device),
            "stream_id": str(self._stream_id),
            "task_id": str(task.id),
        }

    def _write_tensors(
        self, task: Task, inputs: list[DumpedTensor], outputs: list[DumpedTensor]
    ) -> None:
        us = task.end_ns // 1000
        file = DumpFile(self._name, us, inputs, outputs, self._attributes(task))
        if self.operands:
            file.attributes["outputs"] = "whole arguments"
        graph = "graph/{}/{}/".format(*task.replay) if task.replay else ""
        name = f"{_safe(task.name)}.{_safe(self._name)}.{task.id}.{self._stream_id}.{us:016}"
        if self.dump.data == "stats":
            name += ".csv"
            data = to_csv(file, self.dump.stats)
        else:
            data = file.encode()
        self._output.write(self.dump, f"{self._device}/{graph}{name}", data)

    def _write_fault(self, task: Task, fault: str) -> None:
        """Write an exception dump. Like the vendor's, it has only what the rings still hold."""
        kinds = self.dump.kinds
        launched = self._records.operators.find(self._operator_index)
        sizes = self._records.sizes.find(self._sizes_index)
        now = datetime.datetime.now()
        files: dict[str, _Launched | None] = {}
        if "exception" in kinds:
            files[f"{_safe(task.name)}.{_safe(self._name)}.{task.id}"] = launched
        if "args_exception" in kinds or "detail" in kinds:
            name = f"exception_info.{self._stream_id}.{task.id}"
            files[name] = None if sizes is None else launched
        for name, record in files.items():
            message = fault if record else fault + _RECORD_LOST
            file = DumpFile("", task.end_ns // 1000, [], [], message=message)
            if record:
                file.name = record.name
                file.attributes = record.attributes | self._attributes(task)
                if task.invocation:
                    file.attributes |= task.invocation.recipe()
                file.attributes["argument_bytes"] = ",".join(map(str, sizes or ()))
                file.inputs, file.outputs = self._tensors(task, _operands(task)[0])
                if "detail" in kinds and self.memories:
                    file.attributes["buffers"] = "\n".join(self.memories)
                    file.buffers = list(self.memories.values())
            path = f"extra-info/data-dump/{self._device}/{name}.{now:%Y%m%d%H%M%S%f}"[:-3]
            self._output.write(self.dump, path, file.encode())


def _operands(task: Task) -> tuple[Sequence[View], Sequence[View]]:
    if task.invocation:
        return task.invocation.inputs, task.invocation.outputs
    return task.reads, task.writes


def _to_tensor(view: View, copy: bool = False) -> DumpedTensor:
    array = view.array()
    return DumpedTensor(array.copy() if copy else array, view.dtype, view.buffer.format)


def _is_finite(tensor: DumpedTensor) -> bool:
    return (values := numbers(tensor)) is None or bool(np.isfinite(values).all())


def _safe(name: str) -> str:
    """Make a name safe as part of a file's name.

    The vendor replaces spaces, dots and slashes. We replace all but letters, digits and hyphens,
    so that no name can leave the folder, or be one that a file system refuses.
    """
    plain = re.sub(r"[^\w-]", "_", name).encode()
    half = _LONGEST_NAME_BYTES // 2
    short = plain if len(plain) <= 2 * half else plain[:half] + plain[-half:]
    return short.decode(errors="ignore") or "_"
