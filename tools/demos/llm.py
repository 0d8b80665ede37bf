"""A small transformer that decodes with a KV cache: eagerly, as a graph, and as a fused graph."""

import contextlib
from typing import Any

import numpy as np
from rich.console import Console

import npuloop as npu
from npuloop import ops
from npuloop.kernels import optimize

from ...device.dtypes import Array
from ...device.units import show_bytes, show_time
from ...scheduler.trace.trace import with_spans
from ..views.terminal import table
from ..views.timeline import Timeline
from .transformer import LARGE, TINY, Config, random_weights, reference, shapes_only

PROMPT = 7  # the first token
STEPS = 12


class Model:
    """The weights, the KV cache and the working buffers of a transformer on the device."""

    def __init__(self, config: Config, weights: dict[str, Array]) -> None:
        self.config = config
        dev = npu.get_device()
        self.stream = dev.stream("decode")
        self.weights = {name: dev.tensor(array, name) for name, array in weights.items()}
        self.token, self.position = (dev.tensor(np.array([n])) for n in (PROMPT, 0))
        head = config.heads, config.width // config.heads
        self.cache = dev.empty((config.layers, 2, 1, config.context, *head), config.dtype, "cache")
        self.stream.fill(self.cache, 0)
        self.qkv = dev.empty((3, 1, 1, *head), config.dtype, "qkv")
        self.attended = dev.empty((1, 1, *head), config.dtype, "attended")
        self.logits = dev.empty((1, config.vocabulary), config.dtype, "logits")
        self.groups: list[Any] = []
        """Each layer's attention in the captured graph, as a task group that can be updated."""

    def step(self, position: int, capturing: bool = False) -> None:
        """Queue the operators that compute the next token from the last one."""
        s = self.stream
        w = self.weights
        qkv = self.qkv
        hidden = self.config.hidden
        x = ops.embedding(w["embedding"], self.token, stream=s)
        angles = ops.gather(w["angles"], self.position, dim=1, stream=s)
        normed = ops.rms_norm(x, w["norms"][0], stream=s)
        for layer in range(self.config.layers):
            ops.matmul(normed, w["qkv"][layer], out=qkv.reshape(1, -1), stream=s)
            ops.rotary_embedding(qkv[:2], angles[0], angles[1], out=qkv[:2], stream=s)
            with s.task_group() if capturing else contextlib.nullcontext() as group:
                self.attend(layer, position)
            if capturing:
                self.groups.append(group)
            mixed = ops.matmul(self.attended.reshape(1, -1), w["mix"][layer], stream=s)
            normed, x = ops.add_rms_norm(mixed, x, w["norms"][2 * layer + 1], stream=s)
            up = ops.matmul(normed, w["up"][layer], stream=s)
            gated = ops.mul(ops.silu(up[:, :hidden], stream=s), up[:, hidden:], stream=s)
            down = ops.matmul(gated, w["down"][layer], stream=s)
            normed, x = ops.add_rms_norm(down, x, w["norms"][2 * layer + 2], stream=s)
        ops.matmul(normed, w["head"], out=self.logits, stream=s)
        ops.argmax(self.logits, -1, out=self.token, stream=s)
        ops.add(self.position, 1, out=self.position, stream=s)

    def attend(self, layer: int, position: int) -> None:
        """Queue one layer's attention: the only part whose addresses and shapes vary by token."""
        s = self.stream
        cache = self.cache[layer, :, :, : position + 1]
        ops.copy(self.qkv[1:], out=cache[:, :, position:], stream=s)
        ops.attention(self.qkv[0], cache[0], cache[1], out=self.attended, stream=s)


async def decode(
    config: Config, weights: dict[str, Array], positions: range, mode: str
) -> tuple[list[int], Array]:
    """Generate a token at each position. Return the tokens, and the logits of the last one.

    `mode` is "eager", "graph" or "fused graph".
    """
    model = Model(config, weights)
    tokens = []
    stream = model.stream
    if mode != "eager":
        with stream.capture() as graph:
            model.step(0, capturing=True)
    if mode == "fused graph":
        optimize(graph)
    await stream
    for position in positions:
        with npu.annotate("token"):
            if mode == "eager":
                model.step(position)
            else:
                for layer, group in enumerate(model.groups):
                    with stream.update(group):
                        model.attend(layer, position)
                stream.replay(graph)
            tokens.append(int((await stream.download(model.token))[0]))
    return tokens, await stream.download(model.logits)


def large_step(mode: str, **options: Any) -> npu.Simulation:
    """Simulate the large model's last token."""
    sim = npu.Simulation(values=False, **options)
    sim.run(decode, LARGE, shapes_only(LARGE), range(LARGE.context - 1, LARGE.context), mode)
    return sim


def show(console: Console, options: dict[str, Any]) -> npu.Trace:
    """Decode in each mode, check the tokens against numpy, and compare the times."""
    weights = random_weights(TINY)
    grid = table("model", "run as", ">a token", ">kernels", ">memory")
    tokens, logits = reference(TINY, weights, [PROMPT], STEPS)

    def report(config: Config, mode: str, sim: npu.Simulation) -> npu.Trace:
        """Add a row for a run's last token, and return that token's part of the trace."""
        last = sim.trace.select(name="token")[-1]
        step = with_spans(
            sim.trace, [s for s in sim.trace.spans if last.start_ns <= s.start_ns < last.end_ns]
        )
        grid.add_row(
            f"{config.layers} layers, {config.width} wide", mode, show_time(last.duration_ns),
            str(len(step.select(kind="kernel"))), show_bytes(sim.stats.peak_memory_bytes),
        )  # fmt: skip
        return step

    steps = {}
    for mode in ("eager", "graph", "fused graph"):
        sim = npu.Simulation(**options)
        found, last_logits = sim.run(decode, TINY, weights, range(STEPS), mode)
        if found != tokens or not np.allclose(last_logits, logits, atol=1e-3):
            raise npu.NpuError(f"the {mode} run differs from numpy: {found} against {tokens}")
        steps[mode] = report(TINY, mode, sim)
    for mode in ("eager", "graph"):
        report(LARGE, mode, large_step(mode, **options))
    for mode in ("eager", "fused graph"):
        console.rule(f"One token of the small model: {mode}", align="left")
        end_ns = steps[mode].start_ns + steps["eager"].duration_ns
        console.print(Timeline(steps[mode], end_ns=end_ns), "")
    console.print(grid, "", sep="\n")
    console.print(f"Each run of the small model gives numpy's tokens: {' '.join(map(str, tokens))}")
    console.print("The large one is the same code with values=False. It waits for memory, not")
    console.print("for the host, so a graph only adds its updates. All times are simulated.")
    return sim.trace
