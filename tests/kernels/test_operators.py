import math

import ml_dtypes
import numpy as np
import pytest

import npuloop as npu
from npuloop import ops
from npuloop.kernels import Spec, elementwise, operator, vector_plan

TOLERANCES = {np.float32: 1e-5, np.float16: 1e-3, ml_dtypes.bfloat16: 8e-3}


def exact_gelu(x):
    return x * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2


def tanh_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def rms_norm(x, weight=1, eps=1e-6):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * weight


def attention(q, k, v, causal=False):
    out = np.zeros((*q.shape[:3], v.shape[3]))
    for b, s, n in np.ndindex(q.shape[:3]):
        seen = np.s_[b, : k.shape[1] - (q.shape[1] - 1 - s) * causal, n * k.shape[2] // q.shape[2]]
        out[b, s, n] = softmax(k[seen] @ q[b, s, n] / math.sqrt(q.shape[3])) @ v[seen]
    return out


def turned(x, angle, pairs):
    """As complex numbers."""
    first, second = pairs
    product = (x[..., first] + 1j * x[..., second]) * (angle[..., first] * (1 + 1j))
    out = np.empty_like(x)
    out[..., first], out[..., second] = product.real, product.imag
    return out


def rotary(x, half, interleaved):
    full = ops.concat([half[..., None]] * 2, -1) if interleaved else ops.concat([half, half], -1)
    return ops.rotary_embedding(x, *[full.reshape(3, 8)] * 2, interleaved=interleaved)


def heads_first(x):
    return x.transpose(0, 2, 1, 3)


PAIR, CUBE = [(3, 1, 5), (4, 1)], [(3, 4, 6)]
CASES = [
    (ops.add, np.add, PAIR),
    (ops.add, np.add, [(), ()]),
    (ops.add, np.add, [(0, 3), (3,)]),
    (lambda x, y: ops.add(x, y, alpha=1.1), lambda x, y: x + 1.1 * y, [(7,), (2, 7)]),
    (lambda x: ops.sub(2, x, alpha=3), lambda x: 2 - 3 * x, [(9,)]),
    (lambda x, y: ops.mul(x.T, y[::-2]), lambda x, y: x.T * y[::-2], [(3, 4), (6,)]),
    *((getattr(ops, name), getattr(np, name), PAIR) for name in ("maximum", "minimum")),
    *((getattr(ops, name), getattr(np, name), CUBE) for name in ("abs", "exp", "sin", "cos")),
    *((getattr(ops, name), getattr(np, name), CUBE) for name in ("tanh", "copy", "transpose")),
    (ops.div, np.divide, PAIR),
    (lambda x, y: ops.where(ops.less(x, y), x, 7), lambda x, y: np.where(x < y, x, 7), PAIR),
    (lambda x: ops.log(ops.abs(x)), lambda x: np.log(abs(x)), CUBE),
    (lambda x: ops.sqrt(ops.abs(x)), lambda x: abs(x) ** 0.5, CUBE),
    (lambda x: ops.rsqrt(ops.abs(x)), lambda x: abs(x) ** -0.5, CUBE),
    (lambda x: ops.scaled_exp(x, 0.5, 1, base=2), lambda x: 2 ** (x / 2 + 1), CUBE),
    (ops.relu, lambda x: x * (x > 0), CUBE),
    (ops.sigmoid, lambda x: (1 + np.tanh(x / 2)) / 2, CUBE),
    (ops.silu, lambda x: x * (1 + np.tanh(x / 2)) / 2, CUBE),
    (ops.mish, lambda x: x * np.tanh(np.log1p(np.exp(x))), [(2000,)]),
    (ops.gelu, exact_gelu, [(2000,)]),
    (ops.gelu, exact_gelu, [()]),
    (lambda x: ops.gelu(x, approximate="tanh"), tanh_gelu, [(2000,)]),
    (lambda x: ops.gelu(x, "sigmoid"), lambda x: x * (1 + np.tanh(0.851 * x)) / 2, CUBE),
    (lambda x: ops.fill(x, 2.5), lambda x: np.full_like(x, 2.5), CUBE),
    (ops.reduce_sum, np.sum, CUBE),
    (ops.reduce_sum, np.sum, [(0, 3)]),
    (lambda x: ops.reduce_sum(x, [0, -1], True), lambda x: x.sum((0, 2), keepdims=True), CUBE),
    (lambda x: ops.reduce_mean(x, 1), lambda x: x.mean(1), CUBE),
    (lambda x: ops.reduce_max(x.T, -1), lambda x: x.T.max(-1), CUBE),
    (ops.softmax, softmax, CUBE),
    (ops.softmax, softmax, [(3, 0)]),
    (lambda x: ops.softmax(x, dim=0), lambda x: softmax(x, 0), CUBE),
    (ops.rms_norm, rms_norm, [(3, 4, 6), (6,)]),
    (ops.rms_norm, rms_norm, [(0, 6)]),
    (lambda *x: ops.add_rms_norm(*x)[0], lambda x, r, w: rms_norm(x + r, w), [(2, 6), (2, 6), 6]),
    (lambda *x: ops.add_rms_norm(*x)[1], np.add, CUBE * 2),
    (
        ops.layer_norm,
        lambda x, w, b: (x - x.mean(-1)[:, None]) / np.sqrt(x.var(-1)[:, None] + 1e-5) * w + b,
        [(5, 9), 9, 9],
    ),
    (lambda x: ops.swiglu(x, 1), lambda x: x[:, :2] / (1 + np.exp(-x[:, :2])) * x[:, 2:], CUBE),
    (lambda *x: ops.concat(x, 1), lambda *x: np.hstack(x), [(2, 3), (2, 0), (2, 1)]),
    (lambda x: ops.transpose(x, (1, 0, 2)), lambda x: x.swapaxes(0, 1), CUBE),
    (ops.attention, attention, [(2, 3, 4, 8), (2, 5, 2, 8), (2, 5, 2, 6)]),
    (ops.attention, attention, [(0, 3, 4, 8), (0, 5, 2, 8), (0, 5, 2, 6)]),
    (
        lambda *x: heads_first(ops.attention(*map(heads_first, x), causal=True, layout="BNSD")),
        lambda *x: attention(*x, causal=True),
        [(2, 3, 4, 8), (2, 5, 1, 8), (2, 5, 1, 8)],
    ),
    (
        lambda x, a: rotary(x, a, False),
        lambda x, a: turned(x, np.tile(a, 2), (np.s_[:4], np.s_[4:])),
        [(2, 3, 8), (3, 4)],
    ),
    (
        lambda x, a: rotary(x, a, True),
        lambda x, a: turned(x, a.repeat(2, -1), (np.s_[::2], np.s_[1::2])),
        [(2, 3, 8), (3, 4)],
    ),
    (ops.batch_matmul, np.matmul, [(2, 3, 4), (2, 4, 5)]),
    (ops.matmul_nz, np.matmul, [(3, 4), (4, 5)]),
    (lambda a, b, c: ops.matmul(a, b.T, c), lambda a, b, c: a @ b.T + c, [(3, 4), (5, 4), 5]),
    *(
        (ops.matmul, np.matmul, shapes)
        for shapes in (
            [(5, 30), (30, 7)],
            [(2, 1, 3, 4), (5, 4, 6)],
            [(2, 3, 4), (4, 6)],
            [(4,), (2, 4, 6)],
            [(3, 4), (4,)],
            [(4,), (4,)],
            [(3, 0), (0, 2)],
            [(0, 3), (3, 2)],
        )
    ),
]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("operator", "reference", "shapes"), CASES)
def test_values_match_float64(dev, operator, reference, shapes, dtype):
    random = np.random.default_rng(0)
    arrays = [random.normal(0, 2, shape).astype(dtype) for shape in shapes]
    result = operator(*map(dev.tensor, arrays))
    dev.synchronize()
    expected = reference(*(array.astype(np.float64) for array in arrays))
    assert (result.dtype, result.shape) == (dtype, np.shape(expected))
    np.testing.assert_allclose(result.numpy().astype(float), expected, TOLERANCES[dtype], 1e-5)


