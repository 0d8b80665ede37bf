"""Times are worked out by hand from round.toml: a link moves 2 bytes a ns, or 1 if it reduces.

A copy starts in 1 us, and a collective in 1 us for each doubling of its ranks.
"""

import contextlib

import numpy as np
import pytest

import npuloop as npu

RANKS = 4
DATA = np.arange(RANKS * 1000, dtype=np.float32).reshape(RANKS, 1000)


@pytest.fixture
def devs(round_chip):
    with npu.Simulation(round_chip(), devices=RANKS):
        yield [npu.get_device(index) for index in range(RANKS)]


def settle(devs):
    start = npu.current().now_ns
    for dev in devs:
        dev.synchronize()
    return (npu.current().now_ns - start) / 1000


def test_peer_copies_share_a_link_only_with_the_same_peer(devs):
    x = devs[0].tensor(DATA[0])
    copies = [devs[peer].empty(1000, np.float32) for peer in (1, 1, 2)]
    for copy in copies:
        devs[0].stream().memcpy(copy, x)
    assert settle(devs) == 2 * (1 + 2)
    assert all(np.array_equal(copy.numpy(), DATA[0]) for copy in copies)
    with pytest.raises(npu.ArgumentError, match="an end on device 3"):
        devs[3].default_stream.memcpy(copies[0], x)


@pytest.mark.parametrize("notified", [True, False])
def test_a_notify_orders_two_devices(simulate, times, notified):
    def program(dev):
        peer = npu.get_device(1)
        x, arrived = peer.empty(1000, np.float32), peer.notify()
        dev.default_stream.memcpy(x, dev.tensor(DATA[0]))
        if notified:
            peer.default_stream.wait(arrived)
            dev.default_stream.record(arrived)
        peer.default_stream.task("use", 10, reads=[x])

    sim = simulate(program, devices=2)
    assert [finding.kind for finding in sim.findings] == ([] if notified else ["race"])
    assert times(sim, name="use")[0][0] == pytest.approx(1.4 + notified * 3.5)


@pytest.mark.parametrize(
    ("call", "size", "expected", "us"),
    [
        (lambda g, out, x: g.all_reduce(x), 0, lambda r: DATA.sum(0), 2 + 1 + 0.5),
        (lambda g, out, x: g.all_reduce(x, "avg"), 0, lambda r: DATA.mean(0), 3.5),
        (lambda g, out, x: g.all_reduce(x, "max"), 0, lambda r: DATA[-1], 3.5),
        (lambda g, out, x: g.reduce(x, 1, "min"), 0, lambda r: DATA[0 if r == 1 else r], 3.5),
        (
            lambda g, out, x: g.all_to_all(out, x),
            1000,
            lambda r: DATA[:, 250 * r :][:, :250].ravel(),
            2 + 0.5,
        ),
        (lambda g, out, x: g.barrier(x.device.default_stream), 0, lambda r: DATA[r], 2),
        (lambda g, out, x: g.broadcast(x, root=2), 0, lambda r: DATA[2], 2 + 2 * 0.5),
        (lambda g, out, x: g.all_gather(out, x), 4000, lambda r: DATA.ravel(), 2 + 2),
        (
            lambda g, out, x: g.reduce_scatter(out, x),
            250,
            lambda r: DATA.sum(0)[250 * r :][:250],
            2 + 1,
        ),
    ],
)
def test_values_and_times(devs, call, size, expected, us):
    group, inputs = npu.group(devs), [dev.tensor(row) for dev, row in zip(devs, DATA, strict=True)]
    outputs = [dev.empty(size, np.float32) for dev in devs] if size else inputs
    for out, x in zip(outputs, inputs, strict=True):
        call(group, out, x)
    assert settle(devs) == us
    for rank, out in enumerate(outputs):
        assert np.array_equal(out.numpy(), expected(rank))


def test_send_and_recv_pair_up_in_order(devs):
    group, x, y = npu.group(devs), devs[3].tensor(DATA), devs[1].empty((2, 1000), np.float32)
    for row in range(2):
        group.recv(y[row], src=3)
    for row in (2, 0):
        group.send(x[row], dst=1)
    assert settle(devs) == 2 * 3
    assert np.array_equal(y.numpy(), DATA[[2, 0]])


@pytest.mark.parametrize("values", [True, False])
@pytest.mark.parametrize("waits", [True, False])
def test_a_collective_waits_for_the_slowest_rank_and_is_checked(simulate, times, values, waits):
    def program(dev):
        group = npu.group([0, 1])
        for rank in range(2):
            dev = npu.get_device(rank)
            x, comm = dev.empty(1000, np.float32), dev.stream()
            dev.default_stream.task("backward", 100 * rank, writes=[x])
            if waits or not rank:
                comm.wait(dev.default_stream)
            with comm.capture() as graph:
                group.all_reduce(x, stream=comm)
            comm.replay(graph)

    sim = simulate(program, devices=2, values=values)
    assert [finding.kind for finding in sim.findings] == ([] if waits else ["race"])
    assert {end for _, end in times(sim, kind="collective")} == {100 * waits + 1 + 2 + 1}


