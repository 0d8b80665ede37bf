"""Rules for the source that import-linter cannot state."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDERS = ("device", "scheduler", "kernels", "tools")
# These modules read the private state of asyncio, anyio and torch, some of whose names we use too.
READS_OTHER_LIBRARIES = {
    ROOT / "scheduler/loops/asyncio_internals.py",
    ROOT / "scheduler/stdlib/primitives.py",
    ROOT / "tools/pytorch/backend/private_c10d.py",
}


def sources():
    paths = (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))
    return {path: ast.parse(path.read_text("utf-8")) for path in paths}


def is_on_self(attribute):
    return isinstance(attribute.value, ast.Name) and attribute.value.id in ("self", "cls")


def private_names_defined(tree):
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_on_self(node) and type(node.ctx) is ast.Store:
            names.add(node.attr)
        elif isinstance(node, ast.ClassDef):
            for member in node.body:
                target = getattr(member, "target", None) or getattr(member, "targets", [None])[0]
                names.add(getattr(member, "name", None) or getattr(target, "id", ""))
    return {name for name in names if re.fullmatch(r"_[a-z]\w*[^_]", name)}


def foreign_private_uses(trees):
    defined = {path: private_names_defined(tree) for path, tree in trees.items()}
    ours = set().union(*defined.values())
    return [
        f"{path.name}:{node.lineno}: {ast.unparse(node)}"
        for path, tree in trees.items()
        if path not in READS_OTHER_LIBRARIES
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and not is_on_self(node)
        if node.attr in ours - defined[path]
    ]


def test_no_module_uses_a_private_attribute_of_another():
    assert foreign_private_uses(sources()) == []


def test_the_search_finds_such_a_use():
    owner = "class Stream:\n def __init__(self): self._worker = 1\ndef of(s): return s._worker"
    trees = {Path("stream.py"): ast.parse(owner), Path("user.py"): ast.parse("stream._worker")}
    assert foreign_private_uses(trees) == ["user.py:1: stream._worker"]


def test_only_the_front_end_speaks_in_torchs_terms():
    checker = "".join(path.read_text("utf-8") for path in (ROOT / "scheduler/check").glob("*.py"))
    assert re.findall(r"(?i)torch|aten::|wait_stream", checker) == []
