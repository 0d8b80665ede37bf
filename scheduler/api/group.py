"""Groups of devices, and their collectives."""

from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from ...device.errors import ArgumentError, Code, expect, whole_number
from ...device.network import Kind
from ..comm.local import LocalCommunicator
from ..comm.values import Call, signature
from .copies import numpy_dtype
from .device import Device
from .functions import get_device
from .handles import Handle, exclusive, runtime_of, worker_of
from .launch import expect_alive, launch
from .stream import Stream
from .tensor import Tensor, view_of, view_on

Reduction = Literal["sum", "prod", "max", "min", "avg"]


class Group(Handle):
    """A communicator over some devices. `npu.group(devices)` makes one.

    Every rank makes the same calls in the same order. A call's rank is the position of its stream's
    device in `devices`. Each call queues a task and returns at once. With no `stream`, the task
    goes to the default stream of the tensor's device.

    Attributes:
        devices: The devices, in the order of their ranks.
        name: The group's name in errors and deadlock reports.
    """

    def __init__(self, devices: Sequence[Device], name: str) -> None:
        self.devices = tuple(devices)
        self.name = name
        self._runtime = runtime_of(devices[0])
        self._ranks: dict[Device | None, int] = {d: rank for rank, d in enumerate(devices)}
        self._communicator = LocalCommunicator(self._runtime, [d.index for d in devices], name)

    def all_reduce(
        self, tensor: Tensor, op: Reduction = "sum", *, stream: Stream | None = None
    ) -> None:
        """Queue an in-place all-reduce of `tensor` over all ranks, and return at once.

        Args:
            tensor: This rank's input, which gets the result.
            op: "sum", "prod", "max" or "min", or for floats "avg".
            stream: The stream of this rank.

        Raises:
            ArgumentError: An earlier rank made another call, or had another shape or dtype.
        """
        self._launch("all_reduce", tensor, tensor, stream, op=_checked_op(op, tensor))

    def reduce(
        self, tensor: Tensor, root: int = 0, op: Reduction = "sum", *, stream: Stream | None = None
    ) -> None:
        """Queue a reduction whose result only one rank gets, and return at once.

        Args:
            tensor: This rank's input. On the root, it gets the result.
            root: The rank that gets the result.
            op: "sum", "prod", "max" or "min", or for floats "avg".
            stream: The stream of this rank.

        Raises:
            ArgumentError: The group has no such rank, or the ranks disagree.
        """
        is_root = self._rank_of(tensor, stream, "reduce") == self._checked_rank(root)
        target = tensor if is_root else None
        self._launch("reduce", tensor, target, stream, op=_checked_op(op, tensor), root=root)

    def all_gather(self, out: Tensor, tensor: Tensor, *, stream: Stream | None = None) -> None:
        """Queue an all-gather, and return at once.

        Args:
            out: Gets the tensors of all ranks, one after another.
            tensor: This rank's input.
            stream: The stream of this rank.

        Raises:
            ArgumentError: `out` does not hold one share for each rank, or the ranks disagree.
        """
        self._expect_one_share_each(out, tensor, "all_gather")
        self._launch("all_gather", tensor, out, stream)

    def reduce_scatter(
        self, out: Tensor, tensor: Tensor, op: Reduction = "sum", *, stream: Stream | None = None
    ) -> None:
        """Queue a reduce-scatter, and return at once.

        Args:
            out: Gets this rank's share of the reduced tensors.
            tensor: This rank's input, which has one share for each rank, in order.
            op: "sum", "prod", "max" or "min", or for floats "avg".
            stream: The stream of this rank.

        Raises:
            ArgumentError: `tensor` does not hold one share for each rank, or the ranks
                disagree.
        """
        self._expect_one_share_each(tensor, out, "reduce_scatter")
        self._launch("reduce_scatter", tensor, out, stream, op=_checked_op(op, tensor))

    def all_to_all(self, out: Tensor, tensor: Tensor, *, stream: Stream | None = None) -> None:
        """Queue an all-to-all, and return at once.

        Args:
            out: Gets one share from each rank, in order.
            tensor: This rank's input, which has one share for each rank, in order.
            stream: The stream of this rank.

        Raises:
            ArgumentError: The tensors differ in size or dtype, or cannot be cut into equal shares,
                or the ranks disagree.
        """
        for each in (out, tensor):
            expect(each, Tensor, "group.all_to_all")
        if (out.size, out.dtype) != (tensor.size, tensor.dtype) or out.size % len(self.devices):
            raise ArgumentError(
                f"group.all_to_all: expected two tensors of one dtype, each with "
                f"{len(self.devices)} equal shares, found {out!r} and {tensor!r}",
                Code.INVALID_PARAM,
            )
        self._launch("all_to_all", tensor, out, stream)

    def barrier(self, stream: Stream | None = None) -> None:
        """Queue a barrier, and return at once. It holds its stream until every rank has reached it.

        Args:
            stream: The stream of this rank. Under `run_ranks` it may be left out, for the default
                stream of the rank's device.

        Raises:
            ArgumentError: No stream is given outside `run_ranks`, or the ranks disagree.
        """
        if stream is None and (rank := self._runtime.running_process().rank) is not None:
            stream = get_device(rank).default_stream
        expect(stream, Stream, "group.barrier stream")
        self._launch("barrier", None, None, stream)

    def broadcast(self, tensor: Tensor, root: int = 0, *, stream: Stream | None = None) -> None:
        """Queue a broadcast, and return at once.

        Args:
            tensor: The input on the root, and the output on every other rank.
            root: The rank that sends.
            stream: The stream of this rank.

        Raises:
            ArgumentError: The group has no such rank, or the ranks disagree.
        """
        is_root = self._rank_of(tensor, stream, "broadcast") == self._checked_rank(root)
        source, target = (tensor, None) if is_root else (None, tensor)
        self._launch("broadcast", source, target, stream, root=root)

    def send(self, tensor: Tensor, dst: int, *, stream: Stream | None = None) -> None:
        """Queue a send, and return at once. It holds its stream until `dst` has received.

        Args:
            tensor: What to send.
            dst: The rank that receives.
            stream: The stream of this rank.

        Raises:
            ArgumentError: `dst` is no other rank, or its `recv` has another shape or dtype.
        """
        self._launch("send", tensor, None, stream, peer=self._checked_rank(dst))

    def recv(self, tensor: Tensor, src: int, *, stream: Stream | None = None) -> None:
        """Queue a receive, and return at once. It holds its stream until `src` has sent.

        Args:
            tensor: Gets what was sent.
            src: The rank that sends.
            stream: The stream of this rank.

        Raises:
            ArgumentError: `src` is no other rank, or its `send` has another shape or dtype.
        """
        self._launch("recv", None, tensor, stream, peer=self._checked_rank(src))

    @exclusive
    def _launch(
        self, kind: Kind, source: Tensor | None, target: Tensor | None, stream: Stream | None,
        op: str = "", root: int | None = None, peer: int | None = None,
    ) -> None:  # fmt: skip
        runtime, name = self._runtime, f"group.{kind}"
        tensor = source if source is not None else target
        rank = self._rank_of(tensor, stream, kind)
        stream = stream or self.devices[rank].default_stream
        if peer == rank:
            raise ArgumentError(f"{name}: rank {rank} names itself", Code.INVALID_PARAM)
        sources, targets = (
            [] if each is None else [view_on(stream.device, each, name, pinned=False)]
            for each in (source, target)
        )
        operand = ""
        if tensor is not None:
            numpy_dtype(view_of(tensor), name)
            operand = f"{tensor.dtype}{list(tensor.shape)}"
        call = Call(kind, signature(kind, operand, op, root), op, root or 0)
        task = self._communicator.task(rank, call, sources, targets, peer or 0)
        expect_alive(worker_of(stream), name)
        launch(runtime, runtime.call(name, runtime.chip.operator_call_ns), worker_of(stream), task)

    def _rank_of(self, tensor: Tensor | None, stream: Stream | None, name: str) -> int:
        if name != "barrier":
            expect(tensor, Tensor, f"group.{name}")
        if stream is not None:
            expect(stream, Stream, f"group.{name} stream")
        owner = stream or tensor
        if owner is None or (rank := self._ranks.get(owner.device)) is None:
            raise ArgumentError(
                f"group.{name}: expected one of devices {[d.index for d in self.devices]}, "
                f"found {owner!r}",
                Code.WRONG_CONTEXT,
            )
        return rank

    def _checked_rank(self, rank: int) -> int:
        return whole_number(rank, "rank", 0, len(self.devices) - 1)

    def _expect_one_share_each(self, whole: Tensor, share: Tensor, name: str) -> None:
        for tensor in (whole, share):
            expect(tensor, Tensor, f"group.{name}")
        n = len(self.devices)
        if (whole.size, whole.dtype) != (n * share.size, share.dtype):
            raise ArgumentError(
                f"group.{name}: expected {n} times the elements of {share!r}, found {whole!r}",
                Code.INVALID_PARAM,
            )

    def __repr__(self) -> str:
        return f"<Group {self.name!r} of devices {[device.index for device in self.devices]}>"


