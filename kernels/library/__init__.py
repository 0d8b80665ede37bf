"""Example kernels to learn from. Launch one as `library.add[blocks](x, y, z, tile)`."""

from collections.abc import Iterator

import numpy as np

from ...device.units import ceil_div
from ...scheduler.api.tensor import Tensor
from ..tile.core import Core
from ..tile.launch import kernel
from .attention import SLOTS, Attention, CubeHalf, VectorHalf

__all__ = ["add", "flash_attention", "matmul", "softmax", "total"]


@kernel
def add(core: Core, x: Tensor, y: Tensor, z: Tensor, tile: int, buffers: int = 2) -> None:
    """Compute `z = x + y` for vectors, with loads, adds and stores overlapped.

    Args:
        core: The block's core, which the launch supplies.
        x: A tensor with one axis.
        y: A tensor with the shape and dtype of `x`.
        z: The result, with the shape and dtype of `x`.
        tile: The number of elements in a tile.
        buffers: How many tiles of each tensor UB holds.
    """
    qx = core.queue("vec_in", tile, x.dtype, buffers)
    qy = core.queue("vec_in", tile, y.dtype, buffers)
    qz = core.queue("vec_out", tile, z.dtype, buffers)
    for part in core.tiles(x.size, tile):
        n = part.stop - part.start
        for queue, source in ((qx, x), (qy, y)):
            loading = queue.alloc()
            core.copy(loading[:n], source[part])
            queue.enque(loading)
        a, b, c = qx.deque(), qy.deque(), qz.alloc()
        core.add(c[:n], a[:n], b[:n])
        qz.enque(c)
        qx.free(a)
        qy.free(b)
        c = qz.deque()
        core.copy(z[part], c[:n])
        qz.free(c)


@kernel
def softmax(core: Core, x: Tensor, y: Tensor, buffers: int = 2) -> None:
    """Compute the softmax of each row of a matrix.

    Args:
        core: The block's core, which the launch supplies.
        x: A float16 or float32 matrix.
        y: The result, with the shape and dtype of `x`.
        buffers: How many rows of each matrix UB holds. They must all fit.
    """
    rows, width = x.shape
    inputs = core.queue("vec_in", width, x.dtype, buffers)
    outputs = core.queue("vec_out", width, x.dtype, buffers)
    reduced = core.local("ub", 1, x.dtype)
    for part in core.tiles(rows, 1):
        row = inputs.alloc()
        core.copy(row, x[part.start])
        inputs.enque(row)
        row, out = inputs.deque(), outputs.alloc()
        core.reduce_max(reduced, row)
        core.sub(out, row, core.get(reduced))
        inputs.free(row)
        core.exp(out, out)
        core.reduce_sum(reduced, out)
        core.mul(out, out, 1 / core.get(reduced))
        outputs.enque(out)
        out = outputs.deque()
        core.copy(y[part.start], out)
        outputs.free(out)


@kernel
async def total(core: Core, x: Tensor, partial: Tensor, out: Tensor, tile: int) -> None:
    """Compute `out[0] = x.sum()` across cores.

    Each block sums its share into `partial`. After a barrier, block 0 adds those sums up. The
    barrier needs all blocks to run at once, so launch no more blocks than there are vector cores.

    Args:
        core: The block's core, which the launch supplies.
        x: A float16 or float32 tensor with one axis.
        partial: A workspace with the dtype of `x`, and at least one element for each block.
        out: The result: one element, with the dtype of `x`.
        tile: The number of elements in a tile.
    """
    inputs = core.queue("vec_in", tile, x.dtype)
    sums = core.local("ub", max(tile, core.count), x.dtype)
    one = core.local("ub", 1, x.dtype)
    core.fill(sums, 0)
    for part in core.tiles(x.size, tile):
        n = part.stop - part.start
        loading = inputs.alloc()
        core.copy(loading[:n], x[part])
        inputs.enque(loading)
        loaded = inputs.deque()
        core.add(sums[:n], sums[:n], loaded[:n])
        inputs.free(loaded)
    core.reduce_sum(one, sums)
    core.barrier("all")
    core.copy(partial[core.index : core.index + 1], one)
    await core.sync_all()
    if core.index == 0:
        core.copy(sums[: core.count], partial[: core.count])
        core.barrier("all")
        core.reduce_sum(one, sums[: core.count])
        core.barrier("all")
        core.copy(out, one)


