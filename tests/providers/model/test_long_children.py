"""Children that take many turns: their context, their last turn, the cache, and their signs of life."""

import asyncio
import json

import pytest

from flowcage.seam.agents import AgentFailed, Usage
from flowcage.seam.limits import Limits
from flowcage.testing.model_server import Call, Error, Reply
from tests.support.model_children import APIS, COUNT, ask
from tests.support.model_children import scripted as scripted
from tests.support.reports import Reports

every_api = pytest.mark.parametrize("model", APIS)


def page(number: int) -> str:
    return f"Page {number}. " + "A line of the manual. " * 1000


def tokens_in(request):
    return len(json.dumps(request.messages)) // 4


def reader(pages, window=None):
    """Reads that many pages, and refuses a conversation beyond `window` tokens."""

    def handler(request):
        if window and tokens_in(request) > window:
            return Error(400, "prompt is too long", code="context_length_exceeded")
        read = len(request.tool_results)
        calls = [Call("page", {"number": read})] if read < pages else []
        return Reply("" if calls else "A summary.", calls, usage=(tokens_in(request), 5))

    return handler


@every_api
async def test_old_results_are_shortened_before_a_known_window_overflows(scripted, model):
    provider, server = scripted(reader(12, window=30_000), model=model, tools=[page], context_window=30_000)
    assert (await ask(provider, "Sum it up.")).text == "A summary."
    last = server.requests[-1]
    assert (len(server.requests), last.prompt, last.tool_results[-1]) == (13, "Sum it up.", page(11))
    assert last.tool_results[0].startswith("Page 0.")
    assert "left out to fit your context" in last.tool_results[0]


@every_api
async def test_an_overflow_is_survived_and_learnt_from(scripted, model):
    provider, server = scripted(reader(12, window=20_000), model=model, tools=[page])
    assert (await ask(provider)).text == "A summary."
    assert 13 < len(server.requests) <= 15


async def test_results_that_alone_overflow_share_the_room(scripted):
    def handler(request):
        if not request.tool_results:
            return Reply(calls=[Call("page", {"number": number}) for number in range(3)])
        return Error(413) if tokens_in(request) > 4000 else "Enough."

    provider, server = scripted(handler, tools=[page])
    assert (await ask(provider)).text == "Enough."
    assert all(1000 < len(result) < 6000 for result in server.requests[-1].tool_results)


async def test_with_nothing_left_to_shorten_the_child_fails(scripted):
    provider, server = scripted(
        lambda request: Error(413) if request.tool_results else Call("page", {"number": 1}), tools=[page]
    )
    with pytest.raises(AgentFailed) as caught:
        await ask(provider)
    assert (caught.value.kind, len(server.requests) < 15) == ("token_limit", True)


@pytest.mark.parametrize("model", ["qwen3:8b", "ollama:qwen3:8b"])
async def test_a_server_that_silently_drops_the_task_is_asked_again_with_less(scripted, model):
    def ollama(request):
        if not request.tool_results:
            return Reply(calls=[Call("page", {"number": 1})] * 2, usage=(300, 5))
        return Reply(
            "What task?" if tokens_in(request) > 4096 else "A summary.", usage=(min(tokens_in(request), 4096), 5)
        )

    warnings = []
    provider, _ = scripted(ollama, model=model, tools=[page])
    assert (await ask(provider, warn=warnings.append)).text == "A summary."
    assert ["OLLAMA_CONTEXT_LENGTH" in warning for warning in warnings] == [True]


@every_api
@pytest.mark.parametrize("schema", [None, COUNT])
async def test_the_last_turn_asks_for_the_answer(scripted, model, schema):
    def handler(request):
        if "final answer now" not in json.dumps(request.messages[-1]):
            return Call("page", {"number": 1})
        return Call("structured_output", {"n": 2}) if schema else "2"

    warnings = []
    provider, server = scripted(handler, model=model, tools=[page], max_turns=3)
    reply = await ask(provider, schema=schema, seq=4, warn=warnings.append)
    assert (reply.structured or reply.text, len(server.requests)) == ({"n": 2} if schema else "2", 3)
    assert warnings == ["agent #4 reached max_turns (3), and answered with what it had"]


async def test_no_tool_runs_when_no_turn_is_left_to_read_its_result(scripted):
    runs = []

    def deploy() -> None:
        runs.append(1)

    provider, server = scripted(lambda request: Call("deploy"), tools=[deploy], max_turns=3)
    with pytest.raises(AgentFailed) as caught:
        await ask(provider)
    assert (caught.value.kind, len(runs), server.requests[-1].body["tool_choice"]) == ("turn_limit", 2, "none")


@pytest.mark.parametrize("tools", [[], [page]])
async def test_caching_is_asked_for_where_a_child_has_tools(scripted, tools):
    provider, server = scripted(model="anthropic:claude-sonnet-4-6", tools=tools)
    await ask(provider)
    assert ("cache_control" in json.dumps(server.requests[0].body)) == bool(tools)


async def test_a_proxy_that_refuses_caching_is_asked_without(scripted):
    def handler(request):
        return Error(400, "cache_control: Extra inputs") if "cache_control" in json.dumps(request.body) else "Hi"

    provider, _ = scripted(handler, model="anthropic:claude-sonnet-4-6", tools=[page])
    assert (await ask(provider)).text == "Hi"


@pytest.mark.parametrize("options", [{"stall_ms": 20}, {"limits": Limits(agent_stall_ms=20)}])
async def test_usage_and_signs_of_life_come_as_the_child_works(scripted, options):
    report = Reports()

    async def build(target: str) -> str:
        assert report.totals == [Usage(input_tokens=10, output_tokens=5)]
        await report.until(lambda: 'build {"target": "all"}' in report.activities[:-5])
        return "built"

    provider, server = scripted(Call("build", {"target": "all"}), "Done.", tools=[build])
    await ask(provider, report=report, **options)
    assert (server.requests[1].tool_results, report.totals[-1].output_tokens) == (["built"], 10)
    # The start of the request, and then each half of the text.
    assert report.activities[-3:] == ["", "", ""]
    assert [text for text in report.activities if text] == ["asking m", 'build {"target": "all"}', "asking m"]
    assert not [
        timer for timer in asyncio.get_running_loop()._scheduled if "beat" in repr(timer) and not timer.cancelled()
    ]
