"""A store of format 2, in SQLite and in PostgreSQL. If one of these fails, mend the code and not the fixture."""

import hashlib
import json
import re
import shutil

import pytest

from flowcage import Runs, RunStore
from flowcage.report.files import write_report
from flowcage.store.schema import TABLES, VERSION
from tests.store import host
from tests.store.make_fixture import FIXTURES, SERVED, save_inner, service
from tests.support.bench import Bench, meddle, refused, sql
from tests.support.stores import all_runs
from tests.support.workspaces import workspace_kind


def restore_dump(server):
    """Gives the URL of a schema with the fixture in it."""
    url = server.new_url()
    schema = url.rpartition("=")[2]
    server.sql(re.sub(r"(?<= )flowcage(?=[.;])", schema, (FIXTURES / "v2-postgres.sql").read_text()))
    # The lease of its killed run must have run out, whatever the date is here.
    server.sql(f"UPDATE {schema}.holds SET until = now()")
    return url


@pytest.fixture(params=["v2", pytest.param("v2-postgres", marks=pytest.mark.postgres)])
def fixture(request):
    return request.param


@pytest.fixture
def address(request, fixture, tmp_path):
    if fixture == "v2":
        return shutil.copyfile(FIXTURES / "v2.db", tmp_path / "runs.db")
    return restore_dump(request.getfixturevalue("postgres"))


@pytest.fixture
def store(address):
    return RunStore(address)


@pytest.fixture
def value(fixture):
    return json.loads((FIXTURES / f"{fixture}.json").read_text())


async def test_it_is_read_whole(store, value, tmp_path):
    empty = {table for table in TABLES if not meddle(store, f"SELECT 1 FROM {table}")}
    assert empty == {"commands", "copied_costs"}
    killed, served, resumed = all_runs(store)
    assert [run.status for run in (killed, served, resumed)] == ["interrupted", "suspended", "completed"]
    assert (resumed.attempt, store.value(resumed)) == (2, value)
    runs = Runs(store, scope="acme")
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


async def test_only_its_failed_call_runs_again(store, value, tmp_path):
    save_inner(tmp_path)
    async with Bench(tmp_path, store=store) as bench:
        bench.id = all_runs(store)[-1].id
        result = await bench.resume()
    assert (bench.asked, result.value) == (["broken"], [*value[:-1], "broken#1"])


async def test_its_killed_run_finishes(store, capsys):
    committed = {call.prompt for _, call in store.calls(all_runs(store)[0].id) if call.reply_json}
    await host.attempt(store, seed=2)
    result = json.loads(capsys.readouterr().out.splitlines()[-1])["result"]
    assert any(prompt.startswith("check") for prompt in committed)
    assert (result["stop_reason"], result["agents_reused"]) == ("completed", len(committed))


async def test_its_waiting_child_goes_on_with_its_turns_and_files(store, tmp_path):
    workspace_kind("bubblewrap")
    # A worker would take that run too.
    await Runs(store).cancel(all_runs(store)[0].id)
    (empty := tmp_path / "empty").mkdir()
    async with service(store, empty) as (engine, server, called):
        runs = engine.runs("acme")
        [run] = await runs.list()
        await runs.answer(run.id, run.questions[0].id, "yes")
        async with engine.work():
            result = await runs.wait(run.id)
    assert (result.value, called, len(server.requests)) == (["said", "done", "one\n17 \n"], ["refund"], 1)
    assert result.changes.files == ("a.txt",)


async def test_its_scopes_launches_and_commands_get_their_own_fields(store):
    _, served, resumed = all_runs(store)
    assert (served.scope, resumed.scope, resumed.launch.launcher) == ("acme", "fixture", "sdk")
    assert [scope for (scope,) in meddle(store, "SELECT scope FROM scopes")] == ["acme"]
    starts = [row.event for row in store.events(served.id) if row.event.type == "workflow/agent-start"]
    assert [event.kind for event in starts] == ["command", "agent", "agent"]


@pytest.mark.parametrize(
    ("origin", "launcher", "notes"),
    [
        ({"directory": "/a", "flags": {"model": "m"}, "team": "x"}, "cli", {"team": "x"}),
        ({"directory": "/a", "dsh": {"session": "s"}}, "dsh", {"dsh": {"session": "s"}}),
        ({"flags": {"new_checkout": True}}, "sdk", {"flags": {"new_checkout": True}}),
        ({"directory": "/a", "flags": ["new_checkout"]}, "sdk", {"directory": "/a", "flags": ["new_checkout"]}),
    ],
)
def test_only_what_flowcage_put_into_an_origin_becomes_a_launch(tmp_path, origin, launcher, notes):
    path = shutil.copyfile(FIXTURES / "v2.db", tmp_path / "runs.db")
    sql(path, f"UPDATE attempts SET origin = CAST('{json.dumps(origin)}' AS BLOB)")
    [run] = RunStore(path).page(1)
    assert (run.launch.launcher, run.origin) == (launcher, notes)
    assert run.launch.settings == ({"model": "m"} if launcher == "cli" else {})


