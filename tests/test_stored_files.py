"""Files of each format version, which every later release must open. Never write them again."""

import csv
import tomllib
from collections import Counter
from pathlib import Path

import pytest

import npuloop as npu

STORED = Path(__file__).with_name("stored")


def test_a_trace_of_version_1():
    trace = npu.Trace.load(STORED / "trace-v1.npt")
    assert trace.title == "238 us of simulated time on Ascend910B2"
    assert Counter(span.kind for span in trace.spans) == Counter(
        host=10, pipe=3, copy=2, kernel=2, range=1, record=1, wait=1, **{"await": 6}
    )
    [exp] = trace.select(name="exp")
    assert (exp.stream, exp.start_ns, exp.end_ns, exp.cause) == ("compute", 112500, 114065, "host")
    assert (exp.cost.basis, exp.cost.memory_bytes) == ("extrapolated", 1461)
    assert exp.detail == "float16[1024] -> float16[1024]"
    assert (str(trace.sites[exp.site]), trace.lanes[exp.lane].priority) == ("program.py:12", 1)
    assert [change.bytes for change in trace.memory] == [2080, 2080, -2080, -2080]
    assert [(each.kind, each.sites) for each in trace.findings] == [
        ("race", ("program.py:12", "program.py:13"))
    ]
    assert trace.what_if({"racy": 4}).duration_ns == 318_200


def test_a_chip_profile_of_version_1():
    chip = npu.Simulation(STORED / "chip-v1.toml").trace.chip
    assert (chip["name"], chip["vector_cores"], chip["h2d_gb_s"]) == ("Stored", 32, 26.5)
    assert (chip["basis"]["vector_cores"], chip["basis"]["h2d_gb_s"]) == ("assumed", "measured")
    factors = {"rows": 3, "start": 1.5, "compute": 1.25, "row": 2, "missed": 0.5}
    assert chip["operators"]["add"] == factors


def test_a_whole_profile_of_version_1_takes_the_network_of_the_910b(tmp_path):
    chip = npu.Simulation().trace.chip
    names = list(chip)
    network = names[names.index("server_cards") : names.index("dma_block_bytes")]
    constants = [name for name in chip["basis"] if name not in network]
    path = tmp_path / "whole.toml"
    path.write_text("\n".join(f"{name} = {str(chip[name]).lower()}" for name in constants))
    loaded = npu.Simulation(path).trace.chip
    assert (loaded["server_cards"], loaded["basis"]["roce_gb_s"]) == (8, "assumed")
    assert loaded["link_is_switched"] is False


def test_a_profile_that_was_calibrated_in_version_1_keeps_its_times(cli):
    """The table has the times that the first release predicted with this profile."""
    table, profile = (STORED / f"chip-v1-calibrated.{kind}" for kind in ("csv", "toml"))
    rows = list(csv.DictReader(cli("predict", table, "--chip", profile)[1].splitlines()))
    ratios = [float(row["predicted_us"]) / float(row["duration_us"]) for row in rows]
    assert ratios == pytest.approx([1] * 19, rel=0.05)


def test_a_chip_profile_of_version_2():
    chip = npu.Simulation(STORED / "chip-v2.toml").trace.chip
    stored = tomllib.loads((STORED / "chip-v2.toml").read_text())
    assert (chip["version"], chip["basis"]["lead"]) == (2, "fitted")
    assert stored["fitted"].items() <= chip.items()
    assert stored["operators"]["matmul"].items() <= chip["operators"]["matmul"].items()
