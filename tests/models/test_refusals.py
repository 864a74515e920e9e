"""Which failed requests are free, how long to wait after one, and which of them mean an empty account."""

import asyncio
import time

import httpx2
import pytest
from openai import AsyncOpenAI
from pydantic_ai.models.openrouter import OpenRouterModel
from pydantic_ai.providers.openrouter import OpenRouterProvider

from flowcage import AgentFailed, Usage, WorkflowError
from flowcage.testing.model_server import Error, Raw, Reply, events_of
from tests.support.billing import PRICES, Reservations
from tests.support.engines import until
from tests.support.model_children import ask
from tests.support.model_children import scripted as scripted
from tests.support.model_children import skipped_seconds as skipped_seconds
from tests.support.vendors import ALIBABA_THROTTLE, STREAM, event, gemini_quota, in_stream

CHAT, RESPONSES, MESSAGES, OPENROUTER = "openai-chat:m", "openai-responses:m", "anthropic:m", "openrouter:maker/m"
FREE = (Usage(), None)


def once(refusal):
    refusals = [refusal]

    def handler(request):
        first = refusals.pop() if refusals else "ok"
        return first(request) if callable(first) else first

    return handler


@pytest.fixture
def provider_for(scripted):
    def make(model, refusal):
        if model == OPENROUTER:
            # Its provider takes no address, but it takes a client.
            http = httpx2.AsyncClient(limits=httpx2.Limits(max_keepalive_connections=0))
            client = AsyncOpenAI(base_url=scripted(once(refusal))[1].url, api_key="unused", http_client=http)
            built = OpenRouterModel("maker/m", provider=OpenRouterProvider(openai_client=client))
            return scripted(model=built, base_url=None, api_key_env=None, prices={"maker/m": PRICES["m"]})[0]
        return scripted(once(refusal), model=model, prices=PRICES)[0]

    return make


def after_reasoning(request):
    begun = "".join(events_of(request, Reply("Hi", reasoning="Hm"))[:2])
    return Raw(begun + in_stream(request, "server_is_overloaded", events=0).body, 200, STREAM)


def bare_error_event(request):
    return Raw(event("error", code="rate_limit_exceeded", message="Slow down", sequence_number=0), 200, STREAM)


def in_the_choice(request):
    chunk = '{"id": "c", "choices": [{"index": 0, "delta": {}, "finish_reason": "error", "error": {"code": 429}}]}'
    return Raw(f"data: {chunk}\n\ndata: [DONE]\n\n", 200, STREAM)


@pytest.mark.parametrize(
    ("model", "refusal", "is_free"),
    [
        (RESPONSES, lambda request: in_stream(request, "rate_limit_exceeded"), True),
        (RESPONSES, lambda request: in_stream(request, "server_is_overloaded"), True),
        (RESPONSES, lambda request: in_stream(request, "slow_down"), True),
        (
            RESPONSES,
            lambda request: in_stream(request, "slow_down", usage={"input_tokens": 0, "output_tokens": 0}),
            True,
        ),
        (RESPONSES, lambda request: in_stream(request, "other", "Rate limit reached: see aka.ms/quotaincrease"), True),
        (RESPONSES, bare_error_event, True),
        (RESPONSES, Raw({"status": "failed", "error": {"code": "rate_limit_exceeded", "message": "No"}}), True),
        (MESSAGES, lambda request: in_stream(request, "overloaded_error"), True),
        (MESSAGES, lambda request: in_stream(request, "overloaded_error", events=0), True),
        (CHAT, lambda request: in_stream(request, 429), True),
        (CHAT, in_the_choice, True),
        (OPENROUTER, lambda request: in_stream(request, 429, "Rate limited"), True),
        (RESPONSES, lambda request: in_stream(request, "server_error"), False),
        (RESPONSES, lambda request: in_stream(request, "server_is_overloaded", events=3), False),
        (RESPONSES, after_reasoning, False),
        (MESSAGES, lambda request: in_stream(request, "api_error"), False),
        (MESSAGES, lambda request: in_stream(request, "overloaded_error", events=3), False),
        (CHAT, lambda request: in_stream(request, 429, events=2), False),
    ],
)
async def test_a_refusal_in_a_stream_is_free_before_any_output(provider_for, skipped_seconds, model, refusal, is_free):
    reply = await ask(provider_for(model, refusal), meter=(meter := Reservations()))
    assert (reply.text, meter.settled.get(0)) == ("ok", FREE if is_free else None)
    assert not is_free or reply.usage == meter.settled[1][0]


@pytest.mark.parametrize(
    ("model", "code", "usage"),
    [
        (RESPONSES, "server_is_overloaded", {"input_tokens": 7, "output_tokens": 2}),
        (CHAT, 502, {"prompt_tokens": 7, "completion_tokens": 2}),
    ],
)
async def test_usage_that_comes_with_an_error_is_the_bill(provider_for, skipped_seconds, model, code, usage):
    await ask(
        provider_for(model, lambda request: in_stream(request, code, usage=usage)), meter=(meter := Reservations())
    )
    assert meter.settled[0][0] == Usage(input_tokens=7, output_tokens=2, cost=51e-6)


