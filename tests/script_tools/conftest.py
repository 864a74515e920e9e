import pytest

from flowcage import Engine, Limits, ProcessSandbox
from tests.support.cli import Cli
from tests.support.engines import echo


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.fixture
def engine_with(tmp_path):
    """Makes engines that share one store."""

    def make(*tools, provider=echo, limits=None, **settings):
        settings = {"store": tmp_path / "runs.db", "sandbox": ProcessSandbox(warm=0), **settings}
        limits = Limits(**{"suspend_after_ms": 10, **(limits or {})})
        return Engine({"test": provider}, tools=tools, limits=limits, **settings)

    return make
