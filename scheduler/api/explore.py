"""Runs a program under many schedules, and cancelled at each of its awaits."""

import asyncio
import contextlib
import functools
import pickle
import traceback
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from ...device.errors import ArgumentError, NpuError, whole_number
from ..check.findings import CheckError
from ..debug.cancellation import Canceller
from .context import exploring
from .handles import runtime_of
from .simulation import Simulation, lifecycle_of

Attempt = Callable[[int, int | None], tuple[BaseException | None, int]]
"""Runs the program with a seed and a `cancel_at`. Returns its error and its number of awaits."""


@dataclass(frozen=True)
class Failure:
    """One run of an exploration that failed.

    Attributes:
        seed: The seed that repeats the run.
        cancel_at: The await at which the run was cancelled, or None.
        error: What the run raised.
    """

    seed: int
    cancel_at: int | None
    error: BaseException

    def __str__(self) -> str:
        cancel = "" if self.cancel_at is None else f", cancel_at={self.cancel_at}"
        return f"{_describe(self.error)}\nRepeat it with Simulation(seed={self.seed}{cancel})"


@dataclass(frozen=True)
class Exploration:
    """The result of `explore`. Printing it shows each fault once.

    Attributes:
        runs: How many runs were made.
        failures: The runs that failed.
    """

    runs: int
    failures: list[Failure]

    def __str__(self) -> str:
        return summarize(self, str)


def summarize(exploration: Exploration, describe: Callable[[Failure], str]) -> str:
    """Describe each fault once, with the first run that showed it."""
    alike: dict[Hashable, list[Failure]] = {}
    for failure in exploration.failures:
        alike.setdefault(_signature(failure.error), []).append(failure)
    parts = [f"{len(exploration.failures)} of {exploration.runs} runs failed."]
    for first, *rest in alike.values():
        more = f"\n{len(rest)} more failed alike." if rest else ""
        parts.append(describe(first) + more)
    return "\n\n".join(parts)


def explore(
    main: Callable[[], Awaitable[object]],
    runs: int = 100,
    cancel: bool = False,
    executor: Executor | None = None,
    **options: Any,
) -> Exploration:
    """Run a program under many schedules, to find the faults that only some timings show.

    Args:
        main: An async function with no arguments.
        runs: The number of schedules. They have the seeds 0 to `runs - 1`.
        cancel: Whether to add a run of seed 0 for each await, which cancels the task there.
        executor: A pool that makes the runs in parallel. For a process pool, `main` must pickle.
        **options: The arguments of each `Simulation`.

    Returns:
        The number of runs, and those that failed. A failed run does not raise.

    Raises:
        ArgumentError: An option is not valid, or is `seed` or `cancel_at`.
    """
    if not callable(main):
        raise ArgumentError(f"explore: expected a function, as in explore(main), found {main!r}")
    if taken := options.keys() & {"seed", "cancel_at"}:
        raise ArgumentError(f"explore: it chooses {min(taken)} itself")
    options = {"trace": False} | options
    Simulation(**options)  # A bad option is then one error, and not a failure of every run.
    return sweep(functools.partial(_attempt, main, options), runs, cancel, executor)


def sweep(attempt: Attempt, runs: int, cancel: bool, executor: Executor | None) -> Exploration:
    """Make all the runs of an exploration, with a progress bar on a terminal."""
    from rich.console import Console  # rich is slow to import, so only this function does.
    from rich.progress import track

    cases: list[tuple[int, int | None]] = [(s, None) for s in range(whole_number(runs, "runs", 1))]
    if cancel:
        _, awaits = _in_exploration(attempt, False, (0, 0))
        cases += [(0, number) for number in range(1, awaits + 1)]
    job = functools.partial(_in_exploration, attempt, executor is not None)
    outcomes = executor.map(job, cases) if executor else map(job, cases)
    if (console := Console(stderr=True)).is_terminal:
        outcomes = iter(track(outcomes, "Exploring", len(cases), console=console, transient=True))
    pairs = zip(cases, outcomes, strict=True)
    return Exploration(len(cases), [Failure(*case, error) for case, (error, _) in pairs if error])


def verdict(
    simulations: list[Simulation], error: BaseException | None
) -> tuple[BaseException | None, int]:
    """Return the error of a program that used these simulations, and its number of awaits.

    Being cancelled on purpose is no failure. Findings are one, even if they were only collected.
    """
    lifecycles = [lifecycle_of(each) for each in simulations]
    if isinstance(error, asyncio.CancelledError) and any(
        each.cancelled_task for each in lifecycles
    ):
        error = None
    failing = [finding for each in lifecycles for finding in each.failing_findings()]
    if error is None and failing:
        error = CheckError(failing)
    cancellers = [runtime_of(each).slots.get(Canceller) for each in simulations]
    return error, max((each.awaits for each in cancellers if each), default=0)


def _attempt(
    main: Callable[[], Awaitable[object]], options: dict[str, Any], seed: int, cancel_at: int | None
) -> tuple[BaseException | None, int]:
    simulation = Simulation(seed=seed, cancel_at=cancel_at, **options)
    try:
        simulation.run(main)
    except (Exception, asyncio.CancelledError) as error:
        return verdict([simulation], error)
    return verdict([simulation], None)


def _in_exploration(
    attempt: Attempt, must_pickle: bool, case: tuple[int, int | None]
) -> tuple[BaseException | None, int]:
    with contextlib.ExitStack() as scope:
        scope.callback(exploring.reset, exploring.set(True))
        error, awaits = attempt(*case)
    if error and must_pickle:
        if not isinstance(error, NpuError):  # Pickling drops the traceback.
            error.add_note("".join(traceback.format_tb(error.__traceback__)[-1:]).rstrip())
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            error = RuntimeError(_describe(error))
    return error, awaits


def _describe(error: BaseException) -> str:
    if isinstance(error, NpuError):
        return "\n".join([str(error), *getattr(error, "__notes__", ())])
    if isinstance(error, BaseExceptionGroup):
        return "\n".join([*map(_describe, error.exceptions), *getattr(error, "__notes__", ())])
    where = traceback.format_tb(error.__traceback__)[-1:]
    return "".join([*traceback.format_exception_only(error), *where]).rstrip()


def _signature(error: BaseException) -> Hashable:
    """Return what two runs have in common if they failed in the same way."""
    if isinstance(error, CheckError):
        return frozenset((found.kind, frozenset(found.sites)) for found in error.findings)
    return _describe(error)
