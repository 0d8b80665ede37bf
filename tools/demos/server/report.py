"""The server's clients, and what the demo prints."""

import asyncio
import contextlib
import itertools
import statistics
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from rich.console import Console

import npuloop as npu

from ....device.dtypes import Array
from ....device.units import show_bytes, show_time
from ...views.timeline import Timeline
from ..transformer import LARGE, TINY, Config, random_weights, reference, shapes_only
from .engine import Engine
from .shard import Limits, Shard

RANKS = 2
TINY_LIMITS = Limits(batch=3, blocks=9, block_size=4)
LARGE_LIMITS = Limits(batch=8, blocks=64, block_size=128)


@dataclass
class Client:
    arrival_s: float
    prompt: list[int]
    count: int
    patience_s: float | None = None
    """After this long, the client hangs up."""
    tokens: list[int] = field(default_factory=list)
    times_ns: list[int] = field(default_factory=list)
    """When it asked, and when it got each token."""

    async def ask(self, engine: Engine) -> None:
        await asyncio.sleep(self.arrival_s)
        self.times_ns.append(npu.current().now_ns)
        with contextlib.suppress(TimeoutError), npu.annotate("request"):
            async with asyncio.timeout(self.patience_s):
                async for token in engine.generate(self.prompt, self.count):
                    self.tokens.append(token)
                    self.times_ns.append(npu.current().now_ns)


def tiny_clients() -> list[Client]:
    """Eight arrive at random, and one of them does not wait for all its tokens."""
    random = np.random.default_rng(0)
    arrivals = np.cumsum(random.exponential(0.001, 8)).tolist()
    clients = [
        Client(at, random.integers(TINY.vocabulary, size=random.integers(2, 8)).tolist(), 8)
        for at in arrivals
    ]
    clients[1].patience_s = 0.003
    return clients


async def serve(
    config: Config, weights: dict[str, Array], limits: Limits, clients: list[Client],
    frees_early: bool = False,
) -> None:  # fmt: skip
    group = npu.group(range(RANKS))
    shards = [Shard(config, weights, limits, group, rank) for rank in range(RANKS)]
    engine = Engine(shards, frees_early)
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(engine.run(), name="engine")
        await asyncio.gather(*(client.ask(engine) for client in clients))
        serving.cancel()


def show(console: Console, options: dict[str, Any]) -> npu.Trace:
    """Serve a tiny model rightly and with a bug, and then a 7B shape with no values."""
    weights, clients = random_weights(TINY), tiny_clients()
    sim = npu.Simulation(devices=RANKS, strict=True, **options)
    sim.run(serve, TINY, weights, TINY_LIMITS, clients)
    for client in clients:
        expected, _ = reference(TINY, weights, client.prompt, client.count)
        if client.tokens != expected[: len(client.tokens) if client.patience_s else None]:
            raise npu.NpuError(f"the server gave {client.tokens}, and numpy {expected}")
    hung_up = sum(len(client.tokens) < client.count for client in clients)
    console.rule(f"A tiny model on {RANKS} ranks", align="left")
    console.print(Timeline(sim.trace), "")
    console.print(
        f"{len(clients)} clients got numpy's tokens, and {hung_up} of them hung up early. "
        f"There are {len(sim.findings)} findings.\n"
    )

    console.rule("The same, but a block is freed before its offload ends", align="left")
    buggy = npu.Simulation(devices=RANKS, check="collect", **options)
    buggy.run(serve, TINY, weights, TINY_LIMITS, tiny_clients(), True)
    console.print(f"{buggy.findings[0]}\n", soft_wrap=True, markup=False)

    console.rule(f"A 7B shape on {RANKS} ranks, with no values", align="left")
    console.print(_large_run(options))
    return sim.trace


def _large_run(options: dict[str, Any]) -> str:
    clients = [Client(0.04 * number, [1] * 512, 12) for number in range(4)]
    sim = npu.Simulation(devices=RANKS, values=False, strict=True, **options)
    sim.run(serve, LARGE, shapes_only(LARGE), LARGE_LIMITS, clients)
    waits = [[b - a for a, b in itertools.pairwise(client.times_ns)] for client in clients]
    first_ns = statistics.median_low(each[0] for each in waits)
    later_ns = statistics.median_low(wait for each in waits for wait in each[1:])
    return (
        f"For {len(clients)} prompts of {len(clients[0].prompt)} tokens, the median time to first "
        f"token is {show_time(first_ns)}, and each later token takes {show_time(later_ns)}. A rank "
        f"holds {show_bytes(sim.stats.peak_memory_bytes // RANKS)}. These times are simulated, and "
        "are a device-side floor: the host pays for its launches, but for no tokenizer, scheduler "
        "or framework."
    )
