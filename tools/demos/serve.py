"""An asyncio inference server, first serial and then double-buffered on three streams."""

import asyncio
from typing import Any

import numpy as np
from rich.console import Console

import npuloop as npu
from npuloop import ops

from ...device.dtypes import Array
from ...device.units import show_time
from ..views.timeline import Timeline

REQUESTS = 8
ROWS = 6144
WIDTH = 256
HIDDEN = 256
BATCH = (ROWS, WIDTH)


class Server:
    """A two-layer MLP. Each request in flight has a slot: its own buffers on the device."""

    def __init__(self, weights: list[Array], overlap: bool) -> None:
        dev = npu.get_device()
        self.w1, self.b1, self.w2 = (dev.tensor(weight) for weight in weights)
        if overlap:
            self.upload, self.compute, self.download = map(
                dev.stream, ("upload", "compute", "download")
            )
        else:
            self.upload = self.compute = self.download = dev.stream("serial")
        self.free_slots = asyncio.Queue[tuple[npu.Tensor, npu.Event]]()
        for _ in range(2 if overlap else 1):
            self.free_slots.put_nowait((dev.empty(BATCH, np.float32, "x"), dev.event()))

    async def answer(self, batch: npu.Tensor) -> Array:
        """Wait for a free slot, then upload the batch, compute, and download the result."""
        x, consumed = await self.free_slots.get()
        self.upload.memcpy(x, batch)
        self.compute.wait(self.upload)
        hidden = ops.matmul(x, self.w1, stream=self.compute)
        self.compute.record(consumed)
        ops.add(hidden, self.b1, out=hidden, stream=self.compute)
        ops.gelu(hidden, approximate="tanh", out=hidden, stream=self.compute)
        y = ops.matmul(hidden, self.w2, stream=self.compute)
        self.download.wait(self.compute)
        answer = self.download.download(y)
        await consumed  # x has been read, so the next request may upload into it
        self.free_slots.put_nowait((x, consumed))
        return await answer


async def serve(weights: list[Array], requests: list[Array], overlap: bool) -> list[Array]:
    server = Server(weights, overlap)
    batches = [npu.pinned(request, "batch") for request in requests]
    with npu.annotate("serving"):
        return await asyncio.gather(*map(server.answer, batches))


def in_numpy(x: Array, w1: Array, b1: Array, w2: Array) -> Array:
    """Compute the answer that the server should give."""
    h = x @ w1 + b1
    y: Array = 0.5 * h * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h * h * h))) @ w2
    return y


def show(console: Console, options: dict[str, Any]) -> npu.Trace:
    """Serve the same requests both ways, check the answers, and draw both timelines."""
    normal = np.random.default_rng(0).standard_normal
    weights = [
        normal(shape, np.float32) / 16 for shape in ((WIDTH, HIDDEN), HIDDEN, (HIDDEN, WIDTH))
    ]
    requests = [normal(BATCH, np.float32) for _ in range(REQUESTS)]
    traces = []
    answers = []
    for overlap in (False, True):
        sim = npu.Simulation(**options)
        answers.append(sim.run(serve, weights, requests, overlap))
        traces.append(sim.trace)
    for request, *both in zip(requests, *answers, strict=True):
        expected = in_numpy(request, *weights)
        if not all(np.abs(answer - expected).max() < 1e-4 for answer in both):
            raise npu.NpuError("the server's answers differ from numpy's")

    titles = "One stream, one buffer", "Three streams, two buffers"
    for title, trace in zip(titles, traces, strict=True):
        console.rule(title, align="left")
        console.print(Timeline(trace, end_ns=traces[0].duration_ns), "")
    serial, overlapped = (trace.select(name="serving")[0].duration_ns for trace in traces)
    console.print(f"All {REQUESTS} answers of both servers match numpy.")
    console.print(
        f"Serving takes {show_time(serial)}, and {show_time(overlapped)} with overlap: "
        f"a speed-up of {serial / overlapped:.2f}x in simulated time."
    )
    return traces[1]
