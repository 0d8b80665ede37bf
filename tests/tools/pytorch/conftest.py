import importlib.util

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
