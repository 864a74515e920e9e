"""Providers that fail, hang or misbehave, and what the result and the events say about it."""

import asyncio
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import anyio
import pytest

from flowcage import AgentFailed, AgentReply, Usage, WorkflowError
from flowcage.testing import ScriptedProvider
from tests.support.engines import META, echo, never, watched_engine

CAUGHT = "try { return await agent('x') } catch (error) { return [error.code, error.message] }"


class Unusual(BaseException):
    pass


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


async def run_with(provider, script, **limits):
    async with watched_engine(provider, **limits) as (engine, events):
        return await engine.run(script, meta=META), events


async def gives_text(request):
    return "text"


@pytest.mark.parametrize(
    ("provider", "cause"),
    [
        (ScriptedProvider({"": ValueError("bad \ud800")}), "ValueError: bad \ufffd"),
        (ScriptedProvider({"": ExceptionGroup("group", [KeyError("inner")])}), "inner"),
        (ScriptedProvider({"": asyncio.CancelledError()}), "CancelledError"),
        (ScriptedProvider({"": Unusual()}), "Unusual"),
        (ScriptedProvider({"": Unprintable()}), "Unprintable"),
        (gives_text, "must return an AgentReply, not str"),
        (lambda request: AgentReply(), "await"),
    ],
)
async def test_a_broken_provider_is_a_fatal_error_that_names_the_cause(provider, cause):
    result, events = await run_with(provider, CAUGHT)
    assert result.value[0] == "AGENT_RESULT"
    assert cause in result.value[1]
    assert events.of("agent-end")[0].outcome == "failed"


async def test_failures_drops_and_usage_reach_the_result_and_the_events():
    provider = ScriptedProvider(
        {
            "good": AgentReply(text="fine", usage=Usage(input_tokens=1, output_tokens=2)),
            "refused": AgentFailed("no", kind="refusal", raw_text="I will not", usage=Usage(input_tokens=10)),
            "shapeless": AgentReply(structured={"n": "one"}, usage=Usage(output_tokens=20)),
        }
    )
    script = """
        const schema = {type: 'object', properties: {n: {type: 'integer'}}}
        return await parallel([
          () => agent('good'), () => agent('refused'), () => agent('shapeless', {schema}),
          () => { throw Error('oops') },
        ])"""
    result, events = await run_with(provider, script)
    assert result.value == ["fine", None, None, None]
    assert [(f.seq, f.kind, f.raw_text) for f in result.failures] == [
        (2, "refusal", "I will not"),
        (3, "invalid_output", '{"n":"one"}'),
    ]
    assert [(d.hook, d.index, "oops" in d.error) for d in result.dropped] == [("parallel", 3, True)]
    assert result.usage == sum((event.usage for event in events.of("agent-end")), Usage())
    assert result.usage == Usage(input_tokens=11, output_tokens=22)
    assert tuple(event.failure for event in events.of("agent-end", outcome="failed")) == result.failures
    assert result.model_dump(exclude={"value", "changes"}).items() <= events.of("end")[0].model_dump().items()


@pytest.mark.parametrize("code", ["PROVIDER_AUTH", "QUOTA_EXHAUSTED"])
async def test_a_fault_that_every_child_would_meet_stops_the_run_though_the_script_catches(code):
    provider = ScriptedProvider({"": WorkflowError(code, "the key was refused")})
    script = "await parallel([1, 2, 3].map(() => () => agent('x').catch(() => {}))); return 1"
    result, _ = await run_with(provider, script, max_concurrent_agents=1)
    assert (result.error_code, len(provider.requests)) == (code, 1)
    assert "the key was refused" in result.error


def lifecycle(reply=None, on_open=None, on_close=None):
    @asynccontextmanager
    async def open_child(request):
        if on_open:
            await on_open()
        try:
            yield SimpleNamespace(id="child", reply=reply or (lambda: echo(request)))
        finally:
            request.report.usage(Usage(output_tokens=5))
            if on_close:
                await on_close()

    return SimpleNamespace(open=open_child)


async def explode():
    raise OSError("exploded")


async def test_a_child_that_cannot_start_has_no_events():
    result, events = await run_with(lifecycle(on_open=explode), CAUGHT)
    assert result.value[0] == "AGENT_START"
    assert events.of("agent-start") == []


@pytest.mark.parametrize(("on_close", "warning"), [(explode, "exploded"), (anyio.sleep_forever, "dispose_grace_ms")])
async def test_a_disposal_that_fails_or_hangs_is_only_a_warning(on_close, warning):
    result, _ = await run_with(lifecycle(on_close=on_close), CAUGHT, dispose_grace_ms=50)
    assert result.value == "x"
    assert warning in result.warnings[0]


@pytest.mark.parametrize("hangs_in", ["on_open", "reply"])
async def test_a_child_that_hangs_times_out_alone(hangs_in):
    result, _ = await run_with(lifecycle(**{hangs_in: anyio.sleep_forever}), CAUGHT, agent_timeout_ms=20)
    assert (result.stop_reason, result.value, result.failures[0].kind) == ("completed", None, "timeout")


async def test_what_a_cancelled_child_had_used_is_counted():
    async with watched_engine(lifecycle(reply=anyio.sleep_forever)) as (engine, events):
        async with await engine.start(CAUGHT, meta=META) as run:
            await events.wait_for("agent-start")
        assert (await run.result()).usage.output_tokens == 5


async def test_dispose_leaves_a_provider_that_ignores_cancellation_behind_and_may_be_repeated(caplog):
    may_stop, stopped = asyncio.Event(), asyncio.Event()

    async def deaf(request):
        while not may_stop.is_set():
            with suppress(asyncio.CancelledError):
                await may_stop.wait()
        stopped.set()
        return AgentReply(text="too late")

    async with watched_engine(deaf, dispose_grace_ms=50) as (engine, events):
        run = await engine.start(CAUGHT, meta=META)
        await events.wait_for("agent-start")
        await asyncio.gather(run.dispose(), run.dispose())
        await run.dispose()
    assert not stopped.is_set()
    assert caplog.text.count("outlived dispose_grace_ms") == 1
    may_stop.set()
    await stopped.wait()
    assert [event.outcome for event in events.of("agent-end")] == ["cancelled"]


async def test_long_replies_that_come_at_once_all_arrive():
    everyone = asyncio.Barrier(6)

    async def answer(request):
        await everyone.wait()
        return AgentFailed() if request.seq == 2 else "\x01" * 400_000

    script = "return (await parallel(Array(6).fill(() => agent('x'.repeat(3e5))))).map((reply) => reply?.length ?? 0)"
    result, _ = await run_with(ScriptedProvider({"": answer}), script)
    assert result.value == [400_000, 0, 400_000, 400_000, 400_000, 400_000]


async def test_a_reply_reaches_the_script_though_the_queue_behind_it_never_moves():
    script = "const first = agent('first'); agent('stuck'); agent('queued'); return await first"
    result, _ = await run_with(ScriptedProvider({"first": "done", "": never}), script, max_concurrent_agents=1)
    assert result.value == "done"
