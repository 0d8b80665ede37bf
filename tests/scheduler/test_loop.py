import asyncio
import math
import socket

import anyio
import pytest

import npuloop as npu


def test_an_hour_of_sleep_is_an_hour_of_simulated_time(simulate):
    async def program(dev):
        await asyncio.sleep(3600)
        await anyio.sleep(0.000_123_457)
        assert asyncio.get_running_loop().time() == 3600.000_123_457

    assert simulate(program).now_ns == 3_600_000_123_457


@pytest.mark.parametrize("start", [0, 1e-9, 1 / 3, 86_400 * 400])
@pytest.mark.parametrize("delay", [1e-12, 1.4e-9, 0.1, 1 / 7])
def test_deadlines_between_nanoseconds_are_reached(simulate, start, delay):
    async def program(dev):
        await anyio.sleep(start)
        with anyio.move_on_after(delay) as scope:
            await anyio.sleep_forever()
        assert scope.cancelled_caught

    assert simulate(program).now_ns == pytest.approx((start + delay) * 1e9, abs=10)


def test_equal_sleeps_wake_in_the_order_they_began(simulate):
    woken = []

    async def sleeper(number):
        await asyncio.sleep(1)
        woken.append(number)

    async def program(dev):
        await asyncio.gather(*map(sleeper, range(20)))

    simulate(program)
    assert woken == list(range(20))


def test_a_timeout_cancels_the_await_but_not_the_work(simulate, times):
    async def program(dev):
        dev.default_stream.task("slow", 5000)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.001):
                await dev
        with pytest.raises(TimeoutError), anyio.fail_after(0.001):
            await dev.default_stream
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(dev.default_stream.record(), 0.001)
        assert npu.current().now_ns == 3_000_000

    assert times(simulate(program), name="slow") == [(0, 5000)]


def test_task_groups_run_streams_side_by_side(simulate):
    async def job(us):
        stream = npu.get_device().stream()
        stream.task("job", us)
        await stream

    async def program(dev):
        async with asyncio.TaskGroup() as group:
            group.create_task(job(30))
            group.create_task(job(50))
        async with anyio.create_task_group() as group:
            group.start_soon(job, 7)
            group.start_soon(job, 4)

    assert simulate(program).now_ns == 57_000


def test_a_poll_that_only_yields_does_not_freeze_the_clock(simulate):
    async def program(dev):
        seen = []
        dev.default_stream.task("work", 40)
        dev.default_stream.callback(lambda: seen.append("device"))
        asyncio.get_running_loop().call_later(1, seen.append, "timer")
        while len(seen) < 2:
            await asyncio.sleep(0)
        assert seen == ["device", "timer"]

    sim = simulate(program)
    assert sim.now_ns == 10**9
    assert len(sim.trace.spans) < 10


def test_an_infinite_deadline_is_no_timer(simulate):
    async def program(dev):
        await asyncio.sleep(math.inf)

    with pytest.raises(npu.DeadlockError, match=r"await asyncio.sleep\(math.inf\)"):
        simulate(program)


def test_a_cancelled_timer_does_not_move_the_clock(simulate):
    async def program(dev):
        for _ in range(500):
            async with asyncio.timeout(3600):
                await asyncio.sleep(1e-6)
        assert len(asyncio.get_running_loop()._timers) < 250

    assert simulate(program).now_ns == 500_000


@pytest.mark.parametrize("blocker", ["host_work", "synchronize"])
def test_blocking_makes_other_tasks_late(simulate, blocker):
    async def tick():
        await asyncio.sleep(10e-6)
        return npu.current().now_ns

    async def program(dev):
        ticking = asyncio.create_task(tick())
        await asyncio.sleep(0)
        dev.default_stream.task("work", 80)
        npu.host_work(80) if blocker == "host_work" else dev.synchronize()
        assert await ticking == 80_000

    simulate(program)


def test_tasks_left_over_are_cancelled_and_the_device_is_drained(simulate):
    log = []

    async def background():
        try:
            await asyncio.sleep(100)
        finally:
            log.append("cancelled")

    async def program(dev):
        log.append(asyncio.create_task(background()))
        await asyncio.sleep(0)
        dev.default_stream.task("work", 9)
        dev.default_stream.callback(lambda: log.append("drained"))

    assert simulate(program).now_ns == 9000
    assert log[1:] == ["cancelled", "drained"]


def test_real_sockets_work(simulate):
    async def program(dev):
        loop, (near, far) = asyncio.get_running_loop(), socket.socketpair()
        with near, far:
            near.setblocking(False)
            loop.call_later(5, far.send, b"hello")
            assert await loop.sock_recv(near, 5) == b"hello"

    assert simulate(program).now_ns == 5 * 10**9


def test_busy_tasks_do_not_time_out_and_a_poll_of_the_clock_ends(simulate):
    async def program(dev):
        queue, loop = asyncio.Queue(1), asyncio.get_running_loop()

        async def repeat(step):
            for _ in range(3000):
                await step()

        async with asyncio.timeout(1):
            await asyncio.gather(repeat(lambda: queue.put(1)), repeat(queue.get))
            await repeat(lambda: asyncio.sleep(0))
        while loop.time() < 1:
            await asyncio.sleep(0)

    assert 10**9 <= simulate(program).now_ns < 2 * 10**9
