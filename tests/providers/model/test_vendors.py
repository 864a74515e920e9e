"""Reaching a model: pydantic-ai's providers and objects, extras on a request, and proxies."""

import asyncio
import json
import socketserver
import threading
from contextlib import AsyncExitStack

import pytest
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from flowcage.models.proxies import proxy_for
from flowcage.providers.model import ModelProvider
from flowcage.seam.agents import AgentFailed, AgentRequest
from flowcage.seam.errors import WorkflowError
from flowcage.testing.model_server import Call, Error, ModelServer, Raw, Reply, events_of
from tests.support.engines import META, until, watched_engine
from tests.support.model_children import APIS, COUNT, KEY, ask, clear_model_environment
from tests.support.model_children import scripted as scripted

OTHERS = ["openrouter:qwen/qwen3", "ollama:qwen3:8b", "vllm:m", "litellm:m", "azure:m", "together:m", "zai:glm-5"]
CAPTURE = Call("structured_output", {"n": 1})


@pytest.fixture(autouse=True)
def no_model_settings(monkeypatch):
    clear_model_environment(monkeypatch)


def look() -> str:
    return "nothing"


@pytest.mark.parametrize("model", OTHERS)
async def test_any_of_pydantic_ais_vendors_works_by_its_spec(scripted, model):
    provider, server = scripted(Call("look"), CAPTURE, model=model, tools=[look])
    assert (await ask(provider, schema=COUNT, provider=model.partition(":")[0])).structured == {"n": 1}
    assert (server.requests[1].model, server.requests[1].key) == (model.partition(":")[2], KEY)


@pytest.mark.parametrize("model", OTHERS)
async def test_their_base_url_gets_no_key_from_the_environment(scripted, monkeypatch, model):
    for vendor in ("OPENROUTER", "OLLAMA", "VLLM", "AZURE_OPENAI", "TOGETHER", "ZAI", "OPENAI"):
        monkeypatch.setenv(f"{vendor}_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", KEY)
    provider, server = scripted(model=model, api_key_env=None)
    await ask(provider)
    assert KEY not in str(server.requests)
    assert not {"authorization", "api-key"} & server.requests[0].headers.keys()


async def test_a_vendors_own_variables_are_read_and_its_key_is_redacted(monkeypatch):
    with ModelServer(lambda request: f"{request.model} {request.key}") as server:
        monkeypatch.setenv("OLLAMA_BASE_URL", server.url)
        monkeypatch.setenv("OLLAMA_API_KEY", KEY)
        provider = ModelProvider("ollama:qwen3:8b", allow=["qwen3:32b"])
        assert (await ask(provider, model="qwen3:32b")).text == "qwen3:32b [redacted]"


@pytest.mark.parametrize(("model", "sent"), [("mistral:7b", "mistral:7b"), ("openai:ollama:x", "ollama:x")])
async def test_a_name_that_begins_like_a_spec(scripted, model, sent):
    provider, server = scripted(model=model)
    await ask(provider)
    assert server.requests[0].model == sent


async def test_a_gateways_other_names_stay_at_the_gateway(scripted):
    provider, server = scripted(model="local", aliases={"opus": "groq:large"})
    await ask(provider, model="opus")
    assert server.requests[0].model == "groq:large"


@pytest.mark.parametrize("model", ["huggingface:http://127.0.0.1:1/x", "google:../../files"])
def test_a_models_name_cannot_redirect_its_vendors_key(model):
    with pytest.raises(WorkflowError, match="is an address"):
        ModelProvider(model)


async def test_openrouter_is_sent_its_reasoning_details_again(scripted):
    details = [{"type": "reasoning.encrypted", "data": "sealed", "id": "r", "format": "google-gemini-v1", "index": 0}]

    def handler(request):
        if request.tool_results:
            return "Done."
        first, *rest = events_of(request, Reply(calls=[Call("look")]))
        chunk = json.loads(first.removeprefix("data: "))
        chunk["choices"][0]["delta"]["reasoning_details"] = details
        return Raw(f"data: {json.dumps(chunk)}\n\n" + "".join(rest), 200, "text/event-stream")

    provider, server = scripted(handler, model="openrouter:google/gemini-3-pro", tools=[look])
    await ask(provider)
    assert server.requests[1].messages[1]["reasoning_details"][0]["data"] == "sealed"


def tools_only_through_responses(request):
    if request.tools and request.path != "/v1/responses":
        return Error(400, "Function tools with reasoning_effort are not supported here. Use /v1/responses instead.")
    return CAPTURE if request.tools else "Hi"


@pytest.mark.parametrize("model", ["my-deployment", "openai:gpt-6-sol", "azure:my-deployment"])
async def test_a_model_that_takes_tools_only_through_responses_gets_them_there(scripted, model):
    provider, server = scripted(tools_only_through_responses, model=model)
    assert (await ask(provider, schema=COUNT, effort="high")).structured == {"n": 1}
    assert (await ask(provider)).text == "Hi"
    assert [request.path for request in server.requests[-2:]] == ["/v1/responses", "/v1/chat/completions"]