def computed(dev, operator, *arrays, **named):
    result = operator(*(dev.tensor(a) if isinstance(a, np.ndarray) else a for a in arrays), **named)
    dev.synchronize()
    return [each.numpy() for each in result] if isinstance(result, tuple) else result.numpy()


@pytest.mark.parametrize(
    "name", ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
)
def test_comparisons(dev, name):
    x = np.float16([0, 0.1, 0.2, np.nan])
    for operands in ((x, 0.1), (x[:, None], x), (np.int64([2**53 + 1]), np.int64([2**53]))):
        found = computed(dev, getattr(ops, name), *operands)
        assert found.dtype == bool
        assert np.array_equal(found, getattr(np, name)(*operands))


@pytest.mark.parametrize(
    ("operator", "operands", "dtype", "value"),
    [
        (ops.add, (np.float32([1]), np.array([2], ml_dtypes.bfloat16)), "float32", 3),
        (ops.add, (np.float16([1]), np.array([2], ml_dtypes.bfloat16)), "float32", 3),
        (ops.mul, (np.int64([3]), np.float16([0.5])), "float16", 1.5),
        (ops.mul, (np.int32([3]), 0.5), "float32", 1.5),
        (ops.add, (np.int64([2**60]), 1), "int64", 2**60 + 1),
        (ops.div, (np.int32([3]), np.int32([2])), "float32", 1.5),
        (ops.add, (np.float64([1]), 1e-12), "float64", 1 + 1e-12),
        (ops.div, (np.float32([1]), 0.0), "float32", np.inf),
        (ops.cast, (np.float32([-2.7]), "int32"), "int32", -2),
        (ops.cast, (np.array([True]), np.float16), "float16", 1),
        (ops.reduce_sum, (np.int8([100, 100]),), "int64", 200),
        (ops.argmax, (np.float16([[1, 5, 5]]), -1), "int64", 1),
    ],
)
def test_result_types(dev, operator, operands, dtype, value):
    found = computed(dev, operator, *operands)
    assert (found.dtype, found.item()) == (dtype, value)


