import asyncio
import contextlib
import gc
import pickle
import tracemalloc

import numpy as np
import pytest

import npuloop as npu
from npuloop import ops


async def missing_wait():
    dev = npu.get_device()
    copy, compute = dev.stream("copy"), dev.stream("compute")
    x = dev.empty(2048, np.float32)
    copy.memcpy(x, npu.pinned(np.ones(2048, np.float32)))
    ops.add(x, x, stream=compute)


def test_the_report():
    with pytest.raises(npu.CheckError) as raised:
        npu.run(missing_wait)
    write, read = (f"test_races.py:{missing_wait.__code__.co_firstlineno + n}" for n in (4, 5))
    assert str(raised.value).splitlines() == [
        "race: x[0:2048] (bytes 0-8192) is read on 'compute' "
        "with no order after its write on 'copy'",
        f"  write  memcpy  {write}  copy.memcpy(x, npu.pinned(np.ones(2048, np.float32)))",
        f"  read   add     {read}  ops.add(x, x, stream=compute)",
        f"  fix    before {read}, add compute.wait(copy.record())",
    ]
    [finding] = pickle.loads(pickle.dumps(raised.value)).findings
    assert (finding.kind, finding.severity, len(finding.sites)) == ("race", "error", 2)


def test_check_modes():
    collecting, off = npu.Simulation(check="collect"), npu.Simulation(check="off")
    for sim in (collecting, off):
        sim.run(missing_wait)
    assert (len(collecting.findings), off.findings) == (1, [])
    assert collecting.trace.spans == off.trace.spans
    with pytest.raises(npu.ArgumentError, match="raise, collect, off, found 'on'"):
        npu.Simulation(check="on")


@pytest.mark.parametrize("values", [True, False])
@pytest.mark.parametrize("first_us", [1, 1000])
@pytest.mark.parametrize("first", ["reads", "writes"])
@pytest.mark.parametrize("second", ["reads", "writes"])
def test_a_race_needs_a_write_and_no_luck(kinds, first, second, first_us, values):
    def program(dev):
        x = dev.tensor(np.zeros(4))
        dev.stream().task("first", first_us, **{first: [x]})
        dev.stream().task("second", 100, **{second: [x]})

    assert kinds(program, values=values) == ["race"] * ("writes" in (first, second))


@pytest.mark.parametrize(
    ("first", "second", "region"),
    [
        (np.s_[:, ::2], np.s_[:, 1::2], None),
        (np.s_[:2], np.s_[2:], None),
        (np.s_[::2, 3], np.s_[1::2], None),
        (np.s_[1:1], np.s_[:], None),
        (np.s_[:, 2], np.s_[3], "x[3:4, 2:3] (bytes 80-84)"),
        (np.s_[:, ::-2], np.s_[1:3, ::3], "x[1:3, 3:4] (within bytes 36-64)"),
        (np.s_[:3], np.s_[1:], "x[1:3, 0:6] (bytes 24-72)"),
    ],
)
def test_bytes_are_exact(simulate, first, second, region):
    def program(dev):
        x = dev.empty((4, 6), np.float32)
        dev.stream().fill(x[first], 1)
        dev.stream().fill(x[second], 2)

    found = [str(f).partition(" is ")[0] for f in simulate(program).findings]
    assert found == [f"race: {region}"] * bool(region)


async def through_a_third(a, b):
    third = a.device.stream()
    third.wait(a)
    b.wait(third)


async def polled(a, b):
    while not a.query():
        await asyncio.sleep(1e-6)


async def called_back(a, b):
    reached = asyncio.Event()
    a.callback(reached.set)
    await reached.wait()


async def timed_out(a, b):
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(a, 1e-6)
    await asyncio.sleep(1)


ORDERS = {
    "event": lambda a, b: b.wait(a.record()),
    "stream wait": lambda a, b: b.wait(a),
    "await stream": lambda a, b: a,
    "await event": lambda a, b: a.record(),
    "await device": lambda a, b: a.device,
    "synchronize": lambda a, b: a.synchronize(),
    "download": lambda a, b: a.download(a.device.tensor([1])),
    "destroy": lambda a, b: a.destroy(),
    "third stream": through_a_third,
    "query": polled,
    "callback": called_back,
}
ORDERS_NOTHING = {
    "sleep": lambda a, b: asyncio.sleep(1),
    "timeout": timed_out,
    "false query": lambda a, b: a.query() or asyncio.sleep(1),
    "the wrong way round": lambda a, b: a.wait(b),
    "another stream": lambda a, b: a.device.default_stream,
}


@pytest.mark.parametrize("way", ORDERS | ORDERS_NOTHING)
def test_what_orders_and_what_does_not(kinds, way):
    async def program(dev):
        a, b, x = dev.stream(), dev.stream(), dev.empty(4, np.int8)
        a.task("write", 50, writes=[x])
        if step := (ORDERS | ORDERS_NOTHING)[way](a, b):
            await step
        b.task("read", 1, reads=[x])

    assert kinds(program) == ["race"] * (way in ORDERS_NOTHING)


def test_a_record_or_an_await_covers_only_what_was_queued_before_it(kinds):
    async def program(dev):
        a, b, x = dev.stream(), dev.stream(), dev.empty(4, np.int8)
        a.task("earlier", 10)
        waiting = asyncio.ensure_future(a)
        await asyncio.sleep(1e-6)
        b.wait(a)
        a.fill(x, 1)
        await waiting
        b.fill(x, 2)

    assert kinds(program) == ["race"]


