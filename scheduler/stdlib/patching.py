"""Replaces attributes of modules and classes, for as long as anyone needs that."""

import contextlib
import functools
import sys
from _thread import RLock
from collections.abc import Callable, Iterator
from typing import Any

Replacer = Callable[[Any], Any]
"""Makes a stand-in, given the original."""
Patch = tuple[Any, str, Replacer]
_MISSING = object()


class Patches:
    """A set of patches. Simulations in one process share it, so it counts its users."""

    def __init__(self, find_patches: Callable[[], list[Patch]]) -> None:
        self._find_patches = functools.cache(find_patches)
        self._lock = RLock()
        self._users = 0
        self._stand_ins: dict[tuple[Any, str], tuple[Any, Any]] = {}
        """For each attribute, the original and its stand-in."""

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._install()
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._uninstall()

    def _install(self) -> None:
        for owner, name, replacer in self._find_patches():
            found = getattr(owner, name, _MISSING)
            known = self._stand_ins.get((owner, name))
            if not known or not (found is known[0] or found is known[1]):
                known = self._stand_ins[owner, name] = found, replacer(found)
            setattr(owner, name, known[1])

    def _uninstall(self) -> None:
        for (owner, name), (original, stand_in) in self._stand_ins.items():
            if getattr(owner, name) is not stand_in:  # Someone else has patched it since.
                continue
            if original is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def replacing(stand_in: Any) -> Replacer:
    """Make a replacer that ignores the original, which may also be missing."""
    return lambda original: stand_in


def wrapping(wrapper: Callable[..., Any]) -> Replacer:
    """Make a replacer from a function that takes the original, and then the call's arguments."""

    def replacer(original: Any) -> Any:
        @functools.wraps(original)
        def stand_in(*args: Any, **named: Any) -> Any:
            return wrapper(original, *args, **named)

        return stand_in

    return replacer


def stand_in_class(original: Any, create: Callable[..., Any], *kinds: type) -> type:
    """Make a class that stands for `original`, but whose instances come from `create`.

    `isinstance` accepts the original's instances and those of `kinds`. A subclass is an ordinary
    subclass of the original.
    """

    class StandIn(type):
        def __new__(cls, name: str, bases: tuple[type, ...], body: Any, **named: Any) -> Any:
            if not bases:
                return super().__new__(cls, name, bases, body)
            bases = tuple(original if isinstance(base, cls) else base for base in bases)
            return type(name, bases, body, **named)

        def __call__(cls, *args: Any, **named: Any) -> Any:
            return create(*args, **named)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, (original, *kinds))

        def __subclasscheck__(cls, subclass: type) -> bool:
            return issubclass(subclass, (original, *kinds))

        def __getitem__(cls, parameters: Any) -> Any:
            return original[parameters]

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    body = {"__module__": original.__module__, "__doc__": original.__doc__}
    stand_in: type = StandIn(original.__name__, (), body)
    return stand_in


def calling_package(depth: int) -> str:
    """Return the top-level package of the code that is `depth` frames above the caller."""
    return str(sys._getframe(depth + 1).f_globals.get("__name__")).partition(".")[0]