@pytest.mark.parametrize(
    ("code", "raised"), [("insufficient_quota", WorkflowError), ("context_length_exceeded", AgentFailed)]
)
async def test_a_final_refusal_in_a_stream_is_free_too(provider_for, code, raised):
    said = "Your input exceeds the context window of this model." if raised is AgentFailed else ""
    provider = provider_for(RESPONSES, lambda request: in_stream(request, code, said, headers={"retry-after": "1"}))
    with pytest.raises(raised) as caught:
        await ask(provider, meter=(meter := Reservations()))
    assert (meter.settled, getattr(caught.value, "retry_after", None)) == ({0: FREE}, None)


@pytest.mark.parametrize(
    ("model", "refusal", "seconds"),
    [
        (RESPONSES, lambda request: in_stream(request, "rate_limit_exceeded", "Try again in 5s."), 5),
        (RESPONSES, lambda request: in_stream(request, "slow_down", "Try again in 35 seconds."), 35),
        (RESPONSES, lambda request: in_stream(request, "slow_down", "Retry in 9s", headers={"Retry-After": "2"}), 2),
        (RESPONSES, lambda request: in_stream(request, "slow_down", "Retry in 9s", headers={"Retry-After": "x"}), 9),
        (RESPONSES, lambda request: in_stream(request, "server_is_overloaded", headers={"retry-after-ms": 7000}), 7),
        (CHAT, gemini_quota("GenerateContentInputTokensPerModelPerMinute", "45s"), 45),
        (CHAT, Error(429, "Rate limit reached. Please try again in 1m2.5s. Need more tokens?"), 62.5),
        (CHAT, Error(429, "Rate limit reached. Please try again in 750ms."), 0.75),
        (CHAT, Error(429, "You have exceeded the token rate limit. Please retry after 12 seconds."), 12),
        (CHAT, Error(429, "Please try again in 20s.", retry_after=3), 3),
    ],
)
async def test_the_wait_that_a_refusal_names_is_kept(provider_for, skipped_seconds, model, refusal, seconds):
    await ask(provider_for(model, refusal))
    assert sum(skipped_seconds) == pytest.approx(seconds, abs=0.01)


async def test_a_spending_limit_says_when_it_ends(provider_for):
    said = "You have reached your specified API usage limits. You will regain access on 2100-01-01 at 00:00 UTC."
    with pytest.raises(WorkflowError) as caught:
        await ask(provider_for(MESSAGES, Error(400, said)))
    assert time.time() + caught.value.retry_after == pytest.approx(4_102_444_800, abs=60)


async def test_tiny_named_waits_do_not_use_up_the_retries_at_once(scripted, skipped_seconds):
    with pytest.raises(AgentFailed):
        await ask(scripted(lambda request: Error(429, "Please try again in 20ms."))[0])
    assert sum(skipped_seconds) > 60


@pytest.mark.parametrize(
    ("refusal", "is_empty"),
    [
        (Error(429, ALIBABA_THROTTLE, "insufficient_quota"), False),
        (Error(429, "Allocated quota exceeded, please increase your quota limit.", "insufficient_quota"), False),
        (gemini_quota("GenerateRequestsPerMinutePerProjectPerModel", "5s"), False),
        (Error(429, "You exceeded your current quota.", "insufficient_quota"), True),
        (Error(429, "litellm.RateLimitError: OpenAIException - You exceeded your current quota", "429"), True),
        (Raw({"error": {"message": "No", "provider_specific_fields": {"code": "insufficient_quota"}}}, 429), True),
        (Error(429, "Free allocated quota exceeded.", "insufficient_quota"), True),
        (Error(429, "No deployments available - crossed budget: Exceeded budget for provider openai"), True),
        (Error(429, "LiteLLM User: engineer-1 has no more", "budget_exceeded"), True),
        (Error(400, "ExceededBudget: End User=a over budget. Spend=0.01, Budget=0.001"), True),
        (Error(400, "You have reached your specified API usage limits."), True),
        (gemini_quota("GenerateRequestsPerDayPerProjectPerModel-FreeTier", "5s"), True),
    ],
)
async def test_a_throttle_is_told_from_an_empty_account(provider_for, skipped_seconds, refusal, is_empty):
    try:
        outcome = (await ask(provider_for(CHAT, refusal))).text
    except WorkflowError as error:
        outcome = error.code
    assert outcome == ("QUOTA_EXHAUSTED" if is_empty else "ok")


async def test_a_request_that_waited_for_money_keeps_the_wait_that_another_was_told(scripted):
    class OneAtATime(Reservations):
        async def reserve(self, quote):
            await room.acquire()
            reservation = await super().reserve(quote)
            reservation.settle = lambda usage, model=None: (ended.append(usage), room.release())
            return reservation

    provider, server = scripted(Error(429, retry_after=500), "too soon", prices=PRICES)
    room, ended, meter = asyncio.Lock(), [], OneAtATime()
    children = [asyncio.create_task(ask(provider, meter=meter)) for _ in range(2)]
    await until(lambda: len(ended) == 2)
    for child in children:
        child.cancel()
    await asyncio.wait(children)
    assert (ended, len(server.requests)) == ([Usage()] * 2, 1)
