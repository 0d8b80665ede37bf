"""Overflow detection and saturation: what streams do about infinities and NaNs in outputs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ...device.dtypes import DataType
from ...device.memory import View
from ..core.observers import Observer
from ..core.resources import Hardware
from ..core.task import KERNEL, Body, Computation, Task
from ..core.worker import Worker
from ..host.runtime import Runtime

_FLOATS = (DataType.FLOAT, DataType.FLOAT16, DataType.BF16)


@dataclass
class DeviceOverflow:
    """The overflow state of one device."""

    saturates: bool = False
    """Whether streams that are made from now on saturate."""
    status: str | None = None
    """The first kernel that overflowed since the status was reset."""


class OverflowWatcher(Observer):
    def __init__(self) -> None:
        self.detecting: set[Worker] = set()
        self._saturating: set[Worker] = set()

    def worker_opened(self, worker: Worker) -> None:
        if device_overflow(worker.hardware).saturates:
            self._saturating.add(worker)

    def worker_closed(self, worker: Worker) -> None:
        self.detecting.discard(worker)
        self._saturating.discard(worker)

    def task_launched(self, task: Task, worker: Worker) -> None:
        """The settings at the launch count, so a graph keeps those of its capture."""
        detects = worker in self.detecting
        saturates = worker in self._saturating
        if task.kind is not KERNEL or not (detects or saturates):
            return
        task.fusable = False  # Fusion would hide the outputs between the fused operators.
        kernel = f"{task.name} at {worker.scheduler.sites.table[task.site].brief}"
        watch = _Watch(kernel, device_overflow(worker.hardware) if detects else None, saturates)
        if task.body and task.runs_at_start:
            task.body.watch_stores(watch.look_at)
        elif task.body and task.writes:
            task.body = _WatchedBody(task.body, watch)


@dataclass
class _Watch:
    kernel: str
    reports_to: DeviceOverflow | None
    saturates: bool

    def look_at(self, written: Iterable[View]) -> None:
        for view in written:
            if view.dtype not in _FLOATS or np.isfinite(array := view.array()).all():
                continue
            if self.reports_to:
                self.reports_to.status = self.reports_to.status or self.kernel
            if self.saturates and view.dtype is DataType.FLOAT16:  # float32 ignores the mode.
                np.nan_to_num(array, copy=False)


@dataclass
class _WatchedBody(Computation):
    inner: Body
    watch: _Watch

    def traced_inputs(self, task: Task) -> Sequence[View]:
        return self.inner.traced_inputs(task) if isinstance(self.inner, Computation) else ()

    def skip(self) -> None:
        if isinstance(self.inner, Computation):
            self.inner.skip()

    def compute(self, task: Task) -> None:
        self.inner.compute(task)
        self.watch.look_at(task.writes)


def device_overflow(hardware: Hardware) -> DeviceOverflow:
    return hardware.slots.setdefault(DeviceOverflow, DeviceOverflow())


def overflow_watcher(runtime: Runtime) -> OverflowWatcher:
    """Return the simulation's watcher, which starts to observe when it is first needed."""
    watcher = runtime.slots.setdefault(OverflowWatcher, OverflowWatcher())
    runtime.observers.add(watcher)
    return watcher
