"""A core's pipes and flags. The kernel's code issues; a pipe runs once nothing holds it."""

import functools
from collections import Counter, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from ...device.cores import PIPES, Step, Traffic
from ...device.errors import ArgumentError, whole_number
from ...device.memory import Buffer, View
from ...scheduler.core.vector_clock import Actor, Known, merged

if TYPE_CHECKING:
    from .run import Run

_CUBE_PAIRS = ("m mte1", "m mte2", "m fix", "mte1 mte2", "mte1 mte3", "mte1 fix", "mte2 mte3")
UNIT_PIPES = {
    "vector": ("s", "v", "mte2", "mte3"),
    "cube": ("s", "m", "mte1", "mte2", "mte3", "fix"),
}
_PAIRS: dict[str, set[tuple[str, ...]]] = {
    "vector": {(a, b) for a in UNIT_PIPES["vector"] for b in UNIT_PIPES["vector"] if a != b},
    "cube": {
        tuple(pair.split()[::way])
        for pair in (*_CUBE_PAIRS, "fix mte2", "fix mte3")
        for way in (1, -1)
    },
}


class Mark(Struct, frozen=True, gc=False):
    """A point that others can come after: in order, and in time."""

    steps: tuple[Step, ...]
    known: Known = {}
    slot: int = 0
    latest: int = 0
    """What its pipe knew of the others, and that pipe's own latest instruction."""
    site: int = 0


class Instruction(Struct):
    name: str
    ns: float
    reads: tuple[View, ...] = ()
    writes: tuple[View, ...] = ()
    run: Callable[[], object] | None = None
    traffic: Traffic | None = None
    atomic: str | None = None
    in_order: bool = False
    """Whether it comes after the earlier work of its own pipe, with no barrier."""


class Pipe:
    def __init__(self, name: str, slot: int, label: str) -> None:
        self.name, self.actor = name, Actor(slot, name, label, None)
        self.steps: list[Step] = []
        self.last: tuple[Step, ...] = ()
        self.needs: tuple[Step, ...] = ()
        """What the next step must wait for."""
        self.backlog: deque[Callable[[], bool]] = deque()
        """What was issued behind a wait that has not passed. Each says whether it could run."""
        self.buffers: set[Buffer] = set()
        self.held_buffers = Counter[Buffer]()
        """Those that it has touched, and those that its backlog will."""
        self.held_by: tuple[Flag, int] | None = None

    def mark(self, site: int = 0) -> Mark:
        actor = self.actor
        return Mark(self.last + self.needs, actor.known, actor.slot, actor.latest, site)

    def hear(self, issued: Known) -> None:
        """Come after what the scalar unit knew when it issued."""
        if issued is not (actor := self.actor).from_host:
            actor.from_host, actor.known = issued, merged(actor.known, issued)

    def follow(self, mark: Mark) -> None:
        self.actor.known = known = merged(self.actor.known, mark.known)
        if known.get(mark.slot, 0) < mark.latest:
            known[mark.slot] = mark.latest
        self.needs = tuple(dict.fromkeys(self.needs + mark.steps)) if self.needs else mark.steps

    def perform(self, step: Step) -> None:
        step.after, self.needs, self.last = self.needs, (), (step,)
        self.steps.append(step)

    def hold(self, action: Callable[..., bool], *args: Any) -> None:
        self.backlog.append(functools.partial(action, *args))


class Flag(Struct, eq=False):
    source: Pipe
    target: Pipe
    id: int | str
    """A number, or the name of a queue's buffer."""
    mark: Mark | None = None
    """Where it was set, while it is."""

    def __str__(self) -> str:
        return str((self.source.name, self.target.name, self.id))


