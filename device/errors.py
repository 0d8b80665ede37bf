"""The errors that npuloop raises, and the vendor's numbers for them."""

import math
import numbers
from collections.abc import Iterable, Sequence
from enum import Enum, IntEnum
from typing import Any, TypeVar

from .text import printable_lines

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
    """The base class of all npuloop's errors.

    Attributes:
        code: The vendor's `aclError` number for this error, or None if the vendor has none.
    """

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(printable_lines(str(message).split("\n")))
        self.code = None if code is None else int(code)


class ArgumentError(NpuError, ValueError):
    """A call was refused before it did anything."""


class TensorIndexError(ArgumentError, IndexError):
    """A tensor was given an index that numpy's basic indexing would refuse too."""


class OutOfMemoryError(NpuError):
    """The device has no room for an allocation."""


class DeadlockError(NpuError):
    """Everything is waiting, and nothing is left that could happen."""


class TaskError(NpuError, RuntimeError):
    """A task failed on the device. The next wait for its stream raises this error."""


class CaptureError(NpuError, RuntimeError):
    """The program took a step that graph capture forbids.

    Attributes:
        sites: The "file:line" at which the capture began, then that of the forbidden step.
    """

    sites: tuple[str, ...] = ()


class WaitTimeoutError(NpuError, TimeoutError):
    """The timeout of `synchronize` expired. The device's work continues."""


class TraceError(NpuError):
    """A trace cannot be read or written."""


class DumpError(NpuError):
    """A dump, or its configuration, cannot be read or written."""


def whole_number(value: Any, what: str, least: int = 0, most: float = math.inf) -> int:
    """Return the argument `what` as an int, or raise if it is not one within the bounds."""
    if type(value) is int and least <= value <= most:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentError(f"{what}: expected a whole number, found {value!r}", Code.INVALID_PARAM)
    if not least <= int(value) <= most:
        bounds = f"{least} or more" if most == math.inf else f"{least} to {most}"
        raise ArgumentError(f"{what}: expected {bounds}, found {value}", Code.INVALID_PARAM)
    return int(value)


def expect(value: object, kind: type, what: str) -> None:
    """Raise if the argument `what` is not an instance of `kind`."""
    if not isinstance(value, kind):
        raise ArgumentError(
            f"{what}: expected {kind.__name__}, found {type(value).__name__}", Code.INVALID_PARAM
        )


def one_of(choices: type[_Choice], value: Any, what: str) -> _Choice:
    """Return the member that `value` names: by itself, by number, or by name in any case."""
    try:
        return choices[value.upper()] if isinstance(value, str) else choices(value)
    except (KeyError, ValueError):
        names = ", ".join(choices.__members__)
        raise ArgumentError(
            f"{what}: expected one of {names}, found {value!r}", Code.INVALID_PARAM
        ) from None


def known_words(given: Iterable[str] | str, known: Sequence[str], what: str) -> frozenset[str]:
    """Return one word or several as a set, or raise if one of them is not among `known`."""
    words = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
    for word in words:
        if word not in known:
            raise ArgumentError(f"{what}: expected one of {', '.join(known)}, found {word!r}")
    return frozenset(map(str, words))
