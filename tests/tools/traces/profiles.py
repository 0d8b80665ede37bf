"""Writes one small made-up profile of a training step, as torch_npu's text files and databases."""

import json
import sqlite3
from collections import defaultdict

EPOCH_US = 1_736_412_474_730_000
MAIN, DEQUEUE, BACKWARD = 50, 51, 52
STACK = ["/env/site-packages/torch/nn/linear.py(114): forward", "/src/train.py(31): step"]
GROUP = "17522688603477080586"

# name, thread, start, duration, and for an operator its sequence number and whether it has a stack
OPERATORS = [
    ("ProfilerStep#7", MAIN, 0, 9000, -1, False),
    ("aten::mm", MAIN, 10, 90, 5, True),
    ("MmBackward0", BACKWARD, 1400, 200, 5, False),
    ("aten::sum", BACKWARD, 1450, 100, -1, False),
    ("aten::item", MAIN, 2000, 6600, -1, True),
]
# thread, the enqueue's start, the dequeue's start, its call, that call's duration
LAUNCHES = [
    (MAIN, 80, 100, "aclopCompileAndExecute", 1000),
    (BACKWARD, 1500, 1510, "aclnnReduceSum", 10),
    (BACKWARD, 1560, 1570, "hcom_allReduce_", 10),
]
SYNC = ("aclrtSynchronizeStream", MAIN, 2010, 6500)
# name, type, core, start, duration, its launch, shapes, data types, formats
KERNELS = [
    ("trans_TransData_0", "TransData", "AI_VECTOR_CORE", 1110, 100, 0,
     "8,8>8,8", "FLOAT>FLOAT", "ND>NCHW"),
    ("MatMul1", "MatMulV2", "AI_CORE", 1211, 900, 0,
     "64,64;64,64>64,64", "FLOAT16;FLOAT16>FLOAT16", "ND;ND>ND"),
    ("aclnnReduceSum_Cast", "Cast", "AI_CPU", 2112, 300, 1, "4>4", "INT64>INT32", "ND>ND"),
]  # fmt: skip
COLLECTIVE = ("hcom_allReduce__586_0_1", 2420, 6000, 1_000_001)
# name on the stream, name on the plane, start, duration, peer
PARTS = [
    ("Notify Wait", "Notify_Wait", 2421, 5500, 5),
    ("Notify Wait", "Notify_Wait", 2422, 10, 1),
    ("SDMA", "Memcpy", 7925, 490, 5),
    ("SDMA", "Memcpy", 7926, 480, 1),
]
MARKERS = [("PROFILING_ENABLE", -20_000), ("PROFILING_DISABLE", 30_000)]
MEMORY = [(5, 100), (20, 164), (1460, 132)]


def ns(us):
    return (EPOCH_US + us) * 1000


def sides(text):
    return text.split(">")


