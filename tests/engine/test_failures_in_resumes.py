"""Which failures a resume replays, and what it says about replies that it did not use."""

from contextlib import suppress

import pytest

from flowcage import AgentFailed, WorkflowError
from tests.support.memory_runner import script


@script
async def RETRIES(js):
    plan = None
    while plan is None:
        try:
            plan = await js.agent("plan")
        except WorkflowError as error:
            js.log(error.message)
    return [plan, await js.agent(f"use {plan} {js.random()}")]


@script
async def FALLS_BACK(js):
    plan = await js.agent("first") or await js.agent("second")
    return await js.all([js.agent(f"step {n} of {plan}") for n in range(3)])


@pytest.mark.parametrize("failure", [AgentFailed("busy"), RuntimeError("broken")])
async def test_a_failure_that_a_retry_made_good_is_replayed(bench, failure):
    first = await bench.run(RETRIES, {"use": bench.reply, "plan": [failure, failure, "good"]})
    logged = [event.message for event in bench.attempt.of("log")]
    for _ in range(2):
        again = await bench.resume()
        assert (again.value, again.failures, again.warnings, bench.asked) == (first.value, first.failures, (), [])
        assert [event.message for event in bench.attempt.of("log")] == logged


async def test_a_retry_may_come_in_a_later_attempt(bench):
    quota = WorkflowError("QUOTA_EXHAUSTED", "no credit")
    await bench.run(RETRIES, {"plan": [AgentFailed(), quota]})
    second = await bench.resume({"use": bench.reply, "plan": ["good"]}, keep_failures=True)
    assert ((await bench.resume()).value, bench.asked) == (second.value, [])


async def test_keep_failures_reruns_none_and_is_not_remembered(bench):
    first = await bench.run(FALLS_BACK, {"first": AgentFailed("no", kind="refusal")})
    kept = await bench.resume(keep_failures=True)
    assert (kept.value, kept.failures, bench.asked) == (first.value, first.failures, [])
    assert bench.attempt.of("agent-end", reused=True, outcome="failed")[0].failure.kind == "refusal"
    await bench.resume()
    assert bench.asked[0] == "first"


@pytest.mark.parametrize("error", [RuntimeError("down"), WorkflowError("PROVIDER_AUTH", "bad key")])
async def test_the_error_that_ended_a_run_is_never_kept(bench, error):
    assert (await bench.run(FALLS_BACK, {"first": error})).stop_reason == "error"
    assert (await bench.resume(keep_failures=True)).stop_reason == "completed"


async def test_unused_replies_are_counted_and_the_first_difference_is_named(bench):
    await bench.run(FALLS_BACK, {"first": AgentFailed()})
    [warning] = (await bench.resume()).warnings
    assert warning.startswith("4 paid replies of earlier attempts were not used")
    assert "call 2 ('step 0 of first#5')" in warning


async def test_a_call_that_was_only_unfinished_is_no_difference(bench):
    async def side_by_side(js):
        return await js.all([js.agent("slow"), js.agent("same"), js.agent(js.args)])

    quota = bench.after("agent-end", label="old")

    async def stop(request):
        await quota(request)
        return WorkflowError("QUOTA_EXHAUSTED", "no credit")

    await bench.run(script(side_by_side), {"slow": stop}, args="old")
    [warning] = (await bench.resume(args="new")).warnings
    assert "1 paid reply" in warning
    assert "call 3 ('new')" in warning


async def test_a_resume_that_is_cancelled_early_blames_nobody(bench):
    await bench.run(FALLS_BACK)
    run = await bench.restart()
    run.cancel()
    assert (await run.result()).warnings == ()


async def test_an_error_that_was_caught_is_kept_though_its_like_ended_the_run(bench):
    async def catches_one(js):
        with suppress(WorkflowError):
            await js.agent("caught")
        return await js.agent("uncaught")

    await bench.run(script(catches_one), {"caught": RuntimeError("down")})
    assert ((await bench.resume(keep_failures=True)).stop_reason, bench.asked) == ("completed", ["uncaught"])
