import asyncio
import random

import numpy as np
import pytest

import npuloop as npu
from npuloop import ops
from npuloop.kernels import library

ACTIONS = ["task"] * 4 + ["copy", "operator", "wait", "await", "block", "sleep", "work", "yield"]
ACTIONS += ["pageable", "child", "graph", "callback", "notify"]


async def tangle(seed, task_factor=1.0, work_factor=1.0, workers=3):
    """Host tasks that each drive two streams at random, and share the cores and the engines."""
    dev = npu.get_device()
    x, source = dev.tensor(np.ones(2**19, "f4")), npu.pinned_empty(2**19, "f4")

    async def worker(number, steps):
        rng, streams, children = random.Random(seed * 100 + number), [], []
        streams += [dev.stream(priority=rng.randrange(2)) for _ in range(2)]
        with streams[0].capture() as graph:
            streams[1].wait(streams[0])
            streams[1].task("forked", 30, cores=20)
            streams[0].task("beside", 20, cores=20)
            streams[0].wait(streams[1])
        for action in rng.choices(ACTIONS, k=steps):
            (s, other), us = rng.sample(streams, 2), rng.uniform(5, 400)
            if action == "task":
                s.task("slow", us * task_factor, cores=rng.choice([0, 10, 30]))
            elif action == "copy":
                s.memcpy(x, source)
            elif action == "operator":
                with npu.annotate("range"):
                    ops.add(x, x, stream=s)
            elif action == "wait":
                s.wait(other)
            elif action == "await":
                await s
            elif action == "block":
                s.synchronize()
            elif action in ("sleep", "yield"):
                await asyncio.sleep(us / 1e6 * (action == "sleep"))
            elif action == "work":
                npu.host_work(us * work_factor)
            elif action == "pageable":
                s.memcpy(x[:64], np.ones(64, "f4"))
            elif action == "graph":
                s.replay(graph)
            elif action == "callback":
                s.callback(list)
            elif action == "notify":
                s.wait(notify := dev.notify())
                other.record(notify)
            elif number < 10:
                children.append(asyncio.create_task(worker(10 + len(children), 4)))
        for child in children:
            await child
        await streams[0]

    await asyncio.gather(*(worker(number, 25) for number in range(workers)))
    npu.host_work(50 * work_factor)
    await dev


def run(main, *args, **options):
    sim = npu.Simulation(**{"values": False, "check": "off"} | options)
    sim.run(main, *args)
    return sim.trace


def assert_reproduced(trace, tmp_path):
    trace.save(tmp_path / "recorded.npt")
    again = npu.Trace.load(tmp_path / "recorded.npt").what_if()
    assert list(again.spans) == list(trace.spans)
    again.save(tmp_path / "again.npt")
    assert (tmp_path / "again.npt").read_bytes() == (tmp_path / "recorded.npt").read_bytes()
    path = trace.explain().critical_path
    assert [each.start_ns for each in path[1:]] == [each.end_ns for each in path[:-1]]
    assert sum(each.end_ns - each.start_ns for each in path) == trace.duration_ns
    assert "time that no span accounts for" not in {each.name for each in path}


