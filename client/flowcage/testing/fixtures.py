"""Fixtures for pytest. Ask for them with `pytest_plugins = ["flowcage.testing.fixtures"]`.

Override `flowcage_sandbox` or `flowcage_limits` to change the engine. Async tests need anyio's plugin, on asyncio.
"""

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

import pytest

from flowcage.engine.engine import Engine
from flowcage.sandbox.base import Sandbox
from flowcage.sandbox.docker import DockerSandbox
from flowcage.seam.limits import Limits
from flowcage.testing import EventRecorder, ScriptedProvider

if TYPE_CHECKING:
    from flowcage.testing import RunnerContainer


@pytest.fixture
def flowcage_provider() -> ScriptedProvider:
    """Has no reply until the test adds some to its `replies`."""
    return ScriptedProvider()


@pytest.fixture
def flowcage_events() -> EventRecorder:
    return EventRecorder()


@pytest.fixture
def flowcage_limits() -> Limits:
    return Limits()


@pytest.fixture
def flowcage_sandbox() -> Sandbox:
    return DockerSandbox(warm=0)


@pytest.fixture
async def flowcage_engine(
    flowcage_provider: ScriptedProvider,
    flowcage_events: EventRecorder,
    flowcage_limits: Limits,
    flowcage_sandbox: Sandbox,
) -> AsyncIterator[Engine]:
    """An open engine, made of the four fixtures above."""
    async with Engine({"scripted": flowcage_provider}, limits=flowcage_limits, sandbox=flowcage_sandbox) as engine:
        engine.subscribe(flowcage_events)
        yield engine


@pytest.fixture
def flowcage_container(flowcage_limits: Limits) -> Iterator["RunnerContainer"]:
    from flowcage.testing import RunnerContainer

    with RunnerContainer(limits=flowcage_limits) as container:
        yield container
