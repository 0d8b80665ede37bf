import inspect
import pydoc
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import npuloop as npu
from npuloop import ops
from npuloop.kernels import Core, kernel, library, tune
from npuloop.kernels.tile.instructions import VECTOR
from npuloop.tools.bench import pipelines

RANDOM = np.random.default_rng(0)


@pytest.fixture
def dev():
    """Findings fail these tests."""
    with npu.Simulation():
        yield npu.get_device()


def result(tensor):
    tensor.device.synchronize()
    return tensor.numpy()


@pytest.mark.parametrize(("blocks", "buffers"), [(1, 1), (7, 2), (100, 3)])
def test_add_with_a_short_last_tile_and_more_blocks_than_cores(dev, blocks, buffers):
    a, b = RANDOM.standard_normal((2, 30_001), np.float32)
    library.add[blocks](dev.tensor(a), dev.tensor(b), z := dev.empty(a.shape, "f4"), 256, buffers)
    assert np.array_equal(result(z), a + b)


def test_softmax(dev):
    x = RANDOM.standard_normal((9, 100), np.float32)
    library.softmax[4](dev.tensor(x), y := dev.empty(x.shape, "f4"))
    np.testing.assert_allclose(result(y), np.exp(x) / np.exp(x).sum(1, keepdims=True), 1e-5)


def test_a_reduction_across_cores(dev):
    x = RANDOM.integers(-9, 9, 10_001).astype(np.float32)
    library.total[8](dev.tensor(x), dev.empty(8, "f4"), out := dev.empty(1, "f4"), 512)
    assert result(out) == x.sum()


@pytest.mark.parametrize("tile", [(128, 256, 64), (16, 32, 16)])
def test_matmul_with_ragged_edges(dev, tile):
    a, b = (RANDOM.integers(-3, 3, shape).astype("f2") for shape in ((140, 70), (70, 270)))
    library.matmul[3](dev.tensor(a), dev.tensor(b), c := dev.empty((140, 270), "f2"), *tile)
    assert np.array_equal(result(c), a.astype("f4") @ b)


@kernel
def apply(core, name, out, *inputs, **options):
    tiles = [core.local("ub", each.shape, each.dtype) for each in (out, *inputs)]
    for tile, source in zip(tiles[1:], inputs, strict=True):
        core.copy(tile, source)
    core.barrier()
    getattr(core, name)(*tiles, **options)
    core.barrier()
    core.copy(out, tiles[0])


A, B = np.float32([4, 0.25, 1, 9]), np.float32([2, 0.5, 1, -3])
EXPECTED = {
    "add": [6, 0.75, 2, 6], "sub": [2, -0.25, 0, 12], "mul": [8, 0.125, 1, -27],
    "div": [2, 0.5, 1, -3], "max": [4, 0.5, 1, 9], "min": [2, 0.25, 1, -3],
    "abs": [2, 0.5, 1, 3], "relu": [2, 0.5, 1, 0], "fill": B, "reciprocal": [0.25, 4, 1, 1 / 9],
    "sqrt": [2, 0.5, 1, 3], "rsqrt": [0.5, 2, 1, 1 / 3], "exp": np.e**A, "ln": np.log(A),
    "less": A < B, "less_equal": A <= B, "greater": A > B, "greater_equal": A >= B,
    "equal": A == B, "not_equal": A != B, "select": [4, 0.5, 1, 9],
    "reduce_sum": [14.25], "reduce_max": [9], "reduce_min": [0.25],
    "tanh": np.tanh(A), "sin": np.sin(A), "cos": np.cos(A), "broadcast": np.full((3, 8), 4),
    "transpose": np.tile(A, (8, 2)).T,
}  # fmt: skip


# test_tile_instructions.py has these, whose operands are integers or numbers.
NOT_OF_FLOAT_TENSORS = ("arange", "bitwise_", "shift_")


@pytest.mark.parametrize("name", [n for n in VECTOR if not n.startswith(NOT_OF_FLOAT_TENSORS)])
def test_every_vector_instruction(dev, name):
    expected = np.asarray(EXPECTED[name])
    inputs = {1: [B if name in ("abs", "relu", "fill") else A], 2: [A, B], 3: [A > B, A, B]}
    if name in ("broadcast", "transpose"):
        inputs[1] = [A[:1, None] if name == "broadcast" else expected.T]
    out = dev.empty(expected.shape, bool if expected.dtype == bool else "f4")
    apply[1](name, out, *map(dev.tensor, inputs[VECTOR[name].operands]))
    np.testing.assert_allclose(result(out), expected, 1e-6)


@pytest.mark.parametrize("name", VECTOR)
def test_a_vector_instruction_is_a_documented_method(name):
    method = getattr(Core, name)
    _, *parameters = inspect.signature(method).parameters.values()
    assert len(parameters) == 1 + VECTOR[name].operands
    for each in parameters:
        assert each.kind is each.POSITIONAL_ONLY and each.annotation is not each.empty
        assert f"\n    {each.name}: " in inspect.getdoc(method)
    assert "Raises:\n    ArgumentError: " in inspect.getdoc(method)


