"""`npuloop run --nproc`: starts a process for each rank, as torchrun would, and sees them end."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from time import monotonic, sleep

from ...device.chip import load_chip
from ...scheduler.api.context import Launcher, exploring
from .errors import JobError

JOB_NAME = "job"
RANKS_VARIABLE = "NPULOOP_RANKS"
_POLL_S = 0.02
_GRACE_S = 10.0
"""After a rank has failed, the others get this long to stop by themselves and say where."""


def store_path(folder: Path, number: int) -> Path:
    """The ranks' store is a file, since torch's own server would listen on every interface."""
    return folder / f"store{number}"


def run_ranks(command: Launcher, arguments: list[str], size: int, ranks: Sequence[int]) -> None:
    """Run `arguments` once for each of `ranks`. Raise if one ends with no word on its failure."""
    assert command.folder
    with contextlib.ExitStack() as scope:
        # A rank ends itself when this pipe closes, even if this process is killed.
        reader, writer = os.pipe()
        scope.callback(os.close, writer)
        scope.callback(os.close, reader)
        shared = _shared_variables(command, size, ranks)
        processes = {}
        for rank in ranks:
            processes[rank] = process = subprocess.Popen(
                [*arguments, str(reader)],
                env=_variables_of(command, rank, shared),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if exploring.get() else None,
                pass_fds=[reader],
                start_new_session=True,
            )
            scope.callback(_kill, process)
        if causes := _wait(processes, command.folder):
            raise JobError("\n".join(causes))


def _shared_variables(command: Launcher, size: int, ranks: Sequence[int]) -> dict[str, str]:
    defaults = command.defaults
    node_size = defaults.get("devices") or load_chip(defaults.get("chip", "910B2")).server_cards
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {
        "WORLD_SIZE": size, "ROLE_WORLD_SIZE": size, "LOCAL_WORLD_SIZE": min(size, node_size),
        "GROUP_WORLD_SIZE": -(-size // node_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port,
        "ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0, RANKS_VARIABLE: ",".join(map(str, ranks)),
    }  # fmt: skip
    unless_set = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    return unless_set | dict(os.environ) | {name: str(each) for name, each in variables.items()}


def _variables_of(command: Launcher, rank: int, shared: dict[str, str]) -> dict[str, str]:
    """As in a real job, each rank has its own order of sets. Here the seed decides it."""
    node, place = divmod(rank, int(shared["LOCAL_WORLD_SIZE"]))
    hash_seed = (command.defaults.get("seed", 0) * int(shared["WORLD_SIZE"]) + rank + 1) % 2**32
    own = {"RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": place, "GROUP_RANK": node}
    return {"PYTHONHASHSEED": str(hash_seed)} | shared | {k: str(v) for k, v in own.items()}


def _wait(processes: dict[int, subprocess.Popen[bytes]], folder: Path) -> list[str]:
    """Return how each rank ended that could not say so itself."""

    def has_file(rank: int, suffix: str) -> bool:
        return (folder / f"{JOB_NAME}-{rank}.{suffix}").exists()

    causes: list[str] = []
    running, absent, deadline_s = dict(processes), [], None
    while running and (deadline_s is None or monotonic() < deadline_s):
        sleep(_POLL_S)
        for rank, status in [(rank, each.poll()) for rank, each in running.items()]:
            if status is None:
                continue
            del running[rank]
            if status < 0:
                causes.append(f"rank {rank} was killed by {signal.Signals(-status).name}")
            elif status and not has_file(rank, "report"):
                causes.append(f"rank {rank} exited with {status}")
            if status and deadline_s is None:
                deadline_s = monotonic() + _GRACE_S
            if not has_file(rank, "partial"):
                absent.append((rank, status))
        if absent and running and store_path(folder, 0).exists():
            never = "ended without calling init_process_group, in which the others wait"
            return causes + [f"rank {rank} {never}" for rank, status in absent if not status]
    return causes


def _kill(process: subprocess.Popen[bytes]) -> None:
    """The rank's own children, such as the workers of a DataLoader, go with it."""
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
