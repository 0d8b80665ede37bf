"""Writes a fitted chip as a TOML profile."""

import json
import os
from pathlib import Path

from msgspec.structs import asdict

from ...device.chip import Chip, Factors, built_in_name
from .fit import CONSTANTS


def profile_toml(
    key: str, start: Chip, fitted: Chip, rows: int, target: Path | None, lender: Path | None
) -> str:
    """Return a profile that extends the chip `key`, and holds only what the fit changed.

    `lender` is a profile beside `target` that has the factors of `start`.
    """
    parent = built_in_name(key) or os.path.relpath(key, target.parent if target else None)
    lines = [
        f"# Written by `npuloop calibrate`, from {rows} measurements of this chip.",
        f"name = {_quoted(fitted.name)}",
        f"version = {fitted.version}",
        f"extends = {_quoted(parent)}",
        *([f"borrows = {_quoted(lender.name)}"] if lender else []),
        "\n[fitted]",
        *(
            f"{constant} = {getattr(fitted, constant):g}"
            for constant in CONSTANTS
            if getattr(fitted, constant) != getattr(start, constant)
        ),
        "\n[operators]",
    ]
    for name, factors in fitted.operators.items():
        if factors != (old := start.operators.get(name)):
            known = asdict(old if old and fitted.version > 1 else Factors()) | {"rows": None}
            fields = (f"{k} = {v}" for k, v in asdict(factors).items() if v != known[k])
            lines.append(f"{name} = {{ {', '.join(fields)} }}")
    return "\n".join([*lines, ""])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
