"""A run's history is one ordered log, in which its files have a place."""

import asyncio
import json

import pytest

from flowcage import AgentFailed, AgentReply, BubblewrapWorkspace, Runs, RunStore
from flowcage.workspace.changes import read_changes
from tests.support.bench import Bench, meddle, refused
from tests.support.repositories import make_repository
from tests.support.workspaces import workspace_kind

pytestmark = pytest.mark.usefixtures("each_backend")


def log_of(bench, *kinds):
    rows = meddle(bench.store, "SELECT position, attempt, kind, key, data FROM entries ORDER BY position")
    assert [row[0] for row in rows] == list(range(1, len(rows) + 1))
    return [(attempt, kind, key, json.loads(data)) for _, attempt, kind, key, data in rows if kind in kinds]


@pytest.fixture
def workspace(tmp_path):
    workspace_kind("bubblewrap")
    return BubblewrapWorkspace(make_repository(tmp_path / "project", {"a.txt": "a\n"}))


async def test_all_attempts_share_one_order_and_each_call_notes_what_served_it(tmp_path):
    async def answers(request):
        request.report.model("big-2")
        return AgentReply(text="fine")

    async with Bench(tmp_path) as bench:
        await bench.run("await agent('a', {model: 'big', agentType: 'Plan'})", {"a": AgentFailed()})
        await bench.resume({"a": answers})
    entries = log_of(bench, "call", "outcome", "delivery")
    assert [entry[:2] for entry in entries] == [(n, kind) for n in (1, 2) for kind in ("call", "outcome", "delivery")]
    started, ended = entries[3][3], entries[4][3]
    assert json.loads(started.pop("options")) == {"model": "big", "agent_type": "Plan"}
    assert (started, ended["model"]) == ({"kind": "agent", "provider": "the provider 'model'"}, "big-2")


async def test_the_files_as_of_each_call_can_be_found(tmp_path, workspace):
    async def writes_and_fails(request):
        await request.workspace.write("failed.txt", b"half")
        raise AgentFailed()

    script = "await sh('touch one'); await agent('looks'); await agent('fails'); await sh('rm one; touch two')"
    async with Bench(tmp_path, workspace=workspace) as bench:
        await bench.run(script, {"fails": writes_and_fails})
    files = [(await read_changes(*bench.store.workspace(bench.id, after=seq))).files for seq in (1, 2, 3, 4)]
    assert files == [("one",), ("one",), ("failed.txt", "one"), ("failed.txt", "two")]
    with refused("INVALID_ARGUMENT", "has no child 5"):
        bench.store.workspace(bench.id, after=5)


async def test_a_change_belongs_to_every_call_that_ran_while_it_was_made(tmp_path, workspace):
    async def waits(request):
        await request.workspace.run("touch /tmp/waiting; until [ -e /tmp/done ]; do sleep 0.01; done")
        return AgentReply(text="done")

    async with Bench(tmp_path, workspace=workspace) as bench:
        script = """const waiting = agent('waits')
            await sh('until [ -e /tmp/waiting ]; do sleep 0.01; done; touch one')
            await Promise.all([waiting, sh('touch /tmp/done')])
            await sh('touch two')"""
        await bench.run(script, {"waits": waits})
    waiting, first, _, second = [key for _, _, key, _ in log_of(bench, "call")]
    trees = [(key, set(data["owners"])) for _, _, key, data in log_of(bench, "tree")]
    assert trees == [(first, {waiting, first}), (second, {second})]


async def test_the_store_notes_who_answered_and_when(tmp_path):
    async with Bench(tmp_path) as bench:
        run = await bench.start("return await ask('Well?')")
        asked = await bench.attempt.wait_for("question")
        await asyncio.to_thread(bench.store.answer, run.id, asked.question.id, '"yes"', by="ops")
        assert (await run.result()).value == "yes"
    [(who, waited)] = meddle(bench.store, "SELECT answered_by, answered_at - asked_at FROM questions")
    assert (who, waited > 0) == (b"ops", True)


async def test_a_scope_cannot_copy_the_whole_store(tmp_path):
    with refused("INVALID_ARGUMENT", "whole store"):
        await Runs(tmp_path / "a.db", scope="acme").copy_to(Runs(tmp_path / "b.db"))


@pytest.mark.parametrize("settings", [{"origin": {"scope": "acme"}}, {"scope": ""}, {"scope": 7}, {"scope": "a\0"}])
def test_a_scope_that_would_not_confine_is_refused(tmp_path, settings):
    with refused("INVALID_ARGUMENT", "scope"):
        RunStore(tmp_path, **settings)
