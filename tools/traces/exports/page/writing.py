"""Puts the page together from its markup, style, script and data.

The script draws the trace's names as text, never as markup.
"""

import html
import re
import string
from pathlib import Path
from typing import Any

import msgspec

from .....device.errors import TraceError
from .....scheduler.io.files import replacing
from .....scheduler.trace.trace import Trace, require_timeline
from .data import data_of_diff, data_of_trace

_HERE = Path(__file__).parent
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+)\.js";\n', re.M)


def write(trace: Trace, path: Path) -> None:
    _save(_page(data_of_trace(trace)), path)


def write_diff(before: Trace, after: Trace, path: Path) -> None:
    """Write a page that has both runs on one axis."""
    for trace in (before, after):
        require_timeline(trace, "a page")
    _save(_page(data_of_diff(before, after)), path)


def notebook_frame(trace: Trace) -> str:
    """Return the page in a sandboxed frame, from which it cannot touch a notebook's own page."""
    style = "width:100%;height:620px;border:0"
    inside = html.escape(_page(data_of_trace(trace)))
    return (
        f'<iframe sandbox="allow-scripts" allow="clipboard-write" title="npuloop timeline" '
        f'style="{style}" srcdoc="{inside}"></iframe>'
    )


def _save(page: str, path: Path) -> None:
    with replacing(path, TraceError) as file:
        file.write(page.encode())


def _page(data: dict[str, Any]) -> str:
    return string.Template((_HERE / "page.html").read_text("utf-8")).substitute(
        title=html.escape(data["title"]),
        css=(_HERE / "page.css").read_text("utf-8"),
        js=_joined("main", set()),
        data=msgspec.json.encode(data).decode().replace("<", "\\u003c"),
    )


def _joined(module: str, seen: set[str]) -> str:
    """Return a module after those that it imports. They share one scope, so names must differ."""
    if module in seen:
        return ""
    seen.add(module)
    text = (_HERE / "script" / f"{module}.js").read_text("utf-8")
    imported = "".join(_joined(name, seen) for name in _IMPORT.findall(text))
    return imported + re.sub(r"^export ", "", _IMPORT.sub("", text), flags=re.M)
