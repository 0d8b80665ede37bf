"""Advice on host calls that lose overlap or do nothing.

Each kind of advice is listed in `findings.ADVICE`, and has a function here that calls `advise`.
"""

from collections.abc import Sequence

from ...device.units import show_bytes, show_time
from ..core.observers import Observer
from ..core.task import Task
from ..host.runtime import Runtime
from ..host.strand import HostCall
from .broad_waits import MIN_ADVISED_NS
from .findings import Findings, Party, allowed
from .wording import NATIVE, wording_of

_LONE_STALL_NS = 1_000_000
"""A stall that delays no other task must be this long before it gets advice."""


def advise(runtime: Runtime, kind: str, headline: str, parties: Sequence[Party], fix: str) -> None:
    """Report a finding, unless checks are off or the calling code allows its kind."""
    if (findings := runtime.slots.get(Findings)) and kind not in allowed.get():
        findings.add(kind, headline, parties, fix)


class BlockingCalls(Observer):
    """Gives `blocking-call` advice when a call keeps an event loop from running other tasks."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def host_blocked(self, call: str, site: int, start_ns: int, tasks: Sequence[Task]) -> None:
        runtime = self._runtime
        stall_ns = runtime.clock.now - start_ns
        # Under a fuzzer the length of the stall is invented, so it says nothing.
        if stall_ns < MIN_ADVISED_NS or runtime.fuzzer or not runtime.driver.has_loop:
            return
        delayed, delay_ns = runtime.driver.most_delayed(start_ns)
        is_long_sync = stall_ns >= _LONE_STALL_NS and call.endswith("synchronize")
        if delay_ns < MIN_ADVISED_NS and not is_long_sync:
            return
        headline = f"{call} blocked the event loop for {show_time(stall_ns)}"
        if delay_ns >= MIN_ADVISED_NS:
            headline += f", and delayed {delayed!r} by {show_time(delay_ns)}"
        wording = wording_of(tasks[0].actor) if tasks else NATIVE
        parties = [("call", call, runtime.sites.table[site])]
        advise(runtime, "blocking-call", headline, parties, wording.avoid_blocking(call))


def pageable_copy(runtime: Runtime, call: HostCall, copy: Task, blocked_ns: int) -> None:
    """The program asked for an asynchronous copy, but pageable memory made the host block."""
    wording = wording_of(copy.actor)
    advise(
        runtime,
        "pageable-copy",
        f"a copy of {show_bytes(copy.cost.copied_bytes)} with {wording.pageable_memory} blocked "
        f"the host for {show_time(blocked_ns)}, until {copy.actor.name!r} had drained",
        [("copy", "memcpy", runtime.sites.table[call.site])],
        wording.avoid_pageable_copy,
    )


def unrecorded_wait(runtime: Runtime, call: HostCall) -> None:
    """The program waited for an event that has no record."""
    site = runtime.sites.table[call.site]
    advise(
        runtime,
        "unrecorded-wait",
        "this event has never been recorded, so the wait holds nothing",
        [("wait", call.name, site)],
        f"record the event before {site.brief}: a later record does not reach an earlier wait",
    )
