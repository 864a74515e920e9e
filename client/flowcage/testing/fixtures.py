"""Fixtures for pytest. Ask for them with `pytest_plugins = ["flowcage.testing.fixtures"]`.

Override `flowcage_sandbox`, `flowcage_limits` or `flowcage_tools` to change the engine.
Async tests need anyio's plugin, on asyncio.
"""

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

import pytest

from flowcage.engine.engine import Engine
from flowcage.sandbox.base import Sandbox
from flowcage.sandbox.docker import DockerSandbox
from flowcage.seam.limits import Limits
from flowcage.seam.tools import Tools
from flowcage.store.run_store import RunStore
from flowcage.testing import EventRecorder, ModelServer, ScriptedProvider

if TYPE_CHECKING:
    from flowcage.testing import RunnerContainer


@pytest.fixture
def flowcage_provider() -> ScriptedProvider:
    """A `ScriptedProvider`, which has no reply until the test adds some to its `replies`."""
    return ScriptedProvider()


@pytest.fixture
def flowcage_events() -> EventRecorder:
    return EventRecorder()


@pytest.fixture
def flowcage_limits() -> Limits:
    return Limits()


@pytest.fixture
def flowcage_tools() -> Tools:
    """What scripts may call as `tools.NAME()`."""
    return ()


@pytest.fixture
def flowcage_sandbox() -> Sandbox:
    """A Docker sandbox with one warm container, as an engine has by default."""
    return DockerSandbox(warm=1)


@pytest.fixture
async def flowcage_engine(
    request: pytest.FixtureRequest,
    flowcage_provider: ScriptedProvider,
    flowcage_events: EventRecorder,
    flowcage_limits: Limits,
    flowcage_tools: Tools,
    flowcage_sandbox: Sandbox,
) -> AsyncIterator[Engine]:
    """An open engine, made of the five fixtures above. It has `flowcage_store` if the test asks for that too."""
    store = request.getfixturevalue("flowcage_store") if "flowcage_store" in request.fixturenames else None
    providers = {"scripted": flowcage_provider}
    engine = Engine(providers, limits=flowcage_limits, sandbox=flowcage_sandbox, store=store, tools=flowcage_tools)
    async with engine:
        engine.subscribe(flowcage_events)
        yield engine


@pytest.fixture
def flowcage_store(tmp_path_factory: pytest.TempPathFactory) -> RunStore:
    """An empty store. It is outside `tmp_path`, which a test may use as a workspace."""
    return RunStore(tmp_path_factory.mktemp("flowcage-store"))


@pytest.fixture
def flowcage_model_server() -> Iterator[ModelServer]:
    """A running `ModelServer`, which echoes each prompt until the test sets its `handler`."""
    with ModelServer() as server:
        yield server


@pytest.fixture
def flowcage_container(flowcage_limits: Limits) -> Iterator["RunnerContainer"]:
    from flowcage.testing import RunnerContainer

    with RunnerContainer(limits=flowcage_limits) as container:
        yield container
