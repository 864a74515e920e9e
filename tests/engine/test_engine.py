"""One engine: its arguments, its opening and closing, and many runs at once."""

import asyncio
import threading

import pytest

from flowcage import DockerSandbox, Engine, Limits, ProcessSandbox, WorkflowError
from tests.support.engines import META, boxes, echo, local_sandboxes, never, watched_engine


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Engine(echo), "map names"),
        (lambda: Engine({1: echo}), "map names"),
        (lambda: Engine({"a": "echo"}), "'a' must be"),
        (lambda: Engine({}, limits={"memory_mb": 64}), "Limits"),
        (lambda: Engine({}, sandbox="docker"), "DockerSandbox"),
        (lambda: Engine({}, sandbox=ProcessSandbox), "DockerSandbox"),
        (lambda: Engine({}).subscribe("print"), "listener"),
        (lambda: ProcessSandbox(warm=-1), "warm"),
        (lambda: DockerSandbox(warm="2"), "warm"),
        (lambda: DockerSandbox(daemon_timeout=0), "daemon_timeout"),
        (lambda: DockerSandbox(daemon_timeout=float("inf")), "daemon_timeout"),
    ],
)
def test_a_bad_argument_is_refused_at_once(build, cause):
    with pytest.raises(WorkflowError, match=cause) as refusal:
        build()
    assert refusal.value.code == "INVALID_ARGUMENT"


BAD_STARTS = [
    ({"meta": {"name": "x"}}, "META_INVALID", "description"),
    ({"meta": None}, "META_INVALID", "no meta"),
    ({"script": "return ("}, "SCRIPT_PARSE", ""),
    ({"script": b"return 1"}, "INVALID_ARGUMENT", "bytes"),
    ({"script": " " * (2 << 20) + "1"}, "SIZE_LIMIT", "max_script_bytes"),
    ({"args": {"rows": [{1, 2}]}}, "INVALID_ARGUMENT", "rows[0]"),
    ({"args": {"id": 2**53 + 1}}, "INVALID_ARGUMENT", "id is an integer over 2^53"),
    ({"subagent_provider": "nobody"}, "AGENT_START", "nobody"),
    ({"max_total_agents": True}, "INVALID_ARGUMENT", "max_total_agents"),
    ({"budget": 0}, "INVALID_ARGUMENT", "budget"),
    ({"dialect": "python"}, "INVALID_ARGUMENT", "python"),
]


@local_sandboxes
async def test_a_bad_start_names_its_cause_and_leaves_nothing(sandbox):
    sandbox.warm = 0
    async with watched_engine(echo, sandbox, dispose_grace_ms=60_000) as (engine, events):
        for change, code, cause in BAD_STARTS:
            with pytest.raises(WorkflowError) as refusal:
                await engine.start(**{"script": "return 1", "meta": META} | change)
            assert (refusal.value.code, boxes(sandbox)) == (code, [])
            assert cause in refusal.value.message
        with pytest.raises(TypeError, match="did you mean 'args'"):
            await engine.start("return 1", meta=META, arg=1)
    assert events.events == []


async def test_a_bom_crlf_and_half_an_emoji_run_like_clean_text():
    script = "\ufeffconst word = 'né'\r\nreturn await agent(word + args.slice(0, 1))\r\n"
    async with watched_engine() as (engine, _):
        assert (await engine.run(script, meta=META, args="😀")).value == "né\ufffd"


async def test_an_engine_starts_runs_only_while_it_is_open_and_can_be_opened_again():
    engine = Engine({"echo": echo}, sandbox=ProcessSandbox(warm=0))
    for _ in range(2):
        with pytest.raises(WorkflowError, match="not open"):
            await engine.start("return 1", meta=META)
        async with engine:
            with pytest.raises(RuntimeError, match="already open"):
                await engine.__aenter__()
            assert (await engine.run("return 1", meta=META)).value == 1


async def test_closing_cancels_the_runs_and_refuses_the_starts_that_wait():
    async with watched_engine(never, max_concurrent_runs=1) as (engine, events):
        run = await engine.start("await agent('x')", meta=META)
        waiting = asyncio.create_task(engine.start("return 1", meta=META))
        await events.wait_for("agent-start")
    assert "the engine was closed" in (await run.result()).error
    with pytest.raises(WorkflowError, match="the engine was closed"):
        await waiting


async def test_another_thread_may_cancel_a_run():
    async with watched_engine(never) as (engine, _):
        run = await engine.start("await agent('x')", meta=META)
        await asyncio.to_thread(run.cancel, "from afar")
        assert "from afar" in (await run.result()).error


@local_sandboxes
async def test_a_box_may_be_destroyed_twice_at_once(sandbox):
    box = await sandbox.launch(Limits())
    await asyncio.gather(box.destroy(), box.destroy())
    assert boxes(sandbox) == []


@local_sandboxes
@pytest.mark.slow
async def test_threads_do_not_grow_with_the_runs(sandbox):
    runs, before = 24, threading.active_count()
    async with watched_engine(never, sandbox) as (engine, events):
        await asyncio.gather(*(engine.start("await agent('x')", meta=META) for _ in range(runs)))
        await events.wait_for("agent-start", count=runs)
        assert threading.active_count() - before < runs / 2
    assert len(events.of("end", stop_reason="cancelled")) == runs
    assert boxes(sandbox) == []
