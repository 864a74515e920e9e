"""A failover to a replica that lacks the last commits, while the run's host lives and keeps its lease."""

from collections import Counter

import pytest
from anyio.to_thread import run_sync

from flowcage import AgentReply, BubblewrapWorkspace, Engine, ProcessSandbox, RunStore, Usage
from tests.support.bench import meddle
from tests.support.engines import META
from tests.support.postgres import running_postgres
from tests.support.repositories import make_repository
from tests.support.workspaces import workspace_kind

pytestmark = [pytest.mark.postgres, pytest.mark.slow]
STEPS = """
for (let n = 0; n < 9; n++) {
    await agent(`${n}`)
    if (n == 4) log(await ask('Go on?'))
}"""


@pytest.mark.parametrize(("kept_bytes", "paid_twice"), [(None, []), (0, ["4", "5", "6"])], ids=["kept", "not kept"])
async def test_the_record_the_files_and_the_bill_are_whole(tmp_path, caplog, kept_bytes, paid_twice):
    workspace_kind("bubblewrap")
    workspace, paid = BubblewrapWorkspace(make_repository(tmp_path / "project", {"log.txt": ""})), Counter()

    async def step(request):
        await request.report.stored()
        if fault := faults.pop(request.prompt, None):
            await run_sync(fault)
        paid[request.prompt] += 1
        await request.workspace.run(f"echo {request.prompt} >>log.txt")
        return AgentReply(text="done", usage=Usage(output_tokens=1, cost=1))

    async def answer(event):
        if event.type == "workflow/question":
            await runs.answer(event.run.id, event.question.id, "yes")

    with running_postgres(fsync="off") as server:
        faults = {"4": server.make_replica, "6": server.fail_over}
        store = RunStore(server.new_url(), scope="acme")
        async with Engine({"p": step}, sandbox=ProcessSandbox(warm=0), store=store, workspace=workspace) as engine:
            runs = engine.runs()
            engine.subscribe(answer)
            if kept_bytes is not None:
                engine._worker._writer.recent_commits.most_bytes = kept_bytes
            result = await engine.run(STEPS, meta=META)
            [run] = await runs.list()
            stored = await runs.wait(run.id)
            events = [event async for event in runs.events(run.id)]
            positions = [position for (position,) in meddle(store, "SELECT position FROM entries ORDER BY position")]
            unanswered = meddle(store, "SELECT id FROM questions WHERE answer IS NULL")
            [[scopes_cost]] = meddle(store, "SELECT cost FROM scopes")

    assert ("the store lost" in caplog.text, result.stop_reason, unanswered) == (True, "completed", [])
    assert sorted(prompt for prompt, times in paid.items() if times > 1) == paid_twice
    assert stored.changes.patch.endswith("".join(f"+{n}\n" for n in range(9)).encode())
    assert positions == list(range(1, len(positions) + 1))
    assert [event.number for event in events] == list(range(1, len(events) + 1))
    assert [event.label for event in events if event.type == "workflow/agent-end"] == list("012345678")
    assert stored.total_usage.cost == scopes_cost == paid.total()
