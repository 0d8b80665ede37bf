"""Writes a folder like the one of torch_npu's profiler, which the vendor's tools read.

Each task carries an "npuloop basis", which says where its time comes from.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ....device.errors import TraceError
from ....scheduler.io.csvs import encode_csv
from ....scheduler.io.files import replacing
from ....scheduler.trace.intervals import Intervals, intersection, total_ns, union
from ....scheduler.trace.model import Span
from ....scheduler.trace.trace import Trace, extent_of, header_of
from ..analysis.causes import Causes
from ..analysis.meetings import absent_wait_ns, transfer_ns
from ..analysis.spans import THREAD_WAITS
from ..analysis.stragglers import ranks_of_host_lanes
from ..analysis.windows import StepFinder, step_finder
from .chrome import Event, encode_json, metadata_event, microseconds
from .communication import CollectiveNames, communication_files

_VENDOR_TASK_NAMES = {
    "copy": "MEMCPY_ASYNC",
    "fill": "MEMSET",
    "record": "EVENT_RECORD",
    "wait": "EVENT_WAIT",
}
_CORES = {"cube": "AI_CORE", "vector": "AI_VECTOR_CORE", "aicpu": "AI_CPU"}
_DIRECTIONS = {"h2d": "host to device", "d2h": "device to host", "d2d": "device to device"}
OUTPUT_FOLDER = "ASCEND_PROFILER_OUTPUT"
BASIS = "npuloop basis"
_PYTHON_PID = 0
_CANN_PID = 1
_DEVICE_PROCESSES = "Ascend Hardware", "Communication", "Overlap Analysis"
_KERNEL_COLUMNS = (
    "Step Id", "Model ID", "Task ID", "Stream ID", "Name", "Type", "OP State", "Accelerator Core",
    "Start Time(us)", "Duration(us)", "Wait Time(us)", "Block Dim", "Input Shapes",
    "Input Data Types", "Input Formats", "Output Shapes", "Output Data Types", "Output Formats",
    BASIS, "Device_id",
)  # fmt: skip
_TASK_COLUMNS = (
    "Device_id", "kernel_name", "kernel_type", "stream_id", "task_id", "task_time(us)",
    "task_start(us)", "task_stop(us)", BASIS,
)  # fmt: skip
_STEP_COLUMNS = (
    "Device_id", "Step", "Computing", "Communication(Not Overlapped)", "Overlapped",
    "Communication", "Free", "Stage", BASIS,
)  # fmt: skip
_DTYPES = {"float32": "FLOAT", "bfloat16": "DT_BF16", "float64": "DOUBLE"}


def write(trace: Trace, path: Path) -> None:
    """Write the export. As with the vendor's profiler, each device has a folder of its own."""
    if not (devices := _by_device(trace, [span for span in trace.spans if span.cost])):
        raise TraceError("an Ascend folder needs tasks on streams, but this trace has none")
    folders = {d: path / f"rank{d}_ascend_pt" if len(devices) > 1 else path for d in devices}
    earlier = [*path.glob(OUTPUT_FOLDER), *path.glob("rank*_ascend_pt/ASCEND_PROF*")]
    if stale := {each.parent for each in earlier} - set(folders.values()):
        raise TraceError(f"cannot write {path}: it would mix with the profile in {min(stale)}")
    causes = Causes(trace)
    host = _host_spans(causes, devices)
    names = CollectiveNames(trace)
    step_of = step_finder(trace)
    for device, folder in folders.items():
        own = devices[device]
        info = folder / f"profiler_info_{device}.json"
        output = folder / OUTPUT_FOLDER
        try:
            if output.exists() and not (info.exists() and b"npuloop" in info.read_bytes()):
                raise TraceError(f"cannot write {folder}: it holds a profile that is not an export")
            output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TraceError(f"cannot write {folder}: {error.strerror}") from None
        events = [*_timeline(trace, own, host[device], names), *_range_events(trace, host[device])]
        analysis = communication_files(trace, names, device, step_of)
        analysis |= _tables(trace, own, names, step_of)
        files = {
            info: encode_json({"npuloop": " ".join([trace.title, *trace.notes])}),
            output / "trace_view.json": encode_json(events),
            **{output / name: data for name, data in analysis.items()},
        }
        for target, data in files.items():
            with replacing(target, TraceError) as file:
                file.write(data)


def _basis(trace: Trace, span: Span) -> str:
    """Return where a task's time comes from. In a what-if, no time counts as measured."""
    basis = span.cost.basis if span.cost else "given"
    return "given" if basis == "measured" and trace.times != "measured" else basis


def slice_event(name: str, pid: int, tid: int, start: int, end: int, args: Any) -> Event:
    times = {"ts": str(microseconds(start)), "dur": microseconds(end - start)}
    return {"ph": "X", "name": name, "pid": pid, "tid": tid, **times, "args": args}


def timeline_events(trace: Trace, tasks: list[Span]) -> Iterator[Event]:
    """Yield the events of trace_view.json, for these tasks and all the calls of the host."""
    return _timeline(trace, tasks, trace.spans, CollectiveNames(trace))