def test_a_negative_zero_is_not_taken_for_zero(dev):
    quotients = [computed(dev, ops.div, np.float32([1]), zero).item() for zero in (0.0, -0.0)]
    assert quotients == [np.inf, -np.inf]


def test_gathers(dev):
    x, rows = np.arange(12, dtype="f2").reshape(4, 3), np.int32([[3, 0], [1, 1]])
    assert np.array_equal(computed(dev, ops.embedding, x, rows), x[rows])
    assert np.array_equal(computed(dev, ops.gather, x.T, rows, -1), x.T[:, rows])
    assert computed(dev, ops.gather_elements, x, rows).tolist() == [[9, 1], [3, 4]]
    with pytest.raises(npu.TaskError, match="expected indices from 0 to 3, found -1"):
        computed(dev, ops.embedding, x, rows - 1)


@pytest.mark.parametrize(("row", "found"), [(1, []), (2, ["uninitialized"]), (3, ["race"])])
def test_a_gather_is_judged_by_the_rows_that_it_takes(simulate, row, found):
    def program(dev):
        table, rows = dev.empty((4, 8), "f4"), dev.tensor(np.int64([0, row]))
        ops.fill(table[:2], 1)
        dev.stream().fill(table[3], 2)
        ops.gather(table, rows)

    assert [finding.kind for finding in simulate(program).findings] == found


def test_quantised_matmul_is_near_the_exact_one(dev):
    random = np.random.default_rng(0)
    x, w = random.normal(size=(5, 64)).astype("f2"), random.integers(-127, 128, (64, 7), np.int8)
    x[0], scale, bias = 0, random.uniform(0.01, 0.02, 7).astype("f4"), np.arange(7, dtype="f4")
    small, each_row = computed(dev, ops.dynamic_quant, x)
    assert (small.dtype, abs(small[1:]).max(-1).tolist()) == ("int8", [127] * 4)
    found = computed(dev, ops.quant_matmul, small, w, scale, each_row, bias, dtype="float32")
    np.testing.assert_allclose(found, x.astype(float) @ w * scale + bias, atol=0.2)
    found = computed(dev, ops.quant_matmul, small, w, scale, None, bias.astype("i4"))
    np.testing.assert_allclose(found, (small.astype(float) @ w + bias) * scale, 1e-3)


