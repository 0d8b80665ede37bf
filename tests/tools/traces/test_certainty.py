import pytest

import npuloop as npu
from npuloop import ops


def run(operator, host_us=0):
    with npu.Simulation(values=False, check="off") as sim:
        x = npu.get_device().empty((8192, 8192), "float16")
        npu.host_work(us=host_us)
        for _ in range(20):
            operator(x)
        npu.get_device().synchronize()
    return sim.trace


def test_the_shares_are_those_of_the_critical_path():
    trace = run(ops.silu, host_us=5000)
    shares = trace.summary().certainty.shares
    assert sum(shares.values()) == pytest.approx(1)
    assert shares["given"] == 5e6 / trace.duration_ns
    assert shares["uncalibrated"] == trace.select(kind="kernel").busy_ns / trace.duration_ns


def test_the_range_is_wider_for_an_operator_that_was_never_measured():
    def width(trace):
        certainty = trace.summary().certainty
        assert certainty.low_ns < trace.duration_ns < certainty.high_ns
        return certainty.high_ns / certainty.low_ns

    assert width(run(ops.gelu)) < width(run(ops.silu))


def test_summary_says_how_sure_the_time_is(cli):
    run(ops.silu, host_us=5000).save("run.npt")
    out = " ".join(cli("summary", "run.npt")[1].split())
    assert "% uncalibrated" in out
    assert "With the usual errors of its operators, the run takes" in out
