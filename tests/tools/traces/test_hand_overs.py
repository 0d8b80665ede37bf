"""What-ifs on programs whose tasks, threads and ranks hand work to each other.

Each program takes a seed, and the factors for its kernels "k*" and for its `host_work`. A what-if
is compared with really running the program with those factors.
"""

import asyncio
import inspect
import itertools
import math
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from msgspec.structs import replace

import npuloop as npu
from npuloop.scheduler.trace.trace import body_of, header_of
from npuloop.testing import assert_loop_stall
from npuloop.tools.views.timeline import Timeline

REQUESTS = 12
FACTORS = [(0.1, 1), (3, 1), (1, 0.2), (0.4, 2.5)]


class Load:
    """Requests with random sizes, which come about as fast as `workers` can serve them."""

    def __init__(self, seed, kernels=1, work=1, workers=1):
        rng = random.Random(seed)
        pace = rng.choice([0.3, 1, 2]) / workers
        self.workers = workers
        self.gaps = [rng.uniform(100e-6, 1000e-6) * pace for _ in range(REQUESTS)]
        self.kernel_us = [rng.uniform(100, 800) * kernels for _ in range(REQUESTS)]
        self.work_us = [rng.uniform(10, 150) * work for _ in range(REQUESTS)]

    def launch(self, number, stream):
        npu.host_work(self.work_us[number])
        stream.task(f"k{number}", self.kernel_us[number])

    async def serve(self, number, stream):
        self.launch(number, stream)
        await stream

    async def arrivals(self):
        for number, gap in enumerate(self.gaps):
            await asyncio.sleep(gap)
            arrive()
            yield number


def arrive():
    """Mark an arrival with a span that takes no time."""
    npu.host_work(0)


def new_stream():
    return npu.get_device().stream()


async def with_queue(load, size=0):
    requests = asyncio.Queue(size)

    async def worker(stream):
        while (number := await requests.get()) is not None:
            await load.serve(number, stream)

    workers = [asyncio.create_task(worker(new_stream())) for _ in range(load.workers)]
    async for number in load.arrivals():
        await requests.put(number)
    for _ in workers:
        await requests.put(None)
    for each in workers:
        await each


async def with_bounded_queue(load):
    await with_queue(load, 2)


async def with_memory_stream(load, size=math.inf):
    send, receive = anyio.create_memory_object_stream(size)

    async def worker(stream):
        while (number := await receive.receive()) is not None:
            await load.serve(number, stream)

    with send, receive:
        workers = [asyncio.create_task(worker(new_stream())) for _ in range(load.workers)]
        async for number in load.arrivals():
            await send.send(number)
        for _ in workers:
            await send.send(None)
        for each in workers:
            await each


async def with_guard(load, guard):
    async def handle(number, stream):
        async with guard:
            await load.serve(number, stream)

    streams = [new_stream() for _ in range(REQUESTS)]
    for each in [asyncio.create_task(handle(n, streams[n])) async for n in load.arrivals()]:
        await each


async def with_lock(load):
    await with_guard(load, asyncio.Lock())


async def with_semaphore(load):
    await with_guard(load, asyncio.Semaphore(load.workers))


async def with_signals(load, wait, give):
    async def worker(first, stream):
        for number in range(first, REQUESTS, load.workers):
            await wait(number)
            await load.serve(number, stream)

    workers = [asyncio.create_task(worker(n, new_stream())) for n in range(load.workers)]
    async for number in load.arrivals():
        give(number)
    for each in workers:
        await each


async def with_events(load):
    events = [asyncio.Event() for _ in range(REQUESTS)]
    await with_signals(load, lambda n: events[n].wait(), lambda n: events[n].set())


async def with_futures(load):
    futures = [asyncio.get_running_loop().create_future() for _ in range(REQUESTS)]
    await with_signals(load, futures.__getitem__, lambda n: futures[n].set_result(None))


