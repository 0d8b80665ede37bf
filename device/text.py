"""Makes users' names safe to show in a terminal."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot move the cursor or break a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def printable_lines(lines: Iterable[str]) -> str:
    """Join lines into one text. The only control characters in it are the breaks between them."""
    return "\n".join(map(printable, lines))
