"""The two halves of `flash_attention`: what a block's cube core does, and what its vector cores do.

A step takes one tile of queries and one tile of keys through four stages:

    cube      scores = q @ k.T
    vector    weights = exp(scores - the highest score so far)
    cube      partial = weights @ v
    vector    result = result * correction + partial

The cores hand tiles over through a workspace in device memory, and tell each other with signals.
Each core starts its first stage of the next step before its second stage of this one, so the cube
multiplies while the vector cores work on the softmax. Neighbouring steps use different slots of
the workspace. A slot needs no signal that frees it: its next writer has by then waited for a
signal that the last reader sent after its read.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...device.errors import ArgumentError, whole_number
from ...device.units import ceil_div, round_up
from ...scheduler.api.tensor import Tensor
from ..tile.core import Core
from ..tile.local import Local, Queue

SCORES_READY, WEIGHTS_READY, PARTIAL_READY = range(3)
SLOTS = 2
BLOCK = 8
"""The float32 elements in a 32-byte block of UB."""


class Step(NamedTuple):
    """One tile of queries against one tile of keys."""

    head: int
    queries: range
    keys: range
    is_last: bool
    """Whether these queries see no later keys."""


@dataclass(frozen=True)
class Attention:
    """The arguments of `flash_attention`, checked."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    workspace: Tensor
    causal: bool
    scale: float | None
    rows: int
    keys: int

    def __post_init__(self) -> None:
        q, k, v, out = tensors = self.q, self.k, self.v, self.out
        if not (
            all(each.ndim == 3 and each.size and each.dtype == q.dtype for each in tensors)
            and q.dtype.name in ("float16", "bfloat16")
            and (out.shape, v.shape, k.shape[2]) == (q.shape, k.shape, q.shape[2])
            and q.shape[0] % k.shape[0] == 0
        ):
            raise ArgumentError(
                "flash_attention: expected q and out as [heads, queries, dim], and k and v as "
                f"[a divisor of heads, keys, dim], all float16 or all bfloat16; found {tensors}"
            )
        if self.causal and self.past < 0:
            found = f"{k.shape[1]} for {q.shape[1]}"
            raise ArgumentError(f"flash_attention: expected a key for each query, found {found}")
        for name, size, unit in (("rows", self.rows, 16), ("keys", self.keys, 32)):
            if whole_number(size, f"flash_attention {name}", 1) % unit:
                why = f"flash_attention {name}: expected a multiple of {unit}, found {size}"
                raise ArgumentError(why)

    @property
    def dim(self) -> int:
        return self.q.shape[2]

    @property
    def past(self) -> int:
        """Under a causal mask, query i sees the keys up to and including `past + i`."""
        return self.k.shape[1] - self.q.shape[1]

    def steps(self, block: int) -> Iterator[Step]:
        """The work of one block. Blocks take tiles in turns, since causal tiles differ in work."""
        heads, length, _ = self.q.shape
        tiles_per_head = ceil_div(length, self.rows)
        for tile in range(block, heads * tiles_per_head, self.workspace.shape[0]):
            head, number = divmod(tile, tiles_per_head)
            queries = range(length)[number * self.rows :][: self.rows]
            seen = range(self.past + queries.stop if self.causal else self.k.shape[1])
            for start in seen[:: self.keys]:
                keys = seen[start : start + self.keys]
                yield Step(head, queries, keys, keys.stop == seen.stop)

    def handovers(self, core: Core, block: int) -> tuple[Tensor, Tensor, Tensor]:
        """A block's scores, weights and partial results in the workspace, each with its slots."""
        tile = SLOTS * self.rows * self.keys
        weights_end = tile + tile // 2
        size = weights_end + SLOTS * self.rows * self.dim
        shape = self.workspace.shape
        # The cube cores run first, so a vector core may rely on their check of the first axis.
        blocks = core.count if core.unit == "cube" else shape[0]
        if self.workspace.dtype != np.float32 or shape[:-1] != (blocks,) or shape[1] < size:
            raise ArgumentError(
                f"flash_attention: expected a workspace of float32[{blocks}, {size}], "
                f"found {self.workspace!r}"
            )
        own = self.workspace[block]
        scores, weights, partials = own[:tile], own[tile:weights_end], own[weights_end:size]
        weights = core.reinterpret(weights, self.q.dtype)
        slots = SLOTS, self.rows, -1
        return scores.reshape(slots), weights.reshape(slots), partials.reshape(slots)


