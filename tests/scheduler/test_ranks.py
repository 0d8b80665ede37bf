import asyncio

import numpy as np
import pytest

import npuloop as npu


async def launch_bound(rank, tasks=50):
    dev = npu.get_device(rank)
    for _ in range(tasks):
        dev.default_stream.task("work", 1)
    await dev
    return rank, tasks


def test_each_rank_has_its_own_host():
    one, eight = npu.Simulation(), npu.Simulation(devices=8)
    assert one.run_ranks(launch_bound, 20) == [(0, 20)]
    assert eight.run_ranks(launch_bound, 20) == [(rank, 20) for rank in range(8)]
    assert one.now_ns == eight.now_ns
    lanes = [lane for lane in eight.trace.lanes if lane.on_loop and "launch_bound" in lane.name]
    assert [lane.name for lane in lanes] == [f"launch_bound (rank {rank})" for rank in range(8)]
    assert len({lane.loop for lane in lanes}) == 8


def test_a_rank_that_blocks_does_not_delay_the_loop_of_another(round_chip):
    async def main(rank):
        npu.host_work(1000) if rank == 0 else await asyncio.sleep(10e-6)
        return npu.current().now_ns

    assert npu.Simulation(round_chip(), devices=2).run_ranks(main) == [1_000_000, 10_000]


@pytest.mark.parametrize("seed", [0, 5])
def test_ranks_share_a_group_and_repeat(tmp_path, seed):
    async def main(rank, group):
        dev = npu.get_device(rank)
        x = dev.tensor(np.full(4, rank + 1.0))
        group.all_reduce(x)
        called = asyncio.Event()
        dev.default_stream.callback(lambda: asyncio.get_running_loop().call_soon(called.set))
        await called.wait()
        return (await dev.default_stream.download(x)).tolist()

    def run(path):
        with npu.Simulation(devices=4, seed=seed, trace=path) as sim:
            assert sim.run_ranks(main, npu.group(range(4))) == [[10.0] * 4] * 4
        assert sim.findings == []
        return path.read_bytes()

    assert run(tmp_path / "first.npt") == run(tmp_path / "second.npt")


@pytest.mark.parametrize("waits_by", ["await", "synchronize"])
def test_the_first_error_is_raised_and_the_other_ranks_end(waits_by):
    async def main(rank, group):
        dev = npu.get_device(rank)
        if rank == 1:
            await asyncio.sleep(1)
            raise KeyError("mine")
        group.all_reduce(dev.tensor(np.ones(4)))
        await dev if waits_by == "await" else dev.synchronize()

    with pytest.raises(KeyError, match="mine") as raised, npu.Simulation(devices=3) as sim:
        sim.run_ranks(main, npu.group(range(3)))
    assert raised.value.__notes__[0] == "This was raised on rank 1"


def test_a_deadlock_names_every_rank_at_once():
    async def main(rank, group):
        dev = npu.get_device(rank)
        group.recv(dev.empty(4, "float32"), 1 - rank)
        await dev if rank else dev.synchronize()

    with pytest.raises(npu.DeadlockError) as raised, npu.Simulation(devices=2) as sim:
        sim.run_ranks(main, npu.group([0, 1]))
    assert "host 'main (rank 0)' is blocked in device.synchronize" in str(raised.value)
    assert "task 'main (rank 1)' waits for stream 'default'" in str(raised.value)


def test_another_ranks_wait_orders_nothing():
    async def main(rank, x):
        dev = npu.get_device(rank)
        if rank == 0:
            dev.default_stream.fill(x, 1)
        else:
            await asyncio.sleep(1)
            dev.default_stream.memcpy(dev.empty(4, "float32"), x)
        await dev

    with pytest.raises(npu.CheckError) as raised, npu.Simulation(devices=2) as sim:
        sim.run_ranks(main, npu.get_device(0).empty(4, "float32", "x"))
    assert str(raised.value).startswith(
        "race: x[0:4] (bytes 0-16) is read on 'default' of device 1 with no order after its write "
        "on 'default' of device 0"
    )


def test_what_is_not_an_async_function_is_refused():
    with pytest.raises(npu.ArgumentError, match="run_ranks: expected an async function"):
        npu.Simulation(devices=2).run_ranks(lambda rank: None)
