"""The runtime: the state of one whole simulation, and the host call that spends time in it."""

import contextlib
import threading
from threading import get_ident

from ...device.chip import Chip
from ...device.errors import NpuError
from ...device.memory import Buffer
from ...device.slots import Slots
from ..core.scheduler import Scheduler
from ..memory.counters import ResourceCounters
from ..memory.heap import Heap
from ..trace.model import Span
from ..trace.recorder import Recorder
from .deadlock import deadlock
from .driver import NO_LOOP, Driver
from .process import Process
from .strand import HostCall, Strand, Wake
from .threads import Condition, Threads


class Runtime(Scheduler):
    """Adds memory and the host to the scheduler. Upper layers keep their state in `slots`."""

    def __init__(
        self, chip: Chip, devices: int, seed: int, values: bool, recorder: Recorder
    ) -> None:
        super().__init__(chip, recorder, seed)
        self.values = values
        """Whether tasks compute values, or only take time."""
        self.counters = ResourceCounters()
        self.heap = Heap(self, devices, self.counters)
        self.process = Process(recorder)
        self.lock = threading.RLock()
        """Public calls hold this lock. A thread gives it up while it is blocked."""
        self.threads = Threads(self)
        self.is_concurrent = False
        """Whether a second thread, or a foreign loop, has taken part in the run."""
        self.last_call_id = 0
        self.finished = False
        self.slots = Slots()
        self.at_exit = contextlib.ExitStack()
        """What upper layers want done when the simulation ends."""

    def open(self) -> None:
        self.process.main_thread = get_ident()
        self.threads.open()
        self.heap.open()

    def close(self) -> None:
        self.heap.close()
        with self.lock:
            for worker in list(self.workers):
                worker.close()
        self.threads.close()
        self.at_exit.close()

    def reclaim(self, buffer: Buffer, ns: int) -> None:
        self.heap.reclaim(buffer, ns)

    @property
    def on_main_thread(self) -> bool:
        return get_ident() == self.process.main_thread

    @property
    def driver(self) -> Driver:
        """The driver of the calling thread."""
        return self.process.driver if self.on_main_thread else NO_LOOP

    def running_strand(self) -> Strand:
        if not self.on_main_thread:
            return self.threads.join(threading.current_thread()).strand or self.process.strand
        return self.process.driver.running_strand() or self.process.strand

    def expect_callable(self, call: str) -> None:
        """Raise if the program may not call the runtime now."""
        if self.refusal:
            raise NpuError(f"{call}: {self.refusal}")

    def call(self, name: str, ns: int, own_frames: int = 1) -> HostCall:
        """Make a host call that takes `ns`. The devices run on during that time.

        At least `own_frames` of the callers are npuloop's, which shortens the search for the site.
        """
        process = self.process
        if not self.is_concurrent and get_ident() != process.main_thread and not self.finished:
            self.threads.take_turn()
        if self.refusal:
            self.expect_callable(name)
        if self.heap.dropped:
            self.heap.process_dropped()
        clock, recorder = self.clock, self.recorder
        site = self.sites.caller(2 + own_frames)
        if self.is_concurrent:
            strand = self.running_strand()
            start = self._spend_concurrently(name, ns, site)
        else:
            strand = process.strand
            start = clock.now
            clock.advance(start + ns)
        self.last_call_id = id = recorder.next_id()
        if recorder.on:
            strand.last_span = (id,)
            recorder.spans.append(Span(id, name, "host", strand.lane, start, start + ns, site))
            if recorder.flush_at and len(recorder.spans) >= recorder.flush_at:
                recorder.flush()
        return HostCall(id, name, site, strand, start)

    def _spend_concurrently(self, name: str, ns: int, site: int) -> int:
        clock, driver = self.clock, self.driver
        driver.before_call()
        start = clock.now
        if driver.follows_real_time:
            clock.advance(start + ns)
        else:
            over: list[bool] = []
            clock.at(start + ns, lambda: over.append(True))
            self.threads.block(over.__len__, (name, site))
        self.process.driver.notify_activity()
        return start

    def block_until(self, condition: Condition, name: str, site: int) -> None:
        """Block the calling thread, in the call `name`, while simulated time passes."""
        if not self.is_concurrent:
            self.clock.run_while(lambda: not condition())
            if condition():
                return
            if not self.threads.has_other_threads():
                raise deadlock(self, blocked_in=(name, site))
            self.is_concurrent = True
        self.threads.block(condition, (name, site))
        self.driver.after_blocking()

    def record_span(
        self, name: str, kind: str, site: int, start_ns: int, wake: Wake | None = None
    ) -> None:
        """Add a span that ends now to the lane of the running strand."""
        recorder = self.recorder
        if not recorder.on:
            return
        strand = self.running_strand()
        fields = (recorder.next_id(), name, kind, strand.lane, start_ns, self.clock.now, site)
        strand.last_span = fields[:1]
        if wake is None:
            recorder.spans.append(Span(*fields))
        else:
            why = (wake.queued_ns, wake.ready_ns, wake.cause, wake.after)
            recorder.spans.append(Span(*fields, None, *why, turns=wake.turns))
        recorder.flush_if_full()
