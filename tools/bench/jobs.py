"""Measures what the ranks of a job cost beyond their own work. It needs Linux."""

import contextlib
import ctypes
import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from .measure import Figure, Timed, medians

_SET_CHILD_SUBREAPER = 36
_COMMAND = "import sys, npuloop.tools.cli as cli; sys.exit(cli.main())"


def figures(program: Path, rounds: int) -> Iterator[Figure]:
    # The coordinator outlives the rank that started it. Its time counts only if we inherit it.
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    sizes = ("8", "--ranks", "0"), ("8",), ("1024", "--ranks", "0")
    lone, eight, cluster = medians(rounds, *(_job(program, size) for size in sizes))
    yield Figure("8 ranks / 8 times a lone rank", 8 * lone, eight, 1.5)
    yield Figure("One rank that stands for 1,024 / a lone rank", lone, cluster, 2)


def _job(program: Path, size: tuple[str, ...]) -> Timed:
    def cpu_seconds() -> float:
        start = _children_cpu_seconds()
        arguments = ["run", "--no-values", "--nproc", *size, str(program)]
        subprocess.run(
            [sys.executable, "-c", _COMMAND, *arguments], check=True, capture_output=True
        )
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        return _children_cpu_seconds() - start

    return cpu_seconds


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
