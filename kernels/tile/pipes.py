"""The pipes of a core, and the flags between them.

The kernel's code plays the scalar unit, which issues instructions to the pipes. A pipe executes
an instruction at once, unless it is blocked on a flag that has not been set yet.
"""

import functools
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from ...device.cores import PIPES, Step, Traffic
from ...device.errors import ArgumentError, whole_number
from ...device.memory import Buffer, View
from ...scheduler.core.vector_clock import Actor, VectorClock, join
from .context import RunContext

_UNIT_PIPES = {
    "vector": ("s", "v", "mte2", "mte3"),
    "cube": ("s", "m", "mte1", "mte2", "mte3", "fix"),
}
_CUBE_PAIRS = (
    ("m", "mte1"), ("m", "mte2"), ("m", "fix"),
    ("mte1", "mte2"), ("mte1", "mte3"), ("mte1", "fix"),
    ("mte2", "mte3"), ("fix", "mte2"), ("fix", "mte3"),
)  # fmt: skip
# For each kind of core, the (source, target) pairs of pipes that have flags.
_FLAG_PAIRS = {
    "vector": {(a, b) for a in _UNIT_PIPES["vector"] for b in _UNIT_PIPES["vector"] if a != b},
    "cube": {*_CUBE_PAIRS, *((b, a) for a, b in _CUBE_PAIRS)},
}
_MANY_STEPS = 8
"""From this many steps to wait for, a pipe drops the repeats among them."""


class SyncPoint(Struct, frozen=True, gc=False):
    """A point in the work of one pipe, which other pipes can wait for."""

    steps: tuple[Step, ...]
    """For timing: the steps that must end before the point is reached."""
    known: VectorClock = {}
    """For race checks: the pipe's vector clock, which says what it follows on the other pipes."""
    slot: int = 0
    latest: int = 0
    """The id of the latest instruction of the pipe itself, whose place in a clock is `slot`."""
    site: int = 0


class Instruction(Struct, gc=False):
    """A piece of work for a pipe: how long it takes, what it touches, and what it computes."""

    name: str
    ns: float
    reads: tuple[View, ...] = ()
    writes: tuple[View, ...] = ()
    compute: Callable[[], object] | None = None
    traffic: Traffic | None = None
    atomic: str | None = None
    in_order: bool = False
    """Whether the instruction follows the earlier work of its own pipe, even with no barrier."""


class Pipe:
    """One pipe of one block: its vector clock, and the steps that it has executed."""

    def __init__(self, name: str, slot: int, label: str) -> None:
        self.name = name
        self.actor = Actor(slot, name, label, None)
        self.steps: list[Step] = []
        self.last: tuple[Step, ...] = ()
        """The latest step, if there is one."""
        self.waits_for: tuple[Step, ...] = ()
        """The steps that the next step must wait for."""
        self.blocked_on: tuple[Flag, int] | None = None
        """The unset flag that the pipe waits for, and the site of that wait."""
        self.backlog: deque[Callable[[], bool]] = deque()
        """A blocked wait, and all that was issued behind it. Each returns whether it could run."""
        self.used_buffers: set[Buffer] = set()
        self.backlog_buffers = Counter[Buffer]()
        """The buffers that the backlog will use, and how many times."""

    def sync_point(self, site: int = 0) -> SyncPoint:
        """The point after all that the pipe has executed or waited for so far."""
        actor = self.actor
        return SyncPoint(
            self.last + self.waits_for, actor.vector_clock, actor.index, actor.latest_id, site
        )

    def follow_issuer(self, issuer_clock: VectorClock) -> None:
        """Join the vector clock that the scalar unit had when it issued the next piece of work."""
        actor = self.actor
        if issuer_clock is not actor.host_clock:
            actor.host_clock = issuer_clock
            actor.vector_clock = join(actor.vector_clock, issuer_clock)

    def follow(self, point: SyncPoint) -> None:
        """Put the pipe's later work after `point`, both in order and in time."""
        actor = self.actor
        known = join(actor.vector_clock, point.known)
        if known.get(point.slot, 0) < point.latest:
            known[point.slot] = point.latest
        actor.vector_clock = known
        steps = self.waits_for + point.steps
        self.waits_for = steps if len(steps) < _MANY_STEPS else tuple(dict.fromkeys(steps))

    def add_step(self, step: Step) -> None:
        step.after = self.waits_for
        self.waits_for = ()
        self.last = (step,)
        self.steps.append(step)

    def defer(self, action: Callable[..., bool], *args: Any) -> None:
        self.backlog.append(functools.partial(action, *args))


AccessCheck = Callable[[Pipe, Instruction, int, int], None]
"""Checks an instruction as a pipe executes it. The two numbers are its id and its site."""


class Flag(Struct, eq=False):
    """One bit, which the `source` pipe sets and the `target` pipe waits for and clears."""

    source: Pipe
    target: Pipe
    id: int | str
    """A number, or the name of a queue's buffer."""
    set_at: SyncPoint | None = None
    """Where the flag was set. None while it is clear."""

    def __str__(self) -> str:
        return str((self.source.name, self.target.name, self.id))


