"""Data-parallel steps on eight devices: each gradient bucket is reduced while the backward pass
goes on to the next."""

import asyncio

import numpy as np

import npuloop as npu
from npuloop import ops

RANKS, STEPS, BUCKETS, BUCKET_SIZE = 8, 2, 4, 2**18
BACKWARD_US, RATE = 2000, 0.1


async def train(rank: int, world: npu.Group, overlap: bool) -> np.ndarray:
    dev = npu.get_device(rank)
    compute = dev.stream("compute")
    comm = dev.stream("comm") if overlap else compute
    weights = dev.empty((BUCKETS, BUCKET_SIZE), np.float32)
    gradients = dev.empty(weights.shape, np.float32)
    compute.fill(weights, 1)
    for _ in range(STEPS):
        for bucket in reversed(range(BUCKETS)):
            compute.task(
                "backward",
                BACKWARD_US,
                reads=[weights[bucket]],
                writes=[gradients[bucket]],
                run=lambda weight, gradient: np.multiply(weight, rank, out=gradient),
            )
            comm.wait(compute)
            world.all_reduce(gradients[bucket], stream=comm)
            await asyncio.sleep(0)  # one host serves all eight ranks, so they take turns
        compute.wait(comm)
        ops.add(weights, gradients, alpha=-RATE / RANKS, out=weights, stream=compute)
    return await compute.download(weights[:, 0])


async def main(overlap: bool) -> None:
    world = npu.group(range(RANKS))
    results = await asyncio.gather(*(train(rank, world, overlap) for rank in range(RANKS)))
    np.testing.assert_allclose(results, (1 - RATE * np.mean(range(RANKS))) ** STEPS, rtol=1e-5)


if __name__ == "__main__":
    for overlap in (False, True):
        sim = npu.Simulation(devices=RANKS)
        sim.run(main, overlap)
        reductions = sim.trace.select(kind="collective", device=0)
        hidden = reductions.overlap(sim.trace.select(name="backward", device=0))
        print(f"overlap={overlap}: {sim.now_ns / 1e6:.1f} ms, {hidden:.0%} of communication hidden")
