"""Tells the files whose other end is in the simulation from those whose other end is outside."""

import contextlib
import os
import socket
import stat
import weakref
from _socket import socket as RawSocket
from collections.abc import Callable, Collection, Iterator
from enum import Enum, auto
from typing import Any

from ..host.runtime import Runtime


class Peer(Enum):
    INSIDE = auto()
    OUTSIDE = auto()
    ANYONE = auto()
    """The socket is listening, or is a datagram socket with no fixed peer."""


_Link = tuple[Any, Any]
"""A socket's own address, and its peer's address or None if it takes any peer."""
_LOOPBACK = ("127.0.0.1", "::1")
_VERDICTS_KEPT = 10_000


class OwnSockets:
    """The sockets that the simulation's threads have made. They are kept in `runtime.slots`."""

    def __init__(self) -> None:
        self._links = weakref.WeakKeyDictionary[socket.socket, _Link | None]()
        """Each socket, with its link once it is connected."""
        self._twins = weakref.WeakValueDictionary[int, socket.socket]()
        """Maps the inode of each end of a `socketpair` to the other end."""
        self._verdicts: dict[tuple[int, _Link], Peer] = {}
        """The peers of connected sockets, by inode and link."""

    def add(self, new: socket.socket) -> None:
        self._links[new] = None

    def add_pair(self, one: socket.socket, other: socket.socket) -> None:
        for end, twin in ((one, other), (other, one)):
            self._twins[_inode(end.fileno(), stat.S_ISSOCK)] = twin

    def peer_of(self, file: int, watched: Collection[int]) -> Peer:
        """Say who is at the other end of a file. `watched` are all the files of its loop."""
        if inode := _inode(file, stat.S_ISFIFO):
            ends = sum(_inode(each, stat.S_ISFIFO) == inode for each in watched)
            return Peer.INSIDE if ends > 1 else Peer.OUTSIDE
        inode = _inode(file, stat.S_ISSOCK)
        if inode and (twin := self._twins.get(inode)):
            return Peer.INSIDE if twin.fileno() >= 0 else Peer.OUTSIDE
        if (link := _link(file)) is None:
            return Peer.OUTSIDE
        if link[1] is None:
            return Peer.ANYONE
        if len(self._verdicts) > _VERDICTS_KEPT:
            self._verdicts.clear()
        if (inode, link) not in self._verdicts:
            is_inside = _has_other_end(link, self._own_links()) or _has_other_end(
                link, set(map(_link, watched))
            )
            self._verdicts[inode, link] = Peer.INSIDE if is_inside else Peer.OUTSIDE
        return self._verdicts[inode, link]

    def _own_links(self) -> set[_Link | None]:
        links = set()
        for each, link in list(self._links.items()):
            if link is None and (link := _link(each.fileno())) and link[1] is not None:
                self._links[each] = link
                _send_at_once(each, link)
            links.add(link)
        return links


def own_sockets(runtime: Runtime) -> OwnSockets:
    return runtime.slots.get(OwnSockets) or runtime.slots.setdefault(OwnSockets, OwnSockets())


def _has_other_end(link: _Link, links: set[_Link | None]) -> bool:
    here, there = link
    # A server that listens inside the simulation may not have accepted the connection yet.
    candidates = [(there, here), (there, None)]
    if isinstance(there, tuple) and there[0] in _LOOPBACK:
        candidates += [((host, there[1]), None) for host in ("0.0.0.0", "::")]
    return here != there and not links.isdisjoint(candidates)


def _send_at_once(end: socket.socket, link: _Link) -> None:
    """Nagle's algorithm holds a small write back for 40 real ms, which the clock would skip."""
    if isinstance(link[1], tuple) and link[1][0] in _LOOPBACK:
        with contextlib.suppress(OSError):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _inode(file: int, is_of_kind: Callable[[int], bool]) -> int:
    try:
        status = os.fstat(file)
    except OSError:
        return 0
    return status.st_ino if is_of_kind(status.st_mode) else 0


def _link(file: int) -> _Link | None:
    """Return None for a file that is no socket, and for a socket that is still connecting."""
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
