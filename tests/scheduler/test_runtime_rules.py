"""The vendor's runtime rules that the API can express, numbered as in docs/runtime.md."""

import asyncio
import contextlib
import threading

import numpy as np
import pytest

import npuloop as npu
from npuloop import DataType, ops


@contextlib.contextmanager
def code(number):
    with pytest.raises(npu.NpuError) as raised:
        yield
    assert raised.value.code == number


def now_us():
    return npu.current().now_ns / 1000


def starts(name):
    return [span.start_ns / 1000 for span in npu.current().trace.select(name=name)]


def failing(stream, name="bad"):
    stream.task(name, 1, run=lambda: 1 / 0)


@pytest.fixture
def s(dev):
    return dev.stream("s")


@pytest.fixture
def devs(round_chip):
    with npu.Simulation(round_chip(), devices=2):
        yield npu.get_device(0), npu.get_device(1)


@pytest.mark.parametrize("index", [1, -1])
def test_03_device_out_of_range(dev, index):
    with code(107001):
        npu.get_device(index)


def test_06_a_foreign_stream_records_nothing_but_can_be_synchronised(devs):
    with code(107003):
        devs[0].default_stream.record(devs[1].event())
    devs[1].default_stream.task("work", 5)
    devs[1].default_stream.synchronize()
    assert now_us() == 5


def test_07_a_device_sync_leaves_other_devices_alone(devs):
    devs[0].default_stream.task("work", 5)
    devs[1].synchronize()
    assert now_us() == 0


def test_08_09_order_holds_within_a_stream_only(dev, s):
    for stream in (s, dev.default_stream, s, dev.default_stream):
        stream.task("work", 10)
    dev.synchronize()
    assert starts("work") == [0, 0, 10, 10]


def test_10_11_priority_is_clamped_and_never_interrupts(dev):
    low = dev.stream(priority=9)
    low.task("low", 10, cores=4)
    npu.host_work(1)
    dev.default_stream.task("high", 1, cores=4)
    dev.synchronize()
    assert (low.priority, starts("high")) == (7, [10])


def test_12_streams_run_out(dev):
    for _ in range(1983):
        dev.stream()
    with code(207008):
        dev.stream()


def test_13_a_full_queue_blocks(s):
    for _ in range(2047):
        s.task("work", 1)
    assert now_us() == 0
    s.task("work", 1)
    assert now_us() == 1


def test_14_query(s):
    s.task("work", 5)
    assert not s.query()
    s.synchronize()
    assert s.query()


@pytest.mark.parametrize("timeout", [0, -2, float("nan")])
def test_15_a_timeout_of_zero(dev, s, timeout):
    for waitable in (s, s.record(), dev):
        with code(107000):
            waitable.synchronize(timeout)


def test_16_a_timeout_cancels_nothing(dev, s):
    s.task("work", 10_000)
    for waitable, number in ((s, 507046), (s.record(), 507047), (dev, 507046)):
        with code(number):
            waitable.synchronize(timeout_ms=2)
    with pytest.raises(TimeoutError):
        s.synchronize(1)
    assert now_us() == 7000
    s.synchronize(-1)
    assert now_us() == 10_000


def test_17_destroy_waits(s):
    s.task("work", 5)
    s.destroy()
    assert now_us() == 5


def test_18_abort(simulate):
    async def program(dev):
        s, ran = dev.stream(), []
        s.task("running", 900, cores=4, run=lambda: ran.append("running"))
        s.task("queued", 1, run=lambda: ran.append("queued"))
        waiting = asyncio.ensure_future(s)
        await asyncio.sleep(10e-6)
        s.abort()
        with code(107023):
            await waiting
        s.task("new", 1, cores=4, run=lambda: ran.append("new"))
        await s
        assert (ran, now_us()) == (["new"], 11)

    assert simulate(program).trace.select(name="running").busy_ns == 10_000


def test_19_20_continue_mode_runs_on_and_reports_once(s):
    failing(s)
    s.task("later", 1)
    with code(507015):
        s.synchronize()
    s.synchronize()
    assert starts("later") == [1]


def test_21_the_last_failure_wins(s):
    failing(s, "first")
    failing(s, "second")
    with pytest.raises(npu.TaskError, match=r"(?s)^'second' failed.*not the first: 'first'"):
        s.synchronize()


