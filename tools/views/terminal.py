"""What the terminal views share."""

import msgspec
from rich.console import Console
from rich.table import Table


def console(stderr: bool = False) -> Console:
    """Users' names are printed as they are, never read as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def printable(text: str) -> str:
    """A name from a trace must not move the cursor or break a line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def table(*columns: str) -> Table:
    """A heading that starts with `>` makes its column right-aligned."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        right = column.startswith(">")
        grid.add_column(
            column.lstrip(">"), justify="right" if right else "left", overflow="fold", no_wrap=right
        )
    return grid


def percent(part: float, whole: float) -> str:
    share = part / whole if whole else 0
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"
