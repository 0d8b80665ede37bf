import asyncio
import time

import anyio
import numpy as np
import pytest

import npuloop as npu


@pytest.fixture(params=["asyncio", "uvloop", "trio"])
def run(request):
    pytest.importorskip(request.param)
    if request.param == "trio":
        return lambda main: anyio.run(main, backend="trio")
    return lambda main: anyio.run(main, backend_options={"use_uvloop": request.param == "uvloop"})


async def job(us):
    stream = npu.get_device().stream()
    for _ in range(2):
        stream.task("job", us)
        await stream


def test_as_fast_as_possible(run, round_chip, times):
    sim = npu.Simulation(round_chip())

    async def main():
        async with sim:
            async with anyio.create_task_group() as group:
                group.start_soon(job, 3600e6)
                group.start_soon(job, 10)
            stream, called = npu.get_device().default_stream, anyio.Event()
            stream.task("more", 5)
            stream.callback(called.set)
            await called.wait()
            stream.task("more", 5)
            await anyio.to_thread.run_sync(stream.synchronize)

    run(main)
    assert sorted(times(sim, name="job")) == [(0, 10), (0, 3600e6), (10, 20), (3600e6, 7200e6)]
    assert (sim.now_ns, sim.findings) == (7200 * 10**9 + 10_000, [])


def test_paced_work_is_never_done_early(run):
    async def main():
        start = time.monotonic()
        async with npu.Simulation().paced(speed=10) as sim:
            await anyio.sleep(0.02)
            await job(200_000)
            assert time.monotonic() - start >= 0.059
            npu.get_device().default_stream.task("more", 200_000)
            npu.get_device().synchronize()
            assert time.monotonic() - start >= 0.079
        assert sim.trace.select(name="job")[0].start_ns >= 0.19e9
        assert [finding.kind for finding in sim.findings] == ["blocking-call"]

    run(main)


def test_a_cancelled_await_orders_nothing(run):
    async def main():
        async with npu.Simulation().paced():
            dev = npu.get_device()
            h = npu.pinned(np.ones(4))
            dev.default_stream.task("slow", 60e6)
            dev.default_stream.memcpy(dev.empty(4, float), h)
            with anyio.move_on_after(0.01):
                await dev
            h.numpy().fill(0)

    with pytest.raises(npu.CheckError, match="host-race"):
        run(main)


def test_awaiting_on_a_loop_that_does_not_drive_the_clock():
    async def main():
        with npu.Simulation():
            await npu.get_device()

    with pytest.raises(npu.NpuError, match="`async with sim:`"):
        asyncio.run(main())
