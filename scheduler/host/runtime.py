"""The host: each call costs it time, and it can block on the device or await it."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from threading import get_ident
from typing import TYPE_CHECKING, Any, TypeVar, cast

import anyio

from ...device.chip import Chip
from ...device.errors import NpuError
from ..check import advice
from ..core.clock import Action, Clock
from ..core.counters import Tally
from ..core.fuzzer import Chance
from ..core.sites import UNKNOWN, Sites
from ..core.task import Task
from ..debug.cancellation import Canceller
from ..debug.dumps.dumps import Dumps
from ..debug.faults import Faults
from ..memory.heap import Heap
from ..trace.model import Span
from ..trace.recorder import Recorder
from .deadlock import deadlock
from .strand import Strand, Wake
from .threads import Over, Threads

if TYPE_CHECKING:
    from ..check.checker import Checker
    from ..core.worker import Worker
    from ..graph.capture import Recording
    from .foreign import ForeignLoop
    from .loop import VirtualLoop

_Method = TypeVar("_Method", bound=Callable[..., Any])


def exclusive(method: _Method) -> _Method:
    """A public method, which threads may call, of an object that has a `_host`."""

    @functools.wraps(method)
    def locked(self: Any, *args: Any, **options: Any) -> Any:
        with self._host.lock:
            return method(self, *args, **options)

    return cast(_Method, locked)


class Host:
    def __init__(
        self, chip: Chip, devices: int, seed: int, values: bool, recorder: Recorder
    ) -> None:
        self.chip, self.values, self.recorder = chip, values, recorder
        self.chance = Chance(seed) if seed else None
        self.clock = Clock(self.chance.tie if self.chance else None)
        self.sites, self.tally, self.faults = Sites(), Tally(), Faults()
        self.dumps = Dumps(self)
        self.heap = Heap(chip, devices, self.clock, recorder, self.tally, self.sites)
        self.lock = threading.RLock()
        self.threads = Threads(self)
        self.checker: Checker | None = None
        self.canceller: Canceller | None = None
        self.loop: VirtualLoop | None = None
        self.foreign: ForeignLoop | None = None
        self.shared = False
        """Whether other threads, or a foreign loop, have had a part in the run."""
        self.workers: list[Worker] = []
        self.workers_made = self.graphs_made = 0
        self.captures: list[Recording] = []
        self.plugins: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})
        """The engines that the program passed, and their options."""
        self.engines: Any = None
        """What `kernels` makes of those, on first use."""
        self.front_end: Any = None
        """What the torch front end keeps."""
        self.closing = contextlib.ExitStack()
        """What is to be done when the simulation ends."""
        self.data_buffers: dict[int, int] = {}
        """The sites of those that have not been destroyed."""
        self.in_task: Task | None = None
        """The task whose Python function is being called."""
        self.strand = self.new_strand("host")
        """What is running on the thread that opened the simulation."""
        self.wake: Wake | None = None
        """The cause of whatever is being made ready, when that is not the running strand."""
        self.refusal: str | None = None
        """Why no call can be made now."""
        self.finished = False
        self.site, self.call_id = UNKNOWN, 0
        """Of the latest call."""
        self.home = get_ident()

    def open(self) -> None:
        self.home = get_ident()
        self.threads.open()
        self.heap.open()

    def new_strand(self, name: str) -> Strand:
        return Strand(name, self.recorder)

    @property
    def at_home(self) -> bool:
        return get_ident() == self.home

    def running_strand(self) -> Strand:
        if not self.at_home:
            return self.threads.join(threading.current_thread()).strand or self.strand
        return (self.foreign and self.foreign.strand()) or self.strand

    def admit(self, name: str) -> None:
        if self.refusal:
            raise NpuError(f"{name}: {self.refusal}")

    def call(self, name: str, ns: int, own_frames: int = 1) -> None:
        """Spend `ns` of host time in an API call, while the devices run on.

        At least `own_frames` of the callers are ours, which shortens the search for the user's.
        """
        if not self.shared and get_ident() != self.home and not self.finished:
            self.threads.take_turn()
        if self.refusal:
            self.admit(name)
        if self.heap.notes:
            self.heap.read_notes()
        clock, recorder, site = self.clock, self.recorder, self.sites.caller(2 + own_frames)
        if self.shared:
            strand = self.running_strand()
            start = self._spend_in_company(name, ns)
            end = start + ns
        else:
            strand, start = self.strand, clock.now
            clock.advance(end := start + ns)
        self.site = site
        self.call_id = call = recorder.next_id()
        if recorder.on:
            strand.last_span = (call,)
            recorder.spans.append(Span(call, name, "host", strand.lane, start, end, site))
            if recorder.room and len(recorder.spans) >= recorder.room:
                recorder.spill()

    def _spend_in_company(self, name: str, ns: int) -> int:
        clock = self.clock
        if self.foreign and self.at_home:
            self.foreign.catch_up()
            start = clock.now
            clock.advance(start + ns)
        else:
            start, over = clock.now, list[bool]()
            clock.at(start + ns, lambda: over.append(True))
            self.threads.hold(over.__len__, name)
        if self.foreign:
            self.foreign.stirred()
        return start

    def run_until(self, over: Over, name: str) -> None:
        """Block the calling thread while simulated time passes."""
        if not self.shared:
            self.clock.run_while(lambda: not over())
            if over():
                return
            if not self.threads.has_company():
                raise deadlock(self, blocked_in=name)
            self.shared = True
        self.threads.hold(over, name)
        if self.foreign and self.at_home:
            self.foreign.sleep_off_lead()

    def drain(self) -> bool:
        """Let the devices finish, without the host hearing of it. Says whether they could."""
        for worker in list(self.workers):
            self.clock.run_while(worker.pending.__len__)
        return not any(worker.pending for worker in self.workers)

    def block(self, name: str, tasks: Sequence[Task], timeout_ns: int | None = None) -> bool:
        """Hold the calling thread until it hears that `tasks` are done. False if it timed out."""
        heard: list[bool] = []
        self._when_heard(tasks, lambda: heard.append(True))
        if timeout_ns is not None:
            self.clock.at(self.clock.now + timeout_ns, lambda: heard.append(False))
        self.stall(name, heard.__len__, "device", tasks)
        if heard[0]:
            self.hear(tasks)
        return heard[0]

    def hear(self, tasks: Sequence[Task]) -> None:
        """From here on, the host comes after `tasks`."""
        if self.checker:
            self.checker.heard(tasks)

    def stall(self, name: str, over: Action, cause: str, tasks: Iterable[Task]) -> None:
        clock, site, start = self.clock, self.site, self.clock.now
        self.run_until(over, name)
        advice.blocked(self, name, site, start)
        # One that did not have to wait is kept too, since in a what-if it may.
        if (after := tuple([task.id for task in tasks])) or clock.now > start:
            self.record(name, "blocked", site, start, Wake(cause, after, start, clock.now))

    async def wait(self, name: str, tasks: Sequence[Task]) -> None:
        """Let other host tasks run until the host hears that `tasks` are done."""
        with self.lock:
            if not (self.at_home and (self.loop or self.foreign)):
                raise NpuError(
                    f"{name}: this loop does not drive the simulation; "
                    "run it with sim.run(main), or enter it here with `async with sim:`"
                )
            start, strand, after = self.clock.now, self.running_strand(), tuple(t.id for t in tasks)
            heard = anyio.Event() if self.foreign else asyncio.Event()

            def wake() -> None:
                if self.foreign and not self.at_home:
                    self.foreign.soon(heard.set)
                else:
                    self.waking(Wake("device", after, start, self.clock.now), heard.set)

            self._when_heard(tasks, wake)
            if self.foreign:
                self.foreign.stirred()
            strand.awaiting = tasks
        try:
            await heard.wait()
        except BaseException:
            if self.checker:
                self.checker.abandoned(tasks, self.sites.caller(1))
            raise
        finally:
            strand.awaiting = ()
        with self.lock:
            if self.foreign:  # our own loop records every await itself
                why = Wake("device", after, start, self.clock.now)
                self.record("await", "await", self.sites.caller(1), start, why)
            self.hear(tasks)

    def _when_heard(self, tasks: Sequence[Task], action: Action) -> None:
        pending = [task for task in tasks if not task.done]

        def check() -> None:
            while pending:
                if not (task := pending.pop()).done:
                    return task.when_done(check)
            wake_ns = self.chance.latency(self.chip.wake_ns) if self.chance else self.chip.wake_ns
            heard_ns = max((task.end_ns + wake_ns for task in tasks), default=0)
            return self.clock.at(max(heard_ns, self.clock.now), action)

        check()

    def waking(self, wake: Wake, action: Callable[..., object], *args: object) -> None:
        """Run `action`, and give `wake` as the cause of whatever it makes ready on the loop."""
        outer, self.wake = self.wake, wake
        if self.foreign:
            self.foreign.stirred()
        try:
            action(*args)
        finally:
            self.wake = outer

    def record(self, name: str, kind: str, site: int, start: int, wake: Wake | None = None) -> None:
        """Add a span that ends now to the running strand's lane."""
        recorder = self.recorder
        if not recorder.on:
            return
        strand = self.running_strand()
        fields = (recorder.next_id(), name, kind, strand.lane, start, self.clock.now, site)
        strand.last_span = fields[:1]
        if wake is None:
            recorder.spans.append(Span(*fields))
        else:
            why = (wake.queued_ns, wake.ready_ns, wake.cause, wake.after)
            recorder.spans.append(Span(*fields, None, *why, turns=wake.turns))
        recorder.keep_flat()