class Pipes:
    def __init__(self, run: "Run", unit: str, number: int, label: str) -> None:
        self._run, self.unit, self.label = run, unit, label
        self.all = {
            name: Pipe(name, 1 + number * len(PIPES) + PIPES.index(name), label)
            for name in UNIT_PIPES[unit]
        }
        self._scalar = self.all["s"]
        self._flags: dict[tuple[str, str, int], Flag] = {}
        self._issue_ns, self._each_ns = 0.0, run.chip.issue_cycles * 1000 / run.chip.clock_mhz

    def pipe(self, name: str) -> Pipe:
        if not isinstance(name, str) or name not in self.all:
            pipes = ", ".join(self.all)
            raise ArgumentError(f"a {self.unit} core has the pipes {pipes}, not {name!r}")
        return self.all[name]

    def issue(self, name: str, instruction: Instruction, site: int) -> None:
        pipe, scalar = self.all[name], self._scalar
        self._issue_ns += self._each_ns
        issuer, id = scalar.last[0] if scalar.last else None, next(self._run.ids)
        step = Step(
            instruction.name, site, instruction.ns, (), issuer, self._issue_ns, instruction.traffic
        )
        if pipe.backlog:
            pipe.held_buffers.update(_buffers(instruction))
            pipe.hold(self._execute_held, pipe, instruction, step, id, scalar.actor.known)
        else:
            self._execute(pipe, instruction, step, id, scalar.actor.known)

    def _execute(
        self, pipe: Pipe, instruction: Instruction, step: Step, id: int, issued: Known
    ) -> None:
        pipe.hear(issued)
        for view in instruction.reads + instruction.writes:
            pipe.buffers.add(view.buffer)
        if checks := self._run.checks:
            checks.access(pipe, instruction, id, step.site)
        if instruction.run and self._run.values:
            instruction.run()
        pipe.perform(step)

    def _execute_held(self, pipe: Pipe, instruction: Instruction, *issue: Any) -> bool:
        pipe.held_buffers.subtract(_buffers(instruction))
        self._execute(pipe, instruction, *issue)
        return True

    def scalar(self, instruction: Instruction) -> None:
        """As the vendor's compiler does, order it with whatever else touches its tensor."""
        scalar = self._scalar
        for view in instruction.reads + instruction.writes:
            self.require_progress([p for p in self.all.values() if p.held_buffers[view.buffer]])
            for pipe in self.all.values():
                if pipe is not scalar and view.buffer in pipe.buffers:
                    scalar.follow(pipe.mark())
        self.issue("s", instruction, self._run.site())
        scalar.actor.known = scalar.actor.known | {scalar.actor.slot: scalar.actor.latest}
        self._issue_ns = 0

    def flag(self, source: str, target: str, id: int) -> Flag:
        if (source, target) not in _PAIRS[self.unit]:
            raise ArgumentError(f"a {self.unit} core has no flag from {source!r} to {target!r}")
        id = whole_number(id, "flag id", 0, self._run.chip.flag_ids - 1)
        flag = Flag(self.all[source], self.all[target], id)
        return self._flags.setdefault((source, target, id), flag)

    def set_flag(self, flag: Flag, site: int) -> None:
        if flag.source.backlog:
            flag.source.hold(self._raise, flag, site, self._scalar.actor.known)
        else:
            self._raise(flag, site, self._scalar.actor.known)

    def _raise(self, flag: Flag, site: int, issued: Known) -> bool:
        source, target = flag.source, flag.target
        if flag.mark:
            self._run.fault(
                "flag", f"{self.label}: flag {flag} is set twice with no wait between",
                [("set", flag.mark.site), ("set", site)], "wait for it once for each set",
            )  # fmt: skip
        source.hear(issued)
        flag.mark = source.mark(site)
        if target.held_by:
            target.held_by = None
            while target.backlog and target.backlog[0]():
                target.backlog.popleft()
        return True

    def wait_flag(self, flag: Flag) -> None:
        pipe = flag.target
        if flag.mark and not pipe.backlog:
            self._clear(flag, 0)  # only a wait that is held needs its line
        else:
            self._send(pipe, self._clear, flag, self._run.site())
        if pipe is self._scalar:
            self.require_progress([pipe])
            self._stall()

    def _clear(self, flag: Flag, site: int) -> bool:
        if not (mark := flag.mark):
            flag.target.held_by = flag, site
            return False
        flag.mark = None
        flag.target.follow(mark)
        return True

    def barrier(self, name: str) -> None:
        if name == "all":
            self.resume_after(self.drained())
        elif name == "s":
            raise ArgumentError("the scalar pipe is always in order, and takes no barrier")
        else:
            pipe = self.pipe(name)
            self.when_reached(name, pipe.follow)

    def when_reached(self, name: str, then: Callable[[Mark], object]) -> None:
        pipe, site, issued = self.pipe(name), self._run.site(), self._scalar.actor.known

        def reach() -> bool:
            pipe.hear(issued)
            then(pipe.mark(site))
            return True

        self._send(pipe, reach)

    def drained(self) -> list[Mark]:
        self.require_progress(list(self.all.values()))
        return [pipe.mark() for pipe in self.all.values()]

    def resume_after(self, marks: list[Mark]) -> None:
        """Issue nothing more until these points have been passed."""
        for mark in marks:
            self._scalar.follow(mark)
        self._stall()

    def finish(self) -> list[Mark]:
        marks = self.drained()
        for flag in self._flags.values():  # a queue waits for its own at the end
            if mark := flag.mark:
                self._run.fault(
                    "flag", f"{self.label}: flag {flag} is still set when the kernel ends, "
                    "and would let a wait of the next kernel pass too early",
                    [("set", mark.site)], "wait for it after the loop",
                )  # fmt: skip
        return marks

    def require_progress(self, pipes: list[Pipe]) -> None:
        if held := [(pipe, *pipe.held_by) for pipe in pipes if pipe.backlog and pipe.held_by]:
            waits = "; ".join(f"{pipe.name} waits for flag {flag}" for pipe, flag, _ in held)
            self._run.stop(
                "flag", f"deadlock on {self.label}: {waits}, and no set can come first",
                [("wait", site) for *_, site in held],
                "set each loop-carried flag once before the loop, and wait for it once after",
            )  # fmt: skip

    def moment(self) -> Step:
        """A step of no length on the scalar pipe, whose time is known once the kernel has run."""
        self._stall()
        self._scalar.steps[-1].site = self._run.site()
        return self._scalar.steps[-1]

    def _stall(self) -> None:
        scalar = self._scalar
        scalar.perform(Step("wait", 0, 0, (), next(iter(scalar.last), None), self._issue_ns))
        self._issue_ns = 0

    def _send(self, pipe: Pipe, action: Callable[..., bool], *args: Any) -> None:
        if pipe.backlog or not action(*args):
            pipe.hold(action, *args)


def _buffers(instruction: Instruction) -> list[Buffer]:
    return [view.buffer for view in instruction.reads + instruction.writes]
