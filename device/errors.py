"""The errors that npuloop raises, and the vendor's numbers for them."""

import math
import numbers
from enum import Enum, IntEnum
from typing import Any, TypeVar

_Choice = TypeVar("_Choice", bound=Enum)


class Code(IntEnum):
    """The `aclError` values that have a counterpart here."""

    INVALID_PARAM = 100000
    UNSUPPORTED_DATA_TYPE = 100026
    RT_PARAM_INVALID = 107000
    INVALID_DEVICE = 107001
    WRONG_CONTEXT = 107003
    GRAPH_CONTEXT = 107004
    NO_TIMESTAMP = 107006
    MISALIGNED = 107008
    INVALID_HANDLE = 107017
    ABORTED = 107023
    CAPTURE_DEPENDENCY = 107024
    UNJOINED = 107025
    GRAPH_CAPTURING = 107026
    STREAM_CAPTURING = 107027
    EVENT_CAPTURED = 107028
    NOT_CAPTURING = 107029
    CAPTURE_MODE = 107030
    CAPTURE_IMPLICIT = 107031
    CAPTURE_CONFLICT = 107032
    TASK_GROUP = 107033
    CAPTURE_THREAD = 107038
    CAPTURE_PAGEABLE = 107041
    OPERATOR_PARAM_INVALID = 161002
    NOT_SUPPORTED = 207000
    OUT_OF_MEMORY = 207001
    NO_STREAM_LEFT = 207008
    INTERNAL = 507000
    TASK_TYPE = 507009
    CORE_FAULT = 507015
    SYNC_TIMEOUT = 507046
    EVENT_TIMEOUT = 507047
    CAPTURE_INVALID = 507903


class NpuError(Exception):
    """The root of npuloop's errors. `code` is the vendor's number, where there is one."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = None if code is None else int(code)


class ArgumentError(NpuError, ValueError):
    """A call was refused before it did anything."""


class TensorIndexError(ArgumentError, IndexError):
    """An index that numpy's basic indexing would refuse too."""


class OutOfMemoryError(NpuError):
    """The device has no room for an allocation."""


class DeadlockError(NpuError):
    """Everything is waiting, and nothing is left that could happen."""


class TaskError(NpuError):
    """A task failed on the device. Raised by the next wait for its stream."""

    _reported = False

    def _again(self) -> "TaskError":
        """A copy to raise, so that tracebacks do not pile up on one that is raised many times."""
        self._reported, copy = True, TaskError(str(self), self.code)
        copy.__cause__ = self.__cause__
        return copy


class CaptureError(NpuError):
    """A step that graph capture forbids. `sites` has the capture's line, then the step's."""

    sites: tuple[str, ...] = ()


class WaitTimeoutError(NpuError, TimeoutError):
    """`synchronize` gave up. The work runs on."""


class TraceError(NpuError):
    """A trace cannot be read or written."""


class DumpError(NpuError):
    """A dump, or its configuration, cannot be read or written."""


def whole_number(value: Any, what: str, least: int = 0, most: float = math.inf) -> int:
    if type(value) is int and least <= value <= most:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentError(f"{what}: expected a whole number, found {value!r}", Code.INVALID_PARAM)
    if not least <= int(value) <= most:
        bounds = f"{least} or more" if most == math.inf else f"{least} to {most}"
        raise ArgumentError(f"{what}: expected {bounds}, found {value}", Code.INVALID_PARAM)
    return int(value)


def expect(value: object, kind: type, what: str) -> None:
    if not isinstance(value, kind):
        raise ArgumentError(
            f"{what}: expected {kind.__name__}, found {type(value).__name__}", Code.INVALID_PARAM
        )


def one_of(choices: type[_Choice], value: Any, what: str) -> _Choice:
    """A member of an enumeration, given as itself, its number or its name in any letter case."""
    try:
        return choices[value.upper()] if isinstance(value, str) else choices(value)
    except (KeyError, ValueError):
        names = ", ".join(choices.__members__)
        raise ArgumentError(
            f"{what}: expected one of {names}, found {value!r}", Code.INVALID_PARAM
        ) from None
