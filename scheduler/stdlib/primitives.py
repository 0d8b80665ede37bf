"""Makes the queues, locks and events of asyncio, anyio and threading report their hand-overs.

A hand-over that suspends its taker is also seen through the wake-up. These stand-ins cover the one
that does not: an item that was already in the queue, or a lock that was free.
"""

import asyncio
import concurrent.futures
import functools
import inspect
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from anyio import EndOfStream, WouldBlock

from ..host.handovers import Stamp, channel_of, give, stamp_of, take, take_over
from ..host.thread import HostThread, calling_thread
from ..loops.futures import TrackedFuture
from ..loops.virtual import VirtualLoop
from .patching import Patch, Replacer, calling_package, stand_in_class

_After = Callable[[HostThread, Any, Any], object]
"""Gets the thread, the object whose method was called, and the method's result."""


def _before(action: Callable[[HostThread, Any], object]) -> Replacer:
    def replacer(original: Any) -> Any:
        @functools.wraps(original)
        def method(self: Any, *args: Any, **named: Any) -> Any:
            if thread := calling_thread():
                action(thread, self)
            return original(self, *args, **named)

        return method

    return replacer


def _after(action: _After) -> Replacer:
    def replacer(original: Any) -> Any:
        @functools.wraps(original)
        def method(self: Any, *args: Any, **named: Any) -> Any:
            result = original(self, *args, **named)
            if thread := calling_thread():
                action(thread, self, result)
            return result

        @functools.wraps(original)
        async def async_method(self: Any, *args: Any, **named: Any) -> Any:
            result = await original(self, *args, **named)
            if thread := calling_thread():
                action(thread, self, result)
            return result

        return async_method if inspect.iscoroutinefunction(original) else method

    return replacer


def _take_unless_failed(thread: HostThread, owner: Any, result: Any) -> None:
    if result is not False:
        take(thread, owner)


def _see_if_set(thread: HostThread, event: Any, is_set: bool) -> None:
    if is_set:
        take(thread, event, is_wait=False)


def _hear_from_anyone(thread: HostThread, stream: Any, data: Any) -> None:
    """Bytes that come through a socket or a pipe may carry news of any wait."""
    thread.runtime.assume_all_known(thread.strand)


def _give_permit(thread: HostThread, semaphore: Any) -> None:
    if calling_package(2) == "queue":  # Each item of a `SimpleQueue` has its own stamp.
        return
    channel, stamp = channel_of(thread, semaphore), stamp_of(thread)
    channel.add(stamp)
    channel.push(None, stamp)


def _take_permit(thread: HostThread, semaphore: Any, result: Any) -> None:
    """The taker waits for one release. But permits are alike, so it is ordered after them all."""
    if result is not False:
        channel = channel_of(thread, semaphore)
        take_over(thread, channel.pop(None, keep=semaphore._value))
        take_over(thread, channel.latest, is_wait=False)


def _is_own_condition() -> bool:
    return calling_package(3) not in sys.stdlib_module_names


def _enter_condition(thread: HostThread, condition: Any, result: Any) -> None:
    if _is_own_condition():
        take(thread, condition)


def _exit_condition(thread: HostThread, condition: Any) -> None:
    if _is_own_condition():
        give(thread, condition)


class _Queues:
    """Stand-ins for one family of queues. Each item carries the stamp of its own put."""

    def __init__(
        self,
        state_of: Callable[[Any], Any],
        free_places: Callable[[Any], float | None],
        keeps_item: Callable[[Any], bool] = lambda _: True,
    ) -> None:
        """`free_places` gives None for a queue that has no limit."""
        self._state_of = state_of
        self._free_places = free_places
        self._keeps_item = keeps_item

    def put(self, original: Any) -> Any:
        @functools.wraps(original)
        def put(owner: Any, item: Any, *args: Any, **named: Any) -> Any:
            if not (thread := calling_thread()):
                return original(owner, item, *args, **named)
            state = self._state_of(owner)
            items, stamp = channel_of(thread, state, "items"), stamp_of(thread)
            items.add(stamp)
            if is_kept := self._keeps_item(state):
                items.push(id(item), stamp)
            try:
                result = original(owner, item, *args, **named)
            except BaseException:
                if is_kept and calling_package(1) == "anyio":  # Its `send` waits with the item.
                    channel_of(thread, state, "waiting").push(id(item), stamp)
                elif is_kept:
                    items.pop(id(item), newest=True)
                raise
            if (free := self._free_places(state)) is not None:  # The put needed an earlier get.
                take_over(thread, channel_of(thread, state, "room").pop(None, keep=int(free)))
            return result

        return put

    def send(self, original: Any) -> Any:
        """anyio's `send`, whose item a receiver moves into the buffer if the sender has to wait."""

        @functools.wraps(original)
        async def send(owner: Any, item: Any) -> None:
            if not (thread := calling_thread()):
                await original(owner, item)
                return
            state = self._state_of(owner)
            waiting = channel_of(thread, state, "waiting")
            try:
                await original(owner, item)
            except BaseException:
                if waiting.pop(id(item)):
                    channel_of(thread, state, "items").pop(id(item), newest=True)
                raise
            if waiting.pop(id(item)) and (free := self._free_places(state)) is not None:
                take_over(thread, channel_of(thread, state, "room").pop(None, keep=int(free)))

        return send

    def got(self, thread: HostThread, owner: Any, item: Any) -> None:
        state = self._state_of(owner)
        items = channel_of(thread, state, "items")
        stamp: Stamp | None = items.pop(id(item)) or items.latest
        take_over(thread, stamp)
        if self._free_places(state) is not None:
            channel_of(thread, state, "room").push(None, stamp_of(thread))


def _free_places_in_queue(owner: Any) -> float | None:
    return max(owner.maxsize - owner.qsize(), 0) if owner.maxsize > 0 else None


