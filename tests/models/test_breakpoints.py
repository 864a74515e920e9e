"""Children pay about once for what they share, at the vendors that cache only up to a breakpoint."""

import asyncio

import pytest

from benchmarks.shared_document import CLAUDE, GPT_CHAT, GPT_RESPONSES, CachingVendor, look_up, times_paid
from flowcage import AgentType
from flowcage.testing.model_server import Call, Error
from tests.support.model_children import ask
from tests.support.model_children import scripted as scripted

pytestmark = pytest.mark.slow

MODELS = [CLAUDE, GPT_CHAT, GPT_RESPONSES]
DOCUMENT = "A line of the long document.\n" * 2000


async def ask_all(provider, prompts, **options):
    return await asyncio.gather(*(ask(provider, prompt, **options) for prompt in prompts))


@pytest.mark.usefixtures("scripted")
@pytest.mark.parametrize(
    ("model", "has_tools"), [*((each, False) for each in MODELS), (CLAUDE, True), (GPT_RESPONSES, True)]
)
async def test_sixteen_children_pay_for_a_document_at_most_three_and_a_half_times(model, has_tools):
    assert await times_paid(CachingVendor(), model, has_tools=has_tools, children=16, size=100_000) <= 3.5


@pytest.mark.parametrize("model", MODELS)
async def test_prompts_that_share_nothing_pay_for_no_write(scripted, model):
    provider, _ = scripted(vendor := CachingVendor(), model=model)
    await ask_all(provider, [f"{n} {DOCUMENT}" for n in range(3)])
    assert vendor.paid == [1, 1, 1]


@pytest.mark.parametrize(
    ("prompts", "most"),
    [
        ([DOCUMENT] * 8, 2),
        ([DOCUMENT + " \n" * n for n in range(8)], 2.1),
        ([f"{DOCUMENT.replace(chr(10), ' ')}{n}" for n in range(8)], 2.1),
        ([f"{'語🙂' * 30_000}{n}" for n in range(8)], 2.1),
        ([f"{DOCUMENT}{str(n // 2) * 3000}{n}" for n in range(8)], 2.6),
        ([f"{'The rules. ' * 500}{n // 4}{DOCUMENT}{n}" for n in range(8)], 3.3),
    ],
    ids=["the same", "blank ends", "one line", "no spaces", "pairs share a little more", "two documents"],
)
async def test_the_breakpoint_is_where_it_saves_most_and_the_text_is_unchanged(scripted, prompts, most):
    provider, server = scripted(vendor := CachingVendor(), model=CLAUDE)
    await ask_all(provider, prompts)
    assert sum(vendor.paid) <= most
    assert sorted(request.prompt for request in server.requests) == sorted(prompts)
    assert all(block["text"].strip() for request in server.requests for block in request.messages[0]["content"])


@pytest.mark.parametrize("model", [CLAUDE, GPT_CHAT])
async def test_a_long_system_prompt_is_shared_too(scripted, model):
    provider, _ = scripted(vendor := CachingVendor(), model=model, agent_types={"judge": AgentType(prompt=DOCUMENT)})
    await ask_all(provider, "abcdefgh", agent_type="judge")
    assert sum(vendor.paid) < 2


async def test_children_in_a_row_write_with_the_second_and_read_from_the_third_on(scripted):
    provider, _ = scripted(vendor := CachingVendor(), model=CLAUDE)
    for n in range(4):
        await ask(provider, f"{DOCUMENT}{n}")
    assert vendor.paid == pytest.approx([1, 1.25, 0.1, 0.1], abs=0.03)


async def test_a_later_turn_reads_its_own_earlier_one(scripted):
    vendor = CachingVendor()

    def handler(request):
        said = vendor(request)
        return said if request.tool_results else Call("look_up", {"word": "a"})

    provider, _ = scripted(handler, model=CLAUDE, tools=[look_up], agent_types={"judge": AgentType(prompt=DOCUMENT)})
    await ask_all(provider, [f"{DOCUMENT}{str(n) * 20_000}" for n in range(2)], agent_type="judge")
    assert sorted(vendor.paid)[:2] == pytest.approx([0.1, 0.1], abs=0.01)


@pytest.mark.parametrize("model", MODELS)
async def test_a_server_that_refuses_breakpoints_gets_none(scripted, model):
    def handler(request):
        field = next((name for name in ("cache_control", "prompt_cache") if name in str(request.body)), None)
        return Error(400, f"Unknown parameter: {field}") if field else "ok"

    replies = await ask_all(scripted(handler, model=model)[0], [f"{DOCUMENT}{n}" for n in range(2)])
    assert [reply.text for reply in replies] == ["ok", "ok"]


async def test_a_vendor_that_caches_by_itself_gets_the_prompt_in_one_piece(scripted):
    provider, server = scripted(model="openai-chat:gpt-5.4")
    await ask_all(provider, [DOCUMENT] * 2)
    assert [request.messages[-1]["content"] for request in server.requests] == [DOCUMENT] * 2
