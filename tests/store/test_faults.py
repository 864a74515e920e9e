"""Bad ids, contested runs and broken stores: each gives a clear error and damages nothing."""

import asyncio
import shutil

import pytest

from flowcage import AgentFailed, Engine, Limits, ProcessSandbox, WorkflowError
from flowcage.store.run_store import RunStore
from tests.support.bench import Bench, refused, sql
from tests.support.engines import never, until
from tests.support.memory_runner import MemorySandbox, script
from tests.support.stores import all_runs, commands_of

ONE = "return await agent('a')"


@pytest.mark.parametrize("run_id", ["nope", "", "%", "../runs.db", "\0", "\ud800", "\x1b[2J" * 1000])
async def test_an_unknown_id(bench, run_id):
    await bench.run(ONE)
    with refused("RUN_NOT_FOUND", "has no run '[^\x1b]{0,500}'; `flowcage runs` lists them"):
        await bench.engine.resume(run_id)
    assert list(bench.store.database.locks.iterdir()) == []


async def test_an_id_that_is_not_text(bench):
    with refused("INVALID_ARGUMENT", "id is a string, not NoneType"):
        await bench.engine.resume(None)


async def test_an_ambiguous_id(bench):
    firsts = []
    while len(set(firsts)) == len(firsts):
        await bench.run("return 1")
        firsts.append(bench.id[0])
    with refused("RUN_NOT_FOUND", f"several runs begin with .*{bench.id}.*give more of the id"):
        await bench.engine.resume(bench.id[0])


async def test_an_engine_without_a_store_cannot_resume():
    async with Engine({"a": never}, sandbox=ProcessSandbox(warm=0)) as engine:
        with refused("INVALID_ARGUMENT", "store=PATH"):
            await engine.resume("abc")


async def test_a_live_run_is_neither_resumed_nor_removed_nor_disturbed(bench):
    async with await bench.start(ONE, {"a": never}) as run:
        with refused("RUN_ACTIVE", "still running; wait for it, or cancel it first"):
            await bench.engine.resume(run.id)
        with refused("RUN_ACTIVE", "still running"):
            bench.store.remove(run.id)
        assert (bench.store.get(run.id).status, bench.store.get(run.id).attempt) == ("running", 1)
        bench.store.request_cancel(run.id, "still heard")
        assert "still heard" in (await run.result()).error


async def test_of_two_resumes_at_once_one_wins(bench, tmp_path):
    await bench.run("return 1")
    async with Bench(tmp_path) as other:
        other.id = bench.id
        attempts = [one.restart({"a": never}, script=ONE) for one in (bench, other)]
        outcomes = await asyncio.gather(*attempts, return_exceptions=True)
        assert [outcome.code for outcome in outcomes if isinstance(outcome, WorkflowError)] == ["RUN_ACTIVE"]
        assert bench.store.get(bench.id).attempt == 2


@pytest.mark.parametrize("options", [{"script": "return ("}, {"budget": -1}, {"args": {1}}, {"subagent_provider": "x"}])
async def test_a_refused_resume_leaves_the_run_as_it_was(bench, options):
    await bench.run(ONE)
    before = bench.store.get(bench.id)
    with pytest.raises(WorkflowError):
        await bench.resume(**options)
    assert bench.store.get(bench.id) == before
    assert (await bench.resume()).value == "a#1"


async def test_a_refused_start_leaves_no_run(tmp_path):
    async with Bench(tmp_path) as bench:
        with refused("SCRIPT_PARSE", "workflow.js"):
            await bench.start("return (")
    assert (all_runs(bench.store), list(bench.store.database.locks.iterdir())) == ([], [])


def overwrite(path):
    path.write_bytes(b"not a database, " * 500)


def scramble(path):
    data = path.read_bytes()
    path.write_bytes(data[:4096] + b"\xff" * (len(data) - 4096))