def test_help_shows_the_vector_instructions(dev):
    cores = []
    kernel(lambda core: cores.append(core))[1]()
    dev.synchronize()
    for subject in (Core, cores[0].add):
        assert "Compute `dst = a + b`" in pydoc.render_doc(subject, renderer=pydoc.plaintext)
    with pytest.raises(AttributeError, match=r"a core has no 'ad'; its vector instr.*'add'"):
        cores[0].ad()


def test_a_number_can_stand_for_either_source(dev):
    @kernel
    def body(core, out):
        a, mask = core.local("ub", 8, "f4"), core.local("ub", 8, bool)
        core.fill(a, np.float32(3))
        core.sub(a, 10, a)
        core.div(a, a, 2.0)
        core.less(mask, 3, a)
        core.select(a, mask, a, -1)
        core.barrier()
        core.copy(out[0], a)
        core.barrier()
        core.select(a, mask, 1, np.int8(2))
        core.barrier()
        core.copy(out[1], a)

    body[1](out := dev.empty((2, 8), "f4"))
    assert result(out).tolist() == [[3.5] * 8, [1] * 8]


TYPED_KERNEL = """\
import numpy as np
from npuloop.kernels import Core

def body(core: Core) -> None:
    a = core.local("ub", 8, "f4")
    core.add(a, a, a)
    core.mul(a, 2, a[:8])
    core.fill(a, np.float32(1))
    core.ad(a, a, a)  # type: ignore[attr-defined]
    core.add(a, a)  # type: ignore[call-arg]
    core.exp(a, 1.0)  # type: ignore[arg-type]
"""


@pytest.mark.slow
def test_a_type_checker_refuses_a_wrong_vector_instruction(tmp_path, monkeypatch):
    """In strict mode, each `type: ignore` is itself an error unless its line has that error."""
    mypy = pytest.importorskip("mypy.api")
    (tmp_path / "typed.py").write_text(TYPED_KERNEL)
    monkeypatch.setenv("MYPYPATH", str(Path(npu.__file__).parent.parent))
    monkeypatch.chdir(tmp_path)
    report, errors, status = mypy.run(["--strict", "--follow-imports=silent", "typed.py"])
    assert status == 0, report + errors


@pytest.mark.parametrize(
    ("mode", "target", "values", "expected"),
    [
        ("rint", "i4", [2.5, -2.5, 3.5, 1e20], [2, -2, 4, 2**31 - 1]),
        ("floor", "i4", [2.5, -2.5, 3.5], [2, -3, 3]),
        ("ceil", "i2", [2.5, -2.5, -1e9], [3, -2, -32768]),
        ("round", "f4", [2.5, -2.5, 0.49999997], [3, -3, 0]),
        ("trunc", "i8", [2.5, -2.5, 3.5], [2, -2, 3]),
        ("none", "f2", [2049, 2051], [2048, 2052]),
        ("odd", "f2", [2049, 2051, 2052], [2050, 2050, 2052]),
        ("ceil", ml_dtypes.bfloat16, [257, -257], [258, -256]),
    ],
)
def test_casts_round_and_saturate(dev, mode, target, values, expected):
    apply[1](
        "cast", out := dev.empty(len(values), target), dev.tensor(np.float32(values)), mode=mode
    )
    assert result(out).astype(float).tolist() == expected


@pytest.mark.parametrize("chip", ["910B2", "950PR"])
def test_a_dtype_that_the_chip_lacks_is_refused(chip):
    with npu.Simulation(chip):
        dev = npu.get_device()
        x = dev.tensor(np.ones(8, ml_dtypes.bfloat16))
        apply[1]("add", x, x, x)
        if chip == "950PR":
            assert result(x).astype(int).tolist() == [2] * 8
        else:
            with pytest.raises(npu.TaskError, match="no such instruction for bfloat16"):
                dev.synchronize()


@kernel(unit="mix")
async def matmul_then_double(core, a, product, out, signals=True):
    if core.unit == "cube":
        x, y = (core.local(memory, a.shape, a.dtype) for memory in ("l0a", "l0b"))
        core.copy(x, a)
        core.copy(y, a)
        core.barrier()
        core.mmad(c := core.local("l0c", a.shape, "f4"), x, y)
        core.barrier()
        core.fixpipe(product, c, relu=True)
        core.signal("fix", 3)
        return
    if signals:
        await core.wait_signal(3)
    half, tile = np.s_[8 * core.index : 8 * core.index + 8], core.local("ub", (8, 16), "f4")
    core.copy(tile, product[half])
    core.barrier()
    core.copy(out, tile, atomic="add")


