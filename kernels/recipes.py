"""A call's arguments as JSON text, so that the call can be made again from a dump alone."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..device.dtypes import DataType
from ..device.memory import View
from ..scheduler.api.tensor import Tensor


def to_text(value: Any, is_tensor: Callable[[Any], bool], views: Sequence[View]) -> str:
    """Encode arguments as JSON. A value that JSON cannot hold is marked as lost.

    `views` has the view of each tensor in `value`, in order. A tensor is written as its index
    there. Equal views get the same index, so they are one tensor again when decoded.
    """
    numbers = iter(range(len(views)))

    def encode(each: Any) -> Any:
        if is_tensor(each):
            return {"tensor": views.index(views[next(numbers)])}
        if isinstance(each, tuple | list):
            return [encode(item) for item in each]
        if isinstance(each, dict):
            return {"named": {str(name): encode(item) for name, item in each.items()}}
        if isinstance(each, DataType):
            return str(each)
        if isinstance(each, np.dtype) or (isinstance(each, type) and issubclass(each, np.generic)):
            return np.dtype(each).name
        if isinstance(each, np.generic):
            return encode(each.item())
        return each if isinstance(each, int | float | str | None) else {"lost": repr(each)}

    return json.dumps(encode(value))


def from_text(text: str, tensors: Sequence[Tensor]) -> Any:
    """Decode the result of `to_text`, with `tensors` in place of the indices.

    Raises ValueError, LookupError or TypeError if the text is damaged or an argument was lost.
    """

    def decode_entry(entry: dict[str, Any]) -> Any:
        if entry.keys() == {"lost"}:
            raise ValueError(f"a dump cannot hold its argument {entry['lost']}")
        return tensors[entry["tensor"]] if entry.keys() == {"tensor"} else entry

    def decode(each: Any) -> Any:
        if isinstance(each, list):
            return tuple(map(decode, each))
        if isinstance(each, dict) and "named" in each:
            return {name: decode(item) for name, item in each["named"].items()}
        return decode_entry(each) if isinstance(each, dict) else each

    return decode(json.loads(text))
