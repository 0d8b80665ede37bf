"""No simulation leaves a mark on the process, or on another that runs after or beside it."""

import asyncio
import contextlib
import gc
import hashlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import npuloop as npu
from npuloop import ops
from npuloop.kernels import library

PATIENCE_S = 20


def race(dev):
    x = dev.empty(8, np.float32)
    for name in ("left", "right", "middle"):
        dev.stream(name).task("write", 5, writes=[x])


def deadlock(dev):
    stream = dev.stream("stuck")
    stream.wait(dev.notify())
    stream.callback(list)
    stream.synchronize()


def task_fault(dev):
    dev.default_stream.task("divide", 5, run=lambda: 1 / 0)
    dev.synchronize()


def exception(dev):
    dev.default_stream.task("unfinished", 5, writes=[dev.empty(8, np.float32)])
    raise KeyError("mine")


def interrupt(*_):
    raise KeyboardInterrupt


def interrupted_task(dev):
    dev.default_stream.task("interrupted", 5, run=interrupt)
    dev.synchronize()


def interrupted_capture(dev):
    with npu.allow("leak"), dev.stream().capture():
        interrupt()


def success(dev):
    pass


ENDINGS = {
    success: None,
    race: npu.CheckError,
    deadlock: npu.DeadlockError,
    task_fault: npu.TaskError,
    exception: KeyError,
    interrupt: KeyboardInterrupt,
    interrupted_task: KeyboardInterrupt,
    interrupted_capture: KeyboardInterrupt,
}


async def light(ending):
    dev = npu.get_device()
    dev.default_stream.task("work", 5, writes=[dev.empty(8, np.float32)])
    await dev
    ending(dev)


async def busy(ending, job=success):
    """Uses most features. `job` is called in a worker thread, and `ending` on the loop."""
    dev, called = npu.get_device(), asyncio.Event()
    copy, compute = dev.stream("copy"), dev.stream("compute")
    batch = npu.pinned(np.arange(64, dtype=np.float32))
    x, z = dev.empty(64, np.float32), dev.empty(64, np.float32)
    copy.memcpy(x, batch)
    compute.wait(copy.record())
    with compute.capture() as graph:
        y = ops.mul(x, x, stream=compute)
    compute.replay(graph)
    compute.callback(called.set)
    await called.wait()
    await compute
    library.add[2](x, y, z, 16)

    def work(stream):
        stream.task("job", 10)
        stream.synchronize()

    await asyncio.gather(asyncio.to_thread(work, copy), asyncio.to_thread(work, compute))
    await asyncio.to_thread(job, dev)
    result = await dev.default_stream.download(z)
    ending(dev)
    return result.tolist()


def outcome(program, *args, **options):
    """All that a user sees of a run: the type and text of its result or error, and its file."""
    sim = npu.Simulation(**options)
    try:
        result = sim.run(program, *args)
    except (Exception, KeyboardInterrupt) as error:
        result = error
    with tempfile.TemporaryDirectory() as folder:
        sim.trace.save(path := Path(folder, "run.npt"))
        return type(result), str(result), getattr(result, "__notes__", []), path.read_bytes()


