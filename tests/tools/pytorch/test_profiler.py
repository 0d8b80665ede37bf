import csv
import json

import pytest
import torch
import torch_npu
from torch_npu import profiler

import npuloop as npu

pytestmark = pytest.mark.npu


def rows(folder, name):
    with open(folder / "ASCEND_PROFILER_OUTPUT" / name, encoding="utf-8") as file:
        return list(csv.DictReader(file))


def events(folder):
    return json.loads((folder / "ASCEND_PROFILER_OUTPUT/trace_view.json").read_bytes())


def run_steps(tmp_path, count, **options):
    x = torch.ones(64, 32, device="npu")
    handler = profiler.tensorboard_trace_handler(tmp_path, "worker")
    with profiler.profile(on_trace_ready=handler, **options) as profile:
        for _ in range(count):
            with torch.profiler.record_function("forward"):
                product = x @ x.t()
            with torch.npu.mstx.annotate("tail", torch.npu.current_stream(), "mine"):
                product.relu()
            profile.step()
    return sorted(tmp_path.glob("worker_*_ascend_pt"))


def test_a_schedule_writes_a_folder_for_each_period(tmp_path):
    schedule = profiler.schedule(wait=1, warmup=1, active=2, repeat=2)
    folders = run_steps(tmp_path, 12, schedule=schedule)
    kernels = [[(r["Step Id"], r["Name"]) for r in rows(f, "kernel_details.csv")] for f in folders]
    assert kernels == [
        [(str(step), name) for step in steps for name in ("mm", "relu")]
        for steps in ((2, 3), (6, 7))
    ]
    assert [row["Step"] for row in rows(folders[0], "step_trace_time.csv")][:2] == ["2", "3"]


def test_the_times_are_those_of_the_trace_and_are_marked_as_simulated(sim, tmp_path):
    (folder,) = run_steps(tmp_path, 2)
    ours = [span.duration_ns for span in sim.trace.select(name="mm")]
    for path in (folder, *folder.rglob("kernel_details.csv"), *folder.rglob("task_time.csv")):
        opened = npu.Trace.load(path)
        assert opened.times == "simulated"
        assert [span.duration_ns for span in opened.select(name="mm")] == ours
    assert npu.Trace.load(next(folder.rglob("step_trace_time.csv"))).times == "simulated"
    assert "simulated" in (folder / "profiler_info.json").read_text("utf-8")


def test_operators_have_their_shapes_lines_and_memory(tmp_path):
    (folder,) = run_steps(tmp_path, 1, record_shapes=True, with_stack=True, profile_memory=True)
    matmul = rows(folder, "operator_details.csv")[0]
    assert (matmul["Name"], matmul["Input Shapes"]) == ("aten::mm", "64,32;32,64")
    assert "test_profiler.py(" in matmul["Call Stack"]
    allocations = [(row["Name"], row["Size(KB)"]) for row in rows(folder, "operator_memory.csv")]
    assert allocations == [("aten::mm", "16.5"), ("aten::relu", "16.5")]
    totals = [float(row["Total Allocated(MB)"]) * 1024 for row in rows(folder, "memory_record.csv")]
    assert totals == [25, 41.5, 25]


@pytest.mark.parametrize(
    ("options", "is_shown"),
    [({}, False), ({"mstx": True}, True), ({"mstx": True, "mstx_domain_exclude": ["mine"]}, False)],
)
def test_ranges_of_mstx_are_shown_if_they_are_asked_for(sim, tmp_path, options, is_shown):
    (folder,) = run_steps(tmp_path, 1, experimental_config=profiler._ExperimentalConfig(**options))
    by_name = {event["name"]: event for event in events(folder)}
    assert ("forward" in by_name, "tail" in by_name) == (True, is_shown)
    if is_shown:
        assert by_name["tail"]["args"]["device duration(us)"] == by_name["relu"]["dur"]
    assert len(sim.trace.select(kind="range", name="tail")) == 1


def test_pushed_ranges_nest_and_a_bad_argument_only_warns(sim):
    mstx = torch_npu.npu.mstx
    depths = mstx.range_push("outer"), mstx.range_push("inner"), *(mstx.range_pop() for _ in "123")
    assert depths == (0, 1, 1, 0, -1)
    with pytest.warns(UserWarning, match="invalid message"):
        assert mstx.range_start("") == 0
    assert {span.name for span in sim.trace.select(kind="range")} == {"outer", "inner"}


def test_what_a_profile_lacks_is_stated_in_its_folder(tmp_path):
    config = profiler._ExperimentalConfig(aic_metrics=profiler.AiCMetrics.Memory, l2_cache=True)
    (folder,) = run_steps(tmp_path, 1, experimental_config=config)
    about = json.loads((folder / "profiler_info.json").read_bytes())
    assert about["not modelled"] == ["aic_metrics", "l2_cache"]