@pytest.mark.parametrize("model", ["openai-chat:m", "m"])
async def test_where_responses_cannot_be_had_the_advice_is_ours(scripted, model):
    def handler(request):
        return Error(404) if request.path == "/v1/responses" else tools_only_through_responses(request)

    provider, _ = scripted(handler, model=model)
    with pytest.raises(WorkflowError, match=r"only through the Responses API.*use openai-responses:m"):
        await ask(provider, schema=COUNT)


def test_a_model_object_serves_one_event_loop_after_another():
    with ModelServer(lambda request: f"{request.body['seed']} {request.key}") as server:
        model = OpenAIChatModel("m", provider=OpenAIProvider(server.url, KEY), settings={"seed": 7})
        provider = ModelProvider(model)
        assert [asyncio.run(ask(provider)).text for _ in range(2)] == ["7 [redacted]"] * 2
    assert provider.model_names == ("openai:m",)


async def test_a_model_object_may_fall_back_on_another():
    with ModelServer(lambda request: Error(401) if "bad" in (request.model, request.prompt) else "Hi") as server:
        models = [OpenAIChatModel(name, provider=OpenAIProvider(server.url, KEY)) for name in ("bad", "good")]
        provider = ModelProvider(FallbackModel(*models))
        assert (await ask(provider)).text == "Hi"
        with pytest.raises(WorkflowError, match="refused the credentials"):
            await ask(provider, "bad")


async def test_a_model_object_that_cannot_stream_may_be_an_alias(scripted):
    warnings = []
    provider, _ = scripted(aliases={"opus": FunctionModel(lambda messages, info: ModelResponse([TextPart("Hi")]))})
    assert ((await ask(provider, model="opus", warn=warnings.append)).text, warnings) == ("Hi", [])


@pytest.mark.parametrize("model", APIS)
async def test_a_key_headers_and_a_body_given_as_values(scripted, model):
    extras = {
        "extra_headers": {"X-Team": "search-team", "X-Gateway-Key": "Bearer gateway-0123"},
        "extra_body": {"k": 4},
    }
    provider, server = scripted(f"{KEY} gateway-0123 search-team", model=model, api_key_env=None, api_key=KEY, **extras)
    assert (await ask(provider)).text == "[redacted] [redacted] search-team"
    [request] = server.requests
    assert (request.key, request.headers["x-team"], request.body["k"]) == (KEY, "search-team", 4)


async def test_a_header_can_be_the_only_credential(scripted):
    provider, server = scripted(api_key_env=None, extra_headers={"Authorization": "Basic dXNlcg=="})
    await ask(provider)
    assert server.requests[0].headers["authorization"] == "Basic dXNlcg=="


async def test_another_vendor_gets_none_of_the_defaults_extras(scripted, monkeypatch):
    with ModelServer() as other:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", other.origin)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "vendor")
        extras = {"api_key": KEY, "extra_headers": {"X-Key": KEY}, "extra_body": {"user": KEY}}
        provider, _ = scripted(api_key_env=None, allow=["anthropic:claude-x"], **extras)
        await ask(provider, provider="anthropic")
    assert KEY not in str(other.requests)


async def test_children_that_overlap_share_their_connections(scripted):
    provider, server = scripted(lambda request: Reply("Hi", streamed="never"))
    async with provider.open(AgentRequest(prompt="idle")):
        for _ in range(3):
            await ask(provider)
        assert server.open_connections == 1


async def test_a_child_that_outlives_its_run_keeps_its_connections(scripted):
    provider, server = scripted(lambda request: Reply("Hi", streamed="never"))
    async with AsyncExitStack() as stack:
        async with provider.for_run() as for_run:
            await ask(for_run)
            assert server.open_connections == 1
            child = await stack.enter_async_context(for_run.open(AgentRequest(prompt="late")))
        assert (await child.reply()).text == "Hi"
    await until(lambda: not server.open_connections)


async def test_a_subclass_keeps_its_own_state_in_a_run(scripted):
    class Counting(ModelProvider):
        opened = 0

        def open(self, request):
            self.opened += 1
            return super().open(request)

    provider = Counting("m", base_url=scripted("Hi")[1].url)
    async with provider.for_run() as for_run:
        await ask(for_run)
    assert provider.opened == 1


WAVES = """const all = []
    for (const size of [1, 1, 6, 1]) all.push(...await parallel(Array(size).fill(() => agent('a'))))
    return all"""


def test_a_run_keeps_one_connection_for_each_slot_until_it_is_over(scripted, caplog):
    # The server has a thread for each connection.
    threads = set()
    provider, server = scripted(lambda request: threads.add(threading.current_thread()) or "Hi")

    async def main():
        async with watched_engine(provider, max_concurrent_agents=2) as (engine, _):
            assert (await engine.run(WAVES, meta=META)).value == ["Hi"] * 9
            assert len(threads) <= 2
            await until(lambda: caplog.records or not server.open_connections)

    # Not on the tests' own loop, where anyio works even outside a task.
    asyncio.run(main())
    assert caplog.records == []


