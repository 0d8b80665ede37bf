"""The simulation of one marked test, from its first fixture to its last teardown."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import pytest

from ...device.errors import DeadlockError
from ...scheduler.api.context import exploring
from ...scheduler.api.simulation import Simulation, lifecycle_of
from ...scheduler.check.findings import Finding, Kinds, allowed, report
from ...scheduler.check.leaks import report_leaked_tensors
from ...scheduler.loops.virtual import VirtualLoop
from ..pytorch.import_hook import torch_npu_import_hook

_Outcome = tuple[Any, BaseException | None]


class MarkedRun:
    """The fixtures and the test run in one task, so that a fixture can hold a cancel scope open."""

    def __init__(self, options: dict[str, Any], explores: bool) -> None:
        self._fails = options.get("check", "raise") == "raise"
        if self._fails:
            options = options | {"check": "collect"}  # so that the test fails, not its teardown
        self.simulation = Simulation(**options)
        self._lifecycle = lifecycle_of(self.simulation)
        self._runtime = self._lifecycle.runtime
        self._reported: list[Finding] = []
        self._jobs = asyncio.Queue[tuple[Awaitable[Any], asyncio.Future[_Outcome], Kinds]]()
        self._driver: asyncio.Task[None] | None = None
        self._closing = False
        self._scope = contextlib.ExitStack()
        self._scope.callback(exploring.reset, exploring.set(explores))
        self._scope.enter_context(torch_npu_import_hook())
        self._scope.enter_context(self.simulation)

    def as_plain_test(self, test: Callable[..., Any]) -> Callable[..., Any]:
        def plain(**arguments: Any) -> Any:
            __tracebackhide__ = True
            began = self._runtime.last_call_id
            try:
                result = test(**arguments)
                result = self._drive(result) if inspect.isawaitable(result) else result
                self._lifecycle.settle()
            except (Exception, pytest.fail.Exception) as error:
                self._lifecycle.attach_findings(error)
                self._reported += self.simulation.findings
                raise
            report_leaked_tensors(
                self._runtime, [*arguments.values(), getattr(test, "__self__", None)], began
            )
            self._fail_on_findings()
            return result

        return plain

    def as_plain_fixture(self, fixture: Callable[..., Any]) -> Callable[..., Iterator[Any]]:
        def plain(**arguments: Any) -> Iterator[Any]:
            __tracebackhide__ = True
            if not inspect.isasyncgen(made := fixture(**arguments)):
                yield self._drive(made)
                return
            yield self._drive(anext(made))
            with contextlib.suppress(StopAsyncIteration):
                self._drive(anext(made))
                pytest.fail(f"fixture {fixture.__name__} has more than one yield", pytrace=False)

        return plain

    def close(self) -> None:
        __tracebackhide__ = True
        self._closing = True
        with self._scope:
            if self._driver:
                self._loop.shut_down()
        self._fail_on_findings()

    @functools.cached_property
    def _loop(self) -> VirtualLoop:
        return VirtualLoop(self._runtime)

    def _drive(self, awaitable: Awaitable[Any]) -> Any:
        __tracebackhide__ = True
        loop = self._loop
        if not self._driver:
            self._driver = loop.create_task(self._serve(), name="test")
        outcome: asyncio.Future[_Outcome] = loop.create_future()
        self._jobs.put_nowait((awaitable, outcome, allowed.get()))
        try:
            result, error = loop.run_until_complete(outcome)
        except DeadlockError as deadlock:
            self._driver.cancel()  # which frees it for the teardown
            with contextlib.suppress(DeadlockError):
                loop.run_until_complete(outcome)
            raise deadlock.with_traceback(None) from None
        if error:
            raise error
        return result

    async def _next_job(self) -> tuple[Awaitable[Any], asyncio.Future[_Outcome], Kinds]:
        """A fixture's scope may have been cancelled: its teardown must still run, to say why."""
        while True:
            try:
                return await self._jobs.get()
            except asyncio.CancelledError:
                if self._closing:
                    raise

    async def _serve(self) -> None:
        __tracebackhide__ = True
        while True:
            awaitable, outcome, allowances = await self._next_job()
            allowed.set(allowed.get() | allowances)  # from plain fixtures, which ran outside it
            try:
                outcome.set_result((await awaitable, None))
            except GeneratorExit:
                raise
            except BaseException as error:  # pytest's own outcomes are not Exceptions
                outcome.set_result((None, error))
                while self._driver and self._driver.uncancel():
                    pass
            del awaitable, outcome

    def _fail_on_findings(self) -> None:
        __tracebackhide__ = True
        if new := [
            f for f in self._lifecycle.failing_findings() if self._fails and f not in self._reported
        ]:
            self._reported += new
            pytest.fail(report(new), pytrace=False)
