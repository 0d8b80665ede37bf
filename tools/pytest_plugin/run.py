"""The simulation of one run of a marked test, from its first fixture to its last teardown."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import traceback
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

import pytest

from ...device.errors import DeadlockError, NpuError
from ...scheduler.api.context import exploring
from ...scheduler.api.simulation import Simulation, lifecycle_of
from ...scheduler.check.findings import Finding, Kinds, allowed, report
from ...scheduler.check.leaks import report_leaked_tensors
from ...scheduler.loops.virtual import VirtualLoop
from ..pytorch.import_hook import torch_npu_import_hook
from .awaits import AwaitFilter, in_test
from .marker import Plan


class _Job(NamedTuple):
    """A test, or one half of a fixture, that waits for its turn in the shared task."""

    awaitable: Awaitable[Any]
    outcome: asyncio.Future[tuple[Any, BaseException | None]]
    allowances: Kinds
    is_test: bool


class MarkedRun:
    """The fixtures and the test run in one task, so that a fixture can hold a cancel scope open.

    Attributes:
        simulation: The simulation, which is open until `close`.
        cancel_at: The await of the test at which this run is cancelled, or None.
        is_in_test: Whether the test itself is running, as opposed to its setup or teardown.
    """

    def __init__(self, plan: Plan, seed: int, cancel_at: int | None) -> None:
        options = plan.options
        self._fails = options.get("check", "raise") == "raise"
        if self._fails:
            options = options | {"check": "collect"}  # The test must fail, and not its teardown.
        self.simulation = Simulation(seed=seed, cancel_at=cancel_at, **options)
        self.cancel_at = cancel_at
        self.is_in_test = False
        self._lifecycle = lifecycle_of(self.simulation)
        self._runtime = self._lifecycle.runtime
        self._filter = AwaitFilter(self._runtime)
        self._reported: list[Finding] = []
        self._jobs = asyncio.Queue[_Job]()
        self._task: asyncio.Task[None] | None = None
        self._context: contextvars.Context | None = None
        self._last_setup_call_id = 0
        self._failure: str | None = None
        """The text of the exception that has failed the test, with its notes."""
        self._was_cut_short = False
        self._is_deadlocked = False
        self._is_closing = False
        self._scope = contextlib.ExitStack()
        self._scope.callback(exploring.reset, exploring.set(plan.explores))
        self._scope.enter_context(torch_npu_import_hook())
        self._scope.enter_context(self.simulation)

    @property
    def awaits(self) -> int:
        """How many awaits the test has made. Only a run that has a `cancel_at` counts them."""
        return self._filter.awaits

    @property
    def cancelled_task(self) -> str | None:
        """The task that `cancel_at` has cancelled, and its line."""
        return self._lifecycle.cancelled_task

    @functools.cached_property
    def loop(self) -> VirtualLoop:
        return VirtualLoop(self._runtime)

    def task_context(self) -> contextvars.Context:
        """Return the context variables of the task that the fixtures and the test share."""
        if self._context is None:
            self._context = contextvars.copy_context()
        return self._context

    def as_plain_test(self, test: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a test function, async or not, in one that pytest can simply call."""

        def plain(**arguments: Any) -> Any:
            __tracebackhide__ = True
            result = None
            with self.testing():
                result = self.call_test(functools.partial(test, **arguments))
            self.check_test([*arguments.values(), getattr(test, "__self__", None)])
            return result

        return plain

    def as_plain_fixture(self, fixture: Callable[..., Any]) -> Callable[..., Iterator[Any]]:
        """Wrap an async fixture in a plain generator."""

        def plain(**arguments: Any) -> Iterator[Any]:
            __tracebackhide__ = True
            if not inspect.isasyncgen(made := fixture(**arguments)):
                yield self.drive(made)
                return
            yield self.drive(anext(made))
            with contextlib.suppress(StopAsyncIteration), self.ignoring_planned_cancellation():
                self.drive(anext(made))
                pytest.fail(f"fixture {fixture.__name__} has more than one yield", pytrace=False)

        return plain

    @contextlib.contextmanager
    def testing(self) -> Iterator[None]:
        """Enclose the test itself. Its awaits count, and its exception gets the findings."""
        __tracebackhide__ = True
        self._last_setup_call_id = self._runtime.last_call_id
        self.is_in_test = True
        if self._context is not None:
            self._context.run(in_test.set, True)
        token = in_test.set(True)
        try:
            with self.ignoring_planned_cancellation(), self._attaching_findings():
                yield
        finally:
            in_test.reset(token)
            self.is_in_test = False
            self._filter.stop()

    def call_test(self, test: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        result = test()
        return self.drive(result, is_test=True) if inspect.isawaitable(result) else result

    def check_test(self, holders: object) -> None:
        """Fail a test that has ended, if it has findings. `holders` may keep its tensors."""
        __tracebackhide__ = True
        self._settle()
        if not self._was_cut_short:
            report_leaked_tensors(self._runtime, holders, self._last_setup_call_id)
        self._fail_on_findings()

    def check_teardown(self) -> None:
        """Fail on the findings that have come since the test ended."""
        __tracebackhide__ = True
        if self._failure is None:
            self._settle()
        self._fail_on_findings()

    def has_caused(self, error: BaseException) -> bool:
        """Return whether an error is the cancellation by `cancel_at`, or that after a deadlock."""
        has_cancelled = self._is_deadlocked or self.cancelled_task is not None
        return has_cancelled and isinstance(error, asyncio.CancelledError)

    @contextlib.contextmanager
    def ignoring_planned_cancellation(self) -> Iterator[None]:
        """End a scope quietly if `cancel_at` cancels it, or a task that it awaits."""
        try:
            yield
        except asyncio.CancelledError:
            if not self.cancelled_task:
                raise
            self._was_cut_short = True

    def drive(self, awaitable: Awaitable[Any], is_test: bool = False) -> Any:
        """Await something in the shared task, and return its result."""
        __tracebackhide__ = True
        loop = self.loop
        if not self._task:
            self._task = loop.create_task(self._serve(), name="test", context=self.task_context())
        outcome = loop.create_future()
        self._jobs.put_nowait(_Job(awaitable, outcome, allowed.get(), is_test))
        try:
            result, error = loop.run_until_complete(outcome)
        except DeadlockError as deadlock:
            self._filter.stop()
            self._is_deadlocked = True
            self._task.cancel()  # This frees the task for the teardown.
            with contextlib.suppress(DeadlockError):
                loop.run_until_complete(outcome)
            raise deadlock.with_traceback(None) from None
        if error:
            raise error
        return result

    def close(self) -> None:
        __tracebackhide__ = True
        self._is_closing = True
        try:
            with self._scope:
                if "loop" in vars(self):
                    self.loop.shut_down()
        except NpuError as error:
            # A test that was cut short leaves injected faults unused, or their errors unheard.
            is_excused = self._was_cut_short and not isinstance(error, DeadlockError)
            if not is_excused and str(error) not in (self._failure or ""):
                raise error.with_traceback(None) from error.__cause__
        self._fail_on_findings()

    async def _next_job(self) -> _Job:
        """A fixture's scope may have been cancelled: its teardown must still run, to say why."""
        while True:
            try:
                return await self._jobs.get()
            except asyncio.CancelledError:
                if self._is_closing:
                    raise

    async def _serve(self) -> None:
        __tracebackhide__ = True
        assert self._task
        while True:
            job = await self._next_job()
            allowed.set(allowed.get() | job.allowances)  # Plain fixtures run outside this task.
            if job.is_test:
                self._filter.include(self._task)
            try:
                job.outcome.set_result((await job.awaitable, None))
            except GeneratorExit:
                raise
            except BaseException as error:  # pytest's own outcomes are not Exceptions.
                job.outcome.set_result((None, error))
                self._forget_cancellations()
            if job.is_test:
                self._filter.stop()
                if self.cancelled_task:  # The test may have caught the cancellation.
                    self._forget_cancellations()
            del job

    def _forget_cancellations(self) -> None:
        while self._task and self._task.uncancel():
            pass

    def _settle(self) -> None:
        __tracebackhide__ = True
        if self._was_cut_short:
            # The teardown may yet release a stream that waits, so deadlocks are left to `close`.
            with contextlib.suppress(NpuError):
                self._lifecycle.settle()
        else:
            with self._attaching_findings():
                self._lifecycle.settle()

    @contextlib.contextmanager
    def _attaching_findings(self) -> Iterator[None]:
        try:
            yield
        except (Exception, pytest.fail.Exception) as error:
            self._lifecycle.attach_findings(error)
            self._failure = "".join(traceback.format_exception_only(error))
            self._reported += self.simulation.findings
            raise

    def _fail_on_findings(self) -> None:
        __tracebackhide__ = True
        failing = self._lifecycle.failing_findings() if self._fails else []
        if new := [finding for finding in failing if finding not in self._reported]:
            self._reported += new
            pytest.fail(report(new), pytrace=False)