class Pipes:
    """All the pipes and flags of one block."""

    def __init__(
        self, context: RunContext, check: AccessCheck | None, unit: str, number: int, label: str
    ) -> None:
        """`number` is unique among a run's blocks, and gives each pipe its own clock slot."""
        self._context = context
        self._check = check
        self._unit = unit
        self.label = label
        self.by_name = {
            name: Pipe(name, 1 + number * len(PIPES) + PIPES.index(name), label)
            for name in _UNIT_PIPES[unit]
        }
        self._scalar = self.by_name["s"]
        self._flags: dict[tuple[str, str, int], Flag] = {}
        self._ns_per_issue = context.chip.issue_cycles * 1000 / context.chip.clock_mhz
        self._issue_ns = 0.0
        """How long the scalar unit has spent on issuing since its own last step."""

    def pipe(self, name: str) -> Pipe:
        """The pipe with a name that the user gave."""
        if not isinstance(name, str) or name not in self.by_name:
            pipes = ", ".join(self.by_name)
            raise ArgumentError(f"a {self._unit} core has the pipes {pipes}, not {name!r}")
        return self.by_name[name]

    def issue(self, name: str, instruction: Instruction, site: int) -> None:
        """Send an instruction to the pipe `name`."""
        pipe = self.by_name[name]
        scalar = self._scalar
        self._issue_ns += self._ns_per_issue
        issuer = scalar.last[0] if scalar.last else None
        id = next(self._context.ids)
        step = Step(
            instruction.name, site, instruction.ns, (), issuer, self._issue_ns, instruction.traffic
        )
        if pipe.backlog:
            pipe.backlog_buffers.update(_buffers(instruction))
            pipe.defer(
                self._execute_deferred, pipe, instruction, step, id, scalar.actor.vector_clock
            )
        else:
            self._execute(pipe, instruction, step, id, scalar.actor.vector_clock)

    def _execute(
        self, pipe: Pipe, instruction: Instruction, step: Step, id: int, issuer_clock: VectorClock
    ) -> None:
        if issuer_clock is not pipe.actor.host_clock:  # which is rare, and this path is hot
            pipe.follow_issuer(issuer_clock)
        for view in instruction.reads + instruction.writes:
            pipe.used_buffers.add(view.buffer)
        context = self._context
        known = context.known_values
        if (check := self._check) and not (known and known.has_guessed):
            check(pipe, instruction, id, step.site)
        if instruction.compute and context.values:
            instruction.compute()
        elif instruction.compute and known:
            reads = instruction.reads + (instruction.writes if instruction.atomic else ())
            known.execute(reads, instruction.writes, instruction.compute)
        step.after = pipe.waits_for  # This is `add_step`, inlined because the path is hot.
        pipe.waits_for = ()
        pipe.last = (step,)
        pipe.steps.append(step)

    def _execute_deferred(self, pipe: Pipe, instruction: Instruction, *rest: Any) -> bool:
        pipe.backlog_buffers.subtract(_buffers(instruction))
        self._execute(pipe, instruction, *rest)
        return True

    def issue_scalar(self, instruction: Instruction) -> None:
        """Run an instruction on the scalar pipe.

        As the vendor's compiler does, order it with every pipe that touches its tensor.
        """
        scalar = self._scalar
        pipes = self.by_name.values()
        for view in instruction.reads + instruction.writes:
            self._stop_if_blocked([pipe for pipe in pipes if pipe.backlog_buffers[view.buffer]])
            for pipe in pipes:
                if pipe is not scalar and view.buffer in pipe.used_buffers:
                    scalar.follow(pipe.sync_point())
        self.issue("s", instruction, self._context.site())
        scalar.actor.vector_clock = scalar.actor.vector_clock | {
            scalar.actor.index: scalar.actor.latest_id
        }
        self._issue_ns = 0

    def flag(self, source: str, target: str, id: int) -> Flag:
        """The flag with the pipes and the id that the user gave."""
        if (source, target) not in _FLAG_PAIRS[self._unit]:
            raise ArgumentError(f"a {self._unit} core has no flag from {source!r} to {target!r}")
        id = whole_number(id, "flag id", 0, self._context.chip.flag_ids - 1)
        flag = Flag(self.by_name[source], self.by_name[target], id)
        return self._flags.setdefault((source, target, id), flag)

    def set_flag(self, flag: Flag, site: int) -> None:
        source, issuer_clock = flag.source, self._scalar.actor.vector_clock
        actor = source.actor
        if source.backlog:
            source.defer(self._execute_set, flag, site, issuer_clock)
        elif flag.set_at or flag.target.blocked_on or issuer_clock is not actor.host_clock:
            self._execute_set(flag, site, issuer_clock)
        else:  # This is the usual case of `_execute_set`, inlined because the path is hot.
            steps = source.last + source.waits_for
            flag.set_at = SyncPoint(steps, actor.vector_clock, actor.index, actor.latest_id, site)

    def _execute_set(self, flag: Flag, site: int, issuer_clock: VectorClock) -> bool:
        """Set a flag, and let its target pipe run as much of its backlog as it can."""
        source, target = flag.source, flag.target
        if flag.set_at:
            self._context.fault(
                "flag",
                f"{self.label}: flag {flag} is set twice with no wait between",
                [("set", flag.set_at.site), ("set", site)],
                "wait for it once for each set",
            )
        source.follow_issuer(issuer_clock)
        flag.set_at = source.sync_point(site)
        if target.blocked_on:
            target.blocked_on = None
            while target.backlog and target.backlog[0]():
                target.backlog.popleft()
        return True

    def wait_flag(self, flag: Flag) -> None:
        pipe = flag.target
        if (point := flag.set_at) and not pipe.backlog:
            flag.set_at = None
            pipe.follow(point)
        else:
            self._run_or_defer(pipe, self._execute_wait, flag, self._context.site())
        if pipe is self._scalar:
            self._stop_if_blocked([pipe])
            self._stall()

    def _execute_wait(self, flag: Flag, site: int) -> bool:
        """Clear a set flag and return True, or else block its target pipe."""
        if not (point := flag.set_at):
            flag.target.blocked_on = flag, site
            return False
        flag.set_at = None
        flag.target.follow(point)
        return True

    def barrier(self, name: str) -> None:
        if name == "all":
            self.resume_after(self.drain())
        elif name == "s":
            raise ArgumentError("the scalar pipe is always in order, and takes no barrier")
        else:
            pipe = self.pipe(name)
            self.when_reached(name, pipe.follow)

    def when_reached(self, name: str, then: Callable[[SyncPoint], object]) -> None:
        """Call `then` when the pipe `name` has executed all that was issued to it so far."""
        pipe = self.pipe(name)
        site = self._context.site()
        issuer_clock = self._scalar.actor.vector_clock

        def reach() -> bool:
            pipe.follow_issuer(issuer_clock)
            then(pipe.sync_point(site))
            return True

        self._run_or_defer(pipe, reach)

    def drain(self) -> list[SyncPoint]:
        """The point at which each pipe has finished its work. A blocked pipe is a deadlock."""
        self._stop_if_blocked(list(self.by_name.values()))
        return [pipe.sync_point() for pipe in self.by_name.values()]

    def wait_for(self, name: str) -> None:
        """Make the scalar unit issue nothing more until the pipe `name` has finished its work."""
        self.stop_if_blocked(name)
        self.resume_after([self.by_name[name].sync_point()])

    def stop_if_blocked(self, name: str) -> None:
        """Report a deadlock, unless the pipe `name` has executed all that was issued to it."""
        self._stop_if_blocked([self.by_name[name]])

    def resume_after(self, points: list[SyncPoint]) -> None:
        """Make the scalar unit issue nothing more until these points have been reached."""
        for point in points:
            self._scalar.follow(point)
        self._stall()

    def finish(self) -> list[SyncPoint]:
        """Drain the pipes at the end of the block, and report the flags that are still set."""
        points = self.drain()
        for flag in self._flags.values():  # a queue's flags are not here: it waits for them itself
            if flag.set_at:
                self._context.fault(
                    "flag",
                    f"{self.label}: flag {flag} is still set when the kernel ends, "
                    "and would let a wait of the next kernel pass too early",
                    [("set", flag.set_at.site)],
                    "wait for it after the loop",
                )
        return points

    def timestamp(self) -> Step:
        """Add a scalar step of no length. Its time is known once the kernel has been timed."""
        self._stall()
        step = self._scalar.steps[-1]
        step.site = self._context.site()
        return step

    def _stop_if_blocked(self, pipes: list[Pipe]) -> None:
        """The scalar unit is about to wait for `pipes`, so it cannot issue a set that they need."""
        blocked = [(pipe, *pipe.blocked_on) for pipe in pipes if pipe.backlog and pipe.blocked_on]
        if blocked:
            waits = "; ".join(f"{pipe.name} waits for flag {flag}" for pipe, flag, _ in blocked)
            self._context.stop(
                "flag",
                f"deadlock on {self.label}: {waits}, and no set can come first",
                [("wait", site) for *_, site in blocked],
                "set each loop-carried flag once before the loop, and wait for it once after",
            )

    def _stall(self) -> None:
        """Add a scalar step that only waits. Later instructions are issued after it."""
        scalar = self._scalar
        scalar.add_step(Step("wait", 0, 0, (), next(iter(scalar.last), None), self._issue_ns))
        self._issue_ns = 0

    def _run_or_defer(self, pipe: Pipe, action: Callable[..., bool], *args: Any) -> None:
        if pipe.backlog or not action(*args):
            pipe.defer(action, *args)


def _buffers(instruction: Instruction) -> list[Buffer]:
    return [view.buffer for view in instruction.reads + instruction.writes]
