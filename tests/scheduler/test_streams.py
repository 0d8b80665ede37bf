"""Times are worked out by hand from round.toml."""

import asyncio
import math
import sys

import numpy as np
import pytest

import npuloop as npu
from npuloop import ops


def test_a_stream_keeps_order_and_streams_overlap(simulate, times):
    def program(dev):
        a = dev.stream("a")
        a.task("first", 10)
        a.task("second", 2.5)
        dev.default_stream.task("other", 4)

    sim = simulate(program)
    assert times(sim, stream="a") == [(0, 10), (10, 12.5)]
    assert times(sim, stream="default") == [(0, 4)]


def test_a_wait_binds_to_the_latest_record_before_it(simulate, times):
    def program(dev):
        a, b, event = dev.stream(), dev.stream(), dev.event()
        a.task("produce", 10)
        a.record(event)
        b.wait(event)
        a.task("more", 90)
        a.record(event)
        b.task("early", 1)
        b.wait(a)
        b.task("late", 1)

    sim = simulate(program)
    assert times(sim, name="early") + times(sim, name="late") == [(10, 11), (100, 101)]


def test_elapsed_time(dev):
    stream, never = dev.stream(), dev.event()
    start = stream.record()
    stream.task("work", 12.345)
    end = stream.record()
    for event, code in ((never, 507000), (end, 107006)):
        with pytest.raises(npu.NpuError, match="the end event") as raised:
            start.elapsed_ns(event)
        assert raised.value.code == code
    end.synchronize()
    assert (start.elapsed_ns(end), end.elapsed_ns(start)) == (12_345, -12_345)


def test_polling_takes_host_time(simulate):
    def program(dev):
        dev.default_stream.task("work", 1)
        assert [dev.default_stream.query() for _ in range(10)] == [False] * 9 + [True]
        assert dev.event().query()

    assert simulate(program).now_ns == 1100


def test_a_launch_bound_program_leaves_gaps(simulate, times):
    def program(dev):
        for _ in range(3):
            dev.default_stream.task("tiny", 1)

    sim = simulate(program, {"launch_call_ns": 5000})
    assert times(sim, name="tiny") == [(5, 6), (10, 11), (15, 16)]
    assert {span.cause for span in sim.trace.select(name="tiny")} == {"host"}


@pytest.mark.parametrize("blocking", [False, True])
def test_the_host_hears_of_the_end_later(simulate, blocking):
    async def program(dev):
        dev.default_stream.task("work", 20)
        for _ in range(2):
            dev.synchronize() if blocking else await dev

    assert simulate(program, {"wake_ns": 7000, "sync_call_ns": 3000}).now_ns == 30_000


def test_a_full_queue_blocks_the_host(simulate):
    def program(dev):
        queued = []
        for _ in range(5):
            dev.default_stream.task("work", 10)
            queued.append(npu.current().now_ns)
        assert queued == [0, 0, 0, 10_000, 20_000]

    simulate(program, {"queue_depth": 3})


@pytest.mark.parametrize(("cores", "second"), [(4, (10, 20)), (3, (10, 20)), (2, (0, 10))])
def test_kernels_compete_for_cores(simulate, times, cores, second):
    def program(dev):
        dev.stream().task("first", 10, cores=cores)
        dev.stream().task("second", 10, cores=cores)

    assert times(simulate(program), name="second") == [second]


def test_priority_orders_ready_tasks_but_interrupts_none(simulate):
    def program(dev):
        low, lower, high = dev.stream(priority=3), dev.stream(priority=9), dev.stream(priority=-1)
        assert (lower.priority, high.priority) == (7, 0)
        lower.task("running", 10, cores=4)
        npu.host_work(1)
        low.task("low", 10, cores=4)
        high.task("high 1", 10, cores=4)
        high.task("high 2", 10, cores=4)

    kernels = simulate(program).trace.select(kind="kernel")
    assert [span.name for span in kernels] == ["running", "high 1", "high 2", "low"]
    assert (kernels[-1].cause, kernels[-1].after) == ("cores", (kernels[-2].id,))


def test_a_task_behind_an_instant_one_does_not_overtake(simulate):
    def program(dev):
        first, second = dev.stream(), dev.stream()
        dev.stream().task("running", 10, cores=4)
        first.task("instant", 0, cores=4)
        second.wait(first)
        second.task("earlier", 10, cores=4)
        first.task("later", 10, cores=4)

    kernels = simulate(program).trace.select(kind="kernel")
    assert [span.name for span in kernels] == ["running", "instant", "earlier", "later"]


