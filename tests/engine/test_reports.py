"""What a child is told, what it reports, and which time counts against it."""

import asyncio
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from flowcage import AgentFailed, AgentReply, Engine, Limits, Usage, WorkflowError, current_request
from flowcage.engine.run import replies
from flowcage.testing import EventRecorder
from tests.support.bench import Bench
from tests.support.engines import META, never, watched_engine
from tests.support.memory_runner import MemorySandbox, script

ONE = script(lambda js: js.all([js.agent("a")]))
THREE = script(lambda js: js.all([js.agent(name) for name in "abc"]))


async def run_one(provider, text=ONE, **limits):
    async with watched_engine(provider, MemorySandbox(), **limits) as (engine, _):
        return await engine.run(text, meta=META, dialect="claude-code")


async def test_a_childs_key_is_its_own_and_the_same_in_every_attempt(bench):
    twice = script(lambda js: js.all([js.agent("a"), js.agent("a")]))
    keys = []
    for attempt in (bench.run, bench.run):
        await attempt(twice, {"a": AgentFailed()})
        keys.append([request.key for request in bench.model.requests])
    await bench.resume()
    assert [request.key for request in bench.model.requests] == keys[1]
    assert len({*keys[0], *keys[1]}) == 4


async def test_a_tool_in_a_thread_finds_its_request_and_may_report():
    def tool():
        request = current_request()
        request.warn("from a thread")
        request.report.usage(Usage(output_tokens=request.limits.memory_mb))
        return request.prompt

    async def provider(request):
        return AgentReply(text=await asyncio.to_thread(tool))

    result = await run_one(provider, THREE, memory_mb=77)
    assert (result.value, result.warnings, result.usage.output_tokens) == (list("abc"), ("from a thread",), 231)
    with pytest.raises(WorkflowError, match="while a child runs"):
        current_request()


async def test_a_listener_hears_every_event_and_each_is_stored_as_it_happens(tmp_path):
    async def busy(request):
        request.warn("mind this")
        request.report.activity("reading")
        await never(request)

    async with Bench(tmp_path, MemorySandbox(), limits=Limits(max_concurrent_agents=1)) as bench:
        run = await bench.start(THREE, {"a": busy})
        await bench.attempt.wait_for("agent-progress", activity="reading")
        run.cancel()
        await run.result()
        await bench.resume()
        stored = [row.event for row in bench.store.events(run.id)]
    assert stored == bench.heard.events
    assert [event.number for event in stored] == list(range(1, len(stored) + 1))
    assert [event.attempt for event in bench.heard.of("start")] == [1, 2]
    assert [event.label for event in bench.heard.of("agent-queued", attempt=1)] == ["b", "c"]
    assert [event.message for event in bench.heard.of("warning")] == ["mind this"]


async def test_what_a_child_reports_while_it_is_disposed_reaches_the_result_and_the_store(tmp_path):
    settled, events = asyncio.Event(), EventRecorder()

    @asynccontextmanager
    async def open_child(request):
        request.report.worktree("/unchanged", "one")
        try:
            yield SimpleNamespace(id="child", reply=lambda: never(request))
        finally:
            await settled.wait()
            request.report.usage(Usage(output_tokens=987))
            request.report.worktree("/unchanged", "one", kept=False)
            request.report.worktree("/changed", "two")
            request.warn("said last")

    async with Engine({"p": SimpleNamespace(open=open_child)}, sandbox=MemorySandbox(), store=tmp_path) as engine:
        engine.subscribe(events)
        async with await engine.start(ONE, meta=META) as run:
            await events.wait_for("agent-start")
            run.cancel()
            assert (await run.result()).usage.output_tokens == 0
            settled.set()
        for told in (await run.result(), engine.store.get(run.id).summary):
            assert (told.usage.output_tokens, told.warnings) == (987, ("said last",))
            assert [worktree.branch for worktree in told.worktrees] == ["two"]
        assert [call.usage.output_tokens for _, call in engine.store.calls(run.id)] == [987]
        async with await engine.resume(run.id, script=script(lambda js: js.all([]))) as run:
            assert [worktree.branch for worktree in (await run.result()).worktrees] == ["two"]
    events.assert_paired()


