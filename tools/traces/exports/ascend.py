"""Writes a folder like the one of torch_npu's profiler, which the vendor's tools read.

Each task carries an "npuloop basis", which says where its time comes from.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....device.errors import TraceError
from ....scheduler.io.csvs import guarded
from ....scheduler.io.files import replacing
from ....scheduler.trace.intervals import Intervals, intersection, union
from ....scheduler.trace.model import Span
from ....scheduler.trace.trace import Trace, extent_of
from ..analysis.spans import THREAD_WAITS
from .chrome import Event, encode_json, metadata_event, microseconds

_VENDOR_TASK_NAMES = {
    "copy": "MEMCPY_ASYNC",
    "fill": "MEMSET",
    "record": "EVENT_RECORD",
    "wait": "EVENT_WAIT",
}
_CORES = {"cube": "AI_CORE", "vector": "AI_VECTOR_CORE", "aicpu": "AI_CPU"}
_DIRECTIONS = {"h2d": "host to device", "d2h": "device to host", "d2d": "device to device"}
_PROCESSES = ("CANN", "Ascend Hardware", "Communication", "Overlap Analysis")
_CANN_PID, _HARDWARE_PID, _COMMUNICATION_PID, _OVERLAP_PID = 1, 2, 3, 4
_COLUMNS = (
    "Step Id", "Model ID", "Task ID", "Stream ID", "Name", "Type", "OP State", "Accelerator Core",
    "Start Time(us)", "Duration(us)", "Wait Time(us)", "Block Dim", "Input Shapes",
    "Input Data Types", "Input Formats", "Output Shapes", "Output Data Types", "Output Formats",
    "npuloop basis",
)  # fmt: skip
_DTYPES = {"float32": "FLOAT", "bfloat16": "DT_BF16", "float64": "DOUBLE"}


def write(trace: Trace, path: Path) -> None:
    """Write the export. As with the vendor's profiler, each device has a folder of its own."""
    tasks = [span for span in trace.spans if span.cost]
    if not (devices := sorted({trace.lanes[span.lane].device or 0 for span in tasks})):
        raise TraceError("an Ascend folder needs tasks on streams, but this trace has none")
    folders = {d: path / f"rank{d}_ascend_pt" if len(devices) > 1 else path for d in devices}
    earlier = [*path.glob("ASCEND_PROFILER_OUTPUT"), *path.glob("rank*_ascend_pt/ASCEND_PROF*")]
    if stale := {each.parent for each in earlier} - set(folders.values()):
        raise TraceError(f"cannot write {path}: it would mix with the profile in {min(stale)}")
    for device, folder in folders.items():
        own = [span for span in tasks if (trace.lanes[span.lane].device or 0) == device]
        info = folder / f"profiler_info_{device}.json"
        output = folder / "ASCEND_PROFILER_OUTPUT"
        try:
            if output.exists() and not (info.exists() and b"npuloop" in info.read_bytes()):
                raise TraceError(f"cannot write {folder}: it holds a profile that is not an export")
            output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TraceError(f"cannot write {folder}: {error.strerror}") from None
        files = {
            info: encode_json({"npuloop": trace.title}),
            output / "trace_view.json": encode_json(list(_events(trace, device, own))),
            output / "kernel_details.csv": _kernel_details(trace, own),
        }
        for target, data in files.items():
            with replacing(target, TraceError) as file:
                file.write(data)


def _basis(trace: Trace, span: Span) -> str:
    """Return where a task's time comes from. In a what-if, no time counts as measured."""
    basis = span.cost.basis if span.cost else "given"
    return "given" if basis == "measured" and trace.times != "measured" else basis


def _events(trace: Trace, device: int, tasks: list[Span]) -> Iterator[Event]:
    """Yield the events of trace_view.json."""
    origin = extent_of(trace)[0]

    def slice(name: str, pid: int, tid: int, start: int, end: int, **args: Any) -> Event:
        times = {"ts": str(microseconds(start - origin)), "dur": microseconds(end - start)}
        return {"ph": "X", "name": name, "pid": pid, "tid": tid, **times, "args": args}

    for pid, name in enumerate(_PROCESSES, 1):
        yield metadata_event("process_name", name, pid)
        label = "CPU" if pid == _CANN_PID else f"NPU {device}"
        yield metadata_event("process_labels", label, pid, field="labels")
    threads = {}
    for span in trace.spans:
        if span.kind in ("host", "blocked") and span.name not in THREAD_WAITS:
            threads[_CANN_PID, span.lane] = f"Thread {span.lane}"
            yield slice(
                span.name, _CANN_PID, span.lane, span.start_ns, span.end_ns, connection_id=span.id
            )
    for span in tasks:
        assert span.cost
        stream = trace.lanes[span.lane].name
        if span.kind == "collective":
            pid = _COMMUNICATION_PID
            threads[pid, span.lane] = f"Group {stream} Communication"
        else:
            pid = _HARDWARE_PID
            threads[pid, span.lane] = f"Stream {stream}"
        args = {"Task Type": _core_type(span), "Physic Stream Id": span.lane, "Task Id": span.id}
        args |= {"connection_id": span.parent or -1, "npuloop basis": _basis(trace, span)}
        if span.kind == "copy":
            args["operation"] = _DIRECTIONS.get(span.cost.resource or "", "other")
            args["size(B)"] = span.cost.copied_bytes
        elif span.kind not in _VENDOR_TASK_NAMES:
            args["npuloop kind"] = "kernel" if span.kind == "kernel" else "other"
        yield slice(_vendor_name(span), pid, span.lane, span.start_ns, span.end_ns, **args)
    for tid, (name, intervals) in enumerate(_overlap_analysis(tasks).items()):
        threads[_OVERLAP_PID, tid] = name
        yield from (slice(name, _OVERLAP_PID, tid, *interval) for interval in intervals)
    yield from (metadata_event("thread_name", name, *place) for place, name in threads.items())


def _vendor_name(span: Span) -> str:
    if span.kind == "collective" and not span.name.startswith("hcom_"):
        return f"hcom_{span.name}"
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


def _kernel_details(trace: Trace, tasks: list[Span]) -> bytes:
    """Return the content of kernel_details.csv."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    origin = extent_of(trace)[0]
    last_end = None
    for span in (span for span in tasks if span.kind in ("kernel", "collective")):
        name = guarded(_vendor_name(span))
        gap = max(span.start_ns - (last_end or span.start_ns), 0)
        times = map(microseconds, (span.start_ns - origin, span.duration_ns, gap))
        inputs, _, outputs = span.detail.partition(" -> ")
        writer.writerow([
            "", 2**32 - 1, span.id, span.lane, name, name, "static", _core_type(span), *times,
            span.cost.units if span.cost else 0, *_tensor_columns(inputs),
            *_tensor_columns(outputs), _basis(trace, span),
        ])  # fmt: skip
        last_end = span.end_ns
    return text.getvalue().encode(errors="backslashreplace")


def _tensor_columns(detail: str) -> tuple[str, str, str]:
    """Return the shapes, data types and formats of the tensors in a span's `detail`."""
    if not (found := re.findall(r"(\w+)\[([\d, ]*)\]", detail)):
        return "N/A", "N/A", "N/A"
    shapes = ";".join(shape.replace(" ", "") for _, shape in found)
    dtypes = ";".join(_DTYPES.get(dtype, dtype.upper()) for dtype, _ in found)
    return f'"{shapes}"', dtypes, ";".join(["ND"] * len(found))
