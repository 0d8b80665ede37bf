"""A process group of HCCL: its communicators, their streams, and the tasks that it queues there."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import torch

from ....device.dtypes import Array
from ....device.memory import View
from ....scheduler.api.functions import get_device
from ....scheduler.api.handles import worker_of
from ....scheduler.api.stream import Stream
from ....scheduler.api.tensor import Tensor
from ....scheduler.check.advice import advise
from ....scheduler.check.findings import allow
from ....scheduler.check.wording import FixWording
from ....scheduler.job.communicator import JobCommunicator
from ....scheduler.job.host_meetings import HostMeeting
from ....scheduler.job.messages import Venue
from ....scheduler.job.rank import Rank
from ..backend import private
from ..backend.memory import view_of
from ..backend.state import current_state
from ..backend.streams import Kind, next_stream
from ..backend.wording import TorchWording, chip_refuses
from ..npu import streams
from .refusals import refusals
from .requests import Request
from .work import Work, keep_for_torch

_MIB = 2**20


class _HcclWording(TorchWording):
    def own_wait(self, task: str, at: str) -> str | None:
        return f"work.wait() for the {task} at {at}"


@dataclasses.dataclass
class _Sent:
    """A collective that only moves its inputs may move bytes that were never written."""

    sources: Sequence[View]

    def follow(self, marked: Sequence[Array | bool]) -> list[tuple[View, Array | bool]]:
        return []


@dataclasses.dataclass
class _Connection:
    """A communicator as one device has it."""

    stream: Stream
    buffers: Tensor
    came_late: bool
    """Whether the other ranks never came to set it up, and no advice has said so yet."""
    side_streams: list[Stream] = dataclasses.field(default_factory=list)
    """The transfers of a batch do not wait for each other, so each needs a stream."""


class HcclGroup:
    def __init__(self, rank: Rank, members: Sequence[int], key: str, name: str, store: Any) -> None:
        self._rank = rank
        self._place = members.index(rank.number)
        self._store = store
        self._is_default = len(members) == rank.job.size and name == "the default group"
        self.communicator = JobCommunicator(rank, members, key, name)
        self._lone_transfers = JobCommunicator(
            rank, members, f"{key}, alone", f"{name}, outside any batch"
        )
        self._connections: dict[tuple[int, int | None], _Connection] = {}
        """By the device, and by the peer of a lone transfer."""
        self._scope: tuple[list[Request], Work] | None = None

    def run(self, requests: list[Request], device: int | None = None) -> Work:
        """Queue the collectives of one call. A barrier has no tensor to give its `device`."""
        requests_so_far, work = self._scope or ([], Work())
        for request in requests:
            self._check(request)
        requests_so_far += requests
        if requests and not self._scope:
            self._launch(requests, work, requests[0].peer, device)
        return keep_for_torch(work)

    def start_coalescing(self) -> None:
        self._scope = [], Work()

    def end_coalescing(self) -> Work:
        requests, work = self._scope or ([], Work())
        self._scope = None
        if requests:
            self._launch(requests, work, None, None)
        return work

    def _check(self, request: Request) -> None:
        name = request.kind
        if name == "recv" and request.peer is None:
            raise RuntimeError("HCCL cannot receive from any source: give src")
        if request.peer == self._place and not self._scope:
            raise RuntimeError(f"{name}: expected another rank, found this one")
        if len(found := {f"{each.dtype} on {each.device}" for each in request.tensors}) > 1:
            raise RuntimeError(f"{name}: expected one dtype and device, found {sorted(found)}")

    def _launch(
        self, requests: list[Request], work: Work, lone_peer: int | None, device: int | None
    ) -> None:
        state = current_state()
        tensors = [tensor for request in requests for tensor in request.tensors]
        index = tensors[0].device.index if tensors else self._device_for_barrier(device)
        connection = self._connect(index, lone_peer)
        communicator = self.communicator if lone_peer is None else self._lone_transfers
        main = connection.stream
        is_batch = all(request.peer is not None for request in requests)
        sides = self._side_streams(connection, len(requests) - 1 if is_batch else 0)
        allowed = ["broad-wait", "race"] if _is_pipelines_greeting(tensors) else ["broad-wait"]
        with state.runtime.lock, allow(*allowed), torch.no_grad():
            main.wait(state.stream(index))
            if sides:
                forked = main.record()
                for side in sides:
                    side.wait(forked)
            for request, stream in zip(requests, [main, *sides] + [main] * len(requests)):  # noqa: B905
                for tensor in request.tensors:
                    work.uses(tensor, stream)
                self._queue(communicator, request, stream)
            self._advise_if_late(connection, requests[0].kind)
            for side in sides:
                main.wait(side)
            outputs = [tensor for each in requests for tensor in each.outputs or each.inputs]
            work.launched(main.record(), outputs, is_barrier=requests[-1].kind == "barrier")

    def _queue(self, communicator: JobCommunicator, request: Request, stream: Stream) -> None:
        """Queue a collective, with the kernels that torch_npu puts around it."""
        outputs = [tensor.data for tensor in request.outputs]  # Version counters must not move.
        on_stream = streams.stream(streams.Stream.wrap(stream)) if request.peer is None else None
        if on_stream and request.kind == "all_reduce" and outputs[0].dtype in _WIDENED:
            with on_stream:
                wide = outputs[0].to(torch.int32)
                self._queue(communicator, Request("all_reduce", [wide], [wide], request.op), stream)
                outputs[0].copy_(wide)
        elif on_stream and request.kind == "all_gather" and len(outputs) > 1:
            with on_stream:
                sizes = [tensor.numel() for tensor in outputs]
                flat = outputs[0].new_empty(sum(sizes))
                self._queue(communicator, dataclasses.replace(request, outputs=[flat]), stream)
                for tensor, piece in zip(outputs, flat.split(sizes), strict=True):
                    tensor.copy_(piece.view(tensor.shape))
        elif on_stream and request.op == "avg":
            with on_stream:
                self._queue(communicator, dataclasses.replace(request, op="sum"), stream)
                for tensor in outputs:
                    rounding = None if tensor.is_floating_point() else "trunc"
                    tensor.div_(communicator.size, rounding_mode=rounding)
        else:
            self._queue_task(communicator, request, stream)

    def _queue_task(self, communicator: JobCommunicator, request: Request, stream: Stream) -> None:
        state, name = current_state(), f"c10d::{request.kind}"
        for what, fix in refusals(state.runtime.chip, request):
            chip_refuses(state.runtime, name, what, fix)
        sources, targets = list(map(view_of, request.inputs)), list(map(view_of, request.outputs))
        task = communicator.task(self._place, request.call(), sources, targets, request.peer or 0)
        if sources and not request.op:
            task.move = _Sent(sources)
        state.call(name, state.runtime.chip.operator_call_ns)
        state.launch(stream, task)

    def _device_for_barrier(self, given: int | None) -> int:
        """torch_npu takes a device that the group has used, or else guesses from the rank."""
        used = (device for device, _ in self._connections)
        guess = self._rank.number % self._rank.job.node_size % self._rank.runtime.device_count
        return next(used, guess) if given is None else given

    def _connect(self, device: int, peer: int | None) -> _Connection:
        """The first use of a communicator sets it up, which blocks until all its ranks do so."""
        if connection := self._connections.get((device, peer)):
            return connection
        pair = None if peer is None else sorted((self._place, peer))
        venue = self.communicator.venue("setup", 1, pair)
        is_first = not any(peer == other for _, other in self._connections)
        came_late = is_first and not self._set_up(venue, device)
        variable, size_mb = ("HCCL_BUFFSIZE", 200) if peer is None else ("P2P_HCCL_BUFFSIZE", 20)
        nbytes = (
            2 * int(os.environ.get(variable, size_mb)) * _MIB
            if len(self.communicator.members) > 1
            else 0
        )
        buffers = get_device(device).empty(nbytes, "uint8", "the buffers of HCCL")
        name = "hccl" if self._is_default else f"hccl {self.communicator.key}"
        if peer is not None:
            name += f" with rank {self.communicator.members[peer]}"
        stream = _in_hccl_terms(next_stream(current_state(), device, Kind.NORMAL, name))
        connection = self._connections[device, peer] = _Connection(stream, buffers, came_late)
        return connection

    def _set_up(self, venue: Venue, device: int) -> bool:
        """Return whether all the ranks came."""
        rank = self._rank
        place = f"{venue.key} on {rank.number // rank.job.node_size}:{device}"
        self._store.add(place, 1)
        soft = Venue(venue.key, venue.title, venue.ranks, is_soft=True)
        all_came = HostMeeting(rank, soft, "HcclCommInit", "setup").wait().duration_ns > 0
        if all_came and self._store.add(place, 0) > 1:
            what = "several ranks of a group use one device, which HCCL refuses"
            fix = 'call torch.npu.set_device(int(os.environ["LOCAL_RANK"])) first'
            chip_refuses(rank.runtime, "HcclCommInit", what, fix)
        return all_came

    def _advise_if_late(self, connection: _Connection, kind: str) -> None:
        """If the collective never ends, the deadlock report says all that there is to say."""
        runtime, task = self._rank.runtime, worker_of(connection.stream).last
        if connection.came_late and task:
            connection.came_late = False
            headline = (
                f"the first use of {self.communicator.name} blocks the host until all its ranks "
                "use it, and some cannot get there, so the chip would hang"
            )
            parties = [("call", f"c10d::{kind}", runtime.sites.table[task.site])]
            fix = "call dist.barrier(group) on all its ranks, right after the group is made"
            task.when_done(
                functools.partial(advise, runtime, "chip-refuses", headline, parties, fix)
            )

    def _side_streams(self, connection: _Connection, count: int) -> list[Stream]:
        main, sides = connection.stream, connection.side_streams
        while len(sides) < count:
            sides.append(_in_hccl_terms(main.device.stream(f"{main.name} ({len(sides) + 2})")))
        return sides[:count]


_WIDENED = torch.bool, torch.uint8


def _is_pipelines_greeting(tensors: Sequence[torch.Tensor]) -> bool:
    """In torch 2.10, a stage greets both its neighbours through one element that nobody reads."""
    if len(tensors) < 2 or any(tensor.numel() != 1 for tensor in tensors):
        return False
    sites = current_state().runtime.sites
    line = sites.library_line(sites.with_library(1))
    return line is not None and private.is_in_torch(line, "distributed", "pipelining")


def _in_hccl_terms(stream: Stream) -> Stream:
    """A program cannot name this stream. It orders a collective through the current one."""
    actor = worker_of(stream).actor
    actor.slots[FixWording] = _HcclWording()
    actor.variable = "torch.npu.current_stream()"
    return stream
