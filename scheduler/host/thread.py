"""The threads that take part in a simulation, and how a thread finds its own simulation."""

import contextlib
import os
import threading
from _thread import allocate_lock, get_ident, get_native_id
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from msgspec import Struct

from ..core.sites import UNKNOWN
from .driver import NO_LOOP, IdleLoop
from .strand import Strand

if TYPE_CHECKING:
    from .runtime import Runtime

_Value = TypeVar("_Value")


class Wait(Struct):
    """A wait that needs simulated time to pass."""

    call: str
    site: int = UNKNOWN
    until_ns: int | None = None
    """The time at which the wait ends at the latest."""
    is_timer: bool = False
    """Whether `until_ns` comes from a sleep or a timeout, and not from the cost of a call."""
    loop: IdleLoop | None = None
    """The event loop, if the thread waits because the loop has nothing to run."""
    start_ns: int = 0


class HostThread:
    """A thread, or one job of a thread pool, as the simulation knows it."""

    def __init__(self, runtime: "Runtime", strand: Strand, number: float) -> None:
        self.runtime = runtime
        self.strand = strand
        """The strand that is running on this thread. An event loop changes it for each task."""
        self.number = number
        """Threads whose waits end at one instant go on in the order of their numbers."""
        self.name = strand.name
        self.driver = NO_LOOP
        self.ident = self.native_id = 0
        """The ids of the real thread. They are 0 until a real thread has taken up the job."""
        self.gate = allocate_lock()
        """The thread sleeps on this lock. It is released to give the thread the baton."""
        self.gate.acquire()
        self.is_parked = False
        """Whether the thread is asleep on its gate, or is moving the clock while it waits."""
        self.wait: Wait | None = None
        self.error: Exception | None = None
        """An error for the thread to raise when it wakes."""
        self.is_background = False
        """Whether the thread has not used the simulation. The clock does not wait for it."""
        self.is_job = False
        self.is_timer = False
        """Whether this is a `threading.Timer`, which is sure to act when its time is up."""
        self.is_unmanaged = False
        """While this is set, the thread's locks and sleeps are plain real ones."""
        self.lost_baton = False
        """Whether the baton has ever been taken from the thread."""
        self.waited_s = 0.0
        """The real time that the thread has spent in sleeps and timed waits since its last call."""
        self.clock_reads = 0, 0
        """A simulated time, and how often the thread has read it through `time`."""
        self.has_left = False


class _Memberships(list[HostThread]):
    """The simulations that one real thread is in, with the innermost last."""

    def __del__(self) -> None:
        for thread in self:  # The real thread has ended without leaving.
            if not thread.has_left and thread.ident == get_ident():
                thread.runtime.baton.remove(thread)


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.memberships = _Memberships()


_of_thread = _OfThread()


def memberships() -> list[HostThread]:
    """Return the calling thread's records, with that of the innermost simulation last."""
    found = _of_thread.memberships
    while found and found[-1].has_left:
        found.pop()
    return found


def bind(thread: HostThread) -> None:
    """Make `thread` the record of the calling thread."""
    thread.ident = get_ident()
    thread.native_id = get_native_id()
    memberships().append(thread)


class OnDemand(NamedTuple):
    """Under `npuloop run`: the simulation that is opened when the program first needs one."""

    open: Callable[[], object]
    patches_time: bool


_inherited: list[ContextVar[Any]] = []


def inherited_variable(name: str, default: _Value) -> ContextVar[_Value]:
    """Make a context variable that the run's new threads inherit from their starter."""
    _inherited.append(variable := ContextVar(name, default=default))
    return variable


def inherited_values() -> dict[ContextVar[Any], Any]:
    return {variable: variable.get() for variable in _inherited}


@contextlib.contextmanager
def inheriting(values: dict[ContextVar[Any], Any]) -> Iterator[None]:
    with contextlib.ExitStack() as scope:
        for variable, value in values.items():
            scope.callback(variable.reset, variable.set(value))
        yield


on_demand: ContextVar[OnDemand | None] = inherited_variable("npuloop.on_demand", None)


def calling_thread(may_open: bool = False) -> HostThread | None:
    """Return the calling thread, if a simulation decides when it runs.

    With `may_open`, the simulation of `npuloop run` is opened if the thread is in no other.
    """
    found = _of_thread.memberships
    if found and found[-1].has_left:
        memberships()
    if not found and may_open and (command := on_demand.get()):
        command.open()
    if not found or found[-1].is_unmanaged or found[-1].runtime.baton.foreign_loop:
        return None
    return found[-1]


def _after_fork() -> None:
    """A forked child has only one thread, and nobody to share a baton with."""
    for thread in memberships():
        thread.runtime.baton.forget_other_threads(thread)
        thread.is_unmanaged = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
