"""The files of a profile, in the vendor's formats."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....device.errors import TraceError
from ....scheduler.io.csvs import encode_csv
from ....scheduler.io.files import replacing
from ....scheduler.trace.model import Span
from ....scheduler.trace.trace import extent_of
from ...traces.exports import ascend
from ...traces.exports.chrome import Event, encode_json, metadata_event, microseconds
from ..backend.ranges import domain_and_lane
from .config import _ExperimentalConfig
from .memory_tables import memory_record, operator_memory
from .recording import Recording

_PYTHON_PID = 10
_OPERATOR_COLUMNS = (
    "Name", "Input Shapes", "Call Stack", "Host Self Duration(us)", "Host Total Duration(us)",
    "Device Self Duration(us)", "Device Total Duration(us)",
    "Device Self Duration With AICore(us)", "Device Total Duration With AICore(us)",
    ascend.BASIS,
)  # fmt: skip


@dataclass
class Report:
    """A period of profiling that has ended, and which parts of it the program has asked for."""

    recording: Recording
    config: _ExperimentalConfig
    has_host: bool
    has_device: bool
    has_shapes: bool
    has_memory: bool
    has_stacks: bool

    def write_folder(self, folder: Path, metadata: dict[str, Any], left_out: list[str]) -> None:
        trace = self.recording.trace
        tables = {"trace_view.json": self._timeline()}
        if self.has_device:
            tables |= ascend.tables(trace, self._tasks)
        if self.has_host:
            tables["operator_details.csv"] = encode_csv([_OPERATOR_COLUMNS, *self._operator_rows()])
        if self.has_memory:
            tables["memory_record.csv"] = memory_record(self.recording)
            tables["operator_memory.csv"] = operator_memory(self.recording)
        about = {"npuloop": trace.title, "not modelled": left_out}
        _write(folder / "profiler_info.json", encode_json(about))
        _write(folder / "profiler_metadata.json", encode_json(metadata | {"npuloop": trace.title}))
        for name, data in tables.items():
            _write(folder / ascend.OUTPUT_FOLDER / name, data)

    def write_timeline(self, path: Path) -> None:
        _write(path, self._timeline())

    def write_stacks(self, path: Path, of_device: bool) -> None:
        """Write the microseconds of each line of the program, as input for a flame graph."""
        totals = Counter[str]()
        for call in self._operators:
            spans = self._launched[call.id] if of_device else [call]
            totals[f"{self._line_of(call)};{call.name}"] += sum(each.duration_ns for each in spans)
        lines = (f"{stack} {round(ns / 1000)}\n" for stack, ns in totals.items() if ns > 500)
        _write(path, "".join(lines).encode(errors="backslashreplace"))

    @functools.cached_property
    def _tasks(self) -> list[Span]:
        return [span for span in self.recording.trace.spans if span.cost and self.has_device]

    @functools.cached_property
    def _operators(self) -> list[Span]:
        calls = self.recording.trace.select(kind="host")
        return [call for call in calls if call.name.startswith("aten::")]

    @functools.cached_property
    def _launched(self) -> defaultdict[int | None, list[Span]]:
        """The tasks of each host call."""
        found = defaultdict[int | None, list[Span]](list)
        for span in self.recording.trace.spans:
            if span.cost:
                found[span.parent].append(span)
        return found

    def _line_of(self, call: Span) -> str:
        site = self.recording.trace.sites[call.site]
        return f"{site.file}({site.line})"

    def _inputs_of(self, call: Span) -> list[tuple[str, str]]:
        """Return the dtype and the sizes of each input of an operator."""
        details = (task.detail.partition(" -> ")[0] for task in self._launched[call.id])
        return ascend.tensors_in(next(details, "")) if self.has_shapes else []

    def _operator_rows(self) -> Iterator[list[Any]]:
        for call in self._operators:
            tasks = self._launched[call.id] if self.has_device else []
            times = [call.duration_ns, sum(task.duration_ns for task in tasks)]
            times.append(sum(task.duration_ns for task in tasks if task.kind == "kernel"))
            yield [
                _plain_name(call),
                ";".join(sizes for _, sizes in self._inputs_of(call)),
                self._line_of(call) if self.has_stacks else "",
                *(microseconds(ns) for ns in times for _ in ("self", "total")),
                next((task.cost.basis for task in tasks if task.cost), "modelled"),
            ]

    def _timeline(self) -> bytes:
        trace = self.recording.trace
        events = list(ascend.timeline_events(trace, self._tasks))
        if self.has_host:
            events.append(metadata_event("process_name", "Python", _PYTHON_PID))
            events += self._operator_events()
        return encode_json([*events, *self._range_events()])

    def _operator_events(self) -> Iterator[Event]:
        for call in self._operators:
            args = {"Call stack": self._line_of(call)} if self.has_stacks else {}
            if inputs := self._inputs_of(call):
                args["Input type"], args["Input Dims"] = map(";".join, zip(*inputs, strict=True))
            yield self._slice(_plain_name(call), "cpu_op", call, args)

    def _range_events(self) -> Iterator[Event]:
        """A range of mstx on a stream also covers the tasks that the stream got during it."""
        called_ns: dict[int | None, int] = {
            call.id: call.end_ns for call in self.recording.trace.select(kind="host")
        }
        for span in self.recording.trace.select(kind="range"):
            domain, lane = domain_and_lane(span.detail)
            if domain and not self.config.shows_domain(domain):
                continue
            args: dict[str, Any] = {"domain": domain} if domain else {}
            tasks = [
                task
                for task in (self._tasks if lane is not None else ())
                if task.lane == lane
                and span.start_ns < called_ns.get(task.parent, -1) <= span.end_ns
            ]
            if tasks:
                args["device start(us)"] = microseconds(tasks[0].start_ns - self._origin_ns)
                args["device duration(us)"] = microseconds(tasks[-1].end_ns - tasks[0].start_ns)
            category = "mstx" if domain else "cpu_op"
            yield self._slice(span.name, category, span, args)

    @functools.cached_property
    def _origin_ns(self) -> int:
        return extent_of(self.recording.trace)[0]

    def _slice(self, name: str, category: str, span: Span, args: Any) -> Event:
        times = span.start_ns - self._origin_ns, span.end_ns - self._origin_ns
        return ascend.slice_event(name, _PYTHON_PID, span.lane, *times, args) | {"cat": category}


def _plain_name(call: Span) -> str:
    return re.sub(r" \(.*\)$", "", call.name)


def _write(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TraceError(f"cannot write {path}: {error.strerror}") from None
    with replacing(path, TraceError) as file:
        file.write(data)
