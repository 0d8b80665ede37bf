"""What each rank gets from a collective, given what each rank put in. All arrays are flat."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from ...device.dtypes import Array
from ...device.known import is_small, mark
from ...device.memory import View
from ...device.network import Kind
from ..check.known_values import are_known, forget
from ..core.task import Task

_REDUCTIONS: dict[str, np.ufunc] = {
    "sum": np.add, "avg": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum,
    "band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor,
}  # fmt: skip


class Call(Struct, frozen=True, array_like=True):
    """What one rank asks of a collective."""

    kind: Kind
    signature: str
    """What all ranks must agree on, such as the kind of call, the dtype and the size."""
    op: str = ""
    root: int = 0
    sends: tuple[int, ...] = ()
    """The elements of the input that go to each rank. Empty means equal shares."""
    receives: tuple[int, ...] = ()
    """In an uneven all-to-all, the elements that this rank expects from each rank."""


def signature(kind: Kind, operand: str, op: str = "", root: int | None = None) -> str:
    """Describe a call, as in "reduce sum to 0 of float32[8]"."""
    words = ["a transfer" if kind in ("send", "recv") else kind, op]
    if root is not None:
        words.append(f"to {root}" if kind in ("reduce", "gather") else f"from {root}")
    if operand:
        words.append(f"of {operand}")
    return " ".join(filter(None, words))


def flat_copy(views: Sequence[View]) -> Array | None:
    return np.concatenate([view.array().reshape(-1) for view in views]) if views else None


def can_take_part(task: Task) -> bool:
    """With no values, a collective is computed only if this holds for each of its ranks."""
    return are_known(task.reads) and all(map(is_small, task.writes))


def deliver(task: Task, values: Array | None, has_values: bool) -> None:
    """Write a rank's result. In a run with no values, None is a result that is unknown."""
    views = task.writes
    if views and values is not None:
        for view, part in zip(views, _split(values, [v.layout.size for v in views]), strict=True):
            view.array(overwrite=True)[...] = part.reshape(view.layout.shape)
            if not has_values:
                mark(view, True)
    elif not has_values:
        forget(views)


def combine(calls: Sequence[Call], inputs: Sequence[Array | None]) -> Sequence[Array | None]:
    """Return each rank's result. A rank that has no place for a result ignores it."""
    call, ranks = calls[0], len(calls)
    given = [each for each in inputs if each is not None]
    if not given:
        return [None] * ranks
    if call.kind == "all_to_all":
        shares = [_shares(array, each, ranks) for array, each in zip(given, calls, strict=True)]
        return [np.concatenate(received) for received in zip(*shares, strict=True)]
    whole = _reduce(call.op, given) if call.op else np.concatenate(given)
    if call.kind in ("reduce_scatter", "scatter"):
        return _shares(whole, calls[call.root], ranks)
    if call.kind in ("reduce", "gather"):
        return [whole if rank == call.root else None for rank in range(ranks)]
    return [whole] * ranks


def _reduce(op: str, arrays: list[Array]) -> Array:
    with np.errstate(all="ignore"):
        total = np.asarray(functools.reduce(_REDUCTIONS[op], arrays))
        return (total / len(arrays)).astype(total.dtype) if op == "avg" else total


def _shares(array: Array, call: Call, ranks: int) -> list[Array]:
    return _split(array, call.sends or [len(array) // ranks] * ranks)


def _split(array: Array, sizes: Sequence[int]) -> list[Array]:
    return np.split(array, list(itertools.accumulate(sizes))[:-1])
