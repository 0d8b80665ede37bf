import asyncio
import contextlib
import gc
import threading
import weakref

import numpy as np
import pytest

import npuloop as npu
from npuloop import ops


def test_run_passes_arguments_and_returns_the_result():
    async def main(a, b):
        return a + b, npu.current().seed

    assert npu.run(main, 1, 2, seed=5) == (3, 5)


def test_the_programs_exception_comes_out_and_the_trace_remains():
    async def main():
        npu.get_device().default_stream.task("work", 5)
        raise KeyError("mine")

    sim, callbacks = npu.Simulation(), list(gc.callbacks)
    with pytest.raises(KeyError, match="mine"):
        sim.run(main)
    assert len(sim.trace.select(name="work")) == 1
    assert gc.callbacks == callbacks
    with pytest.raises(npu.NpuError, match="no simulation is running"):
        npu.get_device()


def test_a_finished_simulation_is_let_go_whole():
    async def main():
        dev = npu.get_device()
        a, b, latch = dev.stream(), dev.stream(), dev.event(external=True)
        x, h = dev.empty(4, np.float32, pool=a), npu.pinned(np.ones(4, np.float32))
        h.numpy()
        with a.capture() as graph:
            a.memcpy(x, h)
            b.wait(a)
            npu.group([dev]).all_reduce(ops.add(x, x, stream=b), stream=b)
            a.wait(b)
        a.replay(graph)
        x.record_stream(b)
        await asyncio.to_thread(a.synchronize)
        b.wait(latch)
        b.task("never", 1, reads=[x], run=lambda x: dev)

    sim = npu.Simulation()
    with contextlib.suppress(npu.DeadlockError):
        sim.run(main)
    host = weakref.ref(sim._runtime)
    del sim
    for thread in threading.enumerate():
        if thread.name.startswith("ThreadPoolExecutor"):
            thread.join(5)
    gc.collect()
    gc.collect()
    assert host() is None


def test_run_may_be_called_inside_with():
    with npu.Simulation() as sim:
        sim.run(asyncio.sleep, 1)
        sim.run(asyncio.sleep, 2)
        npu.host_work(1)
    assert sim.now_ns == 3_000_001_000


def test_misuse_is_explained():
    with pytest.raises(npu.ArgumentError, match="runs under `with sim:`"):
        npu.run(lambda: 3)
    with pytest.raises(npu.ArgumentError, match="devices: expected 1 to"):
        npu.Simulation(devices=0)
    with pytest.raises(npu.TraceError, match="trace=False"):
        npu.Simulation(trace=False).trace.save("never.npt")


def test_a_finished_simulation_refuses_everything():
    with npu.Simulation() as sim:
        dev = npu.get_device()
        x = dev.tensor(np.ones(2, np.float32))
    for call in (x.numpy, x.free, dev.stream, lambda: ops.add(x, x), sim.__enter__):
        with pytest.raises(npu.NpuError, match="finished"):
            call()
    with npu.Simulation(), pytest.raises(npu.ArgumentError, match="a finished simulation"):
        npu.get_device().default_stream.fill(x, 0)


def test_tensors_and_events_keep_to_their_device():
    with npu.Simulation(devices=2):
        first, second = npu.get_device(0), npu.get_device(1)
        x, y = (dev.tensor(np.ones(2, np.float32)) for dev in (first, second))
        with pytest.raises(npu.ArgumentError, match=r"on device 0, found .*on device 1"):
            ops.add(x, y)
        with pytest.raises(npu.ArgumentError, match="found one of device 1"):
            first.default_stream.wait(second.default_stream.record())
        assert ops.add(y, y).device is second


def test_without_values_or_a_trace_time_is_the_same():
    async def main():
        stream = npu.get_device().default_stream
        x = stream.device.empty((64, 64), np.float16)
        stream.memcpy(x, npu.pinned(np.ones((64, 64), np.float16)))
        return await stream.download(ops.matmul(x, x))

    sims = [npu.Simulation(), npu.Simulation(values=False), npu.Simulation(trace=False)]
    real, zeros, _ = (sim.run(main) for sim in sims)
    assert len({sim.now_ns for sim in sims}) == 1
    assert (real == 64).all()
    assert (zeros.shape, zeros.any(), zeros.flags.writeable) == ((64, 64), False, False)
