"""A kernel's task: it runs the blocks when it starts, and then times what they issued."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from ...device.cores import Stage, schedule
from ...device.memory import Buffer, Partial, View
from ...scheduler.api.device import Device
from ...scheduler.api.handles import runtime_of
from ...scheduler.api.tensor import Tensor, view_of
from ...scheduler.check.known_values import forget
from ...scheduler.core.task import Body, Task
from ...scheduler.debug.dumps.dumps import Dumper
from ..recipes import to_text
from . import local
from .printing import printed_text
from .profile import Profile, Tracks, profile
from .run import Run, Unit

NOMINAL_NS = 10**6
"""The duration that a kernel's task has until it starts, when the true one is found. An injected
slow-down scales this number, and the true duration is then scaled by the same factor."""


class Launch:
    """A kernel that has been queued. `my_kernel[blocks](...)` returns one."""

    profile: Profile | None = None
    """The kernel's times. None until its task starts. Each replay of a graph sets it again."""


class _Outcome(NamedTuple):
    """What a run of a kernel gives its task."""

    profile: Profile
    memory_bytes: int
    stages: Callable[[], Iterable[Stage]] | None
    reads: tuple[View, ...]
    writes: tuple[View, ...]
    known: dict[Buffer, bool]
    """Whether each of its buffers held known values when it had ended."""

    def still_holds(self) -> bool:
        return all(buffer.known is known for buffer, known in self.known.items())


class Execution(Body):
    """The body of a kernel's task: runs the blocks when the task starts, and sets its duration."""

    runs_at_start = marks_known = True

    def __init__(
        self, function: Callable[..., Any], unit: Unit, device: Device, blocks: int, args: Any,
        options: Any,
    ) -> None:  # fmt: skip
        self._function = function
        self._unit = unit
        self._device = device
        self._blocks = blocks
        self._args = args
        self._options = options
        self.launch = Launch()
        self._look_at_stores: Callable[[Iterable[View]], None] | None = None
        self._repeatable: _Outcome | None = None
        """With no values, a graph's later replays take this, and do not run the function."""
        values = (*args, *options.values())
        self.tensors = tuple([view_of(each) for each in values if isinstance(each, Tensor)])
        self.inputs = self.outputs = self.tensors

    def recipe(self) -> dict[str, str]:
        """What an exception dump must record, so that `rerun` can launch the kernel again."""
        built_in = self._function.__module__ == f"{__package__.rpartition('.')[0]}.library"
        arguments = to_text(
            (self._args, self._options), lambda v: isinstance(v, Tensor), self.tensors
        )
        return {
            "arguments": arguments,
            "block_dim": str(self._blocks),
            "unit": self._unit,
            "built_in": "yes" if built_in else "",
        }

    def watch_stores(self, look: Callable[[Iterable[View]], None]) -> None:
        self._look_at_stores = look

    def prepare(self, task: Task) -> None:
        runtime, held = runtime_of(self._device), task.reads
        outcome = self._repeatable
        is_watched = task.error or task in runtime.slots[Dumper].watches
        if not outcome or is_watched or not outcome.still_holds():
            outcome = self._run(task)
        self.launch.profile = outcome.profile
        ns = outcome.profile.task_ns * task.cost.ns // NOMINAL_NS
        task.cost = replace(task.cost, ns=ns, memory_bytes=outcome.memory_bytes)
        task.stages, task.reads, task.writes = outcome.stages, outcome.reads, outcome.writes
        runtime.retain(task.reads + task.writes)
        runtime.release(held, runtime.clock.now)

    def _run(self, task: Task) -> _Outcome:
        runtime, held = runtime_of(self._device), task.reads
        run = Run(self._device, task, self._unit, self._blocks)
        context = run.context
        look_at_stores = self._look_at_stores if context.values else None
        context.is_watched |= look_at_stores is not None
        outer = runtime.refusal
        runtime.refusal = "a kernel must not call the runtime"
        try:
            if not task.error:  # an injected fault sets it, and then the kernel does not run
                with np.errstate(all="ignore"):
                    run.execute(self._function, self._args, self._options)
        except Exception as error:
            task.error = error
            context.stopped = repr(error)
        finally:
            runtime.refusal = outer
        tracks, traffic, lead_ns = timed(run)
        stages = functools.partial(_stages, tracks, lead_ns) if runtime.recorder.pipes else None
        has_output = self._report_debug_output(run, task, lead_ns)
        if look_at_stores:
            look_at_stores(view for view in context.written if view.buffer.address)
        # A kernel that stopped counts as writing all its tensors, so one fault gives one report.
        reads, writes = ((), held) if context.stopped or not run.checks else run.checks.footprint()
        if context.has_guessed:  # Nobody knows where the kernel would have written.
            writes = tuple([Partial(view.buffer, view.dtype, view.layout) for view in held])
        if context.has_guessed or context.stopped:
            forget(held)
        known = {view.buffer: view.buffer.known is True for view in (*held, *reads, *writes)}
        outcome = _Outcome(profile(tracks, lead_ns), traffic, stages, reads, writes, known)
        if task.replay and context.would_repeat and not (has_output or task.error):
            self._repeatable = outcome if outcome.still_holds() else None
        return outcome

    def _report_debug_output(self, run: Run, task: Task, lead_ns: int) -> bool:
        """Pass on what the kernel printed, its timestamps, and what a dump needs to know.

        Return whether there was any text or timestamp.
        """
        context = run.context
        watch = context.watch
        if text := printed_text(task.name, ((each.label, each.print_area) for each in run.blocks)):
            show = watch.print if watch else print
            show(text)
        task.marks = [
            (label, (*block.physical_core, "s", lead_ns + step.end, lead_ns + step.end, step.site))
            for block in run.blocks
            for label, step in block.print_area.timestamps
        ]
        if watch:
            watch.operands = tuple(
                [
                    [v for v in self.tensors if any(map(v.overlaps, used))]
                    for used in (context.read, context.written)
                ]
            )
            watch.fault = context.stopped
            if context.stopped and run.running and context.values:
                for each in run.running.memories.locals:
                    view = local.view_of(each)
                    watch.memories[f"{view.buffer.name} {each!r}"] = view.array().tobytes()
        return bool(text or task.marks)


def timed(run: Run) -> tuple[Tracks, int, int]:
    """Give every step of a run its start and end.

    Returns the tracks, the bytes that reached device memory, and the time before the first step.
    """
    chip = run.context.chip
    tracks = list(run.tracks())
    traffic = schedule(chip, [(place, steps) for place, _, steps in tracks])
    cores = len({place for place, *_ in tracks})
    return tracks, traffic, chip.kernel_start_ns + chip.core_start_ns * (cores - 1)


def _stages(tracks: Tracks, lead_ns: int) -> Iterator[Stage]:
    """The busy periods of each pipe, for the trace. Steps that overlap on a pipe are trimmed."""
    for (unit, core), pipe, steps in tracks:
        free = 0.0
        for step in steps:
            if step.end > (start := max(step.start, free)):
                yield unit, core, pipe, lead_ns + start, lead_ns + step.end, step.site
                free = step.end
