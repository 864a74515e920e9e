"""What the store keeps, and who may read it."""

import json
import os
import stat

from flowcage import AgentFailed, Usage
from flowcage.store.run_store import RunStore
from tests.support.bench import Bench, refused, sql
from tests.support.engines import never
from tests.support.stores import all_runs


async def test_the_whole_run_is_stored(bench):
    script = "phase('P'); log('hi'); return [await agent('a', {model: 'm'}), await agent('b'), 'x'.repeat(1e6)]"
    failure = AgentFailed("no", kind="refusal", usage=Usage(output_tokens=3))
    result = await bench.run(script, {"b": failure}, args={"k": 1}, budget=99)
    run, plan = bench.store.get(bench.id), bench.store.plan(bench.id)
    assert (run.status, run.meta.name, run.attempt) == ("completed", "test", 1)
    assert run.summary.model_dump() == result.model_dump(exclude={"value", "changes"})
    assert (plan.script, plan.args_json, plan.budget) == (script, '{"k":1}', 99)
    assert json.loads(bench.store.value_json(bench.id)) == result.value
    events = bench.store.events(bench.id)
    assert [stored.event for stored in events] == bench.heard.events
    assert bench.store.events(bench.id, after=events[2].id) == events[3:]
    calls = dict(bench.store.calls(bench.id))
    a, b = (calls[stored.call_key] for stored in events if stored.event.type == "workflow/agent-end")
    assert (a.prompt, a.options, a.reply_json, a.usage.output_tokens) == ("a", {"model": "m"}, '"a#1"', 10)
    assert (b.reply_json, b.failure.kind, b.usage.output_tokens) == (None, "refusal", 3)
    await bench.resume()
    assert sorted((call.attempt, call.reply_json) for _, call in bench.store.calls(bench.id)) == [
        (1, '"a#1"'),
        (2, '"b#2"'),
    ]


async def test_a_resume_keeps_the_origin_unless_it_has_its_own(bench):
    bench.store.origin = {"from": "first"}
    await bench.run("return 1")
    for given, kept in [({}, {"from": "first"}), ({"from": "third"}, {"from": "third"})]:
        bench.store.origin = given
        await bench.resume()
        assert bench.store.get(bench.id).origin == kept


def test_an_origin_must_be_json(tmp_path):
    with refused("INVALID_ARGUMENT", "origin must be JSON"):
        RunStore(tmp_path, {"folder": tmp_path})


async def test_every_file_is_private_whatever_the_umask(bench):
    previous = os.umask(0)
    try:
        async with await bench.start("await agent('a')", {"a": never}):
            folder = bench.store.path.parent
            modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("*")]}
    finally:
        os.umask(previous)
    files = dict.fromkeys(["runs.db", "runs.db-wal", "runs.db-shm", "runs.db-reserve", bench.id], 0o600)
    assert modes == {"state": 0o700, "runs.db-locks": 0o700, **files}


async def test_an_empty_file_is_made_private_before_it_is_used(bench):
    bench.store.path.parent.mkdir()
    bench.store.path.touch()
    bench.store.path.chmod(0o666)
    assert all_runs(bench.store) == []
    await bench.run("return 1")
    assert stat.S_IMODE(bench.store.path.stat().st_mode) == 0o600
    assert sql(bench.store.path, "SELECT * FROM pragma_journal_mode, pragma_user_version") == [("wal", 3)]


def test_reading_creates_nothing(tmp_path):
    store = RunStore(tmp_path / "misspelt" / "runs.db")
    assert all_runs(store) == []
    with refused("RUN_NOT_FOUND", "has no run 'abc'"):
        store.remove("abc")
    assert list(tmp_path.iterdir()) == []


