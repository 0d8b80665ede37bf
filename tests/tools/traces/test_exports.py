import csv
import json
from collections import defaultdict
from decimal import Decimal

import numpy as np
import pytest

import npuloop as npu
from npuloop import ops

NASTY = "=</script><img src=x onerror=alert(1)> $data"


@pytest.fixture(scope="module")
def trace():
    with npu.Simulation(check="collect", pipes=True) as sim:
        dev = npu.get_device()
        up, run, x = dev.stream("up"), dev.stream(NASTY), dev.empty(2**12, "f4")
        first, second = npu.annotate("first"), npu.annotate("second")
        first.__enter__()
        up.memcpy(x, npu.pinned(np.ones(x.shape, "f4")))
        second.__enter__()
        run.wait(up)
        first.__exit__(None, None, None)
        run.task(NASTY, 400, reads=[x])
        second.__exit__(None, None, None)
        npu.group([dev]).all_reduce(ops.gelu(x, stream=run), stream=run)
        up.fill(x, 0)
    return sim.trace


def test_perfetto_gets_slices_that_nest_and_flows_that_go_forwards(trace, tmp_path):
    trace.export(tmp_path / "p.json")
    events = json.loads((tmp_path / "p.json").read_text(), parse_float=Decimal)["traceEvents"]
    threads, flows = defaultdict(list), defaultdict(dict)
    for event in events:
        if event["ph"] == "X":
            threads[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
        elif event["ph"] in "sf":
            flows[event["id"]][event["ph"]] = event
    assert sum(map(len, threads.values())) == len(trace.spans)
    for slices in threads.values():
        assert not [1 for a, b in slices for c, d in slices if a < c < b < d]
    assert min(start for slices in threads.values() for start, _ in slices) == 0
    assert list(flows) == list(range(1, len(flows) + 1))
    assert {flow["s"]["name"] for flow in flows.values()} == {"launch", "event"}
    assert all(flow["s"]["ts"] < flow["f"]["ts"] for flow in flows.values())


def test_an_ascend_folder_opens_again_and_is_not_taken_for_a_measurement(trace, tmp_path):
    trace.export(tmp_path, "ascend")
    table = tmp_path / "ASCEND_PROFILER_OUTPUT" / "kernel_details.csv"
    for again in map(npu.Trace.load, (tmp_path, table)):
        assert (again.times, again.select(kind="kernel")[0].name) == ("simulated", NASTY)
        assert again.summary().computing_ns == trace.summary().computing_ns
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert (rows[0]["Name"], rows[1]["Input Shapes"]) == (f"'{NASTY}", '"4096"')
    trace.export(tmp_path, "ascend")
    (tmp_path / "profiler_info_0.json").write_text("{}")
    with pytest.raises(npu.TraceError, match="a profile that is not an export"):
        trace.export(tmp_path, "ascend")
