import gzip
import json

import pytest

import npuloop as npu
from npuloop.device.chip import load_chip
from npuloop.scheduler.trace.trace import header_of

EPOCH = 1_736_412_474_730_000


def at(us):
    return f"{EPOCH + int(us)}.{round(us % 1 * 1000):03}"


def slice_(name, pid, tid, us, dur, **args):
    return {"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": at(us), "dur": dur, "args": args}


def meta(what, pid, value, tid=0):
    field = "labels" if what == "process_labels" else "name"
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {field: value}}


def flow(phase, pid, tid, us):
    return {
        "ph": phase,
        "cat": "HostToDevice",
        "id": str(2**70),
        "pid": pid,
        "tid": tid,
        "ts": at(us),
    }


ASCEND = [
    slice_("AscendCL@aclnnMatmul", 7, 50, 0, 9),
    slice_("Node@launch", 7, 50, 2, 5),
    flow("s", 7, 50, 3),
    flow("f", 2**33, 2, 10.222),
    slice_("MatMulV2", 2**33, 2, 10.222, 100.0004, **{"Task Type": "Other"}),
    slice_("EVENT_RECORD", 2**33, 2, 110.3, 0),
    slice_("EVENT_WAIT", 2**33, 3, 20, 90.7),
    slice_("MEMCPY_ASYNC", 2**33, 3, 111, 10, **{"size(B)": 4096, "operation": "device to host"}),
    slice_("SDMA", 2**33, 4, 60, 50),
    slice_("Notify Wait", 2**33, 4, 70, 60),
    slice_("AscendCL@aclrtSynchronizeStream", 7, 50, 12, 130),
    slice_("Add", 2**33, 2, 200.222, 10, connection_id=4),
    slice_("Node@launch", 7, 50, 190, 5, connection_id=4),
    slice_("hcom_allReduce__1_0_1", 9, 0, 60.222, 70),
    slice_("Memcpy", 9, 1, 60, 50),
    slice_("Computing", 11, 0, 10.222, 110),
    meta("process_name", 7, "CANN"),
    meta("process_name", 2**33, "Ascend Hardware"),
    meta("process_labels", 2**33, "NPU 1"),
    meta("process_name", 9, "Communication"),
    meta("process_labels", 9, "NPU 1"),
    meta("thread_name", 9, "Group 0 Communication"),
    meta("thread_name", 9, "Plane 0", 1),
    meta("process_name", 11, "Overlap Analysis"),
]
TABLE = f"""Step Id,Stream ID,Name,Type,Accelerator Core,Start Time(us),Duration(us),Input Shapes,\
Input Data Types,Output Shapes,Output Data Types
1,2,mm,MatMulV2,AI_CORE,{at(10.222)}\t,100,\"\"\"64,512;256,512\"\"\",FLOAT16;FLOAT16,\"\"\"64,256\"\"\",FLOAT16
1,N/A,hcom_allReduce_,hcom_allReduce_,HCCL,"{at(60.222)}\t",70,N/A,N/A,N/A,N/A
1,2,=cmd(),Add,AI_VECTOR_CORE,{at(200.222)}\t,10,\"\"\"4096;\"\"\",DT_BF16;FLOAT,\"\"\"4096\"\"\",FLOAT
"""
FIGURES = (200_000, 110_000, 70_000, 20_000, 70_000)


