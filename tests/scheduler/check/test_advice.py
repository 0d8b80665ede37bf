import asyncio

import anyio
import numpy as np
import pytest

import npuloop as npu


async def pageable():
    dev = npu.get_device()
    dev.default_stream.memcpy(dev.empty(4, int), np.arange(4))


def test_advice_fails_only_when_strict_and_not_allowed():
    async def allowed():
        with npu.allow("pageable-copy"):
            await pageable()

    npu.run(pageable, strict="leak")
    npu.run(allowed, strict=True)
    for strict in (True, "pageable-copy", ["leak", "pageable-copy"]):
        with pytest.raises(npu.CheckError, match="pageable-copy: a copy of 32 B") as raised:
            npu.run(pageable, strict=strict)
        assert raised.value.findings[0].severity == "advice"
    with pytest.raises(npu.ArgumentError, match="found 'pageable'"):
        npu.Simulation(strict="pageable")


def test_a_scope_covers_what_was_queued_in_it_and_no_other_task(kinds):
    async def program(dev):
        x = dev.empty(4, np.int8)
        other = asyncio.create_task(pageable())
        with npu.allow("race", "pageable-copy"):
            dev.stream().task("write", 50, writes=[x])
            await other
        dev.stream().task("write", 50, writes=[x])

    assert kinds(program) == ["pageable-copy"]


def test_blocking_is_advice_only_on_a_loop(kinds):
    def blocking(dev, us=5000):
        dev.default_stream.task("work", us)
        dev.synchronize()

    async def long(dev):
        blocking(dev)

    async def short(dev):
        blocking(dev, 200)
        dev.tensor(np.ones(2**24, np.int8))  # set-up, with no one to delay

    assert [kinds(program) for program in (blocking, long, short)] == [[], ["blocking-call"], []]


@pytest.mark.parametrize("wait", [lambda s, e: s.wait(e), lambda s, e: e.synchronize()])
def test_a_wait_on_an_event_that_was_never_recorded(kinds, wait):
    assert kinds(lambda dev: wait(dev.stream(), dev.event())) == ["unrecorded-wait"]


@pytest.mark.parametrize(
    ("second_reads", "found"),
    [([], ["broad-wait"]), (["y"], []), (["x", "y"], [])],
)
def test_a_wait_is_broad_only_if_narrowing_it_would_gain(kinds, second_reads, found):
    def program(dev):
        a, b = dev.stream(), dev.stream()
        tensors = {name: dev.empty(4, np.int8) for name in "xy"}
        a.task("quick", 10, writes=[tensors["x"]])
        a.task("slow", 5000, writes=[tensors["y"]])
        b.wait(a)
        b.task("first", 20, reads=[tensors["x"]])
        b.task("second", 20, reads=[tensors[name] for name in second_reads])

    assert kinds(program) == found


@pytest.mark.parametrize("why", ["pacing", "cores"])
def test_waits_that_are_deliberate_or_free_are_silent(kinds, why):
    def program(dev):
        a, b, x = dev.stream(), dev.stream(), dev.empty(4, np.int8)
        a.task("quick", 10, writes=[x])
        a.task("slow", 5000, cores=4)
        b.wait(a)
        b.task("next", 900, **({"reads": [x], "cores": 4} if why == "cores" else {}))

    assert kinds(program) == []


def test_only_what_outlives_the_program_is_a_leak(lines):
    kept = []

    async def main():
        dev = npu.get_device()
        kept.append(dev.empty(4, np.int8, "kept"))
        npu.DataBuffer(0, 0)
        npu.DataBuffer(0, 0).destroy()
        cycle = [dev.empty(4, np.int8)]
        cycle.append(cycle)
        kept.append(freed := dev.empty(4, np.int8))
        freed.free()
        with npu.allow("leak"):
            kept.append(npu.pinned([1]))
        return {"result": [dev.empty(4, np.int8)[1:], npu.pinned([1]).numpy()]}

    sim = npu.Simulation()
    sim.run(main)
    assert [(finding.kind, *lines(finding)) for finding in sim.findings] == [
        ("leak", 'kept.append(dev.empty(4, np.int8, "kept"))'),
        ("leak", "npu.DataBuffer(0, 0)"),
    ]


def few_timers(monkeypatch, count):
    monkeypatch.setattr("npuloop.scheduler.host.heartbeats._DEADLOCK_TIMERS", count)
    monkeypatch.setattr("npuloop.scheduler.host.heartbeats._TIMERS_IN_A_ROUND", count // 5)


@pytest.mark.parametrize("heartbeat", [False, True])
@pytest.mark.parametrize("lock", [asyncio.Lock, anyio.Lock])
def test_a_deadlock_says_who_waits_for_whom(simulate, monkeypatch, lock, heartbeat):
    few_timers(monkeypatch, 200)

    async def take(first, second):
        async with first:
            await asyncio.sleep(1)
            await second.acquire()

    async def beat():
        while heartbeat:
            await asyncio.sleep(0.1)

    async def program(dev):
        a, b, beating = lock(), lock(), asyncio.create_task(beat())
        left = asyncio.create_task(take(a, b), name="left")
        right = asyncio.create_task(take(b, a), name="right")
        await asyncio.gather(left, right)
        await beating

    with pytest.raises(npu.DeadlockError) as raised:
        simulate(program)
    report = " ".join(str(raised.value).split())
    assert "waits for 'left' and 'right' test_advice.py" in report
    assert (
        f"task 'left' waits {'on Lock.acquire (second)' if lock is asyncio.Lock else 'for'}"
        in report
    )
    assert report.count("await second.acquire()") == 2


@pytest.mark.parametrize("beat_s", [0, 1])
def test_a_heartbeat_in_the_same_group_hides_no_deadlock(simulate, monkeypatch, beat_s):
    few_timers(monkeypatch, 5000)

    async def beat():
        while True:
            await asyncio.sleep(beat_s)

    async def program(dev):
        async with asyncio.TaskGroup() as group:
            group.create_task(beat())
            group.create_task(asyncio.Event().wait())

    with pytest.raises(npu.DeadlockError, match="only heartbeats"):
        simulate(program)


@pytest.mark.parametrize("awaited", [True, False])
def test_a_long_quiet_stretch_is_no_deadlock(simulate, monkeypatch, awaited):
    few_timers(monkeypatch, 50)

    async def beat():
        for _ in range(500):
            await asyncio.sleep(1)

    async def program(dev):
        beating = asyncio.create_task(beat())
        await (beating if awaited else asyncio.sleep(500))

    assert simulate(program).now_ns == 500 * 10**9
