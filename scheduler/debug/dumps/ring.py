"""A ring buffer for the records of launches, which an exception dump needs if one faults."""

from collections import deque
from typing import Generic, TypeVar

_Record = TypeVar("_Record")
_FIRST_INDEX = 0x2000


class Ring(Generic[_Record]):
    """A buffer of fixed capacity, in which new records overwrite the oldest.

    Indices are never reused, so an old index cannot find a newer record.
    """

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._oldest_index = _FIRST_INDEX
        self._records: deque[tuple[_Record, int]] = deque()

    def add(self, record: _Record, size: int = 1) -> int:
        """Store a record that takes `size` units of the capacity, and return its index."""
        index = self._oldest_index + len(self._records)
        self._records.append((record, size))
        self._free -= size
        while self._free < 0:
            self._free += self._records.popleft()[1]
            self._oldest_index += 1
        return index

    def find(self, index: int) -> _Record | None:
        """Return the record with this index, or None if it has been overwritten."""
        return self._records[index - self._oldest_index][0] if index >= self._oldest_index else None
