"""What is acknowledged has been flushed to the disk."""

import os
import threading
from pathlib import Path

import pytest

from flowcage import Engine, ProcessSandbox, Runs, RunStore, WorkflowTool
from flowcage.testing.model_server import Call
from tests.support.bench import Bench, meddle, sql
from tests.support.engines import META, never, until
from tests.support.model_children import scripted as scripted


@pytest.fixture
def flushed(monkeypatch, tmp_path):
    """`flushed(query)` gives the most that a flush of the store's log has found with it."""
    seen, lock, fsync = {}, threading.Lock(), os.fsync
    queries = {
        "runs": "SELECT count(*) FROM runs",
        "questions": "SELECT count(answer) FROM questions",
        "outcomes": "SELECT count(*) FROM entries WHERE kind = 'outcome'",
        "turns": """SELECT count(*) FROM entries WHERE kind = 'turn' AND CAST(data AS TEXT) LIKE '%"kind": "tool_%'""",
    }

    def watched(descriptor):
        path = str(Path(f"/proc/self/fd/{descriptor}").readlink())
        found = {name: sql(path.removesuffix("-wal"), queries[name])[0][0] for name in queries if path.endswith("-wal")}
        fsync(descriptor)
        with lock:
            seen.update({query: max(count, seen.get(query, 0)) for query, count in found.items()})

    monkeypatch.setattr(os, "fsync", watched)
    return lambda name: seen.get(name, 0)


@pytest.fixture
def never_later(monkeypatch):
    monkeypatch.setattr("flowcage.store.sqlite.flushing.Flusher.soon", lambda _: None)


async def test_a_submit_and_an_answer(tmp_path, flushed, never_later):
    async with Bench(tmp_path) as bench:
        await Runs(bench.store).submit("return 1", meta=META)
        assert flushed("runs") == 1
        await bench.start("return await ask('Well?')")
        asked = await bench.attempt.wait_for("question")
        await Runs(bench.store).answer(bench.id, asked.question.id, "yes")
        assert flushed("questions") == 1


async def test_a_run_that_the_tool_starts_in_the_background(tmp_path, flushed, never_later):
    async with Engine({"p": never}, sandbox=ProcessSandbox(warm=0), store=tmp_path) as engine:
        await WorkflowTool(engine).call({"script": "await agent('a')", "meta": META, "run_in_background": True})
        assert flushed("runs") == 1


async def test_a_tool_call_before_it_runs_and_then_its_result(tmp_path, flushed, never_later, scripted):
    def send_invoice() -> int:
        """Send it."""
        return flushed("turns")

    def model(request):
        return f"{request.tool_results[0]} {flushed('turns')}" if request.tool_results else Call("send_invoice", {})

    provider, _ = scripted(model, tools=[send_invoice])
    async with Engine({"p": provider}, sandbox=ProcessSandbox(warm=0), store=tmp_path) as engine:
        assert (await engine.run("return await agent('Bill them')", meta=META)).value == "1 2"


async def test_a_reply_is_flushed_though_nothing_follows_it(tmp_path, flushed):
    async with Bench(tmp_path) as bench:
        await bench.start("await agent('a'); await agent('hangs')", {"hangs": never})
        assert await until(lambda: flushed("outcomes")) == 1


def test_postgres_waits_for_its_disk_even_where_it_is_set_not_to(postgres_url):
    store = RunStore(f"{postgres_url}&options=-c%20synchronous_commit%3Doff")
    assert meddle(store, "SHOW synchronous_commit") == [("on",)]
    assert store.database.read(lambda connection: list(connection.execute("SHOW synchronous_commit"))) == [("off",)]
