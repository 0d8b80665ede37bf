"""`profile`: when it records, and where its files go."""

import json
import os
import socket
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

from ....device.errors import TraceError
from ..backend.ranges import close_range, open_range
from ..backend.state import current_state
from ..backend.unmodelled import not_modelled
from ..npu import devices
from .config import ProfilerAction, _ExperimentalConfig
from .files import Report
from .recording import Recording

_RECORDS = ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE


class _KinetoProfile:
    """Records from `start` to `stop`."""

    def __init__(
        self,
        *,
        activities: Iterable[Any] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: Any = None,
    ) -> None:
        self._has_host = not activities or any(each.name == "CPU" for each in activities)
        self._has_device = not activities or any(each.name != "CPU" for each in activities)
        self._record_shapes = record_shapes
        self._profile_memory = profile_memory
        self._with_stack = with_stack or with_modules
        is_ours = isinstance(experimental_config, _ExperimentalConfig)
        self._config = experimental_config if is_ours else _ExperimentalConfig()
        self._left_out = self._config.left_out() + (["with_flops"] if with_flops else [])
        self._recording: Recording | None = None
        self._report: Report | None = None
        self.metadata: dict[str, Any] = {}

    def start(self) -> None:
        self._recording = Recording(self._profile_memory)

    def stop(self) -> None:
        self._end_recording()
        if self._report and os.environ.get("ASCEND_WORK_PATH"):
            self.write_folder(None, None)

    def _end_recording(self) -> None:
        if recording := self._recording:
            self._recording = None
            recording.stop()
            self._report = Report(
                recording, self._config, self._has_host, self._has_device, self._record_shapes,
                self._profile_memory, self._with_stack,
            )  # fmt: skip

    def add_metadata(self, key: str, value: str) -> None:
        self.metadata[key] = value

    def add_metadata_json(self, key: str, value: str) -> None:
        self.metadata[key] = json.loads(value)

    def export_chrome_trace(self, output_path: str) -> None:
        self._finished().write_timeline(Path(output_path))

    def export_stacks(self, output_path: str, metric: str = "self_cpu_time_total") -> None:
        self._finished().write_stacks(Path(output_path), metric == "self_npu_time_total")

    def export_memory_timeline(self, output_path: str, device: str | None = None) -> None:
        raise not_modelled("export_memory_timeline")

    def write_folder(self, parent: str | None, worker_name: str | None) -> None:
        work_path = os.environ.get("ASCEND_WORK_PATH")
        folder = Path(parent or (Path(work_path, "profiling_data") if work_path else "."))
        stem = f"{worker_name or socket.gethostname()}_{os.getpid()}"
        stamp = int(time.strftime("%Y%m%d%H%M%S000"))
        while (path := folder / f"{stem}_{stamp}_ascend_pt").exists():
            stamp += 1
        self._finished().write_folder(path, self.metadata, self._left_out)

    def _finished(self) -> Report:
        if self._report is None:
            raise TraceError("the profiler has nothing to export: stop it after it has recorded")
        return self._report


class profile(_KinetoProfile):
    """Records the steps that `schedule` chooses, and calls `on_trace_ready` after each period."""

    def __init__(
        self,
        *,
        schedule: Callable[[int], Any] | None = None,
        on_trace_ready: Callable[["profile"], object] | None = None,
        use_cuda: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.schedule = schedule
        self.on_trace_ready = on_trace_ready
        self.step_num = 0
        self.current_action = ProfilerAction.NONE
        self._is_started = False
        self._step_range = 0

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *raised: object) -> None:
        self.stop()

    def start(self) -> None:
        self._is_started = True
        self._begin_step()

    def step(self) -> None:
        if not self._is_started:
            warnings.warn("the profiler is stopped, so step() has no effect", stacklevel=2)
            return
        close_range(current_state(), self._step_range)
        self.step_num += 1
        if self.current_action is ProfilerAction.RECORD_AND_SAVE or self._action() not in _RECORDS:
            self._end_period()
        self._begin_step()

    def stop(self) -> None:
        self._is_started = False
        close_range(current_state(), self._step_range)
        self._end_period()

    @classmethod
    def enable_profiler_in_child_thread(cls, **options: bool) -> None:
        """Every thread is in the trace already."""

    @classmethod
    def disable_profiler_in_child_thread(cls) -> None:
        devices.synchronize()

    def _action(self) -> Any:
        return self.schedule(self.step_num) if self.schedule else ProfilerAction.RECORD

    def _begin_step(self) -> None:
        self.current_action = self._action()
        if self.current_action in _RECORDS:
            if not self._recording:
                super().start()
            if self.schedule:
                self._step_range = open_range(current_state(), f"ProfilerStep#{self.step_num}")

    def _end_period(self) -> None:
        if self._recording:
            self._end_recording()
            if self.on_trace_ready:
                self.on_trace_ready(self)


def tensorboard_trace_handler(
    dir_name: str | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[[profile], None]:
    """Return a handler that writes a period's folder. It is always written whole, and at once."""
    return lambda profiler: profiler.write_folder(dir_name, worker_name)


def analyse(profiler_path: str, max_process_number: int = 1, export_type: Any = None) -> None:
    """Our folders need no second pass. A folder from the chip needs the vendor's tools for it."""
    if not any(Path(profiler_path).rglob("ASCEND_PROFILER_OUTPUT")):
        raise not_modelled(f"analysing the raw data in {profiler_path}")
