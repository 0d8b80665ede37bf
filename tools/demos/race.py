"""A double buffer whose uploads do not wait for compute: the bug, its report, and the fix."""

from typing import Any

import numpy as np
from rich.console import Console

import npuloop as npu
from npuloop import ops

from ..views.timeline import Timeline

STEPS, SIZE = 4, 2**20


async def pipeline(fixed: bool) -> list[float]:
    dev = npu.get_device()
    copy, compute = dev.stream("copy"), dev.stream("compute")
    batches = [npu.pinned(np.full(SIZE, step, np.float32), "batch") for step in range(STEPS)]
    buffers = [dev.empty(SIZE, np.float32, f"x{slot}") for slot in range(2)]
    results = []
    for step, batch in enumerate(batches):
        x = buffers[step % 2]
        if fixed:
            copy.wait(compute.record())
        copy.memcpy(x, batch)
        compute.wait(copy.record())
        results.append(ops.mul(x, 10, stream=compute))
    return [float((await compute.download(y[:1]))[0]) for y in results]


def show(console: Console, options: dict[str, Any]) -> dict[str, npu.Trace]:
    """Run the pipeline without the wait and with it, and print the findings of each run."""
    traces = {}
    for title, fixed in (("The bug: nothing holds an upload back", False), ("With the fix", True)):
        sim = npu.Simulation(check="collect", **options)
        results = sim.run(pipeline, fixed)
        traces["" if fixed else "-bug"] = sim.trace
        console.rule(title, align="left")
        console.print(Timeline(sim.trace), "")
        right = results == [10.0 * step for step in range(STEPS)]
        luck = ", but only because compute happened to be fast" if sim.findings else ""
        console.print(f"The results, {results}, are {f'right{luck}' if right else 'wrong'}.\n")
        for finding in sim.findings:
            console.print(f"{finding}\n", style="red", soft_wrap=True)
        if not sim.findings:
            console.print("No findings: it is right under every timing.", style="green")
    return traces
