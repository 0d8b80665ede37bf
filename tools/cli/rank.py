"""The process of one rank under `npuloop run --nproc`."""

import itertools
import os
import signal
import sys
from _thread import start_new_thread
from collections.abc import Iterator
from typing import Any

import msgspec

from ..launcher.children import Child
from ..launcher.ranks import JOB_NAME, RANKS_VARIABLE, store_path
from .runner import Program, run_as_main


def main() -> None:
    program, lifeline = msgspec.json.decode(sys.argv[1], type=Program), int(sys.argv[2])
    start_new_thread(_end_with_parent, (lifeline,))
    child = Child()
    child.command.running_ranks = tuple(map(int, os.environ.pop(RANKS_VARIABLE).split(",")))
    child.reporter.become_rank(JOB_NAME, int(os.environ["RANK"]), lingers=False)
    sys.argv = [program.name, *program.arguments]
    sys.path.insert(0, str(program.folder))
    _meet_in_files(child)
    error = None
    try:
        variables = run_as_main(program)  # noqa: F841 (its tensors must outlive the run)
    except BaseException as raised:
        error = raised
    child.finish(error)
    sys.exit(int(error is not None))


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def _meet_in_files(child: Child) -> None:
    from torch.distributed import FileStore

    from ..pytorch.backend.private_c10d import rendezvous_handlers

    numbers = itertools.count()

    def rendezvous(url: str, **_: object) -> Iterator[tuple[Any, int, int]]:
        store = FileStore(str(store_path(child.folder, next(numbers))), -1)
        yield store, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    rendezvous_handlers["env"] = rendezvous
    if len(child.command.running_ranks) < int(os.environ["WORLD_SIZE"]):
        rendezvous_handlers["tcp"] = rendezvous  # Its server would wait for every rank.
