"""Naming a store in PostgreSQL, and what is made there."""

import os
import shutil
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from flowcage import Engine, ProcessSandbox, Runs, RunStore, WorkflowError
from flowcage.config import load_config
from flowcage.seam.meta import Meta
from flowcage.seam.spec import Plan
from flowcage.store.copying import copy_runs
from flowcage.store.schema import TABLES
from tests.support.bench import meddle, refused
from tests.support.cli import Cli
from tests.support.engines import never
from tests.support.postgres import PASSWORD, free_port, url_at
from tests.support.stores import all_runs

META = Meta(name="n", description="d")
HEADER = "export const meta = {name: 'n', description: 'd'}\n"


def tables_in(postgres, schema):
    return {name for (name,) in postgres.sql(f"SELECT tablename FROM pg_tables WHERE schemaname = '{schema}'")}


def test_many_who_begin_at_once_make_one_store_in_its_own_schema(postgres, postgres_url):
    schema, public = postgres_url.rpartition("=")[2], tables_in(postgres, "public")
    assert (all_runs(RunStore(postgres_url)), tables_in(postgres, schema)) == ([], set())
    with ThreadPoolExecutor(6) as pool:
        submitted = pool.map(lambda _: RunStore(postgres_url).submit(Plan(), META, "key").id, range(6))
        assert len(set(submitted)) == 1
    assert tables_in(postgres, schema) > set(TABLES)
    assert tables_in(postgres, "public") == public


def test_a_schema_that_is_not_ours_or_is_newer_is_left_alone(postgres, postgres_url):
    postgres.sql("CREATE SCHEMA theirs; CREATE TABLE theirs.runs (id int)")
    with refused("STORE_FAILED", "another program's tables.*schema=NAME"):
        RunStore(url_at(postgres.port, "theirs")).submit(Plan(), META)
    assert tables_in(postgres, "theirs") == {"runs"}
    meddle(RunStore(postgres_url), "UPDATE flowcage_format SET version = 4")
    with refused("STORE_FAILED", "format 4.*upgrade flowcage"):
        all_runs(RunStore(postgres_url))


def test_a_user_needs_no_more_than_a_schema(postgres):
    postgres.sql(f"CREATE USER modest PASSWORD '{PASSWORD}'")
    url = url_at(postgres.port, "granted").replace("flowcage:", "modest:")
    with refused("STORE_FAILED", "permission denied.*make the schema for that user"):
        RunStore(url).submit(Plan(), META)
    postgres.sql("CREATE SCHEMA granted AUTHORIZATION modest")
    assert RunStore(url).submit(Plan(), META).status == "queued"


def test_the_pool_is_bounded(postgres, postgres_url):
    store = RunStore(f"{postgres_url}&pool_size=2&application_name=counted")
    with ThreadPoolExecutor(12) as pool:
        assert len(set(pool.map(lambda _: store.submit(Plan(), META).id, range(60)))) == 60
    assert postgres.sql("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'counted'") == [(2,)]


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("postgresql://flowcage:SECRET@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("postgresql://flowcage@127.0.0.1:{port}/postgres?password=SECRET", "password authentication failed"),
        ("postgresql://127.0.0.1:{port}/postgres?user=flowcage&pass%77ord=SECRET", "password authentication failed"),
        ("postgres://flowcage:SECRET@127.0.0.1:{closed}/postgres", "refused.*server is running"),
        ("postgresql://flowcage:a@SECRET@127.0.0.1:{port}/postgres", "write @ as %40"),
        ("postgresql://flowcage:a/SECRET@127.0.0.1:{port}/postgres", "write @ as %40"),
        ("postgresql://flowcage:a?SECRET@127.0.0.1:{port}/postgres", "write @ as %40"),
        ("postgresql://flowcage:%SECRET@127.0.0.1:{port}/postgres", "% as %25"),
        ("postgresql://flowcage:SECRET/postgres", "not of the form"),
        ("postgresql://127.0.0.1:{port}/postgres?password=a&SECRET", "neither libpq's"),
        ("postgresql+psycopg://flowcage:SECRET@127.0.0.1:{port}/postgres", "not of the form"),
        (" postgresql://flowcage:SECRET@127.0.0.1:{port}/postgres", "not of the form"),
        ("'postgresql://flowcage:SECRET@127.0.0.1:{port}/postgres'", "not of the form"),
        ("jdbc:postgresql://127.0.0.1:{port}/postgres?password=SECRET", "not of the form"),
        ("host=127.0.0.1 password=SECRET", "not of the form"),
        ("postgresql://127.0.0.1:{port}/postgres&password=SECRET", "not of the form"),
        ("postgresql:/flowcage:SECRET@127.0.0.1:{port}/postgres", "not of the form"),
        ("postgresql://flowcage:SECRET@127.0.0.1:{port}/postgres?schema=a%22b", "schema must be"),
        ("postgresql://flowcage:SECRET@127.0.0.1:{port}/postgres?pool_size=0", "pool_size must be"),
    ],
)
def test_a_wrong_url_is_explained_and_its_password_never_shown(postgres, tmp_path, monkeypatch, url, says):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(WorkflowError, match=says) as caught:
        RunStore(url.format(port=postgres.port, closed=free_port())).page(1)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("named_by", ["flag", "variable", "file"])
