"""Rebuilds published kernels of known structure, to compare modelled times with published ones.

docs/kernels.md gives the sources of the published times.
"""

import itertools
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

from rich.console import Group, RenderableType

from ...kernels import Core, kernel
from ...kernels.tile.execution import Launch
from ...scheduler.api.functions import get_device
from ...scheduler.api.simulation import Simulation
from ...scheduler.api.tensor import Tensor
from ..views.terminal import table

HALF = "float16"
FLOAT = "float32"


def _matrix(*shape: int, dtype: str = HALF) -> Tensor:
    return get_device().empty(shape, dtype)


@kernel
def _add(
    core: Core, x: Tensor, y: Tensor, z: Tensor, tile: int, buffers: int, l2: bool, shift: int
) -> None:
    qx = core.queue("vec_in", tile, HALF, buffers)
    core.local("ub", shift, "uint8")
    qy = core.queue("vec_in", tile, HALF, buffers)
    qz = core.queue("vec_out", tile, HALF, buffers)
    rows = list(core.tiles(8192, 1))
    first, last = rows[0].start * 8192, rows[-1].stop * 8192
    for at in range(first, last, tile):
        n = min(tile, last - at)
        for queue, source in ((qx, x), (qy, y)):
            core.copy((loading := queue.alloc())[:n], source[at : at + n], l2=l2)
            queue.enque(loading)
        a, b = qx.deque(), qy.deque()
        c = qz.alloc()
        core.add(c[:n], a[:n], b[:n])
        qz.enque(c)
        qx.free(a)
        qy.free(b)
        core.copy(z[at : at + n], qz.deque()[:n])
        qz.free(c)


def add(cores: int, tile: int, buffers: int, l2: bool = True, shift: int = 0) -> Launch:
    """Add two large matrices. `shift` bytes between the input queues move them to other banks."""
    return _add[cores](*(_matrix(8192 * 8192) for _ in range(3)), tile, buffers, l2, shift)


