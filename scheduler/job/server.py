"""The coordinator's process. It ends when the last rank has closed its connection."""

import contextlib
import hmac
import selectors
import socket
import struct
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from time import monotonic

import msgspec

from .coordinator import Coordinator
from .messages import FromRank, Job, Leave, Upload

GREETING = struct.Struct("<32sI")
"""A rank begins with the job's token and its own number."""
_GREETING_TIMEOUT_S = 10
_TICK_S = 0.5


class Setup(msgspec.Struct):
    """What the process reads from its standard input."""

    listener: int
    token: str
    job: Job
    watchdog_s: float


def to_connection(plain: socket.socket) -> Connection:
    plain.settimeout(None)
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return Connection(plain.detach())


class _Server:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._coordinator = Coordinator(setup.job.ranks, setup.watchdog_s)
        self._decoder = msgspec.msgpack.Decoder(FromRank)
        self._connections: dict[int, Connection] = {}
        self._expected = set(setup.job.ranks)
        self._listener = socket.socket(fileno=setup.listener)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def run(self) -> None:
        """The rank that started this process has connected already."""
        self._accept()
        while self._connections:
            ready = self._selector.select(_TICK_S)
            while ready:  # All that has been said is read before anything is decided.
                for key, _ in ready:
                    if key.data is None:
                        self._accept()
                    else:
                        self._read(key.data)
                ready = self._selector.select(0)
            for rank, answer in self._coordinator.answers(monotonic()).items():
                with contextlib.suppress(OSError):  # The next read tells that the rank is gone.
                    self._connections[rank].send_bytes(msgspec.msgpack.encode(answer))

    def _accept(self) -> None:
        with self._listener.accept()[0] as caller, contextlib.suppress(OSError, struct.error):
            caller.settimeout(_GREETING_TIMEOUT_S)
            token, rank = GREETING.unpack(caller.recv(GREETING.size, socket.MSG_WAITALL))
            if hmac.compare_digest(token, self._setup.token.encode()) and rank in self._expected:
                self._expected.remove(rank)
                self._connections[rank] = to_connection(caller)
                self._selector.register(self._connections[rank], selectors.EVENT_READ, rank)
        if not self._expected:
            self._selector.unregister(self._listener)
            self._listener.close()

    def _read(self, rank: int) -> None:
        try:
            message = self._decoder.decode(self._connections[rank].recv_bytes())
        except (EOFError, OSError):
            self._selector.unregister(self._connections[rank])
            self._connections.pop(rank).close()
            message = Leave("has died")
        if not isinstance(message, Upload):
            self._coordinator.receive(rank, message)
        elif (job := self._setup.job).folder and message.suffix.isalpha():
            with contextlib.suppress(FileNotFoundError):  # The run has ended.
                draft = Path(job.folder, f"{job.name}-{rank}.upload")
                draft.write_bytes(message.data)
                draft.replace(draft.with_suffix(f".{message.suffix}"))


def main() -> None:
    _Server(msgspec.json.decode(sys.stdin.buffer.read(), type=Setup)).run()
