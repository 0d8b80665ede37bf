"""Reads the SQLite files of Ascend's profilers: a whole profile, or the analysis.db beside it."""

import contextlib
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from ....scheduler.trace.model import Lane
from . import communication, totals, vendor
from .capture import Capture, Slice, SourceLine, step_number, users_line
from .collectives import PlaneStep, describe_from_planes
from .communication import Collective, Transit
from .memory import ALLOCATORS, changes_from_totals

SIGNATURE = b"SQLite format 3\0"
_JOURNAL_MODE = slice(18, 20)
"""The bytes that ask for a write-ahead log, which a database in memory cannot have."""
_API_PREFIXES = {"acl": "AscendCL@", "runtime": "Runtime@", "node": "Node@", "hccl": "Hccl@"}
_TENSOR_COLUMNS = (
    "inputShapes outputShapes inputDataTypes outputDataTypes inputFormats outputFormats"
)
_LONGEST_NS = 2**62


class _Database:
    """A copy of a database in memory, so that reading it can neither lock nor change the file."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        # A view or a virtual table could run any query, so only plain tables are read.
        query = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
        self.tables = {name for (name,) in connection.execute(query)}

    def columns(self, table: str) -> list[str]:
        return [row[1] for row in self._connection.execute(f"PRAGMA table_info({table})")]

    def rows(self, table: str, columns: str, optional: str = "") -> Iterator[tuple[Any, ...]]:
        """Yield these columns of each row, if the table exists. An optional one may be missing."""
        if table not in self.tables:
            return iter(())
        present = self.columns(table)
        if missing := [name for name in columns.split() if name not in present]:
            raise ValueError(f"expected a column {missing[0]!r} in its table {table}")
        names = [*columns.split(), *optional.split()]
        chosen = ", ".join(f'"{name}"' if name in present else "NULL" for name in names)
        return self._connection.execute(f"SELECT {chosen} FROM {table}")

    def names(self, table: str, column: str = "name") -> dict[Any, str]:
        """Return a table of names by their ids. An unknown id gives an empty name."""
        return defaultdict(str, ((id, str(name)) for id, name in self.rows(table, f"id {column}")))


def read_database(data: bytes) -> Capture:
    image = bytearray(data)
    image[_JOURNAL_MODE] = b"\1\1"
    try:
        with contextlib.closing(sqlite3.connect(":memory:")) as connection:
            connection.deserialize(image)
            database = _Database(connection)
            if {"TASK", "STRING_IDS"} <= database.tables:
                return _ProfileReader(database).capture
            if database.tables & {"StepTraceTime", "ClusterStepTraceTime", "CommAnalyzerTime"}:
                return _read_analysis(database)
    except (sqlite3.Error, TypeError, OverflowError) as error:
        raise ValueError(f"the database is damaged or cut short: {error}") from None
    found = ", ".join(sorted(map(str, database.tables))[:6]) or "no table"
    raise ValueError(f"expected a profiler's database, with TASK or StepTraceTime; found {found}")


def _times(start: Any, end: Any) -> tuple[int, int]:
    start_ns, end_ns = int(start), int(end)
    if not -_LONGEST_NS < start_ns <= end_ns < _LONGEST_NS:
        raise ValueError(f"expected a start and a later end in nanoseconds, found {start}, {end}")
    return start_ns, end_ns


def _thread(global_id: Any) -> Lane:
    """The upper half of a global id is the process, and the lower half is the thread."""
    return vendor.thread_lane(str(int(global_id) % 2**32))


class _ProfileReader:
    """Reads ascend_pytorch_profiler.db, or msprof.db, which lacks the tables of torch."""

    def __init__(self, database: _Database) -> None:
        self._database = database
        self._text = database.names("STRING_IDS", "value")
        self.capture = capture = Capture("an Ascend database")
        capture.chip = next(iter(database.names("NPU_INFO").values()), "")
        ranks = [int(rank) for (rank,) in database.rows("RANK_DEVICE_MAP", "rankId")]
        capture.rank = ranks[0] if len(ranks) == 1 and 0 <= ranks[0] < 2**20 else None
        self._calls = self._read_calls()
        self._operators = self._read_torch()
        tasks = self._read_tasks()
        self._read_collectives(tasks)
        self._read_memory()

    def _read_calls(self) -> dict[int, Slice]:
        levels = self._database.names("ENUM_API_TYPE")
        calls = {}
        rows = self._database.rows("CANN_API", "startNs endNs type globalTid connectionId name")
        for start, end, level, thread, connection, name_id in rows:
            name = _API_PREFIXES.get(levels[level], "") + self._text[name_id]
            call = Slice(name, vendor.kind_of_call(name), _thread(thread), *_times(start, end))
            self.capture.slices.append(call)
            calls[connection] = call
        return calls

    def _read_torch(self) -> dict[int, Slice]:
        """Read torch's operators, functions and task queue. Return the operators by connection."""
        database = self._database
        levels = database.names("ENUM_API_TYPE")
        connections = defaultdict[Any, list[int]](list)
        for id, connection in database.rows("CONNECTION_IDS", "id connectionId"):
            connections[id].append(int(connection))
        lines = self._users_lines()
        operators: dict[int, Slice] = {}
        columns = "startNs endNs globalTid name", "connectionId type sequenceNumber callchainId"
        for start, end, thread, name_id, id, level, number, stack in database.rows(
            "PYTORCH_API", *columns
        ):
            name = self._text[name_id]
            place = _thread(thread), *_times(start, end)
            if name.startswith(("Enqueue", "Dequeue")):
                slice = vendor.queue_end(name, *place, next(iter(connections[id]), -1))
            elif levels[level] == "trace":
                slice = Slice(name, "range", *place, line=users_line(name))
            else:
                slice = Slice(name, "range", *place, line=lines.get(stack), role="operator")
                slice.number = -1 if number is None else int(number)
                operators |= dict.fromkeys(connections[id], slice)
            self.capture.slices.append(slice)
        return operators

    def _users_lines(self) -> dict[Any, SourceLine | None]:
        stacks = defaultdict[Any, list[tuple[int, str]]](list)
        for id, frame, depth in self._database.rows("PYTORCH_CALLCHAINS", "id stack stackDepth"):
            stacks[id].append((int(depth), self._text[frame]))
        return {
            id: users_line(";".join(frame for _, frame in sorted(frames)))
            for id, frames in stacks.items()
        }

    def _add_task(self, task: Slice, connection: Any) -> None:
        task.connection = -1 if connection is None else int(connection)
        task.launch = self._calls.get(task.connection)
        task.caller = self._operators.get(task.connection)
        self.capture.slices.append(task)

    def _read_tasks(self) -> dict[Any, Slice]:
        database, text = self._database, self._text
        columns = "globalTaskId name", f"opType taskType {_TENSOR_COLUMNS}"
        kernels = {row[0]: row[1:] for row in database.rows("COMPUTE_TASK_INFO", *columns)}
        copies = {
            id: (size, direction)
            for id, size, direction in database.rows(
                "MEMCPY_INFO", "globalTaskId", "size memcpyOperation"
            )
        }
        directions = database.names("ENUM_MEMCPY_OPERATION")
        tasks = {}
        columns = "startNs endNs deviceId globalTaskId taskType", "streamId connectionId taskId"
        rows = list(database.rows("TASK", *columns))
        sharing_an_id = Counter(row[-3:] for row in rows)
        for start, end, device, id, task_type, stream, connection, number in rows:
            place = Lane(str(stream), "stream", int(device) % 1024), *_times(start, end)
            if id in kernels:
                name, type, core, *tensors = (text[each] for each in kernels[id])
                is_part = name.endswith(("AicpuKernel", "AivKernel"))
                task = Slice(name, "step" if is_part else "kernel", *place)
                vendor.describe_kernel(task, type, core, tensors)
            else:
                # As for the vendor, only a task with an operator's details counts as computing.
                kind = vendor.kind_of(text[task_type])
                if kind == "kernel" and sharing_an_id[stream, connection, number] > 1:
                    continue  # It only wraps the subtasks of a mixed kernel or a collective.
                task = Slice(text[task_type], "other" if kind == "kernel" else kind, *place)
            if id in copies:
                task.copied_bytes = int(copies[id][0] or 0) % _LONGEST_NS
                task.resource = vendor.engine_of(directions[copies[id][1]])
            self._add_task(task, connection)
            tasks[id] = task
        return tasks

    def _read_collectives(self, tasks: dict[Any, Slice]) -> None:
        database, text = self._database, self._text
        dtypes = database.names("ENUM_HCCL_DATA_TYPE")
        devices = {task.connection: task.lane.device for task in tasks.values()}
        any_device = next(iter(devices.values()), 0)
        lanes: dict[str, str] = {}
        columns = "opName startNs endNs", "connectionId groupName count dataType"
        for name, start, end, connection, group, count, dtype in database.rows(
            "COMMUNICATION_OP", *columns
        ):
            lane_name = lanes.setdefault(text[group], f"Group {len(lanes)} Communication")
            lane = Lane(lane_name, "stream", devices.get(connection, any_device))
            task = Slice(text[name], "collective", lane, *_times(start, end), group=text[group])
            task.copied_bytes = vendor.collective_bytes(int(count or 0) % 2**50, dtypes[dtype])
            self._add_task(task, connection)
        transports = database.names("ENUM_HCCL_TRANSPORT_TYPE")
        steps = []
        for id, type, own, peer, transport in database.rows(
            "COMMUNICATION_TASK_INFO", "globalTaskId taskType srcRank dstRank", "transportType"
        ):
            if part := tasks.get(id):
                part.kind = "wait" if part.kind == "wait" else "step"
                times = part.start_ns, part.end_ns
                is_rdma = transports[transport] == "RDMA"
                steps.append(PlaneStep(text[type], *times, int(own), int(peer), is_rdma))
        describe_from_planes(self.capture, steps)

    def _read_memory(self) -> None:
        database, text = self._database, self._text
        names: dict[Any, str] = {}
        for name, *times in database.rows("OP_MEMORY", "", "name allocationTime releaseTime"):
            names |= dict.fromkeys(times, text[name])
        records = defaultdict(list)
        rows = database.rows("MEMORY_RECORD", "", "component timestamp totalAllocated deviceId")
        for component, ns, size, device in rows:
            if ns is not None and size is not None:
                total = _times(ns, ns)[0], int(device or 0) % 1024, int(size) % _LONGEST_NS
                records[text[component]].append((*total, names.get(ns, "")))
        found = next((records[name] for name in ALLOCATORS if name in records), [])
        self.capture.memory = changes_from_totals(found)