def test_22_stop_mode_halts_the_device(dev, s):
    dev.set_failure_mode("stop")
    dev.default_stream.task("innocent", 50, run=pytest.fail)
    failing(s)
    for stream in (s, dev.default_stream, s):
        for call in (stream.synchronize, stream.query, stream.record):
            with code(507015):
                call()


def test_23_stop_mode_is_final(dev):
    for mode in ("continue", "stop", "stop"):
        dev.set_failure_mode(mode)
    with code(207000):
        dev.set_failure_mode("continue")


def test_26_an_external_event_holds_until_a_record_runs(dev, s):
    latch = dev.event(external=True)
    s.wait(latch)
    s.task("held", 1)
    dev.default_stream.task("work", 20)
    dev.default_stream.record(latch)
    dev.synchronize()
    assert starts("held") == [20]
    for call in (latch.synchronize, latch.query, lambda: latch.elapsed_ns(latch)):
        with code(207000):
            call()


def test_27_28_an_event_with_no_record_holds_nothing(dev, s):
    event = dev.event()
    s.wait(event)
    event.synchronize()
    s.synchronize()
    assert (now_us(), event.query()) == (0, True)


def test_29_a_wait_ignores_later_records(dev, s):
    s.task("work", 5)
    dev.default_stream.wait(event := s.record())
    s.task("work", 50)
    s.record(event)
    dev.default_stream.synchronize()
    assert now_us() == 5


def test_31_only_an_external_event_can_be_reset(s):
    with code(207000):
        s.reset(s.record())


def test_32_elapsed_time_needs_both_timestamps(dev, s):
    s.task("work", 5)
    for event, number in ((dev.event(), 507000), (s.record(), 107006)):
        with code(number):
            event.elapsed_ns(event)


def test_33_destroying_an_event_still_releases_its_waiters(dev, s):
    s.task("work", 5)
    dev.default_stream.wait(event := s.record())
    event.destroy()
    assert now_us() == 0
    dev.default_stream.synchronize()
    assert now_us() == 5


def test_34_one_record_releases_one_wait(dev, s):
    notify, waiters = dev.notify(), [dev.stream(), dev.stream()]
    for waiter in waiters:
        waiter.wait(notify)
    s.record(notify)
    assert [waiter.query() for waiter in waiters] == [True, False]
    s.record(notify)


def test_36_the_next_task_follows_a_callback(s):
    log = []
    s.callback(lambda: log.append("callback"))
    s.task("next", 0, run=lambda: log.append("task"))
    s.synchronize()
    assert log == ["callback", "task"]


def test_37_38_malloc(dev):
    x = dev.empty(33, np.uint8)
    assert (x.address % 64, npu.current().stats.memory_bytes) == (0, 96)
    with code(207001):
        dev.empty(2**40, np.uint8)


def test_39_free_does_not_wait(dev, s):
    x, seen = dev.tensor(np.ones(1, np.float32)), []
    s.task("read", 50, reads=[x], run=lambda x: seen.append(x[0]))
    before = now_us()
    x.free()
    assert now_us() == before
    s.synchronize()
    assert (np.isnan(seen[0]), npu.current().findings[0].kind) == (True, "use-after-free")


def test_40_counts(dev, s):
    x, h = dev.tensor(np.zeros(4, np.int8)), npu.pinned(np.ones(4, np.int8))
    s.memcpy(x[:0], h[:0])
    s.fill(x[:0], 1)
    s.memcpy(npu.DataBuffer(0, 0), npu.DataBuffer(0, 0))
    with code(107000):
        s.memcpy(npu.DataBuffer(x.address, 3), h)
    s.synchronize()
    assert not x.numpy().any()


def test_41_a_blocking_copy_may_see_old_data(dev, s):
    x = dev.tensor(np.zeros(1))
    s.task("write", 50, writes=[x], run=lambda x: x.fill(1))
    assert x.numpy()[0] == 0


def test_42_a_pinned_source_is_read_when_the_copy_runs(dev, s):
    x, h = dev.empty(1, float), npu.pinned(np.zeros(1))
    s.memcpy(x, h)
    h.numpy()[0] = 7
    s.synchronize()
    assert x.numpy()[0] == 7


