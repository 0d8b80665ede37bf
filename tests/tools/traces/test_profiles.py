"""What torch_npu's profiler writes today: its folders, databases and tables of totals."""

import json
import random

import pytest

import npuloop as npu

from . import profiles


@pytest.fixture(params=[profiles.write_text, profiles.write_databases])
def trace(request, tmp_path):
    request.param(tmp_path)
    return npu.Trace.load(tmp_path)


def test_markers_and_a_collectives_parts_are_not_work(trace):
    summary = trace.summary()
    assert (summary.duration_ns, summary.computing_ns, summary.free_ns) == (
        7_310_000, 1_300_000, 10_000,
    )  # fmt: skip
    assert [each.name for each in summary.tasks][:2] == ["hcom_allReduce", "MatMul1"]
    assert sum(each.total_ns for each in summary.tasks) == 7_300_000
    assert summary.peak_memory_bytes == 164 * 2**20
    [collective] = summary.collectives
    assert (collective.waiting_ns, collective.transfer_ns) == (5_510_000, 490_000)


def test_a_kernel_has_its_shapes_call_operator_and_line(trace):
    spans = {span.id: span for span in trace.spans}
    _, matmul, cast = trace.select(kind="kernel")
    assert (matmul.detail, matmul.operator) == ("64,64;64,64 -> 64,64", "aten::mm")
    assert spans[matmul.parent].name == "AscendCL@aclopCompileAndExecute"
    # The backward operator has no stack, and takes the line of its forward one.
    assert [str(trace.sites[each.site]) for each in (matmul, cast)] == ["/src/train.py:31"] * 2
    assert (cast.operator, cast.cost.resource) == ("aten::sum", "aicpu")
    assert trace.summary(step=7).tasks == trace.summary().tasks


def test_explain_leads_with_the_wait_for_an_absent_rank(trace):
    explanation = trace.explain()
    assert (explanation.shares[0].name, explanation.shares[0].ns) == ("hcom_allReduce", 6_000_000)
    assert [(each.rank, each.waited_for_ns) for each in explanation.stragglers] == [(5, 5_510_000)]
    best = explanation.changes[0]
    assert (best.what[-18:], best.gain_ns, best.at_most) == ("waiting for rank 5", 5_510_000, True)


def test_known_causes(trace):
    found = {each.kind: each for each in trace.explain().known_causes}
    assert set(found) == {"compile", "format", "aicpu", "unaligned", "slow kernel"}
    assert (found["format"].gain_ns, found["aicpu"].gain_ns) == (100_000, 300_000)
    assert (found["unaligned"].gain_ns, found["compile"].ns) == (None, 1_000_000)
    assert "MatMulV2 of 64,64;64,64 -> 64,64 takes 900 us" in found["slow kernel"].what


def test_tiny_collectives_are_merged(tmp_path):
    with npu.Simulation(devices=2, values=False) as sim:
        group = npu.group([0, 1])
        tensors = [npu.get_device(rank).empty(4, "f4") for rank in (0, 1)]
        streams = [npu.get_device(rank).stream() for rank in (0, 1)]
        for stream, tensor in zip(streams, tensors, strict=True):
            stream.fill(tensor, 0)
            stream.task("work", 500)
        for _ in range(16):
            for stream, tensor in zip(streams, tensors, strict=True):
                group.all_reduce(tensor, stream=stream)
    sim.trace.export(tmp_path, "ascend")
    [cause] = npu.Trace.load(tmp_path).explain().known_causes
    each_ns = sim.trace.select(kind="collective")[0].cost.ns
    assert (cause.kind, cause.gain_ns) == ("tiny", 14 * each_ns)


@pytest.mark.parametrize("runtime_calls", [True, False])
def test_a_faster_host_is_followed_through_its_queue_and_threads(tmp_path, runtime_calls):
    profiles.write_text(tmp_path, runtime_calls)
    trace = npu.Trace.load(tmp_path)
    before, after = (each.select(kind="kernel") for each in (trace, trace.what_if(host_scale=0.5)))
    assert before[0].start_ns - after[0].start_ns == pytest.approx(550_000, rel=0.01)
    # The backward thread starts when the main thread pauses, so a slower main thread delays it.
    slower = trace.what_if({"Enqueue": 1001}).select(kind="kernel")
    assert slower[2].start_ns - before[2].start_ns > 7_000_000


def test_a_table_does_not_say_what_a_faster_host_gains(tmp_path):
    table = npu.Trace.load(profiles.write_text(tmp_path) / "kernel_details.csv")
    with pytest.raises(npu.TraceError, match="cannot be worked out"):
        table.what_if(host_scale=0.5)


