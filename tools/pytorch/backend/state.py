"""What the front end keeps for one simulation: current devices and streams, and memory figures."""

import asyncio
import threading
from collections import Counter, defaultdict
from typing import Any

import torch

from ....device.memory import Buffer
from ....scheduler.api.context import current_runtime
from ....scheduler.api.functions import get_device
from ....scheduler.api.handles import worker_of
from ....scheduler.api.launch import launch
from ....scheduler.api.stream import Stream
from ....scheduler.check.wording import FixWording
from ....scheduler.core.task import Task
from ....scheduler.host.runtime import Runtime
from ....scheduler.host.strand import HostCall
from .wording import TORCH, advise_on_shared_scope


class _ThreadState(threading.local):
    """The current device and streams, which torch keeps for each thread."""

    def __init__(self) -> None:
        self.device = 0
        self.streams: dict[int, Stream] = {}
        """The current stream of each device."""
        self.scopes: list[tuple[object, int]] = []
        """For each open stream scope: the asyncio task that opened it, and the call site."""
        self.last_call: HostCall
        """The thread's latest host call. An operator's outputs and its task belong to that call."""


class State:
    """The torch front end's state in one simulation."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.thread = _ThreadState()
        self.allocated = Counter[int]()
        """The bytes that live tensors hold, by device."""
        self.peaks = Counter[tuple[str, int]]()
        """The peak bytes, by "allocated" or "reserved" and by device."""
        self.pinned_cache = defaultdict[int, list[Buffer]](list)
        """The freed pinned blocks that torch's host allocator would have cached, by size."""
        self.plans: dict[Any, Any] = {}
        """The plans of operators, by the signature of the call."""
        self.capture_streams: dict[int, Any] = {}
        """The side stream that `torch.npu.graph` captures on by default, by device."""
        self.draws = 0
        """How many random operators have been queued since the seed was set."""
        self.seed_version = -1
        """Which setting of the seed `draws` counts from."""

    def stream(self, device: int | None = None) -> Stream:
        """Return the calling thread's current stream on `device`, or on its current device."""
        index = self.thread.device if device is None else device
        if index not in self.thread.streams:
            self.thread.streams[index] = self.default_stream(index)
        return self.thread.streams[index]

    def default_stream(self, device: int) -> Stream:
        """Return a device's default stream, marked so that findings name it in torch's terms."""
        stream = get_device(device).default_stream
        actor = worker_of(stream).actor
        actor.slots[FixWording] = TORCH
        actor.variable = f"torch.npu.default_stream({device or ''})"
        return stream

    def host_call(self, name: str, ns: int) -> HostCall:
        """Spend the host's time on a call that queues no work, such as an allocation."""
        self.thread.last_call = call = self.runtime.call(name, ns)
        return call

    def call(self, name: str, ns: int) -> None:
        """Spend the host's time on a call that queues work on the current stream.

        Give advice if another asyncio task opened the stream scope that the call falls in.
        """
        call = self.host_call(name, ns)
        if self.thread.scopes:
            opener, site = self.thread.scopes[-1]
            if opener and (task := running_task()) and task is not opener:
                advise_on_shared_scope(self.runtime, call, site)

    def launch(
        self, stream: Stream, task: Task, blocking: bool = False, pageable: bool = False
    ) -> None:
        """Launch `task` as the last step of the thread's latest call."""
        launch(self.runtime, self.thread.last_call, worker_of(stream), task, blocking, pageable)


def running_task() -> object:
    """Return the current asyncio task, or None if this thread runs no loop."""
    return asyncio.current_task() if asyncio._get_running_loop() else None


def current_state() -> State:
    """Return the state of the current simulation, which is created on first use."""
    runtime = current_runtime()
    slots = runtime.running_process().slots
    if State not in slots:
        slots[State] = State(runtime)
    return slots[State]


def index_or_current(device: torch.device | None) -> int:
    """Return the index of an operator's `device` argument, or else the current device's."""
    index = getattr(device, "index", None)
    return current_state().thread.device if index is None else int(index)