@pytest.mark.parametrize(
    ("variables", "url", "expected"),
    [
        ({"http_proxy": "proxy.invalid:3128"}, "http://model.invalid", "http://proxy.invalid:3128"),
        ({"http_proxy": "proxy.invalid:3128"}, "https://model.invalid", None),
        ({"ALL_PROXY": "socks://proxy.invalid:1080"}, "https://model.invalid", "socks5://proxy.invalid:1080"),
        ({"ALL_PROXY": "ftp://proxy.invalid", "NO_PROXY": ".invalid"}, "https://model.invalid:8443", None),
        ({"ALL_PROXY": "proxy.invalid", "NO_PROXY": "x, 192.0.2.0/24"}, "http://192.0.2.7:8000", None),
        ({"ALL_PROXY": "proxy.invalid"}, "http://localhost:11434", None),
        ({"ALL_PROXY": "proxy.invalid"}, "http://[::1]:11434", None),
    ],
)
def test_which_proxy_applies(monkeypatch, variables, url, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    proxy = proxy_for(url)
    assert (proxy and str(proxy.url)) == expected


def test_an_unusable_proxy_is_refused_at_once(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"ftp://me:{KEY}@proxy.invalid")
    with pytest.raises(WorkflowError, match=r"^ALL_PROXY is no .* add model.invalid to NO_PROXY$"):
        ModelProvider("m", base_url="http://model.invalid/v1")


async def test_a_failure_names_the_proxy_but_not_its_password(monkeypatch):
    with ModelServer(lambda request: Error(502, "Bad Gateway")) as proxy:
        monkeypatch.setenv("http_proxy", proxy.origin.replace("//", f"//me:{KEY}@"))
        with pytest.raises(AgentFailed, match=f"through the proxy {proxy.origin}.*Bad Gateway") as caught:
            await ask(ModelProvider("m", base_url="http://model.invalid/v1", max_retries=0))
    assert (KEY in caught.value.reason, proxy.requests[0].headers["host"]) == (False, "model.invalid")


async def test_a_socks_proxy_carries_the_request(monkeypatch):
    class Socks(socketserver.BaseRequestHandler):
        """Whatever address is asked for, it leads to the scripted server."""

        def handle(self):
            self.request.recv(512)
            self.request.sendall(b"\5\0")
            asked.append(self.request.recv(512))
            self.request.sendall(b"\5\0\0\1" + bytes(6))
            server._http.finish_request(self.request, self.client_address)

    asked = []
    with ModelServer() as server, socketserver.TCPServer(("127.0.0.1", 0), Socks) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        monkeypatch.setenv("ALL_PROXY", f"socks://127.0.0.1:{proxy.server_address[1]}")
        assert (await ask(ModelProvider("m", base_url="http://model.invalid/v1"))).text == "echo:hello"
    assert b"model.invalid" in asked[0]


NULL_USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": None, "prompt_tokens_details": None}
ODD_CALL = {"id": None, "type": None, "function": {"name": "structured_output", "arguments": '{"n": 1}'}}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("message", "finish", "usage"),
    [
        ({"role": None, "content": '{"n": 1}', "tool_calls": None, "annotations": [{"type": "file"}]}, "stop", None),
        ({"content": None, "tool_calls": [ODD_CALL]}, "tool_calls", dict.fromkeys(NULL_USAGE)),
        ({"tool_calls": [ODD_CALL | {"function": {"name": "structured_output", "arguments": {"n": 1}}}]}, "stop", None),
        ({"content": '{"n": 1}'}, "eos", NULL_USAGE),
        ({"content": '{"n": 1}'}, None, NULL_USAGE),
        ({"content": '{"n": 1}'}, "", NULL_USAGE),
    ],
)
async def test_a_compatible_servers_null_and_odd_fields(scripted, streamed, message, finish, usage):
    choice = {"index": None, "delta" if streamed else "message": message, "finish_reason": finish}
    body = {"id": None, "created": None, "model": None, "choices": [choice], "usage": usage}
    warnings = []
    provider, _ = scripted(Raw(f"data: {json.dumps(body)}\n\n", 200, "text/event-stream") if streamed else Raw(body))
    assert (await ask(provider, schema=COUNT, warn=warnings.append)).structured == {"n": 1}
    assert ["does not say why" in warning for warning in warnings] == ([] if finish else [True])


async def test_usage_that_each_piece_of_a_stream_repeats_is_counted_once(scripted):
    def handler(request):
        events = [
            event.replace('"usage": null', f'"usage": {json.dumps(NULL_USAGE)}')
            for event in events_of(request, Reply("Hi"))
        ]
        return Raw("".join(events), 200, "text/event-stream")

    provider, _ = scripted(handler)
    assert (await ask(provider)).usage.input_tokens == 10
