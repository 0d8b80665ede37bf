import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npuloop as npu
from npuloop import ops
from npuloop.kernels import StubEngine, elementwise, optimize

RANDOM = np.random.default_rng(0)


def replayed(build, arrays, fuse, replays=1, **options):
    """Captures `build(stream, *tensors)`, which gives the tensors that the program keeps."""
    with npu.Simulation(**options) as sim:
        dev = npu.get_device()
        stream, tensors = dev.stream(), [dev.tensor(array) for array in arrays]
        with stream.capture() as graph:
            kept = build(stream, *tensors)
        kernels = optimize(graph) if fuse else []
        for _ in range(replays):
            stream.replay(graph)
        stream.synchronize()
        values = [tensor.numpy() for tensor in (*kept, *tensors)]
    return values, kernels, sim.trace.select(kind="kernel")


def agree(build, arrays, tolerance=0, **options):
    plain, _, before = replayed(build, arrays, False, **options)
    fused, kernels, after = replayed(build, arrays, True, **options)
    for one, other in zip(plain, fused, strict=True):
        assert one.dtype == other.dtype
        np.testing.assert_allclose(other.astype(float), one.astype(float), tolerance, tolerance)
    return kernels, before, after


UNARY = [ops.abs, ops.relu, ops.exp, ops.log, ops.sqrt, ops.rsqrt, ops.sin, ops.cos, ops.tanh]
UNARY += [ops.sigmoid, ops.silu, ops.mish, ops.gelu, ops.copy]
BINARY = [ops.add, ops.sub, ops.mul, ops.div, ops.maximum, ops.minimum]
DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]
# For each way of viewing a tensor: the shape to allocate for a view of `shape`, and the view.
VIEWS = {
    "dense": (lambda shape: shape, lambda t: t),
    "row": (lambda shape: shape[-1:], lambda t: t),
    "column": (lambda shape: (*shape[:-1], 1), lambda t: t),
    "scalar": (lambda shape: (), lambda t: t),
    "transposed": (lambda shape: shape[::-1], lambda t: t.T),
    "stepped": (lambda shape: (*shape[:-1], 2 * shape[-1]), lambda t: t[..., ::2]),
    "window": (lambda shape: (*shape[:-1], shape[-1] + 3), lambda t: t[..., 3:]),
    "reversed": (lambda shape: shape, lambda t: t[::-1]),
}
PICK = st.integers(0, 20)
STEPS = st.tuples(
    st.sampled_from([*UNARY, *BINARY, *BINARY, "number", "where", "cast", "in place", "into"]),
    PICK,
    PICK,
    st.booleans(),
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.sampled_from([1, 2, 5, 16, 37, 70]), min_size=1, max_size=3).map(tuple),
    st.lists(st.tuples(st.sampled_from(list(VIEWS)), st.sampled_from(DTYPES)), max_size=3),
    st.sampled_from(DTYPES),
    st.lists(STEPS, min_size=2, max_size=6),
    st.sampled_from(["910B2", "950PR"]),
)
def test_fused_and_unfused_graphs_agree(shape, operands, dtype, steps, chip):
    operands = [("dense", dtype), *operands]
    random = np.random.default_rng(0)
    arrays = [random.normal(1, 2, VIEWS[way][0](shape)).astype(kind) for way, kind in operands]

    def build(s, *tensors):
        pool = [VIEWS[way][1](t) for (way, _), t in zip(operands, tensors, strict=True)]
        last, kept = pool[0], []
        for step, one, other, keep in steps:
            x, y = pool[one % len(pool)], pool[other % len(pool)]
            if step == "number":
                last = ops.mul(last, [0.5, 0.1, -3, np.inf][one % 4], stream=s)
            elif step == "where":
                last = ops.where(ops.less(last, x, stream=s), y, last, stream=s)
            elif step == "cast":
                last = ops.cast(last, DTYPES[one % 3], stream=s)
            elif step == "in place":
                ops.add(last, 1, out=last, stream=s)
            elif step == "into" and x.shape == shape:
                ops.cast(last, x.dtype, out=x, stream=s)
            elif step != "into":
                last = step(last, *[x] * (step in BINARY), stream=s)
            pool.append(last)
            kept += [last] * keep
        return [*kept, last]

    agree(build, arrays, chip=chip, replays=2)


def five(s, x, bias):
    y = ops.mul(ops.add(x, bias, stream=s), x, stream=s)
    return [ops.sigmoid(ops.sub(ops.relu(y, stream=s), 0.1, stream=s), stream=s)]


