"""Tells the files whose other end is in the simulation from those whose other end is outside."""

import contextlib
import os
import socket
import stat
import weakref
from _socket import socket as RawSocket
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any

from ..host.runtime import Runtime


class Peer(Enum):
    INSIDE = auto()
    OUTSIDE = auto()
    ANYONE = auto()
    """The socket is listening, or is a datagram socket with no fixed peer."""


class OwnSockets:
    """The sockets that the simulation's threads have made."""

    def __init__(self) -> None:
        self.all = weakref.WeakSet[socket.socket]()
        self.twins = weakref.WeakKeyDictionary[socket.socket, weakref.ref[socket.socket]]()
        """Maps each end of a `socketpair` to the other."""


def own_sockets(runtime: Runtime) -> OwnSockets:
    return runtime.slots.get(OwnSockets) or runtime.slots.setdefault(OwnSockets, OwnSockets())


def find_peers(runtime: Runtime, files: Iterable[int], watched: Iterable[int]) -> dict[int, Peer]:
    """Say who is at the other end of each of `files`. `watched` are all the loop's files."""
    own, watched = own_sockets(runtime), list(watched)
    paired = {
        end.fileno()
        for end, twin in list(own.twins.items())
        if (other := twin()) and other.fileno() >= 0
    }
    links = {_link(file) for file in {*watched, *(each.fileno() for each in list(own.all))}}
    inodes = Counter(_pipe_inode(file) for file in watched)

    def peer_of(file: int) -> Peer:
        if inode := _pipe_inode(file):
            return Peer.INSIDE if inodes[inode] > 1 else Peer.OUTSIDE
        if file in paired:
            return Peer.INSIDE
        if (link := _link(file)) is None:
            return Peer.OUTSIDE
        here, there = link
        if there is None:
            return Peer.ANYONE
        # A server that listens inside the simulation may not have accepted the connection yet.
        is_inside = (there, here) in links or (there, None) in links
        if isinstance(there, tuple) and there[0] in ("127.0.0.1", "::1"):
            is_inside |= any(((host, there[1]), None) in links for host in ("0.0.0.0", "::"))
        return Peer.INSIDE if is_inside and here != there else Peer.OUTSIDE

    return {file: peer_of(file) for file in files}


def _pipe_inode(file: int) -> int | None:
    try:
        status = os.fstat(file)
    except OSError:
        return None
    return status.st_ino if stat.S_ISFIFO(status.st_mode) else None


def _link(file: int) -> tuple[Any, Any] | None:
    """Return a socket's own address, and its peer's or None if it takes any peer.

    Return None for anything else, such as a socket that is still connecting.
    """
    try:
        with _borrowed(file) as end:
            here = _plain(end.getsockname())
            with contextlib.suppress(OSError):
                return here, _plain(end.getpeername())
            if end.type != socket.SOCK_STREAM:
                return here, None
            return (here, None) if end.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) else None
    except (OSError, ValueError):
        return None


@contextlib.contextmanager
def _borrowed(file: int) -> Iterator[RawSocket]:
    end = RawSocket(fileno=file)
    try:
        yield end
    finally:
        end.detach()


def _plain(address: Any) -> Any:
    """Drop what IPv6 adds to an address, so that both ends of a connection spell it alike."""
    if isinstance(address, tuple) and isinstance(address[0], str):
        return address[0].removeprefix("::ffff:"), *address[1:2]
    return address
