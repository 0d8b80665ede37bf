"""A tiled add on one core, with one buffer and then with two."""

from typing import Any

import numpy as np
from rich.console import Console

import npuloop as npu
from npuloop.kernels import library

from ..views.timeline import Timeline

TILES = 8
TILE = 4096


def show(console: Console, options: dict[str, Any]) -> npu.Trace:
    """Run the kernel both ways, check its sums, and draw its pipes."""
    values = np.arange(TILES * TILE, dtype=np.float32)
    times = []
    for buffers, title in ((1, "One buffer: each load waits for the add"), (2, "Two buffers")):
        with npu.Simulation(pipes=True, **options) as sim:
            dev = npu.get_device()
            x, y, z = dev.tensor(values), dev.tensor(values), dev.empty(values.shape, np.float32)
            launch = library.add[1](x, y, z, TILE, buffers)
            dev.synchronize()
            if not np.array_equal(z.numpy(), 2 * values):
                raise npu.NpuError("the kernel's sums differ from numpy's")
        [task] = sim.trace.select(kind="kernel")
        times.append(task.duration_ns)
        console.rule(title, align="left")
        console.print(
            Timeline(sim.trace, end_ns=task.start_ns + times[0], pipes_of=task),
            str(launch.profile),
            "",
            sep="\n",
        )
    console.print(f"Both match numpy. The second buffer gives {times[0] / times[1]:.2f}x.")
    return sim.trace
