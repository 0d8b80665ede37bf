"""Turns whatever stops a command into a short message and an exit status."""

import contextlib
import errno
import os
import sys
from concurrent.futures import BrokenExecutor

import typer

from ...device.errors import CaptureError, DeadlockError, NpuError, TaskError
from ...device.text import printable
from ...scheduler.check.findings import CheckError

EXPECTED = (NpuError, typer.TyperException, OSError, MemoryError, BrokenExecutor, SystemExit)
"""Any other error is a bug in npuloop, so it keeps its traceback."""

_FAILED_PROGRAM = (CaptureError, CheckError, DeadlockError, TaskError)
"""These are reports of several lines."""
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF)
_CLOSED_PIPE = 141  # what a shell shows for a program that SIGPIPE has ended


def report_failure(error: BaseException) -> int:
    """Print why a command has stopped, and return the exit status."""
    # typer and rich turn a closed pipe into SystemExit, and `replacing` turns it into an NpuError.
    if isinstance(error, BrokenPipeError) or isinstance(error.__context__, BrokenPipeError):
        return _CLOSED_PIPE
    if isinstance(error, SystemExit):
        raise error
    has_program_failed = isinstance(error, _FAILED_PROGRAM)
    text = str(error) if has_program_failed else printable(_reason(error))
    with contextlib.suppress(OSError):  # Standard error may be full too.
        print(f"npuloop: {text}", file=sys.stderr)
    return 1 if has_program_failed else 2


def _reason(error: BaseException) -> str:
    if isinstance(error, typer.TyperException):
        return error.format_message()
    if isinstance(error, MemoryError):
        return "this computer has run out of memory"
    if isinstance(error, BrokenExecutor):
        return "a worker process has died: it crashed, was killed or ran out of memory"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, OSError) and error.errno in _WRITE_ERRORS:
        return f"cannot write to standard output: {error.strerror}"
    return str(error)


def replace_closed_output() -> None:
    """If standard output is closed, make printing fail. Python would drop the text silently."""
    if sys.stdout is None:
        sys.stdout = os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")


def drop_unwritable_output() -> None:
    """Python flushes both streams at exit. If that failed, it would print an error of its own."""
    for stream in filter(None, (sys.__stdout__ or sys.stdout, sys.__stderr__)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
