"""Jobs with a planted fault: explain names it, and prices its repair as the repaired job runs."""

import asyncio
import json

import pytest

import npuloop as npu

RANKS = 4


def job(slow_rank=None, slow_host=None, slow_link=False, awaits=True, steps=4):
    """Each step computes, all-reduces in pairs, computes, and all-reduces over all ranks."""

    async def main(rank, world, pairs):
        dev = npu.get_device(rank)
        run = dev.stream(f"run{rank}")
        part, gradient = dev.empty(2**23, "f2"), dev.empty(2**22, "f2")
        run.fill(part, 0)
        run.fill(gradient, 0)
        for _ in range(steps):
            with npu.annotate("step"):
                npu.host_work(3000 if rank == slow_host else 300)
                for layer in range(6):
                    run.task(f"layer{layer % 2}", 500 * (1.8 if rank == slow_rank else 1))
                pairs[rank // 2].all_reduce(part, stream=run)
                run.task("head", 400)
                world.all_reduce(gradient, stream=run)
                if awaits:
                    await run
                else:
                    run.synchronize()

    with npu.Simulation(devices=RANKS, values=False) as sim:
        if slow_link:
            for nth in range(1, 2 * steps, 2):
                sim.faults.slow("all_reduce", 5, stream="run3", nth=nth)
        sim.run_ranks(main, npu.group(range(RANKS)), [npu.group([0, 1]), npu.group([2, 3])])
    return sim.trace


def overlapped(slow_rank=None, slow_host=None, sleeper=None):
    """As in DDP, each bucket is reduced on a second stream while the backward pass goes on."""

    async def main(rank, world):
        dev = npu.get_device(rank)
        run, comm = dev.stream("run"), dev.stream("comm")
        buckets = [dev.empty(2**22, "f2") for _ in range(3)]
        for _ in range(3):
            npu.host_work(5000 if rank == slow_host else 300)
            if rank == sleeper:
                await asyncio.sleep(0.004)
            for bucket in buckets:
                run.task("backward", 1800 if rank == slow_rank else 1000, writes=[bucket])
                comm.wait(run)
                world.all_reduce(bucket, stream=comm)
            run.wait(comm)
            run.task("update", 500)
            await run

    with npu.Simulation(devices=RANKS, values=False) as sim:
        sim.run_ranks(main, npu.group(range(RANKS)))
    return sim.trace


def read_back(trace, folder):
    trace.export(folder, "ascend")
    return npu.Trace.load(folder)


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("awaits", [False, True])
@pytest.mark.parametrize(
    ("fault", "late", "cause", "fix"),
    [
        ({"slow_rank": 2}, [2], "compute", "compute of rank 2"),
        ({"slow_host": 1}, [1], "host", "host of rank 1"),
        ({"slow_link": True}, [2, 3], "link", "link between ranks 2 and 3"),
    ],
)
def test_a_planted_fault(tmp_path, exported, awaits, fault, late, cause, fix):
    slow, repaired = job(awaits=awaits, **fault), job(awaits=awaits)
    if exported:
        slow, repaired = read_back(slow, tmp_path / "a"), read_back(repaired, tmp_path / "b")
    explanation = slow.explain()
    assert [(each.rank, each.cause) for each in explanation.stragglers] == [
        (rank, cause) for rank in late
    ]
    best = explanation.changes[0]
    assert fix in best.what
    assert best.gain_ns == pytest.approx(slow.duration_ns - repaired.duration_ns, rel=0.05)
    assert (repaired.explain().stragglers, repaired.explain().known_causes) == ([], [])


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("fault", ["slow_rank", "slow_host", "sleeper"])
def test_a_planted_fault_behind_overlapped_collectives(tmp_path, exported, fault):
    slow, repaired = overlapped(**{fault: 1}), overlapped()
    if exported:
        slow, repaired = read_back(slow, tmp_path / "a"), read_back(repaired, tmp_path / "b")
    explanation = slow.explain()
    assert [each.rank for each in explanation.stragglers] == [1]
    [repair] = (each for each in explanation.changes if "rank 1" in each.what)
    assert repair.gain_ns == pytest.approx(slow.duration_ns - repaired.duration_ns, rel=0.05)


def test_an_even_pipeline_has_no_straggler():
    async def main(rank, world):
        dev = npu.get_device(rank)
        run, activations = dev.stream("run"), dev.empty(2**24, "f2")
        for _ in range(4):
            if rank:
                world.recv(activations, rank - 1, stream=run)
            run.task("layers", 2000, writes=[activations])
            if rank < RANKS - 1:
                world.send(activations, rank + 1, stream=run)
        await run

    with npu.Simulation(devices=RANKS, values=False) as sim:
        sim.run_ranks(main, npu.group(range(RANKS)))
    assert sim.trace.explain().stragglers == []


def test_a_folder_of_ranks_is_the_job(tmp_path):
    simulated = job(slow_rank=2)
    again = read_back(simulated, tmp_path)
    ours, theirs = simulated.summary(), again.summary()
    assert theirs.devices == ours.devices
    assert [(c.device, c.count, c.waiting_ns, c.transfer_ns) for c in theirs.collectives] == [
        (c.device, c.count, c.waiting_ns, c.transfer_ns) for c in ours.collectives
    ]
    assert sorted((k.rank, k.peer, k.bytes) for k in again.summary(step=1).links) == sorted(
        (k.rank, k.peer, k.bytes) for k in simulated.summary(step=1).links
    )
    # In each of four steps, rank 3 waits 6 * 400 us for rank 2. Then ranks 0 and 1 wait for both.
    assert again.explain().stragglers == simulated.explain().stragglers
    assert 9_600_000 < again.explain().stragglers[0].waited_for_ns <= 2 * 9_600_000
    again.save(tmp_path / "kept.npt")
    assert npu.Trace.load(tmp_path / "kept.npt").explain() == again.explain()


def test_a_rank_whose_clock_is_wrong_is_no_straggler(tmp_path):
    right = read_back(job(), tmp_path)
    output = tmp_path / "rank3_ascend_pt" / "ASCEND_PROFILER_OUTPUT"
    events = json.loads((output / "trace_view.json").read_text())
    for event in events:
        if "ts" in event:
            event["ts"] = f"{float(event['ts']) + 7000:.3f}"
    for path in output.iterdir():
        path.unlink()
    (output / "trace_view.json").write_text(json.dumps(events))
    wrong = npu.Trace.load(tmp_path)
    assert (wrong.duration_ns, wrong.explain().stragglers) == (right.duration_ns, [])
    assert "Rank 3's times are moved by 7 ms" in wrong.notes[0]


def test_ranks_with_no_kernels_get_their_totals_and_no_figure(tmp_path, cli):
    whole = read_back(job(slow_rank=2), tmp_path)
    for name in ("trace_view.json", "kernel_details.csv", "task_time.csv"):
        for path in tmp_path.glob(f"rank[123]*/*/{name}"):
            path.unlink()
    partial = npu.Trace.load(tmp_path)
    assert partial.summary().devices[2].computing_ns == whole.summary().devices[2].computing_ns
    explanation = partial.explain()
    assert [(each.rank, each.cause) for each in explanation.stragglers] == [(2, "compute")]
    assert "compute of rank 2" in explanation.unpriced[0]
    assert not any("collectives" in change.what for change in explanation.changes)
    assert "cannot be worked out" in cli("explain", ".")[1]
    [straggler] = json.loads(cli("explain", ".", "--json")[1])["stragglers"]
    assert straggler["rank"] == 2
    assert list(json.loads(cli("summary", ".", "--json")[1])["devices"]) == list("0123")


def test_one_rank_alone_tells_waiting_from_transfer(tmp_path):
    simulated = job(slow_rank=1)
    simulated.export(tmp_path, "ascend")
    alone = npu.Trace.load(tmp_path / "rank0_ascend_pt")
    waiting_ns = simulated.summary().collectives[0].waiting_ns
    assert alone.summary().collectives[0].waiting_ns == pytest.approx(waiting_ns, rel=0.01)
    best = alone.explain().changes[0]
    assert ("ranks that are not in the profile" in best.what, best.at_most) == (True, True)


def test_a_damaged_file_of_details_is_named_and_left_out(tmp_path):
    whole = read_back(job(), tmp_path)
    next(tmp_path.glob("rank1*/*/communication.json")).write_text('{"step": {"p2p": 3}}')
    trace = npu.Trace.load(tmp_path)
    assert trace.summary().devices == whole.summary().devices
    assert "left out" in trace.notes[0]
    assert "communication.json" in trace.notes[0]