def with_threads(load, size=0):
    requests, ready = queue.Queue(size), threading.Semaphore(0)

    def worker():
        stream = new_stream()
        ready.release()
        while (number := requests.get()) is not None:
            load.launch(number, stream)
            stream.synchronize()

    workers = [threading.Thread(target=worker) for _ in range(load.workers)]
    npu.host_work(load.work_us[0])
    for each in workers:
        each.start()
        ready.acquire()
    for number, gap in enumerate(load.gaps):
        time.sleep(gap)
        arrive()
        requests.put(number)
    for _ in workers:
        requests.put(None)
    for each in workers:
        each.join()
    npu.host_work(load.work_us[0])


def with_threads_and_bounded_queue(load):
    with_threads(load, 2)


async def with_jobs(load):
    def job(number, stream):
        load.launch(number, stream)
        stream.synchronize()

    streams = [new_stream() for _ in range(REQUESTS)]
    loop = asyncio.get_running_loop()
    jobs = [loop.run_in_executor(None, job, n, streams[n]) async for n in load.arrivals()]
    for each in jobs:
        await each
    npu.host_work(load.work_us[0])


async def with_timer_callbacks(load):
    requests, loop = asyncio.Queue(), asyncio.get_running_loop()

    async def worker(first, stream):
        for _ in range(first, REQUESTS, load.workers):
            await load.serve(await requests.get(), stream)

    for number, due in enumerate(itertools.accumulate(load.gaps)):
        loop.call_at(due, requests.put_nowait, number)
    for each in [asyncio.create_task(worker(n, new_stream())) for n in range(load.workers)]:
        await each


async def with_loops_in_threads(load):
    for _ in range(2):
        await asyncio.to_thread(asyncio.run, with_queue(load))
        npu.host_work(load.work_us[0])


async def with_bounded_memory_stream(load):
    await with_memory_stream(load, 3)


def with_silent_producer(load):
    """The producer makes no call, so it has no lane."""

    def produce():
        for number, gap in enumerate(load.gaps):
            time.sleep(gap)
            requests.put(number)

    requests, stream = queue.Queue(), new_stream()
    npu.host_work(load.work_us[0])
    (producer := threading.Thread(target=produce)).start()
    for _ in range(REQUESTS):
        load.launch(requests.get(), stream)
        stream.synchronize()
    producer.join()


async def with_narrow_pool(load):
    def job(number):
        load.launch(number, streams[number])
        streams[number].synchronize()

    streams, loop = [new_stream() for _ in range(REQUESTS)], asyncio.get_running_loop()
    with ThreadPoolExecutor(1) as pool:
        for each in [loop.run_in_executor(pool, job, n) async for n in load.arrivals()]:
            await each


async def with_timers_and_no_await(load):
    requests, loop = asyncio.Queue(), asyncio.get_running_loop()
    for number, due in enumerate(itertools.accumulate(load.gaps)):
        loop.call_at(due, requests.put_nowait, number)
    stream = new_stream()
    npu.host_work(load.work_us[0] * 200)
    for _ in range(REQUESTS):
        load.launch(await requests.get(), stream)


SERVERS = [
    with_queue, with_bounded_queue, with_memory_stream, with_lock, with_semaphore, with_events,
    with_futures, with_threads, with_threads_and_bounded_queue, with_jobs,
]  # fmt: skip


def run(program, *args, **options):
    sim = npu.Simulation(values=False, check="off", patch_time=True, **options)
    if inspect.iscoroutinefunction(program):
        sim.run(program, *args)
    else:
        with sim:
            program(*args)
    return sim.trace


def assert_reproduced(trace, tmp_path):
    again = trace.what_if()
    assert list(again.spans) == list(trace.spans)
    trace.save(tmp_path / "recorded.npt")
    again.save(tmp_path / "again.npt")
    assert (tmp_path / "again.npt").read_bytes() == (tmp_path / "recorded.npt").read_bytes()
    path = trace.explain().critical_path
    assert [each.start_ns for each in path[1:]] == [each.end_ns for each in path[:-1]]
    assert sum(each.end_ns - each.start_ns for each in path) == trace.duration_ns
    assert "time that no span accounts for" not in {each.name for each in path}


