import asyncio

import pytest

import npuloop as npu
from npuloop import testing


@pytest.fixture
def trace(simulate):
    async def program(dev):
        a, b = dev.stream("a"), dev.stream("b")
        a.task("first", 10)
        a.task("second", 30)
        b.task("beside", 20)
        for _ in range(3):
            npu.host_work(4)
            npu.host_work(1)
            await asyncio.sleep(0)

    return simulate(program).trace


def test_each_holds_at_its_bound(trace):
    first, second, beside = (trace.select(name=name) for name in ("first", "second", "beside"))
    testing.assert_overlap(beside, second, at_least=0.5)
    testing.assert_no_overlap(first, second)
    testing.assert_order(first, second)
    testing.assert_duration(trace, at_most_us=40, at_least_us=40)
    testing.assert_loop_stall(trace, at_most_us=5)


FAILURES = {
    "at least 51%, found 50.0%": lambda t, s: testing.assert_overlap(
        s("beside"), s("second"), 0.51
    ),
    "no overlap, found 10 us, from 10 us": lambda t, s: testing.assert_no_overlap(
        s("beside"), s("second")
    ),
    "it ends 10 us after": lambda t, s: testing.assert_order(s("beside"), s("second")),
    "at most 39 us, found 40 us": lambda t, s: testing.assert_duration(t, 39),
    "at least 31 us, found 30 us": lambda t, s: testing.assert_duration(s("second"), 99, 31),
    "held it for 5 us, 4 us of that in host_work": lambda t, s: testing.assert_loop_stall(t, 4.9),
    "holds no work": lambda t, s: testing.assert_no_overlap(s("misspelt"), s("first")),
}


@pytest.mark.parametrize("message", FAILURES)
def test_each_fails_past_it_and_shows_the_timeline(trace, message):
    with pytest.raises(AssertionError, match=f"(?s){message}.*40 us of simulated time.*█second█"):
        FAILURES[message](trace, lambda name: trace.select(name=name))
