import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npuloop import ops
from npuloop.device.chip import Factors, load_chip
from npuloop.device.stages import Pipeline, StagePlan
from npuloop.kernels import elementwise

CHIP = load_chip("910B2")


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.builds(
        StagePlan,
        unit=st.sampled_from(["cube", "vector"]),
        cores=st.integers(1, 24),
        tiles=st.integers(1, 9),
        steps=st.integers(1, 5),
        load_bytes=st.integers(0, 100_000),
        cycles=st.integers(0, 1000),
        store_bytes=st.integers(0, 400_000),
        buffers=st.integers(1, 4),
        read_bytes=st.integers(0, 10**7),
        written_bytes=st.integers(0, 10**7),
    ),
    st.sampled_from([None, Factors()]),
)
def test_the_closed_form_is_where_the_stages_end(plan, factors):
    pipeline = Pipeline(CHIP, plan, factors)
    assert pipeline.ns == pytest.approx(max(end for *_, end in pipeline.stages()))


@elementwise
def four_instructions(x):
    return (x + 1) * x * x * x


def four_tiles_on_each_core(buffers):
    def program(dev):
        x = dev.tensor(np.ones(4 * 4 * 1024, np.float32))
        four_instructions(x, tiling=ops.Tiling(tile=1024, buffers=buffers))

    return program


# A tile is 4096 bytes. Loading it takes 4096 / 64 = 64 ns, and so does storing it.
# Computing takes 16 vectors x 4 cycles = 64 ns. The kernel starts in 1000 ns.
@pytest.mark.parametrize(("buffers", "ns"), [(1, 1000 + 4 * 128 + 64), (2, 1000 + 4 * 64 + 128)])
def test_one_buffer_against_two(simulate, buffers, ns):
    sim = simulate(four_tiles_on_each_core(buffers))
    assert sim.trace.select(kind="kernel").busy_ns == ns
    assert not sim.trace.select(kind="pipe")


@pytest.mark.parametrize(("buffers", "overlap"), [(1, 0), (2, 0.75)])
def test_pipes_show_on_every_core(simulate, buffers, overlap):
    trace = simulate(four_tiles_on_each_core(buffers), pipes=True).trace
    [kernel], pipes = trace.select(kind="kernel"), trace.select(kind="pipe")
    assert {trace.lanes[span.lane].name for span in pipes} == {
        f"vector{core}.{pipe}" for core in range(4) for pipe in ("mte2", "v", "mte3")
    }
    assert len(pipes) == 4 * 4 * 3
    assert {span.parent for span in pipes} == {kernel.id}
    assert (pipes[0].start_ns, pipes[-1].end_ns) == (kernel.start_ns + 1000, kernel.end_ns)
    assert trace.select(name="v").overlap(trace.select(name="mte2")) == overlap


def test_kernels_side_by_side_use_different_cores(simulate):
    def program(dev):
        x = dev.tensor(np.ones(8192, np.float32))
        for _ in range(2):
            ops.gelu(x, stream=dev.stream(), tiling=ops.Tiling(cores=2))

    trace = simulate(program, pipes=True).trace
    assert len({span.lane for span in trace.select(name="v")}) == 4