def _free_places_in_stream(state: Any) -> float | None:
    limit = state.max_buffer_size
    return None if limit == float("inf") else max(limit - len(state.buffer), 0)


def _end_of_task_group(original: Any) -> Any:
    @functools.wraps(original)
    async def __aexit__(group: Any, *raised: Any) -> Any:
        try:
            return await original(group, *raised)
        finally:
            del raised  # A traceback would otherwise keep the exception alive through this frame.
            if thread := calling_thread():
                take(thread, group, is_wait=False)

    return __aexit__


def _future_class(original: Any) -> type:
    def create(*, loop: Any = None) -> Any:
        is_ours = isinstance(loop or asyncio._get_running_loop(), VirtualLoop)
        return TrackedFuture(loop=loop) if is_ours else original(loop=loop)

    return stand_in_class(original, create)


def _gathered(original: Any) -> Any:
    """The result of `gather` is a future of asyncio's own, which ends after all its children."""

    def method(future: Any) -> Any:
        for child in future._children if asyncio.futures.Future.done(future) else ():
            child.done()  # This orders the caller after the child.
        return original(future)

    return method


def _take_lock_of(thread: HostThread, condition: Any, result: Any) -> None:
    """A condition that is older than the run is bound to the original methods of its lock."""
    take(thread, condition._lock)


def _end_of_stream(original: Any) -> Any:
    @functools.wraps(original)
    def receive_nowait(stream: Any) -> Any:
        try:
            return original(stream)
        except EndOfStream:
            if thread := calling_thread():
                take(thread, stream._state, "closed")
            raise
        except WouldBlock:  # A receiver that waits makes room for one item.
            if (thread := calling_thread()) and not stream._state.max_buffer_size:
                channel_of(thread, stream._state, "room").push(None, stamp_of(thread))
            raise

    return receive_nowait


def patches() -> list[Patch]:
    from anyio._backends import _asyncio as anyio  # This is slow to import.
    from anyio._core._synchronization import EventAdapter
    from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

    queues = _Queues(lambda owner: owner, _free_places_in_queue)
    simple_queues = _Queues(lambda owner: owner, lambda _: None)
    streams = _Queues(
        lambda owner: owner._state,
        _free_places_in_stream,
        lambda state: not state.waiting_receivers,  # A receiver that waits gets the item directly.
    )
    gives, takes, hears = _before(give), _after(_take_unless_failed), _after(_hear_from_anyone)
    gives_permit, takes_permit = _before(_give_permit), _after(_take_permit)
    methods: dict[Any, dict[str, Replacer]] = {
        asyncio: {"Future": _future_class},
        asyncio.tasks._GatheringFuture: dict.fromkeys(  # type: ignore[attr-defined]
            ("__await__", "done", "result"), _gathered
        ),
        asyncio.TaskGroup: {"__aexit__": _end_of_task_group},
        asyncio.Lock: {"_wake_up_first": gives, "acquire": takes},
        asyncio.Condition: dict.fromkeys(("__aenter__", "wait"), _after(_take_lock_of)),
        asyncio.Event: {"set": gives, "wait": takes, "is_set": _after(_see_if_set)},
        asyncio.Semaphore: {"release": gives_permit, "acquire": takes_permit},
        asyncio.Queue: {
            "put_nowait": queues.put,
            "get_nowait": _after(queues.got),
            "task_done": gives,
            "join": takes,
        },
        asyncio.StreamReader: dict.fromkeys(("read", "readuntil", "readexactly"), hears),
        VirtualLoop: dict.fromkeys(("sock_recv", "sock_recv_into", "sock_recvfrom"), hears),
        anyio.TaskGroup: {"__aexit__": _end_of_task_group},
        anyio.Lock: {"release": gives, "acquire": takes, "acquire_nowait": takes},
        EventAdapter: {"set": gives, "wait": takes, "is_set": _after(_see_if_set)},
        anyio.CapacityLimiter: {
            "release_on_behalf_of": gives,
            "acquire_on_behalf_of_nowait": takes,
            "acquire_on_behalf_of": takes,
        },
        anyio.Semaphore: {
            "release": gives_permit,
            "acquire": takes_permit,
            "acquire_nowait": takes_permit,
        },
        anyio.SocketStream: {"receive": hears},
        anyio.UNIXSocketStream: {"receive": hears},
        MemoryObjectSendStream: {
            "send_nowait": streams.put,
            "send": streams.send,
            "close": _before(lambda thread, stream: give(thread, stream._state, "closed")),
        },
        MemoryObjectReceiveStream: {
            "receive_nowait": lambda original: _after(streams.got)(_end_of_stream(original))
        },
        concurrent.futures.Future: {
            "set_result": gives,
            "set_exception": gives,
            "result": _after(lambda thread, future, _: take(thread, future, is_wait=False)),
            "done": _after(_see_if_set),
        },
        threading.Event: {"set": gives, "wait": takes, "is_set": _after(_see_if_set)},
        threading.Semaphore: {
            "release": gives_permit,
            "acquire": takes_permit,
            "__enter__": takes_permit,
        },
        threading.BoundedSemaphore: {"release": gives_permit},
        threading.Barrier: {"wait": lambda original: takes(gives(original))},
        threading.Condition: {
            "__enter__": _after(_enter_condition),
            "__exit__": _before(_exit_condition),
        },
        queue._PySimpleQueue: {  # type: ignore[attr-defined]
            "put": simple_queues.put,
            "get": _after(simple_queues.got),
        },
        queue.Queue: {
            "put": queues.put,
            "get": _after(queues.got),
            "task_done": gives,
            "join": takes,
        },
    }
    return [(owner, *each) for owner, replacers in methods.items() for each in replacers.items()]
