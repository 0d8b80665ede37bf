import importlib.util
import subprocess
import sys
import textwrap

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]


@pytest.fixture
def found(sim):
    """Lets the devices finish, and gives the kinds of the findings so far."""
    from npuloop.scheduler.api.simulation import lifecycle_of

    def kinds():
        lifecycle_of(sim).settle()
        return [finding.kind for finding in sim.findings]

    return kinds


@pytest.fixture
def settings(monkeypatch):
    """Undoes what a test sets in torch_npu's switches."""
    from npuloop.tools.pytorch.backend.settings import settings

    monkeypatch.setattr(settings, "options", {})
    monkeypatch.setattr(settings, "sync_debug_mode", settings.sync_debug_mode)


@pytest.fixture
def run(tmp_path):
    """Writes the files, runs `npuloop run`, and gives its status and all its output."""

    def run(*arguments, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        command = [sys.executable, "-c", "import sys, npuloop.tools.cli as c; sys.exit(c.main())"]
        done = subprocess.run(
            [*command, "run", *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=300
        )
        return done.returncode, done.stdout + done.stderr

    return run
