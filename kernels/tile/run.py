"""One execution of a kernel: its blocks, the waits between them, and their faults."""

import functools
import inspect
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, Literal, NoReturn

from ...device.cores import Step
from ...device.errors import ArgumentError, NpuError, whole_number
from ...device.memory import View
from ...scheduler.api.device import Device
from ...scheduler.check.findings import Finding
from ...scheduler.core.clock import suspend
from ...scheduler.core.task import Task
from ...scheduler.debug.dumps.config import KERNEL_DATA
from .checks import Checks
from .copies import copier_of
from .core import Core
from .pipes import Mark

Unit = Literal["vector", "cube", "mix"]
_Parties = Sequence[tuple[str, int]]


class _Stopped(BaseException):
    """A fault after which the kernel cannot go on. It has been reported."""


class Run:
    """Blocks take turns, each running until it waits for another."""

    def __init__(
        self, device: Device, task: Task, unit: Unit, blocks: int, dry: bool = False
    ) -> None:
        """A `dry` run only issues instructions: it has no values and no checks."""
        host = self._host = device._host
        self.device, self.chip, self.values, self.sites = (
            device,
            host.chip,
            host.values and not dry,
            host.sites.table,
        )
        self.ids = itertools.count(1)
        """Rising in the order that instructions are issued."""
        self.site = functools.partial(host.sites.caller, 2)
        """The kernel's line, for any function of ours to ask."""
        self.copier = copier_of(self.chip)
        self.checks = Checks(self) if host.checker and not dry else None
        dump = task.watch.dump if task.watch else None
        self.kernel_data = () if dry else dump.kernel_data if dump else KERNEL_DATA
        self.read, self.written = set[View](), set[View]()
        """Only if a dump watches."""
        self.is_watched = dump is not None
        self.running: Core | None = None
        self._task, self._mixed = task, unit == "mix"
        pair = self.chip.vector_cores // self.chip.cube_cores
        counts = {"cube": blocks, "vector": pair * blocks} if self._mixed else {unit: blocks}
        places = [(kind, index, n) for kind, n in counts.items() for index in range(n)]
        self.cores = [Core(self, *place, number) for number, place in enumerate(places)]
        self._widths = {"cube": self.chip.cube_cores, "vector": self.chip.vector_cores}
        self._pair, self._found = max(pair, 1), dict[tuple[str, int, int], Finding]()
        self._arrived = defaultdict[int, dict[Core, list[Mark]]](dict)
        self._released: dict[Core, list[Mark]] = {}
        self._signals = defaultdict[tuple[Core, Core, int], deque[Mark]](deque)
        self._waits: dict[Core, tuple[str, int]] = {}
        self._progress, self.stopped = 0, ""

    def execute(
        self, function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        """A block that has no core of its own starts when the one before it there has ended."""
        ready, active = deque(self.cores), dict[Core, Coroutine[Any, Any, None]]()
        ends: dict[tuple[str, int], list[Mark]] = {}
        try:
            while ready or active:
                before = self._progress
                while ready and (
                    self.place(ready[0]) in ends or ready[0].index < self._widths[ready[0].unit]
                ):
                    core = ready.popleft()
                    marks = ends.pop(self.place(core), [])
                    core._pipes.resume_after([Mark(mark.steps) for mark in marks])
                    active[core] = self._body(function, core, args, options)
                for core, body in list(active.items()):
                    try:
                        self.running = core
                        body.send(None)
                    except StopIteration:
                        ends[self.place(core)] = core._pipes.finish()
                        core._memories.release()
                        del active[core]
                        self._progress += 1
                        if self.checks:
                            self.checks.forget(core._pipes.label)
                if self._progress == before:
                    self._deadlock(len(ready))
            for (core, _, id), unheard in self._signals.items():
                if unheard:
                    what = f"{core._pipes.label}: signal {id} is never waited for"
                    self.fault("flag", what, [("signal", unheard[0].site)], "wait for each signal")
        except _Stopped:
            pass
        finally:
            for body in active.values():
                body.close()

    async def _body(
        self, function: Callable[..., Any], core: Core, args: Any, options: Any
    ) -> None:
        if inspect.isawaitable(result := function(core, *args, **options)):
            await result

    def place(self, core: Core) -> tuple[str, int]:
        return core.unit, core.index % self._widths[core.unit]

    async def meet(self, core: Core, count: int | None) -> None:
        expected = len(self.cores) if count is None else whole_number(count, "sync_all count", 1)
        arrived = self._arrived[expected]
        arrived[core] = core._pipes.drained()
        self._progress += 1
        if len(arrived) == expected:
            core._pipes.resume_after([mark for marks in arrived.values() for mark in marks])
            passed = core._pipes.all["s"].mark()
            self._released |= {each: [passed] for each in self._arrived.pop(expected)}
        why = f"the barrier expects {expected} blocks, and this launch has {len(self.cores)}"
        await self._until(core, lambda: core in self._released, why)
        core._pipes.resume_after(self._released.pop(core))
        core.scalar_work(self.chip.barrier_ns * self.chip.clock_mhz / 1000)

    def signal(self, core: Core, pipe: str, id: int) -> None:
        if pipe == "s":
            raise ArgumentError("a signal follows the work of a pipe other than the scalar one")
        for partner in self._partners(core):
            core._pipes.when_reached(pipe, self._signals[core, partner, id].append)
        self._progress += 1

    async def wait_signal(self, core: Core, id: int) -> None:
        queues = [self._signals[partner, core, id] for partner in self._partners(core)]
        await self._until(core, lambda: all(queues), f"signal {id} never comes")
        core._pipes.resume_after([queue.popleft() for queue in queues])
        core.scalar_work(self.chip.barrier_ns * self.chip.clock_mhz / 1000)

    def _partners(self, core: Core) -> list[Core]:
        if not self._mixed:
            raise ArgumentError('signals pass between the cores of a kernel with unit="mix"')
        if core.unit == "vector":
            return [self.cores[core.index // self._pair]]
        return self.cores[core.count + core.index * self._pair :][: self._pair]

    async def _until(self, core: Core, over: Callable[[], bool], why: str) -> None:
        self._waits[core] = why, self._host.sites.caller(1)
        while not over():
            await suspend(0)
        del self._waits[core]
        self._progress += 1

    def _deadlock(self, unstarted: int) -> None:
        why, _ = next(
            iter(self._waits.values()), ("a block awaits something other than its core", 0)
        )
        late = f", of which {unstarted} have no core until others end" * bool(unstarted)
        sites = list(dict.fromkeys(site for _, site in self._waits.values())) or [self._task.site]
        self.stop(
            "flag", f"deadlock: {len(self._waits)} blocks wait for other cores; {why}{late}",
            [("wait", site) for site in sites],
            "have every block reach each wait, with no more blocks than cores",
        )  # fmt: skip

    def repeats(self, kind: str, first: int, second: int, step: int) -> bool:
        if found := self._found.get((kind, first, second)):
            found._again(step)
        return found is not None

    def fault(self, kind: str, headline: str, parties: _Parties, fix: str) -> None:
        if self._host.checker and kind not in self._task.allowed:
            named = [(role, self._task.name, self.sites[site]) for role, site in parties]
            found = self._host.checker.findings.add(kind, headline, named, fix)
            self._found[kind, parties[0][1], parties[-1][1]] = found

    def stop(self, kind: str, headline: str, parties: _Parties, fix: str) -> NoReturn:
        if not self._host.checker or kind in self._task.allowed:
            raise NpuError(f"{headline}, at {self.sites[parties[0][1]].brief}; {fix}")
        self.fault(kind, headline, parties, fix)
        self.stopped = f"{kind}: {headline}"
        raise _Stopped

    def tracks(self) -> Iterator[tuple[tuple[str, int], str, list[Step]]]:
        for core in self.cores:
            for pipe in core._pipes.all.values():
                yield self.place(core), pipe.name, pipe.steps
