"""Text and structured replies, and every way in which a child ends without one."""

import asyncio
import copy
import json

import anyio
import pytest

from flowcage.seam.agents import AgentFailed, AgentRequest
from flowcage.seam.providers import Provider
from flowcage.testing.model_server import Call, Error, Hang, Reply
from tests.support.model_children import APIS, COUNT, KEY, ask
from tests.support.model_children import scripted as scripted
from tests.support.reports import Reports

every_api = pytest.mark.parametrize("model", APIS)

ORNATE = {
    "type": "object",
    "title": "Ornate",
    "$defs": {"tag": {"type": "string", "pattern": "^[a-z]+$", "default": "x"}},
    "properties": {
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "uniqueItems": True},
        "either": {"oneOf": [{"type": "integer", "minimum": 3}, {"type": "null"}]},
    },
    "required": ["tags"],
}


def capture(arguments):
    return Call("structured_output", arguments)


async def failure_of(provider, **options):
    with pytest.raises(AgentFailed) as caught:
        await ask(provider, **options)
    return caught.value


@every_api
async def test_text_comes_back_untouched(scripted, model):
    text = "  two\n\nlines, é 🙂 \n"
    provider, server = scripted(Reply(text, usage=(12, 3)), model=model)
    reply = await ask(provider, "half an emoji: \ud83d")
    assert isinstance(provider, Provider)
    assert (reply.text, reply.usage.input_tokens, reply.usage.output_tokens) == (text, 12, 3)
    [request] = server.requests
    assert (request.prompt, request.system, request.tools) == ("half an emoji: \ufffd", "", {})
    assert (request.model, request.key) == (model.partition(":")[2], KEY)


@every_api
async def test_half_an_emoji_from_the_model_does_not_break_the_next_request(scripted, model):
    calls = [Call("x\ud83d", {"text": "\ud83d"}), capture({"n": "\ud83d"})]
    provider, _ = scripted(Reply("\ud83d", calls), capture({"n": 1}), model=model)
    assert (await ask(provider, schema=COUNT)).structured == {"n": 1}


@every_api
async def test_usage_is_none_when_the_server_reports_none(scripted, model):
    provider, _ = scripted(Reply("hi", usage=None), model=model)
    assert (await ask(provider)).usage is None


@every_api
async def test_the_capture_tool_has_the_schema_verbatim(scripted, model):
    provider, server = scripted(capture({"tags": ["a"]}), model=model)
    reply = await ask(provider, schema=copy.deepcopy(ORNATE))
    assert reply.structured == {"tags": ["a"]}
    [request] = server.requests
    assert json.dumps(request.tools) == json.dumps({"structured_output": ORNATE})
    assert "Only that call counts" in request.system
    assert '"strict": true' not in json.dumps(request.body)


@every_api
async def test_each_violation_goes_back_by_path(scripted, model):
    provider, server = scripted(capture({"tags": ["a", "B"], "either": 1}), capture({"tags": ["b"]}), model=model)
    reply = await ask(provider, schema=ORNATE)
    assert (reply.structured, reply.usage.input_tokens, reply.usage.output_tokens) == ({"tags": ["b"]}, 20, 10)
    [correction] = server.requests[1].tool_results
    assert "tags[1]: " in correction
    assert "either: " in correction


@pytest.mark.parametrize("arguments", ['{"n": 1', "[1]", '{"n": NaN}', '{"n": 1e999}', "", '{"n":' + "[" * 5000])
async def test_unusable_arguments_cost_a_try(scripted, arguments):
    provider, server = scripted(capture(arguments), capture({"n": 2}))
    assert (await ask(provider, schema=COUNT)).structured == {"n": 2}
    assert "(root): " in server.requests[1].tool_results[0]


async def test_the_fifth_invalid_capture_fails_the_child(scripted):
    provider, server = scripted(lambda request: capture({"n": f"try {len(request.tool_results) + 1}"}))
    failure = await failure_of(provider, schema=COUNT)
    assert (failure.kind, failure.raw_text, failure.usage.output_tokens) == ("invalid_output", '{"n": "try 5"}', 25)
    assert 'n: "try 5" is not of type' in failure.reason
    assert len(server.requests) == 5


async def test_reminders_use_up_the_tries_and_the_work_outlasts_the_apologies(scripted):
    analysis = {"analysis": "发现 " * 10_000}
    provider, server = scripted(capture(analysis), *["Sorry."] * 4, model="anthropic:claude-sonnet-4-6")
    failure = await failure_of(provider, schema=COUNT)
    assert (failure.kind, json.loads(failure.raw_text), len(server.requests)) == ("invalid_output", analysis, 5)
    assert "the last was not JSON" in failure.reason
    assert "Call it now" in str(server.requests[-1].messages[-1])


@pytest.mark.parametrize(("misses", "warned"), [(3, 0), (4, 1)])
async def test_a_pass_on_the_last_try_is_a_warning(scripted, misses, warned):
    warnings = []
    provider, _ = scripted(*[capture({})] * misses, capture({"n": 0}))
    await ask(provider, schema=COUNT, seq=7, label="count", warn=warnings.append)
    assert ["agent #7 (count) fitted its schema only on the last" in warning for warning in warnings] == [True] * warned