def test_the_command_line_takes_a_url_wherever_it_takes_a_path(postgres_url, tmp_path, named_by):
    cli = Cli(tmp_path)
    flags = ["--store", postgres_url] if named_by == "flag" else []
    if named_by == "variable":
        cli.env["FLOWCAGE_STORE"] = postgres_url
    elif named_by == "file":
        assert PASSWORD not in repr(load_config(cli.write(cli.user_config, f'store = "{postgres_url}"')))
    cli.write("w.js", f"{HEADER}await agent('a'); throw new Error('later')")
    first = cli("run", "w.js", "--agent-command", "env", "--sandbox", "process", *flags)
    cli.write("w.js", f"{HEADER}return await agent('a')")
    second = cli("resume", first.run_id, "--script", "w.js", *flags)
    assert "PATH=" in second.value
    assert "1 reused" in second.stderr
    others = [cli(*words, *flags) for words in (["runs"], ["show", first.run_id, "--json"], ["report", first.run_id])]
    assert [done.returncode for done in others] == [0, 0, 0]
    said = [first, second, *others, cli("show", "ffff", *flags), cli("rm", first.run_id, *flags), cli("runs", *flags)]
    assert "there are no runs in postgresql://flowcage@127.0.0.1" in said[-1].stderr
    assert PASSWORD not in f"{said}{[page.read_text() for page in cli.cwd.glob('*.html')]}"
    assert not cli.store.exists()


@pytest.mark.slow
def test_a_detached_resume_does_not_share_its_parents_connection(postgres_url, tmp_path):
    cli = Cli(tmp_path)
    cli.env["FLOWCAGE_STORE"] = postgres_url
    cli.write("w.js", f"{HEADER}return await agent('a')")
    run_id = cli("run", "w.js", "--agent-command", "cat", "--sandbox", "process").run_id
    assert cli.spawn("resume", run_id, "--detach").stdout.strip() == run_id
    assert cli("watch", run_id).value == "a"
    assert RunStore(postgres_url).get(run_id).attempt == 2


def everything(store):
    runs = all_runs(store)
    return [(run, store.events(run.id), dict(store.calls(run.id)), store.workspace(run.id)) for run in runs]


@pytest.mark.parametrize("fixture", ["v1.db", "v1-retries.db"])
def test_a_store_of_the_first_release_is_copied_whole(postgres_url, tmp_path, fixture):
    original = Path(__file__).parents[1] / "fixtures" / fixture
    source, cli = Path(shutil.copy(original, tmp_path)), Cli(tmp_path)
    ids = sorted(run.id for run in all_runs(RunStore(source)))
    assert sorted(cli("copy-store", postgres_url, "--store", source, "--json").value["copied"]) == ids
    assert everything(RunStore(postgres_url)) == everything(RunStore(source))
    again = cli("copy-store", postgres_url, "--store", source)
    assert f"copied 0 runs from {source} to postgresql://flowcage@" in again.stdout


async def test_a_copied_run_goes_on_with_its_saved_workflow_on_a_host_that_lacks_it(bench, postgres_url, tmp_path):
    saved = tmp_path / ".flowcage" / "workflows" / "inner.js"
    saved.parent.mkdir(parents=True)
    saved.write_text("export const meta = {name: 'inner', description: 'd'}\nreturn await agent('in')")
    run = await bench.start("return [await workflow('inner'), await agent('hang')]", {"hang": never})
    await bench.heard.wait_for("workflow/agent-start", seq=2)
    meddle(bench.store, """INSERT INTO scopes VALUES ('"acme"', 2.5)""")
    target = RunStore(postgres_url)
    with refused("RUN_ACTIVE", "its copy would run a second time"):
        list(copy_runs(bench.store.database, target.database))
    await run.leave(0)
    meddle(target, """INSERT INTO scopes VALUES ('"acme"', 4)""")
    for is_new in (True, False):
        assert list(copy_runs(bench.store.database, target.database)) == [(run.id, is_new)]
        assert meddle(target, "SELECT sum(cost) FROM scopes") == [(6.5,)]
    os.renames(saved, tmp_path / "gone.js")
    bench.model.replies = {"": bench.reply}
    async with Engine({"model": bench.model}, sandbox=ProcessSandbox(warm=0), store=target) as engine, engine.work():
        assert (await Runs(postgres_url).wait(run.id)).value == ["in#1", "hang#2"]
    bench.heard.events.clear()