@pytest.mark.parametrize("number", range(24))
def test_with_no_change_it_is_the_same_file(number, round_chip, tmp_path):
    chips = ["910B2", round_chip(vector_cores=48), round_chip(vector_cores=48, queue_depth=3)]
    trace = run(tangle, number, chip=chips[number % 3], seed=number // 12, pipes=number == 3)
    assert_reproduced(trace, tmp_path)


@pytest.mark.parametrize("number", range(12))
def test_a_change_is_within_one_percent_of_the_changed_program(number):
    task_factor, work_factor = [(0.3, 1), (2.5, 1), (1, 0.2), (0.5, 3)][number % 4]
    guess = run(tangle, number).what_if({"slow": task_factor, "host_work": work_factor})
    truth = run(tangle, number, task_factor, work_factor)
    assert guess.duration_ns == pytest.approx(truth.duration_ns, rel=0.01)
    assert (guess.times, guess.notes) == ("what-if", [])


def test_scaling_the_host_is_a_chip_with_other_call_times(round_chip):
    calls = ["launch", "operator", "copy", "blocking_copy", "record", "wait", "sync", "create"]
    slow, fast = (
        round_chip(vector_cores=48, wake_ns=9000, **{f"{call}_call_ns": ns for call in calls})
        for ns in (40_000, 10_000)
    )
    guess = run(tangle, 1, chip=slow).what_if(host_scale=0.25)
    assert guess.duration_ns == pytest.approx(run(tangle, 1, 1, 0.25, chip=fast).duration_ns, 0.01)


def test_a_queue_that_fills_only_after_the_change(round_chip):
    async def main(us):
        for _ in range(20):
            npu.host_work(10)
            npu.get_device().default_stream.task("k", us)
        npu.host_work(5000)

    chip = round_chip(queue_depth=4)
    guess, truth = run(main, 1, chip=chip).what_if({"k*": 100}), run(main, 100, chip=chip)
    assert len(guess.select(kind="blocked")) == len(truth.select(kind="blocked")) == 16
    assert guess.duration_ns == truth.duration_ns
    assert guess.what_if({"kernel": 0.01}).duration_ns == 5_200_000


async def ranks(factor):
    group, tensors = npu.group(range(3)), []
    for rank, dev in enumerate(group.devices):
        tensors.append(x := dev.empty(2**18, "f4"))
        side = dev.stream()
        library.add[4](x, x, x, 4096)
        for step in range(3):
            dev.default_stream.task(f"rank{rank}", (100 + 70 * rank) * factor ** (rank == 0))
            side.wait(dev.default_stream)
            group.all_reduce(x, stream=[side, dev.default_stream][step % 2])
    group.send(tensors[0], 1)
    group.recv(tensors[1], 0)
    await asyncio.gather(*group.devices)


def test_collectives_meet_again(tmp_path):
    trace = run(ranks, 1, devices=3)
    assert_reproduced(trace, tmp_path)
    assert trace.what_if({"rank0": 20}).duration_ns == run(ranks, 20, devices=3).duration_ns


def test_threads(tmp_path):
    def job(us):
        stream = npu.get_device().stream()
        stream.task("k", us)
        stream.synchronize()

    async def main(us):
        npu.host_work(10)
        await asyncio.to_thread(job, us)
        npu.host_work(30)

    trace = run(main, 100)
    assert_reproduced(trace, tmp_path)
    assert trace.what_if({"k": 3}).duration_ns == run(main, 300).duration_ns


def test_a_task_does_not_run_ahead_of_its_input():
    async def main(us):
        queue, stream = asyncio.Queue(), npu.get_device().stream()

        async def load():
            for number in range(5):
                await asyncio.sleep(0.001)
                queue.put_nowait(number)

        loader = asyncio.create_task(load())
        for _ in range(5):
            await queue.get()
            stream.task("k", us)
            await stream
        await loader

    guess = run(main, 3000).what_if({"k": 0.1})
    assert (guess.duration_ns, guess.notes) == (run(main, 300).duration_ns, [])


@pytest.mark.parametrize("wait", [lambda t: t, lambda t: asyncio.wait([t])], ids=["await", "wait"])
def test_a_task_that_had_ended_is_still_waited_for(wait):
    async def job(name, us):
        (stream := npu.get_device().stream()).task(name, us)
        await stream

    async def main(us):
        early = asyncio.create_task(job("k", us))
        await job("other", 1500)
        await wait(early)
        await job("tail", 500)

    assert run(main, 1000).what_if({"k": 5}).duration_ns == run(main, 5000).duration_ns


def test_an_aborted_task_stays_cut_short():
    async def main():
        (stream := npu.get_device().stream()).task("k", 50_000)
        await asyncio.sleep(0.005)
        stream.abort()

    assert list((trace := run(main)).what_if().spans) == list(trace.spans)


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        ({"sloww": 2}, "no task that takes time has that name or kind; there are .*slow"),
        ({"slow": -1}, "a factor from 0 to .*, found -1"),
        ({"slow": float("nan")}, "found nan"),
        ("slow", "expected Mapping"),
    ],
)
def test_a_bad_change(scale, message):
    with pytest.raises(npu.ArgumentError, match=message):
        run(tangle, 0).what_if(scale)


@pytest.mark.parametrize("seed", range(12))
def test_collectives_that_ask_for_a_link_in_one_instant_keep_their_order(seed):
    with npu.Simulation(devices=2, seed=seed, values=False, check="off") as sim:
        group, devices = npu.group([0, 1]), [npu.get_device(0), npu.get_device(1)]
        streams = [(dev.stream(), dev.stream()) for dev in devices]
        tensors = [[dev.empty(size, np.int8) for size in (2**22, 2**23)] for dev in devices]
        for first, _ in streams:
            first.task("hold", 10**6)
            group.barrier(first)
        # The barrier ends on both ranks at once, and each rank then completes another broadcast.
        for root in (0, 1):
            for rank in (0, 1):
                group.broadcast(tensors[rank][root], 0, stream=streams[rank][rank != root])
    times = [
        {span.id: (span.start_ns, span.end_ns) for span in trace.spans}
        for trace in (sim.trace, sim.trace.what_if({}))
    ]
    assert times[0] == times[1]
