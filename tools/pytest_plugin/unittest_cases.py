"""Runs a `unittest.TestCase` in a simulation.

unittest still decides what is called and what counts as a failure. It has no public hooks, so
this module replaces a few private members, on the one instance that is about to run.
"""

import asyncio
import functools
import types
import unittest
from collections.abc import Awaitable, Callable
from typing import Any

import pytest

from .run import MarkedRun


def adapt_test_case(item: pytest.Function, run: MarkedRun) -> None:
    """Make the item's `TestCase` use the run's loop, and fail on the run's findings."""
    case: Any = item.instance
    is_async_case = isinstance(case, unittest.IsolatedAsyncioTestCase)
    call_test_method = case._callTestMethod

    # These are plain functions because the search for leaks does not look inside a function.
    def call_and_check(method: Callable[[], Any]) -> None:
        __tracebackhide__ = True
        with run.testing():
            if is_async_case:
                call_test_method(method)
            else:
                call_test_method(functools.wraps(method)(lambda: run.call_test(method)))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(case, "_outcome", None)  # It leads to all of pytest, and hides leaks.
            run.check_test(case)

    def check_teardown() -> None:
        __tracebackhide__ = True
        run.check_teardown()

    case._callTestMethod = call_and_check
    case.addCleanup(check_teardown)  # The first cleanup to be added is the last to run.
    if is_async_case:
        case._asyncioTestContext = run.task_context()
        case._setupAsyncioRunner = lambda: setattr(case, "_asyncioRunner", _runner_for(run))
        item.addfinalizer(lambda: asyncio.set_event_loop(None))
    item.addfinalizer(functools.partial(_run_postponed_teardown, item))


def _runner_for(run: MarkedRun) -> types.SimpleNamespace:
    """Return what `IsolatedAsyncioTestCase` gets in place of its `asyncio.Runner`."""

    def get_loop() -> asyncio.AbstractEventLoop:
        asyncio.set_event_loop(run.loop)  # `setUp` may call `asyncio.get_event_loop`.
        return run.loop

    def drive(awaitable: Awaitable[Any], context: object = None) -> Any:
        __tracebackhide__ = True
        if run.is_in_test:
            return run.drive(awaitable, is_test=True)
        with run.ignoring_planned_cancellation():
            return run.drive(awaitable)
        return None

    return types.SimpleNamespace(get_loop=get_loop, run=drive, close=lambda: None)


def _run_postponed_teardown(item: Any) -> None:
    """Under `--pdb`, pytest would call `tearDown` only after the simulation has closed."""
    if tear_down := getattr(item, "_explicit_tearDown", None):
        item._explicit_tearDown = None
        tear_down()
