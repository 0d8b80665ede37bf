"""What the terminal views share."""

import re

import msgspec
from rich.console import Console
from rich.table import Table


def console(stderr: bool = False) -> Console:
    """Return a console that prints users' names as they are, and never reads them as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(value: object) -> None:
    """Print JSON. The encoder escapes only the control characters below the space."""
    text = msgspec.json.format(msgspec.json.encode(value)).decode()
    print(re.sub(r"[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", text))


def table(*columns: str) -> Table:
    """Return an empty table. A heading that starts with `>` makes its column right-aligned."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        right = column.startswith(">")
        grid.add_column(
            column.lstrip(">"), justify="right" if right else "left", overflow="fold", no_wrap=right
        )
    return grid


def percent(part: float, whole: float) -> str:
    """Format a share as a whole percentage. A small share that is not 0 shows as "<1%"."""
    share = part / whole if whole else 0
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"