def _timeline(
    trace: Trace, tasks: list[Span], host: Iterable[Span], names: CollectiveNames
) -> Iterator[Event]:
    origin = extent_of(trace)[0]
    yield from _name_process(_CANN_PID, "CANN", "CPU")
    calls = list(filter(_is_runtime_call, host))
    for call in calls:
        times = call.start_ns - origin, call.end_ns - origin
        args: dict[str, Any] = {"connection_id": call.id}
        if call.kind != "host":
            args["npuloop kind"] = "blocked"
        yield slice_event(call.name, _CANN_PID, call.lane, *times, args)
    for lane in dict.fromkeys(call.lane for call in calls):
        yield metadata_event("thread_name", f"Thread {lane}", _CANN_PID, lane)
    for number, (device, own) in enumerate(_by_device(trace, tasks).items()):
        yield from _device_events(trace, device, own, 100 * number + _CANN_PID + 1, names)


def _is_runtime_call(span: Span) -> bool:
    """A wait for the device is a call of the runtime, whether it blocks or awaits."""
    if span.kind == "await":
        return span.cause == "device"
    return span.kind in ("host", "blocked") and span.name not in THREAD_WAITS


def _host_spans(causes: Causes, devices: Iterable[int]) -> dict[int, list[Span]]:
    """Return the host's spans that belong in each device's folder."""
    ranks = ranks_of_host_lanes(causes)
    launched_on = {
        task.parent: causes.trace.lanes[lane].device or 0
        for lane, tasks in causes.tasks.items()
        for task in tasks
    }
    found: dict[int, list[Span]] = {device: [] for device in devices}
    for span in causes.trace.spans:
        if causes.trace.lanes[span.lane].kind == "host":
            for device in ranks.get(span.lane) or found:
                if device in found and launched_on.get(span.id, device) == device:
                    found[device].append(span)
    return found


def _range_events(trace: Trace, host: list[Span]) -> Iterator[Event]:
    origin = extent_of(trace)[0]
    if ranges := [span for span in host if span.kind == "range"]:
        yield from _name_process(_PYTHON_PID, "Python", "CPU")
    for span in ranges:
        times = span.start_ns - origin, span.end_ns - origin
        yield slice_event(span.name, _PYTHON_PID, span.lane, *times, {}) | {"cat": "cpu_op"}


def _by_device(trace: Trace, tasks: list[Span]) -> dict[int, list[Span]]:
    found = defaultdict[int, list[Span]](list)
    for span in tasks:
        found[trace.lanes[span.lane].device or 0].append(span)
    return dict(sorted(found.items()))


def _name_process(pid: int, name: str, label: str) -> Iterator[Event]:
    yield metadata_event("process_name", name, pid)
    yield metadata_event("process_labels", label, pid, field="labels")


def _device_events(
    trace: Trace, device: int, tasks: list[Span], first_pid: int, names: CollectiveNames
) -> Iterator[Event]:
    origin = extent_of(trace)[0]
    hardware_pid, communication_pid, overlap_pid = range(first_pid, first_pid + 3)
    for pid, name in enumerate(_DEVICE_PROCESSES, first_pid):
        yield from _name_process(pid, name, f"NPU {device}")
    threads = {}
    for span in tasks:
        assert span.cost
        stream = trace.lanes[span.lane].name
        if span.kind == "collective":
            pid = communication_pid
            threads[pid, span.lane] = (
                stream if stream.startswith("Group ") else f"Group {stream} Communication"
            )
        else:
            pid = hardware_pid
            threads[pid, span.lane] = f"Stream {stream}"
        args = {"Task Type": _core_type(span), "Physic Stream Id": span.lane, "Task Id": span.id}
        args |= {"connection_id": span.parent or -1, BASIS: _basis(trace, span)}
        if span.kind == "collective":
            args |= {"data_type": "INT8", "count": span.cost.copied_bytes}
            if absent_wait_ns(span):
                args["npuloop transfer(us)"] = microseconds(transfer_ns(span))
        if span.kind == "copy":
            args["operation"] = _DIRECTIONS.get(span.cost.resource or "", "other")
            args["size(B)"] = span.cost.copied_bytes
        elif span.kind not in _VENDOR_TASK_NAMES:
            args["npuloop kind"] = "kernel" if span.kind == "kernel" else "other"
        times = span.start_ns - origin, span.end_ns - origin
        yield slice_event(_vendor_name(span, names), pid, span.lane, *times, args)
        if span.kind == "collective" and not header_of(trace).source:
            # As in the vendor's files, a part holds the collective's place in its stream's order.
            threads[hardware_pid, span.lane] = f"Stream {stream}"
            part = {name: args[name] for name in ("Physic Stream Id", "connection_id", BASIS)}
            yield slice_event("SDMA", hardware_pid, span.lane, *times, part)
    for tid, (name, intervals) in enumerate(_overlap_analysis(tasks).items()):
        threads[overlap_pid, tid] = name
        for start, end in intervals:
            yield slice_event(name, overlap_pid, tid, start - origin, end - origin, {})
    yield from (metadata_event("thread_name", name, *place) for place, name in threads.items())


