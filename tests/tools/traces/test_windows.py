"""One step, a window of time, and the latency of ranges."""

import asyncio
import json

import numpy as np
import pytest

import npuloop as npu


def steps(factor=1):
    with npu.Simulation(values=False) as sim:
        run = npu.get_device().stream("run")
        for name, us in (("warm_up", 5000), ("matmul", 1000 * factor), ("matmul", 1000)):
            with npu.annotate("step"):
                run.task(name, us)
                run.task("norm", 200)
        run.synchronize()
    return sim.trace


@pytest.mark.parametrize("exported", [False, True])
def test_a_step_has_the_tasks_that_it_queued(tmp_path, exported):
    trace = steps()
    if exported:
        trace.export(tmp_path, "ascend")
        trace = npu.Trace.load(tmp_path)
    summary = trace.summary(step=1)
    assert [(each.name, each.total_ns) for each in summary.tasks] == [
        ("matmul", 1_000_000), ("norm", 200_000),
    ]  # fmt: skip
    assert summary.duration_ns == pytest.approx(1_200_000, rel=0.01)
    explanation = trace.explain(step=1)
    assert sum(share.ns for share in explanation.shares) == summary.duration_ns
    assert explanation.title.startswith("Step 1 takes 1.2 ms, in 7.6")
    best = explanation.changes[0]
    assert best.what == "Make matmul twice as fast"
    assert best.gain_ns == steps().duration_ns - steps(0.5).duration_ns


def test_a_window_cuts_the_spans_on_its_edges():
    trace = steps()
    start_ns = trace.select(name="warm_up")[0].end_ns - 1_000_000
    window = {"start_ns": start_ns, "end_ns": start_ns + 1_100_000}
    summary = trace.summary(**window)
    assert (summary.duration_ns, summary.tasks[0].total_ns) == (1_100_000, 1_000_000)
    assert trace.explain(**window).changes[0].gain_ns == 500_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--step", "7"], "expected a step among 0, 1, 2, found 7"),
        (["--step", "1", "--to", "1ms"], "a step or a window of time, found both"),
        (["--from", "9ms"], "a window that holds some of the trace, from 0 ns to 7.6"),
        (["--range", "request"], "such as step; found 'request'"),
    ],
)
def test_what_the_trace_lacks_is_refused(cli, tmp_path, arguments, message):
    steps().save(tmp_path / "t.npt")
    status, _, error = cli("explain", "t.npt", *arguments)
    assert status == 2
    assert message in error


def server(matmul_us=800, locked=False):
    """Requests arrive in bursts on a timer, so that the duration hardly depends on the work."""
    lock = asyncio.Lock()

    async def serve(run):
        with npu.annotate("request"):
            if locked:
                await lock.acquire()
            run.task("matmul", matmul_us)
            run.task("softmax", 100)
            await run.record()
            if locked:
                lock.release()

    async def main():
        run = npu.get_device().stream("run")
        requests = []
        for number in range(40):
            requests.append(asyncio.create_task(serve(run)))
            await asyncio.sleep(0.0002 if number % 10 == 3 else 0.001)
        await asyncio.gather(*requests)

    sim = npu.Simulation(values=False)
    sim.run(main)
    return sim.trace


def percentiles(trace):
    durations = [span.duration_ns for span in trace.select(name="request")]
    return np.percentile(durations, [50, 99], method="inverted_cdf")


@pytest.mark.parametrize("locked", [False, True])
@pytest.mark.parametrize(("recorded_us", "factor"), [(800, 0.5), (400, 2)])
def test_ranges_in_a_what_if_last_as_in_the_changed_program(locked, recorded_us, factor):
    predicted = server(recorded_us, locked).what_if({"matmul": factor})
    assert percentiles(predicted) == pytest.approx(
        percentiles(server(recorded_us * factor, locked)), rel=0.01
    )


def test_changes_are_ranked_by_latency(cli, tmp_path):
    trace = server()
    whole = trace.explain()
    assert whole.changes[0].gain_ns < 0.03 * trace.duration_ns
    assert any("--range 'request'" in note for note in whole.notes)
    explanation = trace.explain(range="request")
    latency, best = explanation.latency, explanation.changes[0]
    assert [latency.count, latency.median_ns, latency.p99_ns] == [40, *percentiles(trace)]
    assert best.what == "Make matmul twice as fast"
    gains = percentiles(trace) - percentiles(server(400))
    assert [best.gain_ns, best.p99_gain_ns] == pytest.approx(gains, rel=0.01)
    assert sum(share.ns for share in explanation.shares) == sum(
        span.duration_ns for span in trace.select(name="request")
    )
    trace.save(tmp_path / "t.npt")
    assert "at p99" in cli("explain", "t.npt", "--range", "request")[1]
    printed = json.loads(cli("explain", "t.npt", "--range", "request", "--json")[1])
    assert printed["changes"][0]["p99_gain_ns"] == best.p99_gain_ns


def test_a_gap_whose_fix_gains_nothing_is_left_out(cli, tmp_path):
    with npu.Simulation(values=False) as sim:
        dev = npu.get_device()
        dev.stream("main").task("long", 50_000, cores=1)
        side = dev.stream("side")
        for _ in range(2):
            side.task("short", 100, cores=1)
            side.synchronize()
        dev.synchronize()
    [idle] = sim.trace.explain().idle
    assert (idle.is_harmless, idle.fix, idle.gain_ns) == (True, "", None)
    sim.trace.save(tmp_path / "t.npt")
    assert "'side' idled" not in cli("explain", "t.npt")[1]


def test_a_program_that_replays_a_graph_is_not_told_to():
    def advice(replays):
        with npu.Simulation(values=False) as sim:
            run = npu.get_device().stream("run")
            with run.capture() as graph:
                run.task("tiny", 0.1)
            for _ in range(50):
                run.replay(graph) if replays else run.task("tiny", 0.1)
            run.synchronize()
        return next(each.what for each in sim.trace.explain().changes if "host" in each.what)

    assert ("graph" in advice(replays=False), "graph" in advice(replays=True)) == (True, False)