class CubeHalf:
    """The two multiplies of each step."""

    def __init__(self, core: Core, problem: Attention) -> None:
        rows, keys, dim, dtype = problem.rows, problem.keys, problem.dim, problem.q.dtype
        self.core = core
        self.problem = problem
        self.block = core.index
        self.scores, self.weights, self.partials = problem.handovers(core, self.block)
        self.q_l1 = core.queue("l1", (rows, dim), dtype)
        self.k_l1 = core.queue("l1", (keys, dim), dtype)
        self.v_l1 = core.queue("l1", (keys, dim), dtype)
        self.weights_l1 = core.queue("l1", (rows, keys), dtype)
        # The two multiplies take turns, so one buffer for each keeps the cube's pipes busy.
        self.q_l0 = core.queue("l0a", (rows, dim), dtype, 1)
        self.k_l0 = core.queue("l0b", (dim, keys), dtype, 1)
        self.scores_l0 = core.queue("l0c", (rows, keys), np.float32, 1)
        self.weights_l0 = core.queue("l0a", (rows, keys), dtype, 1)
        self.v_l0 = core.queue("l0b", (keys, dim), dtype, 1)
        self.partial_l0 = core.queue("l0c", (rows, dim), np.float32, 1)

    async def begin(self, step: Step, slot: int) -> None:
        """Compute the scores. The queries stay in L0A for all their steps."""
        if step.keys.start == 0:
            source = _rows(self.problem.q, step.head, step.queries)
            self.queries = self.load(self.q_l1, self.q_l0, source)
        keys = self.load(self.k_l1, self.k_l0, self.key_rows(self.problem.k, step), transpose=True)
        self.multiply(self.scores[slot], self.scores_l0, self.queries, keys)
        self.k_l0.free(keys)
        if step.is_last:
            self.q_l0.free(self.queries)
        self.core.signal("fix", SCORES_READY)

    async def finish(self, step: Step, slot: int) -> None:
        """Compute the partial result. The values can load while the weights are not ready."""
        values = self.load(self.v_l1, self.v_l0, self.key_rows(self.problem.v, step))
        await self.core.wait_signal(WEIGHTS_READY)
        source = self.weights[slot, : len(step.queries), : len(step.keys)]
        weights = self.load(self.weights_l1, self.weights_l0, source)
        self.multiply(self.partials[slot], self.partial_l0, weights, values)
        self.weights_l0.free(weights)
        self.v_l0.free(values)
        self.core.signal("fix", PARTIAL_READY)

    def key_rows(self, tensor: Tensor, step: Step) -> Tensor:
        """A step's tile of k or v. Neighbouring heads of q may share it."""
        return _rows(tensor, step.head * len(tensor) // len(self.problem.q), step.keys)

    def load(self, l1: Queue, l0: Queue, source: Tensor, transpose: bool = False) -> Local:
        """Bring a matrix through L1 to L0A or L0B. The caller frees it there."""
        staged = _load(self.core, l1, source)
        moved = _load(self.core, l0, staged.T if transpose else staged)
        l1.free(staged)
        return moved

    def multiply(self, target: Tensor, l0c: Queue, a: Local, b: Local) -> None:
        used = np.s_[: a.shape[0], : b.shape[1]]
        product = l0c.alloc()
        self.core.mmad(product[used], a, b)
        l0c.enque(product)
        self.core.fixpipe(target[used], l0c.deque()[used])
        l0c.free(product)


class VectorHalf:
    """The online softmax. Each vector core of a block has a fixed share of a tile's rows.

    A number that belongs to a row, such as its highest score, fills a whole block of UB. A stride
    of 0 can then repeat it along the row.
    """

    def __init__(self, core: Core, problem: Attention) -> None:
        cores_per_block = core.count // problem.workspace.shape[0]
        rows, keys = ceil_div(problem.rows, cores_per_block), problem.keys
        width = round_up(problem.dim, 2 * BLOCK)  # whole blocks, also in half precision
        self.core = core
        self.problem = problem
        self.block, number = divmod(core.index, cores_per_block)
        self.share = slice(number * rows, (number + 1) * rows)
        self.scores, self.weights, self.partials = problem.handovers(core, self.block)
        self.scores_in = core.queue("vec_in", (rows, keys), np.float32, 1)
        self.partial_in = core.queue("vec_in", (rows, width), np.float32, 1)
        self.weights_out = core.queue("vec_out", (rows, keys), problem.q.dtype, 1)
        self.result_out = core.queue("vec_out", (rows, width), problem.q.dtype, 1)
        self.work = core.local("ub", (rows, keys), np.float32)
        self.result = core.local("ub", (rows, width), np.float32)
        self.column = core.local("ub", (rows, 1), np.float32)
        self.per_row = core.local("ub", (rows, BLOCK), np.float32)
        # A step begins before the last one finishes, so each keeps these in its own slot.
        self.highest = core.local("ub", (SLOTS, rows, BLOCK), np.float32)
        self.total = core.local("ub", (SLOTS, rows, BLOCK), np.float32)
        self.correction = core.local("ub", (SLOTS, rows, BLOCK), np.float32)
        if problem.causal:
            self.is_seen = core.local("ub", (rows, keys), bool)
            self.key_numbers = core.local("ub", keys, np.float32)
            core.arange(self.key_numbers)

    async def begin(self, step: Step, slot: int) -> None:
        """Turn scores into weights, and update each row's highest score and total weight."""
        core = self.core
        await core.wait_signal(SCORES_READY)
        if rows := len(step.queries[self.share]):
            scores = self.scaled_scores(step, self.scores[slot, self.share][:rows])
            self.exponentiate(scores, slot, is_first=step.keys.start == 0)
            target = self.weights[slot, self.share][:rows, : len(step.keys)]
            self.store(target, self.weights_out, scores)
        core.signal("mte3", WEIGHTS_READY)

    async def finish(self, step: Step, slot: int) -> None:
        """Add the partial result. After the last one, divide by the total weight and store."""
        core = self.core
        await core.wait_signal(PARTIAL_READY)
        if not (queries := step.queries[self.share]):
            return
        rows = len(queries)
        partial = _load(core, self.partial_in, self.partials[slot, self.share][:rows])
        result = self.result[:rows]
        in_blocks = _in_blocks(result)
        if step.keys.start == 0:
            core.fill(result, 0)
        else:
            core.mul(in_blocks, in_blocks, _along_rows(self.correction[slot, :rows], result))
        used = result[:, : self.problem.dim]
        core.add(used, used, partial)
        self.partial_in.free(partial)
        if step.is_last:
            core.div(in_blocks, in_blocks, _along_rows(self.total[slot, :rows], result))
            self.store(_rows(self.problem.out, step.head, queries), self.result_out, result)

    def scaled_scores(self, step: Step, source: Tensor) -> Local:
        """Load whole rows of scores, with -inf where there is no key or the query cannot see it."""
        core, problem = self.core, self.problem
        rows, keys = len(source), len(step.keys)
        scores = self.work[:rows]
        if keys < problem.keys:
            core.fill(scores, -np.inf)
        loaded = _load(core, self.scores_in, source[:, :keys])
        scale = problem.dim**-0.5 if problem.scale is None else problem.scale
        core.mul(scores[:, :keys], loaded, scale)
        self.scores_in.free(loaded)
        first_row_sees = problem.past + step.queries[self.share].start - step.keys.start + 1
        if problem.causal and first_row_sees < keys:
            column, limits, is_seen = self.column[:rows], self.per_row[:rows], self.is_seen[:rows]
            core.arange(column, first_row_sees)
            core.broadcast(limits, column)
            numbers = _in_blocks(self.key_numbers.broadcast_to(scores.shape))
            core.less(_in_blocks(is_seen), numbers, _along_rows(limits, scores))
            core.select(scores, is_seen, scores, -np.inf)
        return scores

    def exponentiate(self, scores: Local, slot: int, is_first: bool) -> None:
        """Replace scores by weights. `correction` brings earlier weights to the new maximum."""
        core = self.core
        rows = scores.shape[0]
        column, earlier_total = self.column[:rows], self.per_row[:rows]
        highest, total = self.highest[slot, :rows], self.total[slot, :rows]
        earlier_highest = self.highest[1 - slot, :rows]
        core.reduce_max(column, scores)
        core.broadcast(highest, column)
        if not is_first:
            core.max(highest, highest, earlier_highest)
        core.sub(_in_blocks(scores), _in_blocks(scores), _along_rows(highest, scores))
        core.exp(scores, scores)
        core.reduce_sum(column, scores)
        core.broadcast(total, column)
        if not is_first:
            correction = self.correction[slot, :rows]
            core.sub(correction, earlier_highest, highest)
            core.exp(correction, correction)
            core.mul(earlier_total, self.total[1 - slot, :rows], correction)
            core.add(total, total, earlier_total)

    def store(self, target: Tensor, queue: Queue, source: Local) -> None:
        """Round whole rows to half precision, and store the columns that `target` has."""
        rows, columns = target.shape
        rounded = queue.alloc()
        self.core.cast(rounded[:rows], source, "rint")
        queue.enque(rounded)
        self.core.copy(target, queue.deque()[:rows, :columns])
        queue.free(rounded)


def _rows(tensor: Tensor, head: int, rows: range) -> Tensor:
    return tensor[head, rows.start : rows.stop]


def _load(core: Core, queue: Queue, source: Tensor | Local) -> Local:
    """Copy a matrix into the corner of a queue's buffer, and hand it to the queue's consumer."""
    used = np.s_[: source.shape[0], : source.shape[1]]
    buffer = queue.alloc()
    core.copy(buffer[used], source)
    queue.enque(buffer)
    return queue.deque()[used]


def _in_blocks(matrix: Local) -> Local:
    return matrix.reshape(matrix.shape[0], -1, BLOCK)


def _along_rows(blocks: Local, matrix: Local) -> Local:
    """Repeat each row's one block, to match `_in_blocks(matrix)`."""
    rows, columns = matrix.shape
    return blocks[:, None].broadcast_to((rows, columns // BLOCK, BLOCK))
