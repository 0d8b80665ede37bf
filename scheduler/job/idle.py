"""Keeps a rank's devices running while its host waits for something that npuloop cannot see.

The host may be waiting for a file, a queue or a socket, which another rank will write only after a
collective. On the chip that works, since a device does not need its host. Here the host moves the
clock, so a helper thread takes over.
"""

import contextvars
from _thread import allocate_lock, start_new_thread
from time import monotonic, process_time

from ..core.task import COLLECTIVE
from .rank import Rank

_TICK_S = 0.05
_ASLEEP_S = 2.0
"""A host that has made no call for this long, and has used almost no CPU time, is idle."""
_ASLEEP_SHARE = 0.05
_BUSY_S = 30.0
"""After this long, it is idle even if it computes, since it may be polling."""


def watch_for_idling(rank: Rank) -> None:
    start_new_thread(contextvars.copy_context().run, (_watch, rank))


def _watch(rank: Rank) -> None:
    runtime = rank.runtime
    never_released = allocate_lock()
    never_released.acquire()
    last_call_id, is_idle = None, False
    call_s = sample_s = sample_cpu_s = 0.0
    while not (rank.has_left or rank.failure or runtime.finished):
        never_released.acquire(timeout=_TICK_S)
        now_s = monotonic()
        if not runtime.lock.acquire(blocking=False):  # The host is in a call.
            last_call_id = None
            continue
        try:
            if runtime.last_call_id != last_call_id:
                last_call_id, is_idle = runtime.last_call_id, False
                call_s, sample_s, sample_cpu_s = now_s, now_s, process_time()
            elif is_idle:
                _run_devices(rank)
            elif now_s - sample_s >= _ASLEEP_S:
                is_asleep = process_time() - sample_cpu_s < _ASLEEP_SHARE * (now_s - sample_s)
                is_idle = is_asleep or now_s - call_s >= _BUSY_S
                sample_s, sample_cpu_s = now_s, process_time()
        finally:
            runtime.lock.release()


def _run_devices(rank: Rank) -> None:
    """Move the clock only as far as the queued collectives need, and never block."""
    runtime, clock = rank.runtime, rank.runtime.clock

    def has_collectives() -> bool:
        return any(task.kind is COLLECTIVE for each in runtime.workers for task in each.pending)

    if rank.has_left or rank.failure or runtime.finished:
        return
    while (ns := clock.next_ns) is not None and has_collectives():
        if rank.is_waiting and ns >= rank.horizon_ns:
            break
        clock.step()
    rank.ask(is_idle=True)