@pytest.mark.parametrize("signals", [True, False])
def test_a_mixed_kernel_with_atomic_stores(signals):
    a = RANDOM.integers(-3, 3, (16, 16)).astype("f2")
    with npu.Simulation(check="collect", pipes=True) as sim:
        dev = npu.get_device()
        out = dev.tensor(np.zeros((8, 16), "f4"))
        matmul_then_double[1](dev.tensor(a), dev.empty((16, 16), "f4"), out, signals)
        dev.stream().task("all the vector cores", 1, cores=48)
        assert np.array_equal(result(out), np.maximum(a @ a, 0).reshape(2, 8, 16).sum(0))
    assert [finding.kind for finding in sim.findings] == ["core-race", "flag"] * (not signals)
    lanes = {sim.trace.lanes[span.lane].name for span in sim.trace.select(kind="pipe")}
    assert {"cube0.m", "cube0.fix", "vector0.mte3", "vector1.mte3"} <= lanes
    first, second = sim.trace.select(kind="kernel")
    assert second.start_ns >= first.end_ns


def test_time_by_hand(simulate):
    def program(dev):
        x = dev.tensor(np.ones((2, 4 * 1024), np.float32))
        launches.append(library.add[1](x[0], x[1], dev.empty(4096, "f4"), 1024, 1))

    # A load or a store of 4096 bytes takes 64 ns. The add's 16 vectors take two cycles each, since
    # its sources meet in a bank group. With one buffer, only the store overlaps the next loads.
    launches = []
    sim = simulate(program)
    profile = launches[0].profile
    assert sim.trace.select(name="add").busy_ns == profile.task_ns == 1000 + 4 * (128 + 32) + 64
    assert (profile.pipe_ns, profile.bound) == ({"v": 128, "mte2": 512, "mte3": 256}, "mte2")


@pytest.mark.parametrize(("cores", "size"), [(1, 2**19), (8, 2**21), (48, 3 * 2**22)])
@pytest.mark.parametrize(("tile", "buffers"), [(4096, 1), (8192, 2)])
def test_the_built_in_add_agrees(cores, size, tile, buffers):
    with npu.Simulation(values=False, check="off") as sim:
        x, y, z = (npu.get_device().empty(size, "f4") for _ in range(3))
        library.add[cores](x, y, z, tile, buffers)
        ops.add(x, y, out=z, tiling=ops.Tiling(cores=cores, tile=tile, buffers=buffers))
    written, built_in = (span.duration_ns for span in sim.trace.select(name="add"))
    assert written == pytest.approx(built_in, rel=0.05)


def test_quick_published_cases():
    ladder = [pipelines.predict_us(case) for case in ("add2_b1", "add4_b1", "add6_b1")]
    assert ladder == pytest.approx([306.58, 264.02, 184.52], rel=0.05)
    for case in ("copy_ub_s4_b1", "copy_ub_s6_950", "bank1", "bank2", "cube_loop_b3", "l1_l0a_b3"):
        assert pipelines.predict_us(case) == pytest.approx(pipelines.CASES[case][1], rel=0.08)


def test_kernels_replay_from_a_graph_and_take_faults(dev):
    s, x = dev.stream(), dev.tensor(np.ones(64, "f4"))
    with s.capture() as graph:
        library.add[2](x, x, x, 16, stream=s)
    npu.current().faults.fail("add", nth=3)
    for _ in range(3):
        s.replay(graph)
    with pytest.raises(npu.TaskError, match="'add' failed"):
        s.synchronize()
    assert x.numpy()[0] == 4


def test_tune_ranks_what_fits_and_drops_the_rest():
    def launch(tile, buffers):
        x = npu.get_device().tensor(np.ones(2**16, "f4"))
        return library.add[1](x, x, npu.get_device().empty(2**16, "f4"), tile, buffers)

    tuning = tune(launch, {"tile": [512, 16384], "buffers": [1, 2]})
    assert [tuple(setting.values()) for setting, _ in tuning.ranked] == [
        (16384, 1),
        (512, 2),
        (512, 1),
    ]
    assert "'buffers': 2}: dropped, out-of-bounds: UB needs 256 KiB of 192 KiB" in str(tuning)


@pytest.mark.parametrize("gap", [8, 2048, 16384 - 4096])
def test_a_raw_copy_within_ub_meets_the_same_banks_as_a_plain_one(gap):
    @kernel
    def move(core, raw):
        src, _, dst = (core.local("ub", size, "float32") for size in (4096, gap, 4096))
        core.fill(src, 1)
        core.data_copy(dst, src, 4096) if raw else core.copy(dst, src)

    with npu.Simulation(check="off") as sim:
        move[1](True), move[1](False)
    raw, plain = sim.trace.select(kind="kernel")
    assert raw.duration_ns == plain.duration_ns


def test_a_block_that_has_ended_gives_back_its_memory():
    @kernel
    def fill(core):
        core.fill(core.local("ub", 40_000, "f4"), 1)

    with npu.Simulation():
        tracemalloc.start()
        fill[500](stream=npu.get_device().stream())
        npu.get_device().synchronize()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 500 * 160_000 / 4
