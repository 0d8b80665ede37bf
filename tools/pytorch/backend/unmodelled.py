"""Placeholders for the parts of torch_npu that are not modelled."""

from collections.abc import Callable
from typing import Any, NoReturn

from ....device.errors import Code, NpuError


class Unmodelled:
    """A name that raises only when it is called, because libraries import many such names."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *args: Any, **named: Any) -> NoReturn:
        raise NpuError(f"{self.__name__} is not modelled by npuloop", Code.NOT_SUPPORTED)

    def __getattr__(self, name: str) -> "Unmodelled":
        return fallback_getattr(self.__name__)(name)

    def __repr__(self) -> str:
        return f"<{self.__name__}, which is not modelled>"


def fallback_getattr(owner: str) -> Callable[[str], Unmodelled]:
    """Return a `__getattr__` for the module or object `owner`, which gives placeholders."""

    def missing(name: str) -> Unmodelled:
        # torch probes a device's module for private names, and calls those that it finds.
        if name.startswith("__" if owner.startswith("torch_npu") else "_"):
            raise AttributeError(f"{owner} has no attribute {name!r}")
        return Unmodelled(f"{owner}.{name}")

    return missing
