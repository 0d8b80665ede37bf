import asyncio
import queue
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
