"""A store of format 2. If one of these fails, mend the code and not the fixture."""

import json
import shutil

import pytest

from flowcage import Runs
from flowcage.report.files import write_report
from flowcage.store.schema import TABLES
from tests.store import host
from tests.store.make_fixture import FIXTURES, SERVED, save_inner, service
from tests.support.bench import meddle
from tests.support.stores import all_runs
from tests.support.workspaces import workspace_kind

VALUE = json.loads((FIXTURES / "v2.json").read_text())


@pytest.fixture
def store(bench):
    bench.store.path.parent.mkdir()
    shutil.copyfile(FIXTURES / "v2.db", bench.store.path)
    return bench.store


async def test_it_is_read_whole(store, tmp_path):
    empty = {table for table in TABLES if not meddle(store, f"SELECT 1 FROM {table}")}
    assert empty == {"commands", "copied_costs"}
    killed, served, resumed = all_runs(store)
    assert [run.status for run in (killed, served, resumed)] == ["interrupted", "suspended", "completed"]
    assert (resumed.attempt, store.value(resumed)) == (2, VALUE)
    runs = Runs(store.path, scope="acme")
    [question] = (await runs.get(served.id)).questions
    assert (question.tool, question.arguments) == ("refund", {"amount": 5})
    turns = await runs.transcript(served.id, question.seq)
    assert [turn.kind for turn in turns] == ["start", "reply", "tool_call", "tool_result", "reply"]
    spent = (await runs.usage()).total
    assert (spent.output_tokens, spent.cost > 0) == (15, True)
    assert (await runs.submit(SERVED, key="order-17", max_cost=10)).id == served.id
    for run, text in [(resumed, "it would not"), (served, "look_up"), (killed, "read 49")]:
        await write_report(Runs(store), run, tmp_path / "report.html")
        assert text in (tmp_path / "report.html").read_text()


async def test_only_its_failed_call_runs_again(store, bench, tmp_path):
    save_inner(tmp_path)
    bench.id = all_runs(store)[-1].id
    result = await bench.resume()
    assert (bench.asked, result.value) == (["broken"], [*VALUE[:-1], "broken#1"])


async def test_its_killed_run_finishes(store, capsys):
    committed = {call.prompt for _, call in store.calls(all_runs(store)[0].id) if call.reply_json}
    await host.attempt(store.path, seed=2)
    result = json.loads(capsys.readouterr().out.splitlines()[-1])["result"]
    assert any(prompt.startswith("check") for prompt in committed)
    assert (result["stop_reason"], result["agents_reused"]) == ("completed", len(committed))


async def test_its_waiting_child_goes_on_with_its_turns_and_files(store, tmp_path):
    workspace_kind("bubblewrap")
    # A worker would take that run too.
    await Runs(store).cancel(all_runs(store)[0].id)
    (empty := tmp_path / "empty").mkdir()
    async with service(store.path, empty) as (engine, server, called):
        runs = engine.runs("acme")
        [run] = await runs.list()
        await runs.answer(run.id, run.questions[0].id, "yes")
        async with engine.work():
            result = await runs.wait(run.id)
    assert (result.value, called, len(server.requests)) == (["said", "done", "one\n17 \n"], ["refund"], 1)
    assert result.changes.files == ("a.txt",)