def kernels(trace):
    return {span.name: span for span in trace.select(kind="kernel")}


def compare(server, seed, workers):
    """Return a recorded run, a what-if on it, and the run of the changed program."""
    faster, work = FACTORS[seed % len(FACTORS)]
    trace = run(server, Load(seed, workers=workers))
    guess = trace.what_if({"k*": faster, "host_work": work})
    return trace, guess, run(server, Load(seed, faster, work, workers))


def assert_served_after_arrival(trace):
    arrivals = [span for span in trace.select(name="host_work") if not span.duration_ns]
    assert len(arrivals) == REQUESTS
    for number, arrival in enumerate(arrivals):
        assert kernels(trace)[f"k{number}"].queued_ns > arrival.start_ns


async def rank_program(rank, seed, kernel_factor, work_factor, groups):
    rng, dev = random.Random(seed * 8 + rank), npu.get_device(rank)
    x, stream, batches = dev.empty(2**16, "f4"), dev.stream(), asyncio.Queue(2)

    async def load():
        for _ in range(4):
            await asyncio.sleep(rng.uniform(0, 2e-4))
            await batches.put([(rng.uniform(5, 40), rng.uniform(1, 60)) for _ in range(3)])

    loader = asyncio.create_task(load())
    for step in range(4):
        for work_us, kernel_us in await batches.get():
            npu.host_work(work_us * work_factor)
            stream.task("k", kernel_us * kernel_factor)
        for group in groups:
            group.all_reduce(x, stream=stream)
        if step % 2:
            await stream
    await loader


def run_ranks(seed, kernel_factor=1, work_factor=1, collectives=True):
    with npu.Simulation(values=False, check="off", devices=8) as sim:
        groups = [npu.group(range(8))] if collectives else []
        sim.run_ranks(rank_program, seed, kernel_factor, work_factor, groups)
        npu.host_work(500 * work_factor)
    return sim.trace


each_server = pytest.mark.parametrize("server", SERVERS, ids=lambda server: server.__name__)


@each_server
def test_one_worker_starts_each_request_when_the_changed_program_does(server):
    for seed in range(4):
        _, guess, truth = compare(server, seed, workers=1)
        assert_served_after_arrival(guess)
        starts = {name: span.start_ns for name, span in kernels(guess).items()}
        expected = {name: span.start_ns for name, span in kernels(truth).items()}
        assert starts == pytest.approx(expected, abs=truth.duration_ns / 1000)
        assert guess.duration_ns == pytest.approx(truth.duration_ns, rel=0.001)
        assert guess.notes == []


@each_server
def test_several_workers_match_the_changed_program_or_a_note_says_why_not(server):
    for seed in range(4, 8):
        _, guess, truth = compare(server, seed, workers=3)
        assert_served_after_arrival(guess)
        assert guess.duration_ns == pytest.approx(
            truth.duration_ns, rel=0.2 if guess.notes else 0.001
        )


@pytest.mark.parametrize(
    "program",
    [
        with_timer_callbacks,
        with_loops_in_threads,
        with_bounded_memory_stream,
        with_silent_producer,
        with_narrow_pool,
        with_timers_and_no_await,
    ],
)
def test_other_sources_of_work(program, tmp_path):
    for seed in range(2, 9):
        trace, guess, truth = compare(program, seed, workers=1)
        assert guess.duration_ns == pytest.approx(truth.duration_ns, rel=0.001)
    assert_reproduced(trace, tmp_path)


@each_server
def test_with_no_change_a_server_gives_the_same_file(server, tmp_path):
    for seed in range(2):
        assert_reproduced(run(server, Load(seed, workers=3), seed=seed), tmp_path)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("collectives", [False, True])
