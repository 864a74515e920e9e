"""A store that the first release wrote. If one of these fails, mend the code and not the fixture."""

import json
import shutil
import signal
import subprocess
import sys
from collections import Counter

import pytest

from flowcage import Runs, RunStore
from flowcage.report.files import write_report
from flowcage.store.schema import VERSION
from flowcage.store.sqlite.locks import FileLock
from tests.store import host
from tests.store.make_fixture import FIXTURES, save_inner
from tests.support.bench import Bench, refused, sql
from tests.support.stores import all_runs

VALUE = json.loads((FIXTURES / "v1.json").read_text())


@pytest.fixture
def store(bench):
    bench.store.path.parent.mkdir()
    shutil.copyfile(FIXTURES / "v1.db", bench.store.path)
    return bench.store


async def test_it_is_read_whole(store, tmp_path):
    killed, resumed = all_runs(store)
    assert (killed.status, killed.summary, store.value(killed)) == ("interrupted", None, None)
    assert (resumed.status, resumed.attempt, resumed.scope, resumed.origin) == ("completed", 2, "fixture", {})
    assert (resumed.meta.phases[0].title, store.value(resumed)) == ("Ask", VALUE)
    summary, plan = resumed.summary, store.plan(resumed.id)
    assert (summary.agents_reused, summary.failures[0].raw_text, summary.dropped[0].index) == (8, "No.", 2)
    assert (summary.usage.output_tokens, summary.total_usage.output_tokens) == (1, 81)
    assert (plan.filename, plan.args_json, plan.budget) == ("fixture.js", '{"n":7}', 1000)
    kinds = Counter(stored.event.type.removeprefix("workflow/") for stored in store.events(resumed.id))
    assert kinds == {"start": 2, "phase": 2, "log": 4, "agent-start": 20, "agent-end": 20, "end": 2}
    calls = {call.prompt: call for _, call in store.calls(resumed.id)}
    assert (calls["shaped é😀\0"].options["agent_type"], calls["broken"].failure.kind) == ("t", "refusal")
    assert (calls["flaky"].attempt, calls["early"].usage.output_tokens) == (2, 10)
    for run, text in [(resumed, "it would not"), (killed, "read 49")]:
        await write_report(Runs(store), run, tmp_path / "report.html")
        assert text in (tmp_path / "report.html").read_text()


async def test_only_its_failed_call_runs_again(store, bench, tmp_path):
    save_inner(tmp_path)
    bench.id = all_runs(store)[1].id
    result = await bench.resume()
    assert (bench.asked, result.value) == (["broken"], [*VALUE[:-1], "broken#1"])


async def test_its_killed_run_finishes(store, capsys):
    committed = {call.prompt for _, call in store.calls(all_runs(store)[0].id)}
    await host.attempt(store.path, seed=2)
    result = json.loads(capsys.readouterr().out.splitlines()[-1])["result"]
    assert any(prompt.startswith("check") for prompt in committed)
    assert (result["stop_reason"], result["agents_reused"]) == ("completed", len(committed))


def everything(store):
    return [(run, store.plan(run.id), store.events(run.id), dict(store.calls(run.id))) for run in all_runs(store)]


def version(store):
    return sql(store.path, "PRAGMA user_version")[0][0]


async def test_opening_migrates_it_to_the_tables_of_a_new_store(store, bench, tmp_path):
    before = everything(store)
    assert version(store) == VERSION
    await bench.run("return 1")
    assert (version(store), everything(store)[1:]) == (VERSION, before)
    assert [run.scope for run in all_runs(RunStore(store.path, scope="fixture"))] == ["fixture"]
    async with Bench(tmp_path / "new") as fresh:
        await fresh.run("return 1")
    tables = "SELECT name, sql FROM sqlite_master ORDER BY name"
    assert sql(store.path, tables) == sql(fresh.store.path, tables)


async def test_it_is_read_but_not_migrated_under_a_live_run(store, bench):
    [[live]] = sql(store.path, "SELECT run_id FROM attempts WHERE summary IS NULL")
    lock = FileLock(store.database.locks, live)
    with refused("STORE_FAILED", f"an earlier flowcage is still running {live}"):
        await bench.start("return 1")
    assert (version(store), store.get(live).status) == (1, "running")
    # As the earlier release passes on a cancel.
    sql(store.path, f"UPDATE runs SET cancel_reason = 'to upgrade' WHERE id = '{live}'")
    lock.release()
    assert (await bench.run("return 1")).value == 1
    assert store.get(live).status == "cancelled"


async def test_its_killed_run_can_be_cancelled_and_then_followed(store):
    runs, killed = Runs(store), all_runs(store)[0].id
    await runs.cancel(killed)
    last = [event async for event in runs.events(killed, follow=True)][-1]
    assert (last.type, last.stop_reason) == ("workflow/end", "cancelled")


KILLED_MIGRATION = """
import os, signal, sqlite3, sys
from flowcage import RunStore
connect = sqlite3.connect
def step(statement):
    if statement.lstrip().startswith(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
def traced(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.execute("PRAGMA cache_size = 1")
    connection.set_trace_callback(step)
    return connection
sqlite3.connect = traced
RunStore(sys.argv[1]).page(1)
"""


@pytest.mark.parametrize(
    "before", ["CREATE TABLE outcomes", "INSERT INTO entries", "DROP TABLE old_turns", "COMMIT", "PRAGMA incremental"]
)
async def test_a_migration_that_is_killed_loses_nothing(store, bench, before):
    whole = everything(RunStore(shutil.copyfile(store.path, store.path.with_name("copy.db"))))
    assert subprocess.run([sys.executable, "-c", KILLED_MIGRATION, store.path, before]).returncode == -signal.SIGKILL
    assert (version(store), everything(store)) == (VERSION if "PRAGMA" in before else 1, whole)
    await bench.run("return 1")
    assert (version(store), everything(store)[1:]) == (VERSION, whole)


async def test_a_retry_that_the_first_release_stored_is_not_paid_for_again(bench):
    bench.store.path.parent.mkdir()
    shutil.copyfile(FIXTURES / "v1-retries.db", bench.store.path)
    [run] = all_runs(bench.store)
    bench.id = run.id
    assert [failure.label for failure in run.summary.lost_calls] == ["vote"]
    assert len(run.summary.failures) > 1
    result = await bench.resume()
    assert (bench.asked, result.value[:-1]) == (["vote"], bench.store.value(run)[:-1])