@kernel(unit="cube")
def matmul(
    core: Core,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    m: int = 128,
    n: int = 256,
    k: int = 64,
    buffers: int = 2,
) -> None:
    """Compute `c = a @ b` on the cube cores, tile by tile.

    The defaults fill the 910B's buffers in half precision: for float32, halve `k`.

    Args:
        core: The block's core, which the launch supplies.
        a: A matrix of float16, bfloat16, float32, int8, or int4 in rows of even length.
        b: A matrix with the dtype of `a`.
        c: The result: int32 if `a` has integers, and otherwise float16, bfloat16 or float32.
        m: The rows of a tile of `c`.
        n: The columns of a tile of `c`.
        k: The length of a step along the inner axis.
        buffers: How many tiles of `a`, and of `b`, L1 and L0 each hold.
    """
    for _ in matmul_tiles(core, a, b, c, m, n, k, buffers):
        pass


def matmul_tiles(
    core: Core, a: Tensor, b: Tensor, c: Tensor, m: int, n: int, k: int, buffers: int = 2
) -> Iterator[None]:
    """The body of `matmul`. It yields after issuing each tile's store, so fused code can follow."""
    a1, a0 = (core.queue(position, (m, k), a.dtype, buffers) for position in ("l1", "l0a"))
    b1, b0 = (core.queue(position, (k, n), b.dtype, buffers) for position in ("l1", "l0b"))
    wide = np.int32 if a.dtype.name in ("int8", "int4") else np.float32
    results = core.queue("l0c", (m, n), wide, 1)
    across = ceil_div(c.shape[1], n)
    for part in core.tiles(ceil_div(c.shape[0], m) * across, 1):
        top, left = part.start // across * m, part.start % across * n
        tile = c[top : top + m, left : left + n]
        result = results.alloc()
        for at in range(0, a.shape[1], k):
            operands = []
            sources = a[top : top + m, at : at + k], b[at : at + k, left : left + n]
            for l1, l0, source in zip((a1, b1), (a0, b0), sources, strict=True):
                used = np.s_[: source.shape[0], : source.shape[1]]
                core.copy((staged := l1.alloc())[used], source)
                l1.enque(staged)
                core.copy((moved := l0.alloc())[used], l1.deque()[used])
                l1.free(staged)
                l0.enque(moved)
                operands.append(l0.deque()[used])
            core.barrier("m")  # only small tiles need this
            core.mmad(result[: tile.shape[0], : tile.shape[1]], operands[0], operands[1], at > 0)
            a0.free(operands[0])
            b0.free(operands[1])
        results.enque(result)
        core.fixpipe(tile, results.deque()[: tile.shape[0], : tile.shape[1]])
        results.free(result)
        yield


@kernel(unit="mix")
async def flash_attention(
    core: Core,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    workspace: Tensor,
    causal: bool = False,
    scale: float | None = None,
    rows: int = 128,
    keys: int = 128,
) -> None:
    """Compute `out = softmax(q @ k.T * scale) @ v` for each head, with an online softmax.

    The cube core multiplies one tile while its vector cores take the softmax of another. The
    default tiles fit the 910B for a `dim` of up to 128: for 256, halve `rows` and `keys`.

    Args:
        core: The block's core, which the launch supplies.
        q: The queries, as [heads, queries, dim], of float16 or bfloat16. Fold a batch into heads.
        k: The keys, as [key heads, length, dim], with the dtype of `q`. If it has fewer heads than
            `q`, each serves an equal group of neighbouring heads.
        v: The values, with the shape and dtype of `k`.
        out: The result, with the shape and dtype of `q`.
        workspace: A float32 tensor of [blocks, rows * (3 * keys + 2 * dim)].
        causal: If true, the last query sees every key, and each earlier one sees one fewer.
        scale: What the scores are multiplied by. By default, `dim ** -0.5`.
        rows: The queries in a tile, a multiple of 16.
        keys: The keys in a tile, a multiple of 32.
    """
    problem = Attention(q, k, v, out, workspace, causal, scale, rows, keys)
    half = CubeHalf(core, problem) if core.unit == "cube" else VectorHalf(core, problem)
    steps = list(problem.steps(half.block))
    for at in range(len(steps) + 1):
        if at < len(steps):
            await half.begin(steps[at], at % SLOTS)
        if at > 0:
            await half.finish(steps[at - 1], (at - 1) % SLOTS)
