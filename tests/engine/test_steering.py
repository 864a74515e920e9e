"""Stopping and restarting a child, wherever its call and its run have got to."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest

from flowcage import AgentReply, Limits, Provider, WorkflowError
from tests.support.bench import Bench, refused
from tests.support.engines import never, until
from tests.support.memory_runner import MemorySandbox, script

pytestmark = pytest.mark.usefixtures("each_backend")
ONE = script(lambda js: js.all([js.agent("a")]))


async def asks(request):
    approval = await request.approve("refund", {"amount": 5}, "call-1")
    return AgentReply(text=f"granted: {approval.granted}")


@asynccontextmanager
async def waiting_for_approval(folder, state):
    """Gives the bench, the run, its question, and what lets the run go on."""
    limits = Limits(suspend_after_ms=600_000 if state == "live" else 1)
    async with Bench(folder, MemorySandbox(), limits=limits) as bench:
        runs, run = bench.engine.runs(), await bench.start(ONE, {"a": asks})
        asked = await bench.attempt.wait_for("question")
        if state != "live":
            await bench.attempt.wait_for("suspended")
        if state == "paused":
            await runs.pause(run.id)
        if state == "left":
            await run.leave()

        async def go_on():
            if state == "paused":
                await runs.unpause(run.id)
            return await bench.engine.adopt(run.id) if state == "left" else run

        yield bench, run, asked.question, go_on


STATES = ["live", "suspended", "paused", "left"]


@pytest.mark.parametrize("state", STATES)
async def test_stopping_a_child_withdraws_its_question(tmp_path, state):
    async with waiting_for_approval(tmp_path, state) as (bench, run, question, go_on):
        runs = bench.engine.runs()
        await runs.stop_child(run.id, 1)
        assert (await runs.get(run.id)).questions == ()
        with refused("INVALID_ARGUMENT", "stopped or restarted"):
            await runs.answer(run.id, question.id, "yes")
        assert (await (await go_on()).result()).value == [None]
    assert [(event.question_id, event.expired) for event in bench.heard.of("answer")] == [(question.id, True)]


@pytest.mark.parametrize("state", STATES)
async def test_a_restarted_child_asks_anew_and_is_heard(tmp_path, state):
    async with waiting_for_approval(tmp_path, state) as (bench, run, _, go_on):
        runs = bench.engine.runs()
        await runs.restart_child(run.id, 1)
        run = await go_on()
        again = await bench.attempt.wait_for("question", count=2)
        assert [question.id for question in (await runs.get(run.id)).questions] == [again.question.id]
        await runs.answer(run.id, again.question.id, "yes")
        assert (await run.result()).value == ["granted: True"]
    assert [event.expired for event in bench.heard.of("answer")] == [True, False]


async def test_an_approval_does_not_serve_the_child_that_replaces_the_one_that_got_it(tmp_path):
    async def asks_and_hangs(request):
        approvals.append((await asks(request)).text)
        return await never(request) if len(approvals) == 1 else AgentReply(text="done")

    async with Bench(tmp_path, MemorySandbox()) as bench:
        approvals, runs, run = [], bench.engine.runs(), await bench.start(ONE, {"a": asks_and_hangs})
        await runs.answer(run.id, (await bench.attempt.wait_for("question")).question.id, "yes")
        await until(lambda: approvals)
        await runs.restart_child(run.id, 1)
        await runs.answer(run.id, (await bench.attempt.wait_for("question", count=2)).question.id, "no")
        await run.result()
    assert approvals == ["granted: True", "granted: False"]


@pytest.mark.parametrize(("steer", "value"), [("stop_child", None), ("restart_child", "second")])
async def test_a_child_that_ignores_its_cancellation_is_left_behind_and_changes_nothing(tmp_path, steer, value):
    async def stubborn(request):
        if len(bench.asked) > 1:
            return AgentReply(text="second")
        while not may_end.is_set():
            with suppress(asyncio.CancelledError):
                await may_end.wait()
        return AgentReply(text="too late")

    may_end = asyncio.Event()
    async with Bench(tmp_path, MemorySandbox(), limits=Limits(dispose_grace_ms=10)) as bench:
        run = await bench.start(script(lambda js: js.all([js.agent("a"), js.ask("Done?")])), {"a": stubborn})
        runs, asked = bench.engine.runs(), await bench.attempt.wait_for("question")
        await getattr(runs, steer)(run.id, 1)
        await bench.attempt.wait_for("agent-end")
        may_end.set()
        await runs.answer(run.id, asked.question.id, "yes")
        assert (await run.result()).value == [value, "yes"]
        replies = [call.reply_json for _, call in bench.store.calls(run.id)]
    bench.heard.assert_paired()
    assert replies == [value and f'"{value}"']


async def test_a_stop_holds_though_the_run_is_drained_while_the_child_unwinds(tmp_path):
    async def slow_to_unwind(request):
        try:
            await never(request)
        finally:
            unwinding.set()
            await never(request)

    unwinding = asyncio.Event()
    async with Bench(tmp_path, MemorySandbox(), limits=Limits(dispose_grace_ms=500)) as bench:
        run = await bench.start(ONE, {"a": slow_to_unwind})
        await bench.attempt.wait_for("agent-start")
        await bench.engine.runs().stop_child(run.id, 1)
        await unwinding.wait()
        assert [event.outcome for event in bench.heard.of("agent-end")] == ["failed"]
        await run.leave(0)
        assert ((await (await bench.engine.adopt(run.id)).result()).value, bench.asked) == ([None], ["a"])


async def test_a_stop_holds_for_a_child_that_waits_for_its_quota(tmp_path):
    async def busy(request):
        await may_end.wait()
        return AgentReply(text="b")

    may_end, replies = asyncio.Event(), {"a": WorkflowError("QUOTA_EXHAUSTED", "none left", retry_after=3600)}
    async with Bench(tmp_path, MemorySandbox()) as bench:
        run = await bench.start(script(lambda js: js.all([js.agent("b"), js.agent("a")])), replies | {"b": busy})
        await bench.attempt.wait_for("warning")
        await bench.engine.runs().stop_child(run.id, 2)
        may_end.set()
        assert ((await run.result()).value, bench.asked) == (["b", None], ["b", "a"])


async def test_a_child_that_was_stopped_can_ask_nobody(tmp_path):
    async def asks_when_stopped(request):
        with suppress(asyncio.CancelledError):
            await never(request)
        return await asks(request)

    async with Bench(tmp_path, MemorySandbox()) as bench:
        run = await bench.start(ONE, {"a": asks_when_stopped})
        await bench.attempt.wait_for("agent-start")
        await bench.engine.runs().stop_child(run.id, 1)
        assert ((await run.result()).warnings, bench.heard.of("question")) == ((), [])


async def test_a_child_that_cannot_start_again_after_a_wake_still_has_its_end(tmp_path):
    class OpensOnce(Provider):
        __call__ = staticmethod(asks)

        def open(self, request):
            if bench.heard.of("continued"):
                raise OSError("no such program")
            return super().open(request)

    async with Bench(tmp_path, MemorySandbox(), provider=OpensOnce(), limits=Limits(suspend_after_ms=1)) as bench:
        run = await bench.start(ONE)
        await bench.attempt.wait_for("suspended")
        await bench.engine.runs().answer(run.id, bench.heard.of("question")[0].question.id, "yes")
        assert (await run.result()).error_code == "AGENT_START"
    assert [event.outcome for event in bench.heard.of("agent-end")] == ["failed"]


class PerRun(Provider):
    def __init__(self, steps, fails=None):
        self.steps, self.fails = steps, fails

    @asynccontextmanager
    async def for_run(self):
        self.steps.append("enter")
        if self.fails:
            await self.fails()
        yield ForOneRun(self.steps)
        self.steps.append("leave")


class ForOneRun(PerRun):
    async def __call__(self, request):
        self.steps.append(request.prompt)
        return AgentReply(text="fine")


async def test_a_providers_context_lasts_while_its_run_is_live(tmp_path):
    async def waits_between(js):
        return [await js.agent("a"), await js.ask("Go on?"), await js.agent("b")]

    steps, limits = [], Limits(suspend_after_ms=1)
    async with Bench(tmp_path, MemorySandbox(), provider=PerRun(steps), limits=limits) as bench:
        async with await bench.start(script(waits_between)) as run:
            asked = await bench.attempt.wait_for("question")
            await until(lambda: "leave" in steps)
            await bench.engine.runs().answer(run.id, asked.question.id, "yes")
            await run.result()
        assert steps == ["enter", "a", "leave", "enter", "b", "leave"]


async def test_a_context_that_fails_or_hangs_does_not_hang_its_run(tmp_path):
    async def fails():
        raise OSError("no connection")

    steps = []
    async with Bench(tmp_path, MemorySandbox(), provider=(provider := PerRun(steps, fails))) as bench:
        result = await bench.run(ONE)
        assert (result.error_code, "no connection" in result.error) == ("AGENT_START", True)
        provider.fails = asyncio.Event().wait
        async with await bench.start(ONE) as run:
            await until(lambda: len(steps) == 2)
        assert (await run.result()).stop_reason == "cancelled"
    async with Bench(tmp_path, MemorySandbox(), provider=provider, limits=Limits(run_timeout_ms=1)) as bench:
        assert (await bench.run(ONE)).error_code == "TIMEOUT"