def make_foreign(path):
    path.unlink()
    sql(path, "CREATE TABLE invoices (total)")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (overwrite, "damaged or not a store; move it aside"),
        (scramble, "damaged or not a store; move it aside"),
        (lambda path: path.write_bytes(path.read_bytes()[:6000]), "damaged or not a store"),
        (lambda path: sql(path, "UPDATE attempts SET meta = '{'"), "a record is unreadable.*damaged"),
        (lambda path: sql(path, "DROP TABLE attempts"), "no such table.*damaged"),
        (lambda path: sql(path, "PRAGMA user_version = 4"), "format 4.*up to 3.*upgrade flowcage"),
        (make_foreign, "another program's database.*choose another path"),
    ],
    ids=["overwritten", "scrambled", "truncated", "bad record", "missing table", "newer", "foreign"],
)
async def test_an_unusable_store_is_named_and_left_alone(tmp_path, spoil, message):
    async with Bench(tmp_path) as first:
        await first.run(ONE)
    spoil(first.store.path)
    before = first.store.path.read_bytes()
    async with Bench(tmp_path) as bench:
        with refused("STORE_FAILED", message):
            await bench.engine.resume(first.id)
        with refused("STORE_FAILED", str(bench.store.path)):
            all_runs(bench.store)
        if "record" not in message:
            with refused("STORE_FAILED", message):
                await bench.start(ONE)
    assert (bench.asked, bench.store.path.read_bytes()) == ([], before)


async def test_a_reply_that_is_missing_from_its_record_stops_the_resume(bench):
    await bench.run(ONE)
    sql(bench.store.path, "UPDATE entries SET body = NULL WHERE kind = 'outcome'")
    result = await bench.resume()
    assert (result.error_code, bench.asked) == ("STORE_FAILED", [])


async def test_a_store_whose_folder_cannot_be_made(tmp_path):
    (tmp_path / "state").write_text("a file")
    async with Bench(tmp_path) as bench:
        with refused("STORE_FAILED", "permissions of its folder"):
            await bench.start(ONE)


async def test_a_store_that_is_deleted_stops_its_runs_and_is_then_made_anew(bench):
    def delete(request):
        shutil.rmtree(bench.store.path.parent)
        return "lost"

    result = await bench.run("await agent('a'); await agent('b')", {"a": delete})
    assert (result.error_code, bench.asked) == ("STORE_FAILED", ["a"])
    assert "moved or deleted" in result.error
    await bench.run(ONE)
    assert [run.id for run in all_runs(RunStore(bench.store.path))] == [bench.id]


async def test_a_cancel_holds_while_a_resume_waits_for_a_sandbox(tmp_path):
    async with Bench(tmp_path, MemorySandbox(), limits=Limits(max_concurrent_runs=1)) as bench:
        one = script(lambda js: js.all([js.agent("a")]))
        await bench.run(one, {"a": AgentFailed()})
        run_id = bench.id
        async with await bench.start(one, {"a": never}):
            resuming = asyncio.create_task(bench.engine.resume(run_id))
            await until(lambda: bench.store.get(run_id).status == "running")
            bench.store.request_cancel(run_id, "not now")
            with refused("CANCELLED", "not now"):
                await resuming
        assert (bench.store.get(run_id).attempt, commands_of(bench.store, run_id)) == (1, [])


async def test_an_engine_with_a_scope_cannot_resume_anothers_run(tmp_path):
    async with (
        Bench(tmp_path, MemorySandbox(), scope="north") as north,
        Bench(tmp_path, MemorySandbox(), scope="south") as south,
    ):
        await north.run(script(lambda js: js.all([])))
        for south.id in (north.id, north.id[0]):
            with refused("RUN_NOT_FOUND", "this scope has no run"):
                await south.resume()
        assert (await north.resume()).stop_reason == "completed"


async def test_no_look_up_reads_every_run(bench):
    await bench.run(ONE)
    many = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20000)"
    columns = "runs (id, scope, created_at, seed, attempt, status, started_at)"
    sql(bench.store.path, f"{many} INSERT INTO {columns} SELECT printf('%016x', i), i, 0, '', 1, 'error', i FROM n")
    store, steps = RunStore(bench.store.path), []
    store.database.keep_open()
    store.database.write(lambda connection: connection.set_progress_handler(lambda: steps.append(1), 100))
    assert store.get(bench.id[:12]).id == store.page(1)[0].id
    assert store.events(bench.id)
    store.database.close()
    assert len(steps) < 50
