"""The vector instructions that sort and merge, as methods of `Core`."""

from collections.abc import Sequence

import numpy as np

from ...device.dtypes import Array, DataType
from ...device.errors import ArgumentError, Code
from ...device.layout import Layout
from ...device.memory import View
from . import vector
from .instructions import SORT
from .local import Local, view_of
from .pipes import Instruction
from .vector_methods import VectorMethods

_GROUP = 32
_PAIR_BYTES = 8
_MOST_LISTS = 4


class SortMethods(VectorMethods):
    """These work on lists of (score, index) pairs, with the highest score first.

    A list is a contiguous tensor with the dtype of its scores. A pair takes 8 bytes: the score is
    at its start, and the uint32 index is in its last 4 bytes. `gather_mask` can separate them.
    """

    def sort32(self, dst: Local, scores: Local, indices: Local) -> None:
        """Sort each group of 32 scores, highest first, into (score, index) pairs of 8 bytes.

        Equal scores keep their order. To write over a source is a `pipe-race` finding.

        Args:
            dst: A contiguous tensor in UB, with the dtype of `scores`. It has two elements for each
                float32 score, or four for each float16 one.
            scores: A contiguous tensor in UB, of float16 or float32. Its size is a multiple of 32.
            indices: A contiguous uint32 tensor in UB, with an element for each score.

        Raises:
            ArgumentError: A tensor is not in UB, is not contiguous, or has the wrong size or dtype.
        """
        block = self._block
        dtype = self._score_dtype("sort32", dst, [scores])
        vector.check_in_ub("sort32", dst, [indices])
        vector.check_contiguous("sort32", indices)
        count = scores.size
        if count % _GROUP:
            raise ArgumentError(
                f"sort32: expected a multiple of {_GROUP} scores, found {count}; pad with -inf"
            )
        if (view_of(indices).dtype, indices.size) != (DataType.UINT32, count):
            raise ArgumentError(f"sort32: expected {count} indices of uint32, found {indices!r}")
        if dst.size != (size := count * _per_pair(dtype)):
            raise ArgumentError(f"sort32: expected {size} elements for the pairs, found {dst!r}")
        block.report(vector.misaligned(block.context.chip, "sort32", (dst, scores, indices)))
        out, reads = view_of(dst), (view_of(scores), view_of(indices))
        for each in (scores, indices):
            if view_of(each).overlaps(out):
                block.fault(*vector.overlap("sort32", dst, each))

        def compute() -> None:
            keys, numbers = (view.array().reshape(-1, _GROUP) for view in reads)
            order = SORT.function(keys)
            pairs = np.zeros((count, _per_pair(dtype)), dtype.stored)
            pairs[:, 0] = np.take_along_axis(keys, order, 1).ravel()
            pairs.view(np.uint32)[:, 1] = np.take_along_axis(numbers, order, 1).ravel()
            out.array()[...] = pairs.reshape(dst.shape)

        ns = self._sort_ns(count, dst, [scores, indices])
        work = Instruction("sort32", ns, reads, (out,), compute, in_order=True)
        block.pipes.issue("v", work, block.context.site())

    def merge_sorted(
        self, dst: Local, lists: Sequence[Local], stop_when_exhausted: bool = False
    ) -> tuple[int, ...]:
        """Merge sorted lists of (score, index) pairs into one, like Ascend C's `MrgSort`.

        Among equal scores, those of an earlier list come first. If `dst` is too short, the kernel
        stops with an `out-of-bounds` finding. To write over a list is a `pipe-race` finding.

        Args:
            dst: A contiguous tensor in UB, of float16 or float32. The pairs go to its start.
            lists: Two to four contiguous tensors in UB with the dtype of `dst`, such as parts of a
                result of `sort32`. Each starts on 8 bytes, and has at most 4,095 pairs.
            stop_when_exhausted: Whether to stop after the last pair of any list. The scalar unit
                then waits for the "v" pipe, to learn the counts.

        Returns:
            How many pairs were taken from each list. With `values=False`, unknown scores count as
            zeros.

        Raises:
            ArgumentError: A tensor is not in UB, is not contiguous, or has the wrong size or
                dtype, or there are too few or too many lists.
        """
        block = self._block
        context = block.context
        if not isinstance(lists, list | tuple) or not 2 <= len(lists) <= _MOST_LISTS:
            raise ArgumentError(f"merge_sorted: expected 2 to {_MOST_LISTS} lists, found {lists!r}")
        dtype = self._score_dtype("merge_sorted", dst, lists)
        per_pair = _per_pair(dtype)
        lengths = counts = [self._count_pairs(each) for each in lists]
        block.report(vector.misaligned(context.chip, "merge_sorted", [dst]))
        views = [_first_pairs(view_of(each), n) for each, n in zip(lists, lengths, strict=True)]
        unknown = []
        if stop_when_exhausted:
            block.pipes.stop_if_blocked("v")
            unknown = [view for view in views if not context.knows([view])]
            scores = [np.zeros(n) for n in lengths] if unknown else list(map(_scores, views))
            counts = _taken_until_exhausted(scores)
        # If the counts are only a guess, nothing that depends on them may be judged.
        judged = [0] * len(lists) if unknown else counts
        taken = [_first_pairs(view, n) for view, n in zip(views, judged, strict=True)]
        written = self._first_elements("merge_sorted", dst, sum(judged) * per_pair)
        # The pair at which a list stops has been compared, so it has been read too.
        ends = zip(views, judged, lengths, strict=True)
        reads = tuple(_first_pairs(view, min(n + 1, length)) for view, n, length in ends)
        for each, view in zip(lists, reads, strict=True):
            if view.overlaps(written):
                block.fault(*vector.overlap("merge_sorted", dst, each))

        def compute() -> None:
            order = _merged_order(list(map(_scores, taken)))
            pairs = np.concatenate([view.array().view(np.uint64) for view in taken])
            written.array().view(np.uint64)[...] = pairs[order]

        ns = self._sort_ns(sum(counts), dst, lists)
        work = Instruction("merge_sorted", ns, reads, (written,), compute, in_order=True)
        block.pipes.issue("v", work, context.site())
        if stop_when_exhausted:
            block.pipes.wait_for("v")
        if unknown:
            context.guess("merge_sorted", unknown[0], view_of(dst))
        return tuple(counts)

    def _score_dtype(self, name: str, dst: Local, sources: Sequence[Local]) -> DataType:
        vector.check_in_ub(name, dst, sources)
        vector.check_contiguous(name, dst, *sources)
        dtype = view_of(dst).dtype
        if dtype not in SORT.dtypes or any(view_of(each).dtype is not dtype for each in sources):
            raise ArgumentError(
                f"{name}: expected all float16 or all float32, found {list(sources)} into {dst!r}",
                Code.UNSUPPORTED_DATA_TYPE,
            )
        return dtype

    def _count_pairs(self, pairs: Local) -> int:
        """Check one list of a merge, and return its length."""
        most = self._block.context.chip.vector_merge_pairs
        per_pair = _per_pair(view_of(pairs).dtype)
        if pairs.size % per_pair or pairs.size > most * per_pair:
            expected = f"up to {most} whole pairs, of {per_pair} elements each"
            raise ArgumentError(f"merge_sorted: expected {expected}; found {pairs!r}")
        if pairs.address % _PAIR_BYTES:
            what = f"merge_sorted needs lists on {_PAIR_BYTES} bytes, but has {pairs}"
            self._block.fault("misaligned", what, f"slice at multiples of {per_pair} elements")
        return pairs.size // per_pair

    def _sort_ns(self, pairs: int, dst: Local, sources: Sequence[Local]) -> float:
        chip = self._block.context.chip
        repeats = pairs * _PAIR_BYTES / chip.vector_bytes
        return vector.duration_ns(chip, SORT, repeats, dst, sources, _PAIR_BYTES) if pairs else 0