def write_text(folder, runtime_calls=True):
    events = []

    def add(name, pid, tid, us, dur, cat=None, **args):
        times = {"ts": f"{EPOCH_US + us}.000", "dur": dur}
        events.append(
            {"ph": "X", "name": name, "pid": pid, "tid": tid, "cat": cat, **times, "args": args}
        )

    def name(what, pid, text, tid=0):
        events.append({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": text}})

    for pid, process in enumerate(["Python", "CANN", "Ascend Hardware", "HCCL"]):
        name("process_name", pid, process)
    name("thread_name", 3, "Group 0 Communication")
    name("thread_name", 3, "Plane 0", 1)
    for operator, thread, us, dur, number, has_stack in OPERATORS:
        args = {"Sequence number": number, "Call stack": ";\r\n".join(STACK * has_stack)}
        add(operator, 0, thread, us, dur, "cpu_op", **args)
    for id, (thread, queued, taken, call, dur) in enumerate(LAUNCHES):
        add("Enqueue", 0, thread, queued, 4, "enqueue", correlation_id=id)
        add(f"Dequeue@{call}", 0, DEQUEUE, taken - 1, dur + 2, "dequeue", correlation_id=id)
        if runtime_calls:
            add(f"AscendCL@{call}", 1, DEQUEUE, taken, dur, connection_id=id)
    if runtime_calls:
        add(f"AscendCL@{SYNC[0]}", 1, *SYNC[1:], connection_id=9)
    rows = []
    for kernel, type, core, us, dur, launch, *tensors in KERNELS:
        add(kernel, 2, 2, us, dur, connection_id=launch)
        thread, queued = LAUNCHES[launch][:2]
        for phase, pid, tid, at in (("s", 0, thread, queued - 30), ("f", 2, 2, us)):
            where = {"pid": pid, "tid": tid, "ts": f"{EPOCH_US + at}.000"}
            events.append({"ph": phase, "cat": "async_npu", "id": us, **where})
        cells = ",".join(f'"{each}"' for text in tensors for each in sides(text))
        rows.append(f"7,2,{kernel},{type},{core},{EPOCH_US + us}.000\t,{dur},{cells}")
    add(
        COLLECTIVE[0],
        3,
        0,
        *COLLECTIVE[1:3],
        connection_id=2,
        count=COLLECTIVE[3],
        data_type="FP32",
    )
    for on_stream, on_plane, us, dur, peer in PARTS:
        add(on_stream, 2, 4, us, dur, connection_id=2)
        add(on_plane, 3, 1, us, dur, **{"src rank": 0, "dst rank": peer})
    for marker, us in MARKERS:
        add(marker, 2, 0, us, 0.02)
    output = folder / "rank0_ascend_pt" / "ASCEND_PROFILER_OUTPUT"
    output.mkdir(parents=True)
    (output / "trace_view.json").write_text(json.dumps(events))
    header = (
        "Step Id,Stream ID,Name,Type,Accelerator Core,Start Time(us),Duration(us),Input Shapes,"
        "Output Shapes,Input Data Types,Output Data Types,Input Formats,Output Formats"
    )
    (output / "kernel_details.csv").write_text("\n".join([header, *rows]))
    records = [f"PTA,{EPOCH_US + us}.000\t,{size},NPU:0" for us, size in MEMORY]
    header = "Component,Timestamp(us),Total Allocated(MB),Device Type"
    (output / "memory_record.csv").write_text("\n".join([header, "APP,1.000,,NPU:0", *records]))
    return output


def database(tables):
    """Return the bytes of a database. Each table is a list of rows, which are dicts."""
    connection = sqlite3.connect(":memory:")
    for table, rows in tables.items():
        connection.execute(f"CREATE TABLE {table} ({', '.join(f'[{name}]' for name in rows[0])})")
        marks = ",".join("?" * len(rows[0]))
        connection.executemany(
            f"INSERT INTO {table} VALUES ({marks})", [[*r.values()] for r in rows]
        )
    connection.commit()
    data = connection.serialize()
    connection.close()
    return data


def profile_tables():
    tables = defaultdict(list)
    texts = {}

    def text(value):
        return texts.setdefault(value, len(texts))

    def add(table, us=None, dur=None, **row):
        times = {} if us is None else {"startNs": ns(us), "endNs": ns(us) + round(dur * 1000)}
        tables[table].append(times | row)

    def task(type, stream, us, dur, connection, number=None):
        id = len(tables["TASK"])
        where = {"deviceId": 0, "streamId": stream, "taskId": number or id, "globalTaskId": id}
        add("TASK", us, dur, taskType=text(type), connectionId=connection, **where)
        return id

    def torch(name, thread, us, dur, connection=None, number=None, stack=None):
        ids = {"connectionId": connection, "sequenceNumber": number, "callchainId": stack}
        add("PYTORCH_API", us, dur, name=text(name), globalTid=7 << 32 | thread, **ids)

    def call(name, thread, us, dur, id):
        add("CANN_API", us, dur, name=text(name), type=20000, globalTid=thread, connectionId=id)

    add("ENUM_API_TYPE", id=20000, name="acl")
    add("ENUM_HCCL_DATA_TYPE", id=4, name="FP32")
    for depth, frame in enumerate(STACK):
        add("PYTORCH_CALLCHAINS", id=1, stack=text(frame), stackDepth=depth)
    for name, thread, us, dur, number, has_stack in OPERATORS:
        torch(name, thread, us, dur, None, number, 1 if has_stack else None)
    for id, (thread, queued, taken, name, dur) in enumerate(LAUNCHES):
        add("CONNECTION_IDS", id=id, connectionId=900 + id)
        torch("Enqueue", thread, queued, 4, id)
        torch(f"Dequeue@{name}", DEQUEUE, taken - 1, dur + 2, id)
        call(name, DEQUEUE, taken, dur, id)
    call(*SYNC, 9)
    for name, type, core, us, dur, launch, *tensors in KERNELS:
        details = {
            side + what: text(value)
            for what, both in zip(("Shapes", "DataTypes", "Formats"), tensors, strict=True)
            for side, value in zip(("input", "output"), sides(both), strict=True)
        }
        ids = {"globalTaskId": task("KERNEL_AICORE", 2, us, dur, launch), "name": text(name)}
        add("COMPUTE_TASK_INFO", opType=text(type), taskType=text(core), **ids, **details)
    name, us, dur, count = COLLECTIVE
    names = {"opName": text(name), "groupName": text(GROUP)}
    add("COMMUNICATION_OP", us, dur, connectionId=2, count=count, dataType=4, **names)
    task("AI_CORE", 4, us, dur, 2, number=815)
    for on_stream, on_plane, us, dur, peer in PARTS:
        id = task(on_stream, 4, us, dur, 2, number=815)
        add(
            "COMMUNICATION_TASK_INFO",
            globalTaskId=id,
            taskType=text(on_plane),
            srcRank=0,
            dstRank=peer,
        )
    for marker, us in MARKERS:
        task(marker, 0, us, 0.02, -1)
    for us, size in MEMORY:
        add("MEMORY_RECORD", component=text("PTA"), timestamp=ns(us), totalAllocated=size << 20)
    tables["STRING_IDS"] = [{"id": id, "value": value} for value, id in texts.items()]
    return tables


def analysis_tables():
    name, us, dur, _ = COLLECTIVE
    which = {"hccl_op_name": name, "group_name": GROUP, "step": "step7"}
    moved = {"transport_type": "HCCS", "transit_size": 8.0, "transit_time": 0.5}
    totals = {"computing": 1300, "communication_not_overlapped": 6000, "communication": 6000}
    link = {**which, "hccl_op_name": "allreduce-total", "src_rank": "0", "dst_rank": "5"}
    return {
        "StepTraceTime": [{"step": "7", **totals, "free": 10}],
        "CommAnalyzerTime": [
            {**which, "start_timestamp": EPOCH_US + us, "elapse_time": dur / 1000}
        ],
        "CommAnalyzerBandwidth": [which | moved],
        "CommAnalyzerMatrix": [link | moved, link | moved | {"hccl_op_name": "allreduce-top1"}],
    }


def write_databases(folder):
    output = folder / "rank0_ascend_pt" / "ASCEND_PROFILER_OUTPUT"
    output.mkdir(parents=True)
    (output / "ascend_pytorch_profiler_0.db").write_bytes(database(profile_tables()))
    (output / "analysis.db").write_bytes(database(analysis_tables()))
    return output
