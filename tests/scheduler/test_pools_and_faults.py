import asyncio

import numpy as np
import pytest

import npuloop as npu
from npuloop import ops

MIB = 2**20


def test_reuse_on_the_pools_own_stream_is_safe_and_costs_no_malloc(simulate):
    def program(dev):
        s = dev.stream()
        for step in range(6):
            x = dev.empty(100 - step, np.int8, pool=s)
            s.task("work", 50, writes=[x])
            x.free() if step % 2 else None
            del x

    sim = simulate(program)
    assert (sim.findings, sim.stats.device_memory.apply_succ) == ([], 1)


def test_a_recorded_stream_holds_a_block_only_until_it_has_passed(simulate):
    def program(dev):
        s, other = dev.stream(), dev.stream()
        x = dev.empty(8, np.int8, pool=s)
        other.task("write", 50, writes=[x])
        x.record_stream(other)
        address = x.address
        del x
        early = dev.empty(8, np.int8, pool=s)
        npu.host_work(60)
        late = dev.empty(8, np.int8, pool=s)
        s.fill(late, 1)
        assert (early.address != address, late.address) == (True, address)

    assert simulate(program).findings == []


@pytest.mark.parametrize("durations", [(10, 100), (100, 10)])
def test_a_block_is_held_until_every_recorded_stream_has_passed(simulate, durations):
    def program(dev):
        s = dev.stream()
        x = dev.empty((2, 4), np.int8, pool=s)
        for row, us in enumerate(durations):
            other = dev.stream()
            other.task("write", us, writes=[x[row]])
            x.record_stream(other)
        address = x.address
        del x
        npu.host_work(50)  # one stream has passed, and the other has not
        early = dev.empty(8, np.int8, pool=s)
        s.fill(early, 1)
        npu.host_work(60)
        late = dev.empty(8, np.int8, pool=s)
        s.fill(late, 1)
        assert (early.address != address, late.address) == (True, address)

    assert simulate(program).findings == []


def test_a_race_on_a_released_tensor_is_found_after_its_block_is_reused(simulate):
    def program(dev):
        s, recorded, unrecorded = dev.stream(), dev.stream(), dev.stream()
        x = dev.empty(8, np.int8, pool=s)
        recorded.task("write", 10, writes=[x])
        unrecorded.task("write too", 100, writes=[x])
        x.record_stream(recorded)
        del x
        npu.host_work(50)
        s.wait(unrecorded)
        s.fill(dev.empty(8, np.int8, pool=s), 1)

    assert [finding.kind for finding in simulate(program).findings] == ["race"]


def test_a_reused_block_is_unwritten_and_its_old_tensor_is_gone(simulate):
    def program(dev):
        s = dev.stream()
        s.fill(x := dev.empty(8, np.int8, pool=s), 1)
        x.free()
        s.task("stale", 1, reads=[x])
        s.task("early", 1, reads=[dev.empty(8, np.int8, pool=s)])

    assert [f.kind for f in simulate(program).findings] == ["use-after-free", "uninitialized"]


def test_cached_blocks_return_on_request_or_when_memory_runs_out(dev):
    dev.empty(40 * MIB, np.int8, pool=dev.stream())
    assert npu.current().stats.memory_bytes == 42 * MIB
    dev.empty(40 * MIB, np.int8, pool=dev.stream())
    dev.empty_cache()
    assert npu.current().stats.memory_bytes == 0


def test_an_external_event_orders_only_the_record_that_set_it(simulate):
    def program(dev):
        a, b, latch, x = dev.stream(), dev.stream(), dev.event(external=True), dev.empty(2, int)
        for step in range(2):
            a.fill(x[step], 1)
            a.record(latch)
            npu.host_work(99)
            b.wait(latch)  # with no reset, the second wait is not held
            b.task("read", 1, reads=[x[step]])

    [finding] = simulate(program).findings
    assert str(finding).startswith("race: x[1:2]")


def test_a_failed_task_takes_its_time_and_writes_nothing(dev):
    npu.current().faults.fail("a*", nth=2)
    x = dev.tensor(np.ones(1, np.float32))
    first = ops.add(x, x)
    reached = dev.default_stream.record()
    second = ops.add(x, x)
    npu.host_work(99)
    reached.synchronize()
    with pytest.raises(npu.TaskError, match=r"second = ops.add\(x, x\)"):
        dev.synchronize()
    np.testing.assert_array_equal([first.numpy(), second.numpy()], [[2], [np.nan]])


@pytest.mark.parametrize("values", [True, False])
def test_slow_hang_and_refuse(simulate, times, values):
    async def program(dev):
        faults, a, b = npu.current().faults, dev.stream("a"), dev.stream("b")
        faults.slow("work", 3, stream="a", nth=None)
        faults.hang("stuck")
        faults.refuse_allocation(nth=2)
        for stream in (a, a, b):
            stream.task("work", 10)
        b.task("stuck", 1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(b, 1)
        b.abort()
        dev.empty(1, int)
        with pytest.raises(npu.OutOfMemoryError, match="refuse_allocation"):
            dev.empty(1, int)
        dev.empty(1, int)

    assert times(simulate(program, values=values), name="work") == [(0, 30), (0, 10), (30, 60)]


def test_a_fault_that_never_struck_is_an_error(simulate):
    with pytest.raises(npu.NpuError, match="nothing matched fail 'misspelt'"):
        simulate(lambda dev: npu.current().faults.fail("misspelt"))


def test_an_abort_frees_what_its_tasks_held_but_not_those_who_wait_for_it(simulate, times):
    def program(dev):
        a, b, c, queued = map(dev.stream, ("a", "b", "c", "queued"))
        x = dev.empty((3, 10 * MIB), np.int8)
        a.fill(x[0], 1)
        queued.fill(x[1], 1)
        c.fill(x[2, :1000], 1)
        b.wait(a)
        npu.host_work(2)
        queued.abort()
        a.abort()
        c.synchronize()
        assert npu.current().now_ns == 2501
        b.synchronize()

    with pytest.raises(npu.DeadlockError, match=r"stream 'b' waits for the record .* an abort"):
        simulate(program)


def test_a_stream_that_can_never_finish_is_reported_at_the_end(simulate):
    with pytest.raises(npu.DeadlockError, match="which no record has reached"):
        simulate(lambda dev: dev.default_stream.wait(dev.notify()))


def test_overflow_is_noted_until_it_is_reset(simulate):
    async def program(dev):
        s, x = dev.default_stream, dev.tensor(np.full(4, 300, np.float16))
        ops.mul(x, x)
        s.detect_overflow()
        ops.add(x, x)
        assert await s.overflow() is None
        ops.add(ops.mul(x, x), 1)
        assert (await s.overflow()).startswith("mul at test_pools_and_faults.py")
        assert (bool(await s.overflow(reset=True)), await s.overflow()) == (True, None)

    simulate(program)
    with pytest.raises(npu.NpuError, match="no values"):
        simulate(lambda dev: dev.default_stream.detect_overflow(), values=False)


def test_every_failed_download_raises(simulate):
    async def program(dev):
        x = dev.tensor([1])
        npu.current().faults.fail("memcpy", nth=None)
        downloads = [dev.default_stream.download(x) for _ in range(2)]
        await asyncio.sleep(1)
        results = await asyncio.gather(*downloads, return_exceptions=True)
        assert [type(result) for result in results] == [npu.TaskError] * 2

    simulate(program)
