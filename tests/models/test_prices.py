"""What a request costs, and what is reserved for it."""

import pytest
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from flowcage import AgentFailed, ModelProvider, Usage, WorkflowError
from flowcage.seam.spending import Meter
from flowcage.testing.model_server import Call, Error, Raw, Reply
from tests.support.billing import PRICES, Billing, Reservations, limit_of
from tests.support.model_children import APIS, ask
from tests.support.model_children import scripted as scripted
from tests.support.model_children import skipped_seconds as skipped_seconds


def completion(model, **usage):
    choice = {"index": 0, "message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100, **usage}
    return Raw(
        {"id": "c", "object": "chat.completion", "created": 1, "model": model, "choices": [choice], "usage": usage}
    )


async def test_cached_tokens_have_their_own_price(scripted):
    prices = {"m": {"input": 2, "output": 10, "cache_read": 0.5}}
    provider, _ = scripted(completion("m", prompt_tokens_details={"cached_tokens": 800}), prices=prices)
    usage = (await ask(provider)).usage
    assert (usage.input_tokens, usage.cache_read_tokens) == (1000, 800)
    assert usage.cost == pytest.approx((200 * 2 + 800 * 0.5 + 100 * 10) / 1e6)


@pytest.mark.parametrize(
    ("asked", "answered", "prices", "dollars"),
    [
        ("gpt-4o", "gpt-4o-2024-08-06", None, 0.0035),
        ("gpt-4o", "gpt-4o-mini", None, 0.00021),
        ("gpt-4o", "gpt-4o-2024-08-06", {"gpt-4o": {"input": 1, "output": 0}}, 0.001),
        ("m", "spare", {**PRICES, "spare": {"input": 100, "output": 0}}, 0.1),
        ("m", "/models/m.gguf", PRICES, 0.0045),
        ("m", "m", None, None),
        ("claude-sonnet-4-6", "claude-sonnet-4-6", None, 0.0045),
        ("deepseek-r1:8b", "deepseek-r1:8b", None, None),
    ],
)
async def test_the_price_is_that_of_the_model_that_answered(scripted, asked, answered, prices, dollars):
    provider, _ = scripted(completion(answered), model=asked, prices=prices)
    meter = Reservations()
    usage = (await ask(provider, "x" * 1000, meter=meter)).usage
    assert usage.cost == (dollars and pytest.approx(dollars))
    assert meter.settled == {0: (usage, answered)}
    if dollars:
        assert dollars <= meter.quotes[0].input_cost + 100 * meter.quotes[0].output_price


async def test_a_fallback_is_priced_as_itself_and_reserved_for():
    def down(messages, info):
        raise ModelHTTPError(503, "m")

    def up(messages, info):
        return ModelResponse([TextPart("ok")], usage=RequestUsage(input_tokens=10, output_tokens=10))

    model = FallbackModel(FunctionModel(down, model_name="m"), FunctionModel(up, model_name="spare"))
    with pytest.raises(WorkflowError, match="none is known for spare"):
        ModelProvider(model, prices=PRICES).check_prices()
    meter, provider = Reservations(), ModelProvider(model, prices={**PRICES, "spare": {"input": 100, "output": 100}})
    assert (await ask(provider, meter=meter)).usage.cost == pytest.approx(0.002)
    assert (meter.settled[0][1], meter.quotes[0].output_price) == ("spare", pytest.approx(115e-6))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"allow": ["other"], "prices": PRICES}, "none is known for other"),
        ({"extra_body": {"n": 4}, "prices": PRICES}, "extra_body has n"),
        ({"extra_body": {"max_tokens": 9999}, "prices": PRICES}, "extra_body has max_tokens"),
        ({"prices": {"m": {"input": 1}}}, "prices.m.output"),
        ({"prices": {"m": {"input": -1, "output": 1}}}, "prices.m.input"),
        ({"prices": {"m": {"input": float("nan"), "output": 1}}}, "prices.m.input"),
        ({"prices": {"m": {"input": 1, "output": 1, "cached": 1}}}, "prices.m.cached"),
    ],
)
def test_what_cannot_be_bounded_is_refused(scripted, settings, said):
    with pytest.raises(WorkflowError, match=said) as refusal:
        scripted(**settings)[0].check_prices()
    assert refusal.value.code == "CONFIG_INVALID"


@pytest.mark.filterwarnings("ignore:Model .* is deprecated")
async def test_input_is_reserved_as_written_to_the_cache_in_its_tier_and_in_the_dearest_region(scripted):
    provider, _ = scripted(model="anthropic:claude-sonnet-4-5")
    for size, dollars_a_million in [(100_000, 3.75), (300_000, 7.5)]:
        await ask(provider, "x" * size, meter=(meter := Reservations()))
        assert meter.quotes[0].input_cost == pytest.approx(1.1 * size * dollars_a_million / 1e6, rel=0.01)


