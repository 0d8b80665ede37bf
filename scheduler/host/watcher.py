"""Takes the baton from a thread that keeps others waiting where npuloop cannot see why.

Such a thread may be blocked on a socket, or on a lock that was made before the run. It may also be
spinning until another thread acts. The watcher judges by the thread's CPU time and by its state in
the kernel, and not by the wall clock, so that load does not change the order of threads.
"""

import time
from _thread import allocate_lock, start_new_thread
from pathlib import Path
from typing import TYPE_CHECKING

from .thread import HostThread

if TYPE_CHECKING:
    from .baton import Baton
    from .runtime import Runtime

_TICK_S = 0.004
_IDLE_TICK_S = 0.02
# How long a thread may keep the baton: asleep in ticks, and computing in seconds of CPU time.
_PATIENCE = 50, 1.0
_SHORT_PATIENCE = 2, 0.05
"""This is for a background thread, and for a thread that has lost the baton before."""
_TICKS_TO_START = 250
"""How long a pool may take to give a job its thread."""


class _Activity:
    """What one thread has been doing since the watcher began to look."""

    def __init__(self, thread: HostThread) -> None:
        self.thread = thread
        self.ticks = 0
        self.ticks_asleep = 0
        self.cpu_s = 0.0
        self._last_cpu_s: float | None = None

    def sample(self) -> None:
        self.ticks += 1
        cpu_s, is_runnable = _kernel_state(self.thread)
        used_s = 0 if self._last_cpu_s is None else cpu_s - self._last_cpu_s
        self._last_cpu_s = cpu_s
        self.cpu_s += used_s
        is_asleep = not is_runnable and used_s < _TICK_S / 20
        self.ticks_asleep = self.ticks_asleep + 1 if is_asleep else 0


class Watcher:
    """Runs in a thread of its own, for as long as the simulation has more than one thread."""

    def __init__(self, runtime: "Runtime", baton: "Baton") -> None:
        self._runtime = runtime
        self._baton = baton
        self._is_running = False
        self._alive = allocate_lock()
        self._stop = allocate_lock()
        self._stop.acquire()
        self._holder: _Activity | None = None
        self._turn = 0
        self._away: dict[HostThread, _Activity] = {}

    def start(self) -> None:
        """Call this with the runtime's lock."""
        if not self._is_running:
            self._is_running = True
            self._alive.acquire()
            start_new_thread(self._watch, ())

    def stop(self) -> None:
        self._stop.release()
        with self._alive:
            pass

    def _watch(self) -> None:
        baton, lock = self._baton, self._runtime.lock
        try:
            while True:
                is_idle = baton.real_time.is_sleeping and not baton.real_time.away
                if self._stop.acquire(timeout=_IDLE_TICK_S if is_idle else _TICK_S):
                    return
                self._look_at_threads_away()
                must_take = self._holder_is_in_the_way()
                if (must_take or len(baton.threads) < 2) and lock.acquire(blocking=False):
                    try:
                        if len(baton.threads) < 2:
                            self._is_running = False
                            return
                        self._take_baton()
                    finally:
                        lock.release()
        finally:
            self._alive.release()

    def _look_at_threads_away(self) -> None:
        """Tell the clock which of them are asleep, since only the others hold it."""
        real_time = self._baton.real_time
        threads = list(real_time.away)
        self._away = {each: self._away.get(each) or _Activity(each) for each in threads}
        for thread, activity in self._away.items():
            activity.sample()
            is_asleep = activity.ticks_asleep > 0
            if activity.ticks > 1 and real_time.away.get(thread, is_asleep) != is_asleep:
                real_time.note_state(thread, is_asleep)

    def _holder_is_in_the_way(self) -> bool:
        baton = self._baton
        holder, turn = baton.holder, baton.turns
        is_needed = baton.ready or baton.waiting or baton.callbacks
        if holder is baton.nobody or holder.is_parked or baton.foreign_loop or not is_needed:
            self._holder = None
            return False
        if not (self._holder and self._holder.thread is holder and self._turn == turn):
            self._holder = _Activity(holder)
            self._turn = turn
            return False
        activity = self._holder
        if not holder.native_id:
            activity.ticks += 1
            return activity.ticks > _TICKS_TO_START
        activity.sample()
        if baton.real_time.has_input() or baton.real_time.is_urgent:
            return True
        ticks, cpu_s = _SHORT_PATIENCE if holder.is_background or holder.lost_baton else _PATIENCE
        return activity.ticks_asleep >= ticks or activity.cpu_s >= cpu_s

    def _take_baton(self) -> None:
        baton, activity = self._baton, self._holder
        if activity and activity.thread is baton.holder and self._turn == baton.turns:
            thread = activity.thread
            if not thread.is_parked:
                thread.lost_baton = True
                baton.real_time.is_urgent = False
                # The thread may have waited for any other, by means that npuloop does not see.
                thread.strand.may_know_anything = True
                baton.step_away(thread, is_asleep=activity.ticks_asleep > 0 or not thread.native_id)


def _kernel_state(thread: HostThread) -> tuple[float, bool]:
    """Return a thread's CPU time, and whether it is running or wants to run.

    Only Linux tells this for one thread. Elsewhere, the CPU time of the whole process stands in.
    """
    task = Path(f"/proc/self/task/{thread.native_id}")
    try:
        state = (task / "stat").read_bytes().rpartition(b")")[2].split()[0]
        # This is the id that pthread_getcpuclockid gives, which is unsafe for an ended thread.
        return time.clock_gettime((~thread.native_id << 3) | 6), state in (b"R", b"D")
    except (OSError, IndexError):
        return (0.0 if task.parent.exists() else time.process_time()), False
