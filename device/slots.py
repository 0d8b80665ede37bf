"""Typed storage that lets an upper layer keep its state on an object of a lower layer."""

from typing import TYPE_CHECKING, TypeVar

_State = TypeVar("_State")

if TYPE_CHECKING:

    class Slots:
        """Holds at most one object of each class, with the class as its key.

        The owner of the slots never needs to import those classes.
        """

        def get(self, kind: type[_State]) -> _State | None: ...
        def pop(self, kind: type[_State], default: None) -> _State | None: ...
        def setdefault(self, kind: type[_State], default: _State) -> _State: ...
        def __contains__(self, kind: type) -> bool: ...
        def __getitem__(self, kind: type[_State]) -> _State: ...
        def __setitem__(self, kind: type[_State], state: _State) -> None: ...

else:
    Slots = dict  # Only the type checker needs the class above. A plain dict is the fastest.