def test_43_a_pageable_copy_drains_its_stream(dev, s):
    s.task("work", 50)
    s.memcpy(dev.empty(10, np.int8), np.ones(10, np.int8))
    assert now_us() == 51.001


def test_44_pinned_to_pinned(s):
    with code(207000):
        s.memcpy(npu.pinned([1]), npu.pinned([2]))


def test_45_a_copy_of_no_rows(dev, s):
    x, h = dev.tensor(np.zeros((4, 4))), npu.pinned(np.ones((4, 4)))
    s.memcpy(x[:0, :2], h[:0, :2])
    s.synchronize()
    assert not x.numpy().any()


def test_46_a_pool_reuses_on_its_own_stream(dev, s):
    address = dev.empty(100, np.int8, pool=s).address
    assert dev.empty(100, np.int8, pool=dev.default_stream).address != address
    assert dev.empty(25, np.float32, pool=s).address == address


def test_48_a_capture_runs_nothing_and_a_replay_reads_current_contents(dev, s):
    x = dev.tensor(np.ones(1, np.float32))
    with s.capture() as graph:
        ops.mul(x, 3, out=x, stream=s)
    for expected in (1, 3, 9):
        s.synchronize()
        assert x.numpy()[0] == expected
        s.replay(graph)


def test_49_a_capturing_stream_cannot_be_waited_for(dev, s):
    with s.capture(mode="relaxed"):
        for call in (s.synchronize, s.query, s.destroy, dev.synchronize):
            with code(107027):
                call()


def test_50_a_blocking_copy_during_a_capture(dev, s):
    with s.capture() as graph:
        with code(107030):
            dev.tensor([1])
        with npu.capture_mode("relaxed"):
            assert dev.tensor([1]).numpy()[0] == 1
    assert "memcpy" not in graph.to_json()


def test_51_a_pageable_copy_during_a_capture(dev, s):
    x = dev.empty(1, float)
    with s.capture():
        for stream, number in ((s, 107000), (dev.default_stream, 107041)):
            with code(number):
                stream.memcpy(x, np.ones(1))


@pytest.mark.parametrize("joins_too_early", [False, True])
def test_52_a_fork_must_be_joined_back(dev, s, joins_too_early):
    fork = dev.stream()
    with code(107025), s.capture():
        fork.wait(s)
        if joins_too_early:
            s.wait(fork)
        fork.task("work", 1)


def test_53_a_capture_cannot_wait_for_an_earlier_record(dev, s):
    event = dev.default_stream.record()
    with s.capture(), code(107024):
        s.wait(event)


def test_54_only_the_capturing_thread_ends_a_capture(s):
    capture, codes = s.capture(), []
    capture.__enter__()

    def end():
        try:
            capture.__exit__(None, None, None)
        except npu.CaptureError as error:
            codes.append(error.code)

    (thread := threading.Thread(target=end)).start()
    thread.join()
    assert codes == [107038]


def test_55_updating_a_task_group(dev, s):
    x = dev.tensor(np.ones(1, np.float32))
    with s.capture() as graph, s.task_group() as group:
        ops.mul(x, 2, out=x, stream=s)
    s.replay(graph)
    with code(507000), s.update(group):
        pass
    with s.update(group):
        ops.mul(x, 5, out=x, stream=s)
    s.replay(graph)
    s.synchronize()
    assert x.numpy()[0] == 10


def test_56_type_sizes():
    assert [DataType(name).size for name in ("int4", "float4_e2m1", "string")] == [1, 8, 0]


def test_57_58_data_buffers(dev):
    x = dev.tensor([7])
    buffer = npu.DataBuffer(x.address, 2**32 + 5)
    assert (buffer.size32, buffer.size) == (5, 2**32 + 5)
    buffer.destroy()
    with code(100000):
        buffer.destroy()
    counters = npu.current().stats.data_buffers
    assert (x.numpy()[0], counters.release_total, counters.release_succ) == (7, 2, 1)


def test_59_saturation_is_for_later_streams(dev, s):
    dev.set_saturation(True)
    x = dev.tensor(np.array([300, np.nan], np.float16))
    results = [ops.mul(x, x, stream=stream) for stream in (s, dev.stream())]
    dev.synchronize()
    np.testing.assert_array_equal([y.numpy() for y in results], [[np.inf, np.nan], [65504, 0]])
