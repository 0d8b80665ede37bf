"""The model of collectives, against the published times that it was fitted to."""

import csv
import statistics
from pathlib import Path

import npuloop as npu

TABLE = Path(__file__).parents[2] / "measurements/collectives.csv"


def simulated_us(row):
    ranks, size = int(row["ranks"]), int(row["bytes"])
    cards = [0, 8] if row["link"] == "RDMA" else range(ranks)
    chip = "910B2" if row["chip"] == "910B" else row["chip"]
    with npu.Simulation(chip, devices=9, values=False, check="off") as sim:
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


def test_collectives_take_the_published_times():
    rows = list(csv.DictReader(TABLE.read_text().splitlines()))
    errors = [abs(simulated_us(row) / float(row["duration_us"]) - 1) for row in rows]
    good = [error for error, row in zip(errors, rows, strict=True) if row["use"] == "good"]
    assert (len(rows), len(good)) == (21, 16)
    assert statistics.median(errors) < 0.02
    assert max(good) < 0.08
