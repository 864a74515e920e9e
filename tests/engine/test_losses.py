"""What counts as a loss, and a run whose children all fail."""

import asyncio
from collections import Counter

import pytest

from flowcage import AgentFailed, AgentReply, Engine, Limits, ProcessSandbox
from tests.support.bench import Bench
from tests.support.engines import META

ITEMS = "Array.from({length: 200}, (_, n) => n)"
AUDIT = f"return await pipeline({ITEMS}, (n) => agent(`Audit ${{'abcdefghij'[n % 10]}}.py ${{n}}`))"
RETRY = "const retry = async (prompt) => await agent(prompt) ?? await agent(prompt) ?? await agent(prompt)\n"


async def run(script, provider, store=None, **limits):
    async with Engine({"p": provider}, sandbox=ProcessSandbox(warm=0), store=store, limits=Limits(**limits)) as engine:
        return await engine.run(script, meta=META, dialect="claude-code")


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize(
    ("script", "recovered", "losses"),
    [
        ("return await retry('2')", (1, 2), 0),
        ("return await retry('3')", (), 3),
        ("return [await agent('1'), await agent('0')]", (), 1),
        ("return await parallel([1, 2].map(() => () => agent('1')))", (), 1),
        ("await parallel([1, 2].map(() => () => agent('2'))); return await agent('2')", (2,), 1),
        ("return await pipeline(['0'], (n) => agent(n), () => { throw 1 })", (), 1),
    ],
    ids=["retried", "never", "another call", "a sibling", "one of two", "dropped"],
)
async def test_only_its_own_retry_makes_a_failure_good(script, recovered, losses, is_stored, tmp_path):
    tries = Counter()

    async def fails_as_often_as_its_prompt_says(request):
        tries[request.prompt] += 1
        if tries[request.prompt] <= int(request.prompt):
            raise AgentFailed
        return AgentReply(text="done")

    result = await run(RETRY + script, fails_as_often_as_its_prompt_says, tmp_path if is_stored else None)
    assert (result.stop_reason, result.recovered, result.losses) == ("completed", recovered, losses)


async def test_a_resume_replays_a_failure_that_was_made_good_as_no_loss(tmp_path):
    async with Bench(tmp_path) as bench:
        replies = iter([AgentFailed(), None])

        def flaky(request):
            if failure := next(replies):
                raise failure
            return "done"

        first, again = await bench.run(RETRY + "return await retry('a')", {"a": flaky}), await bench.resume()
    assert [(each.value, len(each.failures), each.losses) for each in (first, again)] == [("done", 1, 0)] * 2


@pytest.mark.parametrize(("slots", "most_paid"), [(1, 16), (16, 31)])
async def test_a_run_stops_paying_once_its_children_all_fail_alike(slots, most_paid):
    asked = []

    async def logged_out(request):
        asked.append(request)
        raise AgentFailed(f"cannot read {request.prompt.split()[1]}: login expired (request req_{request.seq:x}7)")

    result = await run(AUDIT, logged_out, max_concurrent_agents=slots)
    assert (result.error_code, result.error_limit) == ("AGENT_RESULT", "max_identical_failures")
    assert ("login expired" in result.error, 16 <= len(asked) <= most_paid) == (True, True)


async def test_failures_that_quote_the_end_of_each_prompt_are_alike():
    async def provider(request):
        raise AgentFailed(f"cannot review {request.prompt.split()[-1]} (in src/{'x' * request.seq}.py): no such model")

    script = f"return await pipeline({ITEMS}, (n) => agent('Review this. '.repeat(20) + 'a'.repeat(n + 1)))"
    assert (await run(script, provider)).error_limit == "max_identical_failures"


async def test_a_slow_child_that_succeeds_lets_the_run_go_on():
    failed, sixteen_have_failed = [], asyncio.Event()

    async def provider(request):
        if request.seq == 1:
            await sixteen_have_failed.wait()
            return AgentReply(text="done")
        failed.append(request)
        if len(failed) == 16:
            sixteen_have_failed.set()
        raise AgentFailed

    result = await run(AUDIT, provider, max_concurrent_agents=2)
    assert (result.stop_reason, result.losses) == ("completed", 199)


async def test_children_that_fail_each_in_its_own_way_all_get_their_turn():
    async def provider(request):
        raise AgentFailed("x" * request.seq)

    assert (await run(AUDIT, provider)).losses == 200


async def test_a_reused_reply_counts_as_a_success_and_kept_failures_as_nothing(tmp_path):
    async with Bench(tmp_path) as bench:
        replies = {"Audit": AgentFailed()}
        assert (await bench.run(f"await agent('first'); {AUDIT}", replies)).losses == 200
        assert (await bench.resume(replies)).losses == 200

        serial = "for (let n = 0; n < 30; n++) await agent(`Audit ${n}`); return 1"
        assert (await bench.run(serial, replies)).error_limit == "max_identical_failures"
        assert (await bench.resume(replies, keep_failures=True)).value == 1
