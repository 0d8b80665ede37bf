"""Ranks meet on the host too. gloo and the store do the real work, and the job learns of it.

A rank waits for the simulated meeting before it waits for the real one. So the coordinator knows
why it is blocked, and can let the other ranks go on or report a deadlock.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....scheduler.comm.values import combine
from ....scheduler.core.clock import Action
from ....scheduler.job.communicator import JobCommunicator
from ....scheduler.job.host_meetings import HostMeeting
from ....scheduler.job.messages import Venue
from ....scheduler.job.rank import Rank
from ..backend import private, private_c10d
from ..backend.memory import as_numpy, as_torch
from .requests import Request
from .work import Work, keep_for_torch


class GlooGroup:
    def __init__(self, rank: Rank, members: Sequence[int], key: str, name: str) -> None:
        self._rank = rank
        self._place = members.index(rank.number)
        self._communicator = JobCommunicator(rank, members, f"{key}, gloo", name)
        self.has_stand_ins = not set(members).issubset(rank.job.ranks)
        self._calls = Counter[object]()

    def meet(self, name: str, signature: str, is_soft: bool = False) -> HostMeeting:
        self._calls[None] += 1
        venue = self._communicator.venue("gloo collective", self._calls[None])
        return HostMeeting(
            self._rank, Venue(venue.key, venue.title, venue.ranks, is_soft), name, signature
        )

    def run(
        self, requests: list[Request], tag: int, is_async: bool, start: Callable[[], Any]
    ) -> Any:
        """`start` begins the real collective, and returns its work."""
        if not requests:
            return start()
        first, name = requests[0], f"gloo::{requests[0].kind}"
        if self.has_stand_ins:
            return self._with_stand_ins(requests)
        if first.kind in ("send", "recv"):
            work = start()
            if first.peer is None:  # The sender is known only afterwards.
                return keep_for_torch(_GlooWork(work, None, lambda: self._meet_source(work, tag)))
            return keep_for_torch(_GlooWork(work, self._meet_peer(first.kind, first.peer, tag)))
        meeting = self.meet(name, first.call().signature)
        if is_async:
            return keep_for_torch(_GlooWork(start(), meeting))
        meeting.wait()
        return start()

    def _meet_peer(self, kind: str, peer: int, tag: int) -> HostMeeting:
        pair = (self._place, peer) if kind == "send" else (peer, self._place)
        self._calls[pair, tag] += 1
        what = f"gloo transfer with tag {tag}," if tag else "gloo transfer"
        venue = self._communicator.venue(what, self._calls[pair, tag], pair)
        return HostMeeting(self._rank, venue, f"gloo::{kind}", "a transfer")

    def _meet_source(self, work: Any, tag: int) -> None:
        self._meet_peer("recv", private_c10d.source_rank(work), tag).wait()

    def _with_stand_ins(self, requests: list[Request]) -> Work:
        """Every rank is taken to give what this one gives. What only others give never comes."""
        size, work = self._communicator.size, Work()
        for request in requests:
            if request.peer is None:
                self.meet(f"gloo::{request.kind}", request.call().signature).wait()
            if request.inputs and request.outputs and request.kind != "scatter":
                own = as_numpy(torch.cat([each.detach().reshape(-1) for each in request.inputs]))
                result = combine([request.call()] * size, [own] * size)[self._place]
                assert result is not None
                pieces = as_torch(result, request.outputs[0].dtype)
                for tensor, piece in zip(
                    request.outputs, pieces.split([t.numel() for t in request.outputs]), strict=True
                ):
                    tensor.data.copy_(piece.view(tensor.shape))
        work.launched(None, [t for each in requests for t in each.outputs], is_barrier=False)
        return keep_for_torch(work)


class _GlooWork(private_c10d.Work):
    def __init__(self, real: Any, meeting: HostMeeting | None, then: Action = tuple) -> None:
        super().__init__()
        self._real = real
        self._meeting = meeting
        self._then = then
        self._has_waited = False
        for name in ("is_completed", "is_success", "exception", "result"):
            setattr(self, name, getattr(real, name))

    def wait(self, *timeout: Any, **named: Any) -> bool:
        """gloo would hang in a second wait for a transfer."""
        if not self._has_waited:
            self._has_waited = True
            if self._meeting:
                self._meeting.wait()
            self._real.wait(*timeout, **named)
            self._then()
        return True

    def get_future(self) -> Any:
        """DDP waits for this in C++, as the backward pass ends."""
        if self._meeting and private.running_node():
            private_c10d.after_backward(self._meeting.wait)
        return self._real.get_future()

    def source_rank(self) -> int:
        return private_c10d.source_rank(self._real)

    _source_rank = source_rank