def in_parallel(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def resources(older):
    """What the process holds, once the workers of closed executors have gone."""
    for thread in set(threading.enumerate()) - older:
        if thread.name.startswith("ThreadPoolExecutor"):
            thread.join(PATIENCE_S)
    files = len(os.listdir("/dev/fd"))  # first, or the collector would close what was left open
    while gc.collect():
        pass
    return set(threading.enumerate()), files, len(gc.get_objects()), sys.getallocatedblocks()


@pytest.mark.skipif(sys.platform == "win32", reason="lists /dev/fd")
@pytest.mark.slow
def test_a_thousand_simulations_leak_nothing():
    def run(program, rounds):
        for seed in range(rounds):
            for ending, error in ENDINGS.items():
                with pytest.raises(error) if error else contextlib.nullcontext():
                    npu.run(program, ending, seed=seed)

    older = set(threading.enumerate())
    run(light, 5)
    run(busy, 2)
    threads, files, objects, blocks = resources(older)
    run(light, 122)
    run(busy, 3)
    threads_now, files_now, objects_now, blocks_now = resources(older)
    assert threads_now <= threads
    assert files_now <= files
    assert objects_now - objects < 100  # under one for each run with any one ending
    assert blocks_now - blocks < 900  # strings and arrays too; Python's caches take about 400


@pytest.mark.parametrize("ending", [ending for ending, error in ENDINGS.items() if error])
def test_a_failed_run_leaves_nothing_for_the_next(ending):
    def hooks():
        return list(gc.callbacks), sys.get_asyncgen_hooks(), signal.getsignal(signal.SIGINT)

    fresh, before = outcome(busy, success), hooks()
    assert fresh[0] is list
    for on_the_loop, in_a_worker in ((ending, success), (success, ending)):
        failed = outcome(busy, on_the_loop, in_a_worker)
        assert failed[0] is ENDINGS[ending]
        assert outcome(busy, success) == fresh
        assert outcome(busy, on_the_loop, in_a_worker) == failed
    assert hooks() == before


def test_an_interrupt_while_the_trace_is_gathered_still_ends_the_run(monkeypatch):
    callbacks = list(gc.callbacks)
    monkeypatch.setattr("npuloop.scheduler.api.trace_store.TraceStore.trace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        npu.run(light, success)
    assert gc.callbacks == callbacks


def test_an_interrupt_while_a_line_is_looked_up_does_not_misplace_it(monkeypatch):
    with npu.Simulation() as sim:
        monkeypatch.setattr("linecache.getline", interrupt)
        for _ in range(2):
            with contextlib.suppress(KeyboardInterrupt):
                npu.host_work(5)
            monkeypatch.undo()
    assert [sim.trace.sites[span.site].text for span in sim.trace.spans] == ["npu.host_work(5)"]


@pytest.mark.parametrize(
    "jobs",
    [(success, success), (race, task_fault), (deadlock, success), (deadlock, deadlock)],
    ids=lambda jobs: "-".join(job.__name__ for job in jobs),
)
def test_parallel_simulations_go_as_they_do_alone(jobs):
    def run(job, company):
        async def main():
            company.wait(PATIENCE_S)  # so that the workers of each start during the other's run
            return await busy(success, meet)

        def meet(dev):
            company.wait(PATIENCE_S)
            job(dev)

        return outcome(main)

    alone = [run(job, threading.Barrier(1)) for job in jobs]
    company = threading.Barrier(2)
    assert in_parallel(*(partial(run, job, company) for job in jobs)) == alone


def test_the_worker_of_one_simulation_does_not_hold_the_clock_of_another():
    started, done = threading.Event(), threading.Lock()

    def job():
        started.set()
        assert done.acquire(timeout=PATIENCE_S)  # on a bare lock, it looks busy

    async def main(pool):
        with done:
            other = pool.submit(npu.run, asyncio.to_thread, job)
            started.wait(PATIENCE_S)
            await asyncio.gather(asyncio.to_thread(npu.host_work, 5), asyncio.sleep(1))
        return other

    sim = npu.Simulation(watchdog_s=2)
    with ThreadPoolExecutor(1) as pool:
        sim.run(main, pool).result()
    assert sim.now_ns == 10**9


def test_a_collection_in_another_thread_does_not_pass_for_ours():
    collecting = threading.Event()

    class Slow:
        def __del__(self):
            collecting.set()
            time.sleep(0.1)

    def collect():
        cycle = [Slow()]
        cycle.append(cycle)
        del cycle
        gc.collect()

    async def main():
        other = threading.Thread(target=collect)
        other.start()
        collecting.wait(PATIENCE_S)
        cycle = [npu.get_device().empty(8, np.float32)]
        cycle.append(cycle)
        return other

    sim = npu.Simulation()
    sim.run(main).join()
    assert sim.findings == []


def test_a_simulation_that_ends_during_a_collection_does_not_hide_it_from_another():
    def end_the_first(phase, info):  # it runs between the callbacks that each may have added
        if phase == "stop":
            leave.set()
            thread.join()

    def first():
        with npu.Simulation():
            opened.set()
            leave.wait(PATIENCE_S)

    opened, leave, thread = threading.Event(), threading.Event(), threading.Thread(target=first)
    thread.start()
    opened.wait(PATIENCE_S)
    with npu.Simulation() as sim:
        gc.callbacks.insert(-1, end_the_first)
        gc.collect()
        gc.callbacks.remove(end_the_first)
        npu.get_device().empty(8, np.float32)
        npu.host_work(1)
        assert sim.stats.memory_bytes == 0


def digests():
    runs = (outcome(busy, ending, seed=seed) for ending in (success, race) for seed in (0, 7))
    return [hashlib.sha256(repr(run).encode()).hexdigest() for run in runs]


def test_other_processes_save_the_same_bytes():
    here = digests()
    assert len(set(here)) == 4
    for hash_seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        printed = subprocess.check_output([sys.executable, __file__], env=environment, text=True)
        assert printed.split() == here


if __name__ == "__main__":
    print(*digests())
