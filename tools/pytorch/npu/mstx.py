"""`torch.npu.mstx`: marks and ranges, which go into the trace. A bad argument only warns."""

import contextlib
import warnings
from typing import Any

from ..backend.ranges import close_range, open_range
from ..backend.state import current_state
from .streams import Stream


class _Ranges:
    """The vendor's `_C._mstx`. A stream arrives as its three ids."""

    def _range_start(self, message: str, stream_id: int, device: int, _: int, domain: str) -> int:
        return open_range(current_state(), message, domain, (device, stream_id))

    def _range_start_on_host(self, message: str, domain: str) -> int:
        return open_range(current_state(), message, domain)

    def _range_end(self, range_id: int, domain: str) -> None:
        close_range(current_state(), range_id)

    def _mark(self, *arguments: Any) -> None:
        close_range(current_state(), self._range_start(*arguments))

    def _mark_on_host(self, *arguments: Any) -> None:
        close_range(current_state(), self._range_start_on_host(*arguments))

    def _range_push(self, *arguments: Any) -> int:
        return _push(arguments[-1], self._range_start(*arguments))

    def _range_push_on_host(self, *arguments: Any) -> int:
        return _push(arguments[-1], self._range_start_on_host(*arguments))

    def _range_pop(self, domain: str) -> int:
        state = current_state()
        if not (stack := state.thread.pushed_ranges[domain]):
            return -1
        close_range(state, stack.pop())
        return len(stack)


def _push(domain: str, range_id: int) -> int:
    stack = current_state().thread.pushed_ranges[domain]
    stack.append(range_id)
    return len(stack) - 1


ranges = _Ranges()


def _is_valid(call: str, **checks: object) -> bool:
    if invalid := [name for name, passed in checks.items() if not passed]:
        warnings.warn(f"mstx.{call} ignores a call with an invalid {invalid[0]}", stacklevel=3)
    return not invalid


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value != ""


def _begin(call: str, message: Any, stream: Any, domain: Any, if_invalid: int) -> int:
    is_stream = stream is None or isinstance(stream, Stream)
    if not _is_valid(call, message=_is_text(message), stream=is_stream, domain=_is_text(domain)):
        return if_invalid
    if stream is None:
        return getattr(ranges, f"_{call}_on_host")(message, domain)
    ids = stream.stream_id, stream.device_index, stream.device_type
    return getattr(ranges, f"_{call}")(message, *ids, domain)


class annotate(contextlib.ContextDecorator):
    """A range around a `with` scope, or around each call of a function."""

    def __init__(self, message: str = "", stream: Any = None, domain: str = "default") -> None:
        self.message = message
        self.stream = stream
        self.domain = domain
        self._open: list[int] = []

    def __call__(self, function: Any) -> Any:
        self.message = self.message or function.__name__
        return super().__call__(function)

    def __enter__(self) -> "annotate":
        self._open.append(mstx.range_start(self.message, self.stream, self.domain))
        return self

    def __exit__(self, *raised: object) -> None:
        mstx.range_end(self._open.pop(), self.domain)


class mstx:
    annotate = mstx_range = annotate

    @staticmethod
    def mark(message: str, stream: Any = None, domain: str = "default") -> None:
        _begin("mark", message, stream, domain, 0)

    @staticmethod
    def range_start(message: str, stream: Any = None, domain: str = "default") -> int:
        """Return an id for `range_end`."""
        return _begin("range_start", message, stream, domain, 0)

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if _is_valid("range_end", id=isinstance(range_id, int), domain=_is_text(domain)):
            ranges._range_end(range_id, domain)

    @staticmethod
    def range_push(message: str, stream: Any = None, domain: str = "default") -> int:
        """Return the depth of the new range among those that this thread has pushed."""
        return _begin("range_push", message, stream, domain, -1)

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        return ranges._range_pop(domain) if _is_valid("range_pop", domain=_is_text(domain)) else -1
