"""Output, numbers, waits and answers arrive as they were, or are refused."""

import time

import pytest

from flowcage import AgentReply, CommandProvider, Engine, Limits, ProcessSandbox
from flowcage.testing.model_server import Call
from tests.support.bench import Bench, meddle, refused
from tests.support.engines import META, echo
from tests.support.model_children import scripted  # noqa: F401
from tests.support.workspaces import bubblewrap, project  # noqa: F401

DAY = 86_400
ID = "return await agent(args, {schema: {type: 'object'}})"
TOO_LARGE = 2**53 + 1


async def run(script, provider=echo, args=None, **settings):
    async with Engine({"p": provider}, sandbox=ProcessSandbox(warm=0), **settings) as engine:
        return await engine.run(script, meta=META, dialect="claude-code", args=args)


async def test_sh_gives_all_of_its_output_or_throws(bubblewrap, project):  # noqa: F811
    script = """return await pipeline(args, (command) => sh(command).then(
        ({stdout, stderr}) => (stdout + stderr).split('\\n').length - 1, (error) => error.code))"""
    commands = ["seq 100000", "seq 100000 >&2", "seq 200000", "seq 200000 >&2"]
    result = await run(script, args=commands, workspace=bubblewrap(project), limits=Limits(max_value_bytes=4 << 20))
    assert result.value == [100_000, 100_000, "SIZE_LIMIT", "SIZE_LIMIT"]


async def test_an_integer_that_javascript_would_round_is_refused_in_a_reply():
    async def function(request):
        return AgentReply(structured={"ids": [int(request.prompt)]})

    for provider, prompt in ((function, "%d"), (CommandProvider("cat"), '{"ids": [%d]}')):
        assert (await run(ID, provider, prompt % 2**53)).value == {"ids": [2**53]}
        result = await run(ID, provider, prompt % -TOO_LARGE)
        assert (result.value, result.failures[0].kind) == (None, "invalid_output")
        assert "ids[0] is an integer over 2^53" in result.failures[0].reason


async def test_a_model_gets_another_try_at_such_an_integer(scripted):  # noqa: F811
    provider, _ = scripted(*(Call("structured_output", {"id": number}) for number in (TOO_LARGE, str(TOO_LARGE))))
    assert (await run(ID, provider, "Find it")).value == {"id": str(TOO_LARGE)}


@pytest.mark.parametrize(
    ("wait", "days"),
    [
        ("new Promise((done) => setTimeout(done, args))", 30),
        ("ask('Keep it?', {timeoutMs: args})", 30),
        ("ask('Keep it?', {timeoutMs: args})", 400),
        ("new Promise((done) => setTimeout(done, Infinity))", 36_500),
    ],
)
async def test_a_long_wait_is_as_long_as_it_says(tmp_path, wait, days):
    async with Bench(tmp_path, limits=Limits(suspend_after_ms=10)) as bench:
        await bench.start(f"await {wait}", args=days * DAY * 1000)
        suspended = await bench.attempt.wait_for("suspended")
    assert round((suspended.until - time.time()) / DAY) == days


async def test_a_long_timer_keeps_the_key_that_stored_runs_have(tmp_path):
    async with Bench(tmp_path, limits=Limits(suspend_after_ms=10)) as bench:
        await bench.start(f"await new Promise((done) => setTimeout(done, {30 * DAY * 1000}))")
        await bench.attempt.wait_for("suspended")
        [[key]] = meddle(bench.store, "SELECT key FROM entries WHERE kind = 'timer'")
    assert key.partition(":")[0] == "sleep-2147483647"


async def test_a_boolean_question_takes_yes_and_no_in_words(tmp_path):
    words = {"yes": True, "Y": True, " no ": False, "n": False, "true": True}
    async with Bench(tmp_path) as bench:
        script = "return await pipeline(args, (type, _, at) => ask(`${at}`, {schema: {type}}))"
        run = await bench.start(script, args=[*["boolean"] * len(words), "string"])
        await bench.attempt.wait_for("question", count=len(words) + 1)
        questions = (await bench.engine.runs().get(run.id)).questions
        ids = [question.id for question in sorted(questions, key=lambda question: question.text)]
        with refused("INVALID_ARGUMENT", "breaks the schema"):
            await bench.engine.runs().answer(run.id, ids[0], "maybe")
        for question, word in zip(ids, [*words, "yes"], strict=True):
            await bench.engine.runs().answer(run.id, question, word)
        assert (await run.result()).value == [*words.values(), "yes"]
