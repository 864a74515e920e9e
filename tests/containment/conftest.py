from pathlib import Path

import pytest

from tests.support.hostile_runner import Hostile

HEAVY = ("test_limits.py", "test_loops.py", "test_orphans.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Real containers, floods and whole hosts take minutes, so they are left to .ci/run."""
    for item in items:
        heavy = item.get_closest_marker("docker") or item.path.name in HEAVY
        if heavy and item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def hostile_runner_from_the_pool(request, monkeypatch):
    """With --warm. One member at most, so that the hostile one is the one that the run takes."""
    monkeypatch.setattr(Hostile, "pool_size", min(request.config.option.warm, 1))
