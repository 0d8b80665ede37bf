"""What the front end keeps for one simulation: streams, allocators, and each thread's choices."""

import asyncio
import bisect
import multiprocessing.util
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch

from ....device.slots import Slots
from ....scheduler.api.context import current_runtime
from ....scheduler.api.device import Devices
from ....scheduler.api.functions import get_device
from ....scheduler.api.handles import worker_of
from ....scheduler.api.launch import launch
from ....scheduler.api.stream import Stream
from ....scheduler.check.findings import Findings
from ....scheduler.check.lost_overlap import LostOverlap
from ....scheduler.check.wording import FixWording
from ....scheduler.core.task import Task
from ....scheduler.graph.capture import Recording
from ....scheduler.host.runtime import Runtime
from ....scheduler.host.strand import HostCall
from . import private
from .allocator import Allocator, PoolId
from .generator import Draws, restart_default_generators
from .host_allocator import HostAllocator
from .wording import TORCH, advise_on_shared_scope, chip_refuses

DEFAULT_STREAM_ID = 0
CurrentStreams = dict[int, Stream]
"""The current stream of each device that is not on its default one. It never changes in place."""


class SwitchLog:
    """Which streams were current when a thread made each autograd node."""

    def __init__(self) -> None:
        self._entries: list[tuple[int, CurrentStreams]] = [(0, {})]

    def add(self, streams: CurrentStreams) -> None:
        number = private.next_node_number()
        if self._entries[-1][0] == number:
            self._entries.pop()
        self._entries.append((number, streams))

    def at(self, node_number: int) -> CurrentStreams:
        return self._entries[bisect.bisect(self._entries, node_number, key=itemgetter(0)) - 1][1]


class _ThreadState(threading.local):
    """What torch keeps for each thread."""

    def __init__(self) -> None:
        self.device = 0
        self.streams: CurrentStreams = {}
        self.switches = SwitchLog()
        self.scopes: list[tuple[object, int]] = []
        """For each open stream scope: the asyncio task that opened it, and the call site."""
        self.last_call: HostCall
        """The thread's latest host call. An operator's outputs and its task belong to that call."""
        self.mem_pools: dict[int, PoolId] = {}
        """The pool that `use_mem_pool` has chosen for each device."""
        self.pushed_ranges = defaultdict[str, list[int]](list)
        """For each domain of mstx, the ids of the ranges that `range_push` has opened."""
        self.follow_backward: Callable[[], None] | None = None
        """During a backward pass: makes the streams of the running node current."""
        self.stream_for_sum: Callable[[torch.Tensor], Stream | None] | None = None
        """During a backward pass: gives the stream on which the engine adds up a gradient."""


