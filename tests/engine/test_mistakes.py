"""What a script may do, but seldom means to."""

import pytest

from flowcage import AgentReply
from flowcage.testing import ScriptedProvider
from tests.support.engines import META, echo, never, watched_engine

SCHEMA = "{ type: 'object', properties: { requried: { type: 'string', %s } } }"


async def run_with(provider, script, dialect="claude-code"):
    async with watched_engine(provider, max_concurrent_agents=1) as (engine, _):
        return await engine.run(script, meta=META, dialect=dialect)


@pytest.mark.parametrize(
    ("script", "warning"),
    [
        ("await agent('a', {}, 3); await agent('b', {}, 3)", "it is agent(prompt, options)"),
        ("await parallel([], { concurrency: 2 })", "parallel(thunks), which has no options"),
        ("phase('Review', () => agent('a'))", "phase(title), which runs no callback"),
        ("log('found', 3)", "log(message), which takes one string"),
        ("await workflow('absent', {}, 3).catch(() => {})", "it is workflow(name, args)"),
        ("await agent(`Sum up ${Promise.resolve(1)}`)", "[object Promise]: is an await missing?"),
        ("await agent(`Sum up ${{ bugs: [] }}`)", "[object Object]: use JSON.stringify()"),
        (
            f"await agent('a', {{ schema: {SCHEMA % 'minLenght: 1'} }})",
            "did you mean 'minLength'",
        ),
    ],
)
async def test_a_likely_mistake_gives_one_warning(script, warning):
    result = await run_with(echo, f"{script}; return agent('last')")
    assert result.stop_reason == "completed"
    assert [warning in line for line in result.warnings] == [True], result.warnings


async def test_a_careful_script_gives_none():
    schema = SCHEMA % "minLength: 1, 'x-note': 1, default: { colour: 1 }"
    script = f"phase('a'); log('b'); return parallel([() => agent('[object Map]', {{ schema: {schema} }})])"
    assert (await run_with(echo, script)).warnings == ()


@pytest.mark.parametrize("dialect", ["harness", "claude-code"])
@pytest.mark.parametrize(
    ("script", "warning"),
    [
        ("async function main() { return await agent('a') }", "started no agent and returned nothing"),
        ("const answer = await agent('a'); answer", "returned nothing, so"),
        ("return { problems: await pipeline(args?.files ?? [], (file) => agent(file)) }", "without starting any agent"),
        ("await agent('a'); return null", None),
        ("return 1 + 1", None),
    ],
)
async def test_a_run_that_does_or_returns_nothing_is_no_plain_success(script, warning, dialect):
    result = await run_with(echo, script, dialect)
    assert [warning in line for line in result.warnings] == ([True] if warning else []), result.warnings


async def test_a_return_counts_the_running_and_the_queued_calls_that_it_stops():
    result = await run_with(never, "agent('running'); agent('queued'); await new Promise((r) => setTimeout(r))")
    assert "returned with 2 of its agent() calls unfinished" in result.warnings[0]


async def test_a_structured_value_for_a_call_with_no_schema_is_not_lost_in_silence():
    result = await run_with(ScriptedProvider({"": AgentReply(structured={"n": 1})}), "return await agent('a')")
    assert result.value is None
    assert "only a structured value" in result.failures[0].reason


async def test_a_global_of_the_other_dialect_is_named_as_such():
    result = await run_with(echo, "setTimeout(() => {})", dialect="harness")
    assert "setTimeout belongs to the claude-code dialect" in result.error
