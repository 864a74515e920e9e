import pytest

from tests.support.hostile_runner import Hostile


@pytest.fixture(autouse=True)
def hostile_runner_from_the_pool(request, monkeypatch):
    """With --warm. One member at most, so that the hostile one is the one that the run takes."""
    monkeypatch.setattr(Hostile, "pool_size", min(request.config.option.warm, 1))