@pytest.mark.parametrize(
    ("second", "terms"),
    [
        (lambda g, dev: g.all_reduce(dev.tensor(DATA[0, :5])), r"all_reduce sum of float32\[5\]"),
        (lambda g, dev: g.all_reduce(dev.tensor(DATA[0].astype(int))), "all_reduce sum of int64"),
        (lambda g, dev: g.broadcast(dev.tensor(DATA[0])), "broadcast from 0"),
    ],
)
def test_ranks_that_disagree_get_a_report(devs, second, terms):
    group, x = npu.group(devs[:2]), devs[0].tensor(DATA[0])
    group.all_reduce(x)
    report = rf"(?s)disagree on collective 1.*rank 0 .*group.all_reduce\(x\).*rank 1  {terms}"
    with pytest.raises(npu.ArgumentError, match=report):
        second(group, devs[1])
    group.all_reduce(devs[1].tensor(DATA[1]))
    settle(devs)
    assert np.array_equal(x.numpy(), DATA[:2].sum(0))


def test_bad_calls(devs):
    group, x = npu.group(devs[:2]), devs[0].empty(4, np.float32)
    for call, message in [
        (lambda: npu.group([devs[0], devs[0]]), "different devices"),
        (lambda: group.all_reduce(x, "mean"), "found 'mean'"),
        (lambda: group.all_reduce(x, stream=devs[2].default_stream), r"one of devices \[0, 1\]"),
        (lambda: group.all_reduce(x, stream=devs[1].default_stream), "a tensor on device 1"),
        (lambda: group.all_gather(x, x), "2 times the elements"),
        (lambda: group.send(x, 0), "names itself"),
        (lambda: group.all_reduce(devs[0].empty(4, int), "avg"), "expected floats"),
        (lambda: group.all_to_all(x[:3], x[:3]), "2 equal shares"),
        (lambda: group.barrier(), "barrier stream: expected Stream"),
        (lambda: group.broadcast(x, root=2), "0 to 1, found 2"),
    ]:
        with pytest.raises(npu.ArgumentError, match=message):
            call()


@pytest.mark.parametrize("fate", ["was aborted", "failed"])
def test_a_rank_that_drops_out_fails_the_others_and_nothing_is_written(devs, fate):
    group, tensors = npu.group(devs[:2]), [dev.tensor([1.0]) for dev in devs[:2]]
    if fate == "failed":
        npu.current().faults.fail("all_reduce")
    group.all_reduce(tensors[0])
    npu.host_work(5)
    if fate == "was aborted":
        devs[0].default_stream.abort()
    group.all_reduce(tensors[1])
    with pytest.raises(npu.TaskError, match=f"rank 0 {fate}"):
        devs[1].synchronize()
    with contextlib.suppress(npu.TaskError):
        devs[0].synchronize()
    assert [tensor.numpy()[0] for tensor in tensors] == [1, 1]


def test_a_slow_rank_slows_them_all(devs):
    npu.current().faults.slow("all_reduce", 10)
    group, tensors = npu.group(devs[:2]), [dev.tensor(DATA[0]) for dev in devs[:2]]
    for tensor in tensors:
        group.all_reduce(tensor)
    assert settle(devs[1:]) == 10 * (1 + 2 + 1)


@pytest.mark.parametrize(("second", "us"), [([0, 1], 2 * 4), ([0, 2], 4)])
def test_collectives_share_a_link_only_if_both_use_it(devs, second, us):
    work = [
        (group, dev.tensor(DATA[0]), dev.stream())
        for group in (npu.group([0, 1]), npu.group(second))
        for dev in group.devices
    ]
    for group, x, stream in work:
        group.all_reduce(x, stream=stream)
    assert settle(devs) == us


@pytest.mark.parametrize(
    ("elements", "us"),
    [
        (1000, 1 + 10 + 4 + 4),  # Each card moves a half over HCCS, and a quarter over RoCE.
        (10_000, 1 + 10 + 40 + 40 / 2),  # The two levels now overlap.
    ],
)
def test_servers_are_joined_by_roce(simulate, times, elements, us):
    def program(dev):
        group = npu.group(range(4))
        for each in group.devices:
            each.default_stream.fill(x := each.empty(elements, np.float32), 0)
            group.all_gather(each.empty(4 * elements, np.float32), x)

    sim = simulate(program, {"server_cards": 2}, devices=4)
    assert [end - start for start, end in times(sim, kind="collective")] == [pytest.approx(us)] * 4


def test_a_barrier_needs_no_stream_under_run_ranks(round_chip):
    async def main(rank, groups):
        groups.append(npu.group([0, 1]))
        stream = npu.get_device(rank).default_stream
        stream.task("work", 100 * rank)
        groups[0].barrier()
        await stream
        return npu.current().now_ns

    assert npu.Simulation(round_chip(), devices=2).run_ranks(main, []) == [101_000] * 2


def test_the_number_of_devices_has_the_limit_that_the_manual_gives():
    npu.Simulation(devices=128)
    with pytest.raises(npu.ArgumentError, match="expected 1 to 128, found 129"):
        npu.Simulation(devices=129)