def test_cube_and_vector_kernels_and_a_copy_all_overlap(simulate):
    def program(dev):
        a, h = dev.tensor(np.ones((256, 256), np.float32)), npu.pinned(np.ones(9000, np.int8))
        dev.stream().task("vector", 50, cores=4)
        ops.matmul(a, a, stream=dev.stream())
        dev.stream("copy").memcpy(dev.empty(9000, np.int8), h)

    trace = simulate(program).trace
    assert (
        len({span.start_ns for span in (*trace.select(kind="kernel"), *trace.select("copy"))}) == 1
    )


def test_a_callback_runs_in_stream_order_and_may_wake_the_loop(simulate):
    async def program(dev):
        reached = asyncio.Event()
        dev.default_stream.task("before", 15)
        dev.default_stream.callback(reached.set)
        dev.default_stream.task("after", 100)
        await reached.wait()
        assert npu.current().now_ns == 15_000

    simulate(program)


def test_run_gets_the_arrays_when_the_task_ends(dev):
    x, y = dev.tensor(np.arange(4)), dev.tensor(np.zeros(4, int))
    dev.default_stream.task("twice", 500, [x], [y], lambda x, y: np.multiply(x, 2, out=y))
    dev.synchronize()
    assert y.numpy().tolist() == [0, 2, 4, 6]


def test_a_failure_surfaces_once_at_the_next_wait(dev):
    stream = dev.stream("s")
    stream.task("divide", 1, run=lambda: 1 / 0)
    with pytest.raises(npu.TaskError, match=r"(?s)'divide' failed on 's'.*stream.task\(") as raised:
        stream.synchronize()
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    stream.synchronize()


def test_a_stream_survives_whatever_a_callback_raises(dev):
    dev.default_stream.callback(sys.exit)
    with pytest.raises(npu.TaskError, match="SystemExit"):
        dev.synchronize()
    dev.default_stream.task("next", 3)
    dev.synchronize()
    assert npu.current().now_ns == 3000


def test_a_failure_that_no_wait_saw_ends_the_run(simulate):
    with pytest.raises(npu.TaskError, match="must not call the runtime"):
        simulate(lambda dev: dev.default_stream.callback(dev.synchronize))


def test_destroying_a_stream_waits_and_makes_room(simulate):
    def program(dev):
        stream = dev.stream("s")
        with pytest.raises(npu.NpuError, match="all its 2 streams") as raised:
            dev.stream()
        assert raised.value.code == 207008
        stream.task("work", 8)
        stream.destroy()
        assert npu.current().now_ns == 8000
        with pytest.raises(npu.ArgumentError, match="'s' has been destroyed"):
            stream.task("more", 1)
        dev.stream()

    counters = simulate(program, {"max_streams": 2}).stats.streams
    assert (counters.apply_total, counters.apply_succ, counters.release_succ) == (3, 2, 1)


BAD_CALLS = {
    "found -1": lambda s, t: s.task("t", -1),
    "found nan": lambda s, t: s.task("t", math.nan),
    "found inf": lambda s, t: npu.host_work(math.inf),
    "found '3'": lambda s, t: s.task("t", "3"),
    "name: expected str": lambda s, t: s.task(3, 3),
    "0 to 48, found 49": lambda s, t: s.task("t", 1, cores=49),
    "expected a Tensor, found ndarray": lambda s, t: s.task("t", 1, reads=[np.ones(2)]),
    "found ndarray; upload": lambda s, t: s.task("t", 1, writes=np.ones(3)),
    "axes: expected 0 to 32": lambda s, t: s.device.empty((1,) * 70, np.int8),
    "not async": lambda s, t: s.callback(asyncio.sleep),
    "expected Event, found Tensor": lambda s, t: s.wait(t),
    "0 or more, found -2": lambda s, t: s.device.empty((3, -2), np.int8),
    "whole number, found 1.5": lambda s, t: s.device.empty(1.5, np.int8),
    "index from 0 to 0, found -1": lambda s, t: npu.get_device(-1),
    "that int8 can hold, found 300": lambda s, t: s.fill(t, 300),
    "that int8 can hold, found 0.5": lambda s, t: s.fill(t, 0.5),
    "found a part of one": lambda s, t: t[1:].free(),
    "is in device memory": lambda s, t: np.asarray(t),
    "cannot be destroyed": lambda s, t: s.destroy(),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_raises_at_the_call_and_changes_nothing(message):
    with npu.Simulation() as sim:
        stream = npu.get_device().default_stream
        tensor = stream.device.empty(4, np.int8)
        before = sim.now_ns
        with pytest.raises(npu.ArgumentError, match=message):
            BAD_CALLS[message](stream, tensor)
        assert sim.now_ns == before
        stream.fill(tensor, 3)
        stream.synchronize()
        assert tensor.numpy().tolist() == [3] * 4