def _vendor_name(span: Span, collectives: CollectiveNames) -> str:
    if span.kind == "collective":
        return collectives.name_of(span)
    return _VENDOR_TASK_NAMES.get(span.kind, span.name)


def _core_type(span: Span) -> str:
    if span.cost and span.kind == "kernel":
        if span.cost.vector_units:
            return "MIX_AIC"
        return _CORES.get(span.cost.resource or "", "AI_CORE")
    return "HCCL" if span.kind == "collective" else "Other"


def _overlap_analysis(tasks: list[Span]) -> dict[str, Intervals]:
    """Return the rows of the vendor's "Overlap Analysis" process."""
    computing = union(span for span in tasks if span.kind == "kernel")
    communicating = union(span for span in tasks if span.kind == "collective")
    either = union(span for span in tasks if span.kind in ("kernel", "collective"))
    forever = 2**63
    not_computing = _gaps_between([(-forever, -forever), *computing, (forever, forever)])
    return {
        "Computing": computing,
        "Communication": communicating,
        "Communication(Not Overlapped)": intersection(communicating, not_computing),
        "Free": _gaps_between(either),
    }


def _gaps_between(intervals: Intervals) -> Intervals:
    return [(before[1], after[0]) for before, after in itertools.pairwise(intervals)]


def tables(trace: Trace, tasks: list[Span]) -> dict[str, bytes]:
    """Return the CSV files that describe a device's tasks, by their names."""
    return _tables(trace, tasks, CollectiveNames(trace), step_finder(trace))


def _tables(
    trace: Trace, tasks: list[Span], names: CollectiveNames, step_of: StepFinder
) -> dict[str, bytes]:
    kernels = _kernel_rows(trace, tasks, names, step_of)
    return {
        "kernel_details.csv": encode_csv([_KERNEL_COLUMNS, *kernels]),
        "task_time.csv": encode_csv([_TASK_COLUMNS, *_task_rows(trace, tasks, names)]),
        "step_trace_time.csv": encode_csv([_STEP_COLUMNS, *_step_rows(trace, tasks, step_of)]),
    }


def _kernel_rows(
    trace: Trace, tasks: list[Span], names: CollectiveNames, step_of: StepFinder
) -> Iterator[list[Any]]:
    origin = extent_of(trace)[0]
    last_end = None
    for span in (span for span in tasks if span.kind in ("kernel", "collective")):
        name = _vendor_name(span, names)
        gap = max(span.start_ns - (last_end or span.start_ns), 0)
        times = map(microseconds, (span.start_ns - origin, span.duration_ns, gap))
        inputs, _, outputs = span.detail.partition(" -> ")
        yield [
            step_of(span), 2**32 - 1, span.id, span.lane, name, name, "static", _core_type(span),
            *times, span.cost.units if span.cost else 0, *_tensor_columns(inputs),
            *_tensor_columns(outputs), _basis(trace, span), trace.lanes[span.lane].device or 0,
        ]  # fmt: skip
        last_end = span.end_ns


def _task_rows(trace: Trace, tasks: list[Span], names: CollectiveNames) -> Iterator[list[Any]]:
    origin = extent_of(trace)[0]
    for span in tasks:
        times = map(microseconds, (span.duration_ns, span.start_ns - origin, span.end_ns - origin))
        device = trace.lanes[span.lane].device or 0
        labels = _vendor_name(span, names), _core_type(span)
        yield [device, *labels, span.lane, span.id, *times, _basis(trace, span)]


def _step_rows(trace: Trace, tasks: list[Span], step_of: StepFinder) -> Iterator[list[Any]]:
    for device, own in _by_device(trace, tasks).items():
        steps = defaultdict[int | None, list[Span]](list)
        for span in own:
            steps[step_of(span)].append(span)
        for step, spans in steps.items():
            computing, communicating, exposed, free = map(
                total_ns, _overlap_analysis(spans).values()
            )
            times = computing, exposed, communicating - exposed, communicating, free
            stage = computing + exposed + free
            yield [device, step, *map(microseconds, (*times, stage)), trace.times]


def tensors_in(detail: str) -> list[tuple[str, str]]:
    """Return the dtype and the sizes of each tensor in part of a span's `detail`."""
    found = re.findall(r"(\w+)\[([\d, ]*)\]", detail)
    return [(dtype, sizes.replace(" ", "")) for dtype, sizes in found]


def _tensor_columns(detail: str) -> tuple[str, str, str]:
    """Return the shapes, data types and formats of the tensors in a span's `detail`."""
    if not (found := tensors_in(detail)):
        return "N/A", "N/A", "N/A"
    shapes = ";".join(sizes for _, sizes in found)
    dtypes = ";".join(_DTYPES.get(dtype, dtype.upper()) for dtype, _ in found)
    return f'"{shapes}"', dtypes, ";".join(["ND"] * len(found))
