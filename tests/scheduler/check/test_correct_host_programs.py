"""Ordinary, correct programs with several tasks and threads. None may get `hidden-race` advice.

Each program writes a tensor in one caller and reads it in another. The host's own order is all
that keeps the two accesses apart.
"""

import asyncio
import contextlib
import queue
import socket
import threading
import time
from concurrent import futures

import anyio
import numpy as np
import pytest

import npuloop as npu

PAUSE_S = 0.01
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def start_write(x=None, us=100):
    dev = npu.get_device()
    stream = dev.stream("writer")
    if x is None:
        x = dev.empty(4, np.float32)
    stream.task("write", us, writes=[x])
    return x, stream


async def write(x=None, us=100):
    x, stream = start_write(x, us)
    await stream
    return x


def write_in_thread(x=None, us=100):
    x, stream = start_write(x, us)
    stream.synchronize()
    return x


def start_read(*tensors):
    stream = npu.get_device().stream("reader")
    stream.task("read", 100, reads=tensors)
    return stream


def new_tensors(count):
    return [npu.get_device().empty(4, np.float32) for _ in range(count)]


# Tasks


@program
async def worker_pool(pause):
    jobs, tensors = asyncio.Queue(), new_tensors(6)

    async def worker():
        while True:
            await write(await jobs.get())
            jobs.task_done()

    workers = [asyncio.create_task(worker()) for _ in range(3)]
    for x in tensors:
        jobs.put_nowait(x)
    await pause()
    await jobs.join()
    start_read(*tensors)
    for each in workers:
        each.cancel()


@program
async def batching_with_futures(pause):
    requests = asyncio.Queue()

    async def batcher():
        while True:
            batch = [await requests.get()]
            with contextlib.suppress(TimeoutError):
                while len(batch) < 3:
                    batch.append(await asyncio.wait_for(requests.get(), 0.001))
            await asyncio.gather(*(write(x) for x, _ in batch))
            for x, reply in batch:
                reply.set_result(x)

    async def client(us):
        reply = asyncio.get_running_loop().create_future()
        await requests.put((await write(us=us), reply))
        await pause()
        start_read(await reply)

    server = asyncio.create_task(batcher())
    await asyncio.gather(*(client(700 * n) for n in range(1, 6)))
    server.cancel()


@program
async def double_buffering_with_a_free_list(pause):
    free, full = asyncio.Queue(), asyncio.Queue()
    for x in new_tensors(2):
        free.put_nowait(x)

    async def producer():
        for _ in range(6):
            full.put_nowait(await write(await free.get()))

    async def consumer():
        for _ in range(6):
            await pause()
            await start_read(x := await full.get())
            free.put_nowait(x)

    await asyncio.gather(producer(), consumer())


@program
async def free_list_under_a_semaphore(pause):
    free, permits = new_tensors(2), asyncio.Semaphore(2)

    async def request(number):
        if number % 2:
            await pause()
        async with permits:
            free.append(await write(free.pop(), 100 * number))

    await asyncio.gather(*map(request, range(1, 7)))


@program
async def ring_of_buffers_behind_a_bounded_queue(pause):
    ring, full = new_tensors(3), asyncio.Queue(1)

    async def producer():
        for step in range(8):
            await full.put(await write(ring[step % 3]))

    async def consumer():
        for _ in range(8):
            await pause()
            await start_read(await full.get())

    await asyncio.gather(producer(), consumer())


@program
async def shield(pause):
    task = asyncio.create_task(write())
    shielded = asyncio.shield(task)
    await pause()
    start_read(await shielded)


@program
async def wait_for(pause):
    task = asyncio.create_task(write())
    await pause()
    start_read(await asyncio.wait_for(task, 1))


@program
async def as_completed(pause):
    tasks = [asyncio.create_task(write(us=us)) for us in (300, 100, 100)]
    for next_done in asyncio.as_completed(tasks):
        start_read(await next_done)
        await pause()


@program
async def first_completed(pause):
    pending = {asyncio.create_task(write(us=us)) for us in (300, 100, 100)}
    while pending:
        await pause()
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        start_read(*(task.result() for task in done))


@program
async def gather_with_an_error(pause):
    (x,) = new_tensors(1)

    async def fail():
        await write(x)
        raise ValueError

    both = asyncio.gather(fail(), asyncio.sleep(0.001), return_exceptions=True)
    await pause()
    await both
    start_read(x)


@program
async def result_of_gather_without_an_await(pause):
    both = asyncio.gather(write(), write(us=300))
    await pause()
    await asyncio.wait([both])
    start_read(*both.result())


@program
async def nested_gathers(pause):
    outer = asyncio.gather(asyncio.gather(write(), write(us=300)), write(us=500))
    await pause()
    inner, x = await outer
    start_read(*inner, x)


@program
async def cleanup_of_a_cancelled_task(pause):
    (x,) = new_tensors(1)

    async def worker():
        try:
            await asyncio.sleep(1)
        finally:
            await write(x)

    task = asyncio.create_task(worker())
    await asyncio.sleep(0)
    task.cancel()
    await pause()
    with contextlib.suppress(asyncio.CancelledError):
        await task
    x.free()


@program
async def done_callback(pause):
    task = asyncio.create_task(write())
    await pause()
    task.add_done_callback(lambda task: start_read(task.result()))
    await asyncio.sleep(PAUSE_S)


@program
async def polling_a_task(pause):
    task = asyncio.create_task(write())
    while not task.done():
        await pause()
        await asyncio.sleep(0.001)
    start_read(task.result())


@program
async def call_later(pause):
    asyncio.get_running_loop().call_later(0.001, start_read, await write())
    await asyncio.sleep(PAUSE_S)


