"""What the vendor's profiler reports of a kernel."""

from collections import Counter
from dataclasses import dataclass

from ...device.cores import Step
from ...device.units import show_time

Tracks = list[tuple[tuple[str, int], str, list[Step]]]
"""For each pipe of each block: the physical core, the pipe's name, and its steps."""


@dataclass(frozen=True)
class Profile:
    """The modelled times of one kernel, and how busy each pipe was. `Launch.profile` has it."""

    task_ns: int
    """The duration of the kernel's task, if it has the chip to itself."""
    core_ns: int
    """The time from the first instruction to a core's end, as a mean over the cores used."""
    pipe_ns: dict[str, int]
    """Each pipe's busy time, stalls on memory included, as a mean over the cores that used it."""

    @property
    def ratios(self) -> dict[str, float]:
        """Each pipe's busy time, as a fraction of `core_ns`."""
        return {pipe: ns / max(self.core_ns, 1) for pipe, ns in self.pipe_ns.items()}

    @property
    def bound(self) -> str | None:
        """The name of the busiest pipe, or None if no pipe did any work."""
        return max(self.pipe_ns, key=self.pipe_ns.__getitem__, default=None)

    def __str__(self) -> str:
        pipes = ", ".join(f"{pipe} {ratio:.0%}" for pipe, ratio in self.ratios.items())
        return f"{show_time(self.task_ns)} (modelled), bound by {self.bound}: {pipes}"


def profile(tracks: Tracks, lead_ns: int) -> Profile:
    """Sum up steps that have been timed. `lead_ns` passes before the first instruction."""
    ends: dict[tuple[str, int], float] = {}
    busy = Counter[str]()
    users: dict[str, set[tuple[str, int]]] = {}
    for core, pipe, steps in tracks:
        free = total = 0.0
        for step in steps:
            if step.end > free:
                total += step.end - (step.start if step.start > free else free)
                free = step.end
        ends[core] = max(ends.get(core, 0), free)
        if total:
            busy[pipe] += round(total)
            users.setdefault(pipe, set()).add(core)
    means = {pipe: ns // len(users[pipe]) for pipe, ns in busy.items()}
    return Profile(
        round(lead_ns + max(ends.values())), round(sum(ends.values()) / len(ends)), means
    )
