"""What models and servers are known to do wrong, and what comes of it, on each of the three APIs."""

import json
import threading
from dataclasses import dataclass, field
from typing import Any

import pytest

from flowcage.seam.agents import AgentFailed
from flowcage.seam.errors import WorkflowError
from flowcage.testing.model_server import Call, Error, Raw, Reply, events_of
from tests.support.model_children import ask
from tests.support.model_children import scripted as scripted
from tests.support.model_children import skipped_seconds as skipped_seconds

pytestmark = pytest.mark.parametrize("model", ["openai-chat:m", "openai-responses:m", "anthropic:claude-sonnet-4-6"])

TAGS = {"type": "object", "properties": {"tags": {"type": "array", "items": {"type": "string"}}}, "required": ["tags"]}
GOOD = {"tags": ["tax"]}
STREAM = "text/event-stream"


def answer(arguments=GOOD):
    return Call("structured_output", arguments)


def error_in_200(code, message="upstream said no", **more):
    return Raw({"error": {"code": code, "message": message, **more}})


def error_in_stream(request):
    error = {"type": "overloaded_error", "code": "overloaded", "message": "Overloaded"}
    last = {"type": "error", "error": error}
    return Raw(
        "".join(events_of(request, Reply("Hal"))[:2]) + f"event: error\ndata: {json.dumps(last)}\n\n", 200, STREAM
    )


def with_nulls(request):
    """Each field that says nothing about the reply is null."""

    def nulled(value):
        if isinstance(value, dict):
            blank = ("created", "created_at", "input_tokens_details", "output_tokens_details", "total_tokens", "role")
            return {key: None if key in blank else nulled(item) for key, item in value.items()} | {"error": None}
        return [nulled(item) for item in value] if isinstance(value, list) else value

    events = []
    for event in events_of(request, Reply("Hi")):
        head, _, data = event.partition("data: ")
        events.append(event if "[DONE]" in data else f"{head}data: {json.dumps(nulled(json.loads(data)))}\n\n")
    return Raw("".join(events), 200, STREAM)


def is_forced(request):
    choice = request.body.get("tool_choice")
    return (choice.get("type") if isinstance(choice, dict) else choice) not in (None, "auto")


@dataclass
class Row:
    """The server gives `replies` in turn, and repeats the last. A function among them is given the request."""

    replies: list[Any]
    outcome: Any
    """The answer, or a failure's kind or an error's code, with what its message says."""
    requests: int = 1
    options: dict[str, Any] = field(default_factory=dict)


def of_schema(replies, outcome, requests=1):
    return Row(replies, outcome, requests, {"schema": TAGS})