def test_a_users_operator(simulate):
    def pooled(problem):
        x = problem["x"]
        return Spec((*x.shape[:-1], x.shape[-1] // problem["width"]), x.dtype)

    def pool(x, width=2):
        return x.reshape(*x.shape[:-1], -1, width).max(-1)

    def program(dev):
        for plan in (lambda problem: vector_plan(problem, 1), None):
            found = computed(dev, operator(pooled, plan)(pool), np.float16([1, 5, 3, 2]))
            assert found.tolist() == [5, 3]

    spans = simulate(program).trace.select(name="pool")
    assert [span.cost.resource for span in spans] == ["vector", "aicpu"]
    assert {span.cost.basis for span in spans} == {"uncalibrated"}


def test_a_users_function_gives_the_dtype_and_must_give_the_shape(dev):
    x = np.int32([1, 3])
    assert computed(dev, elementwise(lambda x: x / 2), x).tolist() == [0.5, 1.5]
    assert computed(dev, elementwise(lambda x: x > 2), x).dtype == bool
    with pytest.raises(npu.TaskError, match=r"return shape \(2,\), found \(\)"):
        computed(dev, operator(lambda problem: problem["x"])(lambda x: x.sum()), x)


def test_two_phases(simulate):
    def program(dev):
        x = dev.tensor(np.ones(4, "f4"))
        size, once = ops.add.plan(x, 1)
        assert (size, dev.query()) == (0, True)
        y = once.launch()
        with pytest.raises(npu.ArgumentError, match="a launch has used it up"):
            once.launch()
        again = ops.add.plan(y, x, out=y).executor
        again.set_repeatable()
        for _ in range(3):
            again.launch()
        again.destroy()
        with pytest.raises(npu.ArgumentError, match="destroyed"):
            again.launch()
        dev.synchronize()
        assert y.numpy().tolist() == [5] * 4

    trace = simulate(program, {"operator_call_ns": 900, "launch_call_ns": 200}).trace
    calls = [span.duration_ns for span in trace.select(kind="host") if "ops.add" in span.name]
    assert calls == [700, 200, 700, 200, 200, 200]


@pytest.mark.parametrize(("shared", "found"), [(False, []), (True, ["race"])])
def test_two_streams_cannot_share_a_workspace(simulate, shared, found):
    def program(dev):
        x = dev.tensor(np.ones(100_000, "f4"))
        plans = [ops.reduce_sum.plan(x) for _ in range(2)]
        size = plans[0].workspace_size
        with pytest.raises(npu.ArgumentError, match=f"workspace of {size} bytes"):
            plans[0].executor.launch(dev.empty(size - 1, "uint8"))
        spaces = [dev.empty(size, "uint8") for _ in range(2)]
        plans[0].executor.launch(spaces[0], dev.stream())
        plans[1].executor.launch(spaces[not shared], dev.stream())

    assert [finding.kind for finding in simulate(program).findings] == found


def test_out_may_be_an_input_or_a_strided_view(dev):
    x = dev.tensor(np.arange(6, dtype=np.float32))
    assert ops.mul(x, x, out=x) is x
    ops.add(x[:3], 100, out=x[::2])
    dev.synchronize()
    assert x.numpy().tolist() == [100, 1, 101, 9, 104, 25]


def test_a_missing_wait_gives_poison(simulate):
    async def program(dev):
        x, compute = dev.empty(50_000, np.float32), dev.stream()
        dev.stream().memcpy(x, npu.pinned(np.ones(50_000, np.float32)))
        assert np.isnan(await compute.download(ops.add(x, x, stream=compute))).all()

    simulate(program)


def test_matmul_time_by_hand(simulate):
    def program(dev):
        a = dev.tensor(np.ones((16, 64), np.float16))
        ops.matmul(a, a.T)

    # One tile in one step: start 1000, load 4096 bytes at the memory's 1000 GB/s,
    # four 16x16x16 blocks, and store 512 bytes at 1024 GB/s.
    assert simulate(program).trace.select(name="matmul").busy_ns == round(1000 + 4.096 + 4 + 0.5)


BAD_CALLS = {
    r"broadcast together, found \(2, 3\) and \(3, 2\)": lambda x, dev: ops.add(x, x.T),
    r"found 3 in \(2, 3\) and 2 in \(2, 3\)": lambda x, dev: ops.matmul(x, x),
    "expected b to be a Tensor, found 2": lambda x, dev: ops.matmul(x, 2),
    "found float32 and float16": lambda x, dev: ops.matmul(x, dev.empty(3, "float16")),
    "expected floats, found int32": lambda x, dev: ops.softmax(dev.empty(3, "int32")),
    "found ndarray; upload it": lambda x, dev: ops.add(x, np.ones(3)),
    "on device 0, found .* pinned": lambda x, dev: ops.add(x, npu.pinned_empty(3, "float32")),
    r"out to be float32\[2, 3\], found float32\[3\]": lambda x, dev: ops.gelu(x, out=x[0]),
    "plain format": lambda x, dev: ops.gelu(dev.empty(3, "float32", format="fractal_nz")),
    "alpha='2': Expected `int": lambda x, dev: ops.add(x, x, alpha="2"),
    "'erf': expected 'none' or": lambda x, dev: ops.gelu(x, approximate="erf"),
    "'axis'; it takes x, dim, out and stream": lambda x, dev: ops.softmax(x, axis=0),
    r"an axis of float32\[2, 3\], found 2": lambda x, dev: ops.reduce_sum(x, 2),
    "elements to choose from": lambda x, dev: ops.argmax(x[:0]),
    "condition to be bool": lambda x, dev: ops.where(x, x, x),
    "300 out of bounds for int8": lambda x, dev: ops.add(dev.empty(3, "int8"), 300),
    "300 out of bounds for uint8": lambda x, dev: ops.where(
        dev.empty(3, bool), dev.empty(3, "uint8"), 300
    ),
    "each output to have its own": lambda x, dev: ops.add_rms_norm(x, x, out=(x, x)),
    "found only numbers": lambda x, dev: ops.add(1, 2),
    "indices to be int32 or int64": lambda x, dev: ops.gather(x, x),
    "weight to have shape": lambda x, dev: ops.rms_norm(x, x),
    "a list of Tensors": lambda x, dev: ops.concat([]),
    "the axes BSND": lambda x, dev: ops.attention(x, x, x),
    "expected Stream": lambda x, dev: ops.gelu(x, stream="compute"),
    "largest tile that fits is 8192": lambda x, dev: ops.add(x, x, tiling=ops.Tiling(tile=8193)),
    "buffers: expected 1 or more": lambda x, dev: ops.Tiling(buffers=0),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_operands(dev, message):
    with pytest.raises(npu.ArgumentError, match=message):
        BAD_CALLS[message](dev.empty((2, 3), np.float32), dev)
    assert dev.query()


def test_an_output_shares_no_memory_with_an_input_or_another_run(dev):
    x = dev.tensor(np.ones((4, 4), np.float32))
    outputs = [ops.copy(x), ops.cast(x, "float32"), ops.transpose(x), ops.mul(x, 1), ops.mul(x, 1)]
    for tensor in (x, outputs.pop()):
        dev.default_stream.fill(tensor, 7)
    dev.synchronize()
    assert [each.numpy().tolist() for each in outputs] == [[[1] * 4] * 4] * 4


@pytest.mark.parametrize("view", [lambda t: t.T, lambda t: t[::-1], lambda t: t[:]])
def test_a_result_lands_rightly_in_a_view_of_fresh_memory(dev, view):
    values = np.arange(16, dtype=np.float32).reshape(4, 4)
    out = view(dev.empty((4, 4), "float32"))
    ops.add(dev.tensor(values), 1, out=out)
    dev.synchronize()
    np.testing.assert_array_equal(out.numpy(), values + 1)


def test_results_that_are_inputs_can_swap_places(dev):
    @operator(lambda problem: (problem["x"], problem["y"]))
    def swap(x, y):
        return y, x

    x, y = dev.tensor(np.float32([1])), dev.tensor(np.float32([2]))
    swap(x, y, out=(x, y))
    dev.synchronize()
    assert (x.numpy().item(), y.numpy().item()) == (2, 1)


def test_tensors_may_be_named_in_any_order(dev):
    @operator(lambda problem: problem["x"])
    def weigh(x, y, **more):
        return x + 10 * y + 100 * more["z"]

    x, y, z = (dev.tensor(np.float32([n])) for n in (1, 2, 3))
    results = weigh(x, y, z=z), weigh(z=z, y=y, x=x), weigh(x, z=z, y=y)
    dev.synchronize()
    assert [each.numpy().item() for each in results] == [321] * 3


def test_defaults_and_named_tensors_count_as_any_argument_does(dev):
    tenth, x = np.float64(0.1), dev.tensor(np.float32([0.1]))
    same = elementwise(lambda x, number=tenth: x == number)(x)
    scaled = elementwise(lambda n, **more: n * more["w"])(dev.tensor(np.int32([10])), w=x)
    dev.synchronize()
    assert (same.numpy().item(), scaled.numpy().item()) == (True, 1)
    with pytest.raises(npu.ArgumentError, match="found one as a default"):
        elementwise(lambda y, w=x: y * w)(x)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "bool"])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, **out: ops.add(x, x[::-1], **out),
        lambda x, **out: ops.add(x, x[0], alpha=2, **out),
        lambda x, **out: ops.maximum(1, x.T, **out),
        lambda x, **out: ops.div(x, x[:, :1], **out),
        lambda x, **out: ops.less(x, x.T, **out),
        lambda x, **out: ops.where(ops.equal(x, 0), x, x.T, **out),
        lambda x, **out: ops.copy(x.T, **out),
        lambda x, **out: ops.relu(x, **out),
    ],
)
def test_a_large_result_is_the_same_over_its_own_inputs(dev, call, dtype):
    x = dev.tensor(np.random.default_rng(0).integers(-2, 5, (400, 400)).astype(dtype))
    fresh = call(x)
    out = x if fresh.dtype == x.dtype else dev.tensor(np.zeros(x.shape, fresh.dtype))
    call(x, out=out)
    dev.synchronize()
    np.testing.assert_array_equal(out.numpy(), fresh.numpy())
