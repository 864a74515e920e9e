"""An engine under test, and the simplest children."""

from contextlib import asynccontextmanager

import anyio
import pytest

from flowcage import AgentReply, Engine, Limits, ProcessSandbox
from flowcage.testing import EventRecorder
from tests.support.containers import containers
from tests.support.processes import runner_groups

META = {"name": "host", "description": "A test of the host's side"}
# Those whose boxes `boxes()` can count.
local_sandboxes = pytest.mark.parametrize(
    "sandbox", ["process", pytest.param("docker", marks=pytest.mark.docker)], indirect=True
)


async def echo(request):
    return AgentReply(text=request.prompt)


async def never(request):
    await anyio.sleep_forever()


@asynccontextmanager
async def watched_engine(provider=echo, sandbox=None, clock=None, **limits):
    """An engine and its events, which must pair by the time it has closed."""
    events = EventRecorder()
    sandbox = sandbox or ProcessSandbox(warm=0)
    async with Engine({"test": provider}, limits=Limits(**limits), sandbox=sandbox, clock=clock) as engine:
        engine.subscribe(events)
        yield engine, events
    events.assert_paired()


async def until(condition, seconds=60):
    """For a state that announces no change."""
    with anyio.fail_after(seconds):
        while not (found := condition()):
            await anyio.sleep(0.02)
    return found


def boxes(sandbox):
    return runner_groups() if isinstance(sandbox, ProcessSandbox) else containers()
