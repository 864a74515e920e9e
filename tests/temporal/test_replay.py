"""Workflows that are open during an upgrade are replayed by the new code. These need no server.

`python -m tests.temporal.test_replay NAME` records the histories of today's code beside those of earlier releases.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from flowcage.temporal.workflow import RunWorkflow, workflow_id

HISTORIES = Path(__file__).with_name("histories")


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(HISTORIES.iterdir()), ids=lambda path: path.stem)
async def test_a_recorded_history_still_replays(path):
    history = WorkflowHistory.from_json("", path.read_text())
    name = history.events[0].workflow_execution_started_event_attributes.workflow_id
    assert name.startswith(workflow_id(""))
    replayer = Replayer(workflows=[RunWorkflow], workflow_runner=UnsandboxedWorkflowRunner())
    await replayer.replay_workflow(WorkflowHistory(name, history.events))


async def record(name, folder):
    from tests.temporal.server import start
    from tests.temporal.site import Site, asleep, failure

    async with await start(identity="test") as server:
        site = Site(server.client, Path(folder))
        gate = site.gate("busy")
        async with site.worker():
            run, handle = await site.begin("await ask('Go on?'); await agent('busy')")
            await asleep(handle)
            await site.runs.answer(run.id, (await site.runs.get(run.id)).questions[0].id, "yes")
            await gate.reached.wait()
            await handle.cancel()
            await failure(handle)
        (HISTORIES / f"{name}.json").write_text((await handle.fetch_history()).to_json() + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(record(sys.argv[1], temporary))
