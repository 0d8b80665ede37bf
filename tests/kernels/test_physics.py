"""No operator is faster than the chip's memory and arithmetic allow, whatever L2 holds."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import npuloop as npu
from npuloop import ops
from npuloop.device.chip import built_in_chips, load_chip
from npuloop.device.l2 import L2, L2State
from npuloop.kernels.operators.operator import Operator

UNARY = """abs argmax copy cos cumsum dynamic_quant exp gelu layer_norm log mish reduce_max
reduce_mean reduce_sum relu rms_norm rsqrt scaled_exp sigmoid silu sin softmax sort sqrt swiglu
tanh transpose""".split()  # noqa: SIM905
BINARY = """add add_rms_norm div equal greater greater_equal less less_equal maximum minimum mul
not_equal sub""".split()  # noqa: SIM905


def calls(dev, m, n, k):
    """For each operator: its arguments, what it reads whole, and its multiplications."""

    def new(*shape, dtype="float16", **options):
        return dev.empty(shape, dtype, **options)

    x, y, a, b, nz = new(m, n), new(m, n), new(m, k), new(k, n), new(k, n, format="FRACTAL_NZ")
    rows, places = new(m, dtype="int32"), new(m, 1, dtype="int32")
    a8, b8 = new(m, k, dtype="int8"), new(k, n, dtype="int8")
    q, keys, values = new(m, 2, 64), new(m + k, 2, 64), new(m + k, 2, 64)
    caches = [new(k, 16, 2, 64) for _ in range(2)]
    attended = m * (m + k) * 2 * 64 * 2
    return {
        **{name: ((x,), [x], 0) for name in UNARY},
        **{name: ((x, y), [x, y], 0) for name in BINARY},
        "cast": ((x, "float32"), [x], 0),
        "fill": ((x,), [], 0),
        "concat": (([x, y],), [x, y], 0),
        "where": ((new(m, n, dtype="bool"), x, y), [x, y], 0),
        "top_k": ((x, 2), [x], 0),
        "rotary_embedding": ((x, y, new(m, n)), [x, y], 0),
        "gather": ((x, rows), [rows], 0),
        "embedding": ((x, rows), [rows], 0),
        "gather_elements": ((x, new(m, n, dtype="int32")), [], 0),
        "scatter": ((x, rows, y), [y], 0),
        "permute_tokens": ((x, places, 4), [x], 0),
        "unpermute_tokens": ((x, places), [x], 0),
        "write_paged_cache": ((q, new(m, 2, 64), *caches, rows), [q], 0),
        "matmul": ((a, b), [a, b], m * n * k),
        "matmul_nz": ((a, nz), [a, nz], m * n * k),
        "batch_matmul": ((a[None], b[None]), [a, b], m * n * k),
        "grouped_matmul": ((a, b[None], new(1, dtype="int64")), [a, b], m * n * k),
        "quant_matmul": ((a8, b8, new(n, dtype="float32")), [a8, b8], m * n * k / 2),
        "attention": ((q[None], keys[None], values[None]), [q, keys, values], attended),
        "varlen_attention": ((q, keys, values, [m + k], [m]), [q, keys, values], attended),
        "paged_attention": ((q[:1], *caches, new(1, k, dtype="int32"), [16 * k]), caches, 0),
    }


SIZES = st.integers(0, 9).flatmap(lambda power: st.integers(2**power, 2 ** (power + 1)))


@pytest.mark.parametrize("name", built_in_chips())
@settings(max_examples=12, deadline=None, derandomize=True, phases=[Phase.generate])
@given(m=st.one_of(st.integers(1, 8), SIZES.map(lambda size: 8 * size)), n=SIZES, k=SIZES)
def test_no_operator_beats_the_memory_or_the_cube(name, m, n, k):
    chip = load_chip(name)
    macs_a_ns = chip.cube_cores * chip.cube_block**3 * chip.clock_mhz / 1000
    bounds = []
    with npu.Simulation(name, values=False, check="off") as sim:
        dev = npu.get_device()
        table = calls(dev, m, 16 * n, 16 * k)
        for operator, (arguments, read, multiplications) in table.items():
            ops.fill(dev.empty(chip.l2_bytes, "uint8"))  # This leaves nothing else in L2.
            nbytes = sum(tensor.nbytes for tensor in read)
            for rate in (chip.memory_gb_s, chip.l2_gb_s):  # The second call is warm.
                getattr(ops, operator)(*arguments)
                bounds.append((operator, max(nbytes / rate, multiplications / macs_a_ns)))
            dev.synchronize()
    spans = [span for at, span in enumerate(sim.trace.select(kind="kernel")) if at % 3]
    assert {each for each in ops.__all__ if isinstance(getattr(ops, each), Operator)} == set(table)
    for span, (operator, least_ns) in zip(spans, bounds, strict=True):
        assert span.duration_ns >= max(least_ns, span.cost.memory_bytes / chip.memory_gb_s), (
            operator
        )


def test_a_kernel_is_quicker_while_l2_holds_its_input():
    with npu.Simulation(values=False, check="off") as sim:
        dev = npu.get_device()
        x, large = dev.empty(2**24, "float16"), dev.empty(2**28, "float16")
        for each in (x, x, large, x):
            ops.reduce_max(each)
    cold, warm, _, evicted = (span.cost for span in sim.trace.select(kind="kernel"))
    assert warm.ns < cold.ns == evicted.ns
    assert (cold.memory_bytes, warm.memory_bytes) == (x.nbytes, 0)


def test_l2_gives_up_the_oldest_tensor_and_writes_results_back():
    chip = load_chip("910B2")
    cache, size = L2(chip), chip.l2_bytes // 4
    assert cache.touch([("a", size)], [("b", size)]) == L2State(0, 0)
    assert cache.touch([("a", size)], []).cached == 1
    assert cache.touch([("c", size)], [("d", size // 2)]).written_back > 0
    assert ("a" in cache, cache.touch([("b", size)], []).cached < 0.5) == (True, True)
