"""Kernels to learn from."""

from collections.abc import Iterator

import numpy as np

from ..device.units import ceil_div
from ..scheduler.api.tensor import Tensor
from .tile.core import Core
from .tile.launch import kernel

__all__ = ["add", "matmul", "softmax", "total"]


@kernel
def add(core: Core, x: Tensor, y: Tensor, z: Tensor, tile: int, buffers: int = 2) -> None:
    """`z = x + y`, for vectors."""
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
    """Along each row of a matrix. A row must fit in UB. It reads scalars, so it needs values."""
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
    """`out[0] = x.sum()`: each block sums its share into `partial`, and block 0 adds those up."""
    inputs = core.queue("vec_in", tile, x.dtype)
    sums, one = core.local("ub", max(tile, core.count), x.dtype), core.local("ub", 1, x.dtype)
    core.fill(sums, 0)
    for part in core.tiles(x.size, tile):
        n, loading = part.stop - part.start, inputs.alloc()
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
    """`c = a @ b`, in tiles of `m` by `n`, stepping `k` along the inner axis.

    The defaults fill the 910B's buffers in half precision: for float32, halve `k`.
    """
    for _ in matmul_tiles(core, a, b, c, m, n, k, buffers):
        pass


def matmul_tiles(
    core: Core, a: Tensor, b: Tensor, c: Tensor, m: int, n: int, k: int, buffers: int = 2
) -> Iterator[None]:
    """The body of `matmul`, which pauses when it has issued the store of each tile."""
    a1, a0 = (core.queue(position, (m, k), a.dtype, buffers) for position in ("l1", "l0a"))
    b1, b0 = (core.queue(position, (k, n), b.dtype, buffers) for position in ("l1", "l0b"))
    results, across = (
        core.queue("l0c", (m, n), np.int32 if a.dtype == np.int8 else np.float32, 1),
        ceil_div(c.shape[1], n),
    )
    for part in core.tiles(ceil_div(c.shape[0], m) * across, 1):
        top, left = part.start // across * m, part.start % across * n
        tile, result = c[top : top + m, left : left + n], results.alloc()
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
            core.barrier("m")  # which only small tiles need
            core.mmad(result[: tile.shape[0], : tile.shape[1]], operands[0], operands[1], at > 0)
            a0.free(operands[0])
            b0.free(operands[1])
        results.enque(result)
        core.fixpipe(tile, results.deque()[: tile.shape[0], : tile.shape[1]])
        results.free(result)
        yield