TABLE = {
    # A near miss
    "json as text": of_schema([json.dumps(GOOD)], GOOD),
    "json in a fence": of_schema([f"Here it is:\n```json\n{json.dumps(GOOD)}\n```"], GOOD),
    "a call as text": of_schema([json.dumps({"name": "structured_output", "arguments": GOOD})], GOOD),
    "a list as a string": of_schema([answer({"tags": '["tax"]'})], GOOD),
    "a wrong list as a string": of_schema([answer({"tags": "[1]"}), answer()], GOOD, 2),
    "prose, then a call": of_schema(["I would say tax.", answer()], GOOD, 2),
    "only prose": of_schema(["No."], ("invalid_output", "5 of 5 tries"), 5),
    "broken arguments": of_schema([answer('{"tags": ["ta'), answer()], GOOD, 2),
    "a garbled call as 400": of_schema(
        [Error(400, "Failed to call a function.", "tool_use_failed"), answer()], GOOD, 2
    ),
    "a garbled call as 500": Row([Error(500, "error parsing tool call: raw='{'"), "Hi"], "Hi", 2),
    "only garbled calls": Row([Error(400, "No good.", "tool_use_failed")], ("invalid_output", "No good."), 3),
    "only garbled answers": of_schema([Error(400, "No good.", "tool_use_failed")], ("invalid_output", "No good."), 5),
    "forcing refused": of_schema(
        [lambda request: Error(400, "tool_choice cannot be forced") if is_forced(request) else answer()], GOOD, 2
    ),
    "forcing refused as 404": of_schema(
        [lambda request: Error(404, "No endpoints support that 'tool_choice'") if is_forced(request) else answer()],
        GOOD,
        2,
    ),
    # A bad reply
    "blank once": Row([" \n", "Hi"], "Hi", 2),
    "only reasoning once": Row([Reply(reasoning="Let me think."), "Hi"], "Hi", 2),
    "always blank": Row([""], ("invalid_output", "still empty"), 3),
    "blank with a schema": of_schema(["", answer()], GOOD, 2),
    "cut off": Row([Reply("Hal", finish="length")], ("token_limit", "cut off")),
    "cut off, in other words": Row([Reply("Hal", finish="model_length")], ("token_limit", "cut off")),
    "a call cut off": of_schema([Reply(calls=[answer()], finish="length")], ("token_limit", "cut off")),
    "filtered, in other words": Row([Reply("Hal", finish="sensitive")], ("refusal", "sensitive")),
    "broken off": Row([Reply("Hal", finish="abort"), "Hi"], "Hi", 2),
    "an unknown ending": Row([Reply("Hal", finish="tired")], ("error", "unknown reason: tired"), 3),
    "a stream with no last event": Row([Reply("Hal", streamed="in part"), "Hi"], "Hi", 2),
    "streams that never have one": Row([Reply("Hal", streamed="in part")], ("error", "stream ended before"), 4),
    # A 200 that is no reply
    "429 in a 200": Row([error_in_200(429), "Hi"], "Hi", 2),
    "502 in a 200": Row([error_in_200(502), "Hi"], "Hi", 2),
    "400 in a 200": Row([error_in_200(400)], ("error", "upstream said no")),
    "402 in a 200": Row([error_in_200(402)], ("QUOTA_EXHAUSTED", "upstream said no")),
    "a bare error in a 200": Row([Raw({"error": "model is loading"})], ("error", "model is loading"), 4),
    "the reason in metadata": Row([error_in_200(400, metadata={"raw": "bad image"})], ("error", "said no: bad image")),
    "an error in a stream": Row([error_in_stream, "Hi"], "Hi", 2),
    "blank lines": Row([Raw("\n\n\n"), "Hi"], "Hi", 2),
    "an empty stream": Row([Raw(": keep-alive\n\n", 200, STREAM), "Hi"], "Hi", 2),
    "an empty object": Row([Raw({}), "Hi"], "Hi", 2),
    "null": Row([Raw(None), "Hi"], "Hi", 2),
    "a web page": Row([Raw("<html>Sign in</html>", 200, "text/html")], ("error", "Sign in"), 4),
    "json of another shape": Row([Raw({"status": "busy"}), "Hi"], "Hi", 2),
    "a stream that is not json": Row([Raw("event: message_start\ndata: {oops\n\n", 200, STREAM), "Hi"], "Hi", 2),
    "null fields": Row([with_nulls], "Hi"),
    # Streams
    "only streams": Row([lambda request: "Hi" if request.body.get("stream") else Error(400, "Stream it.")], "Hi"),
    "streams refused": Row(
        [lambda request: Error(400, "Cannot stream.") if request.body.get("stream") else "Hi"], "Hi", 2
    ),
    "stream ignored": Row([Reply("Hi", streamed="never")], "Hi"),
    "stream ignored, cut off": Row([Reply("Hal", finish="length", streamed="never")], ("token_limit", "cut off")),
    "a stream of the wrong type": Row([lambda request: Raw("".join(events_of(request, Reply("Hi"))))], "Hi"),
    # Vendors' words
    "quota as 403": Row([Error(403, "Key limit exceeded")], ("QUOTA_EXHAUSTED", "Key limit")),
    "quota as 429": Row([Error(429, "Suspended due to insufficient balance")], ("QUOTA_EXHAUSTED", "balance")),
    "quota as 400": Row([Error(400, "Access denied", "Arrearage")], ("QUOTA_EXHAUSTED", "Access denied")),
    "a rate limit that speaks of quota": Row([Error(429, "Quota exceeded for requests a minute"), "Hi"], "Hi", 2),
    "a filter as 400": Row([Error(400, "Content Exists Risk")], ("refusal", "Exists Risk")),
    "a filter as 403": Row([Error(403, "Your input was flagged for violence")], ("refusal", "flagged")),
    "an unknown model as 400": Row([Error(400, "Model Not Exist")], ("AGENT_RESULT", "check the name")),
    "a bad key as 400": Row([Error(400, "API key not valid.")], ("PROVIDER_AUTH", "TEST_MODEL_KEY")),
    "too large as 429": Row([Error(429, "Request too large for m on tokens per min")], ("token_limit", "too large")),
    "too large as 413": Row([Raw("<h1>413</h1>", 413, "text/html")], ("token_limit", "413")),
    "too long": Row([Error(400, "the request exceeds the available context size")], ("token_limit", "context size")),
}


