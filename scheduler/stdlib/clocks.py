"""Stand-ins for `time`: a sleep that hands the baton on, and the clocks of `patch_time`."""

import functools
import queue
import threading
import time
from typing import Any

from ...device.errors import NpuError
from ..host.baton import never
from ..host.strand import Wake
from ..host.thread import HostThread, Wait, calling_thread, on_demand
from .patching import Patch, Replacer, calling_package

_REAL_TIME_PACKAGES = frozenset(
    {"asyncio", "trio", "subprocess", "multiprocessing", "socket", "ssl", "_pytest", "pluggy"}
)
"""These time real things, so they keep the real clock."""
_READS_AT_ONE_INSTANT = 1000
_SPIN_STEP_S = 0.001
"""A thread that spins on a patched clock would never see it move. So it sleeps now and then."""


def _thread_in_simulated_time() -> HostThread | None:
    command = on_demand.get()
    thread = calling_thread(may_open=bool(command and command.patches_time))
    if thread and thread.runtime.patches_time and calling_package(2) not in _REAL_TIME_PACKAGES:
        return thread
    return None


def _can_block(thread: HostThread) -> bool:
    """A stream callback, a kernel or a signal handler cannot hand the baton on."""
    return not (thread.is_parked or thread.runtime.lock._is_owned())


def _sleep_in_simulated_time(thread: HostThread, seconds: float) -> None:
    runtime, baton = thread.runtime, thread.runtime.baton
    with runtime.lock:
        baton.take()
        start_ns = runtime.clock.now
        site = runtime.sites.caller(2)
        wait = Wait("time.sleep", site, start_ns + round(seconds * 1e9), is_timer=True)
        try:
            baton.block(thread, never, wait)
        except NpuError:
            if not runtime.finished:
                raise
        if thread.strand.has_lane and not runtime.finished and seconds:
            wake = Wake("timer", (), start_ns, runtime.clock.now)
            runtime.record_span("time.sleep", "blocked", site, start_ns, wake)


def _sleep(original: Any) -> Any:
    @functools.wraps(original)
    def sleep(seconds: float, /) -> None:
        is_valid = isinstance(seconds, int | float) and 0 <= seconds < threading.TIMEOUT_MAX
        simulated = _thread_in_simulated_time()
        thread = simulated or calling_thread()
        if not (is_valid and thread):
            original(seconds)
        elif not _can_block(thread):
            if thread.runtime.lock._is_owned():  # It may be polling for another thread.
                thread.runtime.baton.release_ready()
            original(seconds)
        elif simulated:
            _sleep_in_simulated_time(thread, seconds)
        elif thread.runtime.baton.is_contended:
            thread.runtime.baton.real_time.sleep(thread, seconds)
        else:
            original(seconds)

    return _Builtin(sleep)


def _clock(ns_per_unit: float | None) -> Replacer:
    def replacer(original: Any) -> Any:
        @functools.wraps(original)
        def read() -> Any:
            if not (thread := _thread_in_simulated_time()):
                return original()
            clock = thread.runtime.clock
            since_ns, reads = thread.clock_reads
            thread.clock_reads = clock.now, reads + 1 if since_ns == clock.now else 1
            if reads > _READS_AT_ONE_INSTANT and since_ns == clock.now and _can_block(thread):
                _sleep_in_simulated_time(thread, _SPIN_STEP_S)
            return clock.now / ns_per_unit if ns_per_unit else clock.now

        return _Builtin(read)

    return replacer


_Builtin = staticmethod
"""Like a built-in function, a `staticmethod` does not become a method when a class stores it."""


def patches() -> list[Patch]:
    return [(time, "sleep", _sleep)]


def clock_patches() -> list[Patch]:
    seconds, nanoseconds = _clock(1e9), _clock(None)
    return [
        (time, "monotonic", seconds),
        (time, "perf_counter", seconds),
        (time, "monotonic_ns", nanoseconds),
        (time, "perf_counter_ns", nanoseconds),
        # These two modules have imported `monotonic` under other names, to count timeouts down.
        (threading, "_time", seconds),
        (queue, "time", seconds),
    ]