async def test_a_run_can_be_resumed_the_moment_that_its_end_is_heard(bench):
    seen = []
    bench.engine.subscribe(lambda event: event.type == "workflow/end" and seen.append(bench.store.get(event.run.id)))
    await bench.run(ONE)
    assert [run.status for run in seen] == ["completed"]


async def test_the_hosts_own_validation_does_not_count_against_the_child(monkeypatch):
    async def slowly(schema, value):
        await asyncio.sleep(0.2)
        return []

    async def provider(request):
        return AgentReply(structured={})

    monkeypatch.setattr(replies, "violations", slowly)
    shaped = script(lambda js: js.all([js.agent("a", schema={"type": "object"})]))
    assert (await run_one(provider, shaped, agent_timeout_ms=20)).value == [{}]


async def test_time_that_a_child_spends_waiting_for_others_does_not_count():
    async def provider(request):
        with request.report.waiting():
            await asyncio.sleep(0.4)
        if request.prompt == "b":
            await never(request)
        return AgentReply(text="in time")

    result = await run_one(provider, THREE, agent_timeout_ms=200, agent_stall_ms=200)
    assert (result.value, result.failures[0].kind) == (["in time", None, "in time"], "timeout")


async def test_a_reply_that_was_ready_when_the_host_stood_still_is_not_late():
    async def provider(request):
        time.sleep(0.5)
        for _ in range(20):
            await asyncio.sleep(0)
        return AgentReply(text="ready")

    assert (await run_one(provider, agent_timeout_ms=100, run_timeout_ms=200)).value == ["ready"]


@pytest.mark.parametrize(
    ("own", "limit", "name"), [(300, None, "stallMs"), (None, 300, "agent_stall_ms"), (10**9, 300, "agent_stall_ms")]
)
async def test_a_silent_child_is_told_from_a_busy_one(own, limit, name):
    gave_up = asyncio.Event()

    async def provider(request):
        while request.prompt == "busy" and not gave_up.is_set():
            request.report.activity()
            await asyncio.sleep(0.01)
        try:
            return AgentReply(text="done") if request.prompt == "busy" else await never(request)
        finally:
            gave_up.set()

    options = {"stall_ms": own} if own else {}
    both = script(lambda js: js.all([js.agent("busy", **options), js.agent("silent", **options)]))
    result = await run_one(provider, both, agent_stall_ms=limit)
    assert result.value == ["done", None]
    assert f"no sign of life for {name} (300)" in result.failures[0].reason


async def test_errors_carry_their_limit_and_their_call():
    async def provider(request):
        return AgentReply(text="x" * (100 if request.prompt == "b" else 1))

    result = await run_one(provider, THREE, max_value_bytes=50)
    assert (result.error_code, result.error_limit, result.error_seq) == ("SIZE_LIMIT", "max_value_bytes", 2)


async def test_waiting_prompts_count_as_utf8():
    async def provider(request):
        return AgentReply(text="ok")

    many = script(lambda js: js.all([js.agent(f"🙂{n}" + "w" * 900) for n in range(90)]))
    assert (await run_one(provider, many, max_queued_bytes=110_000)).value == ["ok"] * 90
    assert (await run_one(provider, many, max_queued_bytes=80_000)).error_limit == "max_queued_bytes"


@pytest.mark.parametrize(
    "broken", ["journal.StoredJournal.add_event", "journal.StoredJournal.finish", "writer.commit_all"]
)
async def test_no_fault_of_ours_leaves_a_run_half_settled(tmp_path, monkeypatch, broken):
    def explode(*_):
        raise ZeroDivisionError

    async with Bench(tmp_path, MemorySandbox()) as bench:
        run = await bench.start(THREE)
        with monkeypatch.context() as patch:
            patch.setattr(f"flowcage.store.{broken}", explode)
            await run.result()
            await run.dispose()
    assert bench.store.get(run.id).status != "running"
