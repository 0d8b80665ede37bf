"""Ranks with a simulation each must see exactly what they would see on one shared clock.

Here a rank is a thread, which stops for random real times. The coordinator is the real process.
"""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npuloop as npu
from npuloop.scheduler.api.handles import runtime_of, worker_of
from npuloop.scheduler.api.launch import launch
from npuloop.scheduler.api.tensor import view_of
from npuloop.scheduler.comm.local import LocalCommunicator
from npuloop.scheduler.comm.values import Call
from npuloop.scheduler.job.channels import SocketChannel, start_coordinator
from npuloop.scheduler.job.communicator import JobCommunicator
from npuloop.scheduler.job.messages import Job
from npuloop.scheduler.job.rank import Rank

RANKS = 3
GROUPS = [(0, 1, 2), (0, 1), (1, 2), (0, 1, 2)]


def plan(seed):
    """Each step is a collective that all its members call, and some work of each rank."""
    chance = random.Random(seed)
    return [
        {
            "group": chance.randrange(len(GROUPS)),
            "is_transfer": chance.random() < 0.3,
            "size": chance.choice([1, 500, 20_000]),
            "host_us": [chance.uniform(0, 30) for _ in range(RANKS)],
            "device_us": [chance.uniform(0, 60) for _ in range(RANKS)],
            "wait": [chance.choice(["", "", "stream", "host", "poll"]) for _ in range(RANKS)],
        }
        for _ in range(25)
    ]


def play(steps, rank, communicators, pause=lambda: None):
    """Return all that the rank could observe: times, the answers to its polls, and values."""
    dev, sim = npu.get_device(rank), npu.current()
    runtime, streams = runtime_of(sim), [dev.stream() for _ in GROUPS]
    seen, tensors, tasks = [], [], []
    for step in steps:
        pause()
        npu.host_work(step["host_us"][rank])
        members, stream = GROUPS[step["group"]], streams[step["group"]]
        if rank in (members[:2] if step["is_transfer"] else members):
            place = members.index(rank)
            tensors.append(x := dev.empty(step["size"], "float32"))
            dev.default_stream.fill(x, rank + 1)
            dev.default_stream.task("work", step["device_us"][rank])
            stream.wait(dev.default_stream)
            views = [view_of(x)]
            call, sources, targets = Call("all_reduce", "", "sum"), views, views
            if step["is_transfer"]:
                call = Call("recv" if place else "send", "")
                sources, targets = ([], views) if place else (views, [])
            task = communicators[step["group"]].task(place, call, sources, targets, 1 - place)
            with runtime.lock:
                launch(runtime, runtime.call("collective", 0), worker_of(stream), task)
            tasks.append(task)
        if step["wait"][rank] == "stream":
            dev.default_stream.wait(stream)
        elif step["wait"][rank] == "host":
            stream.synchronize()
        elif step["wait"][rank] == "poll":
            seen.append(stream.query())
        seen.append(sim.now_ns)
    dev.synchronize()
    return seen, [task.end_ns for task in tasks], [np.unique(x.numpy()).item() for x in tensors]


def on_one_clock(chip, steps):
    async def main(rank):
        return play(steps, rank, communicators)

    sim = npu.Simulation(chip, devices=RANKS)
    communicators = [LocalCommunicator(runtime_of(sim), members, "") for members in GROUPS]
    return sim.run_ranks(main)


def as_a_job(chip, program):
    job = Job("job", RANKS, tuple(range(RANKS)), RANKS, "")
    first = start_coordinator(job, 10, None)

    def run_rank(number):
        channel = SocketChannel(first.address, number) if number else first
        try:
            with npu.Simulation(chip, devices=RANKS) as sim:
                rank = Rank(runtime_of(sim), job, number, channel)
                groups = enumerate(GROUPS)
                return program(number, [JobCommunicator(rank, m, str(k), "it") for k, m in groups])
        except npu.NpuError as error:
            return error
        finally:
            channel.close()

    with ThreadPoolExecutor(RANKS) as pool:
        return list(pool.map(run_rank, range(RANKS)))


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 150))]
)
def test_a_job_sees_the_same(round_chip, seed):
    chip, steps = round_chip(), plan(seed)

    def program(rank, communicators):
        chance = random.Random(rank)
        return play(steps, rank, communicators, lambda: time.sleep(chance.random() / 300))

    assert as_a_job(chip, program) == on_one_clock(chip, steps)


def test_a_rank_that_stops_early_is_named_to_the_others(round_chip):
    steps = [step | {"group": 0, "is_transfer": False} for step in plan(0)]
    results = as_a_job(round_chip(), lambda r, groups: play(steps[: 3 if r == 2 else 9], r, groups))
    assert isinstance(results[0], npu.DeadlockError)
    assert str(results[0]) == str(results[1])
    assert "rank 2 has died" in str(results[0])
    assert "waits for rank 2 in collective 4 of it" in str(results[0])