def _read_analysis(database: _Database) -> Capture:
    """Read analysis.db, which holds what the text export puts in three files."""
    transits = defaultdict[tuple[Any, ...], dict[str, Transit]](dict)
    columns = "hccl_op_name group_name step transport_type transit_size transit_time"
    for *key, link, size, time in database.rows("CommAnalyzerBandwidth", columns):
        transits[tuple(key)][link] = Transit(float(size), float(time))
    columns = "hccl_op_name group_name step start_timestamp elapse_time"
    capture = communication.capture_of(
        Collective(str(name), str(group), step_number(step), start, ms, transits[name, group, step])
        for name, group, step, start, ms in database.rows("CommAnalyzerTime", columns)
        if not str(name).startswith("Total")
    )
    columns = "step hccl_op_name group_name src_rank dst_rank transit_size transit_time"
    matrix = database.rows("CommAnalyzerMatrix", f"{columns} transport_type")
    communication.use_matrix(
        capture,
        (
            (step_number(step), str(name), str(group), f"{own}-{peer}",
             Transit(float(size), float(time), str(link)))
            for step, name, group, own, peer, size, time, link in matrix
        ),
    )  # fmt: skip
    for table in sorted({"StepTraceTime", "ClusterStepTraceTime"} & database.tables):
        names = [name for name in database.columns(table) if name.isidentifier()]
        for row in database.rows(table, " ".join(names)):
            totals.add_step(capture, dict(zip(names, row, strict=True)))
    if not capture.slices:
        capture.source = totals.SOURCE
    return capture
