"""Slow programs from public reports, each with the change that `explain` names."""

import numpy as np
import pytest

import npuloop as npu


def pageable_upload(dev, fixed):
    run, indices = dev.stream("run"), dev.empty(64, "i4")
    source = npu.pinned(np.ones(64, "i4")) if fixed else np.ones(64, "i4")
    for _ in range(3):
        run.task("step", 16_000)
        run.memcpy(indices, source)  # blamed
        npu.host_work(900)
    run.task("step", 16_000)


def broad_wait(dev, fixed):
    run, side = dev.stream("run"), dev.stream("side")
    bucket, other = dev.empty(64, "f4"), dev.empty(64, "f4")
    run.task("backward", 1000, writes=[bucket])
    side.wait(run)
    side.task("reduce", 6000, writes=[bucket])
    if not fixed:
        run.wait(side)  # blamed
    run.task("unrelated", 7000, writes=[other])
    run.wait(side)
    run.task("refill", 1000, writes=[bucket])


def behind_a_bulk_load(dev, fixed):
    run, load = dev.stream("run"), dev.stream("load")
    big, small = (dev.empty(size, "i1") for size in (2**28, 64))
    sources = npu.pinned(np.broadcast_to(np.int8(1), big.shape)), npu.pinned(np.ones(64, "i1"))
    if fixed:
        run.memcpy(small, sources[1])
    load.memcpy(big, sources[0])  # blamed
    if not fixed:
        run.memcpy(small, sources[1])
    run.task("layers", 12_000, reads=[small])


def no_free_cores(dev, fixed):
    cores = 44 if fixed else 48
    dev.stream("big").task("gemm", 3200 * 48 / cores, cores=cores)  # blamed
    dev.stream("run").task("small", 650, cores=4)


def traced(program, *args):
    with npu.Simulation(values=False) as sim:
        program(npu.get_device(), *args)
    return sim.trace


@pytest.mark.parametrize(
    ("program", "cause", "why", "fix"),
    [
        (pageable_upload, "blocked", "a 256 B copy with pageable memory had blocked", "npu.pinned"),
        (broad_wait, "event", "for reduce on 'side'", "Narrow the wait"),
        (behind_a_bulk_load, "copy engine", "h2d copy engine, held by memcpy on 'load'", "before"),
        (no_free_cores, "cores", "vector cores, held by gemm on 'big'", "at 44 cores"),
    ],
)
def test_it_names_the_line_and_the_fix_and_prices_that_rightly(program, cause, why, fix):
    slow, fixed = traced(program, False), traced(program, True)
    explanation = slow.explain()
    idle = next(each for each in explanation.idle if each.stream == "run")
    assert (idle.cause, idle.source.endswith("# blamed")) == (cause, True)
    assert why in idle.why
    assert fix in idle.fix
    assert idle.gain_ns == pytest.approx(slow.duration_ns - fixed.duration_ns, rel=0.03)
    assert idle.fix in [change.what for change in explanation.changes]
    assert idle.fix not in [each.fix for each in fixed.explain().idle]


def pipeline(dev, us=20):
    up, run, x = dev.stream("up"), dev.stream("run"), dev.empty(90_000, np.int8)
    up.memcpy(x, npu.pinned(np.ones(90_000, np.int8)))
    run.wait(up)
    run.task("k", us, cores=4)
    up.task("aside", 5, cores=1)
    run.synchronize()
    npu.host_work(7)


def test_the_critical_path_by_hand(simulate):
    explanation = simulate(pipeline, {"wake_ns": 3000}).trace.explain()
    assert [(s.name, s.end_ns - s.start_ns) for s in explanation.critical_path] == [
        ("memcpy", 10_000), ("k", 20_000), ("the host hearing of the device", 3000),
        ("host_work", 7000),
    ]  # fmt: skip
    assert [change.gain_ns for change in explanation.changes] == [10_000, 5000, 3500]


def test_a_needed_wait_is_never_offered_for_removal():
    assert not any("wait" in each.what for each in traced(broad_wait, True).explain().changes)


def test_the_gaps_and_the_work_fill_a_stream():
    trace = traced(pageable_upload, False)
    gaps = sum(each.ns for each in trace.explain().idle)
    work = trace.select(stream="run")
    assert gaps + work.busy_ns == work[-1].end_ns - work[0].start_ns


def test_a_moment(simulate):
    trace = simulate(pipeline).trace
    early, late = trace.at(4000), trace.at(12_000)
    assert [each.name for each in early.running] == ["memcpy"]
    assert [each.name for each in early.queued] == ["record", "k", "aside"]
    assert {each.name: each.detail[:14] for each in early.waiting} == {
        "wait": "record on 'up'",
        "stream.synchronize": "k on 'run' (te",
    }
    assert "the vector cores, until the end of k" in late.waiting[-1].detail
    assert (early.memory_bytes, list(early.tensors)) == ({0: 90_048}, ["x"])


def test_a_diff_says_what_changed_and_adds_up(simulate):
    before, after = (simulate(lambda dev, us=us: pipeline(dev, us)).trace for us in (20, 30))
    diff = before.diff(after)
    assert [(each.name, each.why) for each in diff.tasks] == [("k", "each takes 30 us, not 20 us")]
    assert sum(each.after_ns - each.before_ns for each in diff.critical_path) == 10_000
    assert diff.percent == pytest.approx(100 * 10 / 37)
    assert before.diff(before).tasks == []
