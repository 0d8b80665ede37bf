"""What the public objects have in common: each is a handle on part of one runtime."""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ..core.worker import Worker
from ..host.runtime import Runtime

if TYPE_CHECKING:
    from .stream import Stream

_Method = TypeVar("_Method", bound=Callable[..., Any])


class Handle:
    """The base of the public objects that belong to a simulation.

    Their internal attributes are private, to keep the public surface small. Kernels and front ends
    reach what they need through functions such as `runtime_of`, `worker_of` and `view_of`.
    """

    __slots__ = ()
    _runtime: Runtime


runtime_of: Callable[[Handle], Runtime] = attrgetter("_runtime")
"""Returns the runtime that a simulation, device, stream, tensor or other handle belongs to."""
worker_of: Callable[["Stream"], Worker] = attrgetter("_worker")
"""Returns the worker that runs a stream's tasks."""


def exclusive(method: _Method) -> _Method:
    """Make a method of a `Handle` hold the runtime's lock, so that any thread may call it."""

    @functools.wraps(method)
    def locked(self: Handle, *args: Any, **options: Any) -> Any:
        with self._runtime.lock:
            return method(self, *args, **options)

    return cast(_Method, locked)