def load(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return npu.Trace.load(path)


def figures(trace):
    s = trace.summary()
    return s.duration_ns, s.computing_ns, s.communication_ns, s.communication_exposed_ns, s.free_ns


TEXT = json.dumps(ASCEND)
RENAMED = TABLE.replace(
    "Name,Type,Accelerator Core,Start Time(us),",
    "Op Name,OP Type,Task Type,Task Start Time(us),Task ",
)
RESAVED = TABLE.replace(";", "|").replace(",", ";").upper().replace("\n", "\r\n;;;\r\n")


@pytest.mark.parametrize(
    "content",
    [TEXT, TEXT[:-1] + ",\n", gzip.compress(TEXT.encode()), TABLE, RENAMED, "\ufeff" + RESAVED],
    ids=["timeline", "unclosed", "gzipped", "kernel_details", "op_summary", "spreadsheet"],
)
def test_the_vendors_overlap_figures(tmp_path, content):
    trace = load(tmp_path / "file", content)
    assert figures(trace) == FIGURES
    assert (trace.times, header_of(trace).origin_ns) == ("measured", (EPOCH + 10) * 1000 + 222)
    assert list(trace.what_if().spans) == list(trace.spans)
    trace.save(tmp_path / "kept.npt")
    assert npu.Trace.load(tmp_path / "kept.npt").summary() == trace.summary()


def test_an_ascend_timelines_dependencies(tmp_path):
    trace = load(tmp_path / "t.json", TEXT)
    span = {each.name: each for each in trace.spans}
    assert span["MatMulV2"].parent == span["AscendCL@aclnnMatmul"].id
    assert (span["EVENT_WAIT"].after, span["EVENT_WAIT"].inferred) == (
        (span["EVENT_RECORD"].id,),
        True,
    )
    assert trace.select(stream=3, kind="copy", device=1)[0].cost.copied_bytes == 4096
    assert trace.summary().reported_ns == {"Computing": 110_000}
    assert any("(inferred)" in idle.why for idle in trace.explain().idle)
    slower = trace.what_if({"MatMul*": 2})
    assert slower.select(kind="copy")[0].start_ns == span["MEMCPY_ASYNC"].start_ns + 100_000
    assert {each.cost.basis for each in slower.select(kind="kernel")} == {"given", "measured"}


def kineto(name, category, tid, us, dur, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 0,
        "tid": tid,
        "ts": us,
        "dur": dur,
        "args": args,
    }


def test_a_kineto_wait_is_matched_exactly(tmp_path):
    wait = {"wait_on_stream": 7, "wait_on_cuda_event_record_corr_id": 2, "stream": 8}
    events = [
        kineto("cudaLaunchKernel", "cuda_runtime", "main", 0.5, 4, correlation=1),
        kineto("gemm\x01", "kernel", 7, 10.25, 100, stream=7, correlation=1),
        kineto("Stream Wait Event", "cuda_sync", 8, 6, 2, correlation=3, **wait),
        kineto("ncclKernel_AllReduce", "kernel", 8, 140.25, 30, stream=8, correlation=4),
        kineto("Memcpy HtoD (Pinned -> Device)", "gpu_memcpy", 9, 20, 5, stream=9, bytes=64),
        kineto("note", "gpu_user_annotation", 7, 0, 999),
    ]
    text = json.dumps({"traceEvents": events, "baseTimeNanoseconds": 10**18})
    trace = load(tmp_path / "k.json", text.replace("\\u0001", "\x01"))
    [kernel], [collective] = (trace.select(kind=kind) for kind in ("kernel", "collective"))
    assert figures(trace) == (160_000, 100_000, 30_000, 30_000, 30_000)
    assert (collective.after, collective.inferred) == ((kernel.id,), False)
    assert header_of(trace).origin_ns == 10**18 + 10_250
    assert trace.summary().engines[0].copied_bytes == 64


def test_the_kernel_simulators_pipes(tmp_path):
    where = {"pid": "core0.veccore0", "tid": "VECTOR", "name": "VADD"}
    events = [{"ph": "X", "ts": 1.5, "dur": 0.25, **where}]
    events += [{"ph": phase, "ts": us, **where} for phase, us in (("B", 2), ("E", 2.5))]
    trace = load(
        tmp_path / "trace.json", json.dumps({"profilingType": "op", "traceEvents": events})
    )
    assert (trace.select(kind="pipe").busy_ns, trace.times) == (750, "simulated")
    assert "core0/veccore0.v" in npu.timeline(trace)


def test_a_table_of_totals_has_a_summary_and_no_timeline(tmp_path):
    header = "Step,Computing,Communication(Not Overlapped),Communication,Free,Stage,Bubble"
    trace = load(tmp_path / "s.csv", f"{header}\n1,100,15,60,60,175,0\n2,10.0000001,5,10,10,20,5\n")
    assert figures(trace) == FIGURES
    with pytest.raises(npu.TraceError, match="has only totals"):
        trace.explain()


def test_a_folder(tmp_path):
    load(tmp_path / "a" / "out" / "kernel_details.csv", TABLE)
    assert "table" in npu.Trace.load(tmp_path).title
    for number, part in enumerate((ASCEND[:9], ASCEND[9:])):
        (tmp_path / "a" / f"msprof_slice_{number}_1.json").write_text(json.dumps(part))
    assert "timeline" in npu.Trace.load(tmp_path).title
    assert figures(npu.Trace.load(tmp_path)) == FIGURES
    for rank in "ab":
        load(tmp_path / rank / "trace_view.json", TEXT)
    with pytest.raises(npu.TraceError, match=r"has 2 profiles, so name one: a.trace_view"):
        npu.Trace.load(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT[:500], "damaged or cut short"),
        (gzip.compress(TEXT.encode())[:200], "it is damaged"),
        ("[" * 100_000, "nested far too deeply"),
        ('{"traceEvents": [1]}', "a list of trace events"),
        ('[{"ph": "X"}]', "events of neither"),
        (TEXT.replace('"dur": 9,', '"dur": -9,'), "event 0, .*a duration of 0 or more"),
        (json.dumps(ASCEND[:2] + ASCEND[16:]), "no task of a device"),
        (TABLE.replace(at(10.222), "1.73641E+15"), "line 2: .*a spreadsheet keeps only 15 digits"),
        (RESAVED.replace(";100;", ";100,5;"), "line 3: .*decimal point"),
        (TABLE.encode("utf-16"), "UTF-8"),
        ("OP Type,Count\nAdd,3", "a column such as 'Name'"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "file",
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, content, message):
    with pytest.raises(npu.TraceError, match=message):
        load(tmp_path / "file", content)


def test_predict_and_calibrate_take_a_profilers_table(cli, tmp_path):
    (tmp_path / "kernel_details.csv").write_text(TABLE)
    status, out, err = cli("predict", ".", "--chip", "910B2")
    assert (status, out.count(",modelled\n"), "'=cmd()" in out) == (1, 2, True)
    assert "line 3: not priced: hcom_allReduce_ has no shapes" in err
    rows = load_chip("910B2").operators["matmul"].rows + 1
    profile = cli("calibrate", "kernel_details.csv", "--chip", "910B2")[1]
    assert f"matmul = {{ rows = {rows}," in profile
