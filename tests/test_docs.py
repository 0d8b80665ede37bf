"""Every Python block of the reference pages runs, and prints what the page says."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)
PAGES = sorted(ROOT.glob("docs/*.md"))
GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md"))]


@pytest.mark.parametrize(
    ("code", "printed"),
    [
        pytest.param(*block, id=f"{page.name}-{number}")
        for page in PAGES
        for number, block in enumerate(BLOCK.findall(page.read_text("utf-8")))
    ],
)
def test_example(code, printed, tmp_path):
    (tmp_path / "example.py").write_text(code, "utf-8")
    command = [sys.executable, "example.py"]
    if is_test := "def test_" in code:
        command[1:1] = ["-m", "pytest", "-p", "no:asyncio"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    assert is_test or result.stdout == printed


@pytest.mark.parametrize("page", PAGES + GUIDES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", BLOCK.sub("", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []
