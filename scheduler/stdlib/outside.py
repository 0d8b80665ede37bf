"""Notes what connects the simulation's loops to the world: sockets, and wrapped futures."""

import asyncio
import concurrent.futures
import socket
from typing import Any

from ..host.thread import calling_thread
from ..loops.idle import own_futures
from ..loops.peers import own_sockets
from ..loops.virtual import VirtualLoop
from .patching import Patch, wrapping


def _new_socket(original: Any, new: socket.socket, *args: Any, **named: Any) -> None:
    original(new, *args, **named)
    if thread := calling_thread():
        own_sockets(thread.runtime).add(new)


def _new_socket_pair(original: Any, *args: Any, **named: Any) -> Any:
    one, other = original(*args, **named)
    if thread := calling_thread():
        own_sockets(thread.runtime).add_pair(one, other)
    return one, other


def _chain_future(original: Any, source: Any, destination: Any) -> None:
    """asyncio links futures by this function, in `wrap_future` and `run_coroutine_threadsafe`."""
    original(source, destination)
    if isinstance(source, concurrent.futures.Future) and (loop := _virtual_loop_of(destination)):
        wrapped = loop.idle.wrapped_futures
        wrapped.add(source)
        source.add_done_callback(wrapped.discard)
    if isinstance(destination, concurrent.futures.Future) and (loop := _virtual_loop_of(source)):
        own_futures(loop.runtime).add(destination)


def _virtual_loop_of(future: Any) -> VirtualLoop | None:
    loop = future.get_loop() if asyncio.isfuture(future) else None
    return loop if isinstance(loop, VirtualLoop) else None


def _new_event_loop(original: Any) -> Any:
    """A loop that one of the run's other threads makes is in simulated time too."""
    thread = calling_thread()
    if thread and thread is not thread.runtime.baton.main:
        return VirtualLoop(thread.runtime)
    return original()


def patches() -> list[Patch]:
    return [
        (socket.socket, "__init__", wrapping(_new_socket)),
        (socket, "socketpair", wrapping(_new_socket_pair)),
        (asyncio.futures, "_chain_future", wrapping(_chain_future)),
        (asyncio, "new_event_loop", wrapping(_new_event_loop)),
        (asyncio.events, "new_event_loop", wrapping(_new_event_loop)),
    ]
