import pytest

from npuloop.tools.cli import main


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command in an empty folder, and gives its status, output and error output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())
