import asyncio
import contextlib
import os
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import npuloop as npu


def blocking_job(us):
    stream = npu.get_device().stream()
    stream.task("job", us)
    stream.synchronize()
    npu.host_work(us)
    return npu.current().now_ns


IN_A_THREAD = {
    "asyncio": asyncio.to_thread,
    "anyio": anyio.to_thread.run_sync,
    "executor": lambda *job: asyncio.get_running_loop().run_in_executor(None, *job),
}
every_way = pytest.mark.parametrize("in_a_thread", IN_A_THREAD.values(), ids=IN_A_THREAD)


@every_way
def test_the_clock_moves_while_workers_are_blocked(simulate, in_a_thread):
    async def ticks():
        for _ in range(5):
            await asyncio.sleep(1e-3)
        return npu.current().now_ns

    async def program(dev):
        jobs = [in_a_thread(blocking_job, us) for us in (4000, 1000, 3000)]
        assert await asyncio.gather(ticks(), *jobs) == [5e6, 8e6, 2e6, 6e6]

    assert simulate(program).findings == []


@every_way
def test_the_clock_stands_still_while_a_worker_runs(simulate, in_a_thread):
    async def program(dev):
        dev.default_stream.task("work", 5)
        async with asyncio.timeout(1e-6):
            await in_a_thread(time.sleep, 0.25)
        assert npu.current().now_ns == 0

    simulate(program)


@every_way
def test_a_run_with_threads_repeats(in_a_thread):
    async def main():
        await asyncio.gather(*(in_a_thread(blocking_job, us) for us in (30, 30, 10, 20)))

    def spans():
        sim = npu.Simulation()
        sim.run(main)
        return [(span.stream, span.start_ns, span.end_ns) for span in sim.trace.select(name="job")]

    assert spans() == spans() == spans()


@every_way
def test_jobs_take_turns_as_submitted_though_the_first_is_slow(simulate, in_a_thread):
    order = []

    def job(number):
        time.sleep(0.02 * (number == 0))
        npu.host_work(1)
        order.append(number)

    async def program(dev):
        await asyncio.gather(*(in_a_thread(job, number) for number in range(3)))

    simulate(program)
    assert order == [0, 1, 2]


def test_jobs_queue_for_a_narrow_executor(simulate):
    async def program(dev):
        with ThreadPoolExecutor(1) as pool:
            loop = asyncio.get_running_loop()
            jobs = [loop.run_in_executor(pool, blocking_job, 10) for _ in range(3)]
            assert await asyncio.gather(*jobs) == [20_000, 40_000, 60_000]

    simulate(program)


def test_an_anyio_thread_from_before_the_run_serves_it():
    def job():
        npu.host_work(us=30)
        return npu.current().now_ns

    anyio.run(anyio.to_thread.run_sync, time.sleep, 0)
    assert [npu.Simulation().run(anyio.to_thread.run_sync, job) for _ in range(2)] == [30_000] * 2


def test_a_worker_that_waits_on_the_loop_counts_as_blocked(simulate):
    async def program(dev):
        await anyio.to_thread.run_sync(anyio.from_thread.run, anyio.sleep, 60)
        loop = asyncio.get_running_loop()
        await asyncio.to_thread(
            lambda: asyncio.run_coroutine_threadsafe(asyncio.sleep(5), loop).result()
        )

    assert simulate(program).now_ns == 65 * 10**9


def test_plain_threads_share_a_simulation(round_chip):
    ends, jobs = [], queue.Queue()

    def work():
        with sim.attach():
            ends.append(blocking_job(jobs.get()))

    with npu.Simulation(round_chip()) as sim:
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread, us in zip(threads, (10, 30, 20), strict=True):
            jobs.put(us)
            thread.start()
        for thread in threads:
            thread.join()
        assert (ends, blocking_job(1)) == ([20_000, 40_000, 60_000], 62_000)


def test_no_deadlock_while_a_thread_could_still_act(simulate):
    async def program(dev):
        latch, loop, done = dev.event(external=True), asyncio.get_running_loop(), asyncio.Event()
        dev.default_stream.wait(latch)
        threading.Timer(0.1, dev.stream().record, [latch]).start()
        await dev
        threading.Timer(0.1, loop.call_soon_threadsafe, [done.set]).start()
        await done.wait()

    simulate(program)


@every_way
def test_a_deadlock_with_a_blocked_worker_shows_its_stack(simulate, in_a_thread):
    def stuck(stream):
        stream.synchronize()

    async def program(dev):
        dev.default_stream.wait(dev.notify())
        await in_a_thread(stuck, dev.default_stream)

    with pytest.raises(npu.DeadlockError, match=r"(?s)waits for notify.*in stuck"):
        simulate(program)


def test_the_watchdog_shows_a_worker_that_is_stuck_on_a_real_lock(simulate):
    lock = threading.Lock()

    def stuck():
        lock.acquire()

    async def program(dev):
        await asyncio.gather(asyncio.to_thread(stuck), asyncio.sleep(1))

    with lock, pytest.raises(npu.DeadlockError, match=r"(?s)0.3 s of real time.*lock.acquire\(\)"):
        simulate(program, watchdog_s=0.3)


def test_the_loops_thread_may_wait_for_workers_that_use_the_device(simulate):
    async def program(dev):
        with ThreadPoolExecutor(2) as pool:
            jobs = [
                asyncio.get_running_loop().run_in_executor(pool, blocking_job, 10) for _ in "abc"
            ]
        assert sorted(await asyncio.gather(*jobs)) == [20_000, 20_000, 40_000]

    simulate(program)


def test_a_callback_wakes_a_blocking_program(dev):
    for step in (1, 2):
        reached = threading.Event()
        dev.default_stream.task("work", 100)
        dev.default_stream.callback(reached.set)
        assert reached.wait(20)
        assert npu.current().now_ns == step * 100_000


def test_real_work_on_a_jobs_behalf_holds_the_clock_too(simulate):
    def job():
        threading.Event().wait(0.01)
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(time.sleep, [0.1, 0.1]))

    async def program(dev):
        await asyncio.wait_for(asyncio.to_thread(job), 1e-6)

    assert simulate(program).now_ns == 0


def mixed_threads(pool, lock):
    """Jobs, plain threads, a queue, a lock and a nested pool. Returns the order of their steps."""
    order, items = [], queue.Queue(2)

    def step(name, us):
        sum(range(2000 * us))  # real work, so that the machine's load could reorder the threads
        with lock:
            blocking_job(us)
        order.append(name)

    def produce():
        for number in range(6):
            step(f"made {number}", 3)
            items.put(number)

    def consume():
        for _ in range(6):
            step(f"used {items.get()}", 5)

    def fan_out(name):
        with ThreadPoolExecutor(2) as inner:
            list(inner.map(step, [f"{name}{n}" for n in range(3)], [7, 1, 4]))

    async def main():
        threads = [threading.Thread(target=each) for each in (produce, consume)]
        for thread in threads:
            thread.start()
        loop = asyncio.get_running_loop()
        jobs = [loop.run_in_executor(pool, fan_out, name) for name in "abc"]
        await asyncio.gather(*jobs, anyio.to_thread.run_sync(step, "anyio", 2))
        for thread in threads:
            thread.join()
        return order

    return main


@pytest.mark.parametrize("runs", [4, pytest.param(60, marks=pytest.mark.slow)])
def test_threads_repeat_byte_for_byte_while_every_core_is_busy(tmp_path, runs):
    def run(pool):
        with npu.Simulation(trace=tmp_path / "run.npt") as sim:
            order = sim.run(mixed_threads(pool, threading.Lock()))
        return tuple(order), (tmp_path / "run.npt").read_bytes()

    with contextlib.ExitStack() as scope:
        for _ in range(min(os.cpu_count(), 16)):
            hog = scope.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            scope.callback(hog.kill)
        older_pool = scope.enter_context(ThreadPoolExecutor(2))
        outcomes = {run(older_pool) for _ in range(runs)}
    assert [len(order) for order, _ in outcomes] == [22]


