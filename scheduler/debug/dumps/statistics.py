"""Computes a tensor's statistics, and writes them as the vendor's CSV."""

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from ....device.dtypes import Array, Format, packed_bytes
from .config import DEFAULT_STATISTICS, STATISTICS
from .format import DumpedTensor, DumpFile

_FIRST_COLUMNS = ("Input/Output", "Index", "Data Size", "Data Type", "Format", "Shape")
COLUMNS = {
    "Max": "Max Value",
    "Min": "Min Value",
    "Avg": "Avg Value",
    "Nan": "Nan Count",
    "Negative Inf": "Negative Inf Count",
    "Positive Inf": "Positive Inf Count",
    "L2norm": "l2norm",
}
"""The heading of each statistic in the vendor's CSV."""


def numbers(tensor: DumpedTensor) -> Array | None:
    """Return the elements in a type that numpy can compute with, or None if it lacks their type."""
    array = tensor.array
    if tensor.dtype.numpy is None:
        return None
    if array.dtype.kind in "iub":
        return array
    with np.errstate(all="ignore"):
        return array.astype(np.complex128 if "complex" in str(tensor.dtype) else np.float64)


def statistics(tensor: DumpedTensor) -> dict[str, Any]:
    """Return a tensor's statistics by name, or none if its elements are not real numbers.

    NaNs and infinities are counted, and are left out of the other statistics.
    """
    if (values := numbers(tensor)) is None or values.dtype.kind == "c":
        return {}
    found: dict[str, Any] = {
        "Nan": int(np.isnan(values).sum()),
        "Negative Inf": int((values == -np.inf).sum()),
        "Positive Inf": int((values == np.inf).sum()),
    }
    finite = values[np.isfinite(values)]
    if finite.size:
        with np.errstate(all="ignore"):
            # Adding 0 turns a bool into an int, and -0.0 into 0.0.
            found["Max"] = finite.max().item() + 0
            found["Min"] = finite.min().item() + 0
            found["Avg"] = float(finite.mean())
            found["L2norm"] = float(np.linalg.norm(finite))
    return found


def shown(value: Any) -> str:
    """Format a statistic or an element, with nine significant digits for a float."""
    return f"{value:.9g}" if isinstance(value, float) else str(value)


def format_name(number: int) -> str:
    """Return the name of a memory format, or its number if `Format` does not list it."""
    with contextlib.suppress(ValueError):
        return Format(number).name
    return str(number)


def to_csv(file: DumpFile, chosen: Iterable[str]) -> bytes:
    """Return a table with a row for each tensor, and a column for each chosen statistic."""
    names = [name for name in STATISTICS if name in chosen]
    # "Count" comes after "Avg" with the default statistics, and first with any other choice.
    count_at = 3 if names == list(DEFAULT_STATISTICS) else 0
    columns = [COLUMNS[name] for name in names]
    rows = [[*_FIRST_COLUMNS, *columns[:count_at], "Count", *columns[count_at:]]]
    for role, tensors in (("Input", file.inputs), ("Output", file.outputs)):
        for number, tensor in enumerate(tensors):
            found = statistics(tensor)
            array = tensor.array
            cells = [shown(found.get(name, "")) for name in names]
            rows.append([
                role, str(number), str(packed_bytes(array.size, tensor.dtype)),
                f"DT_{tensor.dtype.name}", format_name(tensor.format),
                "x".join(map(str, array.shape)) or "-",
                *cells[:count_at], str(array.size), *cells[count_at:],
            ])  # fmt: skip
    return "".join(",".join(row) + "\n" for row in rows).encode()