@program
async def task_made_by_its_class(pause):
    async def read(x):
        start_read(await asyncio.Task(write(x)))

    task = asyncio.Task(read(await write()))
    await pause()
    await task


@program
async def started_anyio_task(pause):
    async def service(task_status):
        task_status.started(await write())
        await pause()

    async with anyio.create_task_group() as group:
        start_read(await group.start(service))


@program
async def loopback_socket(pause):
    (x,) = new_tensors(1)

    async def serve(reader, writer):
        await pause()
        await reader.readline()
        await write(x)
        writer.write(b"done\n")
        writer.close()
        await writer.wait_closed()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        await write(x)
        writer.write(b"go\n")
        await pause()
        await pause()
        await reader.readline()
        start_read(x)
        writer.close()
        await writer.wait_closed()


@program
async def protocol_on_a_socket_pair(pause):
    (x,) = new_tensors(1)
    loop, is_read = asyncio.get_running_loop(), asyncio.Event()

    class Reader(asyncio.Protocol):
        def data_received(self, data):
            start_read(x)
            is_read.set()

    near, far = socket.socketpair()
    with near:
        transport, _ = await loop.create_connection(Reader, sock=far)
        await write(x)
        near.send(b"go")
        await is_read.wait()
        transport.close()


# Threads


@program
async def call_soon_threadsafe(pause):
    loop, results = asyncio.get_running_loop(), asyncio.Queue()

    def producer():
        for _ in range(3):
            loop.call_soon_threadsafe(results.put_nowait, write_in_thread())

    threading.Thread(target=producer).start()
    for _ in range(3):
        await pause()
        start_read(await results.get())


@program
async def run_coroutine_threadsafe(pause):
    loop = asyncio.get_running_loop()

    def client():
        job = asyncio.run_coroutine_threadsafe(write(write_in_thread()), loop)
        time.sleep(pause.seconds)
        start_read(job.result())

    await asyncio.to_thread(client)


@program
async def wrap_future(pause):
    with futures.ThreadPoolExecutor(2) as executor:
        job = executor.submit(write_in_thread)
        await pause()
        start_read(await asyncio.wrap_future(job))


@program
async def executor_map(pause):
    with futures.ThreadPoolExecutor(2) as executor:
        results = executor.map(write_in_thread, new_tensors(4))
        await pause()
        start_read(*results)


@program
async def concurrent_wait(pause):
    with futures.ThreadPoolExecutor(2) as executor:
        tensors = new_tensors(3)
        jobs = [executor.submit(write_in_thread, x) for x in tensors]
        await pause()
        futures.wait(jobs)
        start_read(*tensors)


@program
async def concurrent_as_completed(pause):
    with futures.ThreadPoolExecutor(2) as executor:
        jobs = {executor.submit(write_in_thread, x): x for x in new_tensors(3)}
        await pause()
        for job in futures.as_completed(jobs):
            start_read(jobs[job])


@program
async def done_callback_of_a_job(pause):
    with futures.ThreadPoolExecutor(2) as executor:
        job = executor.submit(write_in_thread)
        await pause()
        job.add_done_callback(lambda job: start_read(job.result()))


@program
async def jobs_of_an_executor_with_one_thread(pause):
    (x,) = new_tensors(1)
    with futures.ThreadPoolExecutor(1) as executor:
        executor.submit(write_in_thread, x)
        await pause()
        executor.submit(start_read, x).result()


@program
async def double_buffering_in_threads(pause):
    free, full = queue.Queue(), queue.Queue()
    for x in new_tensors(2):
        free.put(x)

    def producer():
        for _ in range(6):
            full.put(write_in_thread(free.get()))

    def consumer():
        for _ in range(6):
            time.sleep(pause.seconds)
            start_read(x := full.get()).synchronize()
            free.put(x)

    await asyncio.gather(asyncio.to_thread(producer), asyncio.to_thread(consumer))


@program
async def polling_a_thread(pause):
    (x,) = new_tensors(1)
    thread = threading.Thread(target=write_in_thread, args=[x])
    thread.start()
    await pause()
    while thread.is_alive():
        await asyncio.sleep(0.001)
    start_read(x)


@program
async def timer_thread(pause):
    timer = threading.Timer(0.001, start_read, [await write()])
    timer.start()
    await pause()
    timer.join()


@program
async def anyio_from_thread(pause):
    def client():
        return write_in_thread(anyio.from_thread.run(write, write_in_thread()))

    x = await anyio.to_thread.run_sync(client)
    await pause()
    start_read(await anyio.to_thread.run_sync(write_in_thread, await write(x)))


@program
async def anyio_portal(pause):
    def client():
        with anyio.from_thread.start_blocking_portal() as portal:
            job = portal.start_task_soon(write, write_in_thread())
            time.sleep(pause.seconds)
            start_read(job.result())

    await asyncio.to_thread(client)


@program
async def second_loop_in_a_thread(pause):
    x = await write()
    start_read(await asyncio.to_thread(lambda: write_in_thread(asyncio.run(write(x)))))


class Pause:
    """Lets a program come late to a hand-over, so that it need not suspend there."""

    def __init__(self, seconds):
        self.seconds = seconds

    async def __call__(self):
        if self.seconds:
            await asyncio.sleep(self.seconds)


@pytest.mark.parametrize("pause_s", [0, PAUSE_S], ids=["at once", "late"])
@pytest.mark.parametrize("main", PROGRAMS)
def test_a_correct_program_gets_no_advice(main, pause_s, simulate):
    async def run(dev):
        await main(Pause(pause_s))
        await dev

    findings = simulate(run, patch_time=True).findings
    assert [str(f) for f in findings if f.severity == "error" or f.kind == "hidden-race"] == []
