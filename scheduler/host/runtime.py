"""The runtime: the state of one whole simulation, and the host call that spends time in it."""

import contextlib
import itertools
import weakref
from _thread import RLock, get_ident
from collections.abc import Callable
from typing import Any

from ...device.chip import Chip
from ...device.errors import NpuError
from ...device.memory import Buffer
from ...device.slots import Slots
from ..core.clock import Action
from ..core.scheduler import Scheduler
from ..memory.counters import ResourceCounters
from ..memory.heap import Heap
from ..trace.model import Span
from ..trace.recorder import Recorder
from .baton import Baton, Condition
from .driver import Driver
from .handovers import Channel
from .process import Process
from .strand import HostCall, Strand, Wake
from .thread import Wait


class Runtime(Scheduler):
    """Adds memory and the host to the scheduler. Upper layers keep their state in `slots`."""

    def __init__(
        self, chip: Chip, devices: int, seed: int, values: bool, recorder: Recorder
    ) -> None:
        super().__init__(chip, recorder, seed)
        self.device_count = devices
        self.values = values
        """Whether tasks compute all values, or only the small ones."""
        self.counters = ResourceCounters()
        self.heap = Heap(self, devices, self.counters)
        self.main_process = Process()
        self.processes = [self.main_process]
        """The main process, and one for each rank while `run_ranks` runs."""
        self.lock: Any = RLock()
        """Public calls hold this lock. A thread gives it up while it is blocked."""
        self.finished = False
        self.at_exit = contextlib.ExitStack()
        """What upper layers want done when the simulation ends."""
        self.baton = Baton(self)
        self.patches_time = False
        """Whether `time.sleep` and the stopwatches of `time` follow the simulated clock."""
        self.channels = weakref.WeakKeyDictionary[object, dict[str, Channel]]()
        """The hand-overs that the program's queues, locks and events hold."""
        self.sees_handovers = True
        """This is false once a foreign loop has run, since its wake-ups cannot be followed."""
        self.loop_numbers = itertools.count()
        self.last_call_id = 0
        self.slots = Slots()

    def open(self) -> None:
        self.baton.open()
        self.heap.open()

    def close(self) -> None:
        with self.at_exit:
            with self.lock:
                self.heap.close()
                for worker in list(self.workers):
                    worker.close()
            self.baton.close()

    def reclaim(self, buffer: Buffer, ns: int) -> None:
        self.heap.reclaim(buffer, ns)

    @property
    def driver(self) -> Driver:
        """The driver of the calling thread."""
        return self.baton.current().driver

    def running_strand(self) -> Strand:
        thread = self.baton.current()
        return thread.driver.running_strand() or thread.strand

    def running_process(self) -> Process:
        return self.baton.current().strand.process

    def assume_all_known(self, strand: Strand) -> None:
        """Order a strand after every wait so far, because news may have reached it unseen."""
        strand.may_know_anything = False
        for process in self.processes:
            strand.synchronize_with(process.actor.vector_clock)

    def expect_callable(self, call: str) -> None:
        """Raise if the program may not call the runtime now."""
        if self.refusal:
            raise NpuError(f"{call}: {self.refusal}")

    def call(self, name: str, ns: int, own_frames: int = 1, site: int = 0) -> HostCall:
        """Make a host call that takes `ns`. The devices run on during that time.

        At least `own_frames` of the callers are npuloop's, which shortens the search for the site.
        The caller holds the lock, and may give the `site` itself.
        """
        if self.refusal:
            self.expect_callable(name)
        if self.heap.dropped:
            self.heap.process_dropped()
        clock, recorder = self.clock, self.recorder
        site = site or self.sites.caller(2 + own_frames)
        baton = self.baton
        if baton.is_contended or baton.holder.ident != get_ident():
            strand, start = baton.spend(name, site, ns)
        else:
            strand = baton.holder.strand
            start = clock.now
            clock.advance(start + ns)
        self.last_call_id = id = recorder.next_id()
        if recorder.on:
            strand.last_span = (id,)
            recorder.spans.append(Span(id, name, "host", strand.lane, start, start + ns, site))
            if recorder.flush_at and len(recorder.spans) >= recorder.flush_at:
                recorder.flush()
        return HostCall(id, name, site, strand, start)

    def block_until(
        self, condition: Condition, wait: Wait, subscribe: Callable[[Action], None]
    ) -> None:
        """Block the calling thread while simulated time passes, until `condition()` holds.

        `subscribe` gets an action, which it must run when the condition may have come true.
        """
        baton = self.baton
        if not baton.is_contended:
            holder = baton.holder
            holder.wait = wait
            try:
                self.clock.run_while(lambda: not condition())
            finally:
                holder.wait = None
            if condition():
                return
        thread = baton.current()
        subscribe(lambda: baton.wake(thread))
        baton.block(thread, condition, wait)

    def record_span(
        self, name: str, kind: str, site: int, start_ns: int, wake: Wake | None = None,
        detail: str = "",
    ) -> None:  # fmt: skip
        """Add a span that ends now to the lane of the running strand."""
        recorder = self.recorder
        if not recorder.on:
            return
        strand = self.running_strand()
        if not strand.has_lane:
            strand.add_lane(recorder)
        fields = (recorder.next_id(), name, kind, strand.lane, start_ns, self.clock.now, site)
        strand.last_span = fields[:1]
        if wake is None:
            recorder.spans.append(Span(*fields, detail=detail))
        else:
            strand.woken_after = wake.after
            strand.woken_ns = wake.ready_ns
            why = (wake.queued_ns, wake.ready_ns, wake.cause, wake.after)
            recorder.spans.append(Span(*fields, None, *why, turns=wake.turns))
        recorder.flush_if_full()
