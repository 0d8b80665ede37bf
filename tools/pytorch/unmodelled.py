"""The rest of torch_npu: libraries import such names, so only calling one raises."""

from collections.abc import Callable
from typing import Any, NoReturn

from ...device.errors import Code, NpuError


class Unmodelled:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *args: Any, **named: Any) -> NoReturn:
        raise NpuError(f"{self.__name__} is not modelled by npuloop", Code.NOT_SUPPORTED)

    def __getattr__(self, name: str) -> "Unmodelled":
        return missing_from(self.__name__)(name)

    def __repr__(self) -> str:
        return f"<{self.__name__}, which is not modelled>"


def missing_from(owner: str) -> Callable[[str], Unmodelled]:
    def missing(name: str) -> Unmodelled:
        # torch probes a device's module for private names, and calls those that it finds.
        if name.startswith("__" if owner.startswith("torch_npu") else "_"):
            raise AttributeError(f"{owner} has no attribute {name!r}")
        return Unmodelled(f"{owner}.{name}")

    return missing
