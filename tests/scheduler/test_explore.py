import asyncio
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import npuloop as npu

HIDDEN = """
import asyncio, numpy as np, npuloop as npu

async def main():
    dev = npu.get_device()
    stream, h = dev.stream(), npu.pinned(np.zeros(4))
    stream.memcpy(h, dev.tensor(np.ones(4)))

    async def careful():
        await stream

    async def careless():
        await asyncio.sleep(1e-3)
        h.numpy().sum()

    await asyncio.gather(careful(), careless())
"""


@pytest.fixture
def hidden(tmp_path, monkeypatch):
    """A missing await that another task's await hides, in a module that workers can import."""
    (tmp_path / "hidden.py").write_text(HIDDEN)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("hidden").main
    del sys.modules["hidden"]


def test_exploration_finds_what_the_nominal_run_hides(hidden):
    report = npu.explore(hidden, runs=40)
    seeds = [failure.seed for failure in report.failures]
    assert seeds
    assert 0 not in seeds
    assert f"{len(seeds)} of 40 runs failed" in str(report)
    assert str(report).count("host-race") == 1
    assert f"Repeat it with Simulation(seed={seeds[0]})" in str(report)
    with pytest.raises(npu.CheckError) as raised:
        npu.run(hidden, seed=seeds[0])
    assert str(raised.value) == str(report.failures[0].error)


def outcome(report):
    return [(failure.seed, failure.cancel_at, str(failure.error)) for failure in report.failures]


def test_runs_spread_over_processes(hidden):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        spread = npu.explore(hidden, 30, cancel=True, executor=pool)
    assert outcome(spread) == outcome(npu.explore(hidden, 30, cancel=True)) != []


@pytest.mark.filterwarnings("ignore")  # Dask's own, about ports and sockets
def test_runs_spread_over_dask(hidden):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        spread = npu.explore(hidden, 30, executor=client.get_executor())
    assert outcome(spread) == outcome(npu.explore(hidden, 30)) != []


async def with_a_lock():
    dev, lock = npu.get_device(), asyncio.Lock()
    h, x = npu.pinned(np.zeros(4)), dev.empty(4, float)

    async def job(number):
        async with lock:
            stream = dev.stream()
            h.numpy()[:] = number
            stream.memcpy(x, h)
            assert (await stream.download(x) == number).all()

    async with asyncio.TaskGroup() as group:
        for number in range(4):
            group.create_task(job(number))


async def with_a_queue():
    dev, queue, got = npu.get_device(), asyncio.Queue(1), []
    a, b = dev.stream(), dev.stream()

    async def produce():
        for number in range(4):
            a.fill(x := dev.empty(1, int), number)
            await queue.put((x, a.record()))

    async def consume():
        for _ in range(4):
            x, ready = await queue.get()
            b.wait(ready)
            got.append((await b.download(x))[0])

    await asyncio.gather(produce(), consume())
    assert got == [0, 1, 2, 3]


async def with_anyio():
    limit, started = anyio.Semaphore(1), []
    h, dev = npu.pinned(np.zeros(4)), npu.get_device()

    async def job(number):
        started.append(number)
        async with limit:
            h.numpy().fill(number)
            (stream := dev.stream()).memcpy(dev.empty(4, float), h)
            with anyio.CancelScope(shield=True):
                await stream

    async with anyio.create_task_group() as group:
        for number in range(3):
            group.start_soon(job, number)
    assert started == sorted(started)


async def with_a_sentinel():
    queue, got = asyncio.Queue(1), []

    async def produce():
        for item in (1, 2, None):
            npu.get_device().default_stream.task("work", 20)
            npu.get_device().synchronize()
            await queue.put(item)

    async def consume():
        while item := await queue.get():
            got.append(item)

    async with asyncio.TaskGroup() as group:
        group.create_task(produce())
        group.create_task(consume())
    assert got == [1, 2]


@pytest.mark.parametrize("main", [with_a_lock, with_a_queue, with_anyio, with_a_sentinel])
def test_correct_programs_never_fail(main):
    report = npu.explore(main, runs=60, cancel=True, strict=True)
    assert (report.failures, report.runs > 60) == ([], True)


def test_cancelling_finds_a_buffer_that_is_given_up_too_soon():
    async def main():
        dev, lock, h = npu.get_device(), asyncio.Lock(), npu.pinned(np.zeros(4))

        async def job():
            async with lock:
                h.numpy().fill(1)
                dev.default_stream.memcpy(dev.empty(4, float), h)
                await dev

        await asyncio.gather(job(), job(), return_exceptions=True)

    [failure] = npu.explore(main, runs=20, cancel=True).failures
    assert (failure.seed, failure.error.findings[0].kind) == (0, "host-race")
    assert "cancelled 'job'" in str(failure)
    assert f"Simulation(seed=0, cancel_at={failure.cancel_at})" in str(failure)


def test_a_seed_reorders_wake_ups_but_not_first_steps_or_yields():
    async def main():
        go, log = asyncio.Event(), []

        async def job(number):
            log.append(number)
            await asyncio.sleep(0)
            log.append(number)
            await go.wait()
            log.append(number)

        jobs = asyncio.gather(*map(job, range(3)))
        await asyncio.sleep(1)
        go.set()
        await jobs
        return tuple(log)

    logs = {npu.run(main, seed=seed) for seed in range(40)}
    assert {log[:6] for log in logs} == {(0, 1, 2, 0, 1, 2)}
    assert (len(logs), npu.run(main)[6:]) == (6, (0, 1, 2))


def test_an_error_that_cannot_travel_is_described():
    class Local(Exception):
        pass

    async def main():
        raise Local("mine")

    with ThreadPoolExecutor(2) as pool:
        assert "Local: mine" in str(npu.explore(main, 2, executor=pool))


@pytest.mark.parametrize("options", [{"runs": 0}, {"seed": 1}, {"chip": "911"}])
def test_bad_options_are_one_error(options):
    with pytest.raises(npu.ArgumentError):
        npu.explore(with_a_lock, **options)


def test_a_cancellation_that_leaves_a_stream_stuck_is_a_failure():
    async def main():
        dev = npu.get_device()
        notify = dev.notify()
        dev.stream("waiter").wait(notify)
        await asyncio.sleep(1)
        dev.default_stream.record(notify)

    [failure] = npu.explore(main, runs=1, cancel=True).failures
    assert (failure.cancel_at, type(failure.error)) == (1, npu.DeadlockError)