def test_each_rank_has_its_own_turns(seed, collectives, tmp_path):
    kernel_factor, work_factor = FACTORS[seed]
    trace = run_ranks(seed, collectives=collectives)
    guess = trace.what_if({"k": kernel_factor, "host_work": work_factor})
    truth = run_ranks(seed, kernel_factor, work_factor, collectives)
    assert guess.duration_ns == pytest.approx(truth.duration_ns, rel=0.001)
    assert guess.notes == []
    if seed == 0:
        assert_reproduced(trace, tmp_path)


def test_threads_that_launch_on_one_stream_in_one_instant_keep_their_order(tmp_path):
    def main():
        def job(number):
            for _ in range(4):
                npu.host_work(10 * (1 + number % 2))
                stream.task(f"k{number}", 5 + number)

        stream = new_stream()
        threads = [threading.Thread(target=job, args=(number,)) for number in range(4)]
        for each in threads:
            each.start()
        job(4)
        for each in threads:
            each.join()
        stream.synchronize()

    assert_reproduced(run(main), tmp_path)


def test_a_what_if_can_be_changed_back():
    trace = run(with_queue, Load(1))
    again = trace.what_if({"k*": 0.1}).what_if({"k*": 10})
    assert again.duration_ns == pytest.approx(trace.duration_ns, rel=0.001)


def test_a_hand_over_that_has_to_wait_names_its_giver():
    guess = run(with_queue, Load(1)).what_if({"k*": 0.01, "host_work": 0.01})
    wait = max(guess.select(name="hand-over"), key=lambda span: span.duration_ns)
    details = {each.span: each.detail for each in guess.at(wait.start_ns + 1).waiting}
    assert details[wait.id] == "the task 'with_queue'"
    assert "a sleep or a timeout" in {each.name for each in guess.explain().shares}


def test_a_thread_that_waits_names_the_other_thread():
    trace = run(with_threads, Load(0, kernels=0.01, work=0.01))
    [idle, *_] = trace.explain().idle
    assert "it had waited on another thread" in idle.why
    waiting = {each.lane: each.detail for each in trace.at(idle.gaps[2][0] + 20_000).waiting}
    assert waiting["worker"] == "the thread 'host'"


def test_the_timeline_has_a_row_for_each_rank():
    async def main(rank):
        async def work():
            npu.host_work(100)

        await asyncio.gather(work(), work())

    sim = npu.Simulation(devices=3)
    sim.run_ranks(main)
    text = Timeline(sim.trace).text()
    assert all(f"2 tasks (rank {rank})" in text for rank in range(3))
    assert_loop_stall(sim.trace, at_most_us=100)


def test_a_hand_over_gives_the_loop_no_turn():
    async def main():
        async def fill():
            for number in range(3):
                npu.host_work(1)
                items.put_nowait(number)

        items = asyncio.Queue()
        await asyncio.create_task(fill())
        while not items.empty():
            await items.get()
            npu.host_work(100)

    with pytest.raises(AssertionError, match="'main' held it for 300 us"):
        assert_loop_stall(run(main), at_most_us=250)


def test_a_callback_stalls_the_loop_but_a_job_does_not():
    async def main():
        asyncio.get_running_loop().call_soon(npu.host_work, 200)
        await asyncio.to_thread(npu.host_work, 5000)

    assert_loop_stall(trace := run(main), at_most_us=200)
    with pytest.raises(AssertionError, match="held it for 200 us"):
        assert_loop_stall(trace, at_most_us=199)


def test_a_trace_without_hand_overs_says_that_a_task_may_run_ahead():
    trace = run(with_queue, Load(0))
    older = npu.Trace(replace(header_of(trace), has_hand_overs=False), body_of(trace))
    [note] = older.what_if({"k*": 0.1}).notes
    assert "may run ahead of its input" in note
