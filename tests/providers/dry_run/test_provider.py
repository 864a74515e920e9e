import pytest

from flowcage.providers.dry_run import DryRunProvider
from flowcage.providers.dry_run.provider import MADE_UP
from flowcage.seam.agents import AgentFailed, AgentRequest
from flowcage.seam.errors import WorkflowError

VERDICT = {"type": "object", "properties": {"done": {"type": "boolean"}}, "required": ["done"]}


async def texts(provider, prompts, run_id="run"):
    return [(await provider(AgentRequest(prompt=p, seq=n, run_id=run_id))).text for n, p in enumerate(prompts)]


async def test_replies_depend_on_the_seed_and_the_call_but_not_on_the_order():
    provider = DryRunProvider()
    first = await texts(provider, "abc")
    assert await texts(provider, "cba", run_id="another") == first[::-1]
    assert await texts(DryRunProvider(), "abc") == first
    assert set(await texts(DryRunProvider(seed=1), "abc")).isdisjoint(first)


async def test_a_repeated_call_varies_so_that_a_retry_loop_ends():
    provider = DryRunProvider()
    replies = [await provider(AgentRequest(prompt="Done yet?", schema=VERDICT)) for _ in range(20)]
    assert {reply.structured["done"] for reply in replies} == {True, False}
    assert all(500 <= reply.usage.output_tokens <= 2000 for reply in replies)


async def test_each_run_counts_its_own_repeats():
    async def run(provider):
        async with provider.for_run() as own:
            return await texts(own, "aa"), [await own.make_up_answer("How many?", {"type": "integer"}) for _ in "abc"]

    shared = DryRunProvider()
    replies, answers = await run(shared)
    assert (len(set(replies)), len(set(answers))) == (2, 3)
    assert await run(shared) == (replies, answers)
    assert await texts(shared, "aa") == replies


@pytest.mark.parametrize(("rate", "expected"), [(0, [0]), (0.25, range(75, 125)), (1, [400])])
async def test_fail_rate(rate, expected):
    provider, failures = DryRunProvider(fail_rate=rate), []
    for number in range(400):
        try:
            await provider(AgentRequest(prompt=str(number)))
        except AgentFailed as failure:
            failures.append(failure)
    assert len(failures) in expected
    assert all(failure.usage.output_tokens > 0 for failure in failures)


async def test_an_impossible_schema_fails_the_child():
    with pytest.raises(AgentFailed, match="no value for the schema at done") as raised:
        await DryRunProvider()(AgentRequest(prompt="p", schema=VERDICT | {"properties": {"done": False}}))
    assert raised.value.kind == "invalid_output"


async def test_agent_types_are_checked_and_isolation_is_reported(tmp_path):
    provider, warnings = DryRunProvider(cwd=tmp_path, agent_types={"critic": {"prompt": "Be harsh."}}), []
    await provider(AgentRequest(prompt="p", agent_type="critic", isolation="worktree", warn=warnings.append))
    assert warnings == [MADE_UP, "a dry run creates no worktrees"]
    with pytest.raises(WorkflowError, match="unknown agentType 'critik'"):
        await provider(AgentRequest(prompt="p", agent_type="critik"))


@pytest.mark.parametrize("settings", [{"seed": "1"}, {"fail_rate": 25}, {"fail_rate": float("nan")}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(WorkflowError, match=f"{next(iter(settings))} must be"):
        DryRunProvider(**settings)
