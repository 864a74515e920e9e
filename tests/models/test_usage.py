"""What a reply is billed for, and what is then reserved for the next."""

import json

import pytest
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from flowcage import ModelProvider, WorkflowError
from flowcage.models.receipts import BodyReader, Receipt
from flowcage.models.usage import stated_cost
from flowcage.testing.model_server import Call, Error, ModelServer, Raw, Reply
from tests.support.billing import PRICES, Reservations, limit_of
from tests.support.model_children import ask
from tests.support.model_children import scripted as scripted
from tests.support.model_children import skipped_seconds as skipped_seconds
from tests.support.vendors import STREAM, with_usage

RATES = {"m": {"input": 1, "output": 10, "cache_read": 0.1, "cache_write": 1.25}}
PLAIN = {"prompt_tokens": 1000, "completion_tokens": 50, "total_tokens": 1050}
LISTED = 1500e-6


def reporting(usage, **fields):
    return lambda request: with_usage(request, usage, **fields)


@pytest.mark.parametrize(
    ("usage", "counts", "dollars"),
    [
        ({"total_tokens": 5050}, (1000, 4050, 0, 0), 41_500e-6),
        ({"total_tokens": 1070, "completion_tokens_details": {"reasoning_tokens": 20}}, (1000, 70, 0, 0), 1700e-6),
        ({"completion_tokens_details": {"reasoning_tokens": 20}}, (1000, 50, 0, 0), LISTED),
        ({"total_tokens": None, "completion_tokens_details": {"reasoning_tokens": 90}}, (1000, 140, 0, 0), 2400e-6),
        ({"prompt_cache_hit_tokens": 600}, (1000, 50, 600, 0), 960e-6),
        ({"cache_creation_input_tokens": 800}, (1000, 50, 0, 800), 1700e-6),
        ({"prompt_tokens_details": {"cache_creation_tokens": 800}}, (1000, 50, 0, 800), 1700e-6),
        ({"cache_creation_input_tokens": 4000}, (5000, 50, 0, 4000), 6500e-6),
        ({"cache_creation_input_tokens": 400, "total_tokens": 1450}, (1400, 50, 0, 400), 2000e-6),
        ({"cached_tokens": 900, "cache_write_tokens": 900, "cost": 0.003}, (1000, 50, 900, 900), 0.003),
        ({"completion_tokens_details": {"reasoning_tokens": 51}, "cost": 0.003}, (1000, 50, 0, 0), 0.003),
        ({"cost": 0.003}, (1000, 50, 0, 0), 0.003),
        ({"cost": {"total_cost": 0.003}}, (1000, 50, 0, 0), 0.003),
        ({"cost_in_usd_ticks": 30_000_000}, (1000, 50, 0, 0), 0.003),
        ({"cost": 0.001, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.02}}, (1000, 50, 0, 0), 0.021),
        ({"cost": 0.001, "is_byok": True, "cost_details": None}, (1000, 50, 0, 0), 0.001 + LISTED),
        ({"cost": True}, (1000, 50, 0, 0), LISTED),
        ({"cost_in_usd_ticks": 10**400}, (1000, 50, 0, 0), LISTED),
        ({"cost": 10**400, "is_byok": True}, (1000, 50, 0, 0), LISTED),
        ({"prompt_tokens": 999.5}, (1000, 50, 0, 0), LISTED),
        ({"cost": 0}, (1000, 50, 0, 0), LISTED),
        ({"cost": -5, "total_tokens": "many", "cached_tokens": True}, (1000, 50, 0, 0), LISTED),
    ],
)
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
async def test_what_is_billed_is_counted_in_any_servers_fields(scripted, usage, counts, dollars):
    used = (await ask(scripted(reporting(PLAIN | usage), prices=RATES)[0])).usage
    assert (used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens) == counts
    assert used.cost == pytest.approx(dollars)


@pytest.mark.parametrize(("beside", "in_the_choice"), [({"x_groq": {"usage": PLAIN}}, {}), ({}, {"usage": PLAIN})])
async def test_usage_in_a_vendors_own_place_is_not_missing(scripted, beside, in_the_choice):
    choice = {"index": 0, "delta": {"content": "ok"}, "finish_reason": "stop", **in_the_choice}
    stream = Raw(f"data: {json.dumps({'id': 'c', 'choices': [choice], **beside})}\n\n", 200, STREAM)
    reply = await ask(scripted(stream, prices=RATES)[0], meter=Reservations(), warn=pytest.fail)
    assert reply.usage.cost == pytest.approx(LISTED)


async def test_a_model_object_is_read_in_the_same_way():
    with ModelServer(reporting(PLAIN | {"total_tokens": 5050})) as server:
        model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=server.url, api_key="unused"))
        assert (await ask(ModelProvider(model, prices=RATES))).usage.output_tokens == 4050


@pytest.mark.parametrize(("header", "dollars"), [("0.004", 0.004), ("0.0", None), ("None", None)])
def test_litellms_header_states_the_cost_unless_it_is_not_yet_known(header, dollars):
    assert stated_cost(Receipt(headers={"x-litellm-response-cost": header}, raw_usage=PLAIN), LISTED) == dollars


@pytest.mark.parametrize("size", [1, 7, 10**6])
@pytest.mark.parametrize(
    "body", [b': ping\r\n\r\ndata: {"usage": {"total_tokens": 3}}\r\n\r\n', b'\n{\n "usage": {"total_tokens": 3}\n}\n']
)
def test_a_body_is_read_however_it_is_split(body, size):
    reader = BodyReader(receipt := Receipt())
    for start in range(0, len(body), size):
        reader.feed(body[start : start + size])
    reader.end()
    assert receipt.raw_usage == {"total_tokens": 3}