async def outcome_of(provider, **options):
    try:
        reply = await ask(provider, **options)
    except AgentFailed as failure:
        return failure.kind, failure.reason
    except WorkflowError as error:
        return error.code, error.message
    return reply.structured or reply.text


@pytest.mark.parametrize("row", TABLE.values(), ids=TABLE)
async def test_the_outcome(scripted, skipped_seconds, model, row):
    def handler(request):
        reply = row.replies[min(len(server.requests), len(row.replies)) - 1]
        return reply(request) if callable(reply) else reply

    provider, server = scripted(handler, model=model, max_retries=3)
    outcome = await outcome_of(provider, **row.options)
    if isinstance(row.outcome, tuple):
        assert (outcome[0], row.outcome[1] in outcome[1]) == (row.outcome[0], True), outcome
    else:
        assert outcome == row.outcome
    assert len(server.requests) == row.requests


async def test_retry_after_may_be_a_fraction(scripted, skipped_seconds, model):
    provider, _ = scripted(Error(429, retry_after=1.5), "Hi", model=model)
    await ask(provider)
    assert skipped_seconds == [1.5]


def dripping(first, drop):
    yield from first
    while not threading.Event().wait(0.01):
        yield drop


@pytest.mark.parametrize("content_type", [STREAM, "application/json"])
async def test_blank_lines_for_ever_are_silence(scripted, model, content_type):
    provider, _ = scripted(
        lambda request: Raw(dripping([], "\n"), 200, content_type), model=model, max_silence_seconds=0.2
    )
    kind, reason = await outcome_of(provider)
    assert (kind, "max_silence_seconds" in reason) == ("timeout", True)


async def test_a_reply_that_never_ends_meets_the_limit_on_the_whole_request(scripted, model):
    def handler(request):
        events = events_of(request, Reply("on and on"))
        first_words = next(index for index, event in enumerate(events) if "on a" in event)
        return Raw(dripping(events[:first_words], events[first_words]), 200, STREAM)

    provider, _ = scripted(handler, model=model, max_request_seconds=0.3)
    kind, reason = await outcome_of(provider)
    assert (kind, "max_request_seconds" in reason) == ("timeout", True)


async def test_schemas_that_a_vendor_refuses_are_sent_in_a_form_that_it_takes_and_still_enforced(scripted, model):
    branches = [{"properties": {"rows": {"type": "array"}}, "required": ["rows"]}, {"required": ["none"]}]
    provider, server = scripted(answer({}), answer({"rows": [1]}), model=model)
    assert await outcome_of(provider, schema={"type": "object", "anyOf": branches}) == {"rows": [1]}
    sent = server.requests[0].tools["structured_output"]
    assert sent == {"type": "object", "properties": {"rows": {"type": "array", "items": {}}}}
    assert "anyOf" in str(server.requests[0].body["tools"])
