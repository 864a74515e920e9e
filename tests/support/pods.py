"""Shared by the tests that use the cluster."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from flowcage import AgentReply, Engine, Limits, WorkflowError

META = {"name": "cluster", "description": "Runs in a pod"}
# The first test to need the cluster may have to download it, so fixtures are not timed.
on_the_cluster = [pytest.mark.opt_in("kubernetes"), pytest.mark.timeout(180, func_only=True)]


async def echo(request):
    return AgentReply(text=request.prompt)


@asynccontextmanager
async def waiting_run(sandbox, limits=None):
    """A run whose script is waiting for an agent, and the event that lets that agent answer."""
    asked, release = asyncio.Event(), asyncio.Event()

    async def hold(request):
        asked.set()
        await release.wait()
        return AgentReply(text=request.prompt)

    async with (
        Engine({"hold": hold}, limits=limits or Limits(), sandbox=sandbox) as engine,
        await engine.start("return await agent('held')", meta=META) as run,
    ):
        await asked.wait()
        yield run, release


async def launch_failure(sandbox, limits=None):
    with pytest.raises(WorkflowError) as raised:
        await sandbox.launch(limits or Limits())
    assert raised.value.code == "SANDBOX_UNAVAILABLE"
    return raised.value.message


def only_pod(cluster, namespace):
    (pod,) = cluster.pods(namespace)
    return pod
