"""A tensor's statistics, and the vendor's CSV of them."""

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from ....device.dtypes import Array, Format, packed_bytes
from .config import STATISTICS
from .format import DumpedTensor, DumpFile

_HEAD = ("Input/Output", "Index", "Data Size", "Data Type", "Format", "Shape")
COLUMNS = dict(zip(
    STATISTICS,
    ("Max Value", "Min Value", "Avg Value", "Nan Count", "Negative Inf Count", "Positive Inf Count",
     "l2norm"),
    strict=True,
))  # fmt: skip


def numbers(tensor: DumpedTensor) -> Array | None:
    """Its elements in a type that numpy can compute with, if they are numbers that it knows."""
    array = tensor.array
    if tensor.dtype.numpy is None:
        return None
    if array.dtype.kind in "iub":
        return array
    with np.errstate(all="ignore"):
        return array.astype(np.complex128 if "complex" in str(tensor.dtype) else np.float64)


def statistics(tensor: DumpedTensor) -> dict[str, Any]:
    """The counts cover what is not finite, and the rest leave it out."""
    if (values := numbers(tensor)) is None or values.dtype.kind == "c":
        return {}
    finite = values[np.isfinite(values)]
    counts = np.isnan(values), values == -np.inf, values == np.inf
    found: dict[str, Any] = dict(
        zip(STATISTICS[3:], (int(each.sum()) for each in counts), strict=False)
    )
    if finite.size:
        with np.errstate(all="ignore"):
            found |= {"Max": finite.max().item() + 0, "Min": finite.min().item() + 0}
            found |= {"Avg": float(finite.mean()), "L2norm": float(np.linalg.norm(finite))}
    return found


def shown(value: Any) -> str:
    return f"{value:.9g}" if isinstance(value, float) else str(value)


def format_name(number: int) -> str:
    with contextlib.suppress(ValueError):
        return Format(number).name
    return str(number)


def to_csv(file: DumpFile, chosen: Iterable[str]) -> bytes:
    names = [name for name in STATISTICS if name in chosen]
    count_at = 3 if names == list(STATISTICS[:-1]) else 0
    columns = [COLUMNS[name] for name in names]
    rows = [[*_HEAD, *columns[:count_at], "Count", *columns[count_at:]]]
    for role, tensors in (("Input", file.inputs), ("Output", file.outputs)):
        for number, tensor in enumerate(tensors):
            found, array = statistics(tensor), tensor.array
            cells = [shown(found.get(name, "")) for name in names]
            rows.append([
                role, str(number), str(packed_bytes(array.size, tensor.dtype)),
                f"DT_{tensor.dtype.name}", format_name(tensor.format),
                "x".join(map(str, array.shape)) or "-",
                *cells[:count_at], str(array.size), *cells[count_at:],
            ])  # fmt: skip
    return "".join(",".join(row) + "\n" for row in rows).encode()