def test_a_stream_that_takes_a_destroyed_ones_place_inherits_no_order(kinds):
    def program(dev):
        x, old, other = dev.empty(4, np.int8), dev.stream(), dev.stream()
        other.task("slow", 50, writes=[x])
        old.task("work", 1)
        old.destroy()
        dev.stream().fill(x, 1)

    assert kinds(program) == ["race"]


def test_a_loop_gives_one_finding_with_a_count_and_both_fixes(simulate):
    def program(dev):
        a, b, x = dev.stream("a"), dev.stream("b"), dev.empty(4, np.int8)
        for _ in range(50):
            a.task("write", 10, writes=[x])
            npu.host_work(20)
            b.task("read", 10, reads=[x])
            npu.host_work(20)

    [finding] = simulate(program).findings
    assert (finding.count, "(99 times)" in str(finding)) == (99, True)
    assert "b.wait(a.record())" in finding.fix
    assert "a.wait(b.record())" in finding.fix


def test_findings_travel_with_the_programs_own_exception():
    async def main():
        await missing_wait()
        raise KeyError("mine")

    with pytest.raises(KeyError, match="race: x") as raised:
        npu.run(main)
    assert [finding.kind for finding in raised.value.findings] == ["race"]


@pytest.mark.parametrize(
    ("steps", "headline"),
    [
        ("use free", "is freed with no order after its write on 's'"),
        ("use sleep free", "is freed with no order after its write on 's'"),
        ("free use", "is written on 's' after it was freed"),
        ("free free", "x is freed twice"),
        ("use sync free", None),
    ],
)
def test_use_after_free(simulate, steps, headline):
    def program(dev):
        s, x = dev.stream("s"), dev.empty(4, np.int8, "x")
        actions = {
            "use": lambda: s.task("use", 10, writes=[x]),
            "free": lambda: x.free(),
            "sleep": lambda: npu.host_work(99),
            "sync": s.synchronize,
        }
        for step in steps.split():
            actions[step]()

    found = [(f.kind, headline in str(f), len(f.sites)) for f in simulate(program).findings]
    assert found == [("use-after-free", True, 2)] * bool(headline)


@pytest.mark.parametrize(
    ("writes", "read", "region"),
    [
        ([], np.s_[:], "x[0:4, 0:6] (bytes 0-24)"),
        ([np.s_[:3]], np.s_[:], "x[3:4, 0:6] (bytes 18-24)"),
        ([np.s_[:, :5]], np.s_[1:3], "x[1:3, 5:6] (within bytes 11-18)"),
        ([np.s_[:, ::2], np.s_[:, 1::2]], np.s_[:], None),
        ([np.s_[0], np.s_[:, 0], np.s_[1:, 1]], np.s_[:, :2], None),
    ],
)
def test_reads_of_what_was_never_written(simulate, writes, read, region):
    def program(dev):
        x = dev.empty((4, 6), np.int8)
        for part in writes:
            dev.default_stream.fill(x[part], 1)
        dev.default_stream.task("read", 1, reads=[x[read]])

    found = [str(f).partition(" is ")[0] for f in simulate(program).findings]
    assert found == [f"uninitialized: {region}"] * bool(region)


def test_history_that_a_queued_task_still_needs_survives_pruning(kinds):
    async def program(dev):
        a, late, x = dev.stream(), dev.stream(), dev.empty((500, 3), np.int8)
        late.task("long", 10_000)
        late.fill(x[0], 1)
        for row in x:
            a.fill(row, 2)
            await a

    assert kinds(program) == ["race"]


@pytest.mark.parametrize("late_write", [False, True])
def test_reading_a_growing_prefix_misses_nothing(kinds, late_write):
    def program(dev):
        a, b, x = dev.stream(), dev.stream(), dev.empty((300, 3), np.int8)
        for row in range(300):
            a.task("write", 1, writes=[x[row]])
            b.wait(a)
            if late_write and row == 200:
                a.wait(b)
                a.task("again", 1, writes=[x[7]])
            b.task("read", 9, reads=[x[: row + 1]])

    assert kinds(program) == ["race"] * late_write


@pytest.mark.slow
def test_memory_is_flat_in_a_steady_loop_without_a_trace(simulate):
    used = []

    async def program(dev):
        a, b, h = dev.stream(), dev.stream(), npu.pinned(np.ones(8, np.float32))
        table, view = dev.empty((4000, 8), np.float32), h.numpy()
        for step in range(2001):
            view[:] = step
            a.memcpy(table[step], h)
            b.wait(a)
            async with asyncio.timeout(60):
                await b.download(ops.add(table[step], 1, stream=b))
            if step in (900, 2000):
                gc.collect()
                used.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        assert simulate(program, trace=False).findings == []
    finally:
        tracemalloc.stop()
    assert used[1] - used[0] < 60_000  # one small object a step would be more


@pytest.mark.parametrize("waits", [False, True])
def test_a_stream_that_had_a_result_to_itself_still_races_with_the_next(simulate, lines, waits):
    def program(dev):
        first, second = dev.stream(), dev.stream()
        rows = ops.exp(dev.tensor(np.ones((300, 8), np.float32)), stream=first)
        first.synchronize()
        for row in range(300):
            first.task("own", 1, reads=[rows[row]])
        npu.host_work(1000)
        if waits:
            second.wait(first)
        second.fill(rows[3], 0)

    found = [lines(finding) for finding in simulate(program).findings]
    race = ['first.task("own", 1, reads=[rows[row]])', "second.fill(rows[3], 0)"]
    assert found == [race] * (not waits)