async def test_scopes_that_were_no_strings_stay_apart_and_keep_their_keys(tmp_path):
    path = shutil.copyfile(FIXTURES / "v2.db", tmp_path / "runs.db")
    digest = hashlib.sha256(json.dumps(["7", "order-17"]).encode()).hexdigest()
    sql(path, f"UPDATE runs SET scope = '7', submit_key = '{digest}' WHERE status = 'suspended'")
    sql(path, "UPDATE runs SET scope = '5' WHERE status = 'completed'")
    sql(path, """UPDATE runs SET scope = '"5"' WHERE status = 'running'""")
    killed, served, resumed = all_runs(RunStore(path))
    assert (killed.scope, served.scope, resumed.scope) == ("5", "7", "json:5")
    assert (await Runs(path, scope="7").submit(SERVED, key="order-17", max_cost=10)).id == served.id


def test_the_summary_of_a_run_that_had_ended_counts_its_commands_apart(tmp_path):
    path = shutil.copyfile(FIXTURES / "v2.db", tmp_path / "runs.db")
    [[served]] = sql(path, "SELECT id FROM runs WHERE status = 'suspended'")
    summary = json.dumps({"stop_reason": "cancelled", "agents_started": 3, "agents_ran": 3})
    sql(path, f"UPDATE attempts SET summary = CAST('{summary}' AS BLOB) WHERE run_id = '{served}' AND attempt = 1")
    found = RunStore(path).get(served).summary
    assert (found.agents_started, found.agents_ran, found.commands_started, found.commands_ran) == (2, 2, 1, 1)


async def test_a_resumed_attempt_that_is_under_way_keeps_the_budget_that_it_began_with(tmp_path):
    path = shutil.copyfile(FIXTURES / "v2.db", tmp_path / "runs.db")
    [[run_id]] = sql(path, "SELECT id FROM runs WHERE status = 'completed'")
    # Its first attempt used 80 tokens. The second was drained before its last call, `broken`.
    low_budget = "CAST(json_set(CAST(plan AS TEXT), '$.budget', 50) AS BLOB)"
    sql(path, f"UPDATE attempts SET plan = {low_budget}, summary = NULL, ended_at = NULL WHERE attempt = 2")
    sql(path, "DELETE FROM outcomes WHERE attempt = 2 AND failure IS NOT NULL")
    sql(path, f"UPDATE runs SET status = 'queued', due_at = 1 WHERE id = '{run_id}'")
    save_inner(tmp_path)
    async with Bench(tmp_path, store=RunStore(path)) as bench:
        bench.model.replies = {"": bench.reply}
        result = await (await bench.engine.adopt(run_id)).result()
    assert (result.stop_reason, bench.asked) == ("completed", ["broken"])


def test_its_files_as_of_a_call_are_not_made_up(store):
    with refused("INVALID_ARGUMENT", "did not note which call"):
        store.workspace(all_runs(store)[1].id, after=1)


def test_long_texts_are_migrated_whole(tmp_path):
    path = shutil.copyfile(FIXTURES / "v2.db", tmp_path / "runs.db")
    sql(path, "UPDATE calls SET prompt = CAST(printf('%.*c', 3000000, 'p') AS BLOB) WHERE position = 1")
    sql(path, "UPDATE outcomes SET reply = CAST(printf('%.*c', 5000, '1') AS BLOB) WHERE position = 1")
    store = RunStore(path)
    calls = [call for run in all_runs(store) for _, call in store.calls(run.id) if len(call.prompt) > 1000]
    assert {(call.prompt, call.reply_json) for call in calls} == {("p" * 3_000_000, "1" * 5000)}


def test_postgres_is_migrated_to_the_tables_of_a_new_store_but_not_under_a_live_run(postgres, postgres_url):
    def tables(url):
        columns = "table_name, column_name, data_type, is_nullable, column_default, collation_name"
        query = f"SELECT {columns} FROM information_schema.columns WHERE table_schema = current_schema()"
        indexes = "SELECT regexp_replace(indexdef, '.* USING ', tablename) FROM pg_indexes"
        store = RunStore(url)
        return set(meddle(store, query)), sorted(meddle(store, f"{indexes} WHERE schemaname = current_schema()"))

    schema = (url := restore_dump(postgres)).rpartition("=")[2]
    postgres.sql(f"UPDATE {schema}.holds SET until = now() + interval '1 hour'")
    with refused("STORE_FAILED", "an earlier flowcage is still running"):
        RunStore(url).page(1)
    assert postgres.sql(f"SELECT version FROM {schema}.flowcage_format") == [(2,)]
    postgres.sql(f"UPDATE {schema}.holds SET until = now()")
    assert tables(url) == tables(postgres_url)
    assert postgres.sql(f"SELECT version FROM {schema}.flowcage_format") == [(VERSION,)]
