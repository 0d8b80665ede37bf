"""Times are worked out by hand from round.toml."""

import numpy as np
import pytest

import npuloop as npu


def test_each_direction_has_its_start_and_rate(simulate, times):
    async def program(dev):
        source = npu.pinned(np.arange(25_000, dtype=np.float32))
        x, y = dev.empty(25_000, np.float32), dev.empty(25_000, np.float32)
        stream = dev.stream()
        stream.memcpy(x, source)
        stream.memcpy(y, x)
        stream.fill(x, 0)
        assert npu.current().now_ns == 0
        assert np.array_equal(await stream.download(y), source.numpy())

    sim = simulate(program)
    assert times(sim, kind="copy") == [(0, 1 + 10), (11, 11 + 0.5 + 1), (13.1, 13.1 + 2 + 20)]
    assert times(sim, kind="fill") == [(12.5, 12.5 + 0.5 + 0.1)]


def test_copies_in_one_direction_share_an_engine_in_the_order_queued(simulate, times):
    def program(dev):
        h, x = npu.pinned(np.ones(90_000, np.int8)), dev.empty((3, 90_000), np.int8)
        bulk, small = dev.stream("bulk"), dev.stream("small")
        bulk.memcpy(x[0], h)
        bulk.memcpy(x[1], h)
        small.memcpy(x[2, :10], h[:10])

    sim = simulate(program)
    assert times(sim, kind="copy") == [(0, 10), (10, 20), (20, 21.001)]
    assert sim.trace.select("small")[0].cause == "copy engine"


def test_running_tasks_share_memory_bandwidth(simulate, times):
    def program(dev):
        x = dev.empty((3, 200_000), np.int8)
        dev.stream("fill").fill(x[0], 1)
        dev.stream("upload").memcpy(x[1, :50_000], npu.pinned(np.ones(50_000, np.int8)))

    # The upload keeps its 10 GB/s for 5 us, which leaves the fill 30 of the memory's 40.
    # By then the fill has done 150,000 bytes, and the rest takes 1.25 us.
    sim = simulate(program, {"memory_gb_s": 40, "h2d_start_ns": 0, "d2d_start_ns": 0})
    assert times(sim, stream="upload") + times(sim, stream="fill") == [(0, 5), (0, 6.25)]


def test_strided_copies_move_the_right_elements_in_whole_bursts(simulate, times):
    array = np.arange(1000 * 32, dtype=np.int32).reshape(1000, 32)

    def program(dev):
        h, x, stream = npu.pinned(array), dev.empty((2, 1000), np.int32), dev.stream("s")
        stream.memcpy(x.T, h[::-1, 4:8:2])
        stream.synchronize()
        assert np.array_equal(x.numpy().T, array[::-1, 4:8:2])

    assert times(simulate(program), stream="s") == [(0, 1 + 2000 * 64 / 10_000)]


def test_a_pageable_copy_blocks_until_its_stream_has_drained(dev):
    stream, x, back = dev.stream(), dev.empty(10_000, np.int8), np.zeros(10_000, np.int8)
    stream.task("earlier", 50)
    stream.memcpy(x, np.ones(10_000, np.int8))
    assert npu.current().now_ns == 52_000
    stream.memcpy(back, x)
    assert (npu.current().now_ns, back.sum()) == (56_000, 10_000)


def test_memory_is_touched_when_a_task_runs(simulate):
    def program(dev):
        stream, h, x = dev.stream(), npu.pinned(np.ones(4)), dev.tensor(np.zeros(4))
        stream.task("earlier", 50)
        stream.memcpy(x, h)
        h.numpy()[:] = 2
        assert x.numpy().tolist() == [0] * 4  # which waits for no stream
        stream.synchronize()
        assert x.numpy().tolist() == [2] * 4

    simulate(program)


def test_bad_copies(dev):
    x, h = dev.empty((2, 3), np.float16), npu.pinned_empty((2, 3), np.float16)
    for dst, src, message, code in [
        (x, h.T, r"found float16\[3, 2\] into float16\[2, 3\]", 107000),
        (x, np.ones((2, 3)), r"found float64\[2, 3\] into float16", 107000),
        (h, h, "host to host", 207000),
        (np.broadcast_to(np.float16(0), (2, 3)), x, "read-only", 100000),
        (x, [1, 2], "found list", 100000),
    ]:
        with pytest.raises(npu.ArgumentError, match=message) as raised:
            dev.default_stream.memcpy(dst, src)
        assert raised.value.code == code


def test_a_data_buffer_serves_as_either_end(dev):
    stream, x = dev.stream(), dev.tensor(np.zeros(8, np.int16))
    h = npu.pinned(np.array([1, 2, 3], np.int16))
    buffer = npu.DataBuffer(x.address + 4, 10)
    stream.memcpy(buffer, h)
    buffer.update(x[3:].address, 4)
    stream.memcpy(npu.DataBuffer(h.address, 6), buffer)
    buffer.destroy()
    stream.synchronize()
    assert (x.numpy().tolist(), h.numpy().tolist()) == ([0, 0, 1, 2, 3, 0, 0, 0], [2, 3, 3])


def test_a_data_buffer_is_checked_only_when_it_is_used(dev):
    x, h = dev.empty(8, np.int8, "x"), npu.pinned(np.ones(8, np.int8))
    big = npu.DataBuffer(0, 2**32 + 5)
    assert (big.size, big.size32) == (2**32 + 5, 5)
    for buffer, message in [
        (big, "no live allocation"),
        (npu.DataBuffer(dev.empty(8, np.int8).address, 8), "no live allocation"),
        (npu.DataBuffer(x.address + 1, 8), "past the end of 'x', which has 7"),
        (npu.DataBuffer(x.address, 7), "source has 8 bytes, but the destination only 7"),
    ]:
        with pytest.raises(npu.ArgumentError, match=message):
            dev.default_stream.memcpy(buffer, h)
    big.destroy()
    with pytest.raises(npu.ArgumentError, match="destroyed") as raised:
        big.destroy()
    counters = npu.current().stats.data_buffers
    assert (raised.value.code, counters.release_total, counters.release_succ) == (100000, 2, 1)


def test_a_dense_copy_costs_the_same_in_any_axis_order(simulate):
    def program(dev):
        x, h = dev.empty((100, 100), np.int8), npu.pinned(np.ones((100, 100), np.int8))
        dev.default_stream.memcpy(x, h)
        dev.default_stream.memcpy(x.T, h.T)

    assert [span.duration_ns for span in simulate(program).trace.select(kind="copy")] == [2000] * 2


def test_creating_a_data_buffer_leaves_a_span_that_takes_no_time(simulate):
    def program(dev):
        npu.host_work(3)
        npu.DataBuffer(0, 0).destroy()

    trace = simulate(program).trace
    [span] = trace.select(kind="host", name="DataBuffer")
    assert (span.start_ns, span.end_ns, trace.duration_ns) == (3000, 3000, 3000)
    assert "npu.DataBuffer(0, 0)" in trace.sites[span.site].text


def test_a_callback_may_create_a_data_buffer(dev):
    dev.default_stream.callback(lambda: npu.DataBuffer(0, 0).destroy())
    dev.synchronize()
