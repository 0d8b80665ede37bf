"""Placeholders for the parts of torch_npu that are not modelled."""

from typing import Any, NoReturn

from ....device.errors import Code, NpuError


class Unmodelled:
    """A name that raises only when it is called, because libraries import many such names."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *args: Any, **named: Any) -> NoReturn:
        raise not_modelled(self.__name__)

    def __getattr__(self, name: str) -> "Unmodelled":
        if name.startswith("__"):
            raise AttributeError(f"{self.__name__} has no attribute {name!r}")
        return Unmodelled(f"{self.__name__}.{name}")

    def __mro_entries__(self, bases: object) -> NoReturn:
        raise not_modelled(self.__name__)

    def __instancecheck__(self, instance: object) -> bool:
        return False

    def __or__(self, other: object) -> object:
        """Let an annotation name it."""
        return Any

    __ror__ = __or__

    def __repr__(self) -> str:
        return f"<{self.__name__}, which is not modelled>"


def not_modelled(what: str) -> NpuError:
    return NpuError(f"{what} is not modelled by npuloop", Code.NOT_SUPPORTED)
