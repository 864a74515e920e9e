"""While another program holds the store, nothing is written: which shows what waits for a write and what does not."""

import asyncio
import sys
import threading

import pytest

from flowcage import AgentFailed, AgentReply, Limits, Turn
from flowcage.seam.clock import Clock
from flowcage.seam.meta import Meta
from flowcage.seam.spec import Plan, RunSpec
from flowcage.store.journal import StoredJournal
from flowcage.store.writer import Writer
from tests.support.bench import Bench, locked, refused
from tests.support.engines import never
from tests.support.stores import all_runs

TICKING = "for (let tick = 0; tick < 5; tick++) await new Promise(done => setTimeout(done, 10)); log('ticked')"


async def test_the_script_sees_no_reply_before_its_commit_and_the_loop_goes_on(bench):
    run = await bench.start(f"const call = agent('a').then(log); {TICKING}; await call")
    with locked(bench.store.path):
        await bench.attempt.wait_for("log", message="ticked")
        assert bench.asked == ["a"]
        assert len(bench.attempt.of("log")) == 1
        assert list(bench.store.calls(run.id)) == []
    await bench.attempt.wait_for("log", message="a#1")
    assert [call.reply_json for _, call in bench.store.calls(run.id)] == ['"a#1"']
    assert (await run.result()).stop_reason == "completed"


async def test_the_loop_never_touches_the_stores_files(bench):
    threads, folder = set(), str(bench.store.path.parent)

    def note(event, arguments):
        if folder and event in ("open", "sqlite3.connect", "os.remove", "os.mkdir") and folder in str(arguments[0]):
            threads.add(threading.current_thread())

    sys.addaudithook(note)
    await bench.run("return await agent('a')")
    with refused("SCRIPT_PARSE", "workflow.js"):
        await bench.resume(script="(")
    await bench.resume()
    # An audit hook cannot be removed.
    folder = None
    assert threads
    assert threading.current_thread() not in threads


async def test_a_reply_whose_commit_outlasts_a_cancel_is_kept(bench):
    run = await bench.start(f"const call = agent('a'); {TICKING}; return await call")
    with locked(bench.store.path):
        await bench.attempt.wait_for("log")
        run.cancel()
    assert (await run.result()).stop_reason == "cancelled"
    assert [call.reply_json for _, call in bench.store.calls(run.id)] == ['"a#1"']
    assert ((await bench.resume()).value, bench.asked) == ("a#1", [])


async def test_a_result_does_not_wait_for_the_store_for_ever(tmp_path):
    async with Bench(tmp_path, limits=Limits(dispose_grace_ms=50)) as bench:
        run = await bench.start("return 1")
        with locked(bench.store.path):
            result = await run.result()
    assert result.value == 1
    assert "not stored yet" in result.warnings[0]
    assert bench.store.value_json(run.id) == "1"


async def test_a_childs_time_stands_still_while_its_turn_waits_for_the_store(tmp_path):
    may_add = asyncio.Event()

    async def child(request):
        await may_add.wait()
        await request.transcript.add(Turn(kind="reply", text="a turn"))
        return AgentReply(text="in time")

    script = (
        "const call = agent('a'); await new Promise(done => setTimeout(done, 1500)); log('late'); return await call"
    )
    async with Bench(tmp_path, limits=Limits(agent_timeout_ms=1000)) as bench:
        run = await bench.start(script, {"a": child})
        with locked(bench.store.path):
            may_add.set()
            await bench.attempt.wait_for("log")
        assert (await run.result()).value == "in time"


@pytest.mark.parametrize("clock", [Clock(lock_wait=0.05)])
async def test_a_store_that_stays_locked_stops_the_run(bench):
    run = await bench.start("return await agent('a')", {"a": never})
    with locked(bench.store.path):
        result = await run.result()
    assert result.error_code == "STORE_FAILED"
    assert "another program holds it locked" in result.error
    assert (await bench.resume()).value == "a#1"


async def test_failed_calls_do_not_pile_up_in_memory(bench):
    script = f"""
        const calls = (async () => {{ for (let n = 0; n < 12; n++) await agent(n + 'x'.repeat(3e6)) }})()
        await agent('wait'); {TICKING}; await calls"""
    run = await bench.start(script, {"x": AgentFailed(), "wait": AgentFailed()})
    with locked(bench.store.path):
        await bench.attempt.wait_for("agent-end", count=4)
        await bench.attempt.wait_for("log")
        assert len(bench.asked) == 4
    assert len((await run.result()).failures) == 13


@pytest.fixture
async def writer(bench):
    writer = Writer(bench.store)
    yield writer
    await writer.close()


@pytest.mark.parametrize("resuming", [False, True])
async def test_an_attempt_that_is_cancelled_while_it_is_being_stored_is_withdrawn(bench, writer, resuming):
    await bench.run("return await agent('a')")
    before = all_runs(bench.store)
    journal = StoredJournal(writer)
    await (journal.reopen(bench.id) if resuming else journal.create())
    loop, writing = asyncio.get_running_loop(), asyncio.Event()

    def trace():
        connection = bench.store.database.write(lambda connection: connection)
        connection.set_trace_callback(lambda _: loop.call_soon_threadsafe(writing.set))

    await writer.call(trace)
    with locked(bench.store.path):
        beginning = asyncio.create_task(journal.begin(RunSpec(Plan("other")), Meta(name="n", description="d"), None))
        await writing.wait()
        beginning.cancel()
        withdrawn = journal.withdraw()
    await withdrawn
    assert all_runs(bench.store) == before
    assert list(bench.store.database.locks.iterdir()) == []
    assert (await bench.resume()).value == "a#1"


@pytest.mark.parametrize("resuming", [False, True])
async def test_a_start_may_be_cancelled_at_any_step(tmp_path, resuming):
    async with Bench(tmp_path) as bench:
        await bench.run("return await agent('a')")
        for steps in (1, 2, 3, 5, 10, 30, 100, 300, 1000):
            starting = asyncio.create_task(bench.restart() if resuming else bench.engine.start("1", filename="a.js"))
            for _ in range(steps):
                await asyncio.sleep(0)
            if not starting.cancel():
                await starting.result().dispose()
            await asyncio.wait([starting])
        assert ((await bench.resume()).value, bench.asked) == ("a#1", [])
    assert list(bench.store.database.locks.iterdir()) == []
    assert {run.status for run in all_runs(bench.store)} <= {"completed", "cancelled"}