async def test_removing_a_run_erases_its_text_and_frees_its_space(bench):
    await bench.run("return await agent('keep')")
    kept = bench.id
    [(size,)] = sql(bench.store.path, "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
    await bench.run("log('secret' + Date.now()); return await agent('secret'.repeat(100000))")
    assert bench.store.remove(bench.id[:8]) == bench.id
    left = b"".join(
        path.read_bytes() for path in bench.store.path.parent.glob("runs.db*") if path.name[-3:] in (".db", "wal")
    )
    assert b"secret" not in left
    assert bench.id.encode() not in left
    assert len(left) <= size
    bench.id = kept
    assert (await bench.resume()).agents_reused == 1


def with_field(column, path, value):
    return f"CAST(json_set(CAST({column} AS TEXT), '$.{path}', {value!r}) AS BLOB)"


async def test_settings_values_and_events_of_a_later_release_are_no_damage(bench):
    await bench.run("log('hi'); await agent('a'); await agent('b'); throw 1", {"b": AgentFailed()})
    for table, column, path in [
        ("attempts", "plan", "later"),
        ("attempts", "plan", "meta.later"),
        ("attempts", "summary", "error_code"),
        ("attempts", "summary", "failures[0].kind"),
        ("entries", "data", "later"),
    ]:
        sql(bench.store.path, f"UPDATE {table} SET {column} = {with_field(column, path, 'NEW')}")
    sql(bench.store.path, "UPDATE events SET type = 'workflow/later' WHERE type = 'workflow/log'")
    unknown_kind = with_field("data", "failure.kind", "NEW")
    sql(bench.store.path, f"UPDATE entries SET data = {unknown_kind} WHERE kind = 'outcome' AND body IS NULL")
    sql(bench.store.path, "UPDATE entries SET kind = 'later' WHERE kind = 'delivery'")
    sql(bench.store.path, f"UPDATE entries SET data = {with_field('data', 'kind', 'NEW')} WHERE kind = 'call'")
    sql(bench.store.path, f"UPDATE events SET data = {with_field('data', 'kind', 'NEW')} WHERE seq = 1")
    assert [call.prompt for _, call in bench.store.calls(bench.id)] == ["b", "a"]
    assert {row.event.kind for row in bench.store.events(bench.id) if getattr(row.event, "seq", 0) == 1} == {"command"}
    summary = bench.store.get(bench.id).summary
    assert (summary.error_code, summary.failures[0].kind, bench.store.plan(bench.id).budget) == (None, "error", None)
    assert [row.event.message for row in bench.store.events(bench.id) if "later" in row.event.type] == ["hi"]
    result = await bench.resume()
    assert (bench.asked, result.warnings) == (["b"], ("a later release stored settings that this one ignores: later",))


async def test_a_tools_arguments_are_read_back_as_they_are_whatever_their_names(bench):
    arguments = {"error_code": "E42", "kind": "refund", "reason": "late", "failure": {"kind": "ours"}, "none": None}
    async with await bench.start("await agent('a')", {"a": lambda request: request.approve("tool", arguments, "1")}):
        heard = await bench.attempt.wait_for("question")
    [stored] = [row.event for row in bench.store.events(bench.id) if row.event.type == "workflow/question"]
    assert stored.question.arguments == heard.question.arguments == arguments


async def test_fields_that_a_later_release_adds_are_ignored(bench):
    await bench.run("return await agent('a')")
    for table, column in [("events", "data"), ("attempts", "summary"), ("attempts", "meta"), ("entries", "data")]:
        sql(bench.store.path, f"UPDATE {table} SET {column} = {with_field(column, 'later', 1)}")
    assert [stored.event for stored in bench.store.events(bench.id)] == bench.heard.events
    assert bench.store.get(bench.id).status == "completed"
    assert [call.usage.output_tokens for _, call in bench.store.calls(bench.id)] == [10]


async def test_another_engine_can_cancel_a_run_and_the_request_is_used_once(bench, tmp_path):
    async with await bench.start("return await agent('a')", {"a": never}) as run:
        assert bench.store.get(run.id).status == "running"
        RunStore(bench.store.path).request_cancel(run.id, "enough")
        assert (await run.result()).error == "the run was cancelled: enough"
    async with Bench(tmp_path) as other:
        other.id = run.id
        # Long enough for the engine to look for requests again.
        result = await other.resume(script="await new Promise(done => setTimeout(done, 600)); return 1")
    assert result.value == 1


async def test_closing_the_engine_stores_its_runs_as_cancelled(tmp_path):
    async with Bench(tmp_path) as bench:
        await bench.start("await agent('a'); await agent('b')", {"b": never})
        await bench.attempt.wait_for("agent-start", label="b")
    assert bench.store.get(bench.id).status == "cancelled"
    assert list(bench.store.database.locks.iterdir()) == []