@pytest.mark.parametrize("chip", ["910B2", "910B4", "950PR"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_chain_of_five_is_faster_and_reads_each_input_once(chip, dtype):
    arrays = [RANDOM.normal(size=shape).astype(dtype) for shape in ((512, 1024), 1024)]
    [kernel], before, [after] = agree(five, arrays, chip=chip)
    assert (after.name, after.cost.basis) == ("fused_add_mul_relu_sub_sigmoid", "uncalibrated")
    assert after.duration_ns < before.busy_ns / 1.5
    assert after.cost.memory_bytes <= sum(array.nbytes for array in arrays)
    assert str(kernel).count("core.copy(") == 3


@pytest.mark.parametrize("way", VIEWS)
def test_every_kind_of_view_is_loaded_and_stored(way):
    allocated, view = VIEWS[way]
    arrays = [RANDOM.normal(size=s).astype("f2") for s in ((40, 50), allocated((40, 50)))]

    def build(s, x, other):
        y = ops.relu(ops.add(x, view(other), stream=s), stream=s)
        out = view(other) if view(other).shape == x.shape else None
        return [ops.mul(ops.exp(y, stream=s), x, out=out, stream=s)]

    assert len(agree(build, arrays)[2]) == 1


def test_tiles_that_do_not_divide_the_tensor():
    arrays = [RANDOM.normal(size=shape).astype("f4") for shape in ((3, 70_001), 70_001)]
    assert len(agree(five, arrays)[2]) == 1


@pytest.mark.parametrize(("shape", "dtype"), [((2, 150, 200), "f2"), ((1, 96), "f4")])
def test_a_matmul_takes_its_tail(shape, dtype):
    arrays = [RANDOM.normal(size=s).astype(dtype) for s in (shape, (shape[-1], 300), 300)]

    def build(s, x, w, bias):
        return [ops.gelu(ops.add(ops.matmul(x, w, stream=s), bias, stream=s), stream=s)]

    [kernel], _, [after] = agree(build, arrays, 2e-3)
    assert after.name == "fused_matmul_add_gelu"
    assert after.cost.vector_units == 2 * after.cost.units
    assert "await core.wait_signal(0)" in kernel.source


def stores(build):
    [kernel], _, _ = agree(build, [np.arange(100, dtype="f4")], replays=2)
    return kernel.source.count('"vec_out"')


def test_an_intermediate_is_written_only_if_someone_can_see_it():
    def chain(s, x):
        y = ops.add(x, 1, stream=s)
        return y, ops.mul(y, y, stream=s)

    def read_by_a_later_task(s, x):
        y, z = chain(s, x)
        return z, ops.reduce_sum(y, stream=s)

    def kept_as_a_view(s, x):
        y, z = chain(s, x)
        return y[3:5], z

    def made_before_the_capture(s, x):
        return [ops.relu(ops.add(x, 1, out=x, stream=s), stream=s)]

    assert stores(lambda s, x: chain(s, x)[1:]) == 1
    seen = (chain, read_by_a_later_task, kept_as_a_view, made_before_the_capture)
    assert [stores(build) for build in seen] == [2, 2, 2, 2]


def test_an_intermediate_that_another_graph_reads_is_written(dev):
    s, x = dev.stream(), dev.tensor(np.ones(8, "f4"))
    with s.capture() as first:
        y = ops.add(x, 1, stream=s)
        ops.relu(y, stream=s)
    with s.capture() as second:
        z = ops.copy(y, stream=s)
    del y
    optimize(first)
    s.replay(first)
    s.replay(second)
    s.synchronize()
    assert z.numpy().tolist() == [2] * 8


def test_the_memory_of_intermediates_returns():
    with npu.Simulation(values=False) as sim:
        dev = npu.get_device()
        s, x = dev.stream(), dev.tensor(np.ones((64, 1024), "f4"))
        with s.capture() as graph:
            five(s, x, x[0])
        optimize(graph)
        dev.synchronize()
    assert [change.bytes > 0 for change in sim.trace.memory][:10] == [True] * 6 + [False] * 4


def test_what_stays_apart():
    def shifted(s, x):
        ops.add(x[1:], 1, out=x[1:], stream=s)
        return [ops.mul(x[:-1], 2, stream=s)]

    def across_an_event(s, x):
        y = ops.add(x, 1, stream=s)
        s.record()
        return [ops.relu(y, stream=s)]

    def updatable(s, x):
        with s.task_group():
            return five(s, x, x)

    def watched(s, x):
        s.detect_overflow()
        return five(s, x, x)

    x = np.arange(64, dtype="f4")
    for build in (shifted, across_an_event, updatable, watched):
        assert not agree(build, [x])[0]
    assert not agree(lambda s, x: [ops.abs(ops.add(x, 1, stream=s), stream=s)], [x.astype("i4")])[0]
    assert not agree(lambda s, x: five(s, x, x), [x], engines=[StubEngine(3)])[0]


def test_a_users_operator_is_fused_if_the_vector_unit_has_its_instructions():
    @elementwise
    def leaky(x, slope=0.01):
        return np.where(x > 0, x, x * slope)

    @elementwise
    def rounded(x):
        return np.floor(x)

    x = [RANDOM.normal(size=100).astype("f2")]
    assert agree(lambda s, x: [leaky(ops.sin(x, stream=s), 0.2, stream=s)], x)[0]
    assert not agree(lambda s, x: [rounded(ops.sin(x, stream=s), stream=s)], x)[0]


def test_a_race_outlives_fusion(simulate):
    def program(dev):
        s, x = dev.stream(), dev.empty(4096, "f4")
        with s.capture() as graph:
            five(s, x, x)
        assert optimize(graph)
        dev.stream().fill(x, 1)
        s.replay(graph)

    assert [finding.kind for finding in simulate(program).findings] == ["race"]
