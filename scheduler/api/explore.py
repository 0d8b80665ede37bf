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
from .context import exploring
from .simulation import Simulation

Attempt = Callable[[int, int | None], tuple[BaseException | None, int]]
"""Runs a seed and a `cancel_at`. Gives the error, if any, and the count of awaits."""


@dataclass(frozen=True)
class Failure:
    seed: int
    cancel_at: int | None
    error: BaseException

    def __str__(self) -> str:
        cancel = "" if self.cancel_at is None else f", cancel_at={self.cancel_at}"
        return f"{_describe(self.error)}\nRepeat it with Simulation(seed={self.seed}{cancel})"


@dataclass(frozen=True)
class Exploration:
    runs: int
    failures: list[Failure]

    def __str__(self) -> str:
        return self._report(str)

    def _report(self, describe: Callable[[Failure], str]) -> str:
        """Each fault once, with the first run that showed it."""
        alike: dict[Hashable, list[Failure]] = {}
        for failure in self.failures:
            alike.setdefault(_signature(failure.error), []).append(failure)
        parts = [f"{len(self.failures)} of {self.runs} runs failed."]
        for first, *rest in alike.values():
            parts.append(describe(first) + f"\n{len(rest)} more failed alike." * bool(rest))
        return "\n\n".join(parts)


def explore(
    main: Callable[[], Awaitable[object]],
    runs: int = 100,
    cancel: bool = False,
    executor: Executor | None = None,
    **options: Any,
) -> Exploration:
    """Run `main` with seeds 0 to `runs - 1`. `options` go to each `Simulation`.

    `cancel=True` adds a run of seed 0 for each of its awaits, which cancels the task there.
    """
    if not callable(main):
        raise ArgumentError(f"explore: expected a function, as in explore(main), found {main!r}")
    if taken := options.keys() & {"seed", "cancel_at"}:
        raise ArgumentError(f"explore: it chooses {min(taken)} itself")
    options = {"trace": False} | options
    Simulation(**options)  # so that a bad option is one error, not a failure of every run
    return sweep(functools.partial(_attempt, main, options), runs, cancel, executor)


def sweep(attempt: Attempt, runs: int, cancel: bool, executor: Executor | None) -> Exploration:
    from rich.console import Console  # here, to keep it out of `import npuloop`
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
    """Being cancelled on purpose is no failure, and findings are one even if only collected."""
    if isinstance(error, asyncio.CancelledError) and any(
        s._host.canceller and s._host.canceller.victim for s in simulations
    ):
        error = None
    if error is None and (failing := [found for each in simulations for found in each._failing()]):
        error = CheckError(failing)
    return error, max(
        (s._host.canceller.awaits for s in simulations if s._host.canceller), default=0
    )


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
    attempt: Attempt, travels: bool, case: tuple[int, int | None]
) -> tuple[BaseException | None, int]:
    with contextlib.ExitStack() as scope:
        scope.callback(exploring.reset, exploring.set(True))
        error, awaits = attempt(*case)
    if error and travels:
        if not isinstance(error, NpuError):  # pickling drops the traceback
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
    if isinstance(error, CheckError):
        return frozenset((found.kind, frozenset(found.sites)) for found in error.findings)
    return _describe(error)
