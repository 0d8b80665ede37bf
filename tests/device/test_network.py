"""The model of collectives, against the published times that it was fitted to."""

import csv
import statistics
from pathlib import Path

import pytest

import npuloop as npu
from npuloop.device.chip import load_chip
from npuloop.device.network import Network

TABLE = Path(__file__).parents[2] / "measurements/collectives.csv"


def simulated_us(row):
    ranks, size = int(row["ranks"]), int(row["bytes"])
    cards = [0, 8] if row["link"] == "RDMA" else range(ranks)
    chip = "910B2" if row["chip"] == "910B" else row["chip"]
    with npu.Simulation(chip, devices=max(9, ranks), values=False, check="off") as sim:
        group = npu.group(cards)
        hold = [(dev, dev.stream(), dev.notify()) for dev in group.devices for _ in range(2)]
        for _, stream, go in hold:
            stream.wait(go)
        for rank, dev in enumerate(group.devices):
            one, other = (stream for _, stream, _ in hold[2 * rank : 2 * rank + 2])
            share, whole = dev.empty(size, "int8"), dev.empty(size * ranks, "int8")
            if row["op"] == "all_reduce":
                group.all_reduce(share, stream=one)
            elif row["op"] == "all_gather":
                group.all_gather(whole, share, stream=one)
            elif row["op"] == "reduce_scatter":
                group.reduce_scatter(share, whole, stream=one)
            else:
                if rank == 0 or row["op"] == "send_and_recv":
                    group.send(share, 1 - rank, stream=one)
                if rank == 1 or row["op"] == "send_and_recv":
                    group.recv(whole[:size], 1 - rank, stream=other)
        for dev, _, go in hold:
            dev.default_stream.record(go)
    spans = sim.trace.select(kind="collective")
    return (max(s.end_ns for s in spans) - min(s.end_ns - s.cost.ns for s in spans)) / 1000


def published(chip):
    rows = csv.DictReader(TABLE.read_text().splitlines())
    return [row for row in rows if row["chip"].startswith(chip)]


def test_collectives_take_the_published_times():
    rows = published("910B")
    errors = [abs(simulated_us(row) / float(row["duration_us"]) - 1) for row in rows]
    good = [error for error, row in zip(errors, rows, strict=True) if row["use"] == "good"]
    assert (len(rows), len(good)) == (21, 16)
    assert statistics.median(errors) < 0.02
    assert max(good) < 0.08


def test_collectives_on_the_a3_are_near_the_published_times():
    rows = published("A3")
    errors = [abs(simulated_us(row) / float(row["duration_us"]) - 1) for row in rows]
    large = [error for error, row in zip(errors, rows, strict=True) if int(row["bytes"]) > 2**21]
    assert (len(rows), len(large)) == (47, 22)
    assert statistics.median(errors) < 0.18
    assert max(large) < 0.27
    assert max(errors) < 0.8


@pytest.fixture
def switched(round_chip):
    """Four cards to a server. A link moves 2 bytes a nanosecond, and a doubling takes 1 us."""
    return round_chip(link_is_switched=True, server_cards=4)


@pytest.mark.parametrize(
    ("kind", "cards", "us"),
    [
        ("all_gather", [0, 1], 1 + 20),
        ("all_gather", [0, 1, 2, 3], 2 + 3 * 10),
        ("reduce_scatter", [0, 1, 2, 3], 2 + 3 * 20),
        ("all_reduce", [0, 1, 2, 3], 2 + 3 * 20 + 3 * 10),
        ("all_to_all", [0, 1, 2, 3], 2 + 3 * 10),
        ("all_gather", range(8), 2 + 10 + 3 * 10 + 10),
        ("all_gather", [0, 4], 10 + 40),
        ("all_reduce", [0], 0),
    ],
)
def test_the_peers_of_a_card_share_its_link_to_the_switch(switched, kind, cards, us):
    assert Network(load_chip(switched), cards).collective(kind, 0, 80_000).ns == us * 1000


def test_an_uneven_exchange_through_a_switch_takes_the_time_of_its_sum(switched):
    cost = Network(load_chip(switched), range(4)).uneven_exchange(0, [99, 20_000, 0, 4000])
    assert (cost.ns, cost.copied_bytes) == (2000 + 12_000, 24_000)


@pytest.mark.parametrize(
    ("pairs", "turns"),
    [
        ([(0, 1), (2, 3)], 1),
        ([(0, 1), (1, 0)], 1),
        ([(0, 1), (1, 2)], 1),
        ([(0, 1), (0, 2)], 2),
        ([(1, 0), (2, 0)], 2),
    ],
)
def test_sends_take_turns_in_one_direction_of_a_link_to_the_switch(switched, pairs, turns):
    with npu.Simulation(switched, devices=4, values=False, check="off") as sim:
        for pair in pairs:
            group = npu.group(pair)
            sender, receiver = group.devices
            group.send(sender.empty(20_000, "int8"), 1, stream=sender.stream())
            group.recv(receiver.empty(20_000, "int8"), 0, stream=receiver.stream())
    assert max(span.end_ns for span in sim.trace.select(kind="collective")) == turns * 11_000


def test_a_link_that_many_peers_share_is_not_reported_as_slow():
    with npu.Simulation("A3", devices=16, values=False, check="off") as sim:
        group = npu.group(range(16))
        for dev in group.devices:
            group.all_reduce(dev.empty(2**28, "float32"))
    links = sim.trace.summary().links
    assert [(link.peer, link.kind) for link in links] == [(None, "HCCS")] * 16
    assert "slow link" not in str(sim.trace.explain())
