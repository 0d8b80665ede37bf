"""How a rank reaches the coordinator: over a socket, or directly if no other rank runs."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import warnings
from typing import Protocol

import msgspec

from .coordinator import Coordinator
from .messages import Answer, FromRank, Job, Upload
from .server import GREETING, Setup, to_connection

_LOOPBACK = "127.0.0.1"
_SERVE = f"from {__package__}.server import main; main()"


class Channel(Protocol):
    """An `OSError` or an `EOFError` means that the coordinator is gone."""

    def send(self, message: FromRank) -> None: ...
    def has_answer(self, timeout_s: float) -> bool: ...
    def receive(self) -> Answer: ...
    def close(self) -> None: ...


class Address(msgspec.Struct, frozen=True):
    host: str
    port: int
    token: str


class DirectChannel:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._coordinator = Coordinator([rank], watchdog_s=0)
        self._answers: dict[int, Answer] = {}

    def send(self, message: FromRank) -> None:
        if not isinstance(message, Upload):
            self._coordinator.receive(self._rank, message)

    def has_answer(self, timeout_s: float) -> bool:
        self._answers = self._answers or self._coordinator.answers(0)
        return bool(self._answers)

    def receive(self) -> Answer:
        self.has_answer(0)
        return self._answers.pop(self._rank)

    def close(self) -> None:
        pass


class SocketChannel:
    def __init__(self, address: Address, rank: int) -> None:
        self.address = address
        plain = socket.create_connection((address.host, address.port))
        plain.sendall(GREETING.pack(address.token.encode(), rank))
        self._connection = to_connection(plain)
        self._decoder = msgspec.msgpack.Decoder(Answer)

    def send(self, message: FromRank) -> None:
        self._connection.send_bytes(msgspec.msgpack.encode(message))

    def has_answer(self, timeout_s: float) -> bool:
        return self._connection.poll(timeout_s)

    def receive(self) -> Answer:
        return self._decoder.decode(self._connection.recv_bytes())

    def close(self) -> None:
        self._connection.close()


def start_coordinator(job: Job, watchdog_s: float, public_host: str | None) -> SocketChannel:
    """Start the coordinator's process, and connect to it as the lowest rank.

    It listens only on loopback, unless other machines must reach it at `public_host`.
    """
    token = secrets.token_hex(16)
    with socket.create_server(
        ("" if public_host else _LOOPBACK, 0), backlog=len(job.ranks)
    ) as listener:
        address = Address(_LOOPBACK, listener.getsockname()[1], token)
        channel = SocketChannel(address, job.ranks[0])
        channel.address = Address(public_host or _LOOPBACK, address.port, token)
        setup = Setup(listener.fileno(), token, job, watchdog_s)
        _spawn(setup)
    return channel


def _spawn(setup: Setup) -> None:
    """The process outlives this rank if the others do, so nobody waits for it."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _SERVE],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        pass_fds=[setup.listener],
        start_new_session=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert process.stdin
    with contextlib.closing(process.stdin):
        process.stdin.write(msgspec.json.encode(setup))
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        del process
