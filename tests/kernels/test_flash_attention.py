import itertools

import ml_dtypes
import numpy as np
import pytest

import npuloop as npu
from npuloop.kernels import Core, library


def reference(q, k, v, causal=False, scale=None):
    q, k, v = (each.astype("f8") for each in (q, k, v))
    k, v = (each.repeat(len(q) // len(each), 0) for each in (k, v))
    scores = q @ k.swapaxes(1, 2) * (q.shape[2] ** -0.5 if scale is None else scale)
    if causal:
        scores[:, ~np.tri(*scores.shape[1:], k.shape[1] - q.shape[1], bool)] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def launch(blocks, q, k, v, rows=128, keys=128, **options):
    dev = npu.get_device()
    out = dev.empty(q.shape, q.dtype)
    workspace = dev.empty((blocks, rows * (3 * keys + 2 * q.shape[2])), "f4")
    tensors = *map(dev.tensor, (q, k, v)), out, workspace
    launched = library.flash_attention[blocks](*tensors, rows=rows, keys=keys, **options)
    dev.synchronize()
    return out, launched.profile


def inputs(heads, key_heads, queries, length, dim, dtype="f2"):
    random = np.random.default_rng(0)
    shapes = (heads, queries, dim), *[(key_heads, length, dim)] * 2
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def check(blocks, sizes, tile, dtype="f2", chip="910B2", **options):
    """A finding raises, and so fails the test."""
    arrays = inputs(*sizes, dtype)
    with npu.Simulation(chip):
        out = launch(blocks, *arrays, *tile, **options)[0].numpy()
    tolerance = 3e-3 if dtype == "f2" else 3e-2
    np.testing.assert_allclose(out.astype("f8"), reference(*arrays, **options), atol=tolerance)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("blocks", "sizes", "tile"),
    [
        pytest.param(1, (1, 1, 256, 256, 128), (128, 128), id="whole tiles"),
        pytest.param(2, (2, 2, 37, 70, 20), (16, 32), id="ragged"),
        pytest.param(5, (4, 2, 1, 97, 64), (16, 32), id="one query, shared keys, an idle block"),
        pytest.param(1, (1, 1, 70, 70, 256), (64, 64), id="wide heads"),
    ],
)
def test_it_matches_numpy(blocks, sizes, tile, causal):
    check(blocks, sizes, tile, causal=causal)


def test_bfloat16_on_the_950():
    check(2, (1, 1, 50, 50, 32), (32, 32), ml_dtypes.bfloat16, "950PR", causal=True)


def test_scores_whose_exponential_would_overflow():
    check(1, (1, 1, 16, 100, 16), (16, 32), scale=20.0)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["910B2", "A3", "950PR"])
@pytest.mark.parametrize("causal", [False, True])
def test_a_sweep_of_tails(chip, causal):
    for queries, more, dim in itertools.product((1, 8, 9, 17, 49), (0, 1, 31, 80), (1, 24, 48)):
        check(2, (3, 1, queries, queries + more, dim), (16, 32), chip=chip, causal=causal)


def test_the_cube_works_while_the_vector_cores_do():
    with npu.Simulation(pipes=True) as sim:
        launch(1, *inputs(1, 1, 128, 1024, 128))
    spans = {"cube0.m": [], "vector0.v": []}
    for span in sim.trace.select(kind="pipe"):
        spans.get(sim.trace.lanes[span.lane].name, []).append((span.start_ns, span.end_ns))
    pairs = itertools.product(*spans.values())
    together = sum(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a, b in pairs)
    assert together > 0.5 * sum(end - start for start, end in spans["cube0.m"])


def test_it_takes_the_same_time_with_no_values_and_less_if_causal():
    def task_ns(values, causal):
        with npu.Simulation(values=values) as sim:
            profile = launch(1, *inputs(1, 1, 128, 128, 32), 32, 32, causal=causal)[1]
        assert not sim.findings
        return profile.task_ns

    assert task_ns(False, True) == task_ns(True, True) < 0.8 * task_ns(False, False)


def test_a_signal_from_the_wrong_pipe_is_a_race(monkeypatch):
    signal = Core.signal
    early = {"mte3": "v", "fix": "fix"}
    monkeypatch.setattr(Core, "signal", lambda core, pipe, id: signal(core, early[pipe], id))
    with npu.Simulation(check="collect") as sim:
        launch(1, *inputs(1, 1, 16, 32, 16), 16, 32)
    assert {finding.kind for finding in sim.findings} == {"core-race"}


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((3, 2, 16, 16, 16), {}, "a divisor of heads"),
        ((1, 1, 16, 16, 16, "f4"), {}, "all float16 or all bfloat16; found"),
        ((1, 1, 17, 16, 16), {"causal": True}, "a key for each query, found 16 for 17"),
        ((1, 1, 16, 16, 16), {"keys": 48}, "a multiple of 32, found 48"),
    ],
)
def test_bad_arguments(sizes, options, message):
    with pytest.raises(npu.TaskError, match=message), npu.Simulation():
        launch(1, *inputs(*sizes), **options)


@pytest.mark.parametrize("shape", [(2, 100), (1, 10**5), 10**6, ()])
def test_a_wrong_workspace_is_told_its_shape(shape):
    with pytest.raises(npu.TaskError, match=r"workspace of float32\[2, 53248\]"), npu.Simulation():
        dev = npu.get_device()
        x = dev.tensor(np.ones((1, 16, 16), "f2"))
        library.flash_attention[2](x, x, x, dev.empty(x.shape, "f2"), dev.empty(shape, "f4"))
