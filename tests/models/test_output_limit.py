"""A ceiling with room to spare never changes a result."""

import json

import pytest

from flowcage import AgentFailed
from flowcage.seam.spending import Meter
from flowcage.testing.model_server import Call, Error, Reply
from tests.support.billing import PRICES, Reservations, limit_of
from tests.support.model_children import ask
from tests.support.model_children import scripted as scripted
from tests.support.vendors import OVERFLOWS


def read() -> str:
    """Read a chapter."""
    return "All work and no play. " * 1000


def with_room_for(room, overflow, chapters, answer):
    """A model that reads `chapters`, and then writes `answer` tokens that say how much of them it was shown."""

    def handler(request):
        sent, limit = len(json.dumps(request.messages)) // 4, limit_of(request) or 0
        if sent + limit > room:
            return overflow(room, sent, limit)
        if len(request.tool_results) < chapters:
            return Reply(calls=[Call("read")], usage=(sent, 10))
        if (most := limit or room - sent) < answer:
            return Reply("Hal", finish="length", usage=(sent, most))
        return Reply(str([len(result) for result in request.tool_results]), usage=(sent, answer))

    return handler


async def outcome(provider, meter):
    try:
        return (await ask(provider, meter=meter)).text
    except AgentFailed as failure:
        return failure.kind


@pytest.mark.parametrize("overflow", OVERFLOWS.values(), ids=OVERFLOWS)
@pytest.mark.parametrize(
    ("room", "chapters", "answer"),
    [(8000, 0, 7000), (16_384, 2, 4500), (16_384, 3, 1000), (16_384, 2, 9000), (30_000, 1, 20_000), (5700, 1, 40)],
)
async def test_a_full_context_has_the_same_outcome(scripted, overflow, room, chapters, answer):
    provider, server = scripted(with_room_for(room, overflow, chapters, answer), tools=[read], prices=PRICES)
    assert await outcome(provider, Reservations()) == await outcome(provider, Meter())
    assert len(server.requests) < 60


async def test_the_limit_falls_to_the_room_that_the_server_names_and_only_for_that_request(scripted):
    provider, server = scripted(with_room_for(16_384, OVERFLOWS["deepseek"], 3, 1000), tools=[read], prices=PRICES)
    await ask(provider, meter=Reservations())
    sizes = [len(json.dumps(request.messages)) // 4 for request in server.requests]
    lowered = [(size, limit_of(request)) for size, request in zip(sizes, server.requests, strict=True)]
    assert {size + limit for size, limit in lowered if limit != 8192} == {16_384}
    assert limit_of(server.requests[-1]) > 1000


async def test_a_prompt_that_is_too_long_by_itself_leaves_the_limit_alone(scripted):
    too_long = Error(400, "prompt is too long: 250000 tokens > 200000 maximum")
    provider, server = scripted(Call("read"), too_long, "ok", tools=[read], prices=PRICES)
    await ask(provider, meter=Reservations())
    assert [limit_of(request) for request in server.requests] == [8192] * 3


@pytest.mark.parametrize(
    "said",
    [
        "max_tokens is too large: 8192. This model supports at most 5000 completion tokens, whereas you provided 8192.",
        "max_tokens: 8192 > 5000, which is the maximum allowed number of output tokens",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 5000]",
        "`max_tokens` must be less than or equal to `5000`, the maximum value for `max_tokens`",
    ],
)
async def test_a_models_own_maximum_is_kept_for_the_conversation(scripted, said):
    def handler(request):
        return Error(400, said) if limit_of(request) > 5000 else "ok" if request.tool_results else Call("read")

    provider, server = scripted(handler, tools=[read], prices=PRICES)
    await ask(provider, meter=Reservations())
    assert [limit_of(request) for request in server.requests] == [8192, 5000, 5000]


@pytest.mark.parametrize(
    ("model", "refused", "said"),
    [
        ("m", "max_tokens", "Unsupported parameter: 'max_tokens' is not supported with this model."),
        ("gpt-5.4", "max_completion_tokens", "Unrecognized request argument supplied: max_completion_tokens"),
    ],
)
async def test_the_limit_goes_under_the_name_that_the_server_takes(scripted, model, refused, said):
    provider, server = scripted(
        lambda request: Error(400, said) if refused in request.body else "ok", model=model, prices={model: PRICES["m"]}
    )
    assert (await ask(provider, meter=Reservations())).text == "ok"
    assert limit_of(server.requests[0]) == limit_of(server.requests[1]) >= 8192


@pytest.mark.parametrize("meter", [Meter(), Reservations()])
async def test_the_limit_that_messages_needs_is_lowered_with_or_without_a_ceiling(scripted, meter):
    handler = with_room_for(12_000, OVERFLOWS["anthropic"], 1, 5000)
    provider, _ = scripted(handler, model="anthropic:m", tools=[read], prices=PRICES)
    assert await outcome(provider, meter) == "[22000]"


@pytest.mark.parametrize("effort", ["low", "high", "max"])
async def test_a_ceiling_leaves_the_budget_for_thinking_alone(scripted, effort):
    provider, server = scripted(model="anthropic:claude-haiku-4-5")
    for meter in (Meter(), Reservations()):
        await ask(provider, effort=effort, meter=meter)
    assert server.requests[0].body["thinking"] == server.requests[1].body["thinking"]


async def test_a_limit_that_is_too_low_for_that_budget_asks_the_meter_for_more(scripted):
    too_low = Error(400, "`max_tokens` must be greater than `thinking.budget_tokens`")
    provider, _ = scripted(
        lambda request: "ok" if limit_of(request) > 16_384 else too_low, model="anthropic:m", prices=PRICES
    )
    assert (await ask(provider, effort="high", meter=Reservations(room=3000))).text == "ok"


async def test_a_limit_that_has_failed_is_not_tried_for_ever(scripted):
    too_low = Error(400, "`max_tokens` must be greater than `thinking.budget_tokens`")
    provider, server = scripted(lambda request: too_low, model="anthropic:m", extra_body={"max_tokens": 2000})
    assert (await outcome(provider, Meter()), len(server.requests) <= 2) == ("error", True)
