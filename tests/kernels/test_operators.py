import math

import ml_dtypes
import numpy as np
import pytest

import npuloop as npu
from npuloop import ops

TOLERANCES = {np.float32: 1e-5, np.float16: 1e-3, ml_dtypes.bfloat16: 8e-3}


def exact_gelu(x):
    return x * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2


def tanh_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


CASES = [
    (ops.add, np.add, [(3, 1, 5), (4, 1)]),
    (ops.add, np.add, [(), ()]),
    (ops.add, np.add, [(0, 3), (3,)]),
    (lambda x, y: ops.add(x, y, alpha=1.1), lambda x, y: x + 1.1 * y, [(7,), (2, 7)]),
    (lambda x: ops.add(2, x, alpha=-1), lambda x: 2 - x, [(9,)]),
    (lambda x, y: ops.mul(x.T, y[::-2]), lambda x, y: x.T * y[::-2], [(3, 4), (6,)]),
    (ops.gelu, exact_gelu, [(2000,)]),
    (ops.gelu, exact_gelu, [()]),
    (lambda x: ops.gelu(x, approximate="tanh"), tanh_gelu, [(2000,)]),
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


# Published durations (docs/model.md gives the sources). They guard the model's scale.
@pytest.mark.parametrize(
    ("chip", "operator", "shapes", "dtype", "us"),
    [
        ("910B1", ops.add, [(4, 1024, 12288)] * 2, "float16", 237.48),
        ("910B1", ops.matmul, [(4096, 12288), (12288, 4608)], "float16", 1474.54),
        ("910B2", ops.gelu, [(4096, 4096)], "bfloat16", 62.32),
        ("910B2", ops.matmul, [(1, 8192), (8192, 4096)], "float16", 56.59),
        ("910B4", ops.mul, [(220233216,), (1,)], "float32", 2657.76),
        ("950PR", ops.gelu, [(8192, 8192)], "float32", 387.265),
    ],
)
def test_times_are_near_published_ones(chip, operator, shapes, dtype, us):
    with npu.Simulation(chip, values=False) as sim:
        dev = npu.get_device()
        tensors = [dev.empty(shape, dtype) for shape in shapes]
        dev.default_stream.task("write", 0, writes=tensors)
        operator(*tensors)
    assert sim.trace.select(kind="kernel").busy_ns / 1000 == pytest.approx(us, rel=0.25)


BAD_CALLS = {
    r"broadcast together, found \(2, 3\) and \(3, 2\)": lambda x, dev: ops.add(x, x.T),
    r"found 3 in \(2, 3\) and 2 in \(2, 3\)": lambda x, dev: ops.matmul(x, x),
    "found a scalar": lambda x, dev: ops.matmul(x, 2),
    "found float32 and float16": lambda x, dev: ops.mul(x, dev.empty(3, "float16")),
    "found int32": lambda x, dev: ops.gelu(dev.empty(3, "int32")),
    "found ndarray; upload it": lambda x, dev: ops.add(x, np.ones(3)),
    "on device 0, found .* pinned": lambda x, dev: ops.add(x, npu.pinned_empty(3, "float32")),
    r"out to be float32\[2, 3\], found float32\[3\]": lambda x, dev: ops.gelu(x, out=x[0]),
    "plain format": lambda x, dev: ops.gelu(dev.empty(3, "float32", format="fractal_nz")),
    "alpha: expected a number": lambda x, dev: ops.add(x, x, alpha="2"),
    "found 'erf'": lambda x, dev: ops.gelu(x, approximate="erf"),
    "expected Stream": lambda x, dev: ops.gelu(x, stream="compute"),
    "largest tile that fits is 8192": lambda x, dev: ops.add(x, x, tiling=ops.Tiling(tile=8193)),
    "buffers: expected 1 or more": lambda x, dev: ops.Tiling(buffers=0),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_operands(dev, message):
    with pytest.raises(npu.ArgumentError, match=message):
        BAD_CALLS[message](dev.empty((2, 3), np.float32), dev)
    assert dev.query()
