"""Describes the error that has ended a program."""

import traceback

from ...device.errors import DeadlockError, NpuError
from ...scheduler.check.findings import CheckError
from ...scheduler.core.sites import is_library


class JobError(NpuError):
    """Ranks have failed. The message has their lines."""


def _user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_library(frame)
    ]
    return traceback.StackSummary.extract(frames)


def describe(error: BaseException) -> str:
    """Describe an error. One that is not npuloop's gets the program's part of its traceback."""
    frames, notes = _user_frames(error), getattr(error, "__notes__", ())
    if isinstance(error, SystemExit):
        return (
            f"the program exited with {error.code}" if isinstance(error.code, int) else str(error)
        )
    if isinstance(error, BaseExceptionGroup):
        return "\n".join([*map(describe, error.exceptions), *notes])
    if isinstance(error, NpuError):
        placed = not frames or isinstance(error, CheckError | DeadlockError | JobError)
        at = "" if placed else f"{frames[-1].filename}:{frames[-1].lineno}: "
        return "\n".join([f"{at}{error}", *notes])
    report = traceback.TracebackException.from_exception(error)
    report.stack = traceback.StackSummary.from_list(frames)
    return "".join(report.format()).rstrip()