def _checked_op(op: str, tensor: Tensor) -> str:
    if op not in get_args(Reduction):
        raise ArgumentError(f"op: expected one of {', '.join(get_args(Reduction))}, found {op!r}")
    if op == "avg" and isinstance(tensor, Tensor) and "float" not in str(tensor.dtype):
        raise ArgumentError(f'op: "avg" expected floats, found {tensor!r}', Code.INVALID_PARAM)
    return op


def group(devices: Iterable[Device | int], name: str | None = None) -> Group:
    """Create a communicator. Make it once and share it among the ranks: each call makes a new one.

    Args:
        devices: The devices or their indexes, in the order of their ranks.
        name: The name in errors. By default, the variable that the result is assigned to.

    Raises:
        ArgumentError: There is no device, a device is named twice, or simulations are mixed.
    """
    if not isinstance(devices, Iterable):
        raise ArgumentError(f"group: expected a list of devices, found {devices!r}")
    members = [each if isinstance(each, Device) else get_device(each) for each in devices]
    if not members or len(set(members)) < len(members) or len(set(map(runtime_of, members))) > 1:
        raise ArgumentError(f"group: expected different devices of one simulation, found {members}")
    sites = runtime_of(members[0]).sites
    site = sites.table[sites.caller(2)]
    return Group(members, name or site.variable or f"the group at {site.brief}")
