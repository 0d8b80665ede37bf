"""A folder like torch_npu's, which the vendor's tools read. Each time in it says what it is."""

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
from ....scheduler.trace.model import Span
from ....scheduler.trace.selection import Intervals, intersection, union
from ....scheduler.trace.trace import Trace
from .perfetto import encode, microseconds, named

_NAMES = {"copy": "MEMCPY_ASYNC", "fill": "MEMSET", "record": "EVENT_RECORD", "wait": "EVENT_WAIT"}
_CORES = {"cube": "AI_CORE", "vector": "AI_VECTOR_CORE", "aicpu": "AI_CPU"}
_DIRECTIONS = {"h2d": "host to device", "d2h": "device to host", "d2d": "device to device"}
_PROCESSES = ("CANN", "Ascend Hardware", "Communication", "Overlap Analysis")
_COLUMNS = (
    "Step Id", "Model ID", "Task ID", "Stream ID", "Name", "Type", "OP State", "Accelerator Core",
    "Start Time(us)", "Duration(us)", "Wait Time(us)", "Block Dim", "Input Shapes",
    "Input Data Types", "Input Formats", "Output Shapes", "Output Data Types", "Output Formats",
    "npuloop basis",
)  # fmt: skip
_DTYPES = {"float32": "FLOAT", "bfloat16": "DT_BF16", "float64": "DOUBLE"}


def write(trace: Trace, path: Path) -> None:
    """The vendor has a folder for each device."""
    tasks = [span for span in trace.spans if span.cost]
    if not (devices := sorted({trace.lanes[span.lane].device or 0 for span in tasks})):
        raise TraceError("an Ascend folder needs tasks on streams, but this trace has none")
    folders = {d: path / f"rank{d}_ascend_pt" if len(devices) > 1 else path for d in devices}
    earlier = [*path.glob("ASCEND_PROFILER_OUTPUT"), *path.glob("rank*_ascend_pt/ASCEND_PROF*")]
    if stale := {each.parent for each in earlier} - set(folders.values()):
        raise TraceError(f"cannot write {path}: it would mix with the profile in {min(stale)}")
    for device, folder in folders.items():
        own = [span for span in tasks if (trace.lanes[span.lane].device or 0) == device]
        info, output = folder / f"profiler_info_{device}.json", folder / "ASCEND_PROFILER_OUTPUT"
        try:
            if output.exists() and not (info.exists() and b"npuloop" in info.read_bytes()):
                raise TraceError(f"cannot write {folder}: it holds a profile that is not an export")
            output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TraceError(f"cannot write {folder}: {error.strerror}") from None
        files = {
            info: encode({"npuloop": trace.title}),
            output / "trace_view.json": encode(list(_events(trace, device, own))),
            output / "kernel_details.csv": _table(trace, own),
        }
        for target, data in files.items():
            with replacing(target, TraceError) as file:
                file.write(data)


def _basis(trace: Trace, span: Span) -> str:
    """In a what-if, nothing is as it was measured."""
    basis = span.cost.basis if span.cost else "given"
    return "given" if basis == "measured" and trace.times != "measured" else basis


def _events(trace: Trace, device: int, tasks: list[Span]) -> Iterator[dict[str, Any]]:
    origin = trace._extent[0]

    def slice(name: str, pid: int, tid: int, start: int, end: int, **args: Any) -> dict[str, Any]:
        times = {"ts": str(microseconds(start - origin)), "dur": microseconds(end - start)}
        return {"ph": "X", "name": name, "pid": pid, "tid": tid, **times, "args": args}

    for pid, name in enumerate(_PROCESSES, 1):
        yield named("process_name", name, pid)
        yield named("process_labels", f"NPU {device}" if pid > 1 else "CPU", pid, field="labels")
    threads = {}
    for span in trace.spans:
        if span.kind in ("host", "blocked"):
            threads[1, span.lane] = f"Thread {span.lane}"
            yield slice(span.name, 1, span.lane, span.start_ns, span.end_ns, connection_id=span.id)
    for span in tasks:
        assert span.cost
        pid, lane = 3 if span.kind == "collective" else 2, trace.lanes[span.lane]
        threads[pid, span.lane] = (
            f"Group {lane.name} Communication" if pid == 3 else f"Stream {lane.name}"
        )
        args = {"Task Type": _core(span), "Physic Stream Id": span.lane, "Task Id": span.id}
        args |= {"connection_id": span.parent or -1, "npuloop basis": _basis(trace, span)}
        if span.kind == "copy":
            args["operation"] = _DIRECTIONS.get(span.cost.resource or "", "other")
            args["size(B)"] = span.cost.copied_bytes
        elif span.kind not in _NAMES:
            args["npuloop kind"] = "kernel" if span.kind == "kernel" else "other"
        yield slice(_name(span), pid, span.lane, span.start_ns, span.end_ns, **args)
    for tid, (name, intervals) in enumerate(_overlap(tasks).items()):
        threads[4, tid] = name
        yield from (slice(name, 4, tid, *interval) for interval in intervals)
    yield from (named("thread_name", name, *place) for place, name in threads.items())


def _name(span: Span) -> str:
    prefix = "hcom_" * (span.kind == "collective" and not span.name.startswith("hcom_"))
    return _NAMES.get(span.kind, prefix + span.name)


def _core(span: Span) -> str:
    if span.cost and span.kind == "kernel":
        return (
            "MIX_AIC" if span.cost.vector_units else _CORES.get(span.cost.resource or "", "AI_CORE")
        )
    return "HCCL" if span.kind == "collective" else "Other"


def _overlap(tasks: list[Span]) -> dict[str, Intervals]:
    computing, talking, either = (
        union(span for span in tasks if span.kind in kinds)
        for kinds in (["kernel"], ["collective"], ["kernel", "collective"])
    )
    return {
        "Computing": computing,
        "Communication": talking,
        "Communication(Not Overlapped)": intersection(
            talking, _between([(-(2**63),) * 2, *computing, (2**63,) * 2])
        ),
        "Free": _between(either),
    }


def _between(intervals: list[Any]) -> Intervals:
    return [(before[1], after[0]) for before, after in itertools.pairwise(intervals)]


def _table(trace: Trace, tasks: list[Span]) -> bytes:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(_COLUMNS)
    last_end = None
    for span in (span for span in tasks if span.kind in ("kernel", "collective")):
        name, gap = guarded(_name(span)), max(span.start_ns - (last_end or span.start_ns), 0)
        times = map(microseconds, (span.start_ns - trace._extent[0], span.duration_ns, gap))
        inputs, _, outputs = span.detail.partition(" -> ")
        writer.writerow([
            "", 2**32 - 1, span.id, span.lane, name, name, "static", _core(span), *times,
            span.cost.units if span.cost else 0, *_tensors(inputs), *_tensors(outputs),
            _basis(trace, span),
        ])  # fmt: skip
        last_end = span.end_ns
    return text.getvalue().encode(errors="backslashreplace")


def _tensors(detail: str) -> tuple[str, str, str]:
    if not (found := re.findall(r"(\w+)\[([\d, ]*)\]", detail)):
        return "N/A", "N/A", "N/A"
    shapes = ";".join(shape.replace(" ", "") for _, shape in found)
    dtypes = ";".join(_DTYPES.get(dtype, dtype.upper()) for dtype, _ in found)
    return f'"{shapes}"', dtypes, ";".join(["ND"] * len(found))