class State:
    """The torch front end's state in one simulation."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.thread = _ThreadState()
        self.allocators = [Allocator(device) for device in runtime.slots[Devices]]
        self.host_allocator = HostAllocator()
        self.default_streams = [device.default_stream for device in runtime.slots[Devices]]
        self.streams: dict[tuple[int, int], Stream] = {}
        """The streams by their device and their id in torch."""
        self.stream_ids: dict[Stream, int] = {}
        self.streams_given = Counter[tuple[int, int]]()
        """By device and kind of stream: how many the program has asked for."""
        self.switch_logs: list[SwitchLog] = []
        """Those of the threads that have ever changed a stream, the latest to do so last."""
        self.plans: dict[Any, Any] = {}
        """The plans of operators, by the signature of the call."""
        self.captures: dict[Recording, tuple[PoolId, Draws]] = {}
        """For each open capture: the pool that it allocates from, and its random operators."""
        self.backward_pins_memory = False
        """Whether C++ code may ask for pinned memory in a backward pass, as DDP's does."""
        self.objects: dict[object, Any] = {}
        """What the modules of `torch.npu` keep, each under keys of its own."""
        chip = runtime.chip
        self.enqueue_ns = round(chip.operator_call_ns * chip.enqueue_share)
        self.dequeue_ns = round(chip.operator_call_ns * chip.dequeue_share)
        self._has_task_queue = (
            os.environ.get("TASK_QUEUE_ENABLE") != "0"
            and os.environ.get("ASCEND_LAUNCH_BLOCKING") != "1"
        )
        for index, stream in enumerate(self.default_streams):
            self.add_stream(stream, DEFAULT_STREAM_ID)
            worker_of(stream).actor.variable = f"torch.npu.default_stream({index or ''})"
        self._is_in_fork = False
        multiprocessing.util.register_after_fork(self, State._note_fork)
        restart_default_generators()
        if (findings := runtime.slots.get(Findings)) and LostOverlap not in runtime.slots:
            runtime.slots[LostOverlap] = LostOverlap(runtime, findings)
            runtime.observers.add(runtime.slots[LostOverlap])

    def _note_fork(self) -> None:
        self._is_in_fork = True

    def add_stream(self, stream: Stream, stream_id: int) -> None:
        """Give a stream its id, and have findings speak of it in torch's terms."""
        self.streams[stream.device.index, stream_id] = stream
        self.stream_ids[stream] = stream_id
        worker_of(stream).actor.slots[FixWording] = TORCH

    def stream(self, device: int | None = None) -> Stream:
        """Return the calling thread's current stream on `device`, or on its current device."""
        thread = self.thread
        if thread.follow_backward:
            thread.follow_backward()
        return self.stream_among(thread.streams, thread.device if device is None else device)

    def stream_among(self, streams: CurrentStreams, device: int) -> Stream:
        if stream := streams.get(device):
            return stream
        defaults = self.default_streams
        return (
            defaults[device] if 0 <= device < len(defaults) else get_device(device).default_stream
        )

    def set_stream(self, stream: Stream) -> None:
        """Make a stream current on its device. The current device stays as it is."""
        device = stream.device
        if self.stream(device.index) is not stream:
            others = {index: s for index, s in self.thread.streams.items() if index != device.index}
            is_default = stream is device.default_stream
            self.set_streams(others if is_default else others | {device.index: stream})

    def set_streams(self, streams: CurrentStreams) -> None:
        thread = self.thread
        thread.streams = streams
        thread.switches.add(streams)
        if self.switch_logs[-1:] != [thread.switches]:
            others = [log for log in self.switch_logs if log is not thread.switches]
            self.switch_logs = [*others, thread.switches]

    def capture_of(self, stream: Stream) -> tuple[PoolId, Draws] | None:
        recording = worker_of(stream).slots.get(Recording) if self.captures else None
        return self.captures.get(recording) if recording else None

    def queues_launches(self, stream: Stream) -> bool:
        """Return whether an operator goes to torch_npu's task queue, for its thread to launch."""
        return self._has_task_queue and Recording not in worker_of(stream).slots

    def host_call(self, name: str, ns: int, own_frames: int = 0) -> HostCall:
        """Spend the host's time on a call that queues no work, such as an allocation.

        At least `own_frames` of the callers are npuloop's, which shortens the search for the site.
        """
        runtime = self.runtime
        if self._is_in_fork:
            self._is_in_fork = False
            what = "torch_npu refuses a forked process whose parent has used the device"
            chip_refuses(runtime, name, what, 'start the process with the method "spawn"')
        site = runtime.sites.with_library(2 + own_frames)
        self.thread.last_call = call = runtime.call(name, ns, 0, site)
        return call

    def call(self, name: str, ns: int) -> None:
        """Spend the host's time on a call that queues work on the current stream.

        Give advice if another asyncio task opened the stream scope that the call falls in.
        """
        call = self.host_call(name, ns, 2)
        if self.thread.scopes:
            opener, site = self.thread.scopes[-1]
            if opener and (task := running_task()) and task is not opener:
                advise_on_shared_scope(self.runtime, call, site)

    def launch(
        self, stream: Stream, task: Task, blocking: bool = False, pageable: bool = False
    ) -> None:
        """Launch `task` as the last step of the thread's latest call."""
        launch(self.runtime, self.thread.last_call, worker_of(stream), task, blocking, pageable)


def wait_for_stream(waiter: Stream, waited: Stream) -> None:
    """Make one stream wait for the work that another has so far, which may be on any device."""
    if waited.device is waiter.device:
        waiter.wait(waited)
    else:
        waiter.wait(waited.record(waiter.device.notify()))


def running_task() -> object:
    """Return the current asyncio task, or None if this thread runs no loop."""
    return asyncio.current_task() if asyncio._get_running_loop() else None


on_new_state: list[Callable[[Slots], None]] = []
"""What the layers above want done when a process of a simulation first uses torch."""


def current_state() -> State:
    """Return the state of the current simulation, which is created on first use."""
    runtime = current_runtime()
    slots = runtime.running_process().slots
    if State not in slots:
        slots[State] = State(runtime)
        for hook in on_new_state:
            hook(slots)
    return slots[State]


def index_or_current(device: torch.device | None) -> int:
    """Return the index of an operator's `device` argument, or else the current device's."""
    index = getattr(device, "index", None)
    return current_state().thread.device if index is None else int(index)