def _loads(core: Core, x: Tensor, tile: tuple[int, int], pattern: str) -> None:
    buffer = core.local("ub" if core.unit == "vector" else "l1", tile, HALF)
    rows, columns = x.shape
    band = rows // core.count
    shared = pattern in ("same order", "rotated")
    bands = range(core.count) if shared else [0]
    first_band = 0 if pattern == "same order" else core.index
    firsts = [(first_band + n) % core.count * band for n in bands]
    parts = 4 if pattern == "quarters" else 1
    repeats = 4 if pattern in ("quarters", "x4") else 1
    for part, _ in itertools.product(range(parts), range(repeats)):
        lefts = range(part * columns // parts, (part + 1) * columns // parts, tile[1])
        tops = (top for first in firsts for top in range(first, first + band, tile[0]))
        for top, left in itertools.product(tops, lefts):
            source = x[top : top + tile[0], left : left + tile[1]]
            whole = source.shape == tile
            core.copy(
                buffer if whole else buffer[: len(source), : source.shape[1]], source, not shared
            )


def loads(
    unit: str, cores: int, shape: tuple[int, int], tile: tuple[int, int], pattern: str = "once"
) -> Launch:
    """Load a matrix tile by tile into "ub" or "l1". Its rows form one band for each core.

    The `pattern` says what each core loads:

    - "once": its own band. "x4": its own band, four times.
    - "quarters": each quarter of its band's columns four times, and then the next quarter.
    - "same order": every band, from the first. "rotated": every band, from its own.
    """
    chosen = kernel(unit="cube")(_loads) if unit == "l1" else kernel(_loads)
    return chosen[cores](_matrix(*shape), tile, pattern)


@kernel(unit="cube")
def _mmad(
    core: Core,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    m: int,
    block: tuple[int, int],
    passes: int,
    depths: tuple[int, int],
) -> None:
    n, k = 256, 64
    size = 8192
    l1 = [
        core.queue("l1", (side, depth * k), HALF)
        for side, depth in zip((m, n), depths, strict=True)
    ]
    l0 = core.queue("l0a", (m, k), HALF), core.queue("l0b", (n, k), HALF)
    results = core.queue("l0c", (m, n), FLOAT, 1)
    down = size // passes // block[0]  # how many blocks lie above one another in a pass
    left = core.index // down * block[1]
    firsts = (each * size // passes + core.index % down * block[0] for each in range(passes))
    for first in firsts:
        corners = itertools.product(
            range(first, first + block[0], m), range(left, min(left + block[1], size), n)
        )
        for top, column in corners:
            sources = a[top : top + m], b[column : column + n]
            result = results.alloc()
            held = {}
            for step in range(size // k):
                for side, depth in enumerate(depths):
                    if step % depth == 0:
                        core.copy(
                            slot := l1[side].alloc(), sources[side][:, step * k :][:, : depth * k]
                        )
                        l1[side].enque(slot)
                        held[side] = l1[side].deque()
                    core.copy(moved := l0[side].alloc(), held[side][:, step % depth * k :][:, :k])
                    l0[side].enque(moved)
                    if step % depth == depth - 1:
                        l1[side].free(held[side])
                x, y = l0[0].deque(), l0[1].deque()
                core.mmad(result, x, y.T, accumulate=step > 0)
                l0[0].free(x)
                l0[1].free(y)
            results.enque(result)
            core.fixpipe(c[top : top + m, column : column + n], results.deque())
            results.free(result)


def mmad(
    cores: int, m: int, block: tuple[int, int], passes: int, depths: tuple[int, int]
) -> Launch:
    """Multiply two large matrices. In each pass, a core computes one `block` of the result.

    `m` is the height of a tile. `depths` says, for each operand, how many steps along k one load
    into L1 covers.
    """
    return _mmad[cores](*(_matrix(8192, 8192) for _ in range(3)), m, block, passes, depths)


@kernel
def _in_ub(
    core: Core, names: list[str], size: int, dtype: str, places: list[int], count: int
) -> None:
    """Repeat vector instructions. `places` are byte offsets: the destination, then the sources."""
    item = 4 if dtype == FLOAT else 2
    ub = core.local("ub", 147_456 // item, dtype)
    dst, *sources = (ub[place // item :][:size] for place in places)
    for _, name in itertools.product(range(count), names):
        getattr(core, name)(dst, *sources)


def banks(dst: int, second: int) -> Launch:
    """Measure bank conflicts: add, with the destination and the second source at these offsets."""
    return _in_ub[1](["add"], 4096, FLOAT, [dst, 0, second], 1000)


def vector(*names: str) -> Launch:
    """Repeat one vector instruction that has two sources, or several that have one each."""
    places = [1024, 0, 512] if len(names) == 1 else [1024, 0]
    return _in_ub[1](list(names), 256, HALF, places, 10_000)


@kernel(unit="mix")
async def _steps(core: Core, a: Tensor, b: Tensor, c: Tensor, steps: int, hands_off: bool) -> None:
    if core.unit == "vector":
        if hands_off:
            await core.wait_signal(0)
            x = core.local("ub", (3, 256), HALF)
            for row in range(2):
                core.copy(x[row], a[row, :256])
            core.barrier()
            core.add(x[2], x[0], x[1])
            core.barrier()
            core.copy(a[2, :256], x[2])
        return
    stages = [[core.queue(at, (128, 128), HALF, 1) for at in ("l1", l0)] for l0 in ("l0a", "l0b")]
    results = core.queue("l0c", (128, 128), FLOAT, 1)
    for step in range(steps):
        at = step % 32 * 128
        for (l1, l0), source in zip(stages, (a[:, at : at + 128], b[at : at + 128]), strict=True):
            core.copy(staged := l1.alloc(), source)
            l1.enque(staged)
            core.copy(moved := l0.alloc(), l1.deque())
            l1.free(staged)
            l0.enque(moved)
        x, y = (l0.deque() for _, l0 in stages)
        core.mmad(result := results.alloc(), x, y)
        stages[0][1].free(x)
        stages[1][1].free(y)
        results.enque(result)
        core.fixpipe(c, results.deque())
        results.free(result)
    core.signal("fix", 0)


def steps(count: int, hands_off: bool = True) -> Launch:
    """Run `count` matmul steps on the cube. With `hands_off`, the vector cores then do an add."""
    c = _matrix(128, 128, dtype=FLOAT)
    return _steps[1](_matrix(128, 4096), _matrix(4096, 128), c, count, hands_off)


@kernel(unit="cube")
def _on_the_cube(core: Core, x: Tensor, path: str, window: int) -> None:
    l1 = core.local("l1", 131_072, HALF)
    l0a = core.local("l0a", 8192, HALF)
    l0c = core.local("l0c", (128, 128), FLOAT)
    for n in range(20_480 if path == "l0a" else 1280):
        if path == "l1":
            core.copy(l1, x[core.index * window + n % window])
        elif path == "l0a":
            core.copy(l0a, l1[:8192])
        else:
            core.copy(x, l0c)


def cube_path(path: str, cores: int = 1, window: int = 1280) -> Launch:
    """Repeat one copy on cube cores: GM to "l1", L1 to "l0a", or L0C to "gm".

    For "l1", each core cycles through its own `window` rows of the source.
    """
    x = _matrix(128, 128, dtype=FLOAT) if path == "gm" else _matrix(cores * window, 131_072)
    return _on_the_cube[cores](x, path, window)


@kernel
def _through(core: Core, x: Tensor, y: Tensor) -> None:
    ub = core.local("ub", 32_768, HALF)
    for n in range(5120):
        core.copy(ub, x[n])
        core.copy(y[n], ub)


def through() -> Launch:
    """Copy a matrix from GM to GM, one row at a time through UB."""
    return _through[1](_matrix(5120, 32_768), _matrix(5120, 32_768))


class Case(NamedTuple):
    """A published measurement, and the function that launches our version of its kernel."""

    chip: str
    published_us: float
    launch: Callable[[], Launch]


_SQUARE = (12288, 12288)
_ODD = (12288, 12287)
_B1 = "910B1"
_B3 = "910B3"
_950 = "950PR"
_TABLE: dict[str, tuple[str, float, Callable[[], Launch]]] = {
    "add1_b1": (_B1, 6909.6, partial(add, 1, 4096, 1)),
    "add2_b1": (_B1, 306.58, partial(add, 48, 4096, 1)),
    "add4_b1": (_B1, 264.02, partial(add, 48, 16384, 2)),
    "add6_b1": (_B1, 184.52, partial(add, 48, 16256, 2, False, 768)),
    "add1_950": (_950, 8924.021, partial(add, 1, 4096, 1)),
    "add4_950": (_950, 247.665, partial(add, 64, 21760, 2)),
    "add5_950": (_950, 182.04, partial(add, 64, 21760, 2, False)),
    "copy_ub_s1_b1": (_B1, 564.84, partial(loads, "ub", 48, _SQUARE, (1, 64))),
    "copy_ub_s2_b1": (_B1, 233.54, partial(loads, "ub", 48, _SQUARE, (64, 64))),
    "copy_ub_s3_b1": (_B1, 215.82, partial(loads, "ub", 48, _SQUARE, (64, 1024))),
    "copy_ub_s4_b1": (_B1, 275.3, partial(loads, "ub", 48, _ODD, (64, 1024))),
    "copy_ub_s6_b1": (_B1, 365.74, partial(loads, "ub", 48, _SQUARE, (64, 1024), "quarters")),
    "copy_ub_s7_b1": (_B1, 539.42, partial(loads, "ub", 48, (6144, 512), (128, 64), "same order")),
    "copy_ub_s8_b1": (_B1, 328.88, partial(loads, "ub", 48, (6144, 512), (128, 64), "rotated")),
    "copy_ub_s1_950": (_950, 884.06, partial(loads, "ub", 64, _SQUARE, (1, 64))),
    "copy_ub_s3_950": (_950, 188.52, partial(loads, "ub", 64, _SQUARE, (64, 1024))),
    "copy_ub_s4_950": (_950, 192.07, partial(loads, "ub", 64, _ODD, (64, 1024))),
    "copy_ub_s6_950": (_950, 354.95, partial(loads, "ub", 64, _SQUARE, (64, 1024), "quarters")),
    "copy_ub_s7_950": (
        _950,
        342.29,
        partial(loads, "ub", 64, (8192, 512), (128, 64), "same order"),
    ),
    "copy_ub_s8_950": (_950, 335.64, partial(loads, "ub", 64, (8192, 512), (128, 64), "rotated")),
    "mmad1_b1": (_B1, 4121.16, partial(mmad, 24, 128, (2048, 1536), 1, (8, 4))),
    "mmad2_b1": (_B1, 4081.64, partial(mmad, 24, 128, (1024, 1536), 2, (8, 4))),
    "mmad1_950": (_950, 2572.047, partial(mmad, 32, 256, (2048, 1024), 1, (4, 4))),
    "mmad2_950": (_950, 2574.492, partial(mmad, 32, 256, (1024, 1024), 2, (4, 4))),
    "bank1": (_B1, 47.8, partial(banks, 0x20000, 0x10100)),
    "bank2": (_B1, 83.34, partial(banks, 0x10000, 0x4000)),
    "bank3": (_B1, 83.34, partial(banks, 0x14100, 0x10000)),
    "bank4": (_B1, 47.78, partial(banks, 0x4000, 0x10100)),
    "bank5": (_B1, 75.02, partial(banks, 0x4020, 0x10100)),
    "bank6": (_B1, 47.8, partial(banks, 0x10100, 0x10100)),
    "cube_loop_b3": (_B3, 775.756, partial(steps, 960, False)),
    "gm_l1_b3": (_B3, 2382.048, partial(cube_path, "l1")),
    "gm_l1_allcores_b3": (_B3, 4355.868, partial(cube_path, "l1", 20, 64)),
    "gm_ub_gm_b3": (_B3, 3871.736, through),
    "l1_l0a_b3": (_B3, 742.476, partial(cube_path, "l0a")),
    "l0c_gm_b3": (_B3, 588.052, partial(cube_path, "gm")),
    "vec_exp_ln_sqrt_rsqrt_b3": (_B3, 768.656, partial(vector, "exp", "ln", "sqrt", "rsqrt")),
    "vec_add_b3": (_B3, 168.564, partial(vector, "add")),
    "vec_mul_b3": (_B3, 174.184, partial(vector, "mul")),
    "vec_max_b3": (_B3, 157.52, partial(vector, "max")),
    "vec_min_b3": (_B3, 157.664, partial(vector, "min")),
    **{
        f"handoff{128 * count}_b3": (_B3, us, partial(steps, count))
        for count, us in {1: 3.82, 2: 4.58, 3: 5.46, 4: 6.24, 8: 9.54, 16: 15.96}.items()
    },
}
CASES = {name: Case(*row) for name, row in _TABLE.items()}


def predict_us(case: str) -> float:
    """Return the modelled time of a case, which for a bank case is only the vector pipe's.

    The checker is off, because some cases race on purpose.
    """
    chip, _, launch = CASES[case]
    with Simulation(chip, values=False, check="off", trace=False):
        launched = launch()
    assert launched.profile
    return (launched.profile.pipe_ns["v"] if "bank" in case else launched.profile.task_ns) / 1000


def report(cases: list[str]) -> RenderableType:
    """Tabulate the published and the modelled time of each case."""
    grid = table("case", ">published us", ">modelled us", ">error")
    errors = []
    with ProcessPoolExecutor(2) as pool:
        for case, predicted in zip(cases, pool.map(predict_us, cases), strict=True):
            published = CASES[case].published_us
            errors.append(predicted / published - 1)
            grid.add_row(case, f"{published:.1f}", f"{predicted:.1f}", f"{errors[-1]:+.1%}")
    sizes = [abs(error) for error in errors]
    return Group(
        grid,
        f"{len(cases)} cases: median {statistics.median(sizes):.1%}, worst {max(sizes):.1%}",
    )