@pytest.mark.parametrize("runs", [30, pytest.param(300, marks=pytest.mark.slow)])
def test_the_clock_stands_still_while_a_jobs_own_pool_works(runs):
    def job():
        with ThreadPoolExecutor(4) as pool:
            return sum(pool.map(lambda n: sum(range(n)), [1000] * 8))

    async def main():
        await asyncio.wait_for(asyncio.to_thread(job), 1e-6)
        return npu.current().now_ns

    assert {npu.run(main) for _ in range(runs)} == {0}


def test_a_lock_from_before_the_run_can_be_held_over_a_call(simulate):
    lock = threading.Lock()

    def job():
        with lock:
            blocking_job(10)

    async def program(dev):
        await asyncio.gather(asyncio.to_thread(job), asyncio.to_thread(job))

    assert len(simulate(program).trace.select(name="job")) == 2


def test_a_thread_that_waits_for_another_does_not_move_the_clock(dev):
    dev.default_stream.task("work", 100)
    (thread := threading.Thread(target=time.sleep, args=[0.02])).start()
    thread.join()
    assert (thread.is_alive(), npu.current().now_ns) == (False, 0)


def test_a_callback_can_wait_for_a_plain_thread(dev):
    items, taken = queue.Queue(1), []
    writer = threading.Thread(target=lambda: taken.extend(iter(items.get, None)))
    writer.start()
    dev.default_stream.callback(lambda: [items.put(each) for each in (1, 2, 3, None)])
    dev.synchronize()
    writer.join()
    assert taken == [1, 2, 3]


def test_a_thread_that_spins_lets_the_others_run(simulate, monkeypatch):
    monkeypatch.setattr("npuloop.scheduler.host.watcher._PATIENCE", (50, 0.05))
    flags = []

    def spin():
        while not flags:
            pass

    async def program(dev):
        await asyncio.gather(asyncio.to_thread(spin), asyncio.to_thread(flags.append, 1))

    assert simulate(program).now_ns == 0


def test_a_pool_can_cancel_its_backlog(dev):
    pool = ThreadPoolExecutor(1)
    futures = [pool.submit(blocking_job, 10) for _ in range(3)]
    npu.host_work(1)
    pool.shutdown(cancel_futures=True)
    assert [future.cancelled() for future in futures] == [False, True, True]


def test_threads_go_on_by_themselves_after_the_run():
    with npu.Simulation():
        pool, release = ThreadPoolExecutor(1), threading.Event()
        futures = [pool.submit(release.wait, 20) for _ in range(2)]
        npu.host_work(1)
    release.set()
    assert [future.result(20) for future in futures] == [True, True]
    pool.shutdown()


def test_a_scripts_threads_may_finish_after_its_last_line(cli, tmp_path):
    work = "lambda: (npu.host_work(5), print(npu.current().now_ns))"
    script = f"import threading, npuloop as npu\nthreading.Thread(target={work}).start()"
    (tmp_path / "late.py").write_text(script)
    assert cli("run", "late.py")[:2] == (0, "5000\n")


def test_the_initializer_of_a_pool_may_use_the_device(dev):
    streams = []
    with ThreadPoolExecutor(1, initializer=lambda: streams.append(dev.stream())) as pool:
        pool.submit(lambda: streams[0].task("job", 1000)).result()
    dev.synchronize()
    assert npu.current().now_ns == 1_000_000


def test_an_initializer_that_fails_breaks_its_pool_and_not_the_run(dev, caplog):
    with ThreadPoolExecutor(1, initializer=lambda: 1 / 0) as pool:
        job = pool.submit(print)
        with pytest.raises(RuntimeError, match="initializer failed"):
            job.result()
    assert "ZeroDivisionError" in caplog.text
    dev.default_stream.task("afterwards", 1000)
    dev.synchronize()
