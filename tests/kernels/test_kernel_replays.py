"""Tile kernels in graphs, and under overflow detection."""

import numpy as np
import pytest

import npuloop as npu
from npuloop.kernels import kernel, library


def replays(function, between=lambda stream, x: None, size=4096, **options):
    """Replay a kernel three times. Return how often its Python ran, its spans and the findings."""
    runs = []

    @kernel
    def counted(core, x, y):
        runs.append(core.index)
        function(core, x, y)

    with npu.Simulation(check="collect", **{"values": False} | options) as sim:
        dev = npu.get_device()
        stream, x, y = dev.stream(), dev.empty(size, "float32"), dev.empty(size, "float32")
        stream.task("load", 1, writes=[x])
        with stream.capture() as graph:
            counted[1](x, y, stream=stream)
        for _ in range(3):
            stream.replay(graph)
            between(stream, x)
    return len(runs), sim.trace.select(name="counted"), [each.kind for each in sim.findings]


def add(core, x, y):
    library.add.function(core, x, x, y, x.size)


def test_a_later_replay_with_no_values_reuses_the_first():
    runs, spans, findings = replays(add)
    assert (runs, findings) == (1, [])
    assert [span.cost for span in spans] == [span.cost for span in replays(add, values=True)[1]]
    assert replays(add, values=True)[0] == 3


def test_a_reused_replay_is_still_checked_against_other_streams():
    seen = []

    def race_with_the_last(stream, x):
        seen.append(x)
        if len(seen) == 2:
            stream.synchronize()
            stream.device.stream().task("scribble", 1000, writes=[x[:8]])

    runs, _, findings = replays(add, race_with_the_last)
    assert (runs, findings) == (1, ["race"])


def test_a_replay_runs_again_once_its_input_is_known():
    assert replays(add, lambda stream, x: stream.fill(x, 1), size=64)[0] == 3


def test_a_kernel_that_prints_runs_at_each_replay(capsys):
    assert replays(lambda core, x, y: core.printf("here"))[0] == 3
    assert capsys.readouterr().out.count("here") == 3


@pytest.mark.parametrize("saturates", [False, True])
def test_overflow_detection_watches_what_a_tile_kernel_stores(saturates):
    async def main():
        dev = npu.get_device()
        dev.set_saturation(saturates)
        stream = dev.stream()
        stream.detect_overflow()
        small, large = (dev.tensor(np.full(64, value, np.float16)) for value in (1, 60_000))
        y = dev.empty(128, "float16")  # Its second half keeps its poison, which is a NaN.
        library.add[1](small, small, y[:64], 64, stream=stream)
        assert await stream.overflow() is None
        library.add[1](large, large, y[:64], 64, stream=stream)
        assert (await stream.overflow()).startswith("add at test_kernel_replays.py")
        assert np.isfinite(y[:64].numpy()).all() == saturates

    npu.run(main)
