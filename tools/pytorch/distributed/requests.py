"""Translates the operators of c10d into the collectives that they ask for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....device.network import Kind
from ....scheduler.comm.values import Call, signature
from ..backend.unmodelled import not_modelled

_REDUCTIONS = "sum", "avg", "prod", "min", "max", "band", "bor", "bxor"
"""In the order of torch's `ReduceOp`."""


@dataclass
class Request:
    """One collective. Its tensors are read, and written, as if they were laid end to end."""

    kind: Kind
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    op: str = ""
    root: int | None = None
    peer: int | None = None
    shares: tuple[int, ...] = ()
    """The elements of each rank, in a gather or a scatter whose shares differ."""
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs, *self.outputs]

    def call(self) -> Call:
        """As on the chip, ranks must agree on the number of elements, but not on their shape."""
        operand = ""
        if self.tensors:
            own = self.outputs if self.kind == "scatter" else self.inputs or self.outputs
            sizes = self.shares or [sum(tensor.numel() for tensor in own)]
            operand = str(own[0].dtype).removeprefix("torch.")
            if self.kind != "all_to_all":
                operand += f"[{' + '.join(map(str, sizes))}]"
        text = signature(self.kind, operand, self.op, self.root)
        return Call(
            self.kind, text, self.op, self.root or 0, self.sends or self.shares, self.receives
        )


