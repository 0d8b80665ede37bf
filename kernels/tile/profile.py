"""What the vendor's profiler reports of a kernel."""

from collections import Counter
from dataclasses import dataclass

from ...device.cores import Step
from ...device.units import show_time


@dataclass(frozen=True)
class Profile:
    task_ns: int
    """With the chip to itself."""
    core_ns: int
    """The mean over the cores that it used."""
    pipe_ns: dict[str, int]
    """Each pipe's busy time, stalls on memory included, as a mean over the cores that used it."""

    @property
    def ratios(self) -> dict[str, float]:
        return {pipe: ns / max(self.core_ns, 1) for pipe, ns in self.pipe_ns.items()}

    @property
    def bound(self) -> str | None:
        """The busiest pipe."""
        return max(self.pipe_ns, key=self.pipe_ns.__getitem__, default=None)

    def __str__(self) -> str:
        pipes = ", ".join(f"{pipe} {ratio:.0%}" for pipe, ratio in self.ratios.items())
        return f"{show_time(self.task_ns)} (modelled), bound by {self.bound}: {pipes}"


def profile(tracks: list[tuple[tuple[str, int], str, list[Step]]], lead_ns: int) -> Profile:
    ends: dict[tuple[str, int], float] = {}
    busy, users = Counter[str](), dict[str, set[tuple[str, int]]]()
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
