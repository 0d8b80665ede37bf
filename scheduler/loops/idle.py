"""An idle loop, as the thread that moves the clock sees it."""

import asyncio
import selectors
import weakref
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from ..host.driver import IdleLoop
from ..host.runtime import Runtime
from .asyncio_internals import AnyTask, is_sleep, waiting_on
from .peers import Peer, own_sockets

if TYPE_CHECKING:
    from .virtual import VirtualLoop


class OwnFutures(weakref.WeakSet[Future[Any]]):
    """The concurrent futures that a job or a task of the simulation will complete."""


def own_futures(runtime: Runtime) -> OwnFutures:
    return runtime.slots.setdefault(OwnFutures, OwnFutures())


class WatchingSelector(selectors.DefaultSelector):  # type: ignore[misc,valid-type,unused-ignore]
    """A selector that remembers who is at the other end of each file."""

    def __init__(self) -> None:
        super().__init__()
        self.peers: dict[int, Peer | None] = {}
        """A peer is None until someone has asked for it."""
        self.kinds: set[Peer] | None = None
        """The kinds of peer in `peers`, or None if a file has come or gone since."""

    def register(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        key: selectors.SelectorKey = super().register(fileobj, events, data)
        self.peers[key.fd] = None
        self.kinds = None
        return key

    def unregister(self, fileobj: Any) -> selectors.SelectorKey:
        key: selectors.SelectorKey = super().unregister(fileobj)
        self.peers.pop(key.fd, None)
        self.kinds = None
        return key


class IdleVirtualLoop(IdleLoop):
    def __init__(self, loop: "VirtualLoop", selector: WatchingSelector) -> None:
        self._loop = loop
        self._selector = selector
        self.wrapped_futures: set[Future[Any]] = set()
        """The unfinished concurrent futures that futures of the loop stand for."""
        self.subprocesses = weakref.WeakSet[asyncio.SubprocessTransport]()

    def fileno(self) -> int | None:
        return self._selector.fileno() if hasattr(self._selector, "fileno") else None

    def has_input(self) -> bool:
        try:
            return bool(self._selector.select(0))
        except (OSError, ValueError, KeyError):  # The loop has woken, and is changing its files.
            return False

    def notify(self) -> None:
        self._loop.notify()

    def expects_answer(self) -> bool:
        return Peer.OUTSIDE in (self._selector.kinds or ()) or self.awaits_outside_work()

    def awaits_outside_work(self) -> bool:
        """Return whether a subprocess may end, or an outside thread complete a wrapped future."""
        runtime = self._loop.runtime
        if self.subprocesses and any(each.get_returncode() is None for each in self.subprocesses):
            return True
        if not self.wrapped_futures:
            return False
        own = own_futures(runtime)
        is_foreign = any(future not in own for future in list(self.wrapped_futures))
        return is_foreign and runtime.baton.real_time.has_outside_threads()

    def is_listening(self) -> bool:
        return Peer.ANYONE in (self._selector.kinds or ())

    def has_timeout(self) -> bool:
        return not all(map(is_sleep, self._loop.pending_timers()))

    def has_stuck_task(self, since_ns: int) -> bool:
        loop = self._loop
        if any(timer.wake.queued_ns <= since_ns for timer in loop.pending_timers()):
            return False  # This timer is no heartbeat, and may yet wake the task.

        def is_alive(task: AnyTask, seen: set[AnyTask]) -> bool:
            if (loop.strand(task).paused_ns or 0) > since_ns:
                return True
            seen.add(task)
            return any(is_alive(each, seen) for each in waiting_on(task)[1] if each not in seen)

        return not all(is_alive(task, set()) for task in loop.unfinished())

    def look_up_peers(self) -> None:
        """The loop calls this before it becomes idle."""
        selector = self._selector
        if selector.kinds is None:
            peers, own = selector.peers, own_sockets(self._loop.runtime)
            for file in [file for file, peer in peers.items() if peer is None]:
                peers[file] = own.peer_of(file, peers)
            selector.kinds = {peer for peer in peers.values() if peer}
