"""Groups of devices, and their collectives, which have real values and take the time of a ring."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import numpy as np

from ...device.cost import ring_cost
from ...device.dtypes import Array
from ...device.errors import ArgumentError, Code, expect, whole_number
from ..comm.collectives import Combine, Communicator, Pair, Participant
from ..core.task import COLLECTIVE, Task
from .copies import numpy_dtype
from .device import Device
from .functions import get_device
from .handles import Handle, exclusive, runtime_of, worker_of
from .launch import expect_alive, launch
from .stream import Stream
from .tensor import Tensor, view_of, view_on

Reduction = Literal["sum", "prod", "max", "min"]
_REDUCTIONS: dict[str, np.ufunc] = {
    "sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum,
}  # fmt: skip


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
        self._communicator = Communicator(self._runtime, [each.index for each in devices], name)

    def all_reduce(
        self, tensor: Tensor, op: Reduction = "sum", *, stream: Stream | None = None
    ) -> None:
        """Queue an in-place all-reduce of `tensor` over all ranks, and return at once.

        Args:
            tensor: This rank's input, which gets the result.
            op: "sum", "prod", "max" or "min".
            stream: The stream of this rank.

        Raises:
            ArgumentError: An earlier rank made another call, or had another shape or dtype.
        """
        reduce, ranks = _reduction(op), len(self.devices)
        self._launch(
            "all_reduce", op, tensor, tensor, stream,
            lambda inputs: [reduce(inputs)] * ranks, steps=2 * (ranks - 1), pieces=ranks,
        )  # fmt: skip

    def all_gather(self, out: Tensor, tensor: Tensor, *, stream: Stream | None = None) -> None:
        """Queue an all-gather, and return at once.

        Args:
            out: Gets the tensors of all ranks, one after another.
            tensor: This rank's input.
            stream: The stream of this rank.

        Raises:
            ArgumentError: `out` does not hold one share for each rank, or the ranks disagree.
        """
        ranks = self._expect_one_share_each(out, tensor, "all_gather")
        self._launch(
            "all_gather", "", tensor, out, stream,
            lambda inputs: [np.stack(inputs)] * ranks, steps=ranks - 1,
        )  # fmt: skip

    def reduce_scatter(
        self, out: Tensor, tensor: Tensor, op: Reduction = "sum", *, stream: Stream | None = None
    ) -> None:
        """Queue a reduce-scatter, and return at once.

        Args:
            out: Gets this rank's share of the reduced tensors.
            tensor: This rank's input, which has one share for each rank, in order.
            op: "sum", "prod", "max" or "min".
            stream: The stream of this rank.

        Raises:
            ArgumentError: `tensor` does not hold one share for each rank, or the ranks
                disagree.
        """
        reduce = _reduction(op)
        ranks = self._expect_one_share_each(tensor, out, "reduce_scatter")
        self._launch(
            "reduce_scatter", op, tensor, out, stream,
            lambda inputs: np.split(reduce(inputs).reshape(-1), ranks),
            steps=ranks - 1, pieces=ranks,
        )  # fmt: skip

    def broadcast(self, tensor: Tensor, root: int = 0, *, stream: Stream | None = None) -> None:
        """Queue a broadcast, and return at once.

        Args:
            tensor: The input on the root, and the output on every other rank.
            root: The rank that sends.
            stream: The stream of this rank.

        Raises:
            ArgumentError: The group has no such rank, or the ranks disagree.
        """
        ranks = len(self.devices)
        is_root = self._rank_of(tensor, stream, "broadcast") == self._checked_rank(root)
        source, target = (tensor, None) if is_root else (None, tensor)
        # The tensor travels in pieces, each of which follows the last one round the ring.
        steps = 2 * (ranks - 1)
        self._launch(
            "broadcast", f"from {root}", source, target, stream,
            lambda inputs: inputs * ranks, steps=steps, pieces=max(steps, 1),
        )  # fmt: skip

    def send(self, tensor: Tensor, dst: int, *, stream: Stream | None = None) -> None:
        """Queue a send, and return at once. It holds its stream until `dst` has received.

        Args:
            tensor: What to send.
            dst: The rank that receives.
            stream: The stream of this rank.

        Raises:
            ArgumentError: `dst` is no other rank, or its `recv` has another shape or dtype.
        """
        pair = self._rank_of(tensor, stream, "send"), self._checked_rank(dst)
        self._launch("send", "", tensor, None, stream, list, steps=1, pair=pair)

    def recv(self, tensor: Tensor, src: int, *, stream: Stream | None = None) -> None:
        """Queue a receive, and return at once. It holds its stream until `src` has sent.

        Args:
            tensor: Gets what was sent.
            src: The rank that sends.
            stream: The stream of this rank.

        Raises:
            ArgumentError: `src` is no other rank, or its `send` has another shape or dtype.
        """
        pair = self._checked_rank(src), self._rank_of(tensor, stream, "recv")
        self._launch("recv", "", None, tensor, stream, list, steps=1, pair=pair)

    @exclusive
    def _launch(
        self, name: str, detail: str, source: Tensor | None, target: Tensor | None,
        stream: Stream | None, combine: Combine, steps: int, pieces: int = 1,
        pair: Pair | None = None,
    ) -> None:  # fmt: skip
        """Queue this rank's task. It takes `steps` steps of the ring, each with one of `pieces`."""
        runtime, call_name = self._runtime, f"group.{name}"
        tensor = source if source is not None else target
        assert tensor is not None
        rank = self._rank_of(tensor, stream, name)
        stream = stream or self.devices[rank].default_stream
        if pair and pair[0] == pair[1]:
            raise ArgumentError(f"{call_name}: rank {rank} names itself", Code.INVALID_PARAM)
        read, written = (
            None if each is None else view_on(stream.device, each, call_name, pinned=False)
            for each in (source, target)
        )
        numpy_dtype(view_of(tensor), call_name)
        what = f"{'a transfer' if pair else name} {detail}".rstrip()
        signature = f"{what} of {tensor.dtype}{list(tensor.shape)}"
        task = Task(name, COLLECTIVE, ring_cost(runtime.chip, steps, tensor.nbytes / pieces))
        task.reads = (read,) if read else ()
        task.writes = (written,) if written else ()
        task.dependency = Participant(
            self._communicator, rank, pair, signature, read, written, combine
        )
        expect_alive(worker_of(stream), call_name)
        call = runtime.call(call_name, runtime.chip.operator_call_ns)
        launch(runtime, call, worker_of(stream), task)

    def _rank_of(self, tensor: Tensor, stream: Stream | None, name: str) -> int:
        expect(tensor, Tensor, f"group.{name}")
        if stream is not None:
            expect(stream, Stream, f"group.{name} stream")
        if (device := stream.device if stream else tensor.device) not in self.devices:
            raise ArgumentError(
                f"group.{name}: expected one of devices {[d.index for d in self.devices]}, "
                f"found {stream or tensor!r}",
                Code.WRONG_CONTEXT,
            )
        return self.devices.index(device)

    def _checked_rank(self, rank: int) -> int:
        return whole_number(rank, "rank", 0, len(self.devices) - 1)

    def _expect_one_share_each(self, whole: Tensor, share: Tensor, name: str) -> int:
        """Return the number of ranks, or raise if `whole` is not that many times `share`."""
        for tensor in (whole, share):
            expect(tensor, Tensor, f"group.{name}")
        n = len(self.devices)
        if (whole.size, whole.dtype) != (n * share.size, share.dtype):
            raise ArgumentError(
                f"group.{name}: expected {n} times the elements of {share!r}, found {whole!r}",
                Code.INVALID_PARAM,
            )
        return n

    def __repr__(self) -> str:
        return f"<Group {self.name!r} of devices {[device.index for device in self.devices]}>"


def _reduction(op: str) -> Callable[[list[Array]], Array]:
    if op not in _REDUCTIONS:
        raise ArgumentError(f"op: expected one of {', '.join(_REDUCTIONS)}, found {op!r}")
    return lambda arrays: np.asarray(functools.reduce(_REDUCTIONS[op], arrays))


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