@pytest.mark.parametrize("bytes_per_token", [1, 4])
async def test_the_bound_holds_in_every_turn_and_stays_close(scripted, bytes_per_token):
    def look() -> str:
        return "é🙂" * 200

    handler = Billing(
        lambda asked: Call("look") if len(asked.tool_results) < 5 else "ok", bytes_per_token=bytes_per_token
    )
    provider, _ = scripted(handler, tools=[look], prices=PRICES)
    await ask(provider, "長い" * 5000, meter=(meter := Reservations()))
    ratios = [quote.input_cost / (meter.settled[n][0].input_tokens * 3e-6) for n, quote in enumerate(meter.quotes)]
    assert len(ratios) == 6
    assert min(ratios) >= 1
    assert max(ratios[1:]) < 1.25


@pytest.mark.parametrize("model", APIS)
async def test_the_limit_is_sent_even_to_a_model_that_reasons(scripted, model):
    provider, server = scripted(model=model)
    await ask(provider, effort="high", meter=Reservations(room=3000))
    assert limit_of(server.requests[0]) == 3000


@pytest.mark.parametrize(
    ("trouble", "is_free"),
    [
        (Error(429), True),
        (Error(503), True),
        (Error(500), False),
        (Error(504), False),
        (Reply("half", streamed="in part"), False),
    ],
)
async def test_each_try_is_reserved_and_only_a_clear_refusal_is_free(scripted, skipped_seconds, trouble, is_free):
    provider, _ = scripted(trouble, "ok", prices=PRICES)
    await ask(provider, meter=(meter := Reservations()))
    assert len(meter.quotes) == 2
    assert meter.settled.get(0) == ((Usage(), None) if is_free else None)


@pytest.mark.parametrize(("written", "is_over"), [(300, False), (5000, True)])
async def test_a_server_that_breaks_the_bound_is_named(scripted, written, is_over):
    provider, _ = scripted(Reply("ok", usage=(10, written)), prices=PRICES)
    warnings = []
    await ask(provider, meter=Reservations(300), warn=warnings.append)
    assert any("cost more than was reserved" in warning for warning in warnings) == is_over


async def test_a_server_that_reports_nothing_is_charged_in_full(scripted):
    provider, _ = scripted(Reply("ok", usage=None), prices=PRICES)
    warnings, meter = [], Reservations()
    await ask(provider, meter=meter, warn=warnings.append)
    assert meter.settled == {}
    assert "counts in full" in warnings[0]


@pytest.mark.parametrize(("room", "needed", "limits"), [(300, 1000, [300, 600, 1200]), (10**9, 9000, [8192, 32768])])
async def test_a_reply_that_only_the_ceiling_cut_off_is_asked_for_again(scripted, room, needed, limits):
    provider, server = scripted(Billing(lambda request: "whole", output_tokens=needed), prices=PRICES, max_retries=0)
    reply = await ask(provider, meter=Reservations(room))
    assert (reply.text, [limit_of(request) for request in server.requests]) == ("whole", limits)
    assert reply.usage.output_tokens == sum(limits[:-1]) + needed


async def test_the_hosts_own_limit_still_fails_a_child(scripted):
    provider, server = scripted(Billing(lambda request: "whole", output_tokens=1000), prices=PRICES, max_tokens=500)
    with pytest.raises(AgentFailed, match="cut off"):
        await ask(provider, meter=Reservations(300))
    assert [limit_of(request) for request in server.requests] == [300, 500]


async def test_a_limit_that_the_model_cannot_take_is_lowered(scripted):
    too_large = Error(400, "max_tokens is too large: this model supports at most 4096 completion tokens")
    provider, _ = scripted(lambda request: too_large if limit_of(request) > 4096 else "ok", prices=PRICES)
    assert (await ask(provider, meter=Reservations())).text == "ok"


async def test_the_meters_refusal_passes_through_the_retries(scripted):
    class Spent(Meter):
        async def reserve(self, quote):
            raise refusal

    refusal = WorkflowError("BUDGET_EXCEEDED", "spent")
    provider, server = scripted()
    with pytest.raises(WorkflowError) as raised:
        await ask(provider, meter=Spent())
    assert (raised.value, server.requests) == (refusal, [])


@pytest.mark.parametrize(
    ("error", "seconds"),
    [
        (Error(429, retry_after=7200), 7200),
        (Error(429, code="insufficient_quota", retry_after=90), 90),
        (Error(402), None),
    ],
)
async def test_a_quota_says_when_it_ends_if_the_server_did(scripted, error, seconds):
    with pytest.raises(WorkflowError) as raised:
        await ask(scripted(error)[0])
    assert (raised.value.code, raised.value.retry_after) == ("QUOTA_EXHAUSTED", seconds)