def _per_pair(dtype: DataType) -> int:
    return _PAIR_BYTES // dtype.stored_bytes


def _first_pairs(pairs: View, count: int) -> View:
    layout = Layout.dense((count * _per_pair(pairs.dtype),), pairs.layout.offset)
    return View(pairs.buffer, pairs.dtype, layout)


def _scores(pairs: View) -> Array:
    return pairs.array()[:: _per_pair(pairs.dtype)]


def _merged_order(scores: Sequence[Array]) -> Array:
    """The order in which a merge takes the pairs of all lists, which are numbered end to end.

    A merge compares only the first pair that is left of each list. So in a list that is not sorted,
    a pair ranks no higher than those before it.
    """
    order: Array = SORT.function(np.concatenate([np.fmin.accumulate(each) for each in scores]))
    return order


def _taken_until_exhausted(scores: Sequence[Array]) -> list[int]:
    """How many pairs a merge takes from each list, until one list that had any has none left."""
    lengths = [len(each) for each in scores]
    taken_from = np.repeat(np.arange(len(scores)), lengths)[_merged_order(scores)]
    last_turns = [np.flatnonzero(taken_from == at)[-1] for at, n in enumerate(lengths) if n]
    taken = taken_from[: min(last_turns, default=0) + 1]
    return [int(count) for count in np.bincount(taken, minlength=len(scores))]
