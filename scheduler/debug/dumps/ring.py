"""What a launch leaves behind for the day that it faults."""

from collections import deque
from typing import Generic, TypeVar

_Record = TypeVar("_Record")
_FIRST_INDEX = 0x2000


class Ring(Generic[_Record]):
    """New records overwrite the oldest. An index only grows, so it never finds another's record."""

    def __init__(self, capacity: int) -> None:
        self._room, self._oldest = capacity, _FIRST_INDEX
        self._records: deque[tuple[_Record, int]] = deque()

    def add(self, record: _Record, size: int = 1) -> int:
        index = self._oldest + len(self._records)
        self._records.append((record, size))
        self._room -= size
        while self._room < 0:
            self._room += self._records.popleft()[1]
            self._oldest += 1
        return index

    def find(self, index: int) -> _Record | None:
        """None if it has been overwritten."""
        return self._records[index - self._oldest][0] if index >= self._oldest else None