class _Arguments:
    """The arguments of one call of an operator."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.given = given
        self.first, self.second, *_ = given.values()
        self.rank: int = given["process_group"].rank()
        self.size: int = given["process_group"].size()
        self.root: int | None = given.get("root_rank")
        self.is_root = self.rank == self.root

    @property
    def op(self) -> str:
        if (number := self.given["reduce_op"].op()) >= len(_REDUCTIONS):
            raise not_modelled("ReduceOp.PREMUL_SUM")
        return _REDUCTIONS[number]


def _all_reduce(args: _Arguments) -> list[Request]:
    return [Request("all_reduce", [each], [each], args.op) for each in args.first]


def _reduce(args: _Arguments) -> list[Request]:
    return [Request("reduce", args.first, args.first if args.is_root else [], args.op, args.root)]


def _broadcast(args: _Arguments) -> list[Request]:
    if args.is_root:
        return [Request("broadcast", args.first, [], root=args.root)]
    return [Request("broadcast", [], args.first, root=args.root)]


def all_gather(whole: Tensor, share: Tensor, rank: int, shares: Sequence[int]) -> Request:
    _expect_shares("all_gather", [whole], share, rank, shares)
    return Request("all_gather", [share], [whole], shares=_if_uneven(shares))


def reduce_scatter(
    share: Tensor, whole: Sequence[Tensor], op: str, rank: int, shares: Sequence[int]
) -> Request:
    _expect_shares("reduce_scatter", whole, share, rank, shares)
    return Request("reduce_scatter", whole, [share], op, shares=_if_uneven(shares))


def _pairs(args: _Arguments) -> list[tuple[Tensor, Tensor]]:
    """Pair each output with its input. A coalesced operator has several."""
    if isinstance(args.first, Tensor):
        return [(args.first, args.second)]
    return list(zip(args.first, args.second, strict=True))


def _all_gather_tensors(args: _Arguments) -> list[Request]:
    return [all_gather(out, x, args.rank, [x.numel()] * args.size) for out, x in _pairs(args)]


def _reduce_scatter_tensors(args: _Arguments) -> list[Request]:
    return [
        reduce_scatter(out, [x], args.op, args.rank, [out.numel()] * args.size)
        for out, x in _pairs(args)
    ]


def _all_gather_lists(args: _Arguments) -> list[Request]:
    requests = []
    for outputs, share in zip(args.first, args.second, strict=True):
        shares = _sizes("all_gather", outputs, args.size)
        _expect_shares("all_gather", outputs, share, args.rank, shares)
        requests.append(Request("all_gather", [share], outputs, shares=_if_uneven(shares)))
    return requests


def _all_gather_coalesced(args: _Arguments) -> list[Request]:
    """The outputs come as one list for each rank."""
    args.first = [list(outputs) for outputs in zip(*args.first, strict=True)]
    return _all_gather_lists(args)


def _reduce_scatter_list(args: _Arguments) -> list[Request]:
    shares = _sizes("reduce_scatter", args.second[0], args.size)
    return [reduce_scatter(args.first[0], args.second[0], args.op, args.rank, shares)]


def _gather(args: _Arguments) -> list[Request]:
    outputs, share = args.first[0] if args.is_root else [], args.second[0]
    if args.is_root:
        _expect_shares("gather", outputs, share, args.rank, [share.numel()] * args.size)
    return [Request("gather", [share], outputs, root=args.root)]


def _scatter(args: _Arguments) -> list[Request]:
    share, inputs = args.first[0], args.second[0] if args.is_root else []
    if args.is_root:
        _expect_shares("scatter", inputs, share, args.rank, [share.numel()] * args.size)
    return [Request("scatter", inputs, [share], root=args.root)]


def _all_to_all_lists(args: _Arguments) -> list[Request]:
    receives, sends = (_sizes("all_to_all", each, args.size) for each in (args.first, args.second))
    return [Request("all_to_all", args.second, args.first, sends=sends, receives=receives)]


def _all_to_all_tensor(args: _Arguments) -> list[Request]:
    receives = split_sizes(args.first, args.given["output_split_sizes"], args.size)
    sends = split_sizes(args.second, args.given["input_split_sizes"], args.size)
    return [Request("all_to_all", [args.second], [args.first], sends=sends, receives=receives)]


def split_sizes(tensor: Tensor, rows: Sequence[int] | None, ranks: int) -> tuple[int, ...]:
    """Return the elements for each rank, given its rows. With no rows, the shares are equal."""
    length = len(tensor) if tensor.ndim else 1
    if not rows and length % ranks:
        raise RuntimeError(f"expected {ranks} equal shares of dimension 0, found {length} rows")
    if rows and (len(rows) != ranks or sum(rows) != length or min(rows) < 0):
        raise RuntimeError(f"expected {ranks} split sizes that add up to {length}, found {rows}")
    row_size = tensor.numel() // max(length, 1)
    return tuple([count * row_size for count in rows or [length // ranks] * ranks])


def _sizes(name: str, tensors: Sequence[Tensor], ranks: int) -> tuple[int, ...]:
    if len(tensors) != ranks:
        raise RuntimeError(f"{name}: expected {ranks} tensors, one a rank, found {len(tensors)}")
    return tuple([tensor.numel() for tensor in tensors])


def _if_uneven(shares: Sequence[int]) -> tuple[int, ...]:
    return tuple(shares) if len(set(shares)) > 1 else ()


def _expect_shares(
    name: str, whole: Sequence[Tensor], share: Tensor, rank: int, shares: Sequence[int]
) -> None:
    found = sum(tensor.numel() for tensor in whole)
    if found != sum(shares) or share.numel() != shares[rank]:
        raise RuntimeError(
            f"{name}: expected {sum(shares)} elements in all, of which this rank has "
            f"{shares[rank]}, found {found} and {share.numel()}"
        )


def _peer(args: _Arguments, name: str) -> int:
    if not 0 <= (peer := args.given[name]) < args.size:
        raise RuntimeError(f"{name}: expected a rank from 0 to {args.size - 1}, found {peer}")
    return peer


_TRANSLATORS: dict[str, Callable[[_Arguments], list[Request]]] = {
    "allreduce_": _all_reduce,
    "allreduce_coalesced_": _all_reduce,
    "reduce_": _reduce,
    "broadcast_": _broadcast,
    "allgather_": _all_gather_lists,
    "allgather_coalesced_": _all_gather_coalesced,
    "_allgather_base_": _all_gather_tensors,
    "allgather_into_tensor_coalesced_": _all_gather_tensors,
    "reduce_scatter_": _reduce_scatter_list,
    "_reduce_scatter_base_": _reduce_scatter_tensors,
    "reduce_scatter_tensor_coalesced_": _reduce_scatter_tensors,
    "gather_": _gather,
    "scatter_": _scatter,
    "alltoall_": _all_to_all_lists,
    "alltoall_base_": _all_to_all_tensor,
    "barrier": lambda args: [Request("barrier", [], [])],
    "send": lambda args: [Request("send", args.first, [], peer=_peer(args, "dst"))],
    "recv_": lambda args: [Request("recv", [], args.first, peer=_peer(args, "src"))],
    "recv_any_source_": lambda args: [Request("recv", [], args.first)],
}
OPERATORS = list(_TRANSLATORS)


def requests_of(operator: str, arguments: dict[str, Any]) -> list[Request]:
    return _TRANSLATORS[operator](_Arguments(arguments))


def reduction_name(op: Any) -> str:
    """Name a `ReduceOp` that the program has passed."""
    if (number := int(torch.distributed.ReduceOp(op).op)) >= len(_REDUCTIONS):
        raise not_modelled("ReduceOp.PREMUL_SUM")
    return _REDUCTIONS[number]
