"""What the front end keeps for one simulation: current devices and streams, and memory figures."""

import asyncio
import threading
from collections import Counter, defaultdict
from typing import Any

from ...device.memory import Buffer
from ...scheduler.api.context import current
from ...scheduler.api.functions import get_device
from ...scheduler.api.stream import Stream
from ...scheduler.check import advice
from ...scheduler.host.runtime import Host


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.device = 0
        self.streams: dict[int, Stream] = {}
        self.scopes: list[tuple[object, int]] = []
        """For each open stream scope: the asyncio task that opened it, and where."""


class State:
    def __init__(self, host: Host) -> None:
        self.host, self.thread = host, _OfThread()
        self.allocated, self.peaks = Counter[int](), Counter[tuple[str, int]]()
        self.spare_pinned = defaultdict[int, list[Buffer]](list)
        """By size: what torch's host allocator would have cached."""
        self.plans: dict[Any, Any] = {}
        self.capture_streams: dict[int, Any] = {}
        self.seed, self.draws = -1, 0

    def stream(self, device: int | None = None) -> Stream:
        index = self.thread.device if device is None else device
        if index not in self.thread.streams:
            self.thread.streams[index] = self.default_stream(index)
        return self.thread.streams[index]

    def default_stream(self, device: int) -> Stream:
        stream = get_device(device).default_stream
        actor = stream._worker.actor
        actor.in_torch, actor.variable = True, f"torch.npu.default_stream({device or ''})"
        return stream

    def call(self, name: str, ns: int) -> None:
        """A call that queues work on the current stream."""
        self.host.call(name, ns)
        if self.thread.scopes:
            owner, site = self.thread.scopes[-1]
            if owner and (task := running_task()) and task is not owner:
                advice.shared_stream_scope(self.host, name, site)


def running_task() -> object:
    return asyncio.current_task() if asyncio._get_running_loop() else None


def state() -> State:
    host = current()._host
    if host.front_end is None:
        host.front_end = State(host)
    found: State = host.front_end
    return found
