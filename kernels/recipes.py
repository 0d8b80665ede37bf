"""A call's arguments as text in a dump, and making that call again from the dump alone."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..device.dtypes import DataType
from ..device.memory import View
from ..scheduler.api.tensor import Tensor


def to_text(value: Any, is_tensor: Callable[[Any], bool], views: Sequence[View]) -> str:
    """`views` are those of its tensors, in order. Ones that are the same view stay the same."""
    numbers = iter(range(len(views)))

    def plain(each: Any) -> Any:
        if is_tensor(each):
            return {"tensor": views.index(views[next(numbers)])}
        if isinstance(each, tuple | list):
            return [plain(item) for item in each]
        if isinstance(each, dict):
            return {"named": {str(name): plain(item) for name, item in each.items()}}
        if isinstance(each, DataType):
            return str(each)
        if isinstance(each, np.dtype) or (isinstance(each, type) and issubclass(each, np.generic)):
            return np.dtype(each).name
        if isinstance(each, np.generic):
            return plain(each.item())
        return each if isinstance(each, int | float | str | None) else {"lost": repr(each)}

    return json.dumps(plain(value))


def from_text(text: str, tensors: Sequence[Tensor]) -> Any:
    """Raises ValueError, LookupError or TypeError if it is damaged."""

    def revived(entry: dict[str, Any]) -> Any:
        if entry.keys() == {"lost"}:
            raise ValueError(f"a dump cannot hold its argument {entry['lost']}")
        return tensors[entry["tensor"]] if entry.keys() == {"tensor"} else entry

    def walk(each: Any) -> Any:
        if isinstance(each, list):
            return tuple(map(walk, each))
        if isinstance(each, dict) and "named" in each:
            return {name: walk(item) for name, item in each["named"].items()}
        return revived(each) if isinstance(each, dict) else each

    return walk(json.loads(text))