def test_each_database_opens_alone_and_is_left_as_it_was(tmp_path):
    output = profiles.write_databases(tmp_path)
    of_torch = ("PYTORCH_API", "PYTORCH_CALLCHAINS", "CONNECTION_IDS")
    tables = {
        name: rows for name, rows in profiles.profile_tables().items() if name not in of_torch
    }
    data = bytearray(profiles.database(tables))
    data[18:20] = b"\2\2"  # It was last used with a write-ahead log.
    (output / "msprof_1.db").write_bytes(data)
    before = {path: path.read_bytes() for path in output.iterdir()}
    for path in before:
        summary = npu.Trace.load(path).summary()
        assert (summary.computing_ns, summary.communication_ns) == (1_300_000, 6_000_000)
    [link] = npu.Trace.load(output / "analysis.db").summary().links
    assert (link.rank, link.peer, link.kind, link.gb_s) == (0, 5, "HCCS", 16)
    assert {path: path.read_bytes() for path in output.iterdir()} == before


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (profiles.database({"notes": [{"text": 1}]}), "a profiler's database.*found notes"),
        (profiles.database(profiles.profile_tables())[:9000], "damaged or cut short"),
        (
            profiles.database({"TASK": [{"a": 1}], "STRING_IDS": [{"id": 1, "value": ""}]}),
            "'startNs'",
        ),
    ],
    ids=["other", "cut", "columns"],
)
def test_a_database_that_cannot_be_read_names_the_cause(tmp_path, data, message):
    (tmp_path / "x.db").write_bytes(data)
    with pytest.raises(npu.TraceError, match=message):
        npu.Trace.load(tmp_path / "x.db")


@pytest.mark.parametrize("tables_of", [profiles.profile_tables, profiles.analysis_tables])
def test_a_database_with_a_wrong_cell_is_of_use_or_is_refused(tmp_path, tables_of):
    opened = 0
    for seed in range(150):
        rng = random.Random(seed)
        tables = tables_of()
        row = rng.choice(rng.choice(list(tables.values())))
        row[rng.choice(list(row))] = rng.choice([None, -1, 2**63 - 1, "x", b"\xff", 1e300, 0])
        (tmp_path / "x.db").write_bytes(profiles.database(tables))
        try:
            trace = npu.Trace.load(tmp_path / "x.db")
        except npu.TraceError:
            continue
        trace.save(tmp_path / "kept.npt")
        assert sum(each.ns for each in trace.explain().shares) == trace.summary().duration_ns
        opened += 1
    assert 30 < opened < 150


COLUMNS = "Computing,Communication(Not Overlapped),Overlapped,Communication,Free,Stage,Bubble"


def totals(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    return npu.Trace.load(tmp_path / "t.csv")


def test_a_clusters_ranks_run_side_by_side(tmp_path):
    rows = ["1,rank,0,70,20,5,25,10,100,0", "1,rank,1,30,70,0,70,20,90,30"]
    rows += ["2,rank,0,1,2,0,2,3,6,0", '1,stage,"(0, 1)",70,70,5,70,20,100,30']
    trace = totals(tmp_path, "\n".join([f"Step,Type,Index,{COLUMNS}", *rows]))
    assert (trace.duration_ns, trace.summary(step=2).duration_ns) == (120_000, 6000)
    assert {r: each.computing_ns for r, each in trace.summary().devices.items()} == {
        0: 71_000, 1: 30_000,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"Step,{COLUMNS}\n1,,20,5,25,10,100,0", "line 2: expected Computing .* an empty cell"),
        (f"Step,{COLUMNS.replace('Free', 'Idle')}\n1,70,20,5,25,10,100,0", "expected Free"),
        (f"Step,{COLUMNS}\nfirst,70,20,5,25,10,100,0", "a step's number, found 'first'"),
    ],
)
def test_a_missing_total_is_never_zero(tmp_path, text, message):
    with pytest.raises(npu.TraceError, match=message):
        totals(tmp_path, text)


def test_a_missing_total_that_the_others_determine(tmp_path):
    summary = totals(tmp_path, f"[draft] run 3\nStep,{COLUMNS}\n1,70,,5,25,10,,0").summary()
    assert (summary.communication_exposed_ns, summary.duration_ns) == (20_000, 100_000)


def test_a_folder_of_kineto_ranks(tmp_path):
    for rank, compute_us in enumerate((100, 900)):
        events = []
        for start in (0, 2000, 4000):
            kernels = [("gemm", 7, start, compute_us)]
            kernels.append(
                ("ncclKernel_AllReduce_RING(a)", 8, start + compute_us, 1000 - compute_us)
            )
            events += (
                {"ph": "X", "cat": "kernel", "name": name, "tid": stream, "ts": us, "dur": dur}
                for name, stream, us, dur in kernels
            )  # fmt: skip
        content = {"distributedInfo": {"rank": rank + 8}, "traceEvents": events}
        (tmp_path / f"host_{9 - rank}.pt.trace.json").write_text(json.dumps(content))
    trace = npu.Trace.load(tmp_path)
    assert [(c.device, c.waiting_ns, c.transfer_ns) for c in trace.summary().collectives] == [
        (8, 2_400_000, 300_000), (9, 0, 300_000),
    ]  # fmt: skip
    [straggler] = trace.explain().stragglers
    assert (straggler.rank, straggler.waited_for_ns, straggler.cause) == (9, 2_400_000, "compute")
