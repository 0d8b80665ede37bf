"""The README and each guide can be followed, step by step.

A Python block that starts with a file's name is saved as that file. A diff block edits the file
that has its old line. A console block has commands and their output, where "..." is any text.
"""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MARKS = {"hang.md": pytest.mark.slow}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md"))]


def edit(folder, diff):
    old, new = ("".join(re.findall(rf"(?m)^[{sign}](.*\n)", diff)) for sign in "-+")
    [file] = [each for each in folder.glob("*.py") if old in each.read_text()]
    file.write_text(file.read_text().replace(old, new))


def run(folder, command, expected):
    program, *arguments = shlex.split(command)
    result = subprocess.run(
        [Path(sys.executable).with_name(program), *arguments],
        cwd=folder,
        env=os.environ | {"COLUMNS": "200", "PYTHONDONTWRITEBYTECODE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    printed = re.sub(r"(?m) +$", "", result.stdout)
    parts = re.split(r"\.\.\.\n?", expected)
    assert re.search(".*?".join(map(re.escape, parts)), printed, re.DOTALL), printed
    assert result.returncode == bool(re.search("race:|deadlock:", expected)), printed


@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.name, marks=MARKS.get(page.name, ())) for page in PAGES]
)
def test_following_a_guide(page, tmp_path):
    text = page.read_text("utf-8")
    if "\nimport torch" in text and not importlib.util.find_spec("torch"):
        pytest.skip("it needs torch")
    blocks = re.findall(r"(?s)```(python|diff|console)\n(.*?)```", text)
    assert "console" in dict(blocks)
    for kind, block in blocks:
        if kind == "python":
            (tmp_path / block.split()[1]).write_text(block, "utf-8")
        elif kind == "diff":
            edit(tmp_path, block)
        else:
            for step in re.split(r"(?m)^\$ ", block)[1:]:
                run(tmp_path, *step.split("\n", 1))