@pytest.mark.parametrize("output", ["tool", "native"])
async def test_other_scripts_reach_the_model_unescaped(scripted, output):
    def look() -> dict[str, str]:
        return {"城市": "東京"}

    schema = {"type": "object", "anyOf": [{"properties": {"名": {"enum": ["甲"]}}, "required": ["名"]}]}
    provider, server = scripted(Call("look"), '{"名": "乙"}', '{"名": "甲"}', tools=[look], output=output)
    await ask(provider, "你好", schema=schema)
    sent = json.dumps(server.requests[-1].body, ensure_ascii=False)
    assert "東京" in sent
    assert "\\u" not in sent


async def test_nothing_runs_after_the_first_valid_capture(scripted):
    noted = []

    def note(word: str) -> None:
        noted.append(word)

    calls = [Call("note", {"word": "before"}), capture({}), capture({"n": 1})]
    calls += [Call("note", {"word": "after"}), capture({"n": 2})]
    provider, server = scripted(Reply(calls=calls), tools=[note])
    assert (await ask(provider, schema=COUNT)).structured == {"n": 1}
    assert (noted, len(server.requests)) == (["before"], 1)


async def test_concurrent_children_have_their_own_schemas(scripted):
    provider, _ = scripted(lambda request: capture({request.tools["structured_output"]["required"][0]: 1}))
    names = [f"field{number}" for number in range(12)]
    replies = await asyncio.gather(*(ask(provider, schema={"type": "object", "required": [name]}) for name in names))
    assert [reply.structured for reply in replies] == [{name: 1} for name in names]


async def test_a_pattern_that_would_stall_a_backtracking_validator(scripted):
    schema = {"type": "object", "properties": {"s": {"type": "string", "pattern": "^(a+)+$", "title": "\ud83d"}}}
    provider, _ = scripted(capture({"s": "a" * 80 + "!"}), capture({"s": "a"}))
    assert (await ask(provider, schema=schema)).structured == {"s": "a"}


async def test_native_output_is_checked_and_corrected(scripted):
    provider, server = scripted("Sure!", '{"tags": []}', '{"tags": ["a"]}', output="native")
    assert (await ask(provider, schema=ORNATE)).structured == {"tags": ["a"]}
    last = server.requests[-1]
    assert (last.body["response_format"]["json_schema"]["schema"], last.tools) == (ORNATE, {})
    assert "tags: " in last.messages[-1]["content"]


@pytest.mark.parametrize("model", ["openai-responses:gpt-5.4", "anthropic:claude-sonnet-4-6"])
async def test_native_output_on_the_vendors_apis(scripted, model):
    provider, server = scripted('{"n": 4}', output="native", model=model)
    assert (await ask(provider, schema=COUNT)).structured == {"n": 4}
    body = server.requests[0].body
    assert (body.get("text") or body["output_config"])["format"]["schema"]["properties"] == COUNT["properties"]


@every_api
@pytest.mark.parametrize(("finish", "kind"), [("length", "token_limit"), ("refusal", "refusal")])
async def test_an_unfinished_reply_fails_with_its_text_and_usage(scripted, model, finish, kind):
    provider, _ = scripted(Reply("as far as it got", finish=finish), model=model)
    failure = await failure_of(provider)
    assert (failure.kind, failure.raw_text) == (kind, "as far as it got")
    assert (failure.usage.input_tokens, failure.usage.output_tokens) == (10, 5)


async def test_turn_limit(scripted):
    provider, server = scripted(lambda request: Reply("once more", [Call("missing")]), max_turns=3)
    failure = await failure_of(provider)
    assert (failure.kind, failure.raw_text, failure.usage.output_tokens) == ("turn_limit", "once more", 15)
    assert len(server.requests) == 3
    assert "there is no tool missing" in server.requests[1].tool_results[0]


async def test_a_failed_request_keeps_the_usage_so_far(scripted):
    provider, _ = scripted(Call("missing"), Error(400, "too long", code="context_length_exceeded"))
    failure = await failure_of(provider)
    assert (failure.kind, failure.usage.output_tokens) == ("token_limit", 5)


@every_api
async def test_cancelling_hangs_up_and_leaves_the_usage_reported(scripted, model):
    hang, report = Hang(), Reports()
    provider, _ = scripted(Call("missing"), hang, model=model)
    async with provider.open(AgentRequest(prompt="hello", report=report)) as child:
        assert report.totals == []
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(child.reply)
            assert await anyio.to_thread.run_sync(hang.started.wait, 30)
            tasks.cancel_scope.cancel()
        assert await anyio.to_thread.run_sync(hang.closed.wait, 30)
    assert (report.totals[-1].input_tokens, report.totals[-1].output_tokens) == (10, 5)


async def test_an_echoed_key_is_redacted_from_replies(scripted):
    escaped = '{"\\u0073%s": ["\\u0073%s"]}' % (KEY[1:], KEY[1:])  # noqa: UP031
    provider, _ = scripted(f"key {KEY}", capture(escaped), Reply(KEY, finish="length"))
    assert (await ask(provider)).text == "key [redacted]"
    assert (await ask(provider, schema={"type": "object"})).structured == {"[redacted]": ["[redacted]"]}
    assert (await failure_of(provider)).raw_text == "[redacted]"
