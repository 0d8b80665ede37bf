"""The host: each call costs it time, and it can block on the device or await it."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from ..device.chip import Chip
from ..device.errors import NpuError
from .cancellation import Canceller
from .chance import Chance
from .check import advice
from .clock import Action, Clock
from .deadlock import deadlock
from .heap import Heap
from .sites import UNKNOWN, Sites
from .stats import Tally
from .task import Task
from .trace.model import Lane, Span
from .trace.recorder import Recorder

if TYPE_CHECKING:
    from .check.checker import Checker
    from .loop import VirtualLoop
    from .worker import Worker


class Wake(Struct, frozen=True, gc=False):
    """Why something on the host's loop became ready to run."""

    cause: str
    after: tuple[int, ...]
    queued_ns: int
    ready_ns: int


class Strand:
    """One line of execution on the host: an asyncio task, or the code outside any."""

    __slots__ = ("awaiting", "lane", "last_span", "name", "paused_ns", "resumption")

    def __init__(self, name: str, lane: int) -> None:
        self.name, self.lane = name, lane
        self.last_span: tuple[int, ...] = ()
        self.resumption: tuple[int, ...] = ()
        """`last_span` as it was when the strand last resumed."""
        self.paused_ns: int | None = None
        self.awaiting: Sequence[Task] = ()


class Host:
    def __init__(
        self, chip: Chip, devices: int, seed: int, values: bool, recorder: Recorder
    ) -> None:
        self.chip, self.values, self.recorder = chip, values, recorder
        self.chance = Chance(seed) if seed else None
        self.clock = Clock(self.chance.tie if self.chance else None)
        self.sites, self.tally = Sites(), Tally()
        self.checker: Checker | None = None
        self.canceller: Canceller | None = None
        self.loop: VirtualLoop | None = None
        """While it runs."""
        self.workers: list[Worker] = []
        self.data_buffers: dict[int, int] = {}
        """The sites of those that have not been destroyed."""
        self.in_task: Task | None = None
        """The task whose Python function is being called."""
        self.heap = Heap(chip, devices, self.clock, recorder, self.tally)
        self.strand = self.new_strand("host")
        self.wake: Wake | None = None
        """The cause of whatever is being made ready, when that is not the running strand."""
        self.refusal: str | None = None
        """Why no call can be made now."""
        self.finished = False
        self.site = UNKNOWN
        """Where the latest call was made."""
        self.call_id = 0

    def new_strand(self, name: str) -> Strand:
        return Strand(name, self.recorder.lane(Lane(name, "host")))

    def drain(self) -> None:
        """Let the devices finish, without the host hearing of it."""
        for worker in self.workers:
            while worker.pending and self.clock.step():
                pass

    def admit(self, name: str) -> None:
        if self.refusal:
            raise NpuError(f"{name}: {self.refusal}")

    def call(self, name: str, ns: int, own_frames: int = 1) -> None:
        """Spend `ns` of host time in an API call, while the devices run on.

        At least `own_frames` of the callers are ours, which shortens the search for the user's.
        """
        if self.refusal:
            self.admit(name)
        if self.heap.notes:
            self.heap.read_notes()
        clock, recorder, strand = self.clock, self.recorder, self.strand
        site, start = self.sites.caller(2 + own_frames), clock.now
        clock.advance(end := start + ns)
        self.site = site
        self.call_id = call = recorder.next_id()
        if recorder.on:
            strand.last_span = (call,)
            recorder.spans.append(Span(call, name, "host", strand.lane, start, end, site))

    def block(self, name: str, tasks: Sequence[Task]) -> None:
        """Hold the host, loop and all, until it hears that `tasks` are done."""
        heard: list[bool] = []
        self._when_heard(tasks, lambda: heard.append(True))
        self.stall(name, heard.__len__, "device", tasks)
        self.hear(tasks)

    def hear(self, tasks: Sequence[Task]) -> None:
        """From here on, the host comes after `tasks`."""
        if self.checker:
            self.checker.heard(tasks)

    def stall(self, name: str, over: Action, cause: str, tasks: Iterable[Task]) -> None:
        clock, site, start = self.clock, self.site, self.clock.now
        while not over():
            if not clock.step():
                raise deadlock(self, blocked_in=name)
        advice.blocked(self, name, site, start)
        if clock.now > start:
            after = tuple([task.id for task in tasks])
            self.record(name, "blocked", site, start, Wake(cause, after, start, clock.now))

    async def wait(self, name: str, tasks: Sequence[Task]) -> None:
        """Let other host tasks run until the host hears that `tasks` are done."""
        future, start, strand = self._future(name), self.clock.now, self.strand

        def wake() -> None:
            if not future.done():
                after = tuple([task.id for task in tasks])
                self.waking(Wake("device", after, start, self.clock.now), future.set_result, None)

        self._when_heard(tasks, wake)
        strand.awaiting = tasks
        try:
            await future
        except asyncio.CancelledError:
            if self.checker:
                self.checker.abandoned(tasks, self.sites.caller(1))
            raise
        finally:
            strand.awaiting = ()
        self.hear(tasks)

    def _future(self, name: str) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        if getattr(loop, "host", None) is not self:
            raise NpuError(f"{name}: expected the loop of sim.run, found {type(loop).__name__}")
        return loop.create_future()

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
        try:
            action(*args)
        finally:
            self.wake = outer

    def record(self, name: str, kind: str, site: int, start: int, wake: Wake | None = None) -> None:
        """Add a span that ends now to the running strand's lane."""
        recorder, strand = self.recorder, self.strand
        if not recorder.on:
            return
        fields = (recorder.next_id(), name, kind, strand.lane, start, self.clock.now, site)
        strand.last_span = fields[:1]
        if wake is None:
            recorder.spans.append(Span(*fields))
        else:
            why = (wake.queued_ns, wake.ready_ns, wake.cause, wake.after)
            recorder.spans.append(Span(*fields, None, *why))