@pytest.mark.parametrize(
    ("model", "usage", "fields", "dollars"),
    [
        ("openai-chat:gpt-5.4", PLAIN, {"service_tier": "default"}, 3250e-6),
        ("openai-chat:gpt-5.4", PLAIN, {"service_tier": "priority"}, 6500e-6),
        (
            "openai-responses:gpt-5.4",
            {"input_tokens": 1000, "output_tokens": 50},
            {"service_tier": "priority"},
            6500e-6,
        ),
        ("openai-responses:gpt-5.4", {"input_tokens": 1000, "output_tokens": 50, "cost": 0.001}, {}, 0.001),
        ("anthropic:claude-sonnet-4-6", {"input_tokens": 1000, "output_tokens": 50}, {}, 3750e-6),
        (
            "anthropic:claude-sonnet-4-6",
            {"input_tokens": 1000, "output_tokens": 50, "inference_geo": "us"},
            {},
            4125e-6,
        ),
    ],
)
async def test_the_tier_and_region_are_the_replys_and_the_dearest_is_reserved(scripted, model, usage, fields, dollars):
    provider, server = scripted(reporting(usage, **fields), model=model)
    assert (await ask(provider, "x" * 900, meter=(meter := Reservations()))).usage.cost == pytest.approx(dollars)
    assert meter.quotes[0].cost(50) >= dollars
    assert not server.requests[0].body.keys() & {"service_tier", "inference_geo"}


@pytest.mark.parametrize(("fields", "dollars"), [({}, 3250e-6), ({"is_byok": False}, 0)])
async def test_a_stated_cost_of_nothing_is_believed_only_of_openrouter(scripted, fields, dollars):
    provider, _ = scripted(reporting(PLAIN | {"cost": 0} | fields), model="openai-chat:gpt-5.4")
    assert (await ask(provider)).usage.cost == pytest.approx(dollars)


async def test_cached_tokens_that_a_gateway_counts_apart_are_reserved_for_in_the_next_turn(scripted):
    def look() -> str:
        return "seen"

    usage = {"prompt_tokens": 2000, "completion_tokens": 5, "cache_read_input_tokens": 8000}
    provider, _ = scripted(
        lambda request: with_usage(request, usage, Reply("ok", [] if request.tool_results else [Call("look")])),
        tools=[look],
        prices=PRICES,
    )
    await ask(provider, "x" * 12_000, meter=(meter := Reservations()))
    assert meter.quotes[1].input_cost > 10_000 * 3e-6


@pytest.mark.parametrize(("tier", "a_million"), [(None, 30), ("auto", 30), ("default", 15), ("flex", 15)])
async def test_a_tier_that_the_request_names_makes_the_reservation_smaller(scripted, tier, a_million):
    provider, _ = scripted(model="openai-chat:gpt-5.4", extra_body=tier and {"service_tier": tier})
    await ask(provider, meter=(meter := Reservations()))
    assert meter.quotes[0].output_price == pytest.approx(a_million / 1e6)


@pytest.mark.parametrize(
    ("name", "cost", "factors"), [("m", None, [1, 1]), ("a/m", None, [2, 1]), ("m", 1, [1, 2]), ("m", 3, [1, 3])]
)
async def test_a_gateway_may_charge_more_than_the_price(scripted, name, cost, factors):
    usage = PLAIN | ({"cost": cost * LISTED} if cost else {})
    provider, _ = scripted(reporting(usage), model=name, prices={name: RATES["m"]})
    meter = Reservations()
    for _ in factors:
        await ask(provider, "x" * 1000, meter=meter)
    assert [quote.output_price for quote in meter.quotes] == pytest.approx([factor * 10e-6 for factor in factors])


@pytest.mark.parametrize(("name", "window"), [("grok-4", 256_000), ("x-ai/grok-4", 256_000)])
async def test_where_no_limit_bounds_a_reply_the_whole_context_is_reserved(scripted, name, window):
    provider, server = scripted(model=name, prices={name: RATES["m"]})
    provider.check_prices()
    await ask(provider, meter=(meter := Reservations(room=300)))
    assert (meter.quotes[0].least_output_tokens, limit_of(server.requests[0])) == (window, None)


def test_such_a_model_needs_a_known_context(scripted):
    with pytest.raises(WorkflowError, match="set context_window"):
        scripted(model="grok-next", prices={"grok-next": RATES["m"]})[0].check_prices()


async def test_after_an_overrun_every_run_reserves_for_it(scripted):
    provider, _ = scripted(lambda request: Reply("ok", usage=(50_000, 10)), prices=PRICES)
    first, second, warnings = Reservations(300), Reservations(300), []
    await ask(provider, meter=first, run_id="a")
    used = (await ask(provider, meter=second, run_id="b", warn=warnings.append)).usage
    assert (first.quotes[0].cost(300) < used.cost <= second.quotes[0].cost(300), warnings) == (True, [])


@pytest.mark.parametrize(
    "trouble", [Reply("Hal", finish="abort", usage=None), Reply("Hal", streamed="in part"), Error(500), Raw({})]
)
async def test_a_reply_that_broke_off_is_not_a_server_that_reports_no_usage(scripted, skipped_seconds, trouble):
    warnings = []
    await ask(scripted(trouble, "ok", prices=PRICES)[0], meter=Reservations(), warn=warnings.append)
    assert warnings == []
